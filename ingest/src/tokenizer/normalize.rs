//! The engine's normalizers, with a table for the ASCII parts of a text in front of the slow ones.

use std::borrow::Cow;

use tokenizers::pipeline::{Normalize, Normalizer, normalize_all};

/// In a table, this stands for a character that is removed.
const REMOVED: u8 = 0x80;

/// What the first normalizer makes of each ASCII character that has only ASCII beside it.
pub(super) struct AsciiTable([u8; 128]);

impl AsciiTable {
    /// SentencePiece's normalizer works on one grapheme at a time, and BERT's on one character with
    /// its marks. So neither looks across two ASCII characters, unless they are CR and LF.
    pub(super) fn of(normalizers: &[Normalizer]) -> Option<Self> {
        let first = normalizers.first();
        let first =
            first.filter(|it| matches!(it, Normalizer::Precompiled(_) | Normalizer::Bert(_)))?;
        let mut table = [REMOVED; 128];
        for (byte, place) in (0..).zip(&mut table) {
            match first.normalize(str::from_utf8(&[byte]).ok()?).ok()?.as_bytes() {
                [] => {}
                [byte] => *place = *byte,
                _ => return None,
            }
        }
        Some(Self(table))
    }

    fn apply(&self, normalizer: &Normalizer, mut text: &str) -> tokenizers::Result<String> {
        let is_plain = |byte: &u8| byte.is_ascii() && *byte != b'\r';
        let mut out = Vec::with_capacity(text.len());
        while !text.is_empty() {
            // The plain character on each side of the others goes with them.
            let other = text.bytes().position(|byte| !is_plain(&byte));
            let (plain, rest) = text.split_at(other.map_or(text.len(), |at| at.saturating_sub(1)));
            let start = out.len();
            out.extend(plain.bytes().map(|byte| self.0[usize::from(byte % 128)]));
            if !out[start..].is_ascii() {
                let mapped = out.split_off(start);
                out.extend(mapped.into_iter().filter(|&byte| byte != REMOVED));
            }
            let is_border = |two: &[u8]| two.iter().all(|byte| is_plain(byte) && self.keeps(*byte));
            let end =
                rest.as_bytes().windows(2).position(is_border).map_or(rest.len(), |at| at + 1);
            out.extend(normalizer.normalize(&rest[..end])?.as_bytes());
            text = &rest[end..];
        }
        Ok(String::from_utf8(out)?)
    }

    /// Marks on both sides of a character that is removed would meet.
    fn keeps(&self, byte: u8) -> bool {
        self.0[usize::from(byte % 128)] != REMOVED
    }
}

pub(super) fn normalize<'a>(
    normalizers: &[Normalizer],
    table: Option<&AsciiTable>,
    text: &'a str,
) -> tokenizers::Result<Cow<'a, str>> {
    let Some((table, (first, others))) = table.zip(normalizers.split_first()) else {
        return normalize_all(normalizers, text);
    };
    let text = table.apply(first, text)?;
    Ok(if others.is_empty() { text } else { normalize_all(others, &text)?.into_owned() }.into())
}
