//! What a run tells its observer.

use std::collections::BTreeMap;

use serde::Serialize;
use shardmill_ckpt::Saved;
use shardmill_loader::SourceSummary;
use shardmill_store::Error;

use crate::Model;

/// Something that has happened. Every rank's observer is told.
#[derive(Debug)]
pub enum Event<'a> {
    /// The model is ready, and has been loaded if the run had a checkpoint.
    Started(&'a Start),
    /// A step is done. This comes before its save begins.
    Stepped(&'a StepReport),
    /// A checkpoint is durable.
    Saved(&'a Saved),
    /// The last step is done and durable, or the job has been [stopped](Totals::stopped).
    Finished(&'a Totals),
    /// All ranks stop with this error. None returns until every observer has been told, so one of
    /// them can report it for all.
    Failed(&'a Error),
}

/// How a job begins.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Start {
    /// The step that it goes on from, or 0.
    pub resumed: u64,
    /// How many ranks it has.
    pub ranks: usize,
    /// What it trains.
    pub model: Model,
    /// How much of each dataset the whole run reads.
    pub sources: Vec<SourceSummary>,
}

/// One optimizer step, over all ranks. Each time is that of the rank on which it was longest.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// From 1.
    pub step: u64,
    /// The mean over its loss tokens.
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    /// The learning rate.
    pub lr: f64,
    /// Its inputs, padding included.
    pub tokens: u64,
    /// Its targets that have loss.
    pub loss_tokens: u64,
    /// `tokens` over `seconds`.
    pub tokens_per_second: f64,
    /// Since the step before it ended.
    pub seconds: f64,
    /// How much of that was spent waiting for its batch.
    pub data_wait_seconds: f64,
    /// How much of that was blocked by the save of the step before it.
    pub save_blocked_seconds: f64,
    /// The newest step that is known to be durable.
    pub saved_step: Option<u64>,
    /// The model's FLOPs over the devices' peak, where both are known.
    pub mfu: Option<f64>,
    /// The loss on held-out data by source, if that was measured after this step.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub validation: BTreeMap<String, f64>,
}

/// The steps of one job, added up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// The step at which it has ended.
    pub step: u64,
    /// What has stopped it before the run's last step.
    pub stopped: Option<String>,
    /// None, if the run had already ended.
    pub steps: u64,
    /// Their inputs.
    pub tokens: u64,
    /// From the start of the first until the last was durable.
    pub seconds: f64,
    /// How much of that was spent waiting for batches.
    pub data_wait_seconds: f64,
    /// How much of that was blocked by saves, the wait for the last included.
    pub save_blocked_seconds: f64,
}

impl Totals {
    pub(crate) fn add(&mut self, step: &StepReport) {
        self.steps += 1;
        self.tokens += step.tokens;
        self.data_wait_seconds += step.data_wait_seconds;
        self.save_blocked_seconds += step.save_blocked_seconds;
    }
}
