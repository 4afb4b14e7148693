//! What a back end may know of the attempt that it serves, and how it reports progress.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use super::{Caller, link::Room};

/// Follows the work onto other threads, and lasts until its last system call returns.
#[derive(Clone)]
pub(crate) struct Attempt {
    pub(super) caller: Caller,
    pub(super) signs: Arc<Signs>,
    pub(super) repeat: bool,
    pub(super) _room: Option<Arc<Room>>,
}

#[derive(Default)]
pub(super) struct Signs {
    pub beats: AtomicU64,
    pub abandoned: AtomicBool,
    /// The back end guards each request of this write itself.
    pub delegated: AtomicBool,
}

/// Marks an attempt as abandoned once nobody waits for it.
#[derive(Default)]
pub(super) struct Interest(pub Arc<Signs>);

impl Drop for Interest {
    fn drop(&mut self) {
        self.0.abandoned.store(true, Relaxed);
    }
}

tokio::task_local! {
    static ATTEMPT: Attempt;
}

impl Attempt {
    pub(super) fn run<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        ATTEMPT.scope(self, work)
    }

    pub(super) fn is_under_way() -> bool {
        ATTEMPT.try_with(|_| ()).is_ok()
    }

    pub fn current() -> Option<Self> {
        ATTEMPT.try_with(Self::clone).ok()
    }

    /// Makes `work` a part of the current attempt, on whichever thread it runs.
    pub fn carry<T, F: FnOnce() -> T>(work: F) -> impl FnOnce() -> T + use<T, F> {
        let attempt = Self::current();
        move || match attempt {
            Some(attempt) => ATTEMPT.sync_scope(attempt, work),
            None => work(),
        }
    }

    /// Reports progress, which puts off the deadline.
    pub fn beat() {
        let _ = ATTEMPT.try_with(|attempt| attempt.signs.beats.fetch_add(1, Relaxed));
    }

    /// Reports that a server is there, though it may have refused.
    pub fn answered() {
        let _ = ATTEMPT.try_with(|attempt| attempt.caller.guard.contact.answered());
    }

    /// Whether an earlier attempt hung, failed or read wrong bytes, so that caches are suspect.
    pub fn is_repeat() -> bool {
        ATTEMPT.try_with(|attempt| attempt.repeat).unwrap_or(false)
    }

    /// Whether nobody waits for the result any more, so that nothing more may be changed.
    pub fn is_abandoned() -> bool {
        ATTEMPT.try_with(|attempt| attempt.signs.abandoned.load(Relaxed)).unwrap_or(false)
    }

    /// For a writer whose requests can each be repeated: it takes over from the guard, and makes
    /// them through the caller that this gives.
    pub fn delegate() -> Caller {
        let take_over = |attempt: &Self| {
            attempt.signs.delegated.store(true, Relaxed);
            attempt.caller.clone()
        };
        ATTEMPT.try_with(take_over).unwrap_or_else(|_| Caller::standalone())
    }
}
