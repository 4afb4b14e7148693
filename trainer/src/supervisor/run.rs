//! The driver: it tells the policy what happens, and has the executor carry out its actions.

use std::{collections::BTreeMap, mem::take, sync::Arc, time::Duration};

use serde_json::json;
use shardmill_ckpt::{Group, GroupError, LoadOptions, Stats};
use shardmill_store::{Bytes, Error, ErrorKind, Result, block_on, checksum};

use super::{
    control::{ControlFiles, requested_stop},
    executor::{Executor, Loaded},
    options::Plan,
    policy::{Action, Anomaly, Cause, Policy},
    replay::{Replayer, Verdict},
    round::{JobStep, Measured, Message, RankStep, Requests, combine, steps_in_a_round},
    saves::Saves,
    start::{self, Registration},
    state::TrainingState,
    watchdog::StackProvider,
};
use crate::ledger::{
    FAILURE_TIMEOUT, MAIN, Phase, PhaseTimes, RunState, Standing, now, record_failure,
};

/// How long the end of a job waits for its ledger, if it is in no hurry.
const LEDGER_TIMEOUT: Duration = Duration::from_secs(30);
/// What that, and the record of a failure, each get in a job whose successor is waiting to go on from a snapshot.
const HURRIED_TIMEOUT: Duration = Duration::from_secs(1);

/// The seed for a step's randomness on one share of the rows.
pub(crate) fn seed_at(seed: u64, step: u64, data_rank: usize) -> u64 {
    checksum(seed, [step, data_rank as u64].map(u64::to_le_bytes).as_flattened())
}

/// Which steps' figures the ranks exchange.
#[derive(Clone, Copy, PartialEq)]
enum Figures {
    /// Those that have reached the host.
    Arrived,
    /// All of them, for which the host waits.
    All,
}

/// One rank's supervisor. All ranks call [`next_step`](Self::next_step) equally often.
pub struct Run<S> {
    pub(crate) job: Executor<S>,
    policy: Policy,
    current: Option<RankStep>,
    /// What the loop has asked for during that step.
    asked: Requests,
    /// The steps that have not been judged.
    ended: Vec<RankStep>,
    /// How many more steps end before the next round.
    steps_to_round: usize,
    /// A replay has none, and neither has a job that finds nothing left to do.
    registration: Option<Registration>,
    /// Only rank 0 of a replay has one.
    replayer: Option<Replayer>,
    /// What a replay has found, once it has ended.
    pub verdict: Option<Verdict>,
    run_state: RunState,
    has_validated: bool,
    ledger_timeout: Duration,
}

impl<S: TrainingState> Run<S> {
    /// Loads the run's latest checkpoint, if it has one.
    pub fn start(
        plan: Plan,
        group: Arc<dyn Group>,
        stacks: Option<Arc<dyn StackProvider>>,
        state: S,
    ) -> Result<Self, GroupError> {
        let mut job = Executor::open(plan, group, state)?;
        let (mut replayer, mut registration) = (None, None);
        let mut policy;
        if let Some(asked) = job.plan.replay {
            policy = Policy::new(&job.plan, job.group.size(), &Standing::default());
            replayer = start::replay(&mut job, asked)?;
        } else {
            let mut resumed = start::resume(&mut job)?;
            policy = Policy::new(&job.plan, job.group.size(), &resumed.previous.standing);
            resumed.loaded.learned.take().into_iter().for_each(|learned| policy.loaded(learned));
            registration = start::register(&mut job, resumed, stacks)?;
        }
        job.recorder.ready_at = job.clock.age();
        policy.cadence.restart(job.recorder.ready_at);
        let mut run = Self {
            job,
            policy,
            current: None,
            asked: Requests::default(),
            ended: Vec::new(),
            steps_to_round: 0,
            registration,
            replayer,
            verdict: None,
            run_state: RunState::Running,
            has_validated: false,
            ledger_timeout: LEDGER_TIMEOUT,
        };
        run.forecast();
        Ok(run)
    }

    /// Ends the step that is under way, and gives the next, whose batch the loop then takes from
    /// its loader. `None` once the run has finished or stopped, with its state durable.
    pub fn next_step(&mut self) -> Result<Option<u64>, GroupError> {
        self.end_step(None)?;
        if self.run_state != RunState::Running {
            return Ok(None);
        }
        let job = &mut self.job;
        let Some(step) = job.upcoming()? else { return Ok(None) };
        if step > job.step + 1 {
            let skipped = job.state.with_loader(|loader| {
                job.recorder.tokens.skip(loader, job.step, step);
                Ok(())
            });
            skipped.map_err(GroupError::Alone)?;
        }
        self.current = Some(RankStep { step, ..RankStep::default() });
        job.clock.begin_step(step);
        Ok(Some(step))
    }

