//! Finding the inputs, and cutting them into chunks of whole records.
//!
//! [`find`] gives a [`Part`] for each file, [`Reader::divide`] cuts the large ones into smaller
//! parts, and [`Reader::read`] turns any list of parts into chunks.

mod arrow;
mod cells;
mod companions;
mod csv;
pub(crate) mod dataset;
mod find;
mod glob;
mod json_items;
mod lines;
mod oversized;
mod parquet;
mod part;
mod pins;
mod reader;
mod repeats;
mod source;
mod splits;
mod stores;
mod unpack;
mod wet;

use std::sync::Arc;

use bytes::Bytes;
use shardmill_store::{Hash, Result};

use crate::fault::Fault;

pub(crate) use self::{
    dataset::{StoredBatch, StoredDocument},
    find::{find, find_where, split},
    parquet::{File as ParquetFile, batches as parquet_batches},
    part::{Part, Span},
    pins::{Pins, unpinned},
    reader::Reader,
    source::{Cursor, Source},
    stores::Stores,
};

/// Large enough to hide the cost of handing a chunk over, and small enough for a core's cache.
pub(crate) const CHUNK_BYTES: usize = 1 << 19;
/// The longest record. The longest novels take about a sixth of it.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// Records for one thread to parse and tokenize.
#[derive(Default)]
pub(crate) struct Chunk {
    pub records: Vec<Records>,
    pub bytes: usize,
    /// The hash of the task's records up to this chunk's end, or zero if the chunk is not full.
    pub hash: Hash,
}

/// Consecutive records of one file.
pub(crate) struct Records {
    pub file: Arc<str>,
    /// What `row` counts.
    pub unit: Unit,
    /// The number of the first record, from 1.
    pub row: u64,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    File,
    Line,
    Row,
    /// An item of a JSON array, or of an iterable.
    Item,
}

pub(crate) enum Content {
    /// Whole lines, each of them a text.
    Lines(Vec<u8>),
    /// Whole lines, each of them a JSON object.
    JsonLines(Vec<u8>),
    /// One JSON value, and the line on which it starts.
    Json(Vec<u8>, u64),
    /// All of a text file.
    File {
        data: Vec<u8>,
        format_is_given: bool,
    },
    Row(Row),
    /// Documents of a dataset, which have origins of their own.
    Stored(Box<StoredBatch>),
    /// What is wrong with a record.
    Bad(Fault),
}

/// The wanted cells of a table's row.
#[derive(Default)]
pub(crate) struct Row {
    pub text: Bytes,
    pub id: Option<String>,
    /// The cells as JSON, in the order of `WantedFields::values`.
    pub values: Vec<Option<String>>,
}

/// Takes a file's next records and the place of the first.
type Emit<'a> = &'a mut dyn FnMut(Unit, u64, Content) -> Result<()>;

/// The fault of a record that is over the limit.
fn too_large(remedy: &str) -> Content {
    Content::Bad(Fault::new(
        format!("a record may have up to {} MiB", MAX_RECORD_BYTES >> 20),
        remedy,
    ))
}
