//! The memory of a rank's saves: a buffer for each chunk, reused, and bounded by the budget.

use std::{
    ops::DerefMut,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::TryFutureExt;
use parking_lot::Mutex;
use shardmill_gpu::{Device, parts::LANE_BYTES};
use shardmill_store::{ALIGN, Buffer, Bytes, Error, Pool, Result, block_on};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    cgroup::within_limit,
    options::MIN_MEMORY_BUDGET,
    tensor::{PinnedPool, tiling::CHUNK_BYTES},
    tiers::Pages,
};

const _: () = assert!(CHUNK_BYTES <= LANE_BYTES);
const MIN_CHUNKS: usize = MIN_MEMORY_BUDGET as usize / CHUNK_BYTES;

/// About how many chunks hold `bytes`. Tiles are not split, so chunks are not quite full.
fn chunks_for(bytes: u64) -> usize {
    bytes.saturating_add(bytes / 16) as usize / CHUNK_BYTES
}

/// The memory for one snapshot, or as much of one as the budget allows. Clones share it.
#[derive(Clone)]
pub(super) struct Buffers {
    pool: Pool,
    pinned: PinnedPool,
    free: Arc<Semaphore>,
    count: usize,
    most: usize,
    /// The buffers that have been warmed. Dropping them stops that work, and gives them to the
    /// pool.
    warmed: Option<Arc<Mutex<Vec<Buffer>>>>,
}

impl Buffers {
    pub fn new(budget: u64) -> Self {
        Self {
            pool: Pool::new(budget as usize),
            pinned: PinnedPool::default(),
            free: Arc::new(Semaphore::new(MIN_CHUNKS)),
            count: MIN_CHUNKS,
            most: budget as usize / CHUNK_BYTES,
            warmed: None,
        }
    }

    /// Touches the memory for a snapshot of `bytes` in the background, or the first save would
    /// pause training several times as long as later ones. If memory or a thread is lacking, the
    /// save says so.
    pub fn warm(&mut self, bytes: u64) {
        let count = self.most.min(chunks_for(bytes)).saturating_sub(self.pinned.idle());
        let warmed = Arc::downgrade(self.warmed.insert(Arc::default()));
        let pool = self.pool.clone();
        let touch = move || {
            for mut buffer in (0..count).map_while(|_| pool.take(CHUNK_BYTES).ok()) {
                buffer.iter_mut().step_by(ALIGN).for_each(|byte| *byte = 0);
                let Some(warmed) = warmed.upgrade() else { return };
                warmed.lock().push(buffer);
            }
        };
        if count > 0 {
            drop(std::thread::Builder::new().name("shardmill-warm".into()).spawn(touch));
        }
    }

    /// Pins the memory for a snapshot of `bytes` from `device`. The caller waits, because the driver
    /// can hold up a step's kernels while it pins in the background.
    pub fn pin(&self, device: Device, bytes: u64) {
        // What is copied at once and what is overlapped each end in a chunk that is not full.
        let count = (chunks_for(bytes) + 2).max(MIN_CHUNKS).min(self.most);
        self.pinned.fill(device, &self.pool, CHUNK_BYTES, count);
    }

    /// Frees the pinned buffers that are not in use.
    pub fn unpin(&self) {
        self.pinned.free();
    }

    /// Allows as many buffers as a snapshot of so many `chunks` needs, and gives a handle for
    /// taking it.
    pub fn for_snapshot(&mut self, chunks: usize) -> Self {
        self.warmed = None;
        self.pinned.retry();
        let more = chunks.min(self.most).saturating_sub(self.count);
        self.free.add_permits(more);
        self.count += more;
        self.clone()
    }

    /// Keeps back the free buffers that the cgroup can no longer spare, until the result is dropped.
    pub fn hold_back(&self) -> Option<OwnedSemaphorePermit> {
        let spared = within_limit(u64::MAX, usize::MAX) as usize / CHUNK_BYTES;
        let excess = self.free.available_permits().saturating_sub(spared);
        Arc::clone(&self.free).try_acquire_many_owned(excess as u32).ok()
    }

    /// How many can be leased without a wait.
    pub fn available(&self) -> usize {
        self.free.available_permits()
    }

    /// A buffer, and the time spent waiting for it. With a `device`, it is pinned if it can be.
    pub fn lease(&self, device: Option<Device>) -> Result<(Leased, Duration)> {
        let (permit, waited) = match Arc::clone(&self.free).try_acquire_owned() {
            Ok(permit) => (permit, Duration::ZERO),
            Err(_) => {
                let start = Instant::now();
                let closed = |error| Error::invalid(format!("no snapshot buffer: {error}"));
                let permit = block_on(Arc::clone(&self.free).acquire_owned().map_err(closed))?;
                (permit, start.elapsed())
            }
        };
        let memory: Box<dyn DerefMut<Target = [u8]> + Send + Sync> =
            match device.and_then(|device| self.pinned.take(device, &self.pool, CHUNK_BYTES)) {
                Some(pinned) => Box::new(pinned),
                None => Box::new(self.pool.take(CHUNK_BYTES)?),
            };
        Ok((Leased { buffer: Backing(memory), permit: Some(permit) }, waited))
    }
}

/// A chunk's buffer.
pub(super) struct Leased {
    buffer: Backing,
    /// It counts against the budget unless it is in the tier.
    permit: Option<OwnedSemaphorePermit>,
}

/// Plain or pinned memory, or pages of a memory disk.
struct Backing(Box<dyn DerefMut<Target = [u8]> + Send + Sync>);

impl AsRef<[u8]> for Backing {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A buffer that writes share. Only the save's own hold counts against the budget, or a write
/// that never returns would take a buffer from all later saves.
pub(super) struct Frozen {
    pub data: Bytes,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Leased {
    pub fn in_tier(pages: Pages) -> Self {
        Self { buffer: Backing(Box::new(pages)), permit: None }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.buffer.0
    }

    /// The first `len` bytes, padded with zeros for a direct write.
    pub fn freeze(mut self, len: usize) -> Frozen {
        let padded = len.next_multiple_of(ALIGN);
        self.bytes()[len..padded].fill(0);
        Frozen { data: Bytes::from_owner(self.buffer).slice(..padded), _permit: self.permit }
    }
}
