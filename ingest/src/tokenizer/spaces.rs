//! The spaces that a tokenizer writes into a text before it is split: SentencePiece's `▁`, or one
//! space at the start. The library does this only inside its own `encode`, which has no place for
//! our table of words.

use tokenizers::{
    piece_normalizers::{Metaspace, PrependScheme, WhitespaceMatch},
    pipeline::PieceNormalizer,
};

/// Rewrites `text`, which lies between two added tokens, into `out`.
pub(super) fn mark<'a>(
    rule: &PieceNormalizer,
    text: &'a str,
    starts_document: bool,
    out: &'a mut String,
) -> tokenizers::Result<&'a str> {
    out.clear();
    match rule {
        PieceNormalizer::PrefixSpace(_) if text.starts_with(' ') => return Ok(text),
        PieceNormalizer::PrefixSpace(_) => out.extend([" ", text]),
        PieceNormalizer::Metaspace(rule) => metaspace(rule, text, starts_document, out),
        unknown => return Err(format!("{unknown:?} is not supported").into()),
    }
    Ok(out)
}

fn metaspace(rule: &Metaspace, text: &str, starts_document: bool, out: &mut String) {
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
    let mut from = 0;
    for space in memchr::memchr_iter(b' ', text.as_bytes()) {
        out.push_str(&text[from..space]);
        out.push(mark);
        from = space + 1;
    }
    out.push_str(&text[from..]);
}
