//! The supervisor's decisions: observations go in, and actions come out.
//!
//! Nothing here does I/O or reads a clock. All ranks give their policies the same observations and
//! requests, so they get the same actions. Times are seconds since the job began.

mod best;
mod cadence;
mod snapshots;
mod spikes;
mod stragglers;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    mem::{replace, take},
};

use serde::{Deserialize, Serialize};
use shardmill_ckpt::Pins;
use shardmill_store::{Error, Result};

pub(super) use self::stragglers::Stragglers;
use self::{best::Ranking, cadence::Cadence, snapshots::SnapshotCadence, spikes::SpikeDetector};
use super::{
    options::{Plan, Supervision},
    round::{JobStep, Requests},
};
use crate::ledger::{Phase, Standing};

/// What the job does next.
#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// Take the next step. This ends the round.
    Train,
    /// Start a save. A milestone is never superseded.
    Save { milestone: bool },
    /// Start a snapshot, unless the last is still on its way.
    Snapshot,
    /// Start a trial save, which finds a store that refuses long before the first save would.
    TrialSave,
    /// Wait until the saves are durable, and tell the user who has asked for one.
    ConfirmSave,
    /// List the checkpoints, and load the one that [`Policy::plan_rewind`] chooses.
    Rewind(Anomaly),
    /// End the job, which has been `stopped` for this reason unless the run has no more steps.
    End { stopped: Option<String> },
}

/// A sign that the state after a step should not be kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Anomaly {
    pub step: u64,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// Unlike the others, this leaves a state from which training can go on.
    Spike {
        loss: f64,
        usual: f64,
    },
    Diverged {
        loss: Option<f64>,
        grad_norm: Option<f64>,
    },
    WeightsNotFinite {
        rank: usize,
    },
}

impl fmt::Display for Anomaly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} ", self.step)?;
        match self.cause {
            Cause::Spike { loss, usual } => {
                write!(f, "is a spike, with a loss of {loss:.4} where {usual:.4} is usual")
            }
            Cause::Diverged { loss, grad_norm } => {
                let [loss, norm] =
                    [loss, grad_norm].map(|it| it.map_or("unknown".into(), |it| it.to_string()));
                write!(f, "has diverged, with a loss of {loss} and a gradient norm of {norm}")
            }
            Cause::WeightsNotFinite { rank } => {
                write!(f, "has diverged, leaving weights that are not finite on rank {rank}")
            }
        }
    }
}

/// What the policy has learned from the steps that a state has taken. Checkpoints carry it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Learned {
    losses: SpikeDetector,
    #[serde(skip_serializing_if = "Ranking::is_empty")]
    pub best: Ranking,
    /// The steps that the loop has pinned, whose saves are not known to be durable.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pinned: Vec<u64>,
}

pub(super) struct Policy {
    options: Supervision,
    /// A replay neither saves nor rewinds, and has no time limit.
    is_replay: bool,
    skips_last_save: bool,
    /// Whether the loop has been left before the run's last step.
    pub is_left: bool,
    pub cadence: Cadence,
    pub snapshots: SnapshotCadence,
    /// Whether a snapshot has been tried since the last step.
    has_tried_snapshot: bool,
    pub learned: Learned,
    /// The last step that has been observed, and its metric if that is among the best.
    step: u64,
    best_metric: Option<f64>,
    /// The first and the last step that each of the run's rewinds has skipped.
    pub skips: Vec<(u64, u64)>,
    /// Whether the run has a checkpoint, durable or on its way.
    has_checkpoint: bool,
    /// Whether the state is in no checkpoint, durable or on its way.
    pub is_unsaved: bool,
    /// Whether this job has begun a save or a trial save.
    has_tried_saving: bool,
    /// These two have not been acted on yet.
    requests: Requests,
    anomaly: Option<Anomaly>,
}

impl Policy {
    /// For a job on so many `ranks`, whose run stood as `earlier` before it.
    pub fn new(plan: &Plan, ranks: usize, earlier: &Standing) -> Self {
        Self {
            options: plan.supervision.clone(),
            is_replay: plan.replay.is_some(),
            skips_last_save: plan.skips_last_save,
            is_left: false,
            cadence: Cadence::new(plan, ranks, earlier),
            learned: Learned { best: Ranking::new(&plan.supervision), ..Learned::default() },
            snapshots: SnapshotCadence::new(plan.supervision.snapshots(&plan.checkpoints)),
            has_tried_snapshot: false,
            step: 0,
            best_metric: None,
            skips: earlier.skips.clone(),
            has_checkpoint: false,
            is_unsaved: false,
            has_tried_saving: false,
            requests: Requests::default(),
            anomaly: None,
        }
    }