    /// Saves and stops, because the loop ends. All ranks do so after the same step.
    pub fn leave(&mut self) -> Result<(), GroupError> {
        self.policy.is_left = true;
        self.end_step(Some("the end of its loop".into()))
    }

    /// The batch is there, and computing begins or goes on.
    pub fn computing(&mut self) {
        self.job.clock.enter(Phase::Compute);
    }

    /// What the step under way has come to.
    pub fn record(&mut self, measured: Measured) {
        if let Some(step) = &mut self.current {
            step.measured = measured;
        }
    }

    /// The device is still computing the step under way. [`TrainingState::arrived`] will give its
    /// figures. This is told once a step.
    pub fn record_pending(&mut self) {
        if let Some(step) = &mut self.current {
            step.is_pending = true;
        }
    }

    /// The step has spent so much of its `time` waiting for a save's copy.
    pub fn blocked_by_save(&mut self, time: Duration) {
        // Unless one began after the last step, that was only the time to find none.
        if self.job.clock.lap.seconds(Phase::Save) > 0.0 {
            self.job.clock.shift(time, Phase::Compute, Phase::Save);
        }
    }

    /// The time until [`validated`](Self::validated) is not the step's, so this waits for that.
    pub fn validating(&mut self) -> Result<()> {
        self.collect(true)?;
        self.job.clock.enter(Phase::Validation);
        Ok(())
    }

    /// Rank 0's losses by name are recorded.
    pub fn validated(&mut self, losses: BTreeMap<String, f64>) {
        if let Some(step) = &mut self.current {
            step.validation.extend(losses);
        }
        self.computing();
    }

    /// Has the step under way saved when it ends. All ranks ask in the same step.
    pub fn save_step(&mut self) -> Result<()> {
        if self.current.is_none() {
            return Err(Error::invalid("no step is under way; ask inside the loop over the run"));
        }
        self.asked.save = true;
        Ok(())
    }

    /// As [`save_step`](Self::save_step), and its checkpoint is pinned against pruning.
    pub fn pin_step(&mut self) -> Result<()> {
        self.save_step().map(|()| self.asked.pin = true)
    }

    /// Pins the checkpoint of a step that has ended, or lets go of it, after waiting for the saves
    /// that are under way. This is local.
    pub fn pin(&mut self, step: u64, pinned: bool) -> Result<()> {
        self.policy.learned.pinned.retain(|it| pinned || *it != step);
        self.job.saves.checkpointer.wait()?;
        self.job.history().pin(MAIN, Some(step), pinned).map(drop)
    }

    /// A file that is attached to the checkpoint of `step`, or else to the one that was loaded or
    /// saved last. This is local.
    pub fn read_file(&mut self, name: &str, step: Option<u64>) -> Result<Bytes> {
        self.job.saves.read_file(name, step)
    }

    /// The steps that `keep_best` keeps, with their metrics, best first.
    pub fn best(&self) -> &[(u64, f64)] {
        self.policy.best()
    }

    /// Waits until the last save has copied the tensors that it left for later.
    pub fn wait_copied(&mut self) -> Result<()> {
        let before = self.job.clock.enter(Phase::Save);
        let copied = self.job.saves.wait_copied();
        self.job.clock.enter(before);
        copied
    }

    /// Waits until this rank's part of the last snapshot or save is on its peers, and says whether
    /// it is. This is local.
    pub fn wait_replicated(&mut self) -> Result<bool> {
        let before = self.job.clock.enter(Phase::Save);
        let replicated = self.job.saves.checkpointer.wait_replicated();
        self.job.clock.enter(before);
        replicated
    }

    /// How this rank's saves and snapshots have fared. This is local.
    pub fn stats(&self) -> Stats {
        self.job.saves.checkpointer.stats()
    }

    /// The step under way, or else the last one that the state has taken.
    pub fn step(&self) -> u64 {
        self.current.as_ref().map_or(self.job.step, |current| current.step)
    }

    /// A seed for that step's randomness, which ranks with the same rows share.
    pub fn seed(&mut self) -> Result<u64> {
        let step = self.step();
        self.job.state.with_loader(|it| Ok(seed_at(it.options().seed, step, it.options().rank)))
    }

    /// Whether the job is running, and if not, how it has ended.
    pub fn run_state(&self) -> RunState {
        self.run_state
    }

