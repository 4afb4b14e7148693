//! The ring through which batches reach a device ahead of their use.
//!
//! Each slot has one event, which always stands for the last work on its memory: first the side
//! stream's, and then the consumer's. Nothing writes to a slot before that event is done.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use shardmill_store::Result;

use crate::{
    Device, Event, Stream,
    arena::Block,
    driver::is_forked,
    kernels::Expansion,
    memory::{Allocation, Pinned},
    strided::Strided,
};

/// The batches by which the consumer's thread may run ahead of its stream before the ring waits.
const MOST_IDLE: usize = 4;
/// Those, and as many as the loader has on their way at once.
const SLOTS: usize = MOST_IDLE + 10;
/// The uploads of small batches differ severalfold, as when each row is one document.
const LEAST_SPARE_BYTES: usize = 64 << 10;

/// Its slots are all made for its first batch, so that later steps allocate and pin nothing unless
/// the batches outgrow them.
pub struct Ring {
    stream: Stream,
    sizes: Mutex<Sizes>,
    /// The longest idle first.
    idle: Mutex<VecDeque<Memory>>,
}

/// The bytes of a slot.
#[derive(Clone, Copy, Default)]
struct Sizes {
    host: usize,
    device: usize,
}

/// The size that replaces `old` if it cannot hold `needed` bytes. It at least doubles, which bounds
/// the memory that is left idle, and it is rounded so that other loaders can reuse that memory.
fn grown(old: usize, needed: usize, spare: usize) -> usize {
    if needed <= old {
        return old;
    }
    let size = (needed + spare).max(2 * old);
    size.next_multiple_of(size.next_power_of_two() / 8)
}

struct Memory {
    event: Event,
    host: Pinned,
    device: Allocation,
    /// What the expansion reads beside the slot's own memory.
    blocks: Vec<Arc<Block>>,
}

impl Memory {
    fn new(device: Device, sizes: Sizes) -> Result<Self> {
        Ok(Self {
            event: Event::new(device)?,
            host: Pinned::new(device, sizes.host)?,
            device: Allocation::new(device, sizes.device)?,
            blocks: Vec::new(),
        })
    }

    fn fits(&self, sizes: Sizes) -> bool {
        self.host.len() >= sizes.host && self.device.size() >= sizes.device
    }

    fn settle(&mut self) -> Result<()> {
        if !self.event.is_done()? {
            self.event.synchronize()?;
        }
        self.blocks.clear();
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.event.device().release(|| self.settle());
    }
}

impl Ring {
    /// A ring without slots.
    pub fn new(device: Device) -> Result<Arc<Self>> {
        let stream = Stream::new(device)?;
        Ok(Arc::new(Self { stream, sizes: Mutex::default(), idle: Mutex::default() }))
    }

    /// A slot that can upload `host` bytes to the start of its `device` bytes. This may wait for
    /// the device, so it is for background threads.
    pub fn take(self: &Arc<Self>, host: usize, device: usize) -> Result<Slot> {
        let sizes = self.grow(host, device);
        let mut memory = loop {
            match self.oldest()? {
                Some(memory) if memory.fits(sizes) => break memory,
                Some(_outgrown) => {}
                None => break Memory::new(self.stream.device(), sizes)?,
            }
        };
        memory.settle()?;
        Ok(Slot { ring: Arc::clone(self), memory: Some(memory) })
    }

    /// The longest idle slot, unless it is still in use and a new one would be better than a wait.
    fn oldest(&self) -> Result<Option<Memory>> {
        let mut idle = self.idle.lock();
        let ready = idle.front().map_or(Ok(false), |memory| memory.event.is_done())?;
        Ok(if ready || idle.len() >= MOST_IDLE { idle.pop_front() } else { None })
    }

    /// Makes a new set of slots if those are too small. A failure shows when a slot is lacking.
    fn grow(&self, host: usize, device: usize) -> Sizes {
        let mut sizes = self.sizes.lock();
        if host > sizes.host || device > sizes.device {
            let spare = (host / 4).max(LEAST_SPARE_BYTES);
            sizes.host = grown(sizes.host, host, spare);
            sizes.device = grown(sizes.device, device, spare);
            let new = (0..SLOTS).map_while(|_| Memory::new(self.stream.device(), *sizes).ok());
            let new = new.collect();
            // The drop waits for the old ones, so it must come after the lock's.
            let _outgrown = std::mem::replace(&mut *self.idle.lock(), new);
        }
        *sizes
    }
}

impl Drop for Ring {
    /// The consumer's stream may be steps behind, or stuck in a collective whose other rank is dead.
    /// So a thread waits for the slots that it has yet to read.
    fn drop(&mut self) {
        let mut busy = std::mem::take(self.idle.get_mut());
        busy.retain(|memory| memory.event.is_done() == Ok(false));
        if !busy.is_empty() {
            drop(std::thread::Builder::new().name("shardmill-ring".into()).spawn(|| drop(busy)));
        }
    }
}

/// One batch's memory. Dropping it gives it back, and waits for nothing.
pub struct Slot {
    ring: Arc<Ring>,
    /// `None` only in the drop.
    memory: Option<Memory>,
}

impl Slot {
    /// Where it is.
    pub fn device(&self) -> Device {
        self.ring.stream.device()
    }

    /// Another slot of the same ring, with at least `len` bytes on the device.
    pub fn scratch(&self, len: usize) -> Result<Self> {
        self.ring.take(0, len)
    }

    /// Of its device memory.
    pub fn address(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.device.address())
    }

    /// Has `fill` write `len` bytes, and queues their upload and then the expansion.
    ///
    /// # Safety
    ///
    /// It is called once. The expansion touches only this slot's device memory and `blocks`.
    pub unsafe fn send(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        expansion: Option<&Expansion>,
        blocks: Vec<Arc<Block>>,
    ) -> Result<()> {
        let (Some(memory), stream) = (&mut self.memory, &self.ring.stream) else { return Ok(()) };
        assert!(len <= memory.device.size());
        fill(&mut memory.host[..len]);
        memory.blocks = blocks;
        // SAFETY: by the contract, and the event keeps all of that memory until the work is done.
        let queued = unsafe {
            let uploaded = stream.upload(&memory.host[..len], memory.device.address());
            uploaded.and_then(|()| expansion.map_or(Ok(()), |job| stream.expand(job)))
        };
        queued.and(stream.record(&memory.event))
    }

    /// Makes the consumer's stream wait for the batch, and copy it out of the slot.
    ///
    /// # Safety
    ///
    /// Each copy reads this slot, and writes memory that `consumer` may write.
    pub unsafe fn deliver(&mut self, consumer: &Stream, copies: &[Strided]) -> Result<()> {
        let Some(memory) = &self.memory else { return Ok(()) };
        consumer.refuse_capture()?;
        consumer.wait(&memory.event)?;
        // SAFETY: by the contract.
        let queued = unsafe { consumer.copy(copies) };
        queued.and(consumer.record(&memory.event))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // In a forked child, the thread that holds the lock does not exist.
        if is_forked() {
            return std::mem::forget(self.memory.take());
        }
        self.ring.idle.lock().extend(self.memory.take());
    }
}
