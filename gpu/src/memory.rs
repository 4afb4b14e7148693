//! Device memory, and host memory that the device can copy without the processor.

use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
};

use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;
use shardmill_store::{ALIGN, Buffer, Pool, Result};

use crate::{
    Device,
    driver::{call, is_forked},
};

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
        // SAFETY: it only writes the address.
        unsafe { call!(cuMemAlloc_v2(&mut address, size.max(1)))? };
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
        // SAFETY: `new` allocated it, only this frees it, and whoever queues work on it has promised
        // to keep it until that is done.
        self.device.release(|| unsafe { call!(cuMemFree_v2(self.address)) });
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
        Self::pin(device, Pool::new(0).take(len.max(1).next_multiple_of(ALIGN))?)
    }

    /// Pins a buffer until the drop, when it goes back to its pool.
    pub fn pin(device: Device, mut buffer: Buffer) -> Result<Self> {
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
            let mut buffer = unsafe { ManuallyDrop::take(&mut self.buffer) };
            self.device.release(|| {
                // SAFETY: `pin` registered it.
                unsafe { call!(cuMemHostUnregister(buffer.as_mut_ptr().cast()))? };
                share_with_children(&mut buffer, true)
            });
        }
    }
}
