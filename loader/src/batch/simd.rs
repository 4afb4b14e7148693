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
    #[inline(always)]
    fn both<const W: usize>(ids: &[u8], inputs: &mut [i64], targets: &mut [i64]) {
        let wide = |id: &[u8; W]| {
            let mut wide = [0; 4];
            wide[..W].copy_from_slice(id);
            i64::from(u32::from_le_bytes(wide))
        };
        let ids = ids.as_chunks::<W>().0;
        for ((input, target), (id, next)) in zip(zip(inputs, targets), zip(ids, &ids[1..])) {
            (*input, *target) = (wide(id), wide(next));
        }
    }
    let (ids, last) = (&tokens.ids[from * tokens.width..], inputs.len().saturating_sub(1));
    vectorized(
        #[inline(always)]
        || match tokens.width {
            2 => both::<2>(ids, inputs, targets),
            3 => both::<3>(ids, inputs, targets),
            _ => both::<4>(ids, inputs, targets),
        },
    );
    // The last of `tokens` has no next one.
    tokens.widen(from + last, &mut inputs[last..]);
}

pub(super) fn count_up(positions: &mut [i64]) {
    vectorized(|| positions.iter_mut().zip(0..).for_each(|(position, n)| *position = n));
}

/// How many targets are not negative.
pub(super) fn with_loss(targets: &[i64]) -> u64 {
    vectorized(|| targets.iter().map(|&id| !id as u64 >> 63).sum())
}
