//! Strided copies between the host and a user's tensors.
//!
//! The link is fast only for long runs, so it carries packed bytes to or from a lane's staging
//! memory, and a kernel does the rest. The first copy of each kind is compared with a plain one.

use std::{collections::BTreeMap, ops::Range, sync::OnceLock};

use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use shardmill_store::{Error, Result};

use crate::{
    Device, Event, Path, Route, Stream,
    memory::{Allocation, Pinned},
    route::require_allowed,
    strided::Strided,
};

/// The most that one transfer can hold on the host.
pub const LANE_BYTES: usize = 16 << 20;
/// Enough to keep the link busy while kernels wait for room beside a training step.
const LANES: usize = 4;
/// A plain copy fetches at most this much at once, gaps included.
const PLAIN_BYTES: u64 = 32 << 20;

/// What came of the last attempt to set up each device's mover, by its ordinal.
static MOVERS: Mutex<BTreeMap<u32, Result<&'static Mover>>> = Mutex::new(BTreeMap::new());

/// A device's lanes, which all saves and loads share.
pub struct Mover {
    streams: Vec<Stream>,
    free: (Sender<Staging>, Receiver<Staging>),
    /// A bit for each kind of download that has been checked, and of upload.
    checked: [Mutex<u32>; 2],
    /// Why the kernel is no longer trusted.
    plain: OnceLock<String>,
}

struct Staging {
    number: usize,
    /// Stands for the last work on the two buffers.
    event: Event,
    host: Pinned,
    device: Allocation,
}

/// The right to use one stream and its buffers.
pub struct Lane {
    mover: &'static Mover,
    /// `None` only in the drop.
    staging: Option<Staging>,
}

/// A copy to the host that is under way. Dropping it waits, too.
pub struct Download {
    lane: Lane,
    pieces: Vec<Strided>,
    finished: bool,
}

