//! The memory that a load fills, and how a verified tile gets there.

use std::{marker::PhantomData, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use shardmill_gpu::Stream;
use shardmill_store::{Hash, Result};

use crate::{Header, Layout, Part, cast::Float, catalog::Tile, copy::copy, device::Uploads};

/// Memory that a load writes into. Several targets may share it, as tied weights do.
#[derive(Clone)]
pub struct Memory<'a> {
    pub(crate) address: *mut u8,
    pub(crate) len: usize,
    /// The device that it is on, and the stream that uses it.
    pub(crate) device: Option<(u32, usize)>,
    /// Nobody vouches that the boxes in a plain slice, or the loads into it, keep apart.
    turns: Option<Arc<Mutex<()>>>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: its bytes are borrowed exclusively, and only a load's threads touch them, within the
// load. Those take turns, or else write different bytes, as the unsafe constructors demand.
unsafe impl Send for Memory<'_> {}
// SAFETY: a shared reference gives no more than a copy does.
unsafe impl Sync for Memory<'_> {}

impl<'a> From<&'a mut [u8]> for Memory<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        let (address, len, turns) = (bytes.as_mut_ptr(), bytes.len(), Some(Arc::default()));
        Self { address, len, device: None, turns, borrow: PhantomData }
    }
}

impl Memory<'_> {
    /// Memory that something other than Rust owns. Unlike a slice, many threads fill it at once.
    ///
    /// # Safety
    ///
    /// `len` bytes at `address` stay valid for writes, and unused by others, during the load. Boxes
    /// with different contents do not overlap in it.
    pub unsafe fn from_raw(address: *mut u8, len: usize) -> Self {
        Self { address, len, device: None, turns: None, borrow: PhantomData }
    }

    /// A GPU's memory. The load writes it after all that is queued on `stream`, and has finished
    /// when it returns.
    ///
    /// # Safety
    ///
    /// During the load the stream lives, and `len` bytes at `address` on its device stay allocated
    /// and are used by no other work.
    pub unsafe fn on_device(stream: &Stream, address: u64, len: usize) -> Self {
        let device = Some((stream.device().ordinal(), stream.handle()));
        Self { address: address as *mut u8, len, device, turns: None, borrow: PhantomData }
    }

    fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.turns.as_deref().map(Mutex::lock)
    }
}

/// A rank's share of a tensor to load.
#[derive(Clone)]
pub struct Target<'a> {
    /// What the memory should hold.
    pub layout: Layout,
    /// The memory.
    pub memory: Memory<'a>,
}

impl Target<'_> {
    /// Of the memory that its boxes reach. The layout has passed its check, and no read is running.
    pub(super) fn hash(&self, uploads: &Uploads) -> Result<Hash> {
        let reach = self.layout.parts.iter().map(Part::reach).max().unwrap_or(0) as usize;
        let len = self.memory.len.min(reach * usize::from(self.layout.header.dtype.size));
        if let Some(bytes) = uploads.read(self, len) {
            return Ok(Hash::of(&bytes?));
        }
        let _turn = self.memory.turn();
        // SAFETY: these bytes lie in the memory, which nothing writes meanwhile.
        Ok(Hash::of(unsafe { std::slice::from_raw_parts(self.memory.address, len) }))
    }
}

/// Copies what `target` wants of a verified tile. The target has passed `Layout::check`.
pub(super) fn scatter(
    stored: &Header,
    tile: &Tile,
    data: &[u8],
    target: &Target<'_>,
    uploads: &Uploads,
) -> Result<()> {
    let dtype = &target.layout.header.dtype;
    let cast;
    let data = match Float::of(&stored.dtype).zip(Float::of(dtype)) {
        Some((from, to)) if from != to => {
            cast = from.convert(data, to, &stored.key, dtype)?;
            &cast
        }
        _ => data,
    };
    let (packed, item) = (Part::packed(tile.region.clone(), 0), usize::from(dtype.size));
    assert_eq!(data.len(), tile.region.volume() as usize * item);
    if let Some(started) = uploads.upload(&tile.region, data, target) {
        return started;
    }
    let _turn = target.memory.turn();
    for part in &target.layout.parts {
        if let Some(common) = part.region.intersect(&tile.region) {
            // SAFETY: `common` lies in both boxes and is not empty. The assertion bounds the tile,
            // and the layout's check bounds the target, whose memory is not the tile's buffer.
            unsafe { copy(&common, item, (data.as_ptr(), &packed), (target.memory.address, part)) };
        }
    }
    Ok(())
}
