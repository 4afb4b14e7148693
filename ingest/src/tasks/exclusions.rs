//! The lists of what was left out, as JSON Lines: a part from each task, joined at the commit.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use shardmill_shards::Entry;
use shardmill_store::{Error, FileRef, FileWriter, Hasher, Result, Store, block_on, read_exact};

const TRANSFER_BYTES: u64 = 1 << 20;
const READS_IN_FLIGHT: usize = 16;

/// One record that was left out.
#[derive(Default, Serialize)]
pub(crate) struct Exclusion<'a> {
    pub file: &'a str,
    pub row: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<&'a str>,
    /// `rejected`, `filtered`, `duplicate` or `near_duplicate`.
    pub reason: &'a str,
    /// What the summary counts it under, if that is not its reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<&'a str>,
    /// The earlier document that it repeats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub of: Option<FileRow<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub similarity: Option<f64>,
    /// Its [`check`], where an input is a dataset, in which two documents may have one origin.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<u32>,
}

/// Enough of a document's hash to tell it from the others of its origin.
pub(crate) fn check(document: Entry) -> u32 {
    document.hash.0 as u32
}

#[derive(Serialize)]
pub(crate) struct FileRow<'a> {
    pub file: &'a str,
    pub row: u64,
}

impl Exclusion<'_> {
    pub(crate) fn write(&self, lines: &mut Vec<u8>) {
        // Neither these fields nor a vector can fail.
        drop(serde_json::to_writer(&mut *lines, self));
        lines.push(b'\n');
    }
}

/// A file that comes into being with its first line.
pub(crate) struct ExclusionLog {
    store: Arc<dyn Store>,
    path: String,
    lines: Vec<u8>,
    file: Option<FileWriter>,
}

impl ExclusionLog {
    pub(crate) fn new(store: &Arc<dyn Store>, path: String) -> Self {
        Self { store: Arc::clone(store), path, lines: Vec::new(), file: None }
    }

    pub(crate) fn append(&mut self, lines: &[u8]) -> Result<()> {
        self.lines.extend_from_slice(lines);
        if self.lines.len() as u64 >= TRANSFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let file = match &mut self.file {
            _ if self.lines.is_empty() => return Ok(()),
            Some(file) => file,
            None => self.file.insert(block_on(FileWriter::open(&*self.store, &self.path, 0))?),
        };
        block_on(file.append(std::mem::take(&mut self.lines).into()))
    }

    pub(crate) fn finish(mut self) -> Result<Option<FileRef>> {
        self.flush()?;
        self.file.map(|file| block_on(file.finish())).transpose()
    }
}

/// One file of all `parts`, if there are any.
pub(crate) fn join<'a>(
    store: &Arc<dyn Store>,
    path: String,
    parts: impl Iterator<Item = &'a FileRef>,
) -> Result<Option<FileRef>> {
    let blocks = |part: &'a FileRef| {
        (0..part.size).step_by(TRANSFER_BYTES as usize).map(move |at| (part, at))
    };
    let reads = stream::iter(parts.flat_map(blocks)).map(async |(part, at)| {
        let length = TRANSFER_BYTES.min(part.size - at);
        let data = read_exact(&**store, &part.path, at, length).await?;
        Ok((data, (at + length == part.size).then_some(part)))
    });
    let mut reads = reads.buffered(READS_IN_FLIGHT);
    let mut joined = ExclusionLog::new(store, path);
    let mut hasher = Hasher::default();
    while let Some((data, ended)) = block_on(reads.try_next())? {
        hasher.update(&data);
        if let Some(part) = ended.filter(|p| std::mem::take(&mut hasher).finish() != p.hash) {
            return Err(Error::damaged(store.url(&part.path), "its hash is not its receipt's"));
        }
        joined.append(&data)?;
    }
    joined.finish()
}
