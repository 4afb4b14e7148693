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
            3 => {
                let done = by_shuffles(ids, inputs, targets);
                both::<3>(&ids[3 * done..], &mut inputs[done..], &mut targets[done..]);
            }
            _ => both::<4>(ids, inputs, targets),
        },
    );
    // The last of `tokens` has no next one.
    tokens.widen(from + last, &mut inputs[last..]);
}

/// Starts [`widen_both`] on ids of three bytes, for which the compiler finds no vectors on x86-64.
/// Gives how many it has done, and leaves at least one id.
fn by_shuffles(ids: &[u8], inputs: &mut [i64], targets: &mut [i64]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(ids: &[u8], inputs: &mut [i64], targets: &mut [i64]) -> usize {
            use std::arch::x86_64::{_mm256_broadcastsi128_si256, _mm256_shuffle_epi8};

            use bytemuck::cast;

            // Each lane names the three bytes of an id. A byte with its top bit set gives a zero.
            let lane = |id: u64| 0x8080_8080_8002_0100 + 0x03_0303 * id;
            let [own, next] = [[0, 1, 2, 3], [1, 2, 3, 4]].map(|ids| cast(ids.map(lane)));
            let fours = zip(inputs.as_chunks_mut::<4>().0, targets.as_chunks_mut::<4>().0);
            let mut done = 0;
            for ((inputs, targets), bytes) in zip(fours, ids.array_windows::<16>().step_by(12)) {
                let bytes = _mm256_broadcastsi128_si256(cast(*bytes));
                *inputs = cast(_mm256_shuffle_epi8(bytes, own));
                *targets = cast(_mm256_shuffle_epi8(bytes, next));
                done += 4;
            }
            done
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(ids, inputs, targets) };
    }
    let _ = (ids, inputs, targets);
    0
}

pub(super) fn count_up(positions: &mut [i64]) {
    vectorized(|| positions.iter_mut().zip(0..).for_each(|(position, n)| *position = n));
}

/// How many targets are not negative.
pub(super) fn with_loss(targets: &[i64]) -> u64 {
    vectorized(|| targets.iter().map(|&id| !id as u64 >> 63).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_and_targets_are_the_ids_at_every_width_offset_and_length() {
        for width in 2..=4 {
            let ids = (0..40 * width).map(|at| (at * 37 + 200) as u8).collect();
            let tokens = Tokens { ids, ..Tokens::new(width) };
            let all: Vec<i64> = tokens.to_vec().into_iter().map(i64::from).chain([-1]).collect();
            for (from, len) in (0..40).flat_map(|from| (1..=40 - from).map(move |n| (from, n))) {
                let (mut inputs, mut targets) = (vec![-1; len], vec![-1; len]);
                widen_both(&tokens, from, &mut inputs, &mut targets);
                assert_eq!((&*inputs, &*targets), (&all[from..][..len], &all[from + 1..][..len]));
            }
        }
    }
}
