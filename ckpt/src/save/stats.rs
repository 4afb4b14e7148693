//! Counting what becomes of a rank's saves.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use serde::Serialize;
use shardmill_store::{Result, StoreStats};

use super::saving::{Saved, Saving};
use crate::{
    stores::{MirrorStats, Stores},
    tiers::Tier,
};

/// How one rank's saves have fared. Times are in seconds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The saves begun. Each is durable, superseded, failed or in the backlog.
    pub saves: u64,
    /// Those that are committed.
    pub durable: u64,
    /// Those whose place a newer one took.
    pub superseded: u64,
    /// Those that have failed.
    pub failed: u64,
    /// Those that are under way.
    pub backlog: u64,
    /// Since the oldest of those was called.
    pub backlog_seconds: f64,
    /// The saves that the local disk could not take, and that went from memory to the store.
    pub direct: u64,
    /// The saves and snapshots of earlier jobs that this one has committed from the tiers.
    pub recovered: u64,
    /// The snapshots begun.
    pub snapshots: u64,
    /// The calls of `snapshot` that took none, because the last was still on its way.
    pub snapshots_skipped: u64,
    /// The snapshots that did not get into this rank's tier.
    pub snapshots_lost: u64,
    /// The newest step that all ranks and their peers were known to have, at the last call of
    /// `save` or `snapshot`.
    pub snapshot_step: Option<u64>,
    /// The time spent in `snapshot`.
    pub snapshot_blocked_seconds: f64,
    /// Where the last load's state came from.
    pub loaded: Option<LoadReport>,
    /// The step of the run's newest checkpoint that this job has saved or loaded.
    pub durable_step: Option<u64>,
    /// Since that checkpoint's state was taken: the training that losing all nodes would cost.
    pub durable_age_seconds: Option<f64>,
    /// The newest step that this rank has put on its local disk.
    pub local_step: Option<u64>,
    /// What its saves take there.
    pub local_bytes: u64,
    /// The time spent in `save`.
    pub blocked_seconds: f64,
    /// The longest such call.
    pub longest_blocked_seconds: f64,
    /// How much of the time in `save` was spent waiting for a free buffer.
    pub waited_seconds: f64,
    /// What durable saves wrote of this rank's tensors, after compression and sharing.
    pub bytes_written: u64,
    /// How often a save tried again after the store's own retries had given up.
    pub retries: u64,
    /// The calls to the store, those of loads included.
    pub store: StoreStats,
    /// The calls to the local disk, if there is one.
    pub local: Option<StoreStats>,
    /// How each mirror stands. Only rank 0 knows more than the bytes that it has written itself.
    pub mirrors: Vec<MirrorStats>,
}

/// Where a load's state came from. It is the same on all ranks, whose bytes of tiles it adds up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LoadReport {
    /// The step loaded.
    pub step: u64,
    /// Whether that was a checkpoint, and not a snapshot or a save that only the tiers had.
    pub durable: bool,
    /// What the ranks took from their own nodes.
    pub local_bytes: u64,
    /// What they took from other nodes.
    pub peer_bytes: u64,
    /// What they took from the store and its mirrors, as it is stored there.
    pub store_bytes: u64,
    /// A later step that the tiers had, but not whole.
    pub lost_step: Option<u64>,
    /// The ranks whose parts of that step no node had.
    pub missing_ranks: Vec<usize>,
}

/// Gives a [`Checkpointer`](crate::Checkpointer)'s [`Stats`] on any thread.
#[derive(Clone)]
pub struct Monitor {
    pub(super) counters: Arc<Mutex<Counters>>,
    pub(super) stores: Arc<Stores>,
    pub(super) tier: Option<Arc<dyn Tier>>,
}

impl Monitor {
    /// Whether this rank is writing its part of a save, or committing one.
    pub fn is_uploading(&self) -> bool {
        self.counters.lock().backlog.values().any(Saving::is_uploading)
    }

    /// As of now.
    pub fn stats(&self) -> Stats {
        let mirrors = self.stores.mirror_stats();
        let counters = self.counters.lock();
        let oldest = counters.backlog.values().next();
        Stats {
            mirrors,
            store: self.stores.primary.stats(),
            local: self.tier.as_ref().map(|tier| tier.stats()),
            backlog: counters.backlog.len() as u64,
            backlog_seconds: oldest.map_or(0.0, |saving| saving.age().as_secs_f64()),
            durable_age_seconds: counters.age().map(|age| age.as_secs_f64()),
            ..counters.stats.clone()
        }
    }
}

/// What the calling thread and the background both count.
#[derive(Default)]
pub(super) struct Counters {
    pub stats: Stats,
    backlog: BTreeMap<u64, Saving>,
    /// When the state of `stats.durable_step` was taken.
    taken: Option<SystemTime>,
}

impl Counters {
    pub(super) fn began(&mut self, saving: &Saving) {
        self.stats.saves += 1;
        self.backlog.insert(saving.counter(), saving.clone());
    }

    pub(super) fn returned(&mut self, saving: &Saving) {
        let (stats, blocked) = (&mut self.stats, saving.blocked().as_secs_f64());
        stats.blocked_seconds += blocked;
        stats.longest_blocked_seconds = stats.longest_blocked_seconds.max(blocked);
        stats.waited_seconds += saving.waited().as_secs_f64();
    }

    pub(super) fn superseded(&mut self, saving: &Saving) {
        self.stats.superseded += u64::from(self.backlog.remove(&saving.counter()).is_some());
    }

    pub(super) fn ended(&mut self, saving: &Saving, outcome: &Result<Saved>) {
        match (self.backlog.remove(&saving.counter()), outcome) {
            (Some(_), Ok(saved)) => self.durable(saving, saved),
            (Some(_), Err(_)) => self.stats.failed += 1,
            (None, _) => {}
        }
    }

    /// A mirror has taken a save that the primary has not, and those before it made way.
    pub(super) fn failed_over(&mut self, saving: &Saving, saved: &Saved) {
        let mut later = self.backlog.split_off(&saving.counter());
        self.stats.superseded += self.backlog.len() as u64;
        if later.remove(&saving.counter()).is_none() {
            self.stats.failed = self.stats.failed.saturating_sub(1);
        }
        self.backlog = later;
        self.durable(saving, saved);
    }

    fn durable(&mut self, saving: &Saving, saved: &Saved) {
        self.stats.durable += 1;
        self.stats.bytes_written += saved.bytes_written;
        self.stats.durable_step = Some(saved.step);
        self.taken = SystemTime::now().checked_sub(saving.age());
    }

    /// The save that has just become durable is a dead job's, which took its state at `time`.
    pub(super) fn recovered(&mut self, time: u64) {
        self.stats.recovered += 1;
        self.taken = UNIX_EPOCH.checked_add(Duration::from_secs(time));
    }

    /// A look at an older checkpoint of the run leaves its newest as it is.
    pub(super) fn loaded(&mut self, step: u64, time: u64) {
        if self.stats.durable_step < Some(step) {
            self.stats.durable_step = Some(step);
            self.taken = UNIX_EPOCH.checked_add(Duration::from_secs(time));
        }
    }

    fn age(&self) -> Option<Duration> {
        self.taken.map(|taken| taken.elapsed().unwrap_or_default())
    }

    /// For warnings.
    pub(super) fn staleness(&self) -> String {
        match self.stats.durable_step.zip(self.age()) {
            Some((step, age)) => {
                format!("the last durable checkpoint is step {step}, {} s old", age.as_secs())
            }
            None => "this job has no durable checkpoint yet".into(),
        }
    }
}
