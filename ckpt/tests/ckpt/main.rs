//! The checkpoint store, with threads for ranks and real stores that fail on cue.
#![expect(clippy::unwrap_used, reason = "a test should stop where its set-up fails")]

mod cluster;
mod copying;
mod damage;
mod faults;
mod following;
mod format;
mod growth;
mod healing;
mod layouts;
mod lost_nodes;
mod memory_tier;
mod mirrors;
mod peer_transport;
mod pruning;
mod ranks;
mod recovered;
mod restarts;
mod shared_reads;
mod sharing;
mod snapshots;
mod tier;
mod wide;
