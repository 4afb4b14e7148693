//! A run's checkpoints: starting them, and knowing which are durable.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Map, Value};
use shardmill_ckpt::{Checkpointer, Group, Saved, Saving, Stage, State};
use shardmill_store::{Error, RateLimit, Result, Store};

use super::{Plan, Trainee, trial::Trial};
use crate::ledger::now;

/// The key of a job's settings in a checkpoint's metadata.
pub(crate) const SETTINGS: &str = "train";
/// The one branch of a run's store.
pub(crate) const MAIN: &str = "main";

pub(crate) fn checkpoints_of(run_dir: &str) -> String {
    format!("{}/checkpoints", run_dir.trim_end_matches('/'))
}

pub(super) struct Saves {
    pub checkpointer: Checkpointer,
    /// Oldest first, each with the time at which it began.
    pending: VecDeque<(Saving, u64)>,
    /// The newest step that is known to be durable.
    pub durable: Option<u64>,
    /// The newest that is durable or on its way.
    pub newest: Option<u64>,
    trial: Option<Trial>,
    /// Whether this job has begun a save, or a trial of one.
    pub is_tried: bool,
}

impl Saves {
    pub fn open(plan: &Plan, group: Box<dyn Group>) -> Result<Self> {
        let mut options = plan.checkpoints.clone();
        options.mirrors = options.mirrors.iter().map(|run| checkpoints_of(run)).collect();
        // A load commits what a job has left on local disks, and a replay changes nothing.
        options.local_dir = options.local_dir.filter(|_| plan.replay.is_none());
        let store = shardmill_store::open(&checkpoints_of(&plan.run_dir))?;
        let checkpointer = Checkpointer::new(store, options, group)?;
        let (pending, durable, newest) = Default::default();
        Ok(Self { checkpointer, pending, durable, newest, trial: None, is_tried: false })
    }

    /// Notes that the state is now that of a checkpoint of the run.
    pub fn loaded(&mut self, step: u64) {
        (self.durable, self.newest) = (Some(step), Some(step));
    }

    /// Starts a save, and returns once training may go on.
    pub fn start(
        &mut self,
        step: u64,
        milestone: bool,
        metadata: &Map<String, Value>,
        trainee: &mut dyn Trainee,
    ) -> Result<()> {
        (self.trial, self.is_tried) = (None, true);
        let (checkpointer, time, mut began) = (&mut self.checkpointer, now(), None);
        let lent = trainee.lend(&mut |state| {
            let state = State { metadata: metadata.clone(), ..state };
            began = Some(match milestone {
                true => checkpointer.save_milestone(step, state),
                false => checkpointer.save(step, state),
            });
            Ok(())
        });
        let saving = began.unwrap_or_else(|| {
            let unlent = lent.err().unwrap_or_else(|| Error::invalid("the state was not lent"));
            Err(self.checkpointer.fail_save(unlent))
        })?;
        self.pending.push_back((saving, time));
        self.newest = Some(step);
        Ok(())
    }

    /// Gathers the state as a save does, and starts writing this rank's share of its size.
    pub fn start_trial(
        &mut self,
        plan: &Plan,
        store: &Arc<dyn Store>,
        (job, rank, ranks): (u64, usize, usize),
        trainee: &mut dyn Trainee,
    ) -> Result<()> {
        self.is_tried = true;
        trainee.lend(&mut |state| {
            let headers = state.tensors.iter().map(|tensor| &tensor.layout.header);
            let sizes: HashMap<_, _> = headers.map(|it| (&it.key, it.bytes())).collect();
            let share = sizes.values().sum::<u64>() / ranks as u64;
            let store = RateLimit::new(plan.checkpoints.upload_limit).writes(store);
            self.trial = Some(Trial::start(store, job, rank, share));
            Ok(())
        })
    }

    /// The seconds that the trial took, when it has just ended.
    pub fn poll_trial(&mut self) -> Result<Option<f64>> {
        let outcome = self.trial.as_mut().and_then(Trial::poll);
        self.trial.take_if(|_| outcome.is_some());
        outcome.transpose()
    }

    pub fn end_trial(&mut self) {
        self.trial.take().into_iter().for_each(Trial::end);
    }

    /// The oldest save that has become durable since the last call, and when it began.
    pub fn poll(&mut self) -> Result<Option<(Saved, u64)>> {
        while let Some((saving, time)) = self.pending.pop_front_if(|(saving, _)| saving.is_done()) {
            if saving.stage() != Stage::Superseded {
                let saved = saving.wait()?;
                self.durable = Some(saved.step);
                return Ok(Some((saved, time)));
            }
        }
        Ok(None)
    }

    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn wait_copied(&self) -> Result<()> {
        self.pending.back().map_or(Ok(()), |(saving, _)| saving.wait_copied())
    }

    /// Waits for the saves that are under way, but not for longer than `most`.
    pub fn linger(&self, most: Duration) {
        let start = Instant::now();
        while start.elapsed() < most && self.pending.iter().any(|(saving, _)| !saving.is_done()) {
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits until every save has ended, and the pruning and mirroring after it.
    pub fn close(&mut self) -> Result<()> {
        self.checkpointer.close()
    }
}
