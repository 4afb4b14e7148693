//! What each step is given. All of it follows from the options and the step's number, so a resume
//! has nothing to restore.

use std::f64::consts::PI;

use shardmill_loader::Schedule;

use super::backend::BatchSize;
use super::options::{Decay, OptimizerOptions, Options};

impl Options {
    /// The learning rate of a step, from 1.
    pub(super) fn lr_at(&self, step: u64) -> f64 {
        let OptimizerOptions { lr, warmup_steps, decay, decay_steps, final_lr_share, .. } =
            self.optimizer;
        let peak = lr.unwrap_or(if self.model == "tiny" { 3e-3 } else { 3e-4 });
        let warmup = warmup_steps.unwrap_or(self.steps / 20);
        if step <= warmup {
            return peak * step as f64 / warmup as f64;
        }
        let held = decay_steps.map_or(0, |last| self.steps.saturating_sub(last));
        let last_peak = held.max(warmup).max(1);
        if step <= last_peak {
            return peak;
        }
        let done = (step - last_peak) as f64 / (self.steps - last_peak) as f64;
        let height = match decay {
            Decay::Cosine => (1.0 + (PI * done).cos()) / 2.0,
            Decay::Linear => 1.0 - done,
            Decay::None => return peak,
        };
        peak * (final_lr_share + (1.0 - final_lr_share) * height)
    }

    /// The rows of a step.
    pub(super) fn batch_size_at(&self, step: u64) -> u64 {
        match &self.loader.global_batch_size {
            Schedule::Fixed(size) => *size,
            Schedule::Steps(sizes) => {
                sizes.iter().filter(|(from, _)| *from <= step).max().map_or(1, |(_, size)| *size)
            }
        }
    }

    /// The most rows of a rank's `batch` to compute at once.
    pub(super) fn micro_batch_rows(&self, batch: BatchSize) -> u64 {
        self.parallel.micro_batch_size.unwrap_or(batch.rows)
    }

    pub(super) fn validates_at(&self, step: u64) -> bool {
        self.validate_every.is_some_and(|every| step == self.steps || step.is_multiple_of(every))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In percent of the peak.
    fn rates(steps: u64, change: impl FnOnce(&mut OptimizerOptions)) -> Vec<f64> {
        let mut options = Options { steps, ..Options::default() };
        options.optimizer.lr = Some(100.0);
        change(&mut options.optimizer);
        (1..=steps).map(|step| options.lr_at(step).round()).collect()
    }

    #[test]
    fn the_rate_rises_to_its_peak_and_falls_to_its_final_share() {
        let cosine = rates(6, |options| options.warmup_steps = Some(2));
        assert_eq!(cosine, [50.0, 100.0, 87.0, 55.0, 23.0, 10.0]);
        let linear = rates(4, |options| options.decay = Decay::Linear);
        assert_eq!(linear, [100.0, 70.0, 40.0, 10.0]);
        assert_eq!(rates(3, |options| options.decay = Decay::None), [100.0; 3]);
        let late = rates(5, |options| options.decay_steps = Some(2));
        assert_eq!(late, [100.0, 100.0, 100.0, 55.0, 10.0]);
        assert_eq!(rates(100, |_| {})[..6], [20.0, 40.0, 60.0, 80.0, 100.0, 100.0]);
    }

    #[test]
    fn phases_longer_than_the_run_are_cut_off() {
        assert_eq!(rates(1, |_| {}), [100.0]);
        assert_eq!(rates(2, |options| options.warmup_steps = Some(4)), [25.0, 50.0]);
        assert_eq!(rates(3, |options| options.decay_steps = Some(9)), [100.0, 55.0, 10.0]);
    }
}
