//! Bytes by URL, and the log that commits them.
//!
//! A [`Store`] is a folder or a bucket prefix. Its files are written once and appear whole or not
//! at all. A [`log::Log`] in the store says which of them make up a dataset or a checkpoint.
//!
//! ```
//! use shardmill_store::{block_on, open, put};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let store = open(folder.path().to_str().unwrap())?; // or "s3://bucket/prefix"
//! block_on(async {
//!     let file = put(&*store, "notes/a.txt", "durable".into()).await?;
//!     assert_eq!(store.read(&file.path, 2..5).await?, "rab");
//!     Ok(())
//! })?;
//! # Ok::<(), shardmill_store::Error>(())
//! ```

// No module uses one of a later group.
mod buffer;
mod error;
mod hash;
mod location;
mod runtime;
#[doc(hidden)]
pub mod sealed;
mod spelling;
mod stats;
#[doc(hidden)]
pub mod terminal;
mod text;
mod warnings;

mod backing;
mod hub_path;
mod retry;

mod store;

mod file;

mod verdict;

mod layers;
mod local;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
mod remote;

mod cache;
pub mod log;
mod open;

pub mod copy;
pub mod probe;

pub use bytes::Bytes;

pub use backing::Filesystem;
pub use cache::{CacheStats, DiskCache};
pub use error::{Error, ErrorKind, Optional, Pending, Result};
pub use file::{FileRef, FileWriter, create_unique, get, put, read_exact, verify, write_file};
pub use hash::{Hash, Hasher, checksum, unique_id};
pub use hub_path::HubPath;
pub use layers::{
    RateLimit, Retrying, retry_if_damaged, with_part_bytes, with_priority, with_retry, with_timeout,
};
pub use local::{Engine, Local};
pub use location::{Location, check_path};
pub use open::{hub_commit, open, open_with_timeout};
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
pub use remote::Remote;
pub use retry::{Backoff, DEFAULT_TIMEOUT, Priority, RequestOptions, Retries, Retry, RetryPolicy};
pub use runtime::{block_on, interruptible};
pub use stats::{Latency, OperationStats, StoreStats};
pub use store::{Children, Listed, Store, Writer};
pub use text::{decode_text, parse_bytes, text_reader};
pub use verdict::{Race, RaceStage, TakenName, Verdict, check_writable, judge_across};

// Whatever is hidden from the documentation serves Shardmill's own crates, and may change.
#[doc(hidden)]
pub use {
    backing::Backing,
    buffer::{ALIGN, Buffer, Pool},
    local::{Lock, free_space, inspect, is_temporary, reserved_bytes},
    runtime::{compute, compute_on_all_cores, cpu_pool, process_id, spawn},
    spelling::{as_flag, as_keyword, literal, spell_options},
};