    /// Records the end of a job that cannot go on, and gives a save that is under way its chance.
    pub fn fail(&mut self, failure: &GroupError) {
        let (GroupError::Together(error) | GroupError::Alone(error)) = failure;
        let rank = self.job.group.rank();
        let is_alone = matches!(failure, GroupError::Alone(_)) && self.job.group.size() > 1;
        let error = error.spelled(|option| Some(self.job.plan.spell(option)));
        let reason = if is_alone { format!("rank {rank}: {error}") } else { error };
        // Another rank has probably died, and the launcher cannot restart until this one has left.
        let is_hurried = is_alone && self.policy.steps_to_snapshot().is_some();
        if let Some(it) = self.registration.as_ref().filter(|_| is_alone || rank == 0) {
            let timeout = if is_hurried { HURRIED_TIMEOUT } else { FAILURE_TIMEOUT };
            drop(block_on(record_failure(&*self.job.store, it.number, reason.clone(), timeout)));
        }
        if is_hurried {
            self.ledger_timeout = HURRIED_TIMEOUT;
            return self.end_unsaved(RunState::Failed, reason, |_| ());
        }
        let wait = if is_alone { Saves::wait_briefly } else { Saves::close_or_warn };
        self.end_unsaved(RunState::Failed, reason, wait);
    }

    /// Stops without another save and without a vote. The other ranks must do the same.
    pub fn abandon(&mut self, reason: String) {
        self.end_unsaved(RunState::Stopped, reason, Saves::close_or_warn);
    }

    /// Ends the step that is under way, and holds a round if one is due.
    fn end_step(&mut self, stop: Option<String>) -> Result<(), GroupError> {
        let mut requests = Requests { stop, ..take(&mut self.asked) };
        if let Some(step) = self.current.take() {
            requests.save |= self.policy.cadence.is_due_at(self.job.step, step.step);
            self.job.step = step.step;
            self.ended.push(RankStep { times: self.job.clock.lap(), time: now(), ..step });
            self.steps_to_round = self.steps_to_round.saturating_sub(1);
        }
        let is_due = self.steps_to_round == 0 || requests.any();
        if self.run_state == RunState::Running && (is_due || self.job.upcoming()?.is_none()) {
            self.round(requests)?;
        }
        Ok(())
    }

    /// Judges the steps whose figures have arrived. Nothing is saved, snapshotted or ended while a
    /// step is unjudged, so the ranks wait for their devices if, and only if, that may be next.
    fn round(&mut self, requests: Requests) -> Result<(), GroupError> {
        let is_candidate = self.exchange_steps(requests, Figures::Arrived)?;
        if !self.ended.is_empty() {
            let has_more_steps = self.job.upcoming()?.is_some();
            if is_candidate || self.policy.may_act(self.ended.len() as u64, has_more_steps) {
                self.exchange_steps(Requests::default(), Figures::All)?;
            }
        }
        if self.ended.is_empty() {
            self.act()?;
        }
        if let Some(steps) = self.policy.steps_to_snapshot() {
            let steps = (steps as usize).saturating_sub(self.ended.len());
            self.steps_to_round = self.steps_to_round.min(steps);
        }
        Ok(())
    }

    /// Takes the figures that have arrived for pending steps, or waits for all of them.
    fn collect(&mut self, wait: bool) -> Result<()> {
        let steps = self.ended.iter_mut().chain(&mut self.current);
        let mut pending = steps.filter(|step| step.is_pending).peekable();
        if pending.peek().is_none() {
            return Ok(());
        }
        let clock = &mut self.job.clock;
        let before = wait.then(|| clock.enter(Phase::Compute));
        let arrived = self.job.state.arrived(wait);
        before.map(|phase| clock.enter(phase));
        for (measured, step) in arrived?.into_iter().zip(pending) {
            step.measured = measured;
            step.is_pending = false;
        }
        // Between two steps, the wait belongs to the one that has ended.
        if let Some(last) = self.ended.last_mut().filter(|_| self.current.is_none()) {
            *last.times.of(Phase::Compute) += take(clock.lap.of(Phase::Compute));
        }
        Ok(())
    }

