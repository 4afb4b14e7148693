//! All of the loader's randomness. It is part of a stored format, so it comes from xxh3 alone.

use shardmill_store::checksum;

const ROUNDS: u64 = 8;

/// Names a stream of random numbers, and is itself one such number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub u64);

/// What a key is for, so that no two uses share one.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Epoch = 1,
    Noise = 2,
    Rank = 3,
    Extents = 4,
    Rows = 5,
    Lanes = 6,
    Deal = 7,
}

impl Key {
    #[inline]
    pub fn with(self, word: u64) -> Self {
        Self(checksum(self.0, &word.to_le_bytes()))
    }

    pub fn of(self, purpose: Purpose) -> Self {
        self.with(purpose as u64)
    }

    /// A number below `bound`.
    pub fn below(self, bound: u64) -> u64 {
        ((u128::from(self.0) * u128::from(bound)) >> 64) as u64
    }

    /// Where this key's permutation of `0..len` takes `index`.
    pub fn permute(self, len: u64, index: u64) -> u64 {
        walk(len, index, |mut left, mut right, mask| {
            for round in 0..ROUNDS {
                (left, right) = (right, left ^ (self.with(right << 8 | round).0 & mask));
            }
            (left, right)
        })
    }

    /// The inverse of [`Key::permute`].
    pub fn unpermute(self, len: u64, index: u64) -> u64 {
        walk(len, index, |mut left, mut right, mask| {
            for round in (0..ROUNDS).rev() {
                (left, right) = (right ^ (self.with(left << 8 | round).0 & mask), left);
            }
            (left, right)
        })
    }
}

/// Applies a Feistel network over a power of four until the result falls below `len` again.
fn walk(len: u64, mut index: u64, network: impl Fn(u64, u64, u64) -> (u64, u64)) -> u64 {
    if len <= 1 {
        return index;
    }
    // With halves of fewer bits, eight rounds leave some permutations far likelier than others.
    let half = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(3);
    let mask = (1 << half) - 1;
    loop {
        let (left, right) = network(index >> half, index & mask, mask);
        index = left << half | right;
        if index < len {
            return index;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unpermute_undoes_permute_at_every_length() {
        for len in (1..200).chain([4096, 4097]) {
            for index in 0..len {
                let moved = Key(len).permute(len, index);
                assert!(moved < len);
                assert_eq!(Key(len).unpermute(len, moved), index);
            }
        }
        let len = (1 << 45) + 3;
        assert_eq!(Key(1).unpermute(len, Key(1).permute(len, len - 1)), len - 1);
    }

    #[test]
    fn every_order_of_four_is_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for seed in 0..24_000 {
            let key = Key(0).with(seed);
            *counts.entry([0, 1, 2, 3].map(|index| key.permute(4, index))).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (870..1130).contains(count)), "{counts:?}");
    }
}
