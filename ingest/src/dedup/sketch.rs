//! MinHash of a document's runs of five words or tokens, at one hash a run.
//!
//! Each run's hash falls into one of the bins, which keeps its least (one-permutation hashing).
//! While a bin is empty, as in a short document, the runs are hashed again with another seed, and
//! rank behind those of earlier rounds.

use shardmill_store::checksum;

const BINS: usize = 128;
/// Two documents are compared if they agree in a whole band, as 99.7% of pairs at Jaccard 0.85 do.
pub(super) const BANDS: usize = 10;
const BAND_BINS: usize = 5;
/// Comparing, and not trusting the bands alone, keeps false hits from growing with the corpus. For
/// texts this is over three standard errors of the estimate away from both 0.85 and 0.5.
pub(super) const LEAST_FOR_WORDS: u8 = 72;
/// Runs of tokens make documents look more alike than runs of words do.
pub(super) const LEAST_FOR_TOKENS: u8 = 75;
const RUN_TOKENS: usize = 5;
/// A document this long that leaves a bin empty repeats itself, and its runs are worth sorting.
const REPETITIVE_TOKENS: usize = 2048;
const EMPTY: u64 = u64::MAX;
pub(super) const ODD: [u64; 2] = [0x9E37_79B9_7F4A_7C15, 0xD6E8_FEB8_6659_FD93];

/// Two bits of each bin.
pub(super) type Signature = [u8; BINS / 4];

pub(super) struct Sketch([u64; BINS]);

impl Sketch {
    /// Sketches ids of `width` bytes, of which there must be at least one.
    pub(super) fn of(ids: &[u8], width: usize) -> Self {
        match width {
            2 => Self::of_ids::<2>(ids.as_chunks().0),
            3 => Self::of_ids::<3>(ids.as_chunks().0),
            _ => Self::of_ids::<4>(ids.as_chunks().0),
        }
    }

    /// Sketches ids, or the hashes of words.
    pub(super) fn of_ids<const W: usize>(ids: &[[u8; W]]) -> Self {
        let mut bins = [EMPTY; BINS];
        runs(ids).for_each(|run| {
            let (bin, rank) = place(run, 0);
            bins[bin] = bins[bin].min(rank);
        });
        let mut empty = bins.iter().filter(|bin| **bin == EMPTY).count();
        if empty == 0 {
            return Self(bins);
        }
        let mut runs: Vec<_> = runs(ids).collect();
        if runs.len() > REPETITIVE_TOKENS {
            runs.sort_unstable();
            runs.dedup();
        }
        for round in 1..u64::from(u16::MAX) {
            for &run in &runs {
                let (bin, rank) = place(run, round);
                empty -= usize::from(bins[bin] == EMPTY);
                bins[bin] = bins[bin].min(rank);
            }
            if empty == 0 {
                break;
            }
        }
        Self(bins)
    }

    /// Only sketches with the same `salt` share bands.
    pub(super) fn bands(&self, salt: u64) -> [u64; BANDS] {
        std::array::from_fn(|band| {
            let bins: [_; BAND_BINS] =
                std::array::from_fn(|at| self.0[band * BAND_BINS + at].to_le_bytes());
            checksum(salt ^ band as u64, bins.as_flattened())
        })
    }

    pub(super) fn signature(&self) -> Signature {
        let byte = |bins: &[u64]| bins.iter().fold(0, |byte, bin| byte << 2 | *bin as u8 & 3);
        std::array::from_fn(|at| byte(&self.0[4 * at..4 * at + 4]))
    }
}

/// A count sketch of the runs of at least one id: each adds 1 or -1 to one counter. The runs that
/// two documents share cancel out, however many they are.
pub(super) fn counts(ids: &[u8], width: usize) -> Signature {
    let mut counts = [0_u8; BINS / 4];
    let add = |run: u64| {
        let (bin, _) = place(run, 0);
        counts[bin / 4] = counts[bin / 4].wrapping_add_signed(if bin % 2 == 0 { 1 } else { -1 });
    };
    match width {
        2 => runs::<2>(ids.as_chunks().0).for_each(add),
        3 => runs::<3>(ids.as_chunks().0).for_each(add),
        _ => runs::<4>(ids.as_chunks().0).for_each(add),
    }
    counts
}