impl Mover {
    /// The device's mover. It is set up by the first call that has the memory, and then kept.
    pub fn of(device: Device) -> Result<&'static Self> {
        // This fails in a forked child, before it can take the lock.
        device.enter()?;
        let mut movers = MOVERS.lock();
        if let Some(Ok(mover)) = movers.get(&device.ordinal()) {
            return Ok(mover);
        }
        let mover = Self::new(device).map(|mover| &*Box::leak(Box::new(mover)));
        movers.insert(device.ordinal(), mover.clone());
        mover
    }

    fn new(device: Device) -> Result<Self> {
        let (mut streams, free) = (Vec::new(), unbounded());
        for number in 0..LANES {
            streams.push(Stream::new(device)?);
            let (event, host) = (Event::new(device)?, Pinned::new(device, LANE_BYTES)?);
            let device = Allocation::new(device, LANE_BYTES)?;
            drop(free.0.send(Staging { number, event, host, device }));
        }
        Ok(Self { streams, free, checked: <_>::default(), plain: OnceLock::new() })
    }

    /// How it copies, and why.
    pub fn route(&self) -> Route {
        match self.plain.get() {
            Some(reason) => Route::new(Path::Plain, reason),
            None => Route::new(Path::Pinned, "tiles are hashed on the host"),
        }
    }

    /// A free lane, if there is one. Whoever holds a lane must not wait for another.
    pub fn try_lane(&'static self) -> Option<Lane> {
        self.free.1.try_recv().ok().map(|staging| Lane { mover: self, staging: Some(staging) })
    }

    /// Waits for a free lane.
    pub fn lane(&'static self) -> Lane {
        Lane { mover: self, staging: self.free.1.recv().ok() }
    }

    /// Waits for all uploads.
    pub fn finish(&self) -> Result<()> {
        self.streams.iter().map(Stream::synchronize).fold(Ok(()), Result::and)
    }

    /// Whether the kernel is still trusted, after comparing those of `pieces` that are the first
    /// of their kind. Each leads from the device to where `host` should have the same bytes.
    ///
    /// # Safety
    ///
    /// The pieces read the stream's device's memory.
    unsafe fn check(
        &self,
        stream: &Stream,
        upload: bool,
        pieces: impl Iterator<Item = Strided>,
        mut host: impl FnMut(Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<bool> {
        // Others of the same kind wait here for the verdict.
        let mut checked = self.checked[usize::from(upload)].lock();
        for piece in pieces {
            let kind = 1 << (5 * piece.axes.len().min(5) as u32 + piece.unit().ilog2());
            if *checked & kind == 0 && self.plain.get().is_none() {
                let moved = host(piece.to as usize..piece.end() as usize)?;
                let mut plain = moved.clone();
                // SAFETY: by the contract.
                unsafe { fetch(stream, &Strided { to: 0, ..piece }, &mut plain)? };
                if plain != moved {
                    let reason = "the copy kernel's bytes differed from a plain copy's";
                    log::warn!("{}: {reason}, so checkpoints use plain copies", stream.device());
                    self.plain.get_or_init(|| reason.into());
                }
                *checked |= kind;
            }
        }
        Ok(self.plain.get().is_none())
    }
}

impl Device {
    /// Sets up the streams and buffers that saves and loads need, and says how they will copy.
    /// With [`Path::Plain`], the caller does better to lend copies of its tensors on the host, and
    /// may call this again when more memory is free.
    pub fn prepare_checkpoints(self) -> Route {
        let set_up = || Mover::of(self).inspect_err(|_| self.free_idle_memory());
        let mover = require_allowed(Path::Pinned).and_then(|()| set_up());
        mover.map_or_else(|error| Route::new(Path::Plain, error), Mover::route)
    }

    /// The same, but a set-up that has failed is not tried again.
    pub fn checkpoint_route(self) -> Route {
        let failure = |_current| MOVERS.lock().get(&self.ordinal())?.clone().err();
        match self.enter().ok().and_then(failure) {
            Some(error) => Route::new(Path::Plain, error),
            None => self.prepare_checkpoints(),
        }
    }
}

impl Lane {
    fn parts(&mut self) -> Result<(&'static Stream, &mut Staging)> {
        let staging = self.staging.as_mut().ok_or_else(|| Error::invalid("the lane is gone"))?;
        Ok((&self.mover.streams[staging.number], staging))
    }

    /// Starts copying `pieces` to their offsets in `host`, once `after` is done. The bytes between
    /// the pieces are overwritten too.
    ///
    /// # Safety
    ///
    /// The pieces read this device's memory. That and `host` are left alone until the download has
    /// been finished or dropped.
    pub unsafe fn download(
        self,
        after: &Event,
        pieces: Vec<Strided>,
        host: &mut [u8],
    ) -> Result<Download> {
        let start = pieces.iter().map(|piece| piece.to).min().unwrap_or(0);
        let end = pieces.iter().map(Strided::end).max().unwrap_or(0);
        assert!(start < end && end <= LANE_BYTES as u64);
        let mut download = Download { lane: self, pieces, finished: false };
        let trusted = download.lane.mover.plain.get().is_none();
        let (stream, Staging { event, device, .. }) = download.lane.parts()?;
        let staged: Vec<_> = download.pieces.iter().map(|p| p.moved(0, device.address())).collect();
        stream.wait(after)?;
        if trusted {
            // SAFETY: by the contract. The stream orders the uses of the staging memory.
            unsafe {
                stream.copy(&staged)?;
                stream
                    .download(device.address() + start, &mut host[start as usize..end as usize])?;
            }
        }
        stream.record(event)?;
        Ok(download)
    }

    /// Starts copying `pieces` from their offsets in `data`, once `after` is done.
    ///
    /// # Safety
    ///
    /// The pieces write this device's memory, which is left alone until [`Mover::finish`].
    pub unsafe fn upload(mut self, after: &Event, data: &[u8], pieces: &[Strided]) -> Result<()> {
        let inside = |piece: &Strided| piece.from + piece.source_span() <= data.len() as u64;
        assert!(data.len() <= LANE_BYTES && pieces.iter().all(inside));
        let mover = self.mover;
        let (stream, Staging { event, host, device, .. }) = self.parts()?;
        event.synchronize()?;
        let host = &mut host[..data.len()];
        host.copy_from_slice(data);
        stream.wait(after)?;
        // SAFETY: by the contract. The event keeps the pinned bytes until the stream has read them.
        let queue = || unsafe {
            if mover.plain.get().is_none() {
                let staged: Vec<_> = pieces.iter().map(|p| p.moved(device.address(), 0)).collect();
                stream.upload(host, device.address())?;
                stream.copy(&staged)?;
                let back = pieces.iter().map(Strided::reversed);
                if mover.check(stream, true, back, |range| Ok(data[range].to_vec()))? {
                    return Ok(());
                }
            }
            pieces.iter().try_for_each(|piece| {
                let run = |from: u64| &host[from as usize..][..piece.run as usize];
                piece.runs().try_for_each(|(from, to)| stream.upload(run(from), to))
            })
        };
        queue().and(stream.record(event))
    }

    /// Copies `pieces` from their offsets after the address `source`, once `after` is done, and
    /// waits for that. `false` if the kernel is not trusted, and they must be uploaded instead.
    ///
    /// # Safety
    ///
    /// The pieces read and write this device's memory.
    pub unsafe fn place(mut self, after: &Event, source: u64, pieces: &[Strided]) -> Result<bool> {
        let mover = self.mover;
        let (stream, Staging { event, .. }) = self.parts()?;
        stream.wait(after)?;
        let placed: Vec<_> = pieces.iter().map(|piece| piece.moved(source, 0)).collect();
        // SAFETY: by the contract, and the copies are waited for.
        unsafe {
            let queued = if mover.plain.get().is_none() { stream.copy(&placed) } else { Ok(()) };
            queued.and(stream.record(event)).and(event.synchronize())?;
            let read = |range: Range<usize>| stream.read(source + range.start as u64, range.len());
            mover.check(stream, true, pieces.iter().map(Strided::reversed), read)
        }
    }

    /// Device memory as it is once `after` is done, by a plain copy.
    ///
    /// # Safety
    ///
    /// There are `len` bytes of this device's memory at `address`.
    pub unsafe fn read(mut self, after: &Event, address: u64, len: usize) -> Result<Vec<u8>> {
        let (stream, _) = self.parts()?;
        stream.wait(after)?;
        // SAFETY: by the contract.
        unsafe { stream.read(address, len) }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        drop(self.staging.take().map(|staging| self.mover.free.0.send(staging)));
    }
}

impl Download {
    /// Waits until the pieces are in `host`, which is the buffer that the download began with.
    pub fn finish(mut self, host: &mut [u8]) -> Result<()> {
        let mover = self.lane.mover;
        let (stream, staging) = self.lane.parts()?;
        staging.event.synchronize()?;
        self.finished = true;
        let moved = |range: Range<usize>| Ok(host[range].to_vec());
        // SAFETY: by the contract of `download`.
        unsafe {
            if !mover.check(stream, false, self.pieces.iter().cloned(), moved)? {
                self.pieces.iter().try_for_each(|piece| fetch(stream, piece, host))?;
            }
        }
        Ok(())
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if !self.finished
            && let Ok((stream, _)) = self.lane.parts()
        {
            stream.device().release(|| stream.synchronize());
        }
    }
}

/// Copies a piece to its offsets in `host` without a kernel.
///
/// # Safety
///
/// The piece reads the stream's device's memory, within one allocation.
unsafe fn fetch(stream: &Stream, piece: &Strided, host: &mut [u8]) -> Result<()> {
    let (span, run) = (piece.source_span(), piece.run as usize);
    if span > PLAIN_BYTES
        && let Some(halves) = piece.halves()
    {
        // SAFETY: each half is within the piece.
        return halves.iter().try_for_each(|half| unsafe { fetch(stream, half, host) });
    }
    // SAFETY: by the contract.
    let all = unsafe { stream.read(piece.from, span as usize)? };
    for (from, to) in piece.runs() {
        host[to as usize..][..run].copy_from_slice(&all[(from - piece.from) as usize..][..run]);
    }
    Ok(())
}
