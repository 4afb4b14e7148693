//! Telling a device's fault from rounding, when a replay is compared with its record.
//!
//! A GPU's backward pass adds in no fixed order. So a replay's weights drift from the recorded
//! ones, and each rank's loss gets a random gap that grows from step to step. A gap is a fault
//! only if it is a leap from the earlier ones, and a rank's fault only if the others are far closer.

use std::collections::{BTreeMap, VecDeque};

/// How far a loss in float32 moves with the order of its sums.
pub(super) const TOLERANCE: f64 = 1e-4;
/// The same in bfloat16.
pub(crate) const BF16_TOLERANCE: f64 = 5e-3;
/// Drift may make a gap this many times the widest of the last `MEMORY` steps,
const LEAP: f64 = 5.0;
const MEMORY: usize = 8;
/// up to this many times the tolerance.
const MOST_DRIFT: f64 = 10.0;
/// How many times the median gap a suspect's must be, if 1, 2, 3 or more shares of the batch lie
/// at or below that median. One gap is near 0 by chance far more often than several are.
const MARGINS: [f64; 4] = [1000.0, 150.0, 60.0, 40.0];

/// One rank's loss at one step.
pub(super) struct Share {
    pub rank: usize,
    /// Its rows and columns. Ranks that split a layer have the same, and are no second opinion.
    pub place: (usize, usize),
    /// Its targets with loss.
    pub tokens: u64,
    pub gap: f64,
}

/// The gaps that one figure has had.
pub(super) struct Drift {
    tolerance: f64,
    recent: VecDeque<f64>,
}

impl Drift {
    pub fn new(tolerance: f64) -> Self {
        Self { tolerance, recent: VecDeque::new() }
    }

    /// Whether rounding explains the next step's `gap`.
    pub fn admits(&mut self, gap: f64) -> bool {
        let is_admitted = gap <= self.allowed();
        self.recent.truncate(MEMORY - 1);
        self.recent.push_front(gap);
        is_admitted
    }

    /// The ranks whose gaps at the next step neither drift nor chance explains.
    pub fn suspects(&self, shares: &[Share]) -> Vec<usize> {
        // The mean over fewer targets is noisier.
        let weighted = |share: &Share, gap: f64| gap * (share.tokens as f64).sqrt();
        let mut by_place = BTreeMap::new();
        for share in shares {
            // The ledger has losses in float32, which hides any smaller gap.
            let gap = weighted(share, share.gap.max(f64::from(f32::EPSILON) / 4.0));
            let least = by_place.entry(share.place).or_insert(gap);
            *least = gap.min(*least);
        }
        let mut gaps = Vec::from_iter(by_place.into_values());
        gaps.sort_by(f64::total_cmp);
        let middle = gaps.len().saturating_sub(1) / 2;
        let Some(median) = gaps.get(middle) else { return Vec::new() };
        let limit = median * MARGINS[middle.min(MARGINS.len() - 1)];
        let stands_out = |it: &&Share| it.gap > self.allowed() && weighted(it, it.gap) > limit;
        shares.iter().filter(stands_out).map(|share| share.rank).collect()
    }

    fn allowed(&self) -> f64 {
        let widest = self.recent.iter().copied().fold(0.0, f64::max);
        (LEAP * widest).min(MOST_DRIFT * self.tolerance).max(self.tolerance)
    }
}

/// The relative difference, where `None` is NaN and equals itself.
pub(super) fn gap(old: Option<f64>, new: Option<f64>) -> f64 {
    let Some((old, new)) = old.zip(new) else {
        return if old == new { 0.0 } else { f64::INFINITY };
    };
    let gap = if old == new { 0.0 } else { (old - new).abs() / old.abs().max(new.abs()) };
    // A loss that was itself rounded to bfloat16 moves by a whole digit or not at all.
    if gap < 1.01 / 128.0 && is_bf16(old) && is_bf16(new) { 0.0 } else { gap }
}

/// Whether it has only eight significant bits, but for the rounding of a sum in float32.
fn is_bf16(value: f64) -> bool {
    (value as f32).to_bits().wrapping_add(2) & 0xffff <= 4
}

#[cfg(test)]
mod tests {
    use shardmill_store::checksum;

    use super::*;

    const RUNS: u64 = 1000;
    const STEPS: i32 = 30;

