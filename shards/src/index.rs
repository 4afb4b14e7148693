//! The two arrays at the end of a shard, in checksummed pages that are read one by one.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::BufMut;
use parking_lot::Mutex;
use shardmill_store::{Error, Result, Store, checksum, read_exact};

use crate::Shard;

const PAGE_ENTRIES: u64 = 256;
const PAGE_BYTES: u64 = 8 * PAGE_ENTRIES + 8;
/// The open datasets share twice this many cached pages, 16 MiB.
const GENERATION: usize = 4096;
const PAGES_KEPT_OF_A_READ: usize = 8;

static OPEN_DATASETS: AtomicUsize = AtomicUsize::new(0);

/// An array of u64 in a shard.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Array {
    offset: u64,
    entries: u64,
}

/// Where the parts of a shard lie, which follows from its counts and its size.
pub(crate) struct Geometry {
    pub frames_end: u64,
    /// For each document, the tokens of the shard up to its end.
    pub document_ends: Array,
    /// The byte at which each frame starts, and the one at which the last ends.
    pub frame_offsets: Array,
}

impl Geometry {
    pub(crate) fn of(shard: &Shard, frame_tokens: u64) -> Self {
        let ending_at =
            |end: u64, entries| Array { offset: end.saturating_sub(bytes(entries)), entries };
        let frame_offsets = ending_at(shard.file.size, shard.tokens.div_ceil(frame_tokens) + 1);
        let document_ends = ending_at(frame_offsets.offset, shard.documents);
        Self { frames_end: document_ends.offset, document_ends, frame_offsets }
    }
}

fn bytes(entries: u64) -> u64 {
    8 * (entries + entries.div_ceil(PAGE_ENTRIES))
}

fn page_checksum(salt: u64, offset: u64, entries: &[u8]) -> u64 {
    checksum(!salt.wrapping_add(offset), entries)
}

/// The stored form of an array that starts at byte `offset` of the shard with `salt`.
pub(crate) fn encode(entries: &[u64], salt: u64, offset: u64) -> Vec<u8> {
    let mut out = Vec::with_capacity(bytes(entries.len() as u64) as usize);
    for page in entries.chunks(PAGE_ENTRIES as usize) {
        let start = out.len();
        page.iter().for_each(|&entry| out.put_u64_le(entry));
        out.put_u64_le(page_checksum(salt, offset + start as u64, &out[start..]));
    }
    out
}

impl Array {
    /// Reads and checks consecutive pages, in one request.
    async fn read(self, store: &dyn Store, shard: &Shard, pages: Range<u64>) -> Result<Vec<u64>> {
        let start = self.offset + pages.start * PAGE_BYTES;
        let end = self.offset + bytes(self.entries).min(pages.end * PAGE_BYTES);
        let data = read_exact(store, &shard.file.path, start, end - start).await?;
        let mut found = Vec::with_capacity(data.len() / 8);
        let offsets = (start..).step_by(PAGE_BYTES as usize);
        for (page, offset) in data.chunks(PAGE_BYTES as usize).zip(offsets) {
            let (entries, sum) = page.split_at(page.len() - 8);
            if page_checksum(shard.salt, offset, entries).to_le_bytes() != sum {
                let what =
                    format!("the checksum of the index page at byte {offset} does not match");
                return Err(Error::damaged(store.url(&shard.file.path), what));
            }
            found.extend(entries.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        }
        Ok(found)
    }

    /// Every entry, read past the cache.
    pub(crate) async fn all(self, store: &dyn Store, shard: &Shard) -> Result<Vec<u64>> {
        self.read(store, shard, 0..self.entries.div_ceil(PAGE_ENTRIES)).await
    }
}

/// By the shard's number and the page's offset in it.
type Generation = HashMap<(usize, u64), Arc<[u64]>>;

/// The pages used of late. When the young generation is full, the old one is forgotten.
pub(crate) struct Pages(Mutex<[Generation; 2]>);

impl Default for Pages {
    fn default() -> Self {
        OPEN_DATASETS.fetch_add(1, Relaxed);
        Self(Mutex::default())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        OPEN_DATASETS.fetch_sub(1, Relaxed);
    }
}

impl Pages {
    fn get(&self, key: (usize, u64)) -> Option<Arc<[u64]>> {
        let [young, old] = &mut *self.0.lock();
        if let Some(page) = old.remove(&key) {
            young.insert(key, page);
        }
        young.get(&key).cloned()
    }

    fn insert(&self, key: (usize, u64), page: Arc<[u64]>) {
        let [young, old] = &mut *self.0.lock();
        let share = GENERATION.div_ceil(OPEN_DATASETS.load(Relaxed));
        if young.len() + old.len() >= 2 * share || young.len() >= share {
            *old = std::mem::take(young);
            if old.len() > share {
                old.clear();
            }
        }
        young.insert(key, page);
    }

    /// Some entries, at least one, of an array of shard `number`.
    pub(crate) async fn entries(
        &self,
        store: &dyn Store,
        (number, shard): (usize, &Shard),
        array: Array,
        wanted: Range<u64>,
    ) -> Result<Vec<u64>> {
        let pages = wanted.start / PAGE_ENTRIES..wanted.end.div_ceil(PAGE_ENTRIES);
        let key = |page| (number, array.offset + page * PAGE_BYTES);
        let skip = (wanted.start % PAGE_ENTRIES) as usize;
        let count = (wanted.end - wanted.start) as usize;
        let held: Option<Vec<_>> = pages.clone().map(|page| self.get(key(page))).collect();
        if let Some(held) = held {
            let (mut entries, mut skip) = (Vec::with_capacity(count), skip);
            for page in held {
                entries
                    .extend(page[std::mem::take(&mut skip)..].iter().take(count - entries.len()));
            }
            return Ok(entries);
        }
        let found = array.read(store, shard, pages.clone()).await?;
        // A scan of the whole index would only push out the pages that will be used again.
        for (page, entries) in
            pages.zip(found.chunks(PAGE_ENTRIES as usize)).take(PAGES_KEPT_OF_A_READ)
        {
            self.insert(key(page), entries.into());
        }
        Ok(found[skip..skip + count].to_vec())
    }
}
