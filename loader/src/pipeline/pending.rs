//! An extent that many rows wait for. Once it has arrived, a row gets it without a lock.

use std::sync::{Arc, OnceLock, Weak};

use shardmill_store::{Error, Result};
use tokio::sync::Notify;

use super::{Task, extent::Held, stopped};

/// Dropping it stops its read.
#[derive(Default)]
pub(super) struct Pending {
    held: OnceLock<Result<Held>>,
    arrived: Notify,
    read: OnceLock<Task<()>>,
}

/// Wakes those who wait when the read ends, even by a panic.
struct Arrival(Weak<Pending>);

impl Pending {
    pub fn start(read: impl Future<Output = Result<Held>> + Send + 'static) -> Arc<Self> {
        let pending = Arc::new(Self::default());
        let arrival = Arrival(Arc::downgrade(&pending));
        let task = Task::spawn(async move {
            arrival.set(read.await);
            Ok(())
        });
        pending.read.get_or_init(|| task);
        pending
    }

    pub async fn wait(&self) -> Result<()> {
        if self.held.get().is_none() {
            // This hears of an arrival from the moment that it is made.
            let arrived = self.arrived.notified();
            if self.held.get().is_none() {
                arrived.await;
            }
        }
        self.get().map(drop)
    }

    /// The extent, after [`Self::wait`].
    pub fn get(&self) -> Result<&Held> {
        self.held.get().ok_or_else(stopped)?.as_ref().map_err(Error::clone)
    }
}

impl Arrival {
    fn set(&self, held: Result<Held>) {
        if let Some(pending) = self.0.upgrade() {
            pending.held.get_or_init(|| held);
        }
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        if let Some(pending) = self.0.upgrade() {
            pending.held.get_or_init(|| Err(stopped()));
            pending.arrived.notify_waiters();
        }
    }
}
