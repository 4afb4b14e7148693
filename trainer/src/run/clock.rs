//! A rank's time, each moment of which belongs to one phase.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::ledger::{Phase, Times};

/// Where a rank is. The watchdog reads it from its own thread.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Pulse {
    pub step: u64,
    pub phase: Phase,
    pub since: Instant,
    /// Whether it is in one of the supervisor's own exchanges.
    pub waiting: bool,
    /// How many of those it has been through, which all ranks count alike.
    pub exchanges: u64,
    /// Whether all ranks are loading or draining, which storage's own deadlines bound.
    pub excused: bool,
}

pub(super) struct Clock {
    pub pulse: Arc<Mutex<Pulse>>,
    began: Instant,
    lap: Times,
}

impl Clock {
    /// For a job that has been starting for `age`.
    pub fn new(age: Duration) -> Self {
        let since = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let (step, phase, exchanges) = (0, Phase::Start, 0);
        let pulse = Pulse { step, phase, since, waiting: false, exchanges, excused: true };
        Self { pulse: Arc::new(pulse.into()), began: since, lap: Times::default() }
    }

    /// In seconds.
    pub fn age(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// Gives the phase that ends.
    pub fn enter(&mut self, phase: Phase) -> Phase {
        let mut pulse = self.pulse.lock();
        let spent = pulse.since.elapsed().as_micros() as u64;
        // What is left of a microsecond goes to the next phase.
        pulse.since += Duration::from_micros(spent);
        *self.lap.of(pulse.phase) += spent;
        std::mem::replace(&mut pulse.phase, phase)
    }

    /// The phases of this lap that have ended.
    pub fn so_far(&self) -> &Times {
        &self.lap
    }

    /// The time since the last lap. The next begins with supervision.
    pub fn lap(&mut self) -> Times {
        self.enter(Phase::Supervision);
        std::mem::take(&mut self.lap)
    }
}
