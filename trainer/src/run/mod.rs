//! The supervisor of a training loop. The loop computes, and this decides all else: which step
//! comes next, and when to save, to stop and to go back.
//!
//! Ranks meet in rounds, after one step or several. All that is decided there follows from what
//! every rank has been told, so they decide alike.

mod begin;
mod cadence;
mod clock;
mod forecast;
mod options;
mod orders;
mod progress;
mod replay;
mod round;
mod saves;
mod spikes;
mod stragglers;
mod supervise;
mod trial;
mod watchdog;

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};
use shardmill_ckpt::{Checkpoint, Checkpointer, LoadOptions, State as Lent};
use shardmill_loader::Loader;
use shardmill_store::{Error, ErrorKind, Latency, Result, Store, block_on};

use self::{
    cadence::Cadence, clock::Clock, orders::Orders, progress::Progress, replay::Replaying,
    round::Entry, saves::Saves, stragglers::Stragglers,
};
pub use self::{
    options::{Minutes, Plan, Replay, Supervision},
    orders::request_stop,
    replay::{Compared, Verdict},
    round::Measured,
    watchdog::Witness,
};
pub(crate) use self::{
    replay::recorded_job,
    saves::{MAIN, SETTINGS, checkpoints_of},
};
use crate::{
    Event, Totals,
    ledger::{Happened, Phase, Seat, State, Times, Writer, now, record_failure},
    ranks::{Ranks, Stop},
    schedule::seed_at,
};

/// What a [`Run`] supervises: a state, with the loader in it.
pub trait Trainee {
    /// Lends the loader.
    fn loader(&mut self, work: &mut dyn FnMut(&mut Loader) -> Result<()>) -> Result<()>;

