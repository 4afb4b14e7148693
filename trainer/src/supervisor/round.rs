//! What ranks tell each other between steps, and what follows from it for the whole job.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use shardmill_store::{Error, Result};

use crate::ledger::{Detail, Phase, PhaseTimes, Placement, RankRow, StepRow, figure};

/// Ranks meet so rarely that meeting takes this share of the time,
const SHARE: f64 = 0.001;
/// but at least this often, so that a stop or a spike is not left waiting.
const LONGEST_SECONDS: f64 = 2.0;
const MOST_STEPS: f64 = 1000.0;

/// What a loop has measured of a step on one rank. On a GPU it arrives some steps later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measured {
    /// The sum over this rank's targets. `None` on a rank that computes none.
    pub loss: Option<f64>,
    /// How many those are.
    pub loss_tokens: u64,
    /// Its inputs.
    pub tokens: u64,
    /// Of the whole model's gradient.
    pub grad_norm: Option<f64>,
    /// The learning rate.
    pub lr: Option<f64>,
    /// The seconds of its computing in which it cannot have waited for another rank.
    pub own_seconds: Option<f64>,
    /// The loss of each of its rows, summed likewise, or none.
    pub rows: Vec<f32>,
}

/// One step on one rank.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RankStep {
    pub step: u64,
    pub time: u64,
    pub times: PhaseTimes,
    pub measured: Measured,
    /// Whether `measured` is still on its way from the device.
    #[serde(skip)]
    pub is_pending: bool,
    pub validation: BTreeMap<String, f64>,
}

/// What one rank asks of the job. A request of any rank holds for all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Requests {
    /// Why to stop.
    pub stop: Option<String>,
    /// Whether a regular save is due.
    pub save: bool,
    /// Whether a user has asked for a save, and waits to hear that it is durable.
    pub confirmed_save: bool,
    /// Whether the loop wants the last step saved and pinned.
    pub pin: bool,
}

