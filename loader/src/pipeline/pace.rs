//! How long the caller takes over a step, not counting its waits for data.

use std::time::Duration;

/// A window closes once it has both of these.
const WINDOW_STEPS: u32 = 32;
const WINDOW_TIME: Duration = Duration::from_secs(2);
/// Less time than this says nothing.
const LEAST_TIME: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Pace {
    open: Window,
    closed: Window,
}

#[derive(Clone, Copy, Default)]
struct Window {
    steps: u32,
    time: Duration,
    longest: Duration,
}

impl Pace {
    pub fn add(&mut self, step: Duration) {
        if self.open.steps >= WINDOW_STEPS && self.open.time >= WINDOW_TIME {
            self.closed = std::mem::take(&mut self.open);
        }
        let Window { steps, time, longest } = self.open;
        self.open = Window { steps: steps + 1, time: time + step, longest: longest.max(step) };
    }

    /// The mean of the recent steps. The longest of each window is left out: it may have compiled
    /// or evaluated the model, and says nothing of how fast data will be needed.
    pub fn step_time(&self) -> Option<Duration> {
        let windows = [self.open, self.closed];
        let time: Duration = windows.iter().map(|window| window.time - window.longest).sum();
        let steps: u32 = windows.iter().map(|window| window.steps.saturating_sub(1)).sum();
        (time >= LEAST_TIME).then(|| time / steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(millis: impl IntoIterator<Item = u64>) -> Option<u128> {
        let mut pace = Pace::default();
        millis.into_iter().for_each(|step| pace.add(Duration::from_millis(step)));
        pace.step_time().map(|time| time.as_millis())
    }

    #[test]
    fn it_passes_over_pauses_averages_bursts_and_follows_a_change() {
        assert_eq!(after([60_000]), None);
        assert_eq!(after([60_000, 200]), Some(200));
        assert_eq!(after((0..70).map(|n| if n == 50 { 300_000 } else { 200 })), Some(200));
        let bursts = after((0..64).map(|n| if n % 4 == 0 { 800 } else { 0 })).unwrap();
        assert!((150..=200).contains(&bursts), "{bursts}");
        assert_eq!(after([vec![200; 1000], vec![900; 64]].concat()), Some(900));
    }
}
