//! Recomputing steps from a checkpoint, and comparing each rank's loss with the ledger's.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use shardmill_ckpt::History;
use shardmill_store::{Error, ErrorKind, Result};

use super::{
    drift::{BF16_TOLERANCE, Drift, Share, TOLERANCE, gap},
    options::Replay,
    round::JobStep,
};
use crate::{
    check::require,
    ledger::{Base, Detail, EventKind, Item, Ledger, MAIN, Placement, StepRow},
};

/// How the ledger names the device of a job without a GPU.
const CPU: &str = "the CPU";

/// What a replay has found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The step that was asked for.
    pub step: u64,
    /// The job that took it.
    pub job: u64,
    /// The step from which it was recomputed.
    pub from_step: u64,
    /// Whether all steps since then came out as they are recorded.
    pub repeats: bool,
    /// The first step that did not, or else `step`.
    pub compared_step: u64,
    /// Each recorded rank's loss at that step.
    pub ranks: Vec<Compared>,
    /// Those that miscomputed it, where that can be told.
    pub suspects: Vec<usize>,
    /// All that in a sentence.
    pub summary: String,
}

/// The mean loss of one rank's rows. It is `None` where it is not finite.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Compared {
    /// In the recorded job.
    pub rank: usize,
    /// Where that ran.
    pub host: String,
    /// By the ledger.
    pub recorded: Option<f64>,
    /// Now.
    pub replayed: Option<f64>,
}

/// Where a replay begins, which all ranks must know.
#[derive(Serialize, Deserialize)]
pub(super) struct ReplayStart {
    /// The step of its checkpoint, unless it begins where the run did.
    pub checkpoint: Option<u64>,
    /// What the run began with, if not from scratch.
    pub base: Option<String>,
    pub skips: Vec<(u64, u64)>,
}

pub(super) struct Replayer {
    losses: Drift,
    gradients: Drift,
    /// The recorded job's.
    placements: Vec<Placement>,
    steps: HashMap<u64, (StepRow, Option<Detail>)>,
    /// As of the first step that differs, or else the latest.
    verdict: Verdict,
}

impl Replayer {
    /// Finds the newest checkpoint from which the step was reached without a restart or a rewind.
    pub fn read(asked: Replay, run_dir: &str, history: &History) -> Result<(Self, ReplayStart)> {
        let (step, given) = (asked.step, asked.tolerance.unwrap_or(TOLERANCE));
        require(given >= 0.0, || format!("the tolerance cannot be {given}"))?;
        let ledger = Ledger::read(run_dir)?;
        let (recorded, last) = ledger.find_taken(step, asked.job)?;
        // The precision of a user's loop is unknown, and on a GPU it is usually bfloat16.
        let may_be_bf16 = !recorded.job.builtin && !["", CPU].contains(&&*recorded.job.device);
        let tolerance = asked.tolerance.or(may_be_bf16.then_some(BF16_TOLERANCE)).unwrap_or(given);
        let start = |base: &Base| vec![(base.step, base.id.clone())];
        let (mut starts, mut rows) = (start(&recorded.job.base), Vec::new());
        let mut skips = recorded.job.standing.skips.clone();
        for item in recorded.items() {
            match item {
                Item::Step(after, row) if after <= last => rows.push((after, row)),
                Item::Step(..) => {}
                Item::Event(event) => match &event.kind {
                    EventKind::Rewound { .. } if event.after > last => break,
                    EventKind::Rewound { base, skip, .. } => {
                        (starts, rows) = (start(base), Vec::new());
                        skips.push(*skip);
                    }
                    EventKind::Saved { step: saved, id, .. } if *saved < step => {
                        starts.push((*saved, Some(id.clone())));
                    }
                    _ => {}
                },
            }
        }
        let is_there = |(step, id): &(u64, Option<String>)| {
            let has =
                |id: &String| history.open(MAIN, Some(*step)).map(|it| it.description().id == *id);
            match id.as_ref().map(has) {
                Some(Err(error)) if error.kind() == ErrorKind::NotFound => Ok(false),
                found => found.unwrap_or(Ok(true)),
            }
        };
        let usable = |start| is_there(&start).map(|there| there.then_some(start)).transpose();
        let (from, id) = starts.into_iter().rev().find_map(usable).ok_or_else(|| {
            let message = format!("the checkpoints before step {step} of {run_dir} are pruned");
            Error::new(ErrorKind::NotFound, message)
        })??;

        rows.retain(|(_, row)| row.step > from);
        let first = rows.first().map_or(last, |(after, _)| *after);
        let details = ledger.details(recorded, first..last.saturating_add(1))?;
        let mut details: HashMap<_, _> = details.into_iter().map(|it| (it.after, it)).collect();
        let paired = |(after, row): (u64, &StepRow)| (row.step, (*row, details.remove(&after)));
        let steps = rows.into_iter().map(paired).collect();
        let job = recorded.number;
        let verdict = Verdict { step, job, from_step: from, repeats: true, ..Verdict::default() };
        let base = recorded.job.base.from.clone();
        let start = ReplayStart { checkpoint: id.map(|_| from), base, skips };
        let losses = Drift::new(tolerance);
        // Rounding weighs more in a gradient than in a loss.
        let gradients = Drift::new(10.0 * tolerance);
        let placements = recorded.job.ranks.clone();
        Ok((Self { losses, gradients, placements, steps, verdict }, start))
    }

