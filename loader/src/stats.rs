//! What a loader says of itself.

use serde::Serialize;
use shardmill_store::CacheStats;

/// What a loader has done since it was opened, on this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Delivered by the iterator.
    pub batches: u64,
    /// The inputs of their rows, before any context-parallel slicing.
    pub tokens: u64,
    /// Those of them that were padding.
    pub padding_tokens: u64,
    /// What the packings `whole` and `none` cut off documents longer than a row.
    pub truncated_tokens: u64,
    /// How often the next batch was not ready.
    pub waits: u64,
    /// How long the caller waited for data in all.
    pub wait_seconds: f64,
    /// The coming steps that need no more reads.
    pub buffered_steps: u64,
    /// The training that they hold at the caller's recent pace, or 0 until that is known.
    pub buffered_seconds: f64,
    /// Requests for tokens, those made ahead and those that the disk cache served included.
    pub reads: u64,
    /// The stored bytes that they returned.
    pub bytes_read: u64,
    /// Of the disk cache, if there is one.
    pub cache: Option<CacheStats>,
}
