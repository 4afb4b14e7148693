//! From ids to a payload.

use super::{
    MAX_COMMON,
    numbers::{pack, word},
};

/// A shorter copy would take as much room as its ids do.
const SHORTEST: usize = 3;
const HASH_BITS: u32 = 14;
/// So many literals are moved at once, whatever their number.
const STRIDE: usize = 16;
/// Only lower ids can be common, which bounds the table that counts them.
const COUNTED_IDS: usize = 1 << 18;
/// A rarer id would not pay for its place among the common ones.
const COMMON_USES: u16 = 3;

/// Its buffers serve one frame after another.
#[derive(Default)]
pub(crate) struct Encoder {
    /// By id. Between frames it holds only zeros.
    tally: Vec<u16>,
    literals: Vec<u32>,
    gaps: Vec<u32>,
    lengths: Vec<u32>,
    distances: Vec<u32>,
}

impl Encoder {
    /// Appends the payload of a frame's `ids`, and says so, unless they are too wide for it.
    pub(crate) fn encode(&mut self, ids: &[u8], width: usize, out: &mut Vec<u8>) -> bool {
        match width {
            2 => self.parse::<2>(ids),
            3 => self.parse::<3>(ids),
            _ => return false,
        }
        let common = self.rank();
        for count in [common.len(), self.literals.len(), self.gaps.len()] {
            out.extend((count as u16).to_le_bytes());
        }
        for list in [&common, &self.literals, &self.gaps, &self.lengths, &self.distances] {
            pack(list, out);
        }
        true
    }

    /// Cuts `ids` into literals and copies. Each copy is the first that can be had.
    fn parse<const W: usize>(&mut self, ids: &[u8]) {
        let Self { literals, gaps, lengths, distances, .. } = self;
        [&mut *gaps, lengths, distances].into_iter().for_each(Vec::clear);
        let (sources, starts) = find_repeats::<W>(ids);
        let wide = ids.as_chunks::<W>().0.iter().map(|id| word(id) as u32);
        let wide: Vec<u32> = wide.chain([0; STRIDE]).collect();
        literals.resize(wide.len(), 0);
        let (mut done, mut taken) = (0, 0);
        while let Some(at) = next_bit(&starts, done) {
            let (from, gap) = (usize::from(sources[at]), at - done);
            let length = shared_bytes(&ids[from * W..], &ids[at * W..]) / W;
            literals[taken..taken + STRIDE].copy_from_slice(&wide[done..done + STRIDE]);
            if gap > STRIDE {
                literals[taken..taken + gap].copy_from_slice(&wide[done..at]);
            }
            gaps.push(gap as u32);
            lengths.push(length as u32 - 1);
            distances.push((at - from) as u32 - 1);
            (taken, done) = (taken + gap, at + length);
        }
        literals.truncate(taken);
        literals.extend(&wide[done..ids.len() / W]);
    }

    /// Gives the common ids, the commonest first, and makes the literals refer to them.
    fn rank(&mut self) -> Vec<u32> {
        self.tally.resize(COUNTED_IDS, 0);
        let (tally, literals) = (&mut self.tally[..], &mut self.literals[..]);
        let (mut common, mut found) = (vec![0; literals.len() + 1], 0);
        for &id in &*literals {
            if let Some(uses) = tally.get_mut(id as usize) {
                *uses += 1;
                common[found] = id;
                found += usize::from(*uses == COMMON_USES);
            }
        }
        let by_uses = |&id: &u32| u64::from(!tally[id as usize]) << 32 | u64::from(id);
        let mut sorted: Vec<u64> = common[..found].iter().map(by_uses).collect();
        sorted.sort_unstable();
        let common: Vec<u32> = sorted.into_iter().take(MAX_COMMON).map(|key| key as u32).collect();

        for &id in &*literals {
            tally.get_mut(id as usize).into_iter().for_each(|uses| *uses = 0);
        }
        common.iter().zip(1..).for_each(|(&id, place)| tally[id as usize] = place);
        for id in literals {
            // Without a place this wraps, and so is not the lower.
            let place = u32::from(tally.get(*id as usize).copied().unwrap_or(0)).wrapping_sub(1);
            *id = place.min(*id + common.len() as u32);
        }
        common.iter().for_each(|&id| tally[id as usize] = 0);
        common
    }
}

/// For each token, where the few from it on may have stood last, and a bit that says if they did.
/// Trying them all is quicker than choosing which to try.
fn find_repeats<const W: usize>(ids: &[u8]) -> (Vec<u16>, Vec<u64>) {
    let (mut sources, mut starts) = (vec![0; ids.len() / W], vec![0; ids.len() / W / 64 + 1]);
    let mut latest = [0_u16; 1 << HASH_BITS];
    let key = |bytes: &[u8]| word(bytes) << 64_usize.saturating_sub(8 * W * SHORTEST);
    for (at, (bytes, source)) in ids.windows(8).step_by(W).zip(&mut sources).enumerate() {
        let hash = key(bytes).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - HASH_BITS);
        *source = std::mem::replace(&mut latest[hash as usize], at as u16);
        let from = usize::from(*source) * W;
        starts[at / 64] |= u64::from(key(&ids[from..from + 8]) == key(bytes)) << (at % 64);
    }
    // The first has found itself.
    starts[0] &= !1;
    (sources, starts)
}

/// The first bit that is set, from bit `at` on.
#[inline(always)]
fn next_bit(bits: &[u64], mut at: usize) -> Option<usize> {
    loop {
        match bits.get(at / 64)? >> (at % 64) {
            0 => at = at / 64 * 64 + 64,
            rest => return Some(at + rest.trailing_zeros() as usize),
        }
    }
}

/// How many bytes `later`, which is the shorter, has in common with the start of `earlier`.
#[inline(always)]
fn shared_bytes(earlier: &[u8], later: &[u8]) -> usize {
    let mut shared = 0;
    for (a, b) in earlier.as_chunks().0.iter().zip(later.as_chunks().0) {
        let differences = u128::from_le_bytes(*a) ^ u128::from_le_bytes(*b);
        if differences != 0 {
            return shared + differences.trailing_zeros() as usize / 8;
        }
        shared += 16;
    }
    shared + earlier[shared..].iter().zip(&later[shared..]).take_while(|(a, b)| a == b).count()
}
