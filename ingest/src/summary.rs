//! What an ingest tells its caller.

use serde::{Deserialize, Serialize};
use shardmill_store::Hash;

/// How far an ingest has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes of input behind it.
    pub done: u64,
    /// The bytes of all inputs, as they are stored.
    pub total: u64,
    /// The tokens written.
    pub tokens: u64,
}

/// What an ingest made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Its location.
    pub dataset: String,
    /// Whether an earlier run of the same ingest had made it.
    pub already_done: bool,
    /// Of its documents and its vocabulary.
    pub content_hash: Hash,
    /// How many it has.
    pub shards: u64,
    /// The size of its files.
    pub stored_bytes: u64,
    /// The library that made the ids.
    pub engine: String,
    /// The token that ends each document.
    pub eos: Option<Special>,
    /// The token that starts each document.
    pub bos: Option<Special>,
    /// What became of the input.
    #[serde(flatten)]
    pub counts: Counts,
}

/// A token that is added to each document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Special {
    /// As the vocabulary spells it.
    pub token: String,
    /// Its id.
    pub id: u32,
    /// The flag or file that chose it.
    pub source: String,
}

/// Every record is a document, empty or rejected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counts {
    /// The files read.
    pub files: u64,
    /// Their size, as they are stored.
    pub input_bytes: u64,
    /// Their JSON objects, rows, lines or whole texts.
    pub records: u64,
    /// The records kept.
    pub documents: u64,
    /// The records that gave no token.
    pub empty: u64,
    /// The bad records that were skipped.
    pub rejected: u64,
    /// The documents in which half a surrogate pair became U+FFFD.
    pub repaired: u64,
    /// The documents that the slow engine tokenized.
    pub slow_documents: u64,
    /// The documents' size in UTF-8.
    pub text_bytes: u64,
    /// The documents' tokens, start and end tokens included.
    pub tokens: u64,
}

impl Counts {
    pub(crate) fn add(&mut self, other: &Self) {
        self.records += other.records;
        self.documents += other.documents;
        self.empty += other.empty;
        self.rejected += other.rejected;
        self.repaired += other.repaired;
        self.slow_documents += other.slow_documents;
        self.text_bytes += other.text_bytes;
        self.tokens += other.tokens;
    }
}
