//! Tensors in a GPU's memory. `docs/gpu.md` describes the path.

mod download;
mod pinned;
mod upload;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use shardmill_gpu::{Event, parts::Mover};
use shardmill_store::{Bytes, Result};

pub(crate) use self::{
    download::Downloads,
    pinned::{PinnedBuffer, PinnedPool},
    upload::Uploads,
};
use crate::{Data, Layout, Part};

/// A GPU's memory, lent to a save.
pub struct DeviceMemory {
    address: u64,
    len: usize,
    written: Arc<Event>,
    later: bool,
    _owner: Box<dyn Send + Sync>,
}

impl DeviceMemory {
    /// Memory that is copied once `written` is done, and before `save` returns.
    ///
    /// # Safety
    ///
    /// While `owner` lives, there are `len` bytes at `address` on the event's device. No work after
    /// the event writes them until the save has copied them.
    pub unsafe fn new(
        address: u64,
        len: usize,
        written: Arc<Event>,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self { address, len, written, later: false, _owner: Box::new(owner) }
    }

    /// Whether it may be copied after `save` returns, as [`Data::Later`] is.
    #[must_use]
    pub fn later(self, later: bool) -> Self {
        Self { later, ..self }
    }

    /// As the data of a source with this layout.
    ///
    /// To anything but a snapshot it is a [`Data::Later`] that makes a plain copy, which is how
    /// replicas are compared.
    pub fn into_data(mut self, layout: &Layout) -> Data<'static> {
        let reach = layout.parts.iter().map(Part::reach).max().unwrap_or(0) as usize;
        self.len = self.len.min(reach.saturating_mul(layout.header.dtype.size.into()));
        let memory = Arc::new(self);
        ANY_LENT.store(true, Relaxed);
        let function = Arc::new_cyclic(|function| {
            let listing = Listing::new(function, memory);
            move || listing.read().map(Bytes::from)
        });
        Data::Later(function)
    }

    /// The device's memory behind `data`, if that is what it stands for.
    pub(crate) fn of(data: &Data<'_>) -> Option<Arc<Self>> {
        match data {
            Data::Later(function) if ANY_LENT.load(Relaxed) => {
                LENT.lock().get(&Arc::as_ptr(function).addr()).cloned()
            }
            _ => None,
        }
    }
}

impl Data<'_> {
    /// Whether it is copied after `save` returns.
    pub(crate) fn is_later(&self) -> bool {
        DeviceMemory::of(self).map_or(matches!(self, Self::Later(_)), |memory| memory.later)
    }
}

/// Users match on [`Data`], so it can have no variant for a device. Instead the functions that
/// stand for device memory are listed here, by their addresses.
static LENT: Mutex<BTreeMap<usize, Arc<DeviceMemory>>> = Mutex::new(BTreeMap::new());
static ANY_LENT: AtomicBool = AtomicBool::new(false);

/// Such a function owns its listing, which therefore ends before its address can be used again.
struct Listing(usize, Arc<DeviceMemory>);

impl Listing {
    fn new<F>(function: &std::sync::Weak<F>, memory: Arc<DeviceMemory>) -> Self {
        LENT.lock().insert(function.as_ptr().addr(), Arc::clone(&memory));
        Self(function.as_ptr().addr(), memory)
    }

    fn read(&self) -> Result<Vec<u8>> {
        let DeviceMemory { address, len, written, .. } = &*self.1;
        // SAFETY: by the contract of `DeviceMemory::new`.
        unsafe { Mover::of(written.device())?.lane().read(written, *address, *len) }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        LENT.lock().remove(&self.0);
    }
}
