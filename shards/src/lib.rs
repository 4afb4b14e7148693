//! The dataset format: tokens in compressed shards, where each document came from, and the
//! tokenizer. `docs/format-dataset.md` specifies it.
//!
//! ```
//! use shardmill_shards::{Dataset, Layout, Origin, TokenizerInfo, Writer};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let location = folder.path().to_str().unwrap();
//! let tokenizer = TokenizerInfo::new("letters", "by hand", [(0, "a"), (1, "b"), (2, "c")]);
//! let store = shardmill_store::open(location)?;
//! let mut writer = Writer::create(store, tokenizer, Vec::new(), Layout::default())?;
//! let mut batch = writer.batch();
//! batch.push(&[2, 0, 1], None, Origin::new("words.txt", 1))?;
//! writer.write(&batch)?;
//! writer.commit(serde_json::Value::Null)?;
//!
//! assert_eq!(Dataset::open(location)?.document(0)?.to_vec(), [2, 0, 1]);
//! # Ok::<(), shardmill_store::Error>(())
//! ```

mod batch;
mod content;
mod dataset;
mod decoder;
mod frame;
mod lz;
mod manifest;
mod provenance;
mod read;
mod shard;
mod simd;
mod tokens;
mod write;

pub use batch::Batch;
pub use dataset::Dataset;
pub use frame::Codec;
pub use manifest::{Manifest, Shard, TokenizerInfo};
pub use provenance::Origin;
pub use read::{Fetched, Group, Survey};
pub use tokens::Tokens;
pub use write::{Layout, Writer};

// Whatever is hidden from the documentation serves Shardmill's own crates, and may change.
#[doc(hidden)]
pub use {
    batch::Entry,
    read::{Marks, RawFrame},
    simd::{equal_bytes, vectorized},
    write::{Draft, Series},
};