/// The estimated number of runs that only one of two documents has, from their [`counts`].
pub(super) fn differences(a: &Signature, b: &Signature) -> u32 {
    let distance = |(a, b): (&u8, &u8)| u32::from(a.wrapping_sub(*b).cast_signed().unsigned_abs());
    a.iter().zip(b).map(|pair| distance(pair).pow(2)).sum()
}

/// A rolling hash, out of which each token is shifted again after `RUN_TOKENS` steps.
fn runs<const W: usize>(ids: &[[u8; W]]) -> impl Iterator<Item = u64> {
    let roll = |run: u64, id: &[u8; W]| {
        let mut wide = [0; 8];
        wide[..W].copy_from_slice(id);
        let id = u64::from_le_bytes(wide).wrapping_add(1).wrapping_mul(ODD[0]);
        (run << 64_usize.div_ceil(RUN_TOKENS)).wrapping_add(id)
    };
    let (first, rest) = ids.split_at((RUN_TOKENS - 1).min(ids.len() - 1));
    let mut run = first.iter().fold(0, roll);
    rest.iter().map(move |id| {
        run = roll(run, id);
        run
    })
}

/// A run's bin in one round, and its rank there.
#[inline(always)]
fn place(run: u64, round: u64) -> (usize, u64) {
    let product = u128::from(run ^ round.wrapping_mul(ODD[0])) * u128::from(ODD[1]);
    let hash = product as u64 ^ (product >> 64) as u64;
    (hash as usize % BINS, round << 48 | hash >> 16)
}

/// The estimated Jaccard similarity in percent, if it is at least `least`.
pub(super) fn similarity(a: &Signature, b: &Signature, least: u8) -> Option<u8> {
    Some(percent(a, b)).filter(|percent| *percent >= least)
}

/// The estimated Jaccard similarity.
pub(super) fn percent(a: &Signature, b: &Signature) -> u8 {
    let differing = |(a, b): (&[u8; 8], &[u8; 8])| {
        let bits = u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b);
        ((bits | bits >> 1) & 0x5555_5555_5555_5555).count_ones() as usize
    };
    let differing: usize = a.as_chunks().0.iter().zip(b.as_chunks().0).map(differing).sum();
    // A quarter of the bins that differ agree in their two bits by chance.
    100_usize.saturating_sub((400 * differing).div_ceil(3 * BINS)) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of pairs of `length` runs, with this Jaccard similarity, that are found.
    fn found(length: usize, jaccard: f64) -> f64 {
        let mut rng = fastrand::Rng::with_seed(0);
        let shared = (2.0 * length as f64 * jaccard / (1.0 + jaccard)).round() as usize;
        let pair = |_: &usize| {
            let mut ids = vec![0; 2 * (length + RUN_TOKENS - 1)];
            rng.fill(&mut ids);
            let a = Sketch::of(&ids, 2);
            rng.fill(&mut ids[..2 * (length - shared)]);
            let b = Sketch::of(&ids, 2);
            a.bands(0).iter().zip(b.bands(0)).any(|(a, b)| *a == b)
                && similarity(&a.signature(), &b.signature(), LEAST_FOR_WORDS).is_some()
        };
        (0..1000).filter(pair).count() as f64 / 1000.0
    }

    #[test]
    fn pairs_at_085_are_found_and_pairs_at_05_are_not_at_any_length() {
        for length in [25, 200, 2000] {
            let near = found(length, 0.85);
            let far = found(length, 0.5);
            assert!(near > 0.99 && far < 0.002, "{length}: {near}, {far}");
        }
    }

    #[test]
    fn one_token_fills_every_bin_as_does_one_run_repeated() {
        for ids in [&[0, 0][..], &[7; 100_000]] {
            assert!(!Sketch::of(ids, 2).0.contains(&EMPTY));
        }
    }
}
