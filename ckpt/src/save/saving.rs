//! The states of a save, and the handle that follows them.
//!
//! ```text
//! Queued <--> Held ------> Superseded
//!    |                         ^
//!    +-----> Uploading --------+
//!               +---> Durable
//!               +---> Failed
//! ```
//!
//! A stop that fails over to a mirror takes a save from any other state to `Durable`, and those
//! before it to `Superseded`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::FutureExt;
use serde::Serialize;
use shardmill_store::{Error, ErrorKind, Result, block_on};
use tokio::sync::{SetOnce, watch};

use super::overlap::CopyWatch;
use crate::format::Attempt;

/// A durable save, as one rank saw it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Saved {
    /// The checkpoint's id.
    pub id: String,
    /// Its step.
    pub step: u64,
    /// The size of this rank's share of the tensors.
    pub bytes: u64,
    /// What this rank wrote of them, after compression and sharing.
    pub bytes_written: u64,
    /// From the call of `save` until the commit.
    pub seconds: f64,
}

/// How far a save has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stage {
    /// It is only in memory.
    Pending,
    /// This rank's part is in its tier, such as the local disk, and would outlive the process.
    Local,
    /// It is committed.
    Durable,
    /// A newer save has taken its place, and it will not be committed.
    Superseded,
    /// It has failed.
    Failed,
}

/// Where a save stands. Callers see it as a [`Stage`].
#[derive(Clone, PartialEq)]
pub(super) enum SaveState {
    /// It waits for the saves before it.
    Queued,
    /// It may not begin while the ranks decide whether to supersede it.
    Held,
    Uploading,
    /// It will get the outcome of the next save that is not superseded.
    Superseded {
        outcome: Option<Result<Saved>>,
    },
    Durable(Saved),
    Failed(Error),
}

impl SaveState {
    fn outcome(&self) -> Option<Result<Saved>> {
        match self {
            Self::Queued | Self::Held | Self::Uploading => None,
            Self::Superseded { outcome } => outcome.clone(),
            Self::Durable(saved) => Some(Ok(saved.clone())),
            Self::Failed(error) => Some(Err(error.clone())),
        }
    }

    fn is_superseded(&self) -> bool {
        matches!(self, Self::Superseded { .. })
    }

    /// Takes `outcome` in place of any that it has.
    fn end(&mut self, outcome: Result<Saved>) {
        *self = match outcome {
            _ if self.is_superseded() => Self::Superseded { outcome: Some(outcome) },
            Ok(saved) => Self::Durable(saved),
            Err(error) => Self::Failed(error),
        }
    }
}

/// Whose state a save holds, and where it is going.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Save,
    /// It stays in the tiers, and so stays `Queued`.
    Snapshot,
    /// It is a dead job's, so its failure is none of this one's.
    Recovery,
}

/// A save's state, and the events that happen beside it, each at most once.
struct Shared {
    attempt: Attempt,
    purpose: Purpose,
    start: Instant,
    state: watch::Sender<SaveState>,
    milestone: AtomicBool,
    /// Whether a caller has been given the outcome.
    told: AtomicBool,
    excused: AtomicBool,
    /// Whether this rank has done its part, and waits for another's.
    awaits_ranks: AtomicBool,
    /// The caller's memory is no longer read.
    copied: SetOnce<()>,
    /// Whether this rank's part got into the tier.
    spooled: SetOnce<bool>,
    /// How long that part took to reach its peers too, if it did.
    replicated: SetOnce<Option<Duration>>,
    /// The job is stopping, and has a newer save.
    cancelled: SetOnce<()>,
    /// Why the ranks have given the save up.
    given_up: SetOnce<Error>,
    /// The clean-up after the outcome is over too.
    finished: SetOnce<()>,
}

/// A save that is under way, or over. Its methods are local.
#[derive(Clone)]
pub struct Saving {
    shared: Arc<Shared>,
    blocked: Duration,
    waited: Duration,
}

impl Saving {
    /// A save whose call began at `start`. It needs a [`Copier`] and a [`Spooler`] to be dropped.
    pub(super) fn new(attempt: &Attempt, purpose: Purpose, start: Instant) -> Self {
        let shared = Shared {
            attempt: attempt.clone(),
            purpose,
            start,
            state: watch::Sender::new(SaveState::Queued),
            milestone: false.into(),
            told: false.into(),
            excused: false.into(),
            awaits_ranks: false.into(),
            copied: SetOnce::new(),
            spooled: SetOnce::new(),
            replicated: SetOnce::new(),
            cancelled: SetOnce::new(),
            given_up: SetOnce::new(),
            finished: SetOnce::new(),
        };
        Self { shared: Arc::new(shared), blocked: Duration::ZERO, waited: Duration::ZERO }
    }