    /// Whether to ask for a stop now, in order to have saved by the time limit.
    pub fn is_out_of_time(&self, now: f64, round_seconds: f64) -> bool {
        // The next chance to stop is a round away, and the last save may be slower than the others.
        let needed = 2.0 * (round_seconds + self.cadence.latency);
        !self.is_replay && self.options.time_limit.is_some_and(|limit| now + needed >= limit)
    }

    /// Takes one rank's requests. The first reason to stop stands.
    pub fn request(&mut self, Requests { stop, save, confirmed_save, pin }: Requests) {
        self.requests.stop = self.requests.stop.take().or(stop);
        self.requests.save |= save;
        self.requests.confirmed_save |= confirmed_save;
        self.requests.pin |= pin;
    }

    /// Judges a step, and gives the anomaly that begins with it, if one does.
    pub fn observe(&mut self, seen: &JobStep) -> Option<Anomaly> {
        self.is_unsaved = true;
        self.has_tried_snapshot = false;
        self.snapshots.observe(&seen.row.times);
        if !self.snapshots.is_paying {
            self.cadence.cost += seen.row.times.seconds(Phase::Save);
        }
        if self.is_replay || self.is_discarding() {
            return None;
        }
        let (best, count) = (&self.learned.best, self.options.keep_best.unwrap_or(0));
        self.step = seen.row.step;
        self.best_metric =
            best.metric_of(seen).filter(|it| it.is_finite() && best.place_of(*it) < count);
        if !seen.is_finite {
            let cause = Cause::Diverged { loss: seen.loss, grad_norm: seen.grad_norm };
            return Some(self.discard(seen.row.step, cause));
        }
        let loss = seen.loss.filter(|_| seen.loss_tokens > 0)?;
        let usual = self.learned.losses.add(loss, self.options.spike_rise)?;
        let cause = Cause::Spike { loss, usual };
        if self.has_rewinds_left() && self.has_checkpoint {
            return Some(self.discard(seen.row.step, cause));
        }
        Some(Anomaly { step: seen.row.step, cause })
    }

    /// Rules out keeping the state after `step`.
    pub fn discard(&mut self, step: u64, cause: Cause) -> Anomaly {
        *self.anomaly.insert(Anomaly { step, cause })
    }

    /// Whether the steps that are observed now are lost with an anomaly.
    pub fn is_discarding(&self) -> bool {
        self.anomaly.is_some()
    }

    /// Whether there may be more to do than to train, after so many steps that are `unjudged`.
    pub fn may_act(&self, unjudged: u64, has_more_steps: bool) -> bool {
        self.is_discarding()
            || self.requests.any()
            || !has_more_steps
            || !self.has_tried_saving
            || self.steps_to_snapshot().is_some_and(|steps| steps <= unjudged)
    }

    /// The next thing to do in this round, once every step has been judged. An error ends the job
    /// unsaved.
    pub fn next_action(&mut self, has_more_steps: bool) -> Result<Action> {
        if let Some(anomaly) = self.anomaly.take() {
            if !self.has_rewinds_left() {
                let why =
                    "`shardmill blame` and `shardmill replay` tell bad data from a bad device";
                let hint = "go on with a lower learning rate, or with a higher {max_rewinds} to skip such steps";
                return Err(unsaved(anomaly, why).with_hint(hint));
            }
            return Ok(Action::Rewind(anomaly));
        }
        let is_last = self.requests.stop.is_some() || !has_more_steps;
        let is_due = take(&mut self.requests.save);
        if self.is_unsaved && !self.is_replay {
            // A run that may have to rewind needs a checkpoint to rewind to.
            let is_base = self.options.max_rewinds > 0 && !self.has_checkpoint;
            let is_best = self.best_metric.is_some();
            let is_wanted = is_base
                || self.requests.confirmed_save
                || self.requests.pin
                || is_best && self.options.ranks_by_validation();
            let is_stopped = self.requests.stop.is_some() && has_more_steps && !self.is_left;
            if is_last && !self.skips_last_save || is_stopped || is_due || is_wanted {
                return Ok(Action::Save { milestone: is_wanted || is_best });
            }
            if !is_last && !replace(&mut self.has_tried_saving, true) {
                return Ok(Action::TrialSave);
            }
            if !is_last
                && self.steps_to_snapshot() == Some(0)
                && !replace(&mut self.has_tried_snapshot, true)
            {
                return Ok(Action::Snapshot);
            }
        }
        Ok(if take(&mut self.requests.confirmed_save) && !self.is_replay {
            Action::ConfirmSave
        } else if is_last {
            Action::End { stopped: self.requests.stop.take().filter(|_| has_more_steps) }
        } else {
            Action::Train
        })
    }

