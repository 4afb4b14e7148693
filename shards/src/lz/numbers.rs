//! A list of numbers, each stored in one of four widths.
//!
//! ```text
//! four widths in bits, u8 each | 2 bits a number: which width | the numbers, lowest bit first
//! ```
//!
//! Where a number starts follows from the choices alone, so eight can be read at once.

use std::array::from_fn;

/// A number then lies within four bytes, wherever it starts.
const MAX_BITS: u32 = 25;

/// A float's exponent, since x86-64's baseline counts zeros slowly and one number at a time.
fn bits_of(number: u32) -> u8 {
    ((number as i32 as f32).to_bits() >> 23).saturating_sub(126) as u8
}

/// Appends `numbers`, which are below 2^24 + 2^16, in the widths that suit them best.
pub(super) fn pack(numbers: &[u32], out: &mut Vec<u8>) {
    let mut bits: Vec<u8> = numbers.iter().copied().map(bits_of).collect();
    let widths = best_widths(&bits);
    out.extend(widths.map(|width| width as u8));
    let [a, b, c, _] = widths.map(|width| width as u8);
    bits.iter_mut().for_each(|n| *n = u8::from(*n > a) + u8::from(*n > b) + u8::from(*n > c));
    let mut choices = bits;
    choices.resize(numbers.len().next_multiple_of(4), 0);
    out.extend(choices.as_chunks().0.iter().map(|[a, b, c, d]| a | b << 2 | c << 4 | d << 6));

    let (mut at, mut word, mut filled) = (out.len(), 0, 0);
    out.resize(at + (numbers.len() * widths[3]).div_ceil(8) + 8, 0);
    let data = &mut out[..];
    let mut put = |bits: u64, width: usize| {
        (word, filled) = (word | bits << filled, filled + width);
        data[at..at + 8].copy_from_slice(&word.to_le_bytes());
        (at, word, filled) = (at + filled / 8, word >> (filled & !7), filled % 8);
    };
    let (width, (pairs, last)) =
        (|choice: u8| widths[usize::from(choice & 3)], numbers.as_chunks());
    for (&[a, b], &[of_a, of_b]) in pairs.iter().zip(choices.as_chunks().0) {
        put(u64::from(a) | u64::from(b) << width(of_a), width(of_a) + width(of_b));
    }
    last.iter().for_each(|&last| put(last.into(), width(choices[numbers.len() - 1])));
    out.truncate(at + filled.div_ceil(8));
}

/// Rising widths for numbers of so many `bits`.
fn best_widths(bits: &[u8]) -> [usize; 4] {
    // How many fit each width. A count would wait for the one before it, if there were one table.
    let mut counts = [[0_u32; 32]; 4];
    let mut count = |four: &[u8]| {
        four.iter()
            .zip(&mut counts)
            .for_each(|(&bits, counts)| counts[usize::from(bits % 32)] += 1);
    };
    let (fours, rest) = bits.as_chunks::<4>();
    fours.iter().for_each(|four| count(four));
    count(rest);
    let mut fit: [usize; 32] = from_fn(|bits| counts.iter().map(|of| of[bits] as usize).sum());
    let most = fit.iter().rposition(|&count| count > 0).unwrap_or(0);
    (1..=most).for_each(|bits| fit[bits] += fit[bits - 1]);
    let saved = |narrow: usize, wide: usize| fit[narrow] * (wide - narrow);
    let around = |second: usize| {
        let first = (0..second).max_by_key(|&first| saved(first, second)).unwrap_or(0);
        let third = (second..most).max_by_key(|&third| saved(second, third) + saved(third, most));
        [first, second, third.unwrap_or(most), most]
    };
    let total = |&[a, b, c, d]: &[usize; 4]| saved(a, b) + saved(b, c) + saved(c, d);
    (0..=most).map(around).max_by_key(total).unwrap_or_default()
}

