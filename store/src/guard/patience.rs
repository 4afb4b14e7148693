//! When to try again, when to warn and when to give up. `docs/storage.md` states these numbers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Caller, Operation, Priority};
use crate::{Error, ErrorKind, Result};

/// How long a call may go without progress, unless its store was given another timeout.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// A location that has never answered is more likely mistyped than down.
const FIRST_CONTACT: Duration = Duration::from_secs(30);
const FIRST_CONTACT_FAILURES: u32 = 8;
/// After a deadline has passed, the calls that clean up must not each wait for another.
const WHILE_DOWN: Duration = Duration::from_secs(5);
const DOWN_FOR: Duration = Duration::from_secs(30);
/// A sync or an upload shows no progress until it ends, so it gets time for its bytes.
const UNSEEN_BYTES_A_SECOND: f64 = 2e6;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Short, since a longer one is how long training would stand still after an outage.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// One or two failures are routine, as when a server closes an idle connection.
const QUIET_FAILURES: u32 = 2;
const WARNING_PERIOD: Duration = Duration::from_secs(10);

/// What is known of whether a store is there.
#[derive(Default)]
pub(super) struct Contact {
    pub ever: Arc<AtomicBool>,
    times: Mutex<Times>,
}

#[derive(Default)]
struct Times {
    answered: Option<Instant>,
    /// When a call ran out of time, with no answer to any other since it began.
    down: Option<Instant>,
}

impl Contact {
    pub fn new(ever: Arc<AtomicBool>) -> Self {
        Self { ever, times: Mutex::default() }
    }

    pub fn answered(&self) {
        self.ever.store(true, Relaxed);
    }

    pub fn served(&self) {
        self.answered();
        *self.times.lock() = Times { answered: Some(Instant::now()), down: None };
    }
}

/// Lets one warning through in each period, and counts the others.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<(Option<Instant>, u64)>);

impl Warnings {
    pub fn warn(&self, message: impl FnOnce() -> String) {
        let mut state = self.0.lock();
        if state.0.is_some_and(|last| last.elapsed() < WARNING_PERIOD) {
            state.1 += 1;
            return;
        }
        let (_, unsaid) = std::mem::replace(&mut *state, (Some(Instant::now()), 0));
        drop(state);
        match unsaid {
            0 => log::warn!("{}", message()),
            _ => log::warn!("{} ({unsaid} more since the last warning)", message()),
        }
    }
}

/// One call's account of its attempts and its time.
pub(super) struct Patience<'a> {
    caller: &'a Caller,
    operation: Operation,
    url: &'a (dyn Fn() -> String + Sync),
    /// Bytes that the call moves without showing progress.
    pub unseen: u64,
    pub began: Instant,
    pub progressed: Instant,
    pub attempts: u32,
    failures: u32,
    /// When attempts began to fail, and how the last one did.
    failing: Option<(Instant, Error)>,
}

impl<'a> Patience<'a> {
    pub fn new(
        caller: &'a Caller,
        operation: Operation,
        url: &'a (dyn Fn() -> String + Sync),
    ) -> Self {
        let now = Instant::now();
        let (began, progressed) = (now, now);
        let (unseen, attempts, failures, failing) = (0, 0, 0, None);
        Self { caller, operation, url, unseen, began, progressed, attempts, failures, failing }
    }

    fn is_first_contact(&self) -> bool {
        // A rank's first word with a store may be an upload, long after rank 0 has found it.
        let upload =
            self.operation == Operation::Write && self.caller.priority == Priority::Background;
        !upload && !self.caller.guard.contact.ever.load(Relaxed)
    }

    /// How long the call may go without progress.
    pub fn limit(&self) -> Duration {
        let timeout = self.caller.timeout;
        let down = self.caller.guard.contact.times.lock().down;
        if down.is_some_and(|down| (down..down + DOWN_FOR).contains(&self.began)) {
            return timeout.min(WHILE_DOWN);
        }
        let timeout = if self.is_first_contact() { timeout.min(FIRST_CONTACT) } else { timeout };
        timeout + Duration::from_secs_f64(self.unseen as f64 / UNSEEN_BYTES_A_SECOND)
    }

    /// When to look for signs of progress next.
    pub fn next_look(&self) -> Instant {
        let limit = self.limit();
        (Instant::now() + (limit / 16).min(Duration::from_secs(1))).min(self.progressed + limit)
    }

    /// Fails once the deadline has passed.
    pub fn check(&self) -> Result<()> {
        if self.progressed.elapsed() >= self.limit() { Err(self.give_up()) } else { Ok(()) }
    }

    pub fn silence(&self) -> Error {
        let (verb, seconds) = (self.operation.verb(), self.progressed.elapsed().as_secs_f64());
        let message = format!("cannot {verb} {}: no answer for {seconds:.1} s", (self.url)());
        Error::new(ErrorKind::Unavailable, message)
    }

    /// Notes an attempt that has shown no progress for too long.
    pub fn stalled(&self) {
        self.caller.count(self.operation, |counts| counts.timeouts += 1);
        self.warn(&self.silence());
    }

    /// Notes a failure that may pass, and gives the pause before the next attempt.
    pub fn failed(&mut self, error: Error) -> Result<Duration> {
        self.failures += 1;
        if self.failures > QUIET_FAILURES {
            self.warn(&error);
        }
        let since = self.failing.take().map_or_else(Instant::now, |(since, _)| since);
        self.failing = Some((since, error));
        // Attempts that each make progress and then fail must end too.
        if since.elapsed() >= self.limit()
            || self.is_first_contact() && self.failures >= FIRST_CONTACT_FAILURES
        {
            return Err(self.give_up());
        }
        let pause = (FIRST_PAUSE * (1 << (self.failures - 1).min(8))).min(LONGEST_PAUSE);
        Ok(pause.mul_f64(0.5 + self.caller.guard.random.lock().f64()))
    }

    pub fn warn(&self, error: &Error) {
        self.caller.guard.warnings.warn(|| {
            let left = self.limit().saturating_sub(self.progressed.elapsed()).as_secs_f64();
            format!("{error}; trying for up to {left:.0} s more")
        });
    }

    fn give_up(&self) -> Error {
        let remedy = if self.is_first_contact() {
            "it has never answered, so check the location, the endpoint and the mount"
        } else {
            let mut times = self.caller.guard.contact.times.lock();
            let is_down = times.down.is_some_and(|down| down.elapsed() < DOWN_FOR);
            if !is_down && times.answered.is_none_or(|at| at <= self.progressed) {
                times.down = Some(Instant::now());
            }
            "check the storage, or raise storage_timeout"
        };
        let cause = self.failing.as_ref().map_or_else(|| self.silence(), |(_, last)| last.clone());
        let (attempts, spent) = (self.attempts, self.began.elapsed().as_secs_f64());
        let plural = if attempts == 1 { "" } else { "s" };
        let message = format!("{cause} ({attempts} attempt{plural} in {spent:.1} s); {remedy}");
        Error::new(ErrorKind::Unavailable, message)
    }
}
