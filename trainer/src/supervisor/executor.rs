//! A job's effects on one rank: its votes, saves, loads and records. It decides nothing.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use shardmill_ckpt::{
    Checkpointer, Group, GroupError, History, LoadOptions, Pins, SnapshotStage, State,
    peer::node_name,
};
use shardmill_loader::LoaderOptions;
use shardmill_store::{Error, ErrorKind, RateLimit, Result, Store, log::Status, open_with_timeout};

use super::{
    clock::Clock,
    options::{Plan, SnapshotEvery},
    policy::{Learned, Policy},
    progress::{PROGRESS, Progress},
    recorder::Recorder,
    saves::{SETTINGS, Saves},
    state::TrainingState,
    trial::{Sizes, TrialSave},
};
use crate::ledger::{Base, MAIN, Origin, Phase, Placement, Tail, Writer, now};

/// What a job goes on from.
#[derive(Default)]
pub(super) struct Loaded {
    pub base: Base,
    /// The settings that its checkpoint was trained with.
    pub settings: Map<String, Value>,
    /// Only from the run's own checkpoint, since other data has another usual loss.
    pub learned: Option<Learned>,
    /// What the ledger may have lacked when the state was taken.
    pub tails: Vec<Tail>,
}

pub(crate) struct Executor<S> {
    pub state: S,
    pub group: Arc<dyn Group>,
    pub(super) plan: Plan,
    /// The run's folder.
    pub(super) store: Arc<dyn Store>,
    pub(super) clock: Clock,
    pub(super) saves: Saves,
    pub(super) recorder: Recorder,
    /// The last step that has ended, or the one that the state was loaded at.
    pub(super) step: u64,
    /// The step at which the run ends, unless it is endless.
    pub(super) last_step: Option<u64>,
    /// An error of this rank alone, which the next vote takes to the others.
    pub(super) deferred_error: Option<Error>,
}

impl<S: TrainingState> Executor<S> {
    pub(super) fn open(
        plan: Plan,
        group: Arc<dyn Group>,
        mut state: S,
    ) -> Result<Self, GroupError> {
        let clock = Clock::new(Duration::from_secs_f64(plan.age));
        let open = || {
            plan.check()?;
            let store = open_with_timeout(&plan.run_dir, plan.checkpoints.storage_timeout)?;
            Ok((store, Saves::open(&plan, &group)?))
        };
        let (store, saves) = group.agree("open", open())?;
        Ok(Self {
            recorder: Recorder::new(&plan, place_ranks(&plan, &*group, &mut state)?),
            step: 0,
            last_step: None,
            deferred_error: None,
            state,
            group,
            plan,
            store,
            clock,
            saves,
        })
    }

    /// The run's checkpoints, in its store and its mirrors.
    pub fn history(&self) -> History {
        self.saves.checkpointer.history()
    }

    /// The loader's next step, if the run has it.
    pub fn upcoming(&mut self) -> Result<Option<u64>, GroupError> {
        let position = self.state.with_loader(|loader| Ok((loader.step(), loader.next_step())));
        let (delivered, next) = position.map_err(GroupError::Alone)?;
        if delivered != self.step {
            return Err(GroupError::Alone(Error::invalid(format!(
                "the run is at step {} and its loader at step {delivered}; take batches from the \
                 run alone",
                self.step
            ))));
        }
        Ok(self.last_step.is_none_or(|end| next <= end).then_some(next))
    }

    /// The group's vote, timed and watched for hangs.
    pub fn vote<T: Serialize + DeserializeOwned>(
        &mut self,
        topic: &str,
        own: Result<T>,
    ) -> Result<Vec<T>, GroupError> {
        match self.deferred_error.take().map_or(own, Err) {
            // Ctrl-C, or an exception in the user's own code, waits for no other rank.
            Err(error) if error.kind() == ErrorKind::Interrupted => Err(GroupError::Alone(error)),
            own => self.clock.exchange(|| self.group.vote(topic, own)),
        }
    }

