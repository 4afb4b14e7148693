//! Ending a rank that has been told to stop, and is stuck in a collective.
//!
//! Such a rank never gets to its last save, and its launcher cannot restart the job until it has
//! left. But it may only be waiting for a rank that validates, or whose storage is slow, and leaving
//! would then lose that save. So ranks that are still working leave marks in the store, and a stuck
//! rank leaves once no new mark has come for a while. Rank 0 also leaves one whenever all ranks are
//! alive and seem to be in a long call of another kind.

use std::{
    mem::replace,
    sync::mpsc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use shardmill_loader::is_waiting_for_a_batch;
use shardmill_store::{Bytes, block_on};

use super::{
    clock::Heartbeat,
    control::{forget_stop, is_told_to_stop},
    liveness::Liveness,
    watchdog::{POLL, Watchdog, phase_of},
};
use crate::ledger::{self, Phase, now};

/// A rank is stuck once nothing has moved for so many steps' time, and this margin.
const STEPS: u32 = 3;
const MARGIN: Duration = Duration::from_secs(10);
/// A step is late once it has taken this much longer than is usual.
const LATE: Duration = Duration::from_secs(2);
/// How often a rank marks, or looks for marks. Large jobs take a second for every thousand ranks.
const PERIOD: Duration = Duration::from_secs(1);
/// The file by which a stuck rank asks for marks from ranks that may have had no signal.
const ASKED: &str = "asked";

/// Watches until the sender of `released` is dropped.
pub(super) fn watch(watchdog: &Watchdog, released: &mpsc::Receiver<()>) {
    let for_all_ranks = Duration::from_millis(watchdog.hosts.len() as u64);
    let period = PERIOD.max(for_all_ranks);
    let marks = Marks { watchdog, folder: ledger::path(watchdog.job, "hang-stop"), period };
    let mut steps = StepTime { step: 0, began: Instant::now(), usual: Duration::ZERO };
    let (mut moved, mut looked, mut seen) = (Instant::now(), Instant::now(), 0);
    let mut last = *watchdog.heartbeat.lock();
    let is_watching = |pause| released.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout);
    while is_watching(POLL) {
        let heartbeat = *watchdog.heartbeat.lock();
        steps.observe(heartbeat.step);
        let is_told = is_told_to_stop();
        // A rank on its own is in no collective.
        let is_watched = !heartbeat.is_unwatched && watchdog.hosts.len() > 1;
        let is_late = is_watched && steps.began.elapsed() > steps.usual + LATE;
        if !is_told || !is_late {
            moved = Instant::now();
        }
        // Every long validation is late, so most ranks look less often until a stop is known.
        let is_alert = is_told || seen > 0 || watchdog.rank == 0;
        let pause = if is_alert { period } else { period.max(for_all_ranks * 4) };
        if !is_late || looked.elapsed() < pause {
            continue;
        }
        // A store that hangs keeps this rank waiting, as it does the ranks that would mark.
        let count = marks.count();
        if count > seen {
            (moved, seen) = (Instant::now(), count);
        }
        if replace(&mut last, heartbeat) != heartbeat || is_working(watchdog, &heartbeat) {
            if is_told || count > 0 {
                marks.leave();
            }
            moved = Instant::now();
        } else if count > 0 {
            // Each mark begins a new check, so that a rank which dies later is missed too.
            let liveness = Liveness::measure(watchdog, &heartbeat);
            if block_on(liveness.answer(watchdog, count)) == Ok(true) {
                marks.leave();
            }
        } else if is_told {
            marks.create(ASKED);
        }
        let limit = steps.usual * STEPS + MARGIN.max(period * 8);
        let is_same = || is_watching(Duration::ZERO) && *watchdog.heartbeat.lock() == heartbeat;
        if is_told && moved.elapsed() > limit && marks.count() <= seen && is_same() {
            let (phase, step) = (phase_of(heartbeat.phase), heartbeat.step);
            watchdog.give_up(&format!(
                "was told to stop, and is stuck in the {phase} phase of step {step}; it exits \
                 without saving"
            ));
        }
        looked = Instant::now();
    }
    forget_stop();
}

/// Whether this rank does anything that may yet lead to a checkpoint.
fn is_working(watchdog: &Watchdog, heartbeat: &Heartbeat) -> bool {
    let has_run = || watchdog.stacks.as_ref().is_none_or(|process| process.has_run());
    // Waits for storage have timeouts of their own.
    let is_saving = heartbeat.phase == Phase::Save && !heartbeat.waiting;
    is_saving || is_waiting_for_a_batch() || watchdog.saves.is_uploading() || has_run()
}

struct Marks<'a> {
    watchdog: &'a Watchdog,
    folder: String,
    period: Duration,
}

impl Marks<'_> {
    /// Ranks that mark in the same period share a file.
    fn leave(&self) {
        self.create(&(now() / self.period.as_millis() as u64).to_string());
    }

    fn create(&self, name: &str) {
        let path = format!("{}/{name}", self.folder);
        drop(block_on(self.watchdog.store.create(&path, Bytes::new()).map(Ok)));
    }

    fn count(&self) -> usize {
        block_on(self.watchdog.store.list(&self.folder)).map_or(0, |files| files.len())
    }
}

/// The length of a step, in which a long one counts for the next few.
struct StepTime {
    step: u64,
    began: Instant,
    usual: Duration,
}

impl StepTime {
    fn observe(&mut self, step: u64) {
        if step != self.step {
            self.usual = self.began.elapsed().max(self.usual * 3 / 4);
            (self.step, self.began) = (step, Instant::now());
        }
    }
}
