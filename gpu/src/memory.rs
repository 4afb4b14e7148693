//! Device memory, and host memory that the device can copy without the processor.
//!
//! Freeing either kind can synchronize the whole device, which would stall a training step and
//! deadlock with a collective that waits for another rank. So a drop frees nothing. It keeps the
//! memory for the next request of the same size, until [`Device::free_idle_memory`].

use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
};

use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;
use parking_lot::Mutex;
use shardmill_store::{ALIGN, Buffer, Pool, Result};

use crate::{
    Device,
    driver::{call, is_forked},
};

/// The addresses of dropped allocations.
static IDLE_ALLOCATIONS: Idle<u64> = Idle::new();
/// Dropped buffers that are still pinned.
static IDLE_PINNED: Idle<Buffer> = Idle::new();

/// Memory by its device and its size.
struct Idle<T>(Mutex<Vec<(Device, usize, T)>>);

impl<T> Idle<T> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn put(&self, device: Device, size: usize, memory: T) {
        self.0.lock().push((device, size, memory));
    }

    /// Memory of that size, or of any.
    fn take(&self, device: Device, size: Option<usize>) -> Option<T> {
        let mut idle = self.0.lock();
        let at = idle.iter().rposition(|it| it.0 == device && size.is_none_or(|n| n == it.1))?;
        Some(idle.swap_remove(at).2)
    }
}

impl Device {
    /// Frees the device memory and pinned memory of loaders and checkpointers that are gone. This
    /// can wait for the whole device, so call it on the training thread, and between steps.
    pub fn free_idle_memory(self) {
        self.release(|| {
            while let Some(address) = IDLE_ALLOCATIONS.take(self, None) {
                // SAFETY: it was allocated, and its owner waited for all work on it.
                unsafe { call!(cuMemFree_v2(address))? };
            }
            while let Some(mut buffer) = IDLE_PINNED.take(self, None) {
                // SAFETY: it was registered, and its owner waited for all work on it.
                unsafe { call!(cuMemHostUnregister(buffer.as_mut_ptr().cast()))? };
                share_with_children(&mut buffer, true)?;
            }
            Ok(())
        });
    }
}

/// Device memory of our own, aligned to 256 bytes. Its owner waits for all work on it before the
/// drop.
pub struct Allocation {
    device: Device,
    address: u64,
    size: usize,
}

impl Allocation {
    /// `size` bytes that hold anything.
    pub fn new(device: Device, size: usize) -> Result<Self> {
        let (_current, mut address) = (device.enter()?, 0);
        match IDLE_ALLOCATIONS.take(device, Some(size)) {
            Some(idle) => address = idle,
            // SAFETY: it only writes the address.
            None => unsafe { call!(cuMemAlloc_v2(&mut address, size.max(1)))? },
        }
        Ok(Self { device, address, size })
    }

    /// Of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // In a forked child, the thread that holds the lock does not exist.
        if !is_forked() {
            IDLE_ALLOCATIONS.put(self.device, self.size, self.address);
        }
    }
}

/// Page-locked host memory, for all devices. It is an ordinary mapping that the driver is told of,
/// so it has huge pages, is read quickly by the processor, and can be written out with `O_DIRECT`.
pub struct Pinned {
    device: Device,
    buffer: ManuallyDrop<Buffer>,
}

impl Pinned {
    /// At least `len` bytes.
    pub fn new(device: Device, len: usize) -> Result<Self> {
        Self::from_pool(device, &Pool::new(0), len.max(1).next_multiple_of(ALIGN))
    }

    /// `len` bytes, which come from `pool` unless as many are pinned and idle.
    pub fn from_pool(device: Device, pool: &Pool, len: usize) -> Result<Self> {
        // This fails in a forked child, before it can take the lock.
        device.enter()?;
        if let Some(buffer) = IDLE_PINNED.take(device, Some(len)) {
            return Ok(Self { device, buffer: ManuallyDrop::new(buffer) });
        }
        let mut buffer = pool.take(len)?;
        // The driver would fault the pages in under its lock, and hold up the training thread.
        buffer.iter_mut().step_by(ALIGN).for_each(|byte| *byte = 0);
        let (_current, start) = (device.enter()?, buffer.as_mut_ptr().cast());
        // After a fork, a write could move us to new pages while the device kept the old ones.
        share_with_children(&mut buffer, false)?;
        // SAFETY: the buffer is ours, and is unregistered before it is given back.
        let pinned = unsafe {
            call!(cuMemHostRegister_v2(start, buffer.len(), CU_MEMHOSTREGISTER_PORTABLE))
        };
        if let Err(error) = pinned {
            return share_with_children(&mut buffer, true).and(Err(error));
        }
        Ok(Self { device, buffer: ManuallyDrop::new(buffer) })
    }
}

#[cfg(target_os = "linux")]
fn share_with_children(buffer: &mut Buffer, share: bool) -> Result<()> {
    let advice = if share { libc::MADV_DOFORK } else { libc::MADV_DONTFORK };
    // SAFETY: the buffer is a mapping of its own, and this advice leaves its contents alone.
    if unsafe { libc::madvise(buffer.as_mut_ptr().cast(), buffer.len(), advice) } != 0 {
        return Err(shardmill_store::Error::io("pin", "memory", &std::io::Error::last_os_error()));
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn share_with_children(_: &mut Buffer, _: bool) -> Result<()> {
    Ok(())
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A child has no such mapping, and may have put another in its place.
        if !is_forked() {
            // SAFETY: the field is not used again.
            let buffer = unsafe { ManuallyDrop::take(&mut self.buffer) };
            IDLE_PINNED.put(self.device, buffer.len(), buffer);
        }
    }
}
