//! Gopher's rules against repetition (Rae et al. 2021, table A1).

use std::hash::{BuildHasher, RandomState};

use foldhash::quality::FixedState;

use super::{
    Outcome, at_most,
    words::{Words, mix},
};

/// The rule for each length of n-gram from 2 on, with the share of the characters that it allows.
/// Up to [`LONGEST_TOP_GRAM`] only the most frequent n-gram counts, and beyond it all that recur.
const GRAMS: [(&str, f64); 9] = [
    ("gopher:top_2_gram", 0.20),
    ("gopher:top_3_gram", 0.18),
    ("gopher:top_4_gram", 0.16),
    ("gopher:duplicate_5_grams", 0.15),
    ("gopher:duplicate_6_grams", 0.14),
    ("gopher:duplicate_7_grams", 0.13),
    ("gopher:duplicate_8_grams", 0.12),
    ("gopher:duplicate_9_grams", 0.11),
    ("gopher:duplicate_10_grams", 0.10),
];
const LONGEST_TOP_GRAM: usize = 4;
const EMPTY: u32 = u32::MAX;

/// Finds equal lines or n-grams by their hashes. Its buffers serve one text after another.
#[derive(Default)]
pub(super) struct Repeats {
    keys: Vec<u64>,
    /// For each key, the place of the first that equals it.
    first: Vec<u32>,
    slots: Vec<u32>,
    /// It keeps a crafted text from crowding the slots, and changes no result.
    seed: RandomState,
    /// The first word of each n-gram in `keys`.
    starts: Vec<u32>,
    counts: Vec<u32>,
}

/// The pieces of a text that equal an earlier one.
pub(super) struct Duplicates {
    pub pieces: usize,
    pub chars: usize,
}

impl Repeats {
    /// Fills `first`.
    fn group(&mut self) {
        let size = (4 * self.keys.len()).next_power_of_two().max(2);
        let (factor, shift) = (self.seed.hash_one(0) | 1, 64 - size.trailing_zeros());
        self.slots.clear();
        self.slots.resize(size, EMPTY);
        self.first.clear();
        let Self { keys, slots, first, .. } = self;
        first.extend(keys.iter().zip(0..).map(|(key, place)| {
            let mut slot = (key.wrapping_mul(factor) >> shift) as usize;
            loop {
                // An empty slot is taken without a branch, which would be mispredicted often.
                let found = slots[slot].min(place);
                slots[slot] = found;
                if keys[found as usize] == *key {
                    return found;
                }
                slot = (slot + 1) & (size - 1);
            }
        }));
    }

    pub(super) fn duplicates(&mut self, pieces: &[&str]) -> Duplicates {
        self.keys.clear();
        self.keys.extend(pieces.iter().map(|piece| FixedState::default().hash_one(piece)));
        self.group();
        let mut found = Duplicates { pieces: 0, chars: 0 };
        for ((piece, first), place) in pieces.iter().zip(&self.first).zip(0..) {
            if *first != place {
                found.pieces += 1;
                found.chars += piece.chars().count();
            }
        }
        found
    }

    /// `lines` are all lines of `text`, which has `chars` characters.
    pub(super) fn check_lines(&mut self, text: &str, lines: &[&str], chars: usize) -> Outcome {
        let lines: Vec<_> = lines.iter().copied().filter(|line| !line.is_empty()).collect();
        let in_lines = self.duplicates(&lines);
        if in_lines.pieces == 0 {
            return Ok(());
        }
        let paragraphs =
            super::split(text.trim(), "\n\n").map(|piece| piece.trim_start_matches('\n'));
        let paragraphs: Vec<_> = paragraphs.filter(|piece| !piece.is_empty()).collect();
        let found = self.duplicates(&paragraphs);
        let what = "of its paragraphs are duplicates";
        at_most("gopher:duplicate_paragraphs", found.pieces, paragraphs.len(), 0.3, what)?;
        let what = "of its characters are in duplicate paragraphs";
        at_most("gopher:duplicate_paragraph_chars", found.chars, chars, 0.2, what)?;
        let what = "of its lines are duplicates";
        at_most("gopher:duplicate_lines", in_lines.pieces, lines.len(), 0.3, what)?;
        let what = "of its characters are in duplicate lines";
        at_most("gopher:duplicate_line_chars", in_lines.chars, chars, 0.2, what)
    }

    /// An n-gram recurs only if both of the shorter ones within it do, so each round looks at far
    /// fewer places than the one before.
    pub(super) fn check_grams(&mut self, words: &Words, chars: usize) -> Outcome {
        self.keys.clear();
        self.keys.extend(words.keys.windows(2).map(|pair| mix(pair[0]) ^ pair[1]));
        self.starts.clear();
        self.starts.extend(0..self.keys.len() as u32);
        for ((rule, limit), n) in GRAMS.into_iter().zip(2..) {
            if self.keys.is_empty() {
                break;
            }
            self.group();
            self.counts.clear();
            self.counts.resize(self.keys.len(), 0);
            self.first.iter().for_each(|first| self.counts[*first as usize] += 1);
            let length = |start: u32| {
                (words.offsets[start as usize + n] - words.offsets[start as usize]) as usize
            };
            if n <= LONGEST_TOP_GRAM {
                let most = self.counts.iter().copied().max().unwrap_or(0);
                let top = self.counts.iter().position(|count| *count == most).unwrap_or(0);
                let covered = (length(self.starts[top]) + n - 1) * most as usize;
                at_most(rule, covered, chars, limit, "of its characters are in one n-gram")?;
            } else {
                let covered = self.repeated_chars(n as u32, length);
                at_most(rule, covered, chars, limit, "of its characters are in repeated n-grams")?;
            }
            self.lengthen(words, n);
        }
        Ok(())
    }

    /// The characters in n-grams that were seen before, with no word counted twice.
    fn repeated_chars(&mut self, n: u32, length: impl Fn(u32) -> usize) -> usize {
        let seen = &mut self.slots[..self.keys.len()];
        seen.fill(0);
        let (mut chars, mut next) = (0, 0);
        for (&start, &first) in self.starts.iter().zip(&self.first) {
            if start >= next && std::mem::replace(&mut seen[first as usize], 1) == 1 {
                chars += length(start);
                next = start + n;
            }
        }
        chars
    }

    /// Goes from the n-grams to those of one word more that may recur.
    fn lengthen(&mut self, words: &Words, n: usize) {
        let Self { keys, first, starts, counts, .. } = self;
        let recurs = |at: usize| counts[first[at] as usize] > 1;
        let mut kept = 0;
        for at in 1..keys.len() {
            let start = starts[at - 1];
            let keeps = recurs(at - 1) & recurs(at) & (starts[at] == start + 1);
            (keys[kept], starts[kept]) = (keys[at - 1], start);
            kept += usize::from(keeps);
        }
        keys.truncate(kept);
        starts.truncate(kept);
        for (key, start) in keys.iter_mut().zip(starts) {
            *key = mix(*key) ^ words.keys[*start as usize + n];
        }
    }
}
