//! A rank's time, each moment of which belongs to one phase.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::ledger::{Phase, PhaseTimes};

/// Where a rank is. The watchdog reads it from its own thread.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Heartbeat {
    pub step: u64,
    pub phase: Phase,
    pub since: Instant,
    /// Whether it is in one of the supervisor's own exchanges.
    pub waiting: bool,
    /// How many of those it has been through, which all ranks count alike.
    pub exchanges: u64,
    /// Whether all ranks are loading or waiting for a save, which only storage's timeouts bound.
    pub is_unwatched: bool,
}

pub(super) struct Clock {
    pub heartbeat: Arc<Mutex<Heartbeat>>,
    began: Instant,
    /// The phases of this lap that have ended.
    pub lap: PhaseTimes,
    /// How long the last exchange took on this rank.
    pub last_exchange: Duration,
}

impl Clock {
    /// For a job that has been starting for `age`.
    pub fn new(age: Duration) -> Self {
        let since = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let heartbeat = Heartbeat {
            step: 0,
            phase: Phase::Start,
            since,
            waiting: false,
            exchanges: 0,
            is_unwatched: true,
        };
        let heartbeat = Arc::new(heartbeat.into());
        Self { heartbeat, began: since, lap: PhaseTimes::default(), last_exchange: Duration::ZERO }
    }

    /// The seconds since the job began.
    pub fn age(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// Begins a phase, and gives the one that ends.
    pub fn enter(&mut self, phase: Phase) -> Phase {
        let mut heartbeat = self.heartbeat.lock();
        let spent = heartbeat.since.elapsed().as_micros() as u64;
        // What is left of a microsecond goes to the next phase.
        heartbeat.since += Duration::from_micros(spent);
        *self.lap.of(heartbeat.phase) += spent;
        std::mem::replace(&mut heartbeat.phase, phase)
    }

    /// Begins a phase that the watchdog leaves alone, as it does all others until the next step.
    pub fn enter_unwatched(&mut self, phase: Phase) {
        self.enter(phase);
        self.heartbeat.lock().is_unwatched = true;
    }

    /// Begins a step, with the wait for its batch.
    pub fn begin_step(&mut self, step: u64) {
        self.enter(Phase::Data);
        let mut heartbeat = self.heartbeat.lock();
        heartbeat.step = step;
        heartbeat.is_unwatched = false;
    }

    /// Times a collective, and shows the watchdog that this rank is waiting for the others.
    pub fn exchange<T>(&mut self, collective: impl FnOnce() -> T) -> T {
        let phase = self.phase();
        // Waiting for other ranks to start or to save is a part of that.
        self.enter(if phase == Phase::Data { Phase::Supervision } else { phase });
        self.heartbeat.lock().waiting = true;
        let start = Instant::now();
        let outcome = collective();
        self.last_exchange = start.elapsed();
        self.enter(phase);
        let mut heartbeat = self.heartbeat.lock();
        heartbeat.waiting = false;
        heartbeat.exchanges += 1;
        outcome
    }

    /// Counts `time` of this lap as phase `to` and not as `from`.
    pub fn shift(&mut self, time: Duration, from: Phase, to: Phase) {
        self.enter(self.phase());
        let micros = (time.as_micros() as u64).min(*self.lap.of(from));
        *self.lap.of(from) -= micros;
        *self.lap.of(to) += micros;
    }

    fn phase(&self) -> Phase {
        self.heartbeat.lock().phase
    }

    /// The time since the last lap. The next begins with supervision.
    pub fn lap(&mut self) -> PhaseTimes {
        self.enter(Phase::Supervision);
        std::mem::take(&mut self.lap)
    }
}
