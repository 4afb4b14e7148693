//! The loops that touch every token of a batch.

use std::iter::zip;

use shardmill_shards::{Tokens, vectorized};

/// Fills `out` with the ids from offset `from` on, until either ends.
pub(super) fn widen(tokens: &Tokens, from: usize, out: &mut [i64]) {
    vectorized(
        #[inline(always)]
        || tokens.widen(from, out),
    );
}

/// The same for `inputs`, and for `targets` from one id later. Memory takes two streams of writes
/// faster together than in turn.
pub(super) fn widen_both(tokens: &Tokens, from: usize, inputs: &mut [i64], targets: &mut [i64]) {
    /// One load holds an id and the next, whatever their width. Gives how many it has done.
    #[inline(always)]
    fn both<const W: usize>(ids: &[u8], inputs: &mut [i64], targets: &mut [i64]) -> usize {
        let (mask, pairs) = ((1 << (8 * W)) - 1, ids.array_windows().step_by(W));
        let done = pairs.len().min(inputs.len()).min(targets.len());
        for ((input, target), pair) in zip(zip(inputs, targets), pairs) {
            let pair = i64::from_le_bytes(*pair);
            (*input, *target) = (pair & mask, pair >> (8 * W) & mask);
        }
        done
    }
    let ids = &tokens.ids[from * tokens.width..];
    let done = vectorized(
        #[inline(always)]
        || match tokens.width {
            2 => both::<2>(ids, inputs, targets),
            3 => both::<3>(ids, inputs, targets),
            _ => both::<4>(ids, inputs, targets),
        },
    );
    tokens.widen(from + done, &mut inputs[done..]);
    tokens.widen(tokens.len().min(from + done + 1), &mut targets[done..]);
}

pub(super) fn count_up(positions: &mut [i64]) {
    vectorized(|| positions.iter_mut().zip(0..).for_each(|(position, n)| *position = n));
}

/// How many targets are not negative.
pub(super) fn with_loss(targets: &[i64]) -> u64 {
    vectorized(|| targets.iter().map(|&id| !id as u64 >> 63).sum())
}