    /// A save that is whole in the tier already.
    pub(super) fn from_tier(attempt: &Attempt, purpose: Purpose) -> Spooler {
        let spooler = Spooler(Self::new(attempt, purpose, Instant::now()));
        drop(Copier { saving: spooler.0.clone(), watch: None });
        spooler.spooled(true);
        spooler
    }

    /// The step being saved.
    pub fn step(&self) -> u64 {
        self.shared.attempt.step
    }

    /// How long `save` took to return.
    pub fn blocked(&self) -> Duration {
        self.blocked
    }

    /// How much of that it spent waiting for a free buffer.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.shared.state.borrow().outcome().is_some()
    }

    /// How far it has come.
    pub fn stage(&self) -> Stage {
        match *self.shared.state.borrow() {
            SaveState::Superseded { .. } => Stage::Superseded,
            SaveState::Durable(_) => Stage::Durable,
            SaveState::Failed(_) => Stage::Failed,
            _ if self.is_spooled() == Some(true) => Stage::Local,
            _ => Stage::Pending,
        }
    }

    /// Waits until this rank's part is on the local disk. If it does not get there, this waits as
    /// [`wait`](Self::wait) does.
    pub fn wait_local(&self) -> Result<()> {
        if block_on(self.spooled().map(Ok))? { Ok(()) } else { self.wait().map(drop) }
    }

    /// Waits until the checkpoint is committed and durable, or has failed. A superseded save has
    /// the outcome of the one that took its place, whose step is then given.
    pub fn wait(&self) -> Result<Saved> {
        let outcome = block_on(self.outcome().map(Ok))?;
        self.shared.told.store(true, Relaxed);
        outcome
    }

    /// Waits until all of the state's memory may change, [`Data::Later`](crate::Data) included.
    pub fn wait_copied(&self) -> Result<()> {
        block_on(self.shared.copied.wait().map(|&()| Ok(())))
    }

    pub(super) fn counter(&self) -> u64 {
        self.shared.attempt.counter
    }

    pub(super) fn attempt(&self) -> &Attempt {
        &self.shared.attempt
    }

    /// Since the call of `save`.
    pub(super) fn age(&self) -> Duration {
        self.shared.start.elapsed()
    }

    pub(super) fn returned(&mut self, waited: Duration) {
        self.blocked = self.age();
        self.waited = waited;
    }

    async fn until<T>(&self, ready: impl Fn(&SaveState) -> Option<T>) -> T {
        let mut state = self.shared.state.subscribe();
        loop {
            if let Some(value) = ready(&state.borrow_and_update()) {
                return value;
            }
            // `self` holds the sender, so the channel is never closed.
            drop(state.changed().await);
        }
    }

    pub(super) async fn outcome(&self) -> Result<Saved> {
        self.until(SaveState::outcome).await
    }

    pub(super) fn set_awaits_ranks(&self, awaits: bool) {
        self.shared.awaits_ranks.store(awaits, Relaxed);
    }

    /// Whether it waits for nothing but storage.
    pub(super) fn is_uploading(&self) -> bool {
        *self.shared.state.borrow() == SaveState::Uploading
            && self.shared.copied.initialized()
            && !self.shared.awaits_ranks.load(Relaxed)
    }

    pub(super) fn is_queued(&self) -> bool {
        *self.shared.state.borrow() == SaveState::Queued
    }

    /// Changes its state if that is `from`, and says whether it did.
    pub(super) fn transition(&self, from: &SaveState, to: SaveState) -> bool {
        self.shared.state.send_if_modified(|state| {
            let applies = state == from;
            if applies {
                *state = to;
            }
            applies
        })
    }

    /// Waits for its turn after `previous`. It gives false if it is superseded first.
    pub(super) async fn begin(&self, previous: Option<&Self>) -> bool {
        let turn = async {
            if let Some(previous) = previous {
                previous.finished().await;
            }
            let released = |state: &SaveState| {
                (*state != SaveState::Held).then(|| *state == SaveState::Queued)
            };
            while !self.transition(&SaveState::Queued, SaveState::Uploading)
                && self.until(released).await
            {}
        };
        tokio::select! {
            () = self.until(|state| state.is_superseded().then_some(())) => false,
            () = turn => self.stage() != Stage::Superseded,
        }
    }

    /// Gives it the outcome of a save to a mirror, unless it is durable already.
    pub(super) fn fail_over(&self, saved: &Saved) {
        self.shared.state.send_modify(|state| match state.outcome() {
            Some(Ok(_)) => {}
            _ if saved.step == self.step() => state.end(Ok(saved.clone())),
            _ => *state = SaveState::Superseded { outcome: Some(Ok(saved.clone())) },
        });
    }

    pub(super) async fn finished(&self) {
        self.shared.finished.wait().await;
        self.shared.copied.wait().await;
    }

    pub(super) fn is_finished(&self) -> bool {
        self.shared.finished.initialized() && self.shared.copied.initialized()
    }

    pub(super) fn is_milestone(&self) -> bool {
        self.shared.milestone.load(Relaxed)
    }

    /// Keeps any newer save from taking its place.
    pub(super) fn make_milestone(&self) {
        self.shared.milestone.store(true, Relaxed);
    }

    /// Whether this rank's part got into the tier, if that is decided.
    pub(super) fn is_spooled(&self) -> Option<bool> {
        self.shared.spooled.get().copied()
    }

    pub(super) async fn spooled(&self) -> bool {
        *self.shared.spooled.wait().await
    }

    /// Whether it got to its peers too, if that is decided.
    pub(super) fn is_replicated(&self) -> Option<bool> {
        self.shared.replicated.get().map(Option::is_some)
    }

    pub(super) async fn replicated(&self) -> bool {
        self.shared.replicated.wait().await.is_some()
    }

    pub(super) fn replicated_after(&self) -> Option<Duration> {
        *self.shared.replicated.get()?
    }

    pub(super) fn is_snapshot(&self) -> bool {
        self.shared.purpose == Purpose::Snapshot
    }

    pub(super) fn is_recovery(&self) -> bool {
        self.shared.purpose == Purpose::Recovery
    }

    /// Asks it to make way for a newer save, unless it is about to be committed.
    pub(super) fn cancel(&self) {
        _ = self.shared.cancelled.set(());
    }

    pub(super) async fn cancelled(&self) {
        self.shared.cancelled.wait().await;
    }

    /// Notes that the caller has been told `error`, and stops any wait for other ranks.
    pub(super) fn give_up(&self, error: &Error) {
        self.shared.told.store(true, Relaxed);
        _ = self.shared.given_up.set(error.clone());
    }

    pub(super) async fn given_up(&self) -> Error {
        self.shared.given_up.wait().await.clone()
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.shared.state.borrow().outcome()?.err()
    }

    pub(super) fn is_lost(&self) -> bool {
        self.shared.given_up.initialized() || self.failure().is_some()
    }

    /// Keeps its failure from being raised by any call but its own `wait`.
    pub(super) fn dismiss(&self) {
        self.shared.told.store(true, Relaxed);
    }

    pub(super) fn excuse(&self) {
        self.shared.excused.store(true, Relaxed);
    }

    /// Whether it has failed in a way that a later save makes up for: its files vanished, or it was
    /// a dead job's.
    #[doc(hidden)]
    pub fn is_excused(&self) -> bool {
        self.shared.excused.load(Relaxed) || self.is_recovery() && self.failure().is_some()
    }

    pub(super) fn untold_failure(&self) -> Option<Error> {
        self.failure().filter(|_| !self.shared.told.load(Relaxed))
    }
}

