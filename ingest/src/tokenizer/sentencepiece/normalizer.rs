//! A text as SentencePiece normalizes it, but with a space for each `▁`.

use super::{proto::Model, trie::Trie};
use crate::tokenizer::spaces::SPACE;

pub(super) struct Normalizer {
    /// The texts that are replaced, as the units of a double-array trie of Darts-clone.
    units: Vec<u32>,
    /// What they become. Each ends in a zero byte.
    replacements: String,
    /// The pieces that stay as they are written.
    verbatim: Option<Trie>,
    removes_extra_spaces: bool,
    adds_prefix: bool,
    adds_suffix: bool,
}

impl Normalizer {
    pub(super) fn new(model: &Model, verbatim: Option<Trie>) -> Result<Self, String> {
        let parts = || {
            let (size, rest) = model.charsmap.split_first_chunk()?;
            let (units, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
            Some((units, str::from_utf8(replacements).ok()?))
        };
        let (units, replacements) = match model.charsmap.is_empty() {
            true => Default::default(),
            false => parts().ok_or("its rules of normalization are damaged")?,
        };
        Ok(Self {
            units: units.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
            replacements: replacements.into(),
            verbatim,
            removes_extra_spaces: model.remove_extra_whitespaces,
            adds_prefix: model.add_dummy_prefix && !model.whitespace_as_suffix,
            adds_suffix: model.add_dummy_prefix && model.whitespace_as_suffix,
        })
    }

    pub(super) fn apply<'a>(&'a self, mut text: &'a str, out: &mut String) {
        out.clear();
        while self.removes_extra_spaces
            && let Some((" ", rest)) = self.next(text)
        {
            text = rest;
        }
        if text.is_empty() {
            return;
        }
        out.extend(self.adds_prefix.then_some(' '));
        if self.units.is_empty() && !self.removes_extra_spaces {
            out.push_str(std::mem::take(&mut text));
        }
        let mut drops_spaces = self.removes_extra_spaces;
        while let Some((part, rest)) = self.next(text) {
            let part = if drops_spaces { part.trim_start_matches(' ') } else { part };
            if !part.is_empty() {
                out.push_str(part);
                drops_spaces = self.removes_extra_spaces && part.ends_with(' ');
            }
            text = rest;
        }
        if memchr::memmem::find(out.as_bytes(), "▁".as_bytes()).is_some() {
            *out = out.replace(SPACE, " ");
        }
        if self.removes_extra_spaces {
            out.truncate(out.trim_end_matches(' ').len());
        }
        out.extend(self.adds_suffix.then_some(' '));
    }

    /// What the start of `text` becomes, and the rest of it.
    #[inline]
    fn next<'a>(&'a self, text: &'a str) -> Option<(&'a str, &'a str)> {
        let first = text.chars().next()?;
        let verbatim = self.verbatim.as_ref().and_then(|it| it.prefixes(text.as_bytes()).last());
        Some(match verbatim {
            Some((length, _)) => text.split_at(length),
            None => self.replace(text).unwrap_or_else(|| text.split_at(first.len_utf8())),
        })
    }

    /// By the longest rule that matches the start of `text`.
    #[inline]
    fn replace<'a>(&'a self, text: &'a str) -> Option<(&'a str, &'a str)> {
        // A unit has its label in the low byte, a bit for a leaf, a bit that scales the offset to
        // its children, and that offset. A leaf has the top bit, and a value below it.
        const LEAF: u32 = 1 << 31;
        let offset = |unit: u32| ((unit >> 10) << ((unit & 1 << 9) >> 6)) as usize;
        let mut at = offset(*self.units.first()?);
        let mut longest = None;
        for (byte, length) in text.bytes().zip(1..) {
            at ^= usize::from(byte);
            let child = self.units.get(at).filter(|unit| *unit & (LEAF | 0xFF) == u32::from(byte));
            let Some(&unit) = child else { break };
            at ^= offset(unit);
            if unit & 1 << 8 != 0 {
                longest = Some((self.units.get(at)? & !LEAF, length));
            }
        }
        let (start, length) = longest?;
        let (replacement, _) = self.replacements.get(start as usize..)?.split_once('\0')?;
        Some((replacement, text.get(length..)?))
    }
}
