//! Parts of the input: plain data, from which any machine reads the same records.

use std::{num::NonZero, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use shardmill_store::Hash;

use crate::Format;

/// A file, or some of it. The records of consecutive parts of a file are those of the file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Part {
    /// The file's path or URL, as the user would write it.
    pub name: Arc<str>,
    /// The size of the whole file as it is stored, or 0 for a stream.
    pub size: u64,
    /// The time of its last change in nanoseconds, if finding the file has shown that.
    pub date: Option<NonZero<u64>>,
    pub format: Format,
    pub span: Span,
    /// How many bytes of the name are the location of its store.
    pub folder: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Span {
    Whole,
    /// Standard input, a pipe or an iterable. It can be read only once, and only by this process.
    Stream,
    /// The lines that start within these bytes of an uncompressed file.
    Lines {
        bytes: Range<u64>,
        /// The number of the first. Where it is not known, the reader counts the lines since the
        /// last part that it read of this file, or else since the file's start.
        /// `Reader::number` or the `next_row` of the part before saves it that.
        row: Option<u64>,
    },
    /// Row groups of a Parquet file, and their share of its size.
    Groups {
        groups: Range<usize>,
        bytes: u64,
    },
    /// Shards of one version of a dataset, and their size. The part's format says nothing.
    Shards {
        version: u64,
        /// A hash of all that the version holds.
        identity: Hash,
        shards: Range<usize>,
        bytes: u64,
    },
}

impl Part {
    /// Its share of the file's size. The shares of a file's parts add up to that size.
    pub(crate) fn bytes(&self) -> u64 {
        match &self.span {
            Span::Whole | Span::Stream => self.size,
            Span::Lines { bytes, .. } => bytes.end - bytes.start,
            Span::Groups { bytes, .. } | Span::Shards { bytes, .. } => *bytes,
        }
    }

    pub(crate) fn is_dataset(&self) -> bool {
        matches!(self.span, Span::Shards { .. })
    }

    pub(crate) fn is_stream(&self) -> bool {
        self.span == Span::Stream
    }

    /// Going by its name, which is enough to choose a number of threads.
    pub(crate) fn is_slow_to_unpack(&self) -> bool {
        [".xz", ".bz2", ".bzip2"].iter().any(|extension| self.name.ends_with(extension))
    }

    pub(crate) fn folder(&self) -> &str {
        self.name.get(..self.folder).unwrap_or_default()
    }

    /// Its path within the store.
    pub(super) fn path(&self) -> &str {
        self.name.get(self.folder..).unwrap_or_default()
    }
}
