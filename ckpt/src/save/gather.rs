//! Packing one tile of a tensor in the host's memory.

use crate::{Layout, Part, Region, copy::copy};

/// Packs `region`, a tile of one part of a layout that was checked against `data`, into `tile`.
pub(super) fn gather(layout: &Layout, part: usize, data: &[u8], region: &Region, tile: &mut [u8]) {
    let (item, part) = (usize::from(layout.header.dtype.size), &layout.parts[part]);
    assert!(
        part.reach() as usize * item <= data.len() && region.volume() as usize * item == tile.len()
    );
    let packed = Part::packed(region.clone(), 0);
    // SAFETY: tiles lie inside their part and are not empty, the assertion bounds both blocks,
    // and `tile` is borrowed exclusively.
    unsafe { copy(region, item, (data.as_ptr(), part), (tile.as_mut_ptr(), &packed)) };
}
