//! Packing one tile of a tensor in the host's memory.

use crate::{Layout, Part, Region, copy::copy};

/// Packs `region`, a tile of one part of a layout that was checked against `data`, into `tile`.
pub(super) fn gather(layout: &Layout, part: usize, data: &[u8], region: &Region, tile: &mut [u8]) {
    let (item, part) = (usize::from(layout.header.dtype.size), &layout.parts[part]);
    assert!(
        part.reach() as usize * item <= data.len() && region.volume() as usize * item == tile.len()
    );
    let packed = Part::packed(region.clone(), 0);
    #[cfg(target_arch = "x86_64")]
    if skylake::is_here()
        && skylake::rows(
            &crate::copy::strided(region, item as u64, (0, part), (0, &packed)),
            data,
            tile,
        )
    {
        return;
    }
    // SAFETY: tiles lie inside their part and are not empty, the assertion bounds both blocks,
    // and `tile` is borrowed exclusively.
    unsafe { copy(region, item, (data.as_ptr(), part), (tile.as_mut_ptr(), &packed)) };
}

/// On Skylake's and Cascade Lake's Xeons, stores that bypass the cache are the slower kind.
#[cfg(target_arch = "x86_64")]
mod skylake {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

    use shardmill_gpu::parts::Strided;

    const LINE: usize = 64;
    const MIN_RUN: usize = 8 * LINE;
    const AHEAD: usize = 4096;

    pub(super) fn is_here() -> bool {
        is_x86_feature_detected!("avx512f") && !is_x86_feature_detected!("avx512vbmi")
    }

    /// Packs a box that is one stack of long rows, and says whether it was.
    pub(super) fn rows(copy: &Strided, data: &[u8], tile: &mut [u8]) -> bool {
        let run = copy.run as usize;
        if run < MIN_RUN || copy.axes.len() > 1 {
            return false;
        }
        let stride = copy.axes.first().map_or(run, |rows| rows.from as usize);
        let ahead = if run <= 4 * AHEAD { stride * AHEAD.div_ceil(run) } else { AHEAD };
        for (number, to) in tile.chunks_exact_mut(run).enumerate() {
            let (lines, rest) =
                data[copy.from as usize + number * stride..][..run].as_chunks::<LINE>();
            let (targets, end) = to.as_chunks_mut::<LINE>();
            for (from, to) in lines.iter().zip(targets) {
                // SAFETY: every x86-64 has the instruction, and it may name any address.
                unsafe {
                    _mm_prefetch::<_MM_HINT_T0>(from.as_ptr().wrapping_add(ahead).cast());
                    _mm_prefetch::<_MM_HINT_T0>(to.as_ptr().wrapping_add(AHEAD).cast());
                }
                *to = *from;
            }
            end.copy_from_slice(rest);
        }
        true
    }

    #[cfg(test)]
    mod tests {
        use super::*;
        use crate::{Part, Region, copy::strided};

        #[test]
        fn it_packs_long_rows_and_leaves_short_ones() {
            let mut data = vec![0; 40 * 3001];
            fastrand::Rng::with_seed(1).fill(&mut data);
            let whole = Part::packed(Region::whole(&[40, 3001]), 0);
            for (columns, is_packed) in [(7..1500, true), (0..3001, true), (7..100, false)] {
                let region = Region(vec![3..31, columns.clone()]);
                let copy = strided(&region, 1, (0, &whole), (0, &Part::packed(region.clone(), 0)));
                let mut tile = vec![0; region.volume() as usize];
                assert_eq!(rows(&copy, &data, &mut tile), is_packed);
                let columns = columns.start as usize..columns.end as usize;
                let wanted =
                    data.chunks(3001).take(31).skip(3).flat_map(|row| &row[columns.clone()]);
                assert_eq!(tile.iter().eq(wanted), is_packed);
            }
        }
    }
}
