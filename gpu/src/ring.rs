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
/// The uploads of small batches differ severalfold, as when each row is one document.
const LEAST_SPARE_BYTES: usize = 64 << 10;

/// It grows to as many slots as are on their way at once, and a few more.
pub struct Ring {
    stream: Stream,
    /// The longest idle first.
    idle: Mutex<VecDeque<Memory>>,
}

struct Memory {
    event: Event,
    host: Pinned,
    device: Allocation,
    /// What the expansion reads beside the slot's own memory.
    blocks: Vec<Arc<Block>>,
}

impl Memory {
    fn settle(&mut self) -> Result<()> {
        self.event.synchronize()?;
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
        Ok(Arc::new(Self { stream: Stream::new(device)?, idle: Mutex::default() }))
    }

    /// A slot that can upload `host` bytes to the start of its `device` bytes. This may wait for
    /// the device, so it is for background threads.
    pub fn take(self: &Arc<Self>, host: usize, device: usize) -> Result<Slot> {
        let oldest = {
            let mut idle = self.idle.lock();
            let ready = idle.front().map_or(Ok(false), |memory| memory.event.is_done())?;
            if ready || idle.len() >= MOST_IDLE { idle.pop_front() } else { None }
        };
        let fits = |memory: &Memory| memory.host.len() >= host && memory.device.size() >= device;
        // Batches differ in size, and replacing a slot waits for the whole device.
        let spare = (host / 4).max(LEAST_SPARE_BYTES);
        let mut memory = match oldest.filter(fits) {
            Some(memory) => memory,
            None => Memory {
                event: Event::new(self.stream.device())?,
                host: Pinned::new(self.stream.device(), host + spare)?,
                device: Allocation::new(self.stream.device(), device + spare)?,
                blocks: Vec::new(),
            },
        };
        memory.settle()?;
        Ok(Slot { ring: Arc::clone(self), memory: Some(memory) })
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
