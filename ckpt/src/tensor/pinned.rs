//! Snapshot buffers that a device can fill. Pinning is slow, so they are kept.

use std::{
    ops::{Deref, DerefMut},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rayon::prelude::*;
use shardmill_gpu::{Device, parts::Pinned};
use shardmill_store::{Pool, cpu_pool};

/// It keeps all buffers that come back. The snapshot's budget bounds how many there are.
#[derive(Clone, Default)]
pub(crate) struct PinnedPool(Arc<Idle>);

#[derive(Default)]
struct Idle {
    buffers: Mutex<Vec<Pinned>>,
    /// The devices that buffers have been pinned for.
    devices: Mutex<Vec<Device>>,
    /// Whether pinning has failed since the last snapshot began.
    is_refused: AtomicBool,
    warned: OnceLock<()>,
}

pub(crate) struct PinnedBuffer {
    /// `None` only in the drop.
    buffer: Option<Pinned>,
    pool: PinnedPool,
}

impl PinnedPool {
    /// A buffer of `len` bytes, which is the same at every call, unless no more can be pinned.
    pub fn take(&self, device: Device, from: &Pool, len: usize) -> Option<PinnedBuffer> {
        let idle = self.0.buffers.lock().pop();
        let buffer = idle.or_else(|| self.pin(device, from, len))?;
        Some(PinnedBuffer { buffer: Some(buffer), pool: self.clone() })
    }

    /// Pins buffers until `count` are idle, or no more can be pinned. Most of that time goes into
    /// page faults, which all compute threads share.
    pub fn fill(&self, device: Device, from: &Pool, len: usize, count: usize) {
        let lacking = count.saturating_sub(self.idle());
        let pin = |_| self.pin(device, from, len);
        let new: Vec<_> =
            cpu_pool().install(|| (0..lacking).into_par_iter().filter_map(pin).collect());
        self.0.buffers.lock().extend(new);
    }

    /// The number of buffers that are ready.
    pub fn idle(&self) -> usize {
        self.0.buffers.lock().len()
    }

    /// Lets pinning be tried again after a failure.
    pub fn retry(&self) {
        self.0.is_refused.store(false, Relaxed);
    }

    /// Frees the idle buffers. That can wait for the device, so it is for the calling thread.
    pub fn free(&self) {
        self.0.buffers.lock().clear();
        std::mem::take(&mut *self.0.devices.lock()).into_iter().for_each(Device::free_idle_memory);
    }

    fn pin(&self, device: Device, from: &Pool, len: usize) -> Option<Pinned> {
        if self.0.is_refused.load(Relaxed) {
            return None;
        }
        let refuse = |error: &_| {
            self.0.is_refused.store(true, Relaxed);
            self.0.warned.get_or_init(|| log::warn!("part of a snapshot will be slower: {error}"));
        };
        let pinned = Pinned::from_pool(device, from, len).inspect_err(refuse).ok()?;
        let mut devices = self.0.devices.lock();
        if !devices.contains(&device) {
            devices.push(device);
        }
        Some(pinned)
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        self.pool.0.buffers.lock().extend(self.buffer.take());
    }
}