    pub fn compare(&mut self, placements: &[Placement], JobStep { row, detail, .. }: &JobStep) {
        let (at, verdict) = (row.step, &mut self.verdict);
        let Some((old_row, old)) = self.steps.get(&at).filter(|_| verdict.repeats) else { return };
        let old_ranks =
            old.iter().flat_map(|old| old.ranks.iter().zip(&self.placements).enumerate());
        let with_loss = old_ranks.filter(|(_, (old, _))| old.loss_tokens > 0);
        let mut shares = Vec::new();
        let ranks = Vec::from_iter(with_loss.filter_map(|(rank, (old, placement))| {
            let mean = |sum: f64| Some(sum / old.loss_tokens as f64).filter(|it| !it.is_nan());
            let recorded = old.loss.map(f64::from).and_then(mean);
            let replayed = mean(loss_of(placement, placements, detail)?);
            let (place, tokens) = ((placement.rows.0, placement.columns.0), old.loss_tokens);
            shares.push(Share { rank, place, tokens, gap: gap(recorded, replayed) });
            Some(Compared { rank, host: placement.host.clone(), recorded, replayed })
        }));
        let apart =
            |old: Option<f32>, new: Option<f32>| gap(old.map(f64::from), new.map(f64::from));
        let suspects = self.losses.suspects(&shares);
        let gaps = shares.iter().map(|share| share.gap);
        let loss_differs = !self.losses.admits(gaps.fold(apart(old_row.loss, row.loss), f64::max));
        let gradient_differs = !self.gradients.admits(apart(old_row.grad_norm, row.grad_norm));
        let name = |it: &Compared| format!("rank {} on {}", it.rank, it.host);
        let names = Vec::from_iter(ranks.iter().filter(|it| suspects.contains(&it.rank)).map(name));
        let summary = if !suspects.is_empty() {
            format!(
                "Step {at} does not repeat on {}, as it does on the other ranks: suspect the device.",
                names.join(" and ")
            )
        } else if loss_differs {
            format!(
                "Step {at} does not repeat, and no rank stands out: suspect a device that spoiled \
                 the weights before it, other code, randomness that is not seeded by the step, or \
                 rounding that has grown since the checkpoint."
            )
        } else if gradient_differs {
            format!(
                "The losses of step {at} repeat, but its gradient does not: suspect a device in \
                 the backward pass, or the network."
            )
        } else {
            format!(
                "Step {at} repeats, so no device miscomputed it: what it shows comes from the data \
                 and the model."
            )
        };
        let repeats = !(loss_differs || gradient_differs);
        *verdict = Verdict { repeats, compared_step: at, ranks, suspects, summary, ..*verdict };
    }

    /// The verdict, unless the replay was `stopped` before it had one.
    pub fn conclude(self, stopped: &Option<String>) -> Result<Verdict> {
        let Verdict { step, compared_step, repeats, .. } = self.verdict;
        let why = stopped.as_deref().unwrap_or("the end of its data");
        require(compared_step == step || !repeats, || {
            format!("the replay was stopped before step {step}, by {why}")
        })?;
        Ok(self.verdict)
    }
}

/// The summed loss that a replay on `placements` has for the part of the batch that `old` had,
/// if that can be told. It is NaN where it was not finite.
fn loss_of(old: &Placement, placements: &[Placement], detail: &Detail) -> Option<f64> {
    let value = |loss: Option<f32>| loss.map_or(f64::NAN, f64::from);
    let mut ranks = placements.iter().zip(&detail.ranks);
    let same = ranks.find(|(it, rank)| {
        (it.rows, it.columns) == (old.rows, old.columns) && rank.loss_tokens > 0
    });
    if let Some((_, rank)) = same {
        return Some(value(rank.loss));
    }
    let each =
        detail.rows.len().checked_div(old.rows.1).filter(|&it| it > 0 && old.columns.1 == 1)?;
    let own = detail.rows.chunks(each).nth(old.rows.0)?;
    Some(own.iter().copied().map(value).sum())
}
