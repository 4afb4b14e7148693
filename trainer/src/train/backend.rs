//! What the loop asks of whatever computes: PyTorch, or an emulated accelerator.

use std::{collections::HashMap, sync::Arc};

use serde::{Deserialize, Serialize};
use shardmill_ckpt::{Contents, Group, State, Wanted};
use shardmill_loader::{Batch, Loader};
use shardmill_store::{Error, Result};

use super::options::Options;
use crate::supervisor::StackProvider;

/// One rank's model and optimizer. The loop calls these methods in the order in which they stand.
///
/// Only [`distribute`](Self::distribute), the steps and [`evaluate`](Self::evaluate) may wait for
/// other ranks. An error there ends this rank at once, and the launcher must end the rest.
/// An error anywhere else reaches all ranks.
pub trait Backend {
    /// The job's ranks. Those that split a layer among them are neighbours.
    fn group(&self) -> Result<Box<dyn Group>>;

    /// Finds the model, without loading its weights.
    fn describe(&mut self, options: &Options) -> Result<Architecture>;

    /// Hears that a checkpoint will replace the first weights, which then need not be read. The job
    /// fails if none does.
    fn expect_checkpoint(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes the model, with the same weights on every rank.
    fn build(&mut self, vocabulary: &Vocabulary) -> Result<Model>;

    /// Spreads the model among the ranks, and makes its optimizer.
    fn distribute(&mut self) -> Result<()>;

    /// What training on one token takes, for MFU.
    fn flops_per_token(&self) -> Result<Option<f64>> {
        Ok(None)
    }

    /// What the watchdog can ask when a step hangs.
    fn stack_provider(&self) -> Result<Option<Arc<dyn StackProvider>>> {
        Ok(None)
    }

    /// Opens the model and the optimizer for a checkpoint to be loaded into them.
    fn state_to_load(&mut self) -> Result<Box<dyn StateToLoad + '_>>;

    /// Takes one optimizer step on this rank's rows, unless the back end has a queue.
    fn step(&mut self, _batch: Batch, _step: &Step) -> Result<Computed> {
        Err(Error::invalid("this back end has neither a step nor a queue"))
    }

    /// What takes the steps in place of [`step`](Self::step), for a device that runs behind the host.
    fn queue(&mut self) -> Option<&mut dyn StepQueue> {
        None
    }

    /// The summed loss of this rank's rows, without dropout and without learning from them.
    fn evaluate(&mut self, _batch: Batch, _micro_batch_size: u64) -> Result<f64> {
        Err(Error::invalid("this back end cannot validate"))
    }

    /// Whether this rank's weights are free of NaN and infinity, and so worth saving.
    fn is_finite(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Whether its buffers or frozen weights hold infinities that do no harm. If not, a snapshot
    /// scans the weights in the background, and [`is_finite`](Self::is_finite) is not asked.
    fn may_hold_infinities(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Whether a step waits for the last save's copy before it changes the weights. Otherwise the
    /// loop waits before it begins the step.
    fn overlaps_saves(&self) -> bool {
        false
    }

    /// Opens the model and the optimizer for a save.
    fn state_to_save(&mut self) -> Result<Box<dyn StateToSave + '_>>;

    /// Leaves the job, when all ranks do.
    fn close(&mut self) {}
}

/// The steps of a back end whose device runs behind the host.
pub trait StepQueue {
    /// Takes the loader's next batch to the device, and keeps it for the next step.
    fn take(&mut self, loader: &mut Loader) -> Option<Result<BatchSize>>;

    /// Queues one optimizer step on that batch. It gives the seconds that it waited for a save.
    fn launch(&mut self, step: &Step) -> Result<f64>;

    /// What came of the steps that have ended since the last call, oldest first. With `wait`, those
    /// are all that were launched.
    fn finished(&mut self, wait: bool) -> Result<Vec<Computed>>;
}

/// What the loop needs to know of a rank's batch.
#[derive(Clone, Copy, Debug)]
pub struct BatchSize {
    /// Its rows.
    pub rows: u64,
    /// Its inputs, padding included.
    pub tokens: u64,
    /// Its targets that have loss.
    pub loss_tokens: u64,
}

impl From<&Batch> for BatchSize {
    fn from(batch: &Batch) -> Self {
        let [rows, columns] = batch.input_ids.shape().map(|size| size as u64);
        Self { rows, tokens: rows * columns, loss_tokens: batch.loss_tokens }
    }
}

/// Tensors that stay as they are for as long as this is held.
pub trait StateToSave {
    /// This rank's share of them, under the keys `model` and `optimizer`.
    fn state(&self) -> State<'_>;
}

/// Tensors that a load may fill.
pub trait StateToLoad {
    /// Where this rank's share of a checkpoint goes. It is asked again after a fallback.
    fn wanted(&self, contents: &Arc<Contents>) -> Result<Wanted<'_>>;

    /// Puts what was loaded to use. It is not called if there was no checkpoint.
    fn finish(&self) -> Result<()>;
}

/// What a model asks of its data.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Architecture {
    /// Whether it reads its inputs with one stack and predicts with another.
    pub encoder_decoder: bool,
    /// Its embeddings, unless it is sized for the data.
    pub vocab_size: Option<u64>,
    /// The longest row that it has positions for, if there is a limit.
    pub max_seq_len: Option<usize>,
    /// Whether it starts from trained weights, which give each id a meaning.
    pub pretrained: bool,
    /// The id of each token of the tokenizer that came with those weights, if one did.
    pub tokens: Option<HashMap<String, u32>>,
    /// The ids that this tokenizer marks as special.
    pub special_ids: Vec<u32>,
}

/// The ids that batches will hold.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Vocabulary {
    /// The highest id, plus one.
    pub size: u64,
    /// The id that starts a document.
    pub bos: Option<u32>,
    /// The id that ends a document.
    pub eos: Option<u32>,
}

/// A model that has been built.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Model {
    /// Over all ranks.
    pub parameters: u64,
    /// What it runs on, for people to read.
    pub device: String,
    /// The ordinal of that device, if it is an NVIDIA GPU.
    #[serde(default)]
    pub gpu: Option<u32>,
    /// The `config.json` that each checkpoint carries.
    pub config: String,
}

/// What the loop has decided for a step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// The learning rate.
    pub lr: f64,
    /// Seeds all of this rank's randomness in the step.
    pub seed: u64,
    /// Multiplies this rank's summed loss, so that the mean of the data-parallel ranks' gradients
    /// is that of the mean loss a token, however the tokens are shared out.
    pub loss_scale: f64,
    /// The most rows to compute at once.
    pub micro_batch_size: u64,
}

/// What came of a step on one rank.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Computed {
    /// The sum over this rank's targets, unscaled. A term of the whole step, such as the balancing
    /// loss of a mixture of experts, counts once for each target.
    pub loss: f64,
    /// Of the whole model's gradient, before clipping.
    pub grad_norm: f64,
    /// The loss of each of this rank's rows, summed likewise, or none. A blame sorts by it.
    #[serde(default)]
    pub rows: Vec<f32>,
    /// The part of the step in which this rank cannot have waited for another. Stragglers are
    /// found by it.
    pub own_seconds: Option<f64>,
}
