//! Device memory, and host memory that the device can copy without the processor.

use std::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
};

use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;
use memmap2::MmapMut;
use shardmill_store::{ALIGN, Error, Result};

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
        // SAFETY: it is ours.
        self.device.release(|| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}

/// Page-locked host memory, for all devices. It is an ordinary mapping that the driver is told of,
/// so it has huge pages, is read quickly by the processor, and can be written out with `O_DIRECT`.
pub struct Pinned {
    device: Device,
    map: ManuallyDrop<MmapMut>,
}

impl Pinned {
    /// At least `len` bytes.
    pub fn new(device: Device, len: usize) -> Result<Self> {
        let failed = |error| Error::io("allocate", format_args!("{len} pinned bytes"), &error);
        let mut map = MmapMut::map_anon(len.max(1).next_multiple_of(ALIGN)).map_err(failed)?;
        #[cfg(target_os = "linux")]
        {
            // After a fork, a write could move us to new pages while the device kept the old ones.
            map.advise(memmap2::Advice::DontFork).map_err(failed)?;
            // Only advice: without huge pages the buffer works the same.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        // The driver would fault the pages in under its lock, and hold up the training thread.
        map.iter_mut().step_by(ALIGN).for_each(|byte| *byte = 0);
        let (_current, start) = (device.enter()?, map.as_mut_ptr().cast());
        // SAFETY: the mapping is ours, and is unregistered before it is unmapped.
        unsafe { call!(cuMemHostRegister_v2(start, map.len(), CU_MEMHOSTREGISTER_PORTABLE))? };
        Ok(Self { device, map: ManuallyDrop::new(map) })
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A child has no such mapping, and may have put another in its place.
        if !is_forked() {
            let start = self.map.as_mut_ptr().cast();
            // SAFETY: `new` registered it.
            self.device.release(|| unsafe { call!(cuMemHostUnregister(start)) });
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}