    /// Lends the whole state, and gives the error of `work` or its own.
    fn lend(&mut self, work: &mut dyn FnMut(Lent<'_>) -> Result<()>) -> Result<()>;

    /// Loads the state. A rank that cannot still has to take part.
    fn load(
        &mut self,
        from: &mut Checkpointer,
        options: &LoadOptions,
    ) -> Result<Option<Arc<Checkpoint>>>;

    /// Whether this rank's weights are free of NaN and infinity.
    fn is_finite(&mut self) -> Result<bool>;

    /// Hears of steps, saves and the end.
    fn observe(&mut self, event: Event<'_>) -> Result<()>;
}

fn with_loader<T>(
    trainee: &mut dyn Trainee,
    mut work: impl FnMut(&mut Loader) -> Result<T>,
) -> Result<T> {
    let mut result = None;
    trainee.loader(&mut |loader| work(loader).map(|value| result = Some(value)))?;
    result.ok_or_else(|| Error::invalid("the loader was not lent"))
}

/// One rank's supervisor. All ranks call [`next`](Self::next) equally often.
pub struct Run {
    plan: Plan,
    ranks: Ranks,
    seats: Vec<Seat>,
    store: Arc<dyn Store>,
    clock: Clock,
    saves: Saves,
    cadence: Cadence,
    progress: Progress,
    stragglers: Stragglers,
    /// Its number in the ledger, unless it has nothing to record.
    job: Option<u64>,
    /// Only rank 0 has these two.
    ledger: Option<Writer>,
    orders: Option<Orders>,
    watchdog: Option<mpsc::Sender<()>>,
    replay: Option<Replaying>,
    /// The FLOPs of a token over those that all devices could do in a second.
    seconds_a_token: Option<f64>,
    last_step: Option<u64>,
    /// What the run's rewinds have skipped.
    skips: Vec<(u64, u64)>,
    /// Those of the checkpoint that was loaded last.
    earlier_settings: serde_json::Map<String, serde_json::Value>,

    /// The last step taken, or the one that the state was loaded at.
    step: u64,
    /// The one under way.
    open: Option<Entry>,
    /// Those since the last round, and how many it waits for.
    entries: Vec<Entry>,
    round_steps: usize,
    /// Whether the last step has reached a multiple of `save_every`.
    is_due: bool,
    /// Whether the last step was a spike, so that the next is no news.
    is_spiking: bool,
    /// How long the last exchange took on this rank.
    exchange: Duration,
    /// An error of this rank alone, which the next exchange takes to the others.
    trouble: Option<Error>,
    /// When storage's latency was last noted, and the reads and writes until then.
    gauged: (Instant, [Latency; 2]),
    /// The seconds between saves for which the store's growth was last forecast.
    forecast_interval: Option<f64>,
    totals: Totals,
    /// The job's age when its first step began.
    ready: f64,
    state: State,
}

impl Run {
    /// Ends the step that is under way, and gives the next, whose batch the loop then takes from
    /// its loader. `None` once the run has finished or stopped, with its state durable.
    pub fn next(&mut self, trainee: &mut dyn Trainee) -> Result<Option<u64>, Stop> {
        self.advance(trainee, None)
    }

    /// Saves and stops, because the loop ends. All ranks do so after the same step.
    pub fn leave(&mut self, trainee: &mut dyn Trainee) -> Result<(), Stop> {
        self.advance(trainee, Some("the end of its loop")).map(drop)
    }

    fn advance(
        &mut self,
        trainee: &mut dyn Trainee,
        leaving: Option<&str>,
    ) -> Result<Option<u64>, Stop> {
        if let Some(entry) = self.open.take() {
            self.is_due = self.cadence.is_due_at(self.step, entry.step);
            self.step = entry.step;
            self.entries.push(Entry { times: self.clock.lap(), time: now(), ..entry });
        }
        let is_full = self.entries.len() >= self.round_steps;
        if self.state == State::Running
            && (is_full || self.is_due || leaving.is_some() || self.upcoming(trainee)?.is_none())
        {
            self.round(trainee, leaving)?;
        }
        if self.state != State::Running {
            return Ok(None);
        }
        let Some(step) = self.upcoming(trainee)? else { return Ok(None) };
        if step > self.step + 1 {
            let (progress, before) = (&mut self.progress, self.step);
            let skip = |loader: &mut Loader| {
                progress.skip(loader, before, step);
                Ok(())
            };
            with_loader(trainee, skip).map_err(Stop::Alone)?;
        }
        let (measured, validation) = Default::default();
        self.open = Some(Entry { step, time: 0, times: <_>::default(), measured, validation });
        self.clock.enter(Phase::Data);
        let mut pulse = self.clock.pulse.lock();
        (pulse.step, pulse.excused) = (step, false);
        Ok(Some(step))
    }

    /// The loader's next step, if the run has it.
    pub(crate) fn upcoming(&self, trainee: &mut dyn Trainee) -> Result<Option<u64>, Stop> {
        let position = |loader: &mut Loader| Ok((loader.step(), loader.next_step()));
        let (delivered, next) = with_loader(trainee, position).map_err(Stop::Alone)?;
        if delivered != self.step {
            return Err(Stop::Alone(Error::invalid(format!(
                "the run is at step {} and its loader at step {delivered}; take batches from the \
                 run alone",
                self.step
            ))));
        }
        Ok(self.last_step.is_none_or(|last| next <= last).then_some(next))
    }

    /// The batch is there, and computing begins or goes on.
    pub fn computing(&mut self) {
        self.clock.enter(Phase::Compute);
    }

    /// What the step under way has come to.
    pub fn record(&mut self, measured: Measured) {
        if let Some(entry) = &mut self.open {
            entry.measured = measured;
        }
    }

    /// The time until [`validated`](Self::validated) is not the step's.
    pub fn validating(&mut self) {
        self.clock.enter(Phase::Validation);
    }

    /// Rank 0's losses by name are recorded.
    pub fn validated(&mut self, losses: BTreeMap<String, f64>) {
        if let Some(entry) = &mut self.open {
            entry.validation.extend(losses);
        }
        self.computing();
    }

    /// Waits until the last save has copied what it was lent for later.
    pub fn wait_copied(&mut self) -> Result<()> {
        let before = self.clock.enter(Phase::Save);
        let copied = self.saves.wait_copied();
        self.clock.enter(before);
        copied
    }

    /// The step under way, or else the last one that the state has taken.
    pub fn step(&self) -> u64 {
        self.open.as_ref().map_or(self.step, |entry| entry.step)
    }

    /// A seed for that step's randomness, which ranks with the same rows share.
    pub fn seed(&self, trainee: &mut dyn Trainee) -> Result<u64> {
        with_loader(trainee, |it| Ok(seed_at(it.options().seed, self.step(), it.options().rank)))
    }

    /// How the job stands.
    pub fn state(&self) -> State {
        self.state
    }

    /// What a replay has found, once it has ended.
    pub fn verdict(&self) -> Option<&Verdict> {
        self.replay.as_ref()?.verdict.as_ref()
    }

    /// Records the end of a job that cannot go on, and gives a save that is under way its chance.
    pub fn fail(&mut self, trainee: &mut dyn Trainee, stop: &Stop) {
        let (Stop::Together(error) | Stop::Alone(error)) = stop;
        let is_alone = matches!(stop, Stop::Alone(_)) && self.ranks.size() > 1;
        let reason = if is_alone {
            format!("rank {}: {error}", self.ranks.rank())
        } else {
            error.to_string()
        };
        if self.state == State::Running
            && (is_alone || self.ranks.rank() == 0)
            && let Some(job) = self.job
        {
            drop(block_on(async {
                record_failure(&*self.store, job, reason.clone()).await;
                Ok(())
            }));
        }
        self.abandon(trainee, State::Failed, reason, !is_alone);
    }

    /// Ends without another save, and without the other ranks. Unless they are known to do the
    /// same, a commit may never come, so it is waited for only briefly.
    pub fn abandon(
        &mut self,
        trainee: &mut dyn Trainee,
        state: State,
        why: String,
        together: bool,
    ) {
        if self.state != State::Running {
            return;
        }
        let mut lost = if self.open.is_some() { self.clock.lap() } else { Times::default() };
        self.entries.iter().for_each(|entry| lost.add(&entry.times));
        self.excuse(Phase::Save);
        if together || self.ranks.size() == 1 {
            if let Err(error) = self.saves.close() {
                log::warn!("{error}");
            }
        } else {
            self.saves.linger(Duration::from_secs(5));
        }
        drop(self.acknowledge(trainee));
        self.end(state, Some(why), lost);
    }

    /// Enters a phase that only storage's own deadlines bound, until the next step.
    fn excuse(&mut self, phase: Phase) {
        self.clock.enter(phase);
        self.clock.pulse.lock().excused = true;
    }

    fn end(&mut self, state: State, reason: Option<String>, lost: Times) {
        self.saves.end_trial();
        (self.state, self.open, self.orders, self.watchdog) = (state, None, None, None);
        if let Some(ledger) = self.ledger.take() {
            ledger.note(Happened::Ended { times: self.clock.lap(), lost });
            ledger.close(state, reason);
        }
    }

    fn note(&self, what: Happened) {
        if let Some(ledger) = &self.ledger {
            ledger.note(what);
        }
    }

    /// Every rank's value, or on all ranks the same error.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
    ) -> Result<Vec<T>, Stop> {
        let own = match self.trouble.take().map_or(own, Err) {
            // Ctrl-C, or an exception in the user's own code, waits for no other rank.
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(Stop::Alone(error)),
            own => own,
        };
        let phase = self.clock.pulse.lock().phase;
        // Waiting for other ranks to start or to save is a part of that.
        self.clock.enter(if phase == Phase::Data { Phase::Supervision } else { phase });
        self.clock.pulse.lock().waiting = true;
        let start = Instant::now();
        let all = self.ranks.gather(own);
        self.exchange = start.elapsed();
        self.clock.enter(phase);
        let mut pulse = self.clock.pulse.lock();
        (pulse.waiting, pulse.exchanges) = (false, pulse.exchanges + 1);
        all
    }

    pub(crate) fn agree<T>(&mut self, own: Result<T>) -> Result<T, Stop> {
        self.gather(own.as_ref().map(drop).map_err(Error::clone))?;
        own.map_err(Stop::Together)
    }
}
