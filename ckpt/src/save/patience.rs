//! How long a save goes on trying after the store's own retries have given up.
//!
//! A save in memory holds up the next one, so it only writes a torn pack again, a few times. One on
//! the local disk holds up nothing, so it sits out an outage.

use std::{ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use shardmill_store::{Bytes, Error, ErrorKind, Listed, Result, Store, StoreStats, Writer};
use tokio::time::{Instant, sleep};

use super::stats::Tally;

const TRIES_FROM_MEMORY: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Patience {
    /// `None` without a local disk.
    limit: Mutex<Option<Duration>>,
    /// Since when no call has got through. Saves that are queued behind one that has used up the
    /// limit do not each wait as long again.
    failing: Mutex<Option<Instant>>,
    rank: usize,
    tally: Arc<Mutex<Tally>>,
}

/// The failures of one call, or of one pack.
#[derive(Default)]
pub(super) struct Tries {
    count: u32,
    since: Option<Instant>,
}

impl Patience {
    pub(super) fn new(limit: Option<Duration>, rank: usize, tally: &Arc<Mutex<Tally>>) -> Self {
        Self { limit: limit.into(), failing: None.into(), rank, tally: Arc::clone(tally) }
    }

    /// The store, with each call tried for as long as the limit allows.
    pub(super) fn wrap(self: &Arc<Self>, store: Arc<dyn Store>) -> Arc<dyn Store> {
        match *self.limit.lock() {
            Some(_) => Arc::new(Patient { store, patience: Arc::clone(self) }),
            None => store,
        }
    }

    /// Waits until the next try is due, or gives `error` back if there is to be none.
    pub(super) async fn pause(&self, tries: &mut Tries, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Unavailable {
            return Err(error);
        }
        tries.count += 1;
        let since = *tries.since.get_or_insert_with(Instant::now);
        let earlier = *self.failing.lock();
        let since = earlier.map_or(since, |earlier| earlier.min(since));
        *self.failing.lock() = Some(since);
        match *self.limit.lock() {
            None if tries.count >= TRIES_FROM_MEMORY => return Err(error),
            Some(limit) if since.elapsed() >= limit => {
                let message = format!(
                    "{error}; the store has been failing for {:.0?}, past the `timeout` of \
                     {limit:?}. A restart with the same local_dir can still commit the save",
                    since.elapsed()
                );
                return Err(Error::new(error.kind(), message));
            }
            _ => {}
        }
        self.tally.lock().stats.retries += 1;
        if tries.count == 1 && (earlier.is_none() || self.limit.lock().is_none()) {
            log::warn!(
                "rank {}: {error}; trying again; {}",
                self.rank,
                self.tally.lock().staleness()
            );
        }
        sleep((FIRST_PAUSE * (1 << (tries.count - 1).min(16))).min(LONGEST_PAUSE)).await;
        Ok(())
    }

    async fn persist<T, F>(&self, mut call: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut tries = Tries { count: 0, since: Some(Instant::now()) };
        loop {
            match call().await {
                Err(e) if e.kind() == ErrorKind::Unavailable => self.pause(&mut tries, e).await?,
                answer => {
                    *self.failing.lock() = None;
                    return answer;
                }
            }
        }
    }

    /// Writes a small file, into a new one each time.
    pub(super) async fn put(&self, store: &dyn Store, path: &str, data: &Bytes) -> Result<()> {
        self.put_after(store, path, data, std::future::ready(Ok(()))).await
    }

    /// [`Self::put`], for a file that is begun at once, and appears only if `gate` succeeds.
    pub(super) async fn put_after(
        &self,
        store: &dyn Store,
        path: &str,
        data: &Bytes,
        gate: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (mut tries, mut gate) = (Tries::default(), Some(gate));
        loop {
            let mut writer = store.write(path, 0).await?;
            let mut write = writer.append(data.clone()).await;
            if write.is_ok() {
                if let Some(gate) = gate.take() {
                    gate.await?;
                }
                write = writer.finish().await;
            }
            match write {
                Err(error) => self.pause(&mut tries, error).await?,
                Ok(()) => return Ok(()),
            }
        }
    }
}

struct Patient {
    store: Arc<dyn Store>,
    patience: Arc<Patience>,
}

#[async_trait]
impl Store for Patient {
    fn location(&self) -> &str {
        self.store.location()
    }

    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        self.patience.persist(|| self.store.read(path, range.clone())).await
    }

    async fn size(&self, path: &str) -> Result<u64> {
        self.patience.persist(|| self.store.size(path)).await
    }

    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>> {
        self.patience.persist(|| self.store.write(path, expected)).await
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        let mut tries = 0;
        let create = || {
            tries += 1;
            self.store.create(path, data.clone())
        };
        let result = self.patience.persist(create).await;
        let taken = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exists);
        if taken && tries > 1 && self.read(path, 0..data.len() as u64 + 1).await? == data {
            // An earlier try took effect, but may not have been synced.
            return self.patience.put(self, path, &data).await;
        }
        result
    }

    async fn sync(&self, path: &str) -> Result<()> {
        self.patience.persist(|| self.store.sync(path)).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.patience.persist(|| self.store.list(folder)).await
    }

    async fn children(&self, folder: &str) -> Result<(Vec<Listed>, Vec<String>)> {
        self.patience.persist(|| self.store.children(folder)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.patience.persist(|| self.store.delete(path)).await
    }

    fn stats(&self) -> StoreStats {
        self.store.stats()
    }
}
