//! Real servers and faulty stores for Shardmill's tests.
#![expect(clippy::expect_used, reason = "a test should stop where its set-up fails")]

mod azurite;
mod dataset;
mod disk;
mod faults;
mod faulty;
mod link;
mod minio;
mod mount;
mod proxy;

use std::sync::Arc;

pub use azurite::Azurite;
pub use dataset::{dataset_writer, write_dataset};
pub use disk::{Disk, Process};
pub use faults::{Call, Effect, Faults, Rule, Spells};
pub use faulty::{Fault, Faulty, Op};
pub use link::{Counters, Link};
pub use minio::Minio;
pub use mount::{Journal, Mount, Unsynced};
pub use proxy::Proxy;
use shardmill_store::Store;
use tempfile::TempDir;

/// A store in a new folder, which lasts as long as the guard.
pub fn scratch() -> (TempDir, Arc<dyn Store>) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let store = shardmill_store::open(&folder.path().to_string_lossy()).expect("a local store");
    (folder, store)
}

/// Flips one bit of the byte at `offset` in a file.
pub fn flip_bit(path: impl AsRef<std::path::Path>, offset: u64) {
    let mut data = std::fs::read(&path).expect("a readable file");
    data[offset as usize] ^= 1;
    std::fs::write(&path, data).expect("a writable file");
}
