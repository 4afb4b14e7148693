//! Finding any of many passages in a folded text.
//!
//! A Bloom filter holds the windows at each passage's first [`STRIDE`] places, so one probe every
//! [`STRIDE`] bytes of a text meets one of them. Only then are passages looked up, by their first
//! bytes, and compared in full. No hit rests on a hash.

use std::{collections::HashMap, hash::BuildHasher, ops::Range};

use foldhash::fast::FixedState;

use super::fold::fold;

/// A shorter text, of under seven English words or so, is in too many documents by chance.
pub(super) const SHORTEST: usize = 32;
/// A passage is cut into pieces of at least this size, about fifty words, so that a document is
/// found that has a good part of a long one.
const PIECE: usize = 256;
const WINDOW: usize = 20;
const STRIDE: usize = SHORTEST - WINDOW + 1;
const FILTER_BITS_A_WINDOW: usize = 16;
const BATCH: usize = 64;

/// Where a passage comes from.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub set: u32,
    pub file: u32,
    pub row: u64,
}

struct Piece {
    /// The hash of its first [`SHORTEST`] bytes.
    head: u64,
    bytes: Range<usize>,
    source: Source,
}

/// The folded passages.
#[derive(Default)]
pub(super) struct Passages {
    bytes: Vec<u8>,
    pieces: Vec<Piece>,
}

impl Passages {
    /// Says whether the text is long enough to be a passage.
    pub(super) fn add(&mut self, text: &str, source: Source) -> bool {
        let start = self.bytes.len();
        fold(text, &mut self.bytes);
        let length = self.bytes.len() - start;
        if length < SHORTEST {
            self.bytes.truncate(start);
            return false;
        }
        let count = (length / PIECE).max(1);
        for piece in 0..count {
            let bytes = start + length * piece / count..start + length * (piece + 1) / count;
            self.pieces.push(Piece { head: head(&self.bytes[bytes.clone()]), bytes, source });
        }
        true
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.len()
    }
}

pub(super) struct Index {
    bytes: Vec<u8>,
    /// Sorted by head, set and bytes. Within a set, none starts with another.
    pieces: Vec<Piece>,
    by_head: HashMap<u64, Range<u32>, FixedState>,
    filter: Vec<u64>,
}

impl Index {
    pub(super) fn new(Passages { bytes, mut pieces }: Passages) -> Self {
        let mut filter = vec![0; pieces.len() * STRIDE * FILTER_BITS_A_WINDOW / 64 + 1];
        let text = |piece: &Piece| &bytes[piece.bytes.clone()];
        for window in pieces.iter().flat_map(|piece| text(piece).array_windows().take(STRIDE)) {
            let (word, bits) = probe(window, filter.len());
            filter[word] |= bits;
        }
        let group = |piece: &Piece| (piece.head, piece.source.set);
        let within = |a: &Piece, b: &Piece| (text(a), a.bytes.start).cmp(&(text(b), b.bytes.start));
        pieces.sort_unstable_by(|a, b| group(a).cmp(&group(b)).then_with(|| within(a, b)));
        pieces.dedup_by(|long, short| {
            group(long) == group(short) && text(long).starts_with(text(short))
        });
        let mut by_head = HashMap::with_capacity_and_hasher(pieces.len(), FixedState::default());
        for (piece, at) in pieces.iter().zip(0..) {
            by_head.entry(piece.head).or_insert(at..at).end = at + 1;
        }
        Self { bytes, pieces, by_head, filter }
    }

    /// The first passage of each set that the folded `text` contains, in the order of the text.
    pub(super) fn find(&self, text: &[u8]) -> Vec<Source> {
        let mut found = Vec::new();
        let probes = (text.len() + STRIDE).saturating_sub(WINDOW) / STRIDE;
        for first in (0..probes).step_by(BATCH) {
            // The filter is larger than a core's cache. Hashing first lets all the reads overlap.
            let mut batch = [(0, 0); BATCH];
            let batch = &mut batch[..BATCH.min(probes - first)];
            let windows = text[first * STRIDE..].array_windows().step_by(STRIDE);
            for (slot, window) in batch.iter_mut().zip(windows) {
                *slot = probe(window, self.filter.len());
            }
            let passes = |&(word, bits): &(usize, u64)| u64::from(self.filter[word] & bits == bits);
            let mut passed =
                batch.iter().rev().fold(0, |passed, probe| passed << 1 | passes(probe));
            while passed != 0 {
                let at = (first + passed.trailing_zeros() as usize) * STRIDE;
                passed &= passed - 1;
                for start in at.saturating_sub(STRIDE - 1)..=at {
                    self.match_start(&text[start..], &mut found);
                }
            }
        }
        found
    }

    fn match_start(&self, text: &[u8], found: &mut Vec<Source>) {
        if text.len() < SHORTEST {
            return;
        }
        let Some(range) = self.by_head.get(&head(text)) else { return };
        let mut rest = &self.pieces[range.start as usize..range.end as usize];
        // Thousands of questions may start alike, so they are searched and not tried one by one.
        while let Some(set) = rest.first().map(|piece| piece.source.set) {
            let (pieces, later) = rest.split_at(rest.partition_point(|p| p.source.set == set));
            rest = later;
            if found.iter().any(|source| source.set == set) {
                continue;
            }
            let bytes = |piece: &Piece| &self.bytes[piece.bytes.clone()];
            let nearest = pieces[..pieces.partition_point(|piece| bytes(piece) <= text)].last();
            found.extend(nearest.filter(|piece| text.starts_with(bytes(piece))).map(|p| p.source));
        }
    }
}

fn head(text: &[u8]) -> u64 {
    FixedState::default().hash_one(&text[..SHORTEST])
}

/// A window's word in the filter, and its four bits there.
#[inline]
fn probe(window: &[u8; WINDOW], words: usize) -> (usize, u64) {
    let eight = |at: usize| u64::from_le_bytes(std::array::from_fn(|byte| window[at + byte]));
    let mix = |a: u64, b: u64| {
        let product = u128::from(a ^ 0x243F_6A88_85A3_08D3) * u128::from(b ^ 0x9E37_79B9_7F4A_7C15);
        product as u64 ^ (product >> 64) as u64
    };
    let hash = mix(mix(eight(0), eight(8)), eight(WINDOW - 8));
    let bits = [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
    (((u128::from(hash) * words as u128) >> 64) as usize, bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two letters and a shared start make passages that begin alike, or contain one another.
    #[test]
    fn it_finds_what_a_plain_search_finds() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut letters = |most| -> String {
            (0..rng.usize(..most)).map(|_| if rng.bool() { 'a' } else { 'b' }).collect()
        };
        let mut hits = 0;
        for _ in 0..200 {
            let start = letters(4) + &"ab".repeat(14);
            let texts: Vec<_> = (0..12).map(|_| start.clone() + &letters(12)).collect();
            let mut passages = Passages::default();
            for (text, at) in texts.iter().zip(0..) {
                passages.add(text, Source { set: at % 3, file: 0, row: at.into() });
            }
            let index = Index::new(passages);
            for _ in 0..20 {
                let text = letters(30) + &start + &letters(12);
                let has = |at: &usize| texts[*at].len() >= SHORTEST && text.contains(&texts[*at]);
                let found = index.find(text.as_bytes());
                assert!(found.iter().all(|source| has(&(source.row as usize))));
                let sets = (0..3).filter(|set| (*set..12).step_by(3).any(|at| has(&at)));
                assert_eq!(found.len(), sets.count());
                hits += found.len();
            }
        }
        assert!(hits > 500, "{hits}");
    }
}