    /// After how many more steps a snapshot is due, if the run takes any.
    pub fn steps_to_snapshot(&self) -> Option<u64> {
        // The ranks' clocks differ, so this job's own time is left out.
        self.snapshots.steps_left(self.cadence.between_failures(0.0)).filter(|_| !self.is_replay)
    }

    /// Chooses among the `saved` steps, and gives the one to load with the steps to skip after it.
    /// `None` lets the run go on past a spike that no checkpoint lies before.
    pub fn plan_rewind(
        &mut self,
        anomaly: Anomaly,
        saved: &[u64],
        last_step: Option<u64>,
    ) -> Result<Option<(u64, (u64, u64))>> {
        let target =
            spikes::rewind_target(saved, anomaly.step, self.options.skip_around, last_step);
        match target {
            Some((_, skip)) => {
                self.skips.push(skip);
                // The user's request is made again in the next round, and served with newer steps.
                self.requests.confirmed_save = false;
            }
            None if matches!(anomaly.cause, Cause::Spike { .. }) => {}
            None => return Err(unsaved(anomaly, "no checkpoint lies before it")),
        }
        Ok(target)
    }

    /// A save of the current state begins, in a run that ends at `last_step`.
    pub fn saved(&mut self, now: f64, last_step: Option<u64>) {
        if let Some((metric, count)) = self.best_metric.take().zip(self.options.keep_best) {
            let settled = self.settled(last_step);
            self.learned.best.add(self.step, metric, count, settled);
        }
        self.learned.pinned.extend(take(&mut self.requests.pin).then_some(self.step));
        self.cadence.restart(now);
        self.snapshots.restart();
        self.has_tried_saving = true;
        self.has_checkpoint = true;
        self.is_unsaved = false;
    }

    /// The state is now that of one of the run's own checkpoints, which carries `learned`.
    pub fn loaded(&mut self, mut learned: Learned) {
        if self.options.keep_best.is_some() && !learned.best.is_like(&self.learned.best) {
            learned.best = Ranking::new(&self.options);
        }
        self.learned = learned;
        self.requests.pin = false;
        self.best_metric = None;
        self.snapshots.restart();
        self.has_checkpoint = true;
        self.is_unsaved = false;
    }

    /// The best steps with their metrics, best first.
    pub fn best(&self) -> &[(u64, f64)] {
        let steps = &self.learned.best.steps;
        &steps[..steps.len().min(self.options.keep_best.unwrap_or(0))]
    }

    /// What a save of the current state pins.
    pub fn pins(&self, last_step: Option<u64>) -> Pins {
        let mut pins = Pins { lasting: self.learned.pinned.clone(), ..Pins::default() };
        if let Some(count) = self.options.keep_best {
            (pins.count, pins.rankings) = (count, self.learned.best.since(self.settled(last_step)));
        }
        pins
    }

    /// The step before which a rewind would pass over no checkpoint.
    fn settled(&self, last_step: Option<u64>) -> u64 {
        let around = spikes::steps_around(self.options.skip_around, last_step);
        self.step.saturating_sub(if self.has_rewinds_left() { around } else { 0 })
    }

    fn has_rewinds_left(&self) -> bool {
        self.skips.len() < self.options.max_rewinds as usize
    }
}

fn unsaved(anomaly: Anomaly, why: &str) -> Error {
    Error::invalid(format!("{anomaly}, and is not saved; {why}"))
}
