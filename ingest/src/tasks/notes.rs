//! The lists of what was left out, as JSON Lines: a piece from each task, joined at the commit.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use shardmill_store::{Error, FileRef, FileWriter, Hasher, Result, Store, block_on, read_exact};

const TRANSFER_BYTES: u64 = 1 << 20;
const READS_IN_FLIGHT: usize = 16;

/// One record that was left out.
#[derive(Default, Serialize)]
pub(crate) struct Note<'a> {
    pub file: &'a str,
    pub row: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<&'a str>,
    /// `rejected`, `filtered`, `duplicate` or `near_duplicate`.
    pub reason: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<&'a str>,
    /// The earlier document that it repeats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub of: Option<Place<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub similarity: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct Place<'a> {
    pub file: &'a str,
    pub row: u64,
}

impl Note<'_> {
    pub(crate) fn write(&self, lines: &mut Vec<u8>) {
        // Neither these fields nor a vector can fail.
        drop(serde_json::to_writer(&mut *lines, self));
        lines.push(b'\n');
    }
}

/// A file that comes into being with its first line.
pub(crate) struct Notes {
    store: Arc<dyn Store>,
    path: String,
    lines: Vec<u8>,
    file: Option<FileWriter>,
}

impl Notes {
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

/// One file of all `pieces`, if there are any.
pub(crate) fn join<'a>(
    store: &Arc<dyn Store>,
    path: String,
    pieces: impl Iterator<Item = &'a FileRef>,
) -> Result<Option<FileRef>> {
    let blocks = |piece: &'a FileRef| {
        (0..piece.size).step_by(TRANSFER_BYTES as usize).map(move |at| (piece, at))
    };
    let reads = stream::iter(pieces.flat_map(blocks)).map(async |(piece, at)| {
        let length = TRANSFER_BYTES.min(piece.size - at);
        let data = read_exact(&**store, &piece.path, at, length).await?;
        Ok((data, (at + length == piece.size).then_some(piece)))
    });
    let mut reads = reads.buffered(READS_IN_FLIGHT);
    let (mut joined, mut hasher) = (Notes::new(store, path), Hasher::default());
    while let Some((data, ended)) = block_on(reads.try_next())? {
        hasher.update(&data);
        if let Some(piece) = ended.filter(|p| std::mem::take(&mut hasher).finish() != p.hash) {
            return Err(Error::damaged(store.url(&piece.path), "its hash is not its receipt's"));
        }
        joined.append(&data)?;
    }
    joined.finish()
}
