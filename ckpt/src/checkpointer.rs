//! One rank's handle on a run's checkpoints. `save/` and `load/` hold its two main methods.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use shardmill_store::{Error, Result, Store};

use crate::{
    Compression, Group, History, Hold, Reference, Retention,
    description::check_run,
    mirror::Mirrors,
    save::{MIN_MEMORY, Saver},
};

/// A [`Checkpointer`]'s settings. They must be the same on all ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The branch to save to and resume from.
    pub run: String,
    /// After each save, prune all but this many of the newest checkpoints.
    pub keep_last: Option<u64>,
    /// When pruning, also keep each checkpoint whose step is a multiple of this.
    pub keep_every: Option<u64>,
    /// When floating-point tiles are compressed.
    pub codec: Compression,
    /// The most bytes that a rank's snapshots may take. A larger state streams through them.
    pub memory_budget: u64,
    /// Seconds that a commit waits without any further rank finishing.
    pub timeout: f64,
    /// Seconds that one call to the store or a mirror may go without progress. `None` leaves the
    /// store its own, which is 300 unless it was opened with another.
    pub storage_timeout: Option<f64>,
    /// Whether to compare the replicas of all tensors, or of none. `None` leaves it to each
    /// tensor's [`Replicas`](crate::Replicas).
    pub check_replicas: Option<bool>,
    /// Other stores, by path or URL, to which each checkpoint is copied in the background.
    pub mirrors: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            run: "main".into(),
            keep_last: None,
            keep_every: None,
            codec: Compression::Auto,
            memory_budget: 16 << 30,
            timeout: 1800.0,
            storage_timeout: None,
            check_replicas: None,
            mirrors: Vec::new(),
        }
    }
}

impl Options {
    pub(crate) fn retention(&self) -> Retention {
        Retention { keep_last: self.keep_last, keep_every: self.keep_every }
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_run(&self.run)?;
        self.retention().check()?;
        if self.memory_budget < MIN_MEMORY {
            return Err(Error::invalid(format!(
                "memory_budget must be at least {MIN_MEMORY} bytes"
            )));
        }
        if !(self.timeout > 0.0 && self.timeout <= 1e9) {
            return Err(Error::invalid("timeout must be a positive number of seconds"));
        }
        Ok(())
    }
}

/// Saves and loads a run's checkpoints. All ranks of its group make the same calls in the same
/// order, except where a method says that it is local.
pub struct Checkpointer {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) options: Arc<Options>,
    pub(crate) group: Box<dyn Group>,
    pub(crate) saver: Saver,
    pub(crate) mirrors: Arc<Mirrors>,
    process: u32,
}

impl Checkpointer {
    /// Touches no storage, and no other rank.
    pub fn new(store: Arc<dyn Store>, options: Options, group: Box<dyn Group>) -> Result<Self> {
        options.check()?;
        if store.location().parse().is_ok_and(|named: Reference| named.store != store.location()) {
            return Err(Error::invalid(format!(
                "{} names one checkpoint; name its store, and give the step to `load`",
                store.location()
            )));
        }
        let store = shardmill_store::with_timeout(&store, options.storage_timeout)?;
        let options = Arc::new(options);
        let mirrors = Mirrors::open(&store, &options, group.rank(), group.size())?;
        let saver = Saver::new(&store, &options, &mirrors, group.rank(), group.size());
        Ok(Self { store, options, group, saver, mirrors, process: std::process::id() })
    }

    /// The store's checkpoints, for listing, pinning and pruning. This is local.
    pub fn history(&self) -> History {
        History::new(Arc::clone(&self.store)).with_mirrors(&self.mirrors)
    }

    /// Waits until the run has a checkpoint newer than log entry `after`, and holds the oldest
    /// such against pruning; with no `after`, the latest. `None` if `timeout` passes first.
    pub fn follow(
        &mut self,
        after: Option<u64>,
        timeout: Option<Duration>,
    ) -> Result<Option<Hold>> {
        self.check_process()?;
        self.history().follow(&self.options.run, after, timeout, &*self.group)
    }

    /// Waits for all saves, and fails if one did that no caller has heard of. This is local.
    /// Dropping a checkpointer does not wait.
    pub fn wait(&mut self) -> Result<()> {
        if self.check_process().is_err() {
            return Ok(());
        }
        self.saver.settle()?;
        self.saver.take_failure()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.process != std::process::id() {
            return Err(Error::invalid("this Checkpointer was made before a fork; make a new one"));
        }
        Ok(())
    }
}