    /// Tells the policy of all ranks' steps and requests. It gives whether the last step may prove
    /// to be among the best.
    fn exchange_steps(&mut self, requests: Requests, figures: Figures) -> Result<bool, GroupError> {
        self.job.clock.enter(Phase::Supervision);
        let collected = self.collect(figures == Figures::All);
        let polled = collected.and_then(|()| self.job.poll_saves());
        let message = polled.and_then(|()| self.message(requests));
        let all = self.job.vote("round", message)?;
        let steps = combine(&self.job.recorder.placements, &all).map_err(GroupError::Together)?;
        // Perhaps only rank 0 validates, and any step may then prove the best.
        let is_ranked = self.job.plan.supervision.ranks_by_validation();
        self.steps_to_round = if is_ranked { 1 } else { steps_in_a_round(&all, &steps) };
        self.ended.drain(..steps.len());
        let is_candidate = all.iter().any(|message| message.is_candidate);
        all.into_iter().for_each(|message| self.policy.request(message.requests));
        steps.into_iter().for_each(|step| self.observe(step));
        let job = &mut self.job;
        if let Some(error) = job.deferred_error.take_if(|it| it.kind() == ErrorKind::Interrupted) {
            return Err(GroupError::Alone(error));
        }
        if job.recorder.is_sample_due() {
            job.sample().map_err(GroupError::Alone)?;
        }
        Ok(is_candidate)
    }

    /// This rank's steps, and the loop's `requests` with those of the clock and the user.
    fn message(&mut self, requests: Requests) -> Result<Message> {
        let Executor { clock, saves, .. } = &self.job;
        self.policy.cadence.latency = saves.latency;
        self.policy.learned.pinned.retain(|step| Some(*step) > saves.pinned_until);
        let (files, now) = (self.control_files(), clock.age());
        let round_seconds = self.ended.iter().map(|step| step.times.step_seconds()).sum();
        let late = self.policy.is_out_of_time(now, round_seconds).then(|| "its time limit".into());
        let stop = files.map(ControlFiles::stop).transpose()?.flatten();
        // Only rank 0's clock counts for saves.
        let is_time =
            files.is_some() && saves.pending.is_empty() && self.policy.cadence.is_due_by(now);
        let requests = Requests {
            stop: stop.or(requested_stop()).or(late).or(requests.stop),
            save: requests.save || is_time,
            confirmed_save: files.is_some_and(ControlFiles::save),
            pin: requests.pin,
        };
        let is_validated = self.ended.last().is_some_and(|step| !step.validation.is_empty());
        Ok(Message {
            step: self.job.step,
            steps: self.ended.iter().take_while(|step| !step.is_pending).cloned().collect(),
            is_candidate: is_validated && self.job.plan.supervision.ranks_by_validation(),
            requests,
            exchange: clock.last_exchange,
        })
    }

    fn observe(&mut self, step: JobStep) {
        let job = &mut self.job;
        if let Some(anomaly) = self.policy.observe(&step) {
            job.recorder.anomaly(anomaly);
            if !self.policy.is_discarding() {
                let blame = format!("shardmill blame {} --step {}", job.plan.run_dir, anomaly.step);
                job.warn(format!("{anomaly}; see `{blame}`"));
            }
        }
        if job.plan.supervision.ranks_by_validation()
            && !step.validation.is_empty()
            && !std::mem::replace(&mut self.has_validated, true)
            && self.policy.learned.best.metric_of(&step).is_none()
        {
            let (option, metric) =
                (job.plan.spell("best_metric"), &job.plan.supervision.best_metric);
            let names = Vec::from_iter(step.validation.keys());
            job.warn(format!(
                "{option} is {metric}, but the validation has recorded only {names:?}"
            ));
        }
        if let Some(replayer) = &mut self.replayer {
            replayer.compare(&job.recorder.placements, &step);
        }
        let report = job.recorder.step(step, job.saves.durable);
        if !self.policy.is_discarding() && job.deferred_error.is_none() {
            job.deferred_error = job.state.on_step(&report).err();
        }
    }

    fn act(&mut self) -> Result<(), GroupError> {
        loop {
            let has_more_steps = self.job.upcoming()?.is_some();
            match self.policy.next_action(has_more_steps).map_err(GroupError::Together)? {
                Action::Train => return Ok(()),
                Action::Save { milestone } => self.save(milestone)?,
                Action::Snapshot => self.snapshot()?,
                Action::TrialSave => {
                    self.job.trial_save(self.registration.as_ref().map_or(0, |it| it.number))?;
                }
                Action::ConfirmSave => {
                    self.job.wait_for_saves(Phase::Save)?;
                    self.control_files().into_iter().for_each(ControlFiles::saved);
                }
                Action::Rewind(anomaly) => self.rewind(anomaly)?,
                Action::End { stopped } => return self.finish(stopped),
            }
        }
    }

    /// Starts a save, unless the last update has made NaN of finite figures.
    fn save(&mut self, milestone: bool) -> Result<(), GroupError> {
        if !self.is_finite()? {
            return Ok(());
        }
        self.forecast();
        self.policy.saved(self.job.clock.age(), self.job.last_step);
        self.job.save(milestone, &self.policy)
    }