/// Fills `out` from the list at the start of `data`, and moves `data` past it.
pub(super) fn unpack(data: &mut &[u8], out: &mut [u32]) -> Option<()> {
    let (widths, rest) = data.split_first_chunk::<4>()?;
    let (choices, bits) = rest.split_at_checked(out.len().div_ceil(4))?;
    let widths = widths.map(u32::from);
    if widths.iter().any(|&width| width > MAX_BITS) {
        return None;
    }
    let (done, mut at) = by_eights(widths, choices, bits, out);
    for (four, choices) in out[done..].chunks_mut(4).zip(&choices[done / 4..]) {
        for (number, shift) in four.iter_mut().zip([0, 2, 4, 6]) {
            let width = widths[usize::from(choices >> shift & 3)];
            *number = (word(bits.get(at / 8..)?) >> (at % 8)) as u32 & ((1 << width) - 1);
            at += width as usize;
        }
    }
    *data = bits.get(at.div_ceil(8)..)?;
    Some(())
}

/// The first eight bytes, with zeros for those that are missing.
#[inline(always)]
pub(super) fn word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(eight) => u64::from_le_bytes(*eight),
        None => bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// Reads as many numbers as the processor's vectors can. Gives their count, and their bits.
fn by_eights(widths: [u32; 4], choices: &[u8], bits: &[u8], out: &mut [u32]) -> (usize, usize) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(widths, choices, bits, out) };
    }
    let _ = (widths, choices, bits, out);
    (0, 0)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(widths: [u32; 4], choices: &[u8], bits: &[u8], out: &mut [u32]) -> (usize, usize) {
    use std::arch::x86_64::*;

    use bytemuck::{cast, pod_read_unaligned};

    /// A product with this holds the running sums of eight bytes.
    const ONES: u64 = 0x0101_0101_0101_0101;
    // The widths of two numbers and of four, a byte each, by their choices.
    let (mut two, mut four) = ([0; 16], [[0; 16]; 16]);
    for choices in 0..16 {
        two[choices] = widths[choices % 4] | widths[choices / 4] << 8;
    }
    for choices in 0..256 {
        four[choices / 16][choices % 16] = two[choices % 16] | two[choices / 16] << 16;
    }
    let widths_of = |choices: u8| u64::from(four.as_flattened()[usize::from(choices)]);
    let spread = cast([[0_u8; 4], [1; 4], [2; 4], [3; 4], [4; 4], [5; 4], [6; 4], [7; 4]]);
    // Each byte fills the lane of its number.
    let lanes = |bytes: u64| _mm256_shuffle_epi8(_mm256_set1_epi64x(bytes as i64), spread);
    let masked = |lanes, mask| _mm256_and_si256(lanes, _mm256_set1_epi32(mask));

    let (mut done, mut at) = (0, 0);
    for (eight, &[low, high]) in out.as_chunks_mut::<8>().0.iter_mut().zip(choices.as_chunks().0) {
        let Some(window) = bits.get(at / 8..at / 8 + 48) else { break };
        let widths = widths_of(low) | widths_of(high) << 32;
        let sums = widths.wrapping_mul(ONES);
        let ends = sums + at as u64 % 8 * ONES;
        // A shuffle stays within its half of a vector, so each half has a window of its own.
        let half = usize::from((ends >> 24) as u8 / 8);
        let starts = lanes(ends - widths - half as u64 * ((8 * ONES) << 32));
        let [low, high] = [&window[..16], &window[half..half + 16]];
        let windows = _mm256_set_m128i(pod_read_unaligned(high), pod_read_unaligned(low));
        let first = masked(_mm256_srli_epi32::<3>(starts), 0x1f1f_1f1f);
        let places = _mm256_add_epi32(first, _mm256_set1_epi32(0x0302_0100));
        let numbers = _mm256_srlv_epi32(_mm256_shuffle_epi8(windows, places), masked(starts, 7));
        let beyond = _mm256_sllv_epi32(_mm256_set1_epi32(-1), masked(lanes(widths), 31));
        *eight = cast(_mm256_andnot_si256(beyond, numbers));
        (done, at) = (done + 8, at + (sums >> 56) as usize);
    }
    (done, at)
}
