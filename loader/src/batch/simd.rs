//! The loops that touch every token of a batch. x86-64's baseline has narrow vectors, so each is
//! also compiled for AVX2.

use shardmill_shards::Tokens;

/// Fills `out` with the ids from offset `from` on, until either ends.
pub(super) fn widen(tokens: &Tokens, from: usize, out: &mut [i64]) {
    vectorized(
        #[inline(always)]
        || tokens.widen(from, out),
    );
}

pub(super) fn count_up(positions: &mut [i64]) {
    vectorized(|| positions.iter_mut().zip(0..).for_each(|(position, n)| *position = n));
}

/// How many targets are not negative.
pub(super) fn with_loss(targets: &[i64]) -> u64 {
    vectorized(|| targets.iter().map(|&id| !id as u64 >> 63).sum())
}

/// Runs `work` with AVX2 where the processor has it. Only what is inlined into `work` gains.
#[inline(always)]
fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(work) };
    }
    work()
}
