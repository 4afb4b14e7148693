//! The spaces that a tokenizer writes into a text before it is split: SentencePiece's `▁`, or one
//! space at the start. The library does this only inside its own `encode`, which has no place for
//! our table of words.

use tokenizers::{
    piece_normalizers::{Metaspace, PrependScheme, WhitespaceMatch},
    pipeline::PieceNormalizer,
};

pub(super) const SPACE: char = '▁';

/// Whether the spaces within a text are marked at once, or only in the words that reach the model.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spaces {
    Marked,
    Kept,
}

/// Whether `rule` does no more to the inside of a text than to put `SPACE` for each space.
pub(super) fn only_replaces(rule: &PieceNormalizer) -> bool {
    matches!(rule, PieceNormalizer::Metaspace(rule)
        if rule.delimiter() == SPACE && rule.whitespace_match() != WhitespaceMatch::AnyUnicode)
}

/// Rewrites `text`, which lies between two added tokens, into `out`.
pub(super) fn mark<'a>(
    rule: &PieceNormalizer,
    text: &'a str,
    starts_document: bool,
    spaces: Spaces,
    out: &'a mut String,
) -> tokenizers::Result<&'a str> {
    out.clear();
    match rule {
        PieceNormalizer::PrefixSpace(_) if text.starts_with(' ') => return Ok(text),
        PieceNormalizer::PrefixSpace(_) => out.extend([" ", text]),
        PieceNormalizer::Metaspace(rule) => metaspace(rule, text, starts_document, spaces, out),
        unknown => return Err(format!("{unknown:?} is not supported").into()),
    }
    Ok(out)
}

fn metaspace(
    rule: &Metaspace,
    text: &str,
    starts_document: bool,
    spaces: Spaces,
    out: &mut String,
) {
    let mark = rule.delimiter();
    let marks_start = match rule.prepend() {
        PrependScheme::First => starts_document,
        scheme => scheme == PrependScheme::Always,
    };
    if rule.whitespace_match() == WhitespaceMatch::AnyUnicode {
        for (place, word) in text.split_whitespace().enumerate() {
            if (marks_start || place > 0) && !word.starts_with(mark) {
                out.push(mark);
            }
            out.push_str(word);
        }
        return;
    }
    if marks_start && !text.starts_with([' ', mark]) {
        out.push(mark);
    }
    match spaces {
        Spaces::Marked => mark_each(text, mark, out),
        Spaces::Kept => out.push_str(text),
    }
}

/// Appends `text` with `mark` in the place of each space.
pub(super) fn mark_each(text: &str, mark: char, out: &mut String) {
    let mut from = 0;
    for space in memchr::memchr_iter(b' ', text.as_bytes()) {
        out.push_str(&text[from..space]);
        out.push(mark);
        from = space + 1;
    }
    out.push_str(&text[from..]);
}
