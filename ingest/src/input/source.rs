//! A stored file as a blocking reader, with reads under way ahead of it.

use std::{
    collections::VecDeque,
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::{Buf, Bytes};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use shardmill_store::{Error, ErrorKind, Result, block_on, spawn};

use super::Input;

const BLOCK_BYTES: u64 = 2 << 20;
const BLOCKS_AHEAD: u64 = 4;
/// Enough for two readers, as a Parquet file has: one of texts and one of ids.
const BLOCKS_HELD: usize = 2 * (BLOCKS_AHEAD as usize + 1);

type Block = Shared<BoxFuture<'static, Result<Bytes>>>;

pub(super) struct Source {
    pub input: Input,
    /// By number, with the one used last at the back.
    blocks: Mutex<VecDeque<(u64, Block)>>,
    position: AtomicU64,
    /// The store's own error, which the decoders above would turn into theirs.
    failure: Mutex<Option<Error>>,
}

impl Source {
    /// Starts to read the first block.
    pub(super) fn open(input: Input) -> Arc<Self> {
        let (blocks, failure) = (Mutex::default(), Mutex::default());
        let source = Self { input, blocks, position: AtomicU64::new(0), failure };
        if source.input.size > 0 {
            drop(source.block(0));
        }
        Arc::new(source)
    }

    pub(super) fn reader(self: &Arc<Self>, position: u64) -> Reader {
        Reader { source: Arc::clone(self), position, rest: Bytes::new() }
    }

    /// Where the last read ended.
    pub(super) fn position(&self) -> u64 {
        self.position.load(Relaxed)
    }

    /// The error for a failure to read the file: the store's, if it was to blame.
    pub(super) fn failed(&self, fault: impl fmt::Display) -> Error {
        let stored = self.failure.lock().take();
        stored.unwrap_or_else(|| Error::invalid(format!("{}: {fault}", self.input.name)))
    }

    fn block(&self, number: u64) -> Block {
        let mut blocks = self.blocks.lock();
        let held = blocks.iter().position(|(held, _)| *held == number);
        let block =
            held.and_then(|at| blocks.remove(at)).map_or_else(|| self.start(number), |b| b.1);
        if blocks.len() == BLOCKS_HELD {
            blocks.pop_front();
        }
        blocks.push_back((number, block.clone()));
        block
    }

    fn start(&self, number: u64) -> Block {
        let Input { store, path, name, size, .. } = &self.input;
        let (store, path, name) = (Arc::clone(store), path.clone(), Arc::clone(name));
        let range = number * BLOCK_BYTES..(*size).min((number + 1) * BLOCK_BYTES);
        let read = spawn(async move {
            let data = store.read(&path, range.clone()).await?;
            if data.len() as u64 != range.end - range.start {
                let message = format!("{name} became shorter while it was read; try again");
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            Ok(data)
        });
        let lost = |error| Err(Error::new(ErrorKind::Unavailable, format!("{error}")));
        read.map(move |joined| joined.unwrap_or_else(lost)).boxed().shared()
    }
}

#[derive(Clone)]
pub(super) struct Reader {
    source: Arc<Source>,
    position: u64,
    /// Of the block that holds `position`.
    rest: Bytes,
}

impl io::BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let Self { source, position, rest } = self;
        if rest.is_empty() && *position < source.input.size {
            let number = *position / BLOCK_BYTES;
            let block = source.block(number);
            let end = source.input.size.div_ceil(BLOCK_BYTES).min(number + 1 + BLOCKS_AHEAD);
            (number + 1..end).for_each(|ahead| drop(source.block(ahead)));
            let data = block_on(block).map_err(|error| {
                *source.failure.lock() = Some(error.clone());
                io::Error::other(error)
            })?;
            *rest = data.slice((*position % BLOCK_BYTES) as usize..);
        }
        Ok(rest)
    }

    fn consume(&mut self, amount: usize) {
        self.rest.advance(amount);
        self.position += amount as u64;
        self.source.position.store(self.position, Relaxed);
    }
}

impl io::Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let amount = io::BufRead::fill_buf(self)?.read(out)?;
        io::BufRead::consume(self, amount);
        Ok(amount)
    }
}
