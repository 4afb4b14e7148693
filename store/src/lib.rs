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

mod buffer;
mod cache;
pub mod copy;
mod error;
mod file;
mod guard;
mod hash;
mod limit;
mod local;
pub mod log;
pub mod probe;
mod remote;
mod reread;
mod runtime;
#[doc(hidden)]
pub mod sealed;
mod stats;
#[doc(hidden)]
pub mod terminal;

use std::{ops::Range, sync::Arc, time::SystemTime};

use async_trait::async_trait;
pub use bytes::Bytes;

pub use cache::{CacheStats, DiskCache};
pub use error::{Error, ErrorKind, Result};
pub use file::{FileRef, FileWriter, check_path, get, put, read_exact, verify};
pub use guard::{DEFAULT_TIMEOUT, Priority, Retrying, with_priority, with_timeout};
pub use hash::{Hash, Hasher, checksum, unique_id};
pub use limit::{RateLimit, parse_bytes};
pub use local::{Engine, Local};
pub use remote::Remote;
pub use runtime::{block_on, interruptible};
pub use stats::{Latency, OperationStats, StoreStats};

// Whatever is hidden from the documentation serves Shardmill's own crates, and may change.
#[doc(hidden)]
pub use {
    buffer::{ALIGN, Buffer, Pool},
    local::{Lock, features::free_space, inspect},
    reread::{reread, twice},
    runtime::{compute, compute_on_all_cores, cpu_pool, process_id, spawn},
};

/// A place that holds files. Paths are relative, with `/` between their parts.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// The path or URL of this store. It holds no credentials.
    fn location(&self) -> &str;

    /// Reads `range`, or the part of it that lies before the end of the file.
    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes>;

    /// The size of a file, asked of the storage itself and not of a listing.
    async fn size(&self, path: &str) -> Result<u64>;

    /// Starts a file that appears, in place of any earlier one, when its writer finishes.
    /// `expected` is a hint of its size, or 0.
    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>>;

    /// Writes a whole file durably, or fails with [`ErrorKind::Exists`] if the name is taken.
    async fn create(&self, path: &str, data: Bytes) -> Result<()>;

    /// Makes durable a file that is visible, but whose writer may not have finished syncing it.
    /// A bucket has no such files. Wrappers pass this on.
    async fn sync(&self, _path: &str) -> Result<()> {
        Ok(())
    }

    /// Every file below a folder (`""` for all), sorted by path. A missing folder is empty.
    /// A broken link is listed with a size of 0, and cannot be read.
    async fn list(&self, folder: &str) -> Result<Vec<Listed>>;

    /// The files and the folders directly in a folder, in any order. The default lists all that
    /// is below it, so wrappers pass this on.
    async fn children(&self, folder: &str) -> Result<(Vec<Listed>, Vec<String>)> {
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        let start = if folder.is_empty() { 0 } else { folder.len() + 1 };
        for file in self.list(folder).await? {
            match file.path[start..].find('/') {
                Some(slash) => folders.push(file.path[..start + slash].to_string()),
                None => files.push(file),
            }
        }
        folders.dedup();
        Ok((files, folders))
    }

    /// Deletes a file, if it exists.
    async fn delete(&self, path: &str) -> Result<()>;

    /// What has been asked of it. [`Retrying`] does the counting, and other wrappers pass it on.
    fn stats(&self) -> StoreStats {
        StoreStats::default()
    }

    /// The full name of a file, for messages.
    fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.location().trim_end_matches('/'))
    }
}

/// A file being written. Dropping it leaves nothing behind.
#[async_trait]
pub trait Writer: Send {
    /// Queues `data`, waiting only while too much is in flight.
    async fn append(&mut self, data: Bytes) -> Result<()>;

    /// Makes the file visible and durable.
    async fn finish(self: Box<Self>) -> Result<()>;
}

/// One file of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// Relative to the store.
    pub path: String,
    /// In bytes.
    pub size: u64,
    /// By the storage's clock, so never evidence of order.
    pub modified: SystemTime,
}

/// Opens a path, or a `file://`, `s3://`, `gs://` or `az://` URL, with deadlines and retries. No
/// storage is touched yet.
pub fn open(location: &str) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(Retrying::new(backend(location)?).remembering()))
}

fn backend(location: &str) -> Result<Arc<dyn Store>> {
    let store: Arc<dyn Store> = match location.split_once("://") {
        None => Arc::new(Local::new(location, Engine::Auto)?),
        Some(("file", path)) => Arc::new(Local::new(path, Engine::Auto)?),
        Some(_) => {
            let text = |(k, v): (std::ffi::OsString, std::ffi::OsString)| {
                Some((k.into_string().ok()?, v.into_string().ok()?))
            };
            Arc::new(Remote::new(location, std::env::vars_os().filter_map(text))?)
        }
    };
    Ok(store)
}

/// [`open`], for calls that fail after `seconds` without progress. `None` is [`DEFAULT_TIMEOUT`].
pub fn open_with_timeout(location: &str, seconds: Option<f64>) -> Result<Arc<dyn Store>> {
    with_timeout(&open(location)?, seconds)
}
