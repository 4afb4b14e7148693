//! GPUDirect Storage: reading from a file into device memory of our own, and hashing it there.
//!
//! Each read owns its block and runs on a detached thread, so one that is abandoned can write into
//! nothing that anyone still uses. A failed read is never tried again here. The caller reads those
//! bytes through its store, which has the retries and knows how to name damage.

use std::{
    collections::HashMap,
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
    time::Duration,
};

use crossbeam_channel::{Sender, unbounded};
use parking_lot::Mutex;
use shardmill_store::{
    ALIGN, Error, ErrorKind, Hash, Location, Result, Store, check_path, checksum,
};
use tokio::sync::oneshot;

use crate::{
    Device, Path, Stream,
    arena::{Arena, Block},
    cufile::{CuFile, DirectFile},
    kernels::{Input, SHORT_INPUT},
    route::require_allowed,
    strided::Strided,
};

/// Storage that is this slow gains nothing from a direct read, so the first miss ends them all.
const DEADLINE: Duration = Duration::from_secs(10);
const THREADS: usize = 8;
const MOST_OPEN_FILES: usize = 128;

/// Which hash to take.
#[derive(Clone, Copy, Debug)]
pub enum Digest {
    /// XXH3-128, as tiles have.
    Wide,
    /// XXH3-64 with this seed, as frames have.
    Seeded(u64),
}

/// A read. All ranges count bytes of the file.
pub struct Request {
    /// From [`Direct::path`].
    pub path: String,
    /// What to read.
    pub bytes: Range<u64>,
    /// The parts of it to hash.
    pub hashes: Vec<(Range<u64>, Digest)>,
    /// The parts of it that the host needs too.
    pub back: Vec<Range<u64>>,
}

/// What came of a [`Request`]. No work on it is under way.
pub struct Arrived {
    /// Keeps the memory.
    pub block: Arc<Block>,
    /// Of the first byte that was asked for.
    pub address: u64,
    /// In the order asked for.
    pub hashes: Vec<u128>,
    /// In the order asked for.
    pub back: Vec<Vec<u8>>,
}

type Job = (Request, oneshot::Sender<Result<Option<Arrived>>>);

/// Direct reads for one device. Dropping it lets its threads end.
pub struct Direct {
    jobs: Sender<Job>,
    shared: Arc<Shared>,
}

struct Shared {
    device: Device,
    bytes: usize,
    /// Set up by the first read, under its deadline.
    arena: OnceLock<Result<Arc<Arena>>>,
    files: Mutex<HashMap<String, Arc<DirectFile>>>,
    stopped: OnceLock<String>,
}

impl Direct {
    /// Reads that may hold `bytes` of device memory between them, or why there will be none.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        require_allowed(Path::Direct)?;
        let (arena, files, stopped) = <_>::default();
        let shared = Arc::new(Shared { device, bytes, arena, files, stopped });
        let (jobs, queue) = unbounded::<Job>();
        for _ in 0..THREADS {
            let (shared, queue, stream) =
                (Arc::clone(&shared), queue.clone(), Stream::new(device)?);
            let serve = move || {
                for (request, done) in queue.iter().filter(|(_, done)| !done.is_closed()) {
                    drop(done.send(shared.read(&stream, &request)));
                }
            };
            let thread = std::thread::Builder::new().name("shardmill-gds".into());
            thread.spawn(serve).map_err(|error| Error::io("start", "a thread", &error))?;
        }
        Ok(Self { jobs, shared })
    }

    /// Where a file of `store` is, if it is in a filesystem.
    pub fn path(store: &dyn Store, file: &str) -> Result<String> {
        check_path(file)?;
        let url = store.url(file);
        let path = Location::parse(&url).local_path().map(String::from);
        path.ok_or_else(|| Error::invalid("GPUDirect Storage reads only from filesystems"))
    }

    /// Ends direct reads. The first reason stands.
    pub fn stop(&self, reason: impl fmt::Display) {
        self.shared.stopped.get_or_init(|| reason.to_string());
    }

    /// Why direct reads have ended, if they have.
    pub fn stopped(&self) -> Option<&str> {
        self.shared.stopped.get().map(String::as_str)
    }

    /// Reads and hashes. Every failure ends direct reads, but for a lack of free memory.
    pub async fn read(&self, request: Request) -> Result<Arrived> {
        let failed = |reason: &str| Error::new(ErrorKind::Unavailable, reason);
        if let Some(reason) = self.stopped() {
            return Err(failed(reason));
        }
        let (done, result) = oneshot::channel();
        drop(self.jobs.send((request, done)));
        let outcome = match tokio::time::timeout(DEADLINE, result).await {
            Ok(outcome) => outcome.unwrap_or_else(|_| Err(failed("a thread stopped"))),
            Err(_) => Err(failed(&format!("a direct read took more than {DEADLINE:?}"))),
        };
        let arrived = outcome.inspect_err(|error| self.stop(error))?;
        arrived.ok_or_else(|| failed("the memory for direct reads is full"))
    }
}