/// Held while the state's memory may still be read.
pub(super) struct Copier {
    pub saving: Saving,
    pub watch: Option<Arc<CopyWatch>>,
}

impl Drop for Copier {
    fn drop(&mut self) {
        // The watch must take its last look before the next step may write.
        self.watch = None;
        _ = self.saving.shared.copied.set(());
    }
}

/// Held while a save may still get into the tier, or onto the peers.
pub(super) struct Spooler(pub Saving);

impl Spooler {
    pub(super) fn spooled(&self, is_whole: bool) {
        _ = self.0.shared.spooled.set(is_whole);
    }

    pub(super) fn replicated(self) {
        _ = self.0.shared.replicated.set(Some(self.0.age()));
    }
}

impl Drop for Spooler {
    fn drop(&mut self) {
        self.spooled(false);
        _ = self.0.shared.replicated.set(None);
    }
}

/// The upload's end of a [`Saving`]. Dropping it finishes the save, so no waiter can hang.
pub(super) struct Reporter {
    pub saving: Saving,
    /// Those who get its outcome: the save itself, and the ones that it has superseded.
    pub waiters: Vec<Saving>,
}

impl Reporter {
    pub(super) fn new(saving: &Saving) -> Self {
        Self { saving: saving.clone(), waiters: vec![saving.clone()] }
    }

    /// Gives up the waiters, for the next save to answer. Its failure is told only once.
    pub(super) fn supersede(&mut self) -> Vec<Saving> {
        self.saving.shared.told.store(true, Relaxed);
        self.saving.transition(&SaveState::Uploading, SaveState::Superseded { outcome: None });
        std::mem::take(&mut self.waiters)
    }

    pub(super) fn report(&mut self, outcome: Result<Saved>) {
        let outcome = outcome.map_err(|error| match self.saving.shared.given_up.get() {
            Some(cause) => cause.clone(),
            None => error.context(format!("the save of step {} failed", self.saving.step())),
        });
        for waiter in self.waiters.drain(..) {
            waiter.shared.state.send_modify(|state| {
                if state.outcome().is_none() {
                    state.end(outcome.clone());
                }
            });
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.report(Err(Error::new(ErrorKind::Interrupted, "its thread stopped")));
        _ = self.saving.shared.finished.set(());
    }
}
