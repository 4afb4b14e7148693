//! Waiting for a batch in a way that a watchdog on another thread can see.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shardmill_store::{Result, block_on};

static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Whether any thread of this process is waiting for a batch, which storage's timeouts bound.
#[doc(hidden)]
pub fn is_waiting_for_a_batch() -> bool {
    WAITING.load(Relaxed) > 0
}

pub(super) fn wait_for<T: Send>(batch: impl Future<Output = Result<T>> + Send) -> Result<T> {
    WAITING.fetch_add(1, Relaxed);
    let batch = block_on(batch);
    WAITING.fetch_sub(1, Relaxed);
    batch
}
