//! Tensors in a GPU's memory. `docs/gpu.md` describes the path.

mod download;
mod pinned;
mod upload;

use std::sync::Arc;

use shardmill_gpu::{Event, parts::Mover};
use shardmill_store::Result;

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
    pub fn into_data(mut self, layout: &Layout) -> Data<'static> {
        let reach = layout.parts.iter().map(Part::reach).max().unwrap_or(0) as usize;
        self.len = self.len.min(reach.saturating_mul(layout.header.dtype.size.into()));
        Data::Device(Arc::new(self))
    }

    /// A plain copy, by which replicas are compared.
    #[doc(hidden)]
    pub fn read(&self) -> Result<Vec<u8>> {
        let Self { address, len, written, .. } = self;
        // SAFETY: by the contract of `new`.
        unsafe { Mover::of(written.device())?.lane().read(written, *address, *len) }
    }
}

impl Data<'_> {
    /// Whether it is copied after `save` returns.
    pub(crate) fn is_later(&self) -> bool {
        match self {
            Self::Now(_) => false,
            Self::Later(_) => true,
            Self::Device(memory) => memory.later,
        }
    }
}
