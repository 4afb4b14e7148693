//! Reading a list of numbers, as `pack.rs` describes it.
//!
//! Where a number starts follows from the choices alone, so vectors read many at once. Four numbers
//! lie within 16 bytes, from which one shuffle moves each to its lane.

use super::word;

/// A number then lies within four bytes, wherever it starts.
const MAX_BITS: u8 = 25;
/// The numbers that one turn of a vector loop reads.
const BLOCK: usize = 32;
/// No block reads further than this from its first byte.
const BLOCK_REACH: usize = BLOCK * MAX_BITS as usize / 8 + 16;
/// A product with this holds the running sums of four bytes.
const ONES: u32 = 0x0101_0101;
/// With this, a shuffle fills only the lowest byte of a lane.
const LOWEST: u32 = 0x8080_8000;

/// Fills `out` from the list at the start of `data`, and moves `data` past it.
pub(super) fn unpack(data: &mut &[u8], out: &mut [u32]) -> Option<()> {
    let (&widths, rest) = data.split_first_chunk::<4>()?;
    let (choices, bits) = rest.split_at_checked(out.len().div_ceil(4))?;
    if widths.iter().any(|&width| width > MAX_BITS) {
        return None;
    }
    let (done, mut at) = by_blocks(widths, choices, bits, out);
    for (four, choices) in out[done..].chunks_mut(4).zip(&choices[done / 4..]) {
        for (number, shift) in four.iter_mut().zip([0, 2, 4, 6]) {
            let width = widths[usize::from(choices >> shift & 3)];
            *number = (word(bits.get(at / 8..)?) >> (at % 8)) as u32 & ((1 << width) - 1);
            at += usize::from(width);
        }
    }
    *data = bits.get(at.div_ceil(8)..)?;
    Some(())
}

/// Reads as many numbers as the processor's vectors can. Gives their count, and their bits.
fn by_blocks(widths: [u8; 4], choices: &[u8], bits: &[u8], out: &mut [u32]) -> (usize, usize) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(widths, choices, bits, out) };
    }
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    if std::arch::is_aarch64_feature_detected!("neon") {
        // SAFETY: the processor has NEON.
        return unsafe { with_neon(widths, choices, bits, out) };
    }
    let _ = (widths, choices, bits, out, BLOCK_REACH, ONES, LOWEST);
    (0, 0)
}

/// Gives `read` each whole block with its choices, the bytes that it starts in, and its first bit
/// in those. `read` gives the bit at which the block ends there.
#[inline(always)]
fn each_block(
    choices: &[u8],
    bits: &[u8],
    out: &mut [u32],
    mut read: impl FnMut(&mut [[u32; 4]], u64, &[u8; BLOCK_REACH], u32) -> u32,
) -> (usize, usize) {
    let (mut done, mut at) = (0, 0);
    for (block, choices) in out.as_chunks_mut::<BLOCK>().0.iter_mut().zip(choices.as_chunks().0) {
        let Some(bytes) = bits.get(at / 8..).and_then(<[u8]>::first_chunk) else { break };
        let end = read(block.as_chunks_mut().0, u64::from_le_bytes(*choices), bytes, at as u32 % 8);
        (done, at) = (done + BLOCK, at / 8 * 8 + end as usize);
    }
    (done, at)
}

