//! Words, as far as token ids show them.
//!
//! Runs of tokens would make texts look more alike than they are: a path or a Chinese character is
//! several tokens, and the runs within it survive any change around it.

use std::hint::select_unpredictable;

use super::sketch::ODD;

/// The token holds white space, or the start of a Chinese or Japanese character.
const STARTS: u8 = 1;
/// It holds only white space, which belongs to the word after it.
const BLANK: u8 = 2;
/// The bits from here on count the further such characters in it, each of which is a word too.
const MORE_SHIFT: u8 = 2;
const MOST_WORDS_A_TOKEN: usize = 3;
/// Past this many tokens without a space, as in Thai or DNA, each token counts as a word.
const LONGEST_WORD: u32 = 16;
/// Ids are dense in every tokenizer in use, and this bounds the table where they are not.
const MAX_IDS: u32 = 1 << 24;

/// Says of each id whether it starts a word. Each id that it does not know is a word.
#[derive(Default)]
pub(crate) struct WordStarts(Vec<u8>);

impl WordStarts {
    pub(crate) fn of<'a>(vocabulary: impl Iterator<Item = (u32, &'a str)> + Clone) -> Self {
        let has = |wanted: &[&str]| vocabulary.clone().any(|(_, token)| wanted.contains(&token));
        let kind_of = match (has(&["ĠĠ", "Ġthe"]), has(&["▁", " "]), has(&["Ġ"])) {
            (true, ..) | (_, false, true) => of_byte_level,
            (_, true, _) => of_characters,
            _ => of_word_piece,
        };
        let mut kinds = Vec::new();
        for (id, token) in vocabulary.filter(|(id, _)| *id < MAX_IDS) {
            kinds.resize(kinds.len().max(id as usize + 1), 0);
            kinds[id as usize] = kinds[id as usize].max(kind_of(token));
        }
        Self(kinds)
    }

    /// A hash of each word in `ids`, which holds at least one id of `width` bytes.
    pub(super) fn hashes(&self, ids: &[u8], width: usize) -> Vec<[u8; 8]> {
        match width {
            2 => self.hashes_of::<2>(ids.as_chunks().0),
            3 => self.hashes_of::<3>(ids.as_chunks().0),
            _ => self.hashes_of::<4>(ids.as_chunks().0),
        }
    }

    /// No processor predicts where words end, so this has no branches.
    fn hashes_of<const W: usize>(&self, ids: &[[u8; W]]) -> Vec<[u8; 8]> {
        let mut words = vec![[0; 8]; ids.len() * MOST_WORDS_A_TOKEN];
        let mut last = 0;
        let mut word = 0_u64;
        let mut length = 0_u32;
        let mut follows_blank = true;
        for id in ids {
            let mut wide = [0; 8];
            wide[..W].copy_from_slice(id);
            let id = u64::from_le_bytes(wide);
            let kind = self.0.get(id as usize).copied().unwrap_or(STARTS);
            let may_start = kind & STARTS != 0;
            length = select_unpredictable(may_start, 0, length.wrapping_add(1));
            let starts = (may_start & !follows_blank) | (length >= LONGEST_WORD);
            follows_blank = kind & BLANK != 0;
            last += usize::from(starts);
            word = select_unpredictable(starts, 0, word.rotate_left(23))
                .wrapping_add((id + 1).wrapping_mul(ODD[1]));
            // The token's hash stands for its last character, and zeros for those before.
            last += usize::from(kind >> MORE_SHIFT);
            words[last] = word.to_le_bytes();
        }
        words.truncate(last + 1);
        words
    }
}

/// GPT-2's spelling, in which each character stands for a byte.
fn of_byte_level(token: &str) -> u8 {
    of_bytes(token.chars().map(|spelled| match spelled {
        'Ġ' | 'Ċ' | 'ĉ' | 'č' => b' ',
        other => u8::try_from(other).unwrap_or(0),
    }))
}

/// SentencePiece's spelling.
fn of_characters(token: &str) -> u8 {
    let byte = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match byte.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => of_bytes([byte].into_iter()),
        None => of_bytes(token.replace('▁', " ").bytes()),
    }
}

/// A vocabulary that has no spaces.
fn of_word_piece(token: &str) -> u8 {
    if token.starts_with("##") { 0 } else { STARTS }
}

fn of_bytes(mut bytes: impl Iterator<Item = u8> + Clone) -> u8 {
    // In UTF-8 these start U+3000 to U+9FFF, and the full-width forms.
    let characters = bytes.clone().filter(|byte| matches!(byte, 0xE3..=0xE9 | 0xEF)).count();
    if characters > 0 {
        STARTS | (characters.min(MOST_WORDS_A_TOKEN) as u8 - 1) << MORE_SHIFT
    } else if bytes.clone().all(|byte| byte.is_ascii_whitespace()) {
        STARTS | BLANK
    } else if bytes.any(|byte| byte.is_ascii_whitespace()) {
        STARTS
    } else {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of words that these tokens make.
    fn count(tokens: &[&str]) -> usize {
        let ids: Vec<_> = (0..tokens.len() as u16).flat_map(u16::to_le_bytes).collect();
        WordStarts::of((0..).zip(tokens.iter().copied())).hashes(&ids, 2).len()
    }

    #[test]
    fn words_are_found_in_each_spelling_of_a_vocabulary() {
        assert_eq!(count(&["un", "do", "Ċ", "Ġ", "Ġit", "/", "all", "Ġ", "ä¸", "Ń", "æĸĩ"]), 4);
        assert_eq!(
            count(&["▁un", "do", "<0x0A>", "▁", "it", "中", "<0xE6>", "<0x96>", "<0x87>"]),
            4
        );
        assert_eq!(count(&["▁", "中文", "的"]), 3);
        assert_eq!(count(&["un", "##do", "it"]), 2);
        assert_eq!(count(&[&["Ġ"][..], &["a"; 20]].concat()), 6);
    }
}
