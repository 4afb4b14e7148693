//! Device memory that cuFile reads into. Registering is slow, so one piece is shared out.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardmill_store::{ALIGN, Result};

use crate::{Device, cufile::CuFile, driver::is_forked, memory::Allocation};

/// Smaller allocations may start inside one of the device's pages, which cuFile cannot map.
const LEAST_BYTES: usize = 2 << 20;

pub(crate) struct Arena {
    cufile: &'static CuFile,
    device: Device,
    memory: Allocation,
    /// The ends of the free ranges, by their starts.
    free: Mutex<BTreeMap<u64, u64>>,
}

impl Arena {
    pub fn new(device: Device, bytes: usize) -> Result<Arc<Self>> {
        let (cufile, bytes) = (CuFile::get(device)?, bytes.max(1).next_multiple_of(LEAST_BYTES));
        let (_current, memory) = (device.enter()?, Allocation::new(device, bytes)?);
        // SAFETY: the drop deregisters it.
        unsafe { cufile.register(memory.address(), bytes)? };
        Ok(Arc::new(Self { cufile, device, memory, free: Mutex::new([(0, bytes as u64)].into()) }))
    }

    /// The first free range that is long enough.
    pub fn take(self: &Arc<Self>, len: u64) -> Option<Block> {
        let (len, mut free) = (len.max(1).next_multiple_of(ALIGN as u64), self.free.lock());
        let (&offset, &end) = free.iter().find(|(start, end)| *end - *start >= len)?;
        free.remove(&offset);
        if offset + len < end {
            free.insert(offset + len, end);
        }
        Some(Block { arena: Arc::clone(self), offset, len })
    }

    pub fn base(&self) -> u64 {
        self.memory.address()
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: each read holds a block, and each block the arena.
        self.device.release(|| unsafe { self.cufile.deregister(self.base()) });
    }
}

/// Part of an arena. Its holder waits for all work on it before the drop.
pub struct Block {
    arena: Arc<Arena>,
    pub(crate) offset: u64,
    len: u64,
}

impl Block {
    pub(crate) fn address(&self) -> u64 {
        self.arena.base() + self.offset
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // In a forked child, the thread that holds the lock does not exist.
        if is_forked() {
            return;
        }
        let (mut free, end) = (self.arena.free.lock(), self.offset + self.len);
        let end = free.remove(&end).unwrap_or(end);
        let before = free.range(..self.offset).next_back().filter(|(_, end)| **end == self.offset);
        let start = before.map_or(self.offset, |(start, _)| *start);
        free.insert(start, end);
    }
}
