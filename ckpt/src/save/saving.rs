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

#[derive(Default)]
struct Progress {
    copied: bool,
    /// Why the ranks have given the save up.
    given_up: Option<Error>,
    outcome: Option<Result<Saved>>,
    /// The clean-up after the outcome is over too.
    finished: bool,
}

struct Shared {
    step: u64,
    counter: u64,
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
    pub(super) fn new(attempt: &Attempt, start: Instant) -> (Self, Reporter) {
        let (step, counter) = (attempt.step, attempt.counter);
        let progress = watch::Sender::default();
        let shared = Arc::new(Shared { step, counter, start, progress, told: false.into() });
        let saving = Self { shared, blocked: Duration::ZERO, waited: Duration::ZERO };
        (saving.clone(), Reporter(saving))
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

    /// Waits until the checkpoint is committed and durable, or has failed.
    pub fn wait(&self) -> Result<Saved> {
        let outcome =
            block_on(async { Ok(self.until(|progress| progress.outcome.clone()).await) })?;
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

    pub(super) fn copier(&self) -> Copier {
        Copier(Arc::clone(&self.shared))
    }
}

/// Held while the state's memory may still be read.
pub(super) struct Copier(Arc<Shared>);

impl Drop for Copier {
    fn drop(&mut self) {
        self.0.progress.send_modify(|progress| progress.copied = true);
    }
}

/// The background's end of a [`Saving`]. Dropping it finishes the save, so no waiter can hang.
pub(super) struct Reporter(Saving);

impl Reporter {
    pub(super) fn seconds(&self) -> f64 {
        self.0.shared.start.elapsed().as_secs_f64()
    }

    pub(super) async fn given_up(&self) -> Error {
        self.0.until(|progress| progress.given_up.clone()).await
    }

    pub(super) fn report(&self, outcome: Result<Saved>) {
        let step = self.0.step();
        self.0.shared.progress.send_modify(|progress| {
            let failed = |error: Error| error.context(format!("the save of step {step} failed"));
            progress.outcome.get_or_insert_with(|| match (outcome, &progress.given_up) {
                (Err(_), Some(cause)) => Err(cause.clone()),
                (outcome, _) => outcome.map_err(failed),
            });
        });
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.report(Err(Error::new(ErrorKind::Interrupted, "its thread stopped")));
        self.0.shared.progress.send_modify(|progress| progress.finished = true);
    }
}
