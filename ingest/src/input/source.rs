//! A stored file or a stream as a blocking reader, with a file's reads under way ahead of it.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::{Buf, Bytes};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use shardmill_store::{Error, ErrorKind, Result, Store, block_on, spawn};

use super::{Part, Span, find::STANDARD_INPUT};
use crate::{Format, fault::Fault, options::Stream};

const BLOCK_BYTES: u64 = 2 << 20;
const BLOCKS_AHEAD: u64 = 4;
const STREAM_BLOCK_BYTES: u64 = 256 << 10;

type Block = Shared<BoxFuture<'static, Result<Bytes>>>;

pub(crate) struct Source {
    pub part: Part,
    backing: Backing,
    /// The cached blocks and their numbers, with the one used last at the back.
    blocks: Mutex<VecDeque<(u64, Block)>>,
    /// How many places in the file are read side by side.
    cursors: AtomicUsize,
    progress: AtomicU64,
    /// The store's own error, which the decoders above would turn into theirs.
    failure: Mutex<Option<Error>>,
}

enum Backing {
    Stored(Arc<dyn Store>),
    /// Opened by the first read, as that of a pipe waits for a writer.
    Stream(Option<Stream>, Mutex<Option<Box<dyn Read + Send>>>),
}

impl Source {
    pub(crate) fn stored(part: Part, store: Arc<dyn Store>) -> Arc<Self> {
        Self::new(part, Backing::Stored(store))
    }

    pub(super) fn stream(part: Part, given: Option<Stream>) -> Arc<Self> {
        Self::new(part, Backing::Stream(given, Mutex::default()))
    }

    fn new(part: Part, backing: Backing) -> Arc<Self> {
        let (blocks, progress, failure) = Default::default();
        Arc::new(Self { part, backing, blocks, cursors: AtomicUsize::new(1), progress, failure })
    }

    /// Starts to read the block that is needed first.
    pub(super) fn prefetch(&self) {
        let Part { size, format, span, .. } = &self.part;
        let byte = match span {
            Span::Lines { bytes, .. } => bytes.start,
            Span::Shards { .. } => return,
            _ if *format == Format::Parquet => size.saturating_sub(1),
            _ => 0,
        };
        if let Backing::Stored(store) = &self.backing
            && byte < *size
        {
            drop(self.block(store, byte / BLOCK_BYTES));
        }
    }

    /// Keeps blocks for this many readers at once, such as one for each column.
    pub(crate) fn expect_cursors(&self, cursors: usize) {
        self.cursors.store(cursors.max(1), Relaxed);
    }

    pub(super) fn all(self: &Arc<Self>) -> Cursor {
        self.range(0..self.part.size)
    }

    pub(crate) fn range(self: &Arc<Self>, range: Range<u64>) -> Cursor {
        let left = range.start..range.end.min(self.part.size);
        Cursor { source: Arc::clone(self), left, rest: Bytes::new() }
    }

    /// A few bytes of a stored file, with no reads ahead.
    pub(super) fn peek(&self, range: Range<u64>) -> Result<Bytes> {
        match &self.backing {
            Backing::Stored(store) => block_on(self.start(store, range)),
            Backing::Stream(..) => Ok(Bytes::new()),
        }
    }

    /// How much of the part's share has been read.
    pub(super) fn progress(&self) -> u64 {
        self.progress.load(Relaxed).min(self.part.bytes())
    }

    /// Counts bytes that were read in another way.
    pub(super) fn advance(&self, bytes: u64) {
        self.progress.fetch_add(bytes, Relaxed);
    }

    /// The error for a failure to read the file: the store's, if it was to blame.
    pub(crate) fn failed(&self, fault: impl Into<Fault>) -> Error {
        let stored = self.failure.lock().take();
        stored.unwrap_or_else(|| fault.into().at(&self.part.name).with_path(&self.part.name))
    }