impl Requests {
    pub fn any(&self) -> bool {
        self.stop.is_some() || self.save || self.confirmed_save || self.pin
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Message {
    /// The last step that has ended.
    pub step: u64,
    /// The steps that have not been judged, as far as their figures have arrived.
    pub steps: Vec<RankStep>,
    /// Whether the last step has a validation that may rank it among the best.
    pub is_candidate: bool,
    pub requests: Requests,
    /// How long the last exchange took.
    pub exchange: Duration,
}

/// One step over all ranks. A figure is `None` where no rank gave one.
#[derive(Default)]
pub(super) struct JobStep {
    pub row: StepRow,
    pub detail: Detail,
    /// These three are exact, while the row's are rounded and never NaN.
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: Option<f64>,
    pub loss_tokens: u64,
    /// Whether the loss and the gradient are finite on every rank.
    pub is_finite: bool,
    pub validation: BTreeMap<String, f64>,
}

/// The steps whose figures all ranks have.
pub(super) fn combine(placements: &[Placement], all: &[Message]) -> Result<Vec<JobStep>> {
    let shared = all.iter().map(|it| it.steps.len()).min().unwrap_or(0);
    let steps = |rank: usize| {
        all[rank].steps[..shared].iter().map(|step| step.step).chain([all[rank].step])
    };
    if let Some(rank) = (1..all.len()).find(|&rank| !steps(rank).eq(steps(0))) {
        let [ours, theirs] = [0, rank].map(|rank| all[rank].step);
        return Err(Error::invalid(format!(
            "rank 0 is at step {ours} and rank {rank} at step {theirs}; all ranks must take the \
             same steps, and leave the loop together"
        )));
    }
    let step =
        |at: usize| job_step(placements, &Vec::from_iter(all.iter().map(|it| &it.steps[at])));
    Ok((0..shared).map(step).collect())
}

fn job_step(placements: &[Placement], steps: &[&RankStep]) -> JobStep {
    let measured = || placements.iter().zip(steps.iter().map(|step| &step.measured));
    let once_a_share = |wanted: fn(&Measured) -> bool| {
        let mut seen = HashSet::new();
        let first = measured().filter(|(s, it)| wanted(it) && seen.insert((s.rows, s.columns)));
        Vec::from_iter(first)
    };
    let tokens = once_a_share(|_| true).iter().map(|(_, it)| it.tokens).sum();
    let with_loss = once_a_share(|it| it.loss.is_some());
    let loss_tokens: u64 = with_loss.iter().map(|(_, it)| it.loss_tokens).sum();
    let sum = with_loss.iter().filter_map(|(_, it)| it.loss).reduce(|a, b| a + b);
    let loss = sum.map(|sum| sum / loss_tokens.max(1) as f64);
    let grad_norm = measured().find_map(|(_, it)| it.grad_norm);
    let lr = measured().find_map(|(_, it)| it.lr);
    let is_finite =
        measured().flat_map(|(_, it)| [it.loss, it.grad_norm]).flatten().all(f64::is_finite);

    let row = StepRow {
        step: steps[0].step,
        time: steps[0].time,
        loss: loss.and_then(figure),
        grad_norm: grad_norm.and_then(figure),
        lr: lr.and_then(figure),
        tokens,
        times: job_times(steps),
    };
    let ranks = steps.iter().map(|step| rank_row(step)).collect();
    let detail = Detail { after: 0, ranks, rows: rows(&once_a_share(|it| !it.rows.is_empty())) };
    let validation = steps[0].validation.clone();
    JobStep { row, detail, loss, grad_norm, lr, loss_tokens, is_finite, validation }
}

fn rank_row(RankStep { measured, times, .. }: &RankStep) -> RankRow {
    let computing = measured.own_seconds.unwrap_or(times.seconds(Phase::Compute));
    RankRow {
        loss: figure(measured.loss.unwrap_or(0.0)),
        loss_tokens: measured.loss.map_or(0, |_| measured.loss_tokens),
        grad_norm: measured.grad_norm.and_then(figure),
        tokens: measured.tokens,
        own: ((computing + times.seconds(Phase::Data)) * 1e6) as u64,
        times: *times,
    }
}

/// The losses of the global batch's rows, if every share has given its own.
fn rows(shares: &[(&Placement, &Measured)]) -> Vec<Option<f32>> {
    let Some((placement, first)) = shares.first() else { return Vec::new() };
    let each = first.rows.len();
    let fits = |(other, it): &(&Placement, &Measured)| {
        other.rows.1 == placement.rows.1 && it.rows.len() == each
    };
    if shares.len() != placement.rows.1 * placement.columns.1 || !shares.iter().all(fits) {
        return Vec::new();
    }
    let mut sums = vec![0.0; each * placement.rows.1];
    for (placement, measured) in shares {
        let own = sums[placement.rows.0 * each..].iter_mut();
        own.zip(&measured.rows).for_each(|(sum, &loss)| *sum += f64::from(loss));
    }
    sums.into_iter().map(figure).collect()
}

/// Rank 0's time, in which waiting for another rank's data or save counts as that.
fn job_times(steps: &[&RankStep]) -> PhaseTimes {
    let mut times = steps[0].times;
    for phase in [Phase::Data, Phase::Save] {
        let longest = steps.iter().map(|step| step.times.0[phase as usize]).max().unwrap_or(0);
        for from in [Phase::Supervision, Phase::Compute] {
            let moved = (longest - *times.of(phase)).min(*times.of(from));
            *times.of(from) -= moved;
            *times.of(phase) += moved;
        }
    }
    times
}

/// How many steps to take before the next round. All ranks get the same.
pub(super) fn steps_in_a_round(all: &[Message], steps: &[JobStep]) -> usize {
    // The rank that came last waited for no other.
    let cost = all.iter().map(|it| it.exchange).min().unwrap_or_default().as_secs_f64();
    let seconds: f64 = steps.iter().map(|it| it.row.times.step_seconds()).sum();
    let fitting = (cost / SHARE).min(LONGEST_SECONDS) / seconds * steps.len() as f64;
    (fitting.min(MOST_STEPS) as usize).min(2 * steps.len()).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(loss: Option<f64>, rows: &[f32], times: [u64; 6]) -> RankStep {
        let measured =
            Measured { loss, loss_tokens: 4, tokens: 8, rows: rows.into(), ..<_>::default() };
        RankStep { step: 1, times: PhaseTimes(times), measured, ..<_>::default() }
    }

    #[test]
    fn each_share_counts_once_by_the_stage_that_has_its_loss() {
        let placement = |row| Placement { host: String::new(), rows: (row, 2), columns: (0, 1) };
        let steps = [
            step(None, &[], [0; 6]),
            step(None, &[], [0; 6]),
            step(Some(4.0), &[1.0, 3.0], [0; 6]),
            step(Some(12.0), &[5.0, 7.0], [0; 6]),
            step(Some(12.0), &[5.0, 7.0], [0; 6]),
        ];
        let step = job_step(&[0, 1, 1, 0, 0].map(placement), &steps.each_ref());
        assert_eq!((step.loss, step.loss_tokens, step.row.tokens), (Some(2.0), 8, 16));
        assert_eq!(step.detail.rows, [5.0, 7.0, 1.0, 3.0].map(Some));
    }

    #[test]
    fn waiting_in_a_collective_for_another_ranks_data_is_not_computing() {
        let steps = [step(None, &[], [0, 1, 90, 0, 0, 9]), step(None, &[], [0, 50, 45, 0, 0, 5])];
        assert_eq!(job_times(&steps.each_ref()), PhaseTimes([0, 50, 50, 0, 0, 0]));
    }
}
