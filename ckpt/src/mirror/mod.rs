//! Other stores that follow a run's checkpoints, and stand in for what its own store loses.

mod recover;
mod survey;
mod worker;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use shardmill_store::{Error, RateLimit, Result, Store, block_on, log::Log};

pub use self::worker::MirrorStats;
use self::worker::{Mirror, Route};
pub(crate) use self::{survey::Survey, worker::is_being_copied};
use crate::{Checkpointer, Options, Reference, prune::prune};

/// More ranks than this would only queue at the mirror, and each of them reads both logs.
const MAX_COPIERS: usize = 64;
/// The end of a job waits for a mirror for as long as bytes move, and then this long.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// One rank's view of a run's mirrors. With none, nothing here touches storage.
pub(crate) struct Mirrors {
    primary: Arc<dyn Store>,
    options: Arc<Options>,
    /// The rank's `upload_limit`, which its saves and its copies share.
    pub cap: RateLimit,
    /// This rank's place among those that copy, if it is one, and their number.
    share: (Option<usize>, usize),
    list: Mutex<Vec<Arc<Mirror>>>,
    /// The jobs of the run that mirrors are known to have, by generation. `None` before any look.
    claims: Mutex<Option<BTreeMap<u64, String>>>,
}

impl Mirrors {
    pub(crate) fn open(
        primary: &Arc<dyn Store>,
        options: &Arc<Options>,
        rank: usize,
        ranks: usize,
    ) -> Result<Arc<Self>> {
        // Ranks that are far apart are on different nodes.
        let stride = ranks.div_ceil(MAX_COPIERS).max(1);
        let mirrors = Self {
            primary: Arc::clone(primary),
            options: Arc::clone(options),
            cap: RateLimit::new(options.upload_limit),
            share: (rank.is_multiple_of(stride).then_some(rank / stride), ranks.div_ceil(stride)),
            list: Mutex::default(),
            claims: Mutex::default(),
        };
        for location in &options.mirrors {
            let mirror = shardmill_store::open_with_timeout(location, options.storage_timeout);
            mirrors.add(mirror.map_err(|e| e.context("mirrors"))?)?;
        }
        Ok(Arc::new(mirrors))
    }

    fn add(&self, store: Arc<dyn Store>) -> Result<()> {
        let location = store.location();
        if location.parse().is_ok_and(|named: Reference| named.store != location) {
            let message = format!("the mirror {location} names one checkpoint; name its store");
            return Err(Error::invalid(message));
        }
        if self.stores().iter().any(|other| other.url("") == store.url("")) {
            let message = format!("{location} is named twice; a mirror must be another store");
            return Err(Error::invalid(message));
        }
        let route = Route {
            primary: Arc::clone(&self.primary),
            store,
            cap: self.cap.clone(),
            options: Arc::clone(&self.options),
            part: self.share.0.unwrap_or(0),
            parts: self.share.1,
        };
        self.list.lock().push(Mirror::new(route));
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list.lock().is_empty()
    }

    /// The run's own store, and then its mirrors.
    pub(crate) fn stores(&self) -> Vec<Arc<dyn Store>> {
        let list = self.list.lock();
        let mirrors = list.iter().map(|mirror| &mirror.route.store);
        std::iter::once(&self.primary).chain(mirrors).cloned().collect()
    }

    /// The mirrors that this rank copies to.
    fn served(&self) -> Vec<Arc<Mirror>> {
        self.share.0.map(|_| self.list.lock().clone()).unwrap_or_default()
    }

    /// Every rank calls this once `job` has committed `step` to the run's own store. It never waits.
    pub(crate) fn committed(&self, job: &str, step: u64) {
        self.served().iter().for_each(|mirror| mirror.committed(job, step));
    }

    pub(crate) fn stats(&self) -> Vec<MirrorStats> {
        self.list.lock().iter().map(|mirror| mirror.stats()).collect()
    }

    async fn settle(&self) {
        let silence = MAX_SILENCE.min(Duration::from_secs_f64(self.options.timeout));
        let mirrors = self.served();
        join_all(mirrors.iter().map(|mirror| mirror.settle(silence))).await;
        // A checkpoint that was being copied has outlived the prune that would have dropped it.
        let retention = self.options.retention();
        if self.share.0 == Some(0) && retention.drops_any() && mirrors.iter().any(|m| m.has_work())
        {
            let tidy = async {
                let mut log = Log::open(Arc::clone(&self.primary)).await?;
                prune(&*self.primary, &mut log, &self.options.run, retention.into(), false).await
            };
            if let Err(error) = tidy.await {
                log::warn!("old checkpoints remain: {error}");
            }
        }
    }
}

impl Drop for Mirrors {
    fn drop(&mut self) {
        self.list.get_mut().iter().for_each(|mirror| mirror.stop());
    }
}

impl Checkpointer {
    /// Adds a mirror that is open already, as [`Options::mirrors`] does by its location. All ranks
    /// add the same ones in the same order, before they save or load.
    #[doc(hidden)]
    pub fn add_mirror(&mut self, store: Arc<dyn Store>) -> Result<()> {
        self.mirrors.add(store)
    }

    /// Waits as [`wait`](Self::wait) does, and then for the mirrors. One that fails, or is silent
    /// for a minute, is left behind with a warning. This is local.
    ///
    /// `upload_limit` is lifted, and with a `local_dir` older saves make way for the newest, unless
    /// they are milestones. If the store is slow to take those, they go to the mirrors at once too.
    pub fn close(&mut self) -> Result<()> {
        if self.check_process().is_err() {
            return Ok(());
        }
        self.mirrors.cap.set(None);
        let closed = self.drain();
        self.mirrors.cap.set(self.options.upload_limit);
        closed
    }

    fn drain(&mut self) -> Result<()> {
        if self.saver.hurry()? {
            return Ok(());
        }
        let saved = self.wait();
        let interrupted = |e: &Error| e.kind() == shardmill_store::ErrorKind::Interrupted;
        if !saved.as_ref().is_err_and(interrupted) {
            block_on(async {
                self.mirrors.settle().await;
                Ok(())
            })?;
        }
        saved
    }
}