impl Shared {
    fn file(&self, path: &str) -> Result<Arc<DirectFile>> {
        if let Some(file) = self.files.lock().get(path) {
            return Ok(Arc::clone(file));
        }
        // Opening and closing may hang, so neither happens under the lock.
        let file = Arc::new(DirectFile::open(CuFile::get(self.device)?, self.device, path)?);
        let _closed = {
            let mut files = self.files.lock();
            let old = (files.len() >= MOST_OPEN_FILES).then(|| std::mem::take(&mut *files));
            (old, files.insert(path.into(), Arc::clone(&file)))
        };
        Ok(file)
    }

    /// A block holds the file's pages, then the hashes' sums, and then all that goes to the host.
    fn read(&self, stream: &Stream, request: &Request) -> Result<Option<Arrived>> {
        let Request { path, bytes, hashes, back } = request;
        let len = |part: &Range<u64>| part.end - part.start;
        let inside =
            |p: &Range<u64>| bytes.start <= p.start && p.start <= p.end && p.end <= bytes.end;
        if !hashes.iter().map(|(part, _)| part).chain(back).all(inside) {
            return Err(Error::invalid(format!("a part of {path} lies outside its read")));
        }
        // The file comes first: a filesystem that cuFile refuses must cost no device memory.
        let file = self.file(path)?;
        let arena = self.arena.get_or_init(|| Arena::new(self.device, self.bytes)).clone()?;
        let page = ALIGN as u64;
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        let (long, short): (Vec<_>, Vec<_>) =
            hashes.iter().partition(|(p, _)| len(p) > SHORT_INPUT);
        let returned = || short.iter().map(|(part, _)| part).chain(back);
        let sums: u64 = long.iter().map(|(part, _)| Input::sums_bytes(len(part))).sum();
        let results = 16 * long.len() as u64 + returned().map(len).sum::<u64>();
        let Some(block) = arena.take(len(&pages) + sums + results) else { return Ok(None) };

        // SAFETY: the block is this read's own part of the arena.
        let count = unsafe { file.read(pages.start, len(&pages), arena.base(), block.offset)? };
        if pages.start + count < bytes.end {
            return Err(Error::invalid(format!("a direct read of {path} ended early")));
        }
        let address = |offset: u64| block.address() + (offset - pages.start);
        let (mut next_sums, first_result) = (address(pages.end), address(pages.end) + sums);
        let mut next_result = first_result;
        let claim = |next: &mut u64, len: u64| std::mem::replace(next, *next + len);
        let input = |(part, digest): &&(Range<u64>, Digest)| Input {
            data: address(part.start),
            len: len(part),
            seed: if let Digest::Seeded(seed) = digest { *seed } else { 0 },
            sums: claim(&mut next_sums, Input::sums_bytes(len(part))),
            digest: claim(&mut next_result, 16),
        };
        let inputs: Vec<_> = long.iter().map(input).collect();
        let copy = |part: &Range<u64>| {
            Strided::contiguous(address(part.start), claim(&mut next_result, len(part)), len(part))
        };
        let copies: Vec<_> = returned().filter(|part| !part.is_empty()).map(copy).collect();
        // SAFETY: all of this lies in the block, and `read` waits for it, also after a failure.
        let results = unsafe {
            let queued = stream.hash(&inputs).and_then(|()| stream.copy(&copies));
            queued.and(stream.read(first_result, results as usize))?
        };

        let (digests, mut rest) = results.split_at(16 * long.len());
        let mut digests = digests.as_chunks().0.iter().map(|bytes| u128::from_le_bytes(*bytes));
        let mut next = |part: &Range<u64>| rest.split_off(..len(part) as usize).unwrap_or_default();
        let hash = |(part, digest): &(Range<u64>, Digest)| match (len(part) > SHORT_INPUT, digest) {
            (true, Digest::Wide) => digests.next().unwrap_or(0),
            (true, Digest::Seeded(_)) => u128::from(digests.next().unwrap_or(0) as u64),
            (false, Digest::Wide) => Hash::of(next(part)).0,
            (false, Digest::Seeded(seed)) => checksum(*seed, next(part)).into(),
        };
        let hashes = hashes.iter().map(hash).collect();
        let back = back.iter().map(|part| next(part).to_vec()).collect();
        Ok(Some(Arrived { address: address(bytes.start), block: Arc::new(block), hashes, back }))
    }
}
