//! A run of tokens in memory, as narrow as they are stored.

use std::ops::Range;

/// Consecutive tokens of a dataset, with their document boundaries and loss mask.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens {
    /// The bytes of an id: 2, 3 or 4.
    pub width: usize,
    /// Little-endian ids, back to back.
    pub ids: Vec<u8>,
    /// The number, in the dataset, of the document that holds the first token.
    pub first_document: u64,
    /// The offsets at which documents start, rising. 0 is among them if one starts there.
    pub starts: Vec<usize>,
    /// The offsets at which the loss mask flips, rising. Tokens before the first one have loss.
    pub flips: Vec<usize>,
}

impl Tokens {
    /// No tokens, of ids that are `width` bytes.
    pub fn new(width: usize) -> Self {
        Self { width, ids: Vec::new(), first_document: 0, starts: Vec::new(), flips: Vec::new() }
    }

    /// How many tokens there are.
    pub fn len(&self) -> usize {
        self.ids.len() / self.width
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Widens the ids from offset `from` on into `out`, until either ends.
    #[inline(always)]
    pub fn widen<T: From<u32>>(&self, from: usize, out: &mut [T]) {
        #[inline(always)]
        fn widen<const W: usize, T: From<u32>>(ids: &[u8], out: &mut [T]) {
            for (id, out) in ids.as_chunks::<W>().0.iter().zip(out) {
                let mut wide = [0; 4];
                wide[..W].copy_from_slice(id);
                *out = u32::from_le_bytes(wide).into();
            }
        }
        let ids = &self.ids[from * self.width..];
        match self.width {
            2 => widen::<2, T>(ids, out),
            3 => widen::<3, T>(ids, out),
            _ => widen::<4, T>(ids, out),
        }
    }

    /// All ids, widened.
    pub fn to_vec(&self) -> Vec<u32> {
        let mut ids = vec![0; self.len()];
        self.widen(0, &mut ids);
        ids
    }

    /// For each token, whether it has loss.
    pub fn mask(&self) -> Vec<bool> {
        let mut mask = vec![true; self.len()];
        for pair in self.flips.chunks(2) {
            mask[pair[0]..pair.get(1).copied().unwrap_or(self.len())].fill(false);
        }
        mask
    }

    /// Makes the tokens from offset `at` on, which is past every flip, have loss or not.
    pub(crate) fn set_loss(&mut self, at: usize, loss: bool) {
        if self.flips.len().is_multiple_of(2) != loss {
            self.flips.push(at);
        }
    }

    /// Appends a part of `other`.
    pub fn extend(&mut self, other: &Self, part: Range<usize>) {
        let at = self.len();
        self.ids.extend_from_slice(&other.ids[part.start * self.width..part.end * self.width]);
        self.extend_marks(at, &other.starts, &other.flips, part);
    }

    /// Appends the boundaries and the mask of `part` of another run, whose ids are put at `at`.
    pub(crate) fn extend_marks(
        &mut self,
        at: usize,
        starts: &[usize],
        flips: &[usize],
        part: Range<usize>,
    ) {
        let before = |marks: &[usize], end: usize| marks.partition_point(|&mark| mark < end);
        let moved = |mark: &usize| at + mark - part.start;
        let starts = &starts[before(starts, part.start)..before(starts, part.end)];
        self.starts.extend(starts.iter().map(moved));
        let passed = before(flips, part.start + 1);
        self.set_loss(at, passed.is_multiple_of(2));
        self.flips.extend(flips[passed..before(flips, part.end)].iter().map(moved));
    }
}
