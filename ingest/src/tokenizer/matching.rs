//! Where the added tokens lie in a text.
//!
//! The library finds their spellings, and their flags are applied here. Where two tokens overlap,
//! the library would differ from transformers, which always searches on from the end of a spelling.
//! So it finds Pythia's runs of spaces in white space that another token has stripped.

use std::mem;

use regex_syntax::is_word_character;
use serde_json::Value;
use tokenizers::{pipeline::PatternMatcher, vocab::AddedVocabulary};

use super::Ids;

#[derive(Clone, Copy, Default, PartialEq)]
struct Flags {
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
}

pub(super) struct Matching {
    /// The tokens that have a flag, in the order of their ids.
    flagged: Vec<(u32, Flags)>,
    parse_special_tokens: bool,
}

impl Matching {
    /// Takes the flags out of the added tokens of `file`.
    pub(super) fn take(file: &mut Value, parse_special_tokens: bool) -> Self {
        let tokens = file["added_tokens"].as_array_mut().into_iter().flatten();
        let flagged = tokens.filter_map(|token| {
            let mut take = |flag: &str| mem::replace(&mut token[flag], false.into()) == true;
            let flags = Flags {
                single_word: take("single_word"),
                lstrip: take("lstrip"),
                rstrip: take("rstrip"),
            };
            let id = token["id"].as_u64()?.try_into().ok()?;
            (flags != Flags::default()).then_some((id, flags))
        });
        Self { flagged: flagged.collect(), parse_special_tokens }
    }

    /// Appends the id of each added token, and gives `between` the other parts with their offsets.
    pub(super) fn split(
        &self,
        added: &AddedVocabulary,
        text: &str,
        is_normalized: bool,
        ids: &mut Ids,
        mut between: impl FnMut(&str, usize, &mut Ids) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        let (mut searched, mut taken) = (0, 0);
        while let Some(((start, end), id)) =
            added.extract_next(text, searched, is_normalized, !self.parse_special_tokens)
        {
            searched = end;
            let place = self.flagged.binary_search_by_key(&id, |(id, _)| *id);
            let flags = place.map_or(Flags::default(), |place| self.flagged[place].1);
            let (before, after) = (&text[..start], &text[end..]);
            if flags.single_word
                && (before.ends_with(is_word_character) || after.starts_with(is_word_character))
            {
                continue;
            }
            let start = if flags.lstrip { before.trim_end().len() } else { start };
            if taken < start {
                between(&text[taken..start], taken, ids)?;
            }
            ids.push(id);
            taken = if flags.rstrip { text.len() - after.trim_start().len() } else { end };
        }
        if taken < text.len() {
            between(&text[taken..], taken, ids)?;
        }
        Ok(())
    }
}