    fn snapshot(&mut self) -> Result<(), GroupError> {
        if (self.job.scans_weights()? || self.is_finite()?) && self.job.snapshot(&self.policy)? {
            self.policy.snapshots.taken();
        }
        Ok(())
    }

    /// Whether all ranks' weights are. If not, the state is discarded.
    fn is_finite(&mut self) -> Result<bool, GroupError> {
        let Some(rank) = self.job.check_weights()? else { return Ok(true) };
        let anomaly = self.policy.discard(self.job.step, Cause::WeightsNotFinite { rank });
        self.job.recorder.anomaly(anomaly);
        Ok(false)
    }

    /// Goes on from an earlier checkpoint or snapshot, without the batches around the anomaly.
    fn rewind(&mut self, anomaly: Anomaly) -> Result<(), GroupError> {
        let job = &mut self.job;
        job.wait_for_saves(Phase::Start)?;
        let mut saved = job.saved_steps()?;
        let snapshots = job.saves.checkpointer.snapshots();
        saved.extend(job.agree("snapshots", snapshots)?);
        let target = self.policy.plan_rewind(anomaly, &saved, job.last_step);
        let Some((to, skip)) = target.map_err(GroupError::Together)? else {
            job.warn(format!("{anomaly}, but no checkpoint lies before it"));
            return Ok(());
        };
        job.warn(format!("{anomaly}; going back to step {to}, to skip {} to {}", skip.0, skip.1));
        let options = LoadOptions { step: Some(to), rewind: true, ..LoadOptions::default() };
        if let Some(Loaded { base, learned, .. }) = job.load(&options)? {
            job.follow_loader(&self.policy.skips)?;
            self.policy.loaded(learned.unwrap_or_default());
            self.policy.is_unsaved = base.origin.is_some_and(|origin| origin.is_snapshot);
            let position = job.state.with_loader(|loader| Ok(json!(loader.state())));
            job.recorder.rewound(
                base,
                skip,
                position.map_err(GroupError::Alone)?,
                job.saves.durable,
            );
        }
        Ok(())
    }

    /// Ends the job with its last save durable. It has `stopped` if the run has more steps.
    fn finish(&mut self, stopped: Option<String>) -> Result<(), GroupError> {
        // The upload of a recovered snapshot may fail without ending the job.
        if self.job.saves.is_recovered && !self.policy.is_unsaved {
            self.job.flush_saves()?;
            let is_durable = self.job.saves.durable == Some(self.job.step);
            if self.job.vote("recovery durable", Ok(is_durable))?.contains(&false) {
                self.job.save(true, &self.policy)?;
            }
        }
        self.job.close(stopped.clone())?;
        if self.job.plan.replay.is_some() {
            let conclude = || self.replayer.take().map(|it| it.conclude(&stopped)).transpose();
            self.verdict = self.job.group.broadcast("verdict", conclude)?;
        }
        let ending = if stopped.is_some() { RunState::Stopped } else { RunState::Finished };
        self.end(ending, stopped, PhaseTimes::default());
        // A launcher may end rank 0 as soon as another has left, so none does before the record.
        let observed = self.job.state.on_end(&self.job.recorder.totals);
        self.job.agree("end", observed)?;
        self.job.saves.checkpointer.free_buffers();
        Ok(())
    }

    fn end_unsaved(&mut self, ending: RunState, reason: String, wait_for_saves: fn(&mut Saves)) {
        if self.run_state != RunState::Running {
            return;
        }
        let mut lost = self.current.as_ref().map(|_| self.job.clock.lap()).unwrap_or_default();
        self.ended.iter().for_each(|step| lost.add(&step.times));
        self.job.clock.enter_unwatched(Phase::Save);
        wait_for_saves(&mut self.job.saves);
        drop(self.job.poll_saves());
        self.end(ending, Some(reason), lost);
    }

    fn end(&mut self, ending: RunState, reason: Option<String>, lost: PhaseTimes) {
        self.job.saves.trial.take().into_iter().for_each(|trial| trial.end());
        self.run_state = ending;
        self.current = None;
        self.registration = None;
        self.job.recorder.end(ending, reason, self.job.clock.lap(), lost, self.ledger_timeout);
    }

    /// Only the rank that keeps the ledger warns of the store's growth.
    fn forecast(&mut self) {
        let job = &mut self.job;
        let interval = self.policy.cadence.interval(job.clock.age());
        if let Some(interval) = interval.filter(|_| job.recorder.ledger.is_some()) {
            job.saves.forecast(&job.plan, &*job.store, interval);
        }
    }

    fn control_files(&self) -> Option<&ControlFiles> {
        self.registration.as_ref()?.control_files.as_ref()
    }
}
