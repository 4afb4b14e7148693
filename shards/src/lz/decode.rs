//! From a payload to ids.

use super::{MAX_COMMON, unpack::unpack};
use crate::vectorized;

/// So many bytes are moved at once, whatever the length, which spares the processor a guess.
const STRIDE: usize = 32;
/// No token whose place has 16 bits lies beyond it, so a stride needs no check of its bounds.
const ROOM: usize = (3 << 16) + 2 * STRIDE;

type Room = [u8; ROOM];

/// Its buffers serve one frame after another.
#[derive(Default)]
pub(crate) struct Decoder {
    numbers: Vec<u32>,
    literals: Vec<u8>,
    ids: Vec<u8>,
}

/// A payload's lists, which add up to a frame's tokens.
struct Lists<'a> {
    common: &'a [u32],
    literals: &'a [u32],
    gaps: &'a [u32],
    lengths: &'a [u32],
    distances: &'a [u32],
}

impl Decoder {
    /// The first `wanted` ids of a frame of `tokens`, or `None` if `payload` is malformed.
    pub(crate) fn decode(
        &mut self,
        payload: &[u8],
        tokens: usize,
        width: usize,
        wanted: usize,
    ) -> Option<&[u8]> {
        let lists = Lists::read(payload, tokens.try_into().ok()?, &mut self.numbers)?;
        let literals: &mut Room = at_least(&mut self.literals, ROOM).try_into().ok()?;
        let ids: &mut Room = at_least(&mut self.ids, ROOM).try_into().ok()?;
        match width {
            2 => lists.decode::<2>(literals, ids, wanted),
            3 => lists.decode::<3>(literals, ids, wanted),
            _ => None,
        }?;
        Some(&ids[..wanted.min(tokens) * width])
    }
}

impl<'a> Lists<'a> {
    fn read(payload: &[u8], tokens: u16, numbers: &'a mut Vec<u32>) -> Option<Self> {
        let (counts, mut data) = payload.split_first_chunk::<6>()?;
        let [common, literals, copies] =
            [0, 2, 4].map(|at| usize::from(u16::from_le_bytes([counts[at], counts[at + 1]])));
        if common > MAX_COMMON || tokens == u16::MAX || literals + copies > tokens.into() {
            return None;
        }
        let mut room = at_least(numbers, common + literals + 3 * copies);
        let mut list = |count| {
            let list = room.split_off_mut(..count)?;
            unpack(&mut data, list).map(|()| &*list)
        };
        let (common, literals) = (list(common)?, list(literals)?);
        let (gaps, lengths, distances) = (list(copies)?, list(copies)?, list(copies)?);
        // Each number counts as no more than a frame could hold, so that the sum fits 32 bits.
        let sum = |list: &[u32]| vectorized(|| list.iter().map(|n| 0xffff.min(*n)).sum::<u32>());
        let found = literals.len() + copies + sum(lengths) as usize;
        let fits =
            data.is_empty() && sum(gaps) as usize <= literals.len() && found == usize::from(tokens);
        fits.then_some(Self { common, literals, gaps, lengths, distances })
    }

    fn decode<const W: usize>(
        &self,
        literals: &mut Room,
        ids: &mut Room,
        wanted: usize,
    ) -> Option<()> {
        vectorized(
            #[inline(always)]
            || self.look_up::<W>(literals, wanted),
        )?;
        vectorized(
            #[inline(always)]
            || self.expand::<W>(literals, ids, wanted),
        )
    }

    /// Writes the ids that the literals stand for, unless one is too wide.
    #[inline(always)]
    fn look_up<const W: usize>(&self, out: &mut Room, wanted: usize) -> Option<()> {
        // What to add to each literal. The last place serves all that are beyond it.
        let mut steps = [(self.common.len() as u32).wrapping_neg(); MAX_COMMON + 1];
        for ((step, id), literal) in steps.iter_mut().zip(self.common).zip(0..) {
            *step = id.wrapping_sub(literal);
        }
        let (literals, mut all) = (&self.literals[..wanted.min(self.literals.len())], 0);
        for (&literal, out) in literals.iter().zip(out.as_chunks_mut::<W>().0) {
            let id = literal.wrapping_add(steps[MAX_COMMON.min(literal as usize)]);
            out.copy_from_slice(&id.to_le_bytes()[..W]);
            all |= id;
        }
        (all >> (8 * W) == 0).then_some(())
    }

    /// Writes the frame at least as far as `wanted`, unless a copy starts before it.
    #[inline(always)]
    fn expand<const W: usize>(&self, literals: &Room, ids: &mut Room, wanted: usize) -> Option<()> {
        let byte = |token: u16| usize::from(token) * W;
        let (mut at, mut next) = (0, 0);
        for ((&gap, &length), &distance) in self.gaps.iter().zip(self.lengths).zip(self.distances) {
            let (gap, length) = (gap as u16, length as u16 + 1);
            ids[byte(at)..][..STRIDE].copy_from_slice(&literals[byte(next)..][..STRIDE]);
            if byte(gap) > STRIDE {
                ids[byte(at)..][..byte(gap)].copy_from_slice(&literals[byte(next)..][..byte(gap)]);
            }
            (at, next) = (at + gap, next + gap);
            let from = u32::from(at).checked_sub(distance + 1)? as u16;
            if length <= (at - from).min((STRIDE / W) as u16) {
                copy_stride(ids, byte(from), byte(at));
            } else {
                repeat::<W>(&mut ids[byte(from)..], byte(at - from), byte(length));
            }
            at += length;
            if usize::from(at) >= wanted {
                return Some(());
            }
        }
        let rest = &literals[byte(next)..self.literals.len() * W];
        ids[byte(at)..][..rest.len()].copy_from_slice(rest);
        Some(())
    }
}

fn at_least<T: Copy + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.resize(len.max(buffer.len()), T::default());
    &mut buffer[..len]
}

/// Repeats the first `period` bytes for `length` more. Up to two strides beyond those are spoilt.
#[inline(never)]
fn repeat<const W: usize>(bytes: &mut [u8], period: usize, length: usize) {
    // Reading what has only just been written is slow, and runs of one id are common.
    if period == W
        && let [id, run @ ..] = bytes.as_chunks_mut::<W>().0
    {
        let strides = run.as_chunks_mut().0.iter_mut().take(length.div_ceil(16 * W));
        return strides.for_each(|stride| *stride = [*id; 16]);
    }
    // What is done doubles until it is a stride, and so stays a whole number of periods.
    let mut done = period;
    while done < STRIDE.min(period + length) {
        copy_stride(bytes, 0, done);
        done *= 2;
    }
    (done..period + length).step_by(STRIDE).for_each(|at| copy_stride(bytes, at - done, at));
}

/// `copy_within` would be a call.
#[inline(always)]
fn copy_stride(bytes: &mut [u8], from: usize, to: usize) {
    let mut stride = [0; STRIDE];
    stride.copy_from_slice(&bytes[from..from + STRIDE]);
    bytes[to..to + STRIDE].copy_from_slice(&stride);
}