    /// This rank's value, if no rank has failed.
    pub fn agree<T>(&mut self, topic: &str, own: Result<T>) -> Result<T, GroupError> {
        self.vote(topic, own.as_ref().map(drop).map_err(Error::clone))?;
        own.map_err(GroupError::Together)
    }

    /// Loads a checkpoint or a snapshot of this run, or the checkpoint in `init_from`. The job goes
    /// on from it after [`follow_loader`](Self::follow_loader).
    pub(super) fn load(&mut self, options: &LoadOptions) -> Result<Option<Loaded>, GroupError> {
        let loaded = self.state.load(&mut self.saves.checkpointer, options);
        let Some(checkpoint) = self.agree("loaded", loaded)? else { return Ok(None) };
        self.follow_loader(&[])?;
        let description = checkpoint.description();
        // Weights alone bring no history with them.
        let whole = options.prefix.is_empty().then_some(description);
        let Progress { tokens, mut learned } = whole.map(Progress::of).unwrap_or_default();
        let settings = whole.and_then(|it| it.metadata.get(SETTINGS)?.as_object().cloned());
        let is_own = options.init_from.is_none();
        let tails = whole.and_then(|it| Vec::deserialize(it.metadata.get(Tail::KEY)?).ok());
        let tails = tails.filter(|_| is_own).unwrap_or_default();
        let stats = self.saves.checkpointer.stats();
        let origin = stats.loaded.map(|it| Origin {
            is_snapshot: !it.durable,
            local_bytes: it.local_bytes,
            peer_bytes: it.peer_bytes,
            store_bytes: it.store_bytes,
            incomplete_step: it.lost_step,
        });
        self.saves.durable = match origin {
            Some(Origin { is_snapshot: true, .. }) => stats.durable_step,
            _ => is_own.then_some(description.step),
        };
        self.saves.pinned_until = None;
        let base = Base {
            step: self.step,
            id: is_own.then(|| description.id.to_string()),
            from: options.init_from.clone(),
            time: description.time.saturating_mul(1000),
            tokens: tokens.total,
            origin,
        };
        let upload = self.saves.checkpointer.recovered().filter(|_| !options.rewind);
        self.saves.is_recovered = upload.is_some();
        self.saves.pending.extend(upload.map(|it| (it, base.time)));
        self.recorder.tokens = tokens;
        if is_own && !learned.best.is_empty() {
            // The user may have deleted some. Those after the store's latest are being uploaded.
            let saved = self.saved_steps()?;
            learned
                .best
                .steps
                .retain(|(step, _)| saved.contains(step) || Some(step) > saved.last());
        }
        self.saves.loaded = whole.is_some().then_some(checkpoint);
        let learned = is_own.then_some(learned);
        Ok(Some(Loaded { base, settings: settings.unwrap_or_default(), learned, tails }))
    }

    /// The steps of the run's live checkpoints.
    pub(super) fn saved_steps(&self) -> Result<Vec<u64>, GroupError> {
        self.group.broadcast("saved steps", || {
            let live = self.history().list()?.into_iter().filter(|it| it.status == Status::Live);
            Ok(Vec::from_iter(live.filter(|it| it.run == MAIN).map(|it| it.step)))
        })
    }

    /// Takes the run's step from its loader, which learns of the `skips` that lie ahead.
    pub(super) fn follow_loader(&mut self, skips: &[(u64, u64)]) -> Result<(), GroupError> {
        let found = self.state.with_loader(|loader| {
            for &(first, last) in skips {
                if last > loader.step() {
                    loader.skip_steps(first.max(loader.step() + 1), last)?;
                }
            }
            Ok((loader.step(), loader.last_step()))
        });
        let (step, end_of_data) = self.agree("position", found)?;
        self.step = step;
        self.last_step = self.plan.steps.into_iter().chain(end_of_data).min();
        Ok(())
    }

    /// Begins the phase of a save, and gives a rank whose weights are not worth one, if any.
    pub(super) fn check_weights(&mut self) -> Result<Option<usize>, GroupError> {
        self.clock.enter(Phase::Save);
        let is_finite = self.sample().and_then(|()| self.state.is_finite());
        Ok(self.vote("finite", is_finite)?.iter().position(|finite| !finite))
    }

