//! BPE as tiktoken and SentencePiece run it. They have no list of merges: any two neighbours merge
//! if together they spell a token, the best token first, and of equals the leftmost.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

/// Marks a byte at which no part starts.
const NONE: u32 = u32::MAX;

/// Buffers that are kept from word to word.
#[derive(Default)]
pub(super) struct Merger {
    /// By the first byte of a part, where it ends and where the part before it starts.
    ends: Vec<u32>,
    before: Vec<u32>,
    /// The rank, start and end of each pair that could merge when it was noted.
    pairs: BinaryHeap<Reverse<(u32, u32, u32)>>,
}

impl Merger {
    /// The parts of `word` once all merges are done. At first there is one at each of `starts`.
    pub(super) fn parts(
        &mut self,
        word: &[u8],
        starts: impl Iterator<Item = usize>,
        rank: impl Fn(&[u8]) -> Option<u32>,
    ) -> impl Iterator<Item = Range<usize>> {
        let Self { ends, before, pairs } = self;
        for list in [&mut *ends, &mut *before] {
            list.clear();
            list.resize(word.len() + 1, NONE);
        }
        let note = |pairs: &mut BinaryHeap<_>, start: u32, end: u32| {
            let rank =
                word.get(start as usize..end as usize).filter(|_| end != NONE).and_then(&rank);
            pairs.extend(rank.map(|rank| Reverse((rank, start, end))));
        };
        let mut last = 0;
        for end in starts.skip(1).chain([word.len()]) {
            (ends[last], before[end]) = (end as u32, last as u32);
            if last > 0 {
                note(pairs, before[last], end as u32);
            }
            last = end;
        }
        while let Some(Reverse((_, start, end))) = pairs.pop() {
            let middle = ends[start as usize];
            if middle == NONE || ends[middle as usize] != end {
                continue;
            }
            (ends[start as usize], ends[middle as usize]) = (end, NONE);
            before[end as usize] = start;
            note(pairs, before[start as usize], end);
            note(pairs, start, ends[end as usize]);
        }
        let mut start = 0;
        std::iter::from_fn(move || {
            let part = (start < word.len()).then(|| start..ends[start] as usize)?;
            start = part.end;
            Some(part)
        })
    }

    /// Where the two parts meet that merge into `token`, if any do. A token comes about in the same
    /// way within every word, so these pairs alone give the same ids as all pairs would.
    pub(super) fn last_merge(
        &mut self,
        token: &[u8],
        starts: impl Iterator<Item = usize>,
        rank: impl Fn(&[u8]) -> Option<u32>,
    ) -> Option<usize> {
        let within = |part: &[u8]| if part.len() < token.len() { rank(part) } else { None };
        let second = self.parts(token, starts, within).nth(1)?;
        (second.end == token.len()).then_some(second.start)
    }
}