    /// The bytes that follow `left.start`. None only at the end.
    fn next(&self, left: &Range<u64>) -> Result<Bytes> {
        let store = match &self.backing {
            Backing::Stream(given, open) => {
                let read = self.next_of_stream(given.as_ref(), &mut open.lock());
                return read.map_err(|error| Error::io("read", &self.part.name, &error));
            }
            Backing::Stored(_) if left.is_empty() => return Ok(Bytes::new()),
            Backing::Stored(store) => store,
        };
        let number = left.start / BLOCK_BYTES;
        let block = self.block(store, number);
        let end = left.end.div_ceil(BLOCK_BYTES).min(number + 1 + BLOCKS_AHEAD);
        (number + 1..end).for_each(|ahead| drop(self.block(store, ahead)));
        let data = block_on(block)?;
        let first = number * BLOCK_BYTES;
        Ok(data.slice((left.start - first) as usize..data.len().min((left.end - first) as usize)))
    }

    fn next_of_stream(
        &self,
        given: Option<&Stream>,
        open: &mut Option<Box<dyn Read + Send>>,
    ) -> io::Result<Bytes> {
        let spent = || io::Error::other("a stream can be read only once");
        let mut stream: Box<dyn Read + Send> = match (open.take(), given) {
            (Some(stream), _) => stream,
            _ if *self.part.name != *STANDARD_INPUT => Box::new(File::open(&*self.part.name)?),
            (None, Some(given)) => given.take().ok_or_else(spent)?,
            (None, None) => Box::new(io::stdin()),
        };
        let mut data = Vec::with_capacity(STREAM_BLOCK_BYTES as usize);
        let read = (&mut stream).take(STREAM_BLOCK_BYTES).read_to_end(&mut data)?;
        // A terminal would wait for another Ctrl-D.
        let ended = (read as u64) < STREAM_BLOCK_BYTES;
        *open = Some(if ended { Box::new(io::empty()) } else { stream });
        Ok(data.into())
    }

    fn block(&self, store: &Arc<dyn Store>, number: u64) -> Block {
        let mut blocks = self.blocks.lock();
        let held = blocks.iter().position(|(held, _)| *held == number);
        let start = || self.start(store, number * BLOCK_BYTES..(number + 1) * BLOCK_BYTES);
        let block = held.and_then(|at| blocks.remove(at)).map_or_else(start, |held| held.1);
        if blocks.len() > self.cursors.load(Relaxed) * (BLOCKS_AHEAD as usize + 1) {
            blocks.pop_front();
        }
        blocks.push_back((number, block.clone()));
        block
    }

    fn start(&self, store: &Arc<dyn Store>, range: Range<u64>) -> Block {
        let store = Arc::clone(store);
        let part = self.part.clone();
        let range = range.start..range.end.min(part.size);
        let read = spawn(async move {
            let data = store.read(part.path(), range.clone()).await?;
            if data.len() as u64 != range.end - range.start {
                let message = format!("{} became shorter while it was read; try again", part.name);
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            Ok(data)
        });
        let lost = |error| Err(Error::new(ErrorKind::Unavailable, format!("{error}")));
        read.map(move |joined| joined.unwrap_or_else(lost)).boxed().shared()
    }
}

pub(crate) struct Cursor {
    source: Arc<Source>,
    left: Range<u64>,
    /// The unread part of the block that holds `left.start`.
    rest: Bytes,
}

impl Cursor {
    /// The next `length` bytes, without a copy if one block holds them.
    pub(super) fn bytes(mut self, length: usize) -> io::Result<Bytes> {
        if io::BufRead::fill_buf(&mut self)?.len() >= length {
            let data = self.rest.slice(..length);
            io::BufRead::consume(&mut self, length);
            return Ok(data);
        }
        let mut data = vec![0; length];
        self.read_exact(&mut data)?;
        Ok(data.into())
    }
}

impl io::BufRead for Cursor {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.rest.is_empty() {
            self.rest = self.source.next(&self.left).map_err(|error| {
                *self.source.failure.lock() = Some(error.clone());
                io::Error::other(error)
            })?;
        }
        Ok(&self.rest)
    }

    fn consume(&mut self, amount: usize) {
        self.rest.advance(amount);
        self.left.start += amount as u64;
        self.source.progress.fetch_add(amount as u64, Relaxed);
    }
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let amount = io::BufRead::fill_buf(self)?.read(out)?;
        io::BufRead::consume(self, amount);
        Ok(amount)
    }
}

impl io::Seek for Cursor {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Start(position) => Some(position),
            io::SeekFrom::End(by) => self.left.end.checked_add_signed(by),
            io::SeekFrom::Current(by) => self.left.start.checked_add_signed(by),
        };
        self.left.start = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        self.rest.clear();
        Ok(self.left.start)
    }
}