    /// Starts a save, and returns once training may go on.
    pub(super) fn save(&mut self, milestone: bool, policy: &Policy) -> Result<(), GroupError> {
        // The ledger should be no older than a checkpoint.
        self.recorder.ledger.iter().for_each(Writer::flush);
        self.saves.trial = None;
        self.saves.is_recovered = false;
        self.saves.loaded = None;
        let metadata = self.metadata(policy);
        let save = if milestone { Checkpointer::save_milestone } else { Checkpointer::save };
        let (checkpointer, time) = (&mut self.saves.checkpointer, now());
        let began = self
            .state
            .with_state(|state| save(checkpointer, self.step, State { metadata, ..state }));
        // A rank without a state still takes part in the save, which then fails on all.
        let saving = began.unwrap_or_else(|error| Err(checkpointer.fail_save(error)));
        let mut started = saving.map(|saving| self.saves.pending.push_back((saving, time)));
        if !self.may_overlap(self.saves.pending.len()) {
            started = started.and_then(|()| self.saves.wait_copied());
        }
        self.agree("save begun", started)?;
        self.clock.enter(Phase::Supervision);
        Ok(())
    }

    /// Whether the next step may begin before the state is copied, with so many `copies` of it in
    /// memory. A copy that outgrows its buffers goes at the pace of storage. A rank of the built-in
    /// loop waits that out here, as the others would wait for it in NCCL, which has a time limit.
    fn may_overlap(&self, copies: usize) -> bool {
        let bytes = copies as u64 * (self.plan.bytes / self.group.size() as u64);
        let fits = bytes <= self.plan.checkpoints.memory_budget;
        !self.plan.builtin || self.state.overlaps() && fits
    }

    /// Whether a snapshot checks the weights in the background, so that nobody else has to.
    pub(super) fn scans_weights(&mut self) -> Result<bool, GroupError> {
        if self.saves.scans_weights.is_none() {
            let own = self.state.may_hold_infinities();
            self.saves.scans_weights = Some(!self.vote("infinities", own)?.contains(&true));
        }
        Ok(self.saves.scans_weights == Some(true))
    }

    /// Starts a snapshot, and returns once training may go on. All ranks skip it, and give `false`,
    /// while the last one is on its way.
    pub(super) fn snapshot(&mut self, policy: &Policy) -> Result<bool, GroupError> {
        self.clock.enter(Phase::Save);
        self.saves.loaded = None;
        let metadata = self.metadata(policy);
        let is_scanned = self.saves.scans_weights == Some(true);
        let finite = if is_scanned { self.plan.weights.clone() } else { Vec::new() };
        let checkpointer = &mut self.saves.checkpointer;
        let began = self.state.with_state(|state| {
            checkpointer.snapshot(self.step, State { metadata, finite, ..state })
        });
        let began = began.unwrap_or_else(|error| Err(checkpointer.fail_save(error)));
        let is_taken = began.as_ref().is_ok_and(|it| it.stage() != SnapshotStage::Skipped);
        let mut started = began.map(|snapshot| {
            if is_taken {
                self.saves.snapshot = Some(snapshot);
            }
        });
        if !self.may_overlap(1) {
            started = started.and_then(|()| self.saves.wait_copied());
        }
        self.agree("snapshot begun", started)?;
        self.clock.enter(Phase::Supervision);
        Ok(is_taken)
    }

    /// What a checkpoint of the current state carries beside it.
    fn metadata(&self, policy: &Policy) -> Map<String, Value> {
        let progress =
            Progress { tokens: self.recorder.tokens.clone(), learned: policy.learned.clone() };
        let settings = (SETTINGS.into(), self.plan.settings.clone().into());
        let mut metadata = Map::from_iter([settings, (PROGRESS.into(), json!(progress))]);
        let pins = policy.pins(self.last_step);
        metadata.extend((pins != Pins::default()).then(|| (Pins::KEY.into(), json!(pins))));
        if self.plan.supervision.snapshots(&self.plan.checkpoints) != SnapshotEvery::Never {
            let ledger = self.recorder.ledger.iter();
            metadata.extend(ledger.map(|ledger| (Tail::KEY.into(), json!(ledger.tails()))));
        }
        metadata
    }