/// The 16 bytes from `byte` on. A sound block never needs the bound, which only spares a branch.
#[inline(always)]
fn window(bytes: &[u8; BLOCK_REACH], byte: u32) -> &[u8] {
    &bytes[(byte as usize).min(BLOCK_REACH - 16)..][..16]
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(widths: [u8; 4], choices: &[u8], bits: &[u8], out: &mut [u32]) -> (usize, usize) {
    use std::arch::x86_64::*;

    use bytemuck::{cast, pod_read_unaligned};

    let each = |value: u32| _mm256_set1_epi32(value as i32);
    let and = |vector, mask| _mm256_and_si256(vector, each(mask));
    let table = each(u32::from_le_bytes(widths));
    each_block(choices, bits, out, |block, choices, bytes, first_bit| {
        // Each lane stands for four numbers, with a byte for each.
        let choices = _mm256_cvtepu8_epi32(_mm_set_epi64x(0, choices as i64));
        let choices = _mm256_or_si256(choices, _mm256_slli_epi32::<12>(choices));
        let choices = _mm256_or_si256(choices, _mm256_slli_epi32::<6>(choices));
        let widths = _mm256_shuffle_epi8(table, and(choices, 3 * ONES));
        let ends = _mm256_mullo_epi32(widths, each(ONES));
        let sizes = _mm256_srli_epi32::<24>(ends);

        let sums = _mm256_add_epi32(sizes, _mm256_slli_si256::<4>(sizes));
        let sums = _mm256_add_epi32(sums, _mm256_slli_si256::<8>(sums));
        let low_half = _mm256_permute2x128_si256::<0x08>(sums, sums);
        let sums = _mm256_add_epi32(sums, _mm256_shuffle_epi32::<0xff>(low_half));
        let firsts = _mm256_add_epi32(_mm256_sub_epi32(sums, sizes), each(first_bit));

        let within = _mm256_mullo_epi32(and(firsts, 7), each(ONES));
        let starts = _mm256_add_epi32(_mm256_sub_epi32(ends, widths), within);
        let (start_bytes, shifts) =
            (and(_mm256_srli_epi32::<3>(starts), 31 * ONES), and(starts, 7 * ONES));
        let first_bytes: [u32; 8] = cast(_mm256_srli_epi32::<3>(firsts));
        // A shuffle stays within its half of a vector, so each half reads a window of its own.
        for four in 0..4 {
            let low = window(bytes, first_bytes[four]);
            let high = window(bytes, first_bytes[four + 4]);
            let windows = _mm256_set_m128i(pod_read_unaligned(high), pod_read_unaligned(low));
            let own = _mm256_add_epi32(cast([[0, 1, 2, 3]; 2]), each(4 * four as u32));
            let spread = _mm256_shuffle_epi8(start_bytes, _mm256_mullo_epi32(own, each(ONES)));
            let widen = |bytes| _mm256_shuffle_epi8(bytes, _mm256_or_si256(own, each(LOWEST)));
            let numbers = _mm256_shuffle_epi8(windows, _mm256_add_epi32(spread, each(0x0302_0100)));
            let numbers = _mm256_srlv_epi32(numbers, widen(shifts));
            let beyond = _mm256_sllv_epi32(each(u32::MAX), widen(widths));
            [block[four], block[four + 4]] = cast(_mm256_andnot_si256(beyond, numbers));
        }
        first_bit + _mm256_extract_epi32::<7>(sums) as u32
    })
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
#[target_feature(enable = "neon")]
fn with_neon(widths: [u8; 4], choices: &[u8], bits: &[u8], out: &mut [u32]) -> (usize, usize) {
    use std::arch::aarch64::*;

    use bytemuck::{cast, pod_read_unaligned};

    let table: uint8x16_t = cast([widths; 4]);
    let pick = |bytes: uint32x4_t, places: uint32x4_t| -> uint32x4_t {
        cast(vqtbl1q_u8(cast(bytes), cast(places)))
    };
    each_block(choices, bits, out, |block, choices, bytes, mut bit| {
        for (half, choices) in block.chunks_exact_mut(4).zip([choices, choices >> 32]) {
            // Each lane stands for four numbers, with a byte for each.
            let choices = pick(vdupq_n_u32(choices as u32), cast([0, ONES, 2 * ONES, 3 * ONES]));
            let choices = vshlq_u8(cast(choices), cast([[0_i8, -2, -4, -6]; 4]));
            let widths: uint32x4_t = cast(vqtbl1q_u8(table, vandq_u8(choices, vdupq_n_u8(3))));
            let ends = vmulq_n_u32(widths, ONES);
            let (starts, sizes): (_, [u32; 4]) = (vsubq_u32(ends, widths), cast(ends));
            for (four, out) in half.iter_mut().enumerate() {
                let own = vaddq_u32(cast([0, 1, 2, 3]), vdupq_n_u32((4 * four as u32) | LOWEST));
                let starts = vaddq_u32(pick(starts, own), vdupq_n_u32(bit % 8));
                let places = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vshrq_n_u32::<3>(starts), ONES);
                let numbers = pick(pod_read_unaligned(window(bytes, bit / 8)), places);
                let shifts = vnegq_s32(cast(vandq_u32(starts, vdupq_n_u32(7))));
                let beyond = vshlq_u32(vdupq_n_u32(u32::MAX), cast(pick(widths, own)));
                *out = cast(vbicq_u32(vshlq_u32(numbers, shifts), beyond));
                bit += sizes[four] >> 24;
            }
        }
        bit
    })
}
