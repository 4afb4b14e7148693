//! What a run that saves by the clock and keeps every checkpoint does to its store.

use shardmill_store::free_space;

use super::{Plan, Run};
use crate::advice::{size, span};

const DAY_SECONDS: f64 = 86_400.0;

impl Run {
    /// Warns at the start, and again if the measured cost of a save makes saves far rarer than that.
    pub(super) fn forecast(&mut self) {
        let options = &self.plan.checkpoints;
        let prunes = options.keep_last.is_some() || options.keep_every.is_some();
        let is_news =
            |interval: &f64| self.forecast_interval.is_none_or(|told| *interval > 4.0 * told);
        if self.ranks.rank() == 0
            && !prunes
            && let Some(interval) = self.cadence.interval(self.clock.age()).filter(is_news)
        {
            self.forecast_interval = Some(interval);
            self.warn(&describe(&self.plan, interval, free_space(self.store.location())));
        }
    }
}

/// `interval` is the seconds between saves, and `free` the store's free bytes, if it tells them.
fn describe(plan: &Plan, interval: f64, free: Option<u64>) -> String {
    let rate = plan.bytes.max(1) as f64 / interval;
    let lasts = free.map_or("its store tells of no limit".into(), |free| {
        format!("the {} that are free last {}", size(free as f64), span(free as f64 / rate))
    });
    format!(
        "{} keeps every checkpoint, of about {} each, and saves as often as every {}: that is up \
         to {} a day, and {lasts}; {} deletes the older ones",
        plan.run_dir,
        size(plan.bytes as f64),
        span(interval),
        size(rate * DAY_SECONDS),
        plan.spell("keep_last"),
    )
}