    /// Gathers the state as a save does, and starts trying the store for a save of its size.
    pub(super) fn trial_save(&mut self, job: u64) -> Result<(), GroupError> {
        self.clock.enter(Phase::Start);
        let started = self.state.with_state(|state| {
            let headers = state.tensors.iter().map(|tensor| &tensor.layout.header);
            let sizes: HashMap<_, _> = headers.map(|it| (&it.key, it.bytes())).collect();
            let all: u64 = sizes.values().sum();
            let share = all / self.group.size() as u64;
            let sizes = Sizes { all, share, may_need_less: self.saves.durable.is_some() };
            let store = RateLimit::new(self.plan.checkpoints.upload_limit).writes(&self.store);
            self.saves.trial = Some(TrialSave::start(store, job, self.group.rank(), sizes));
        });
        self.agree("trial save", started)?;
        self.clock.enter(Phase::Supervision);
        Ok(())
    }

    /// Tells of the saves that have become durable.
    pub(super) fn poll_saves(&mut self) -> Result<()> {
        while let Some((saved, taken)) = self.saves.poll()? {
            self.recorder.saved(&saved, taken);
            self.state.on_saved(&saved)?;
        }
        Ok(())
    }

    /// Waits until the saves that are under way are durable, and counts that time as `phase`.
    pub(super) fn wait_for_saves(&mut self, phase: Phase) -> Result<(), GroupError> {
        self.clock.enter_unwatched(phase);
        let waited = self.saves.checkpointer.wait();
        let polled = self.poll_saves();
        self.agree("saves durable", waited.and(polled))
    }

    /// Makes the last save durable as fast as it can.
    pub(super) fn flush_saves(&mut self) -> Result<(), GroupError> {
        self.clock.enter_unwatched(Phase::Save);
        let closed = self.saves.checkpointer.close_alone();
        let polled = self.poll_saves().and_then(|()| self.sample());
        self.agree("last save", closed.and(polled))
    }

    /// Waits for the last save, and adds up the job, which may have been `stopped`.
    pub(super) fn close(&mut self, stopped: Option<String>) -> Result<(), GroupError> {
        self.flush_saves()?;
        self.clock.enter(Phase::Supervision);
        let totals = &mut self.recorder.totals;
        totals.save_blocked_seconds += self.clock.lap.seconds(Phase::Save);
        totals.step = self.step;
        totals.seconds = self.clock.age() - self.recorder.ready_at;
        totals.stopped = stopped;
        Ok(())
    }

    pub(super) fn sample(&mut self) -> Result<()> {
        self.state.with_loader(|loader| {
            self.recorder.sample(loader, self.step, &self.saves.checkpointer);
            Ok(())
        })
    }

    /// Warns on rank 0 alone, of what all ranks know.
    pub(super) fn warn(&self, message: String) {
        if self.group.rank() == 0 {
            log::warn!("{message}");
        }
    }
}

/// Gathers where each rank runs. Ranks that would decide otherwise would hang, so their rules are
/// compared too.
fn place_ranks(
    plan: &Plan,
    group: &dyn Group,
    state: &mut impl TrainingState,
) -> Result<Vec<Placement>, GroupError> {
    let options = &plan.supervision;
    let rules =
        (plan.steps, plan.save_every, options.max_rewinds, options.skip_around, options.spike_rise);
    let own = state.with_loader(|loader| {
        let &LoaderOptions { rank, world_size, context_rank, context_size, .. } = loader.options();
        let (rows, columns) = ((rank, world_size), (context_rank, context_size));
        Ok((Placement { host: node_name(), rows, columns }, rules))
    });
    let all = group.vote("placement", own)?;
    if let Some(rank) = all.iter().position(|(_, theirs)| *theirs != all[0].1) {
        return Err(GroupError::Together(Error::invalid(format!(
            "ranks 0 and {rank} differ in their steps, saves or rewinds; give all the same"
        ))));
    }
    Ok(all.into_iter().map(|(placement, _)| placement).collect())
}
