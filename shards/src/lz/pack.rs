//! Writing a list of numbers, each in one of four widths.
//!
//! ```text
//! four widths in bits, u8 each | 2 bits a number: which width | the numbers, lowest bit first
//! ```

use std::iter::zip;

/// The widths are chosen from about this many of a list's numbers.
const SAMPLE: usize = 512;

/// Its buffers serve one list after another.
#[derive(Default)]
pub(super) struct Packer {
    /// For each number, the bits that it needs, and later the width that it gets.
    bits: Vec<u8>,
    choices: Vec<u8>,
    /// Two numbers joined, with their width in the top byte.
    pairs: Vec<u64>,
}

/// A float's exponent, since x86-64's vectors cannot count zeros.
#[inline(always)]
fn bits_of(number: u32) -> u8 {
    ((number as i32 as f32).to_bits() >> 23).saturating_sub(126) as u8
}

impl Packer {
    /// Appends `numbers`, which are below 2^24 + 2^16, in the widths that suit them best.
    #[inline(always)]
    pub(super) fn pack(&mut self, numbers: &[u32], out: &mut Vec<u8>) {
        let Self { bits, choices, pairs } = self;
        bits.resize(numbers.len(), 0);
        zip(&mut *bits, numbers).for_each(|(bits, &number)| *bits = bits_of(number));
        let widths @ [a, b, c, d] = best_widths(bits, bits.iter().fold(0, |a, &b| a.max(b)));
        out.extend(widths);

        choices.clear();
        choices.resize(numbers.len().next_multiple_of(4), 0);
        for (bits, choice) in zip(&mut *bits, &mut *choices) {
            let [past_a, past_b, past_c] =
                [u8::from(*bits > a), u8::from(*bits > b), u8::from(*bits > c)];
            *choice = past_a + past_b + past_c;
            *bits = a + past_a * (b - a) + past_b * (c - b) + past_c * (d - c);
        }
        let start = out.len();
        out.resize(start + choices.len() / 4, 0);
        for (byte, four) in zip(&mut out[start..], choices.as_chunks().0) {
            *byte = (u32::from_le_bytes(*four).wrapping_mul(0x0104_1040) >> 24) as u8;
        }

        let (twos, last) = numbers.as_chunks();
        pairs.resize(twos.len(), 0);
        for (pair, (&[x, y], &[of_x, of_y])) in zip(&mut *pairs, zip(twos, bits.as_chunks().0)) {
            *pair = u64::from(x) | u64::from(y) << (of_x % 64) | u64::from(of_x + of_y) << 56;
        }
        pairs.extend(zip(last, bits.last()).map(|(&x, &of)| u64::from(x) | u64::from(of) << 56));
        let start = out.len();
        out.resize(start + (numbers.len() * usize::from(d)).div_ceil(8) + 8, 0);
        let (data, mut word, mut bit) = (&mut out[start..], 0, 0);
        for pair in &*pairs {
            let end = bit + (pair >> 56) as usize;
            word |= (pair << 8 >> 8) << (bit % 8);
            data[bit / 8..][..8].copy_from_slice(&word.to_le_bytes());
            (word, bit) = (word >> (((end & !7) - (bit & !7)) % 64), end);
        }
        out.truncate(start + bit.div_ceil(8));
    }
}

/// Rising widths for numbers of so many `bits`, of which the largest has `most`.
fn best_widths(bits: &[u8], most: u8) -> [u8; 4] {
    // How many fit each width.
    let (mut fit, most) = ([0_u32; 32], usize::from(most % 32));
    for &bits in bits.iter().step_by((bits.len() / SAMPLE) | 1) {
        fit[usize::from(bits % 32)] += 1;
    }
    (1..=most).for_each(|bits| fit[bits] += fit[bits - 1]);
    let saved = |narrow: usize, wide: usize| fit[narrow % 32] * (wide - narrow) as u32;
    // The width goes in the low bits of what it saves, so that the best is found without a branch.
    let best = |all: u32| (all >> 5, all as usize % 32);
    let around = |second: usize| {
        let first = (0..second).map(|first| saved(first, second) << 5 | first as u32);
        let third = (second..most).map(|it| (saved(second, it) + saved(it, most)) << 5 | it as u32);
        let (below, first) = best(first.fold(0, u32::max));
        let (above, third) = best(third.fold(second as u32, u32::max));
        (below + above, [first, second, third, most].map(|width| width as u8))
    };
    (0..=most).map(around).max_by_key(|(saved, _)| *saved).unwrap_or_default().1
}
