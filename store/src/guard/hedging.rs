//! When a read has been slow enough to be worth sending twice.

use std::time::Duration;

use parking_lot::Mutex;

/// Each read earns this much of a hedge.
const BUDGET: f64 = 0.05;
const FIRST_CREDIT: f64 = 4.0;
const MOST_CREDIT: f64 = 32.0;
/// Below this, a delay is the scheduler's as often as the store's.
const SOONEST: Duration = Duration::from_millis(50);
/// For small reads, until enough of them have been seen.
const UNINFORMED: Duration = Duration::from_millis(500);
const SAMPLES: usize = 32;
/// Reads are compared with those of about their size. Larger ones are never hedged.
const SIZES: [u64; 3] = [512 << 10, 4 << 20, 32 << 20];

pub(super) struct Hedging(Mutex<State>);

struct State {
    credit: f64,
    classes: [Class; SIZES.len()],
}

#[derive(Default)]
struct Class {
    latencies: Vec<Duration>,
    delay: Option<Duration>,
}

fn class(bytes: u64) -> Option<usize> {
    SIZES.iter().position(|&most| bytes <= most)
}

impl Default for Hedging {
    fn default() -> Self {
        let mut classes: [Class; SIZES.len()] = Default::default();
        classes[0].delay = Some(UNINFORMED);
        Self(Mutex::new(State { credit: FIRST_CREDIT, classes }))
    }
}

impl Hedging {
    /// How long a read of `bytes` may show no progress before it is hedged.
    pub fn delay(&self, bytes: u64) -> Option<Duration> {
        self.0.lock().classes[class(bytes)?].delay
    }

    pub fn observe(&self, bytes: u64, latency: Duration) {
        let mut state = self.0.lock();
        state.credit = MOST_CREDIT.min(state.credit + BUDGET);
        let Some(class) = class(bytes).map(|at| &mut state.classes[at]) else { return };
        class.latencies.push(latency);
        if class.latencies.len() == SAMPLES {
            // The upper quartile, which the slow reads themselves do not move.
            let (_, usual, _) = class.latencies.select_nth_unstable(SAMPLES * 3 / 4);
            class.delay = Some(SOONEST.max(*usual * 4));
            class.latencies.clear();
        }
    }

    /// Takes one hedge out of the budget, if it has one.
    pub fn spend(&self) -> bool {
        let mut state = self.0.lock();
        let affordable = state.credit >= 1.0;
        state.credit -= f64::from(u8::from(affordable));
        affordable
    }
}