    /// How a simulated GPU's gaps come about. The first step repeats exactly, as its forward pass
    /// has the checkpoint's weights.
    #[derive(Clone, Copy, Debug)]
    struct Noise {
        /// The usual gap of the second step, and its factor from each step to the next.
        first: f64,
        growth: f64,
        /// Whether ranks have from 16 to 4,096 targets and gaps have Laplace's tails, or else
        /// 4,096 targets each and a normal distribution's.
        is_rough: bool,
    }

    /// The first step that does not repeat and its suspects. Rank 1 may be off by a `fault` there.
    fn replay(
        run: u64,
        ranks: usize,
        noise: Noise,
        fault: Option<(i32, f64)>,
    ) -> Option<Vec<usize>> {
        let mut draws = 0u64;
        let mut uniform = || {
            draws += 1;
            ((checksum(run, &draws.to_le_bytes()) >> 11) + 1) as f64 / (1u64 << 53) as f64
        };
        let mut drift = Drift::new(BF16_TOLERANCE);
        (1..=STEPS).find_map(|step| {
            let usual = if step == 1 { 0.0 } else { noise.first * noise.growth.powi(step - 2) };
            let share = |rank| {
                let (a, b) = (uniform(), uniform());
                let normal = (-2.0 * a.ln()).sqrt() * (std::f64::consts::TAU * b).cos().abs();
                let (size, tokens) = if noise.is_rough {
                    (-a.ln(), 16.0 * 256f64.powf(b))
                } else {
                    (normal, 4096.0)
                };
                let error = fault.filter(|(at, _)| (*at, rank) == (step, 1)).map_or(0.0, |it| it.1);
                let gap = usual * size * (4096.0 / tokens).sqrt() + error;
                Share { rank, place: (rank, 0), tokens: tokens as u64, gap }
            };
            let shares = Vec::from_iter((0..ranks).map(share));
            let suspects = drift.suspects(&shares);
            let widest = shares.iter().map(|share| share.gap).fold(0.0, f64::max);
            (!drift.admits(widest)).then_some(suspects)
        })
    }

    #[test]
    fn noise_alone_accuses_a_rank_in_under_one_run_of_a_hundred() {
        for ranks in [2, 3, 4, 5, 6, 8, 16, 64] {
            for (first, growth) in [(1e-3, 1.3), (2e-3, 1.0), (1e-5, 4.0), (2e-2, 1.0)] {
                for is_rough in [false, true] {
                    let noise = Noise { first, growth, is_rough };
                    let runs = (0..RUNS).filter_map(|run| replay(run, ranks, noise, None));
                    let accused = runs.filter(|suspects| !suspects.is_empty()).count() as u64;
                    assert!(100 * accused < RUNS, "{accused} on {ranks} ranks with {noise:?}");
                }
            }
        }
    }

    #[test]
    fn a_bad_rank_is_found_through_the_noise() {
        let noise = Noise { first: 1e-4, growth: 1.1, is_rough: false };
        for (ranks, error) in [(2, 1.0), (2, f64::INFINITY), (4, 0.1), (8, 0.02), (64, 0.02)] {
            for fault in [(1, 0.01), (10, error)] {
                let finds = |run: &u64| replay(*run, ranks, noise, Some(fault)) == Some(vec![1]);
                let found = (0..200).filter(finds).count();
                assert!(found >= 198, "{found} of 200 on {ranks} ranks, for {fault:?}");
            }
        }
    }

    #[test]
    fn drift_that_outgrows_the_tolerance_still_repeats() {
        let noise = Noise { first: 2e-4, growth: 1.13, is_rough: false };
        assert!((0..200).all(|run| replay(run, 8, noise, None).is_none()));
    }

    #[test]
    fn ranks_with_the_same_rows_are_one_opinion() {
        let share = |rank: usize| Share {
            rank,
            place: (rank / 8, 0),
            tokens: 99,
            gap: [1e-4, 1e-2][rank / 8],
        };
        assert_eq!(Drift::new(TOLERANCE).suspects(&Vec::from_iter((0..16).map(share))), [0; 0]);
    }

    #[test]
    fn the_last_digit_of_a_loss_in_bfloat16_is_no_gap() {
        assert_eq!(gap(Some(2.0), Some(2.015_625)), 0.0);
        assert!(gap(Some(2.0), Some(2.031_25)) > 0.015 && gap(Some(2.001), Some(2.015)) > 0.006);
    }
}
