//! The handle on a save that is under way.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde::Serialize;
use shardmill_store::{Error, ErrorKind, Result, block_on};
use tokio::sync::watch;

use super::CopyWatch;
use crate::description::Attempt;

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
    /// This rank's part is on the local disk, and would outlive the process.
    Local,
    /// It is committed.
    Durable,
    /// A newer save has taken its place, and it will not be committed.
    Superseded,
    /// It has failed.
    Failed,
}

/// Where a save stands in the queue for the store.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Turn {
    #[default]
    Waiting,
    /// It may not begin while the ranks decide whether to supersede it.
    Held,
    Begun,
    Superseded,
}

#[derive(Default)]
struct Progress {
    copied: bool,
    /// Whether it got onto the local disk, once that is decided.
    local: Option<bool>,
    turn: Turn,
    /// The job is stopping, and has a newer save.
    overtaken: bool,
    /// Why the ranks have given the save up.
    given_up: Option<Error>,
    outcome: Option<Result<Saved>>,
    /// The clean-up after the outcome is over too.
    finished: bool,
}

struct Shared {
    step: u64,
    counter: u64,
    milestone: AtomicBool,
    start: Instant,
    progress: watch::Sender<Progress>,
    /// Whether a caller has been given the outcome.
    told: AtomicBool,
}

/// A save that is under way, or over. Its methods are local.
#[derive(Clone)]
pub struct Saving {
    shared: Arc<Shared>,
    blocked: Duration,
    waited: Duration,
}

impl Saving {
    pub(super) fn new(attempt: &Attempt, milestone: bool, start: Instant) -> (Self, Reporter) {
        let (step, counter, told) = (attempt.step, attempt.counter, false.into());
        let progress = watch::Sender::new(Progress { local: Some(false), ..Progress::default() });
        let milestone = milestone.into();
        let shared = Arc::new(Shared { step, counter, milestone, start, progress, told });
        let saving = Self { shared, blocked: Duration::ZERO, waited: Duration::ZERO };
        (saving.clone(), Reporter { waiters: vec![saving.clone()], saving })
    }

    /// The step being saved.
    pub fn step(&self) -> u64 {
        self.shared.step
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
        self.shared.progress.borrow().outcome.is_some()
    }

    /// How far it has come.
    pub fn stage(&self) -> Stage {
        let progress = self.shared.progress.borrow();
        match &progress.outcome {
            _ if progress.turn == Turn::Superseded => Stage::Superseded,
            Some(Ok(_)) => Stage::Durable,
            Some(Err(_)) => Stage::Failed,
            None if progress.local == Some(true) => Stage::Local,
            None => Stage::Pending,
        }
    }

    /// Waits until this rank's part is on the local disk. If it does not get there, this waits as
    /// [`wait`](Self::wait) does.
    pub fn wait_local(&self) -> Result<()> {
        if block_on(async { Ok(self.spooled().await) })? { Ok(()) } else { self.wait().map(drop) }
    }

    /// Waits until the checkpoint is committed and durable, or has failed. A superseded save has
    /// the outcome of the one that took its place, whose step is then given.
    pub fn wait(&self) -> Result<Saved> {
        let outcome = block_on(async { Ok(self.outcome().await) })?;
        self.shared.told.store(true, Relaxed);
        outcome
    }

    /// Waits until all of the state's memory may change, [`Data::Later`](crate::Data) included.
    pub fn wait_copied(&self) -> Result<()> {
        block_on(async {
            self.until(|progress| progress.copied.then_some(())).await;
            Ok(())
        })
    }

    async fn until<T>(&self, ready: impl Fn(&Progress) -> Option<T>) -> T {
        let mut progress = self.shared.progress.subscribe();
        loop {
            if let Some(value) = ready(&progress.borrow_and_update()) {
                return value;
            }
            // `self` holds the sender, so the channel is never closed.
            drop(progress.changed().await);
        }
    }

    pub(super) async fn outcome(&self) -> Result<Saved> {
        self.until(|progress| progress.outcome.clone()).await
    }

    /// Gives it the outcome of a save to a mirror, unless it is durable already.
    pub(super) fn shelter(&self, twin: &Saved) {
        self.shared.progress.send_modify(|progress| {
            if !matches!(progress.outcome, Some(Ok(_))) {
                progress.outcome = Some(Ok(twin.clone()));
                progress.turn =
                    if twin.step == self.step() { progress.turn } else { Turn::Superseded };
            }
        });
    }

    pub(super) async fn finished(&self) {
        self.until(|progress| (progress.finished && progress.copied).then_some(())).await;
    }

    pub(super) fn is_finished(&self) -> bool {
        let progress = self.shared.progress.borrow();
        progress.finished && progress.copied
    }

    pub(super) fn counter(&self) -> u64 {
        self.shared.counter
    }

    pub(super) fn is_lost(&self) -> bool {
        let progress = self.shared.progress.borrow();
        progress.given_up.is_some() || matches!(progress.outcome, Some(Err(_)))
    }

    pub(super) fn is_milestone(&self) -> bool {
        self.shared.milestone.load(Relaxed)
    }

