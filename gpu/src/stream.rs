//! Streams, and the events that order one after another.

use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamCaptureStatus,
};
use shardmill_store::{Error, Result};

use crate::{
    Device,
    driver::{call, checked, cu},
};

/// The driver clamps this to its highest. Our kernels are short, and should not queue behind a step.
const PRIORITY: i32 = -100;

/// A queue of work on a device.
pub struct Stream {
    device: Device,
    handle: usize,
    owned: bool,
}

impl Stream {
    /// A side stream, which neither waits for the legacy default stream nor holds it up.
    pub fn new(device: Device) -> Result<Self> {
        let (_current, mut stream) = (device.enter()?, null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it only writes the handle.
        unsafe { call!(cuStreamCreateWithPriority(&mut stream, flags, PRIORITY))? };
        Ok(Self { device, handle: stream as usize, owned: true })
    }

    /// Someone else's stream, by its `CUstream`. 0 is the legacy default stream, as in PyTorch.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context, and outlives the result.
    pub unsafe fn borrowed(device: Device, handle: usize) -> Self {
        Self { device, handle, owned: false }
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its `CUstream`.
    pub fn handle(&self) -> usize {
        self.handle
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.handle as CUstream
    }

    /// An event that stands for all that has been queued so far.
    pub fn mark(&self) -> Result<Event> {
        self.refuse_capture()?;
        let event = Event::new(self.device)?;
        self.record(&event).map(|()| event)
    }

    /// Fails if the stream is being captured. An event that is recorded or waited for there would
    /// draw our side streams into the user's CUDA graph, or invalidate it.
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (_current, mut status) = (self.device.enter()?, none);
        // SAFETY: the handle is live, and the call only writes the status.
        unsafe { call!(cuStreamIsCapturing(self.raw(), &mut status))? };
        if status != none {
            return Err(Error::invalid(
                "a CUDA graph is being captured; take batches, save and load outside the capture",
            ));
        }
        Ok(())
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(event.raw(), self.raw())) }
    }

    /// Holds later work until what the event now stands for is done. The host does not wait.
    pub(crate) fn wait(&self, event: &Event) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) }
    }

    /// Blocks until all that has been queued is done.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the handle is live.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    ///
    /// `to` has room for `from`, and both stay as they are until the stream is past the copy.
    pub(crate) unsafe fn upload(&self, from: &[u8], to: u64) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: by the contract.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.raw())) }
    }

    /// Queues a copy from the device.
    ///
    /// # Safety
    ///
    /// `from` has as many bytes as `to`, and neither is touched until the stream is past the copy.
    pub(crate) unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: by the contract.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.raw())) }
    }

    /// Device memory as it is after all that has been queued, by a plain copy.
    ///
    /// # Safety
    ///
    /// There are `len` bytes of this device's memory at `address`.
    pub unsafe fn read(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        if len > 0 {
            // SAFETY: by the contract, and the copy is waited for.
            unsafe { self.download(address, &mut bytes)? };
            self.synchronize()?;
        }
        Ok(bytes)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: it is ours. The driver lets queued work finish.
            self.device.release(|| unsafe { call!(cuStreamDestroy_v2(self.raw())) });
        }
    }
}

/// A point in a stream's work.
pub struct Event {
    device: Device,
    handle: usize,
}

impl Event {
    pub(crate) fn new(device: Device) -> Result<Self> {
        let (_current, mut event) = (device.enter()?, null_mut());
        // A thread that waits for it sleeps, and leaves its core to training.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it only writes the handle.
        unsafe { call!(cuEventCreate(&mut event, flags))? };
        Ok(Self { device, handle: event as usize })
    }

    /// Where it was recorded.
    pub fn device(&self) -> Device {
        self.device
    }

    fn raw(&self) -> CUevent {
        self.handle as CUevent
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        let _current = self.device.enter()?;
        // SAFETY: the handle is live.
        match unsafe { cu::cuEventQuery(self.raw()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => checked("cuEventQuery", code).map(|()| true),
        }
    }

    /// Blocks until the work that it stands for is done.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the handle is live.
        unsafe { call!(cuEventSynchronize(self.raw())) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours. The driver keeps what streams still wait for.
        self.device.release(|| unsafe { call!(cuEventDestroy_v2(self.raw())) });
    }
}