    /// Keeps any newer save from taking its place.
    pub(super) fn make_milestone(&self) {
        self.shared.milestone.store(true, Relaxed);
    }

    /// Since the call of `save`.
    pub(super) fn age(&self) -> Duration {
        self.shared.start.elapsed()
    }

    /// Whether it is on the local disk, if that is decided.
    pub(super) fn local(&self) -> Option<bool> {
        self.shared.progress.borrow().local
    }

    pub(super) async fn spooled(&self) -> bool {
        self.until(|progress| progress.local).await
    }

    pub(super) fn spooler(&self) -> Spooler {
        self.shared.progress.send_modify(|progress| progress.local = None);
        Spooler { saving: self.clone(), whole: false }
    }

    pub(super) fn turn(&self) -> Turn {
        self.shared.progress.borrow().turn
    }

    /// Changes its turn, and says so, if that is `from`.
    pub(super) fn pass(&self, from: Turn, to: Turn) -> bool {
        self.shared.progress.send_if_modified(|progress| {
            let passes = progress.turn == from;
            progress.turn = if passes { to } else { progress.turn };
            passes
        })
    }

    /// Waits until it has begun, or has been superseded, which gives false.
    pub(super) async fn begin(&self, previous: Option<&Saving>) -> bool {
        let superseded = self.until(|progress| (progress.turn == Turn::Superseded).then_some(()));
        let begin = async {
            if let Some(previous) = previous {
                previous.finished().await;
            }
            while !self.pass(Turn::Waiting, Turn::Begun) {
                self.until(|progress| (progress.turn == Turn::Waiting).then_some(())).await;
            }
        };
        tokio::select! {
            () = superseded => false,
            () = begin => true,
        }
    }

    /// Asks it to make way for a newer save, unless it is about to be committed.
    pub(super) fn overtake(&self) {
        self.shared.progress.send_modify(|progress| progress.overtaken = true);
    }

    pub(super) async fn overtaken(&self) {
        self.until(|progress| progress.overtaken.then_some(())).await;
    }

    pub(super) fn untold_failure(&self) -> Option<Error> {
        let failure = self.shared.progress.borrow().outcome.clone()?.err();
        failure.filter(|_| !self.shared.told.load(Relaxed))
    }

    /// Notes that the caller has been told `error`, and stops any wait for other ranks.
    pub(super) fn give_up(&self, error: &Error) {
        self.shared.told.store(true, Relaxed);
        self.shared.progress.send_modify(|progress| progress.given_up = Some(error.clone()));
    }

    pub(super) fn returned(&mut self, waited: Duration) {
        (self.blocked, self.waited) = (self.shared.start.elapsed(), waited);
    }

    pub(super) fn copier(&self, watch: Option<Arc<CopyWatch>>) -> Copier {
        Copier { shared: Arc::clone(&self.shared), watch }
    }
}

/// Held while the state's memory may still be read.
pub(super) struct Copier {
    shared: Arc<Shared>,
    watch: Option<Arc<CopyWatch>>,
}

impl Drop for Copier {
    fn drop(&mut self) {
        // The watch must take its last look before the next step may write.
        self.watch = None;
        self.shared.progress.send_modify(|progress| progress.copied = true);
    }
}

/// Held while a save is being written to the local disk.
pub(super) struct Spooler {
    saving: Saving,
    whole: bool,
}

impl Spooler {
    pub(super) fn succeed(mut self) {
        self.whole = true;
    }
}

impl Drop for Spooler {
    fn drop(&mut self) {
        self.saving.shared.progress.send_modify(|progress| progress.local = Some(self.whole));
    }
}

/// The background's end of a [`Saving`]. Dropping it finishes the save, so no waiter can hang.
pub(super) struct Reporter {
    pub saving: Saving,
    /// Those who get its outcome: the save itself, and the ones that it has superseded.
    pub waiters: Vec<Saving>,
}

impl Reporter {
    pub(super) async fn given_up(&self) -> Error {
        self.saving.until(|progress| progress.given_up.clone()).await
    }

    /// Gives up the waiters, for the next save to answer. Its failure is told only once.
    pub(super) fn supersede(&mut self) -> Vec<Saving> {
        self.saving.shared.told.store(true, Relaxed);
        self.saving.shared.progress.send_modify(|progress| progress.turn = Turn::Superseded);
        std::mem::take(&mut self.waiters)
    }

    pub(super) fn report(&mut self, outcome: Result<Saved>) {
        let step = self.saving.step();
        let cause = self.saving.shared.progress.borrow().given_up.clone();
        let failed = |error: Error| error.context(format!("the save of step {step} failed"));
        let outcome = outcome.map_err(|error| cause.unwrap_or_else(|| failed(error)));
        for waiter in self.waiters.drain(..) {
            waiter
                .shared
                .progress
                .send_modify(|progress| _ = progress.outcome.get_or_insert(outcome.clone()));
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.report(Err(Error::new(ErrorKind::Interrupted, "its thread stopped")));
        self.saving.shared.progress.send_modify(|progress| progress.finished = true);
    }
}
