//! What to train, on what, and how.

use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use shardmill_loader::{LoaderOptions, Objective, Packing, Schedule};
use shardmill_store::{Error, Result, parse_bytes};

use crate::{
    Supervision,
    flags::{named, save_every, schedule},
};

/// The settings of a run, which are also the flags of `shardmill train`.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// One or more datasets: paths or bucket URLs (s3://, gs://, az://)
    #[arg(long, value_name = "DATASET", num_args = 1.., required = true)]
    pub data: Vec<String>,
    /// A model's name on the Hugging Face Hub, a folder with one, or "tiny"
    #[arg(long, value_name = "NAME|DIR|tiny")]
    pub model: String,
    /// Take only the model's config, and start from random weights
    #[arg(long)]
    pub from_scratch: bool,
    /// The run's folder or bucket URL; training goes on from the latest checkpoint there
    #[arg(long, value_name = "RUN")]
    pub run_dir: String,
    /// The step at which the run ends
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_STEPS))]
    pub steps: u64,
    /// Decides the order of the data, the first weights and the dropout
    #[arg(long, value_name = "S", default_value_t = Self::default().seed)]
    pub seed: u64,
    /// Save a checkpoint at every multiple of this step, and at the last step
    #[arg(long, value_name = "K", default_value_t = Self::default().save_every)]
    #[arg(value_parser = save_every)]
    pub save_every: u64,
    /// Delete all but this many of the newest checkpoints [default: keep all]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub keep_last: Option<u64>,
    /// A second run folder or URL, which gets a copy of each checkpoint; may be given again
    #[arg(long = "mirror", value_name = "RUN")]
    pub mirrors: Vec<String>,
    /// Fail when a call to storage makes no progress for this long [default: 300]
    #[arg(long, value_name = "SECONDS")]
    pub storage_timeout: Option<f64>,
    /// A folder on each node's fast disk; checkpoints go there first, so training never waits for --run-dir
    #[arg(long, value_name = "DIR")]
    pub local_dir: Option<String>,
    /// The most bytes a second that each rank uploads of a checkpoint, such as 50MB
    #[arg(long, value_name = "RATE", value_parser = parse_bytes)]
    pub upload_limit: Option<u64>,
    /// When the run has finished, write its model here, for transformers' from_pretrained
    #[arg(long, value_name = "DIR")]
    pub export: Option<String>,

    /// Each dataset's share of the rows; 0.8,1000:0.2 changes one at step 1000
    #[arg(long, value_name = "W", num_args = 1.., value_parser = schedule::<f64>)]
    #[arg(help_heading = "Data")]
    pub weights: Vec<Schedule<f64>>,
    /// Tokens in a row
    #[arg(long, value_name = "L", default_value_t = Self::default().seq_len, help_heading = "Data")]
    pub seq_len: usize,
    /// Rows in a step, over all ranks; 8,1000:16 changes it at step 1000
    #[arg(long, value_name = "G", default_value = "8", value_parser = schedule::<u64>)]
    #[arg(help_heading = "Data")]
    pub global_batch_size: Schedule<u64>,
    /// How documents become rows: concat, best_fit, whole or none; auto is whole for data with loss masks, else concat
    #[arg(long, default_value = "auto", value_parser = named::<Packing>, help_heading = "Data")]
    pub packing: Packing,
    /// causal, prefix_lm, span_corruption or ul2 [default: span_corruption for an encoder-decoder, else causal]
    #[arg(long, value_parser = named::<Objective>, help_heading = "Data")]
    pub objective: Option<Objective>,
    /// Let neither attention nor a target cross from one document to the next
    #[arg(long, help_heading = "Data")]
    pub document_masks: bool,
    /// The share of tokens that span corruption hides
    #[arg(long, value_name = "SHARE", default_value_t = Self::default().noise_density)]
    #[arg(help_heading = "Data")]
    pub noise_density: f64,
    /// The mean length of the spans that it hides
    #[arg(long, value_name = "TOKENS", default_value_t = Self::default().mean_span_length)]
    #[arg(help_heading = "Data")]
    pub mean_span_length: f64,
    /// A folder on this node's own disk, in which its ranks share what they read
    #[arg(long, value_name = "DIR", help_heading = "Data")]
    pub cache_dir: Option<String>,
    /// The most that it holds, such as 500GB
    #[arg(long, value_name = "SIZE", default_value = "16GiB", value_parser = parse_bytes)]
    #[arg(requires = "cache_dir", help_heading = "Data")]
    pub cache_size: u64,
    /// Hold documents out of each dataset, and measure their loss at each multiple of this step
    #[arg(long, value_name = "K", value_parser = value_parser!(u64).range(1..))]
    #[arg(help_heading = "Data")]
    pub validate_every: Option<u64>,
    /// The share of the documents that is held out
    #[arg(long, value_name = "SHARE", default_value_t = Self::default().validation_fraction)]
    #[arg(requires = "validate_every", help_heading = "Data")]
    pub validation_fraction: f64,
    /// The most global batches of each dataset that are measured
    #[arg(long, value_name = "N", default_value_t = Self::default().validation_batches)]
    #[arg(requires = "validate_every", help_heading = "Data")]
    pub validation_batches: u64,

    /// AdamW's peak learning rate [default: 0.003 for tiny, else 0.0003]
    #[arg(long, value_name = "RATE", help_heading = "Optimizer")]
    pub lr: Option<f64>,
    /// The steps over which the rate rises to its peak [default: 5% of --steps]
    #[arg(long, value_name = "N", help_heading = "Optimizer")]
    pub warmup_steps: Option<u64>,
    /// How the rate falls
    #[arg(long, default_value = "cosine", help_heading = "Optimizer")]
    pub decay: Decay,
    /// Hold the peak, and fall only over this many last steps [default: all after the warm-up]
    #[arg(long, value_name = "N", help_heading = "Optimizer")]
    pub decay_steps: Option<u64>,
    /// The last step's rate, as a share of the peak
    #[arg(long, value_name = "SHARE", default_value_t = Self::default().final_lr_share)]
    #[arg(help_heading = "Optimizer")]
    pub final_lr_share: f64,
    /// AdamW's decay of the mean gradient
    #[arg(long, value_name = "B", default_value_t = Self::default().beta1)]
    #[arg(help_heading = "Optimizer")]
    pub beta1: f64,
    /// AdamW's decay of the mean squared gradient
    #[arg(long, value_name = "B", default_value_t = Self::default().beta2)]
    #[arg(help_heading = "Optimizer")]
    pub beta2: f64,
    /// For matrices; biases and norms have none
    #[arg(long, value_name = "RATE", default_value_t = Self::default().weight_decay)]
    #[arg(help_heading = "Optimizer")]
    pub weight_decay: f64,
    /// Scale the gradient down to this norm; 0 never does
    #[arg(long, value_name = "NORM", default_value_t = Self::default().clip)]
    #[arg(help_heading = "Optimizer")]
    pub clip: f64,
    /// Replaces every dropout probability in the model's config
    #[arg(long, value_name = "P", default_value_t = Self::default().dropout)]
    #[arg(help_heading = "Optimizer")]
    pub dropout: f64,

    /// The most rows that a rank computes at once; gradients add up [default: all of its rows]
    #[arg(long, value_name = "ROWS", value_parser = value_parser!(u64).range(1..))]
    #[arg(help_heading = "Parallelism")]
    pub micro_batch_size: Option<u64>,
    /// Shard the model and the optimizer among the ranks, instead of copying them
    #[arg(long, help_heading = "Parallelism")]
    pub fsdp: bool,
    /// Split each layer among this many ranks, and shard as --fsdp does among those groups
    #[arg(long, value_name = "N", default_value_t = Self::default().tp)]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = "Parallelism")]
    pub tp: u32,
    /// Compute in bfloat16; weights, gradients and optimizer state stay in float32
    #[arg(long, help_heading = "Parallelism")]
    pub bf16: bool,
    /// Save memory by computing each layer again in the backward pass
    #[arg(long, help_heading = "Parallelism")]
    pub activation_checkpointing: bool,

    /// How the run is looked after.
    #[command(flatten)]
    #[serde(flatten)]
    pub supervision: Supervision,
}

/// The loader's own limit.
const MAX_STEPS: u64 = 1 << 40;

impl Default for Options {
    fn default() -> Self {
        let LoaderOptions {
            noise_density, mean_span_length, cache_size, validation_fraction, ..
        } = LoaderOptions::default();
        Self {
            data: Vec::new(),
            model: String::new(),
            from_scratch: false,
            run_dir: String::new(),
            steps: 0,
            seed: 0,
            save_every: 100,
            keep_last: None,
            mirrors: Vec::new(),
            storage_timeout: None,
            local_dir: None,
            upload_limit: None,
            export: None,
            weights: Vec::new(),
            seq_len: 256,
            global_batch_size: 8.into(),
            packing: Packing::Auto,
            objective: None,
            document_masks: false,
            noise_density,
            mean_span_length,
            cache_dir: None,
            cache_size,
            validate_every: None,
            validation_fraction,
            validation_batches: 8,
            lr: None,
            warmup_steps: None,
            decay: Decay::Cosine,
            decay_steps: None,
            final_lr_share: 0.1,
            beta1: 0.9,
            beta2: 0.95,
            weight_decay: 0.1,
            clip: 1.0,
            dropout: 0.0,
            micro_batch_size: None,
            fsdp: false,
            tp: 1,
            bf16: false,
            activation_checkpointing: false,
            supervision: Supervision::default(),
        }
    }
}

/// How the learning rate falls from its peak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decay {
    /// Along half a cosine
    Cosine,
    /// Along a straight line
    Linear,
    /// It stays at the peak
    None,
}

pub(crate) fn require(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(message())) }
}

impl Options {
    /// The defaults, with the four settings that have none.
    pub fn new(data: &str, model: &str, run_dir: &str, steps: u64) -> Self {
        let (data, model, run_dir) = (vec![data.into()], model.into(), run_dir.into());
        Self { data, model, run_dir, steps, ..Self::default() }
    }

    /// The location of `name` in the run's folder.
    pub(crate) fn in_run(&self, name: &str) -> String {
        format!("{}/{name}", self.run_dir.trim_end_matches('/'))
    }

    pub(crate) fn to_json(&self) -> Result<serde_json::Value> {
        serde_json::to_value(self).map_err(|error| Error::invalid(error.to_string()))
    }

    /// Checks what the loader and the checkpointer do not.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        let (datasets, weights) = (self.data.len(), self.weights.len());
        let given = [
            ("--data", datasets > 0),
            ("--model", !self.model.is_empty()),
            ("--run-dir", !self.run_dir.is_empty()),
            ("--export", !self.export.as_ref().is_some_and(String::is_empty)),
            ("--mirror", !self.mirrors.iter().any(String::is_empty)),
        ];
        for (flag, given) in given {
            require(given, || format!("{flag} is empty"))?;
        }
        require(weights == datasets || (datasets, weights) == (1, 0), || {
            format!(
                "--data names {datasets} and --weights {weights}; give one weight for each \
                 dataset, as in --data web code --weights 0.8 0.2"
            )
        })?;
        let counts = [
            ("--steps", self.steps),
            ("--save-every", self.save_every),
            ("--micro-batch-size", self.micro_batch_size.unwrap_or(1)),
            ("--tp", self.tp.into()),
            ("--validate-every", self.validate_every.unwrap_or(1)),
            ("--validation-batches", self.validation_batches),
        ];
        for (flag, count) in counts {
            require((1..=MAX_STEPS).contains(&count), || {
                format!("{flag} must be 1 to {MAX_STEPS}, not {count}")
            })?;
        }
        for (flag, size) in [("--weight-decay", self.weight_decay), ("--clip", self.clip)] {
            require(size.is_finite() && size >= 0.0, || {
                format!("{flag} must be finite and not negative, not {size}")
            })?;
        }
        for (flag, share) in
            [("--beta1", self.beta1), ("--beta2", self.beta2), ("--dropout", self.dropout)]
        {
            require((0.0..1.0).contains(&share), || {
                format!("{flag} must be at least 0 and below 1, not {share}")
            })?;
        }
        // A rate of 3e4 is a slip for 3e-4, and would ruin the weights in one step.
        for (flag, share) in
            [("--lr", self.lr.unwrap_or(0.0)), ("--final-lr-share", self.final_lr_share)]
        {
            require((0.0..=1.0).contains(&share), || {
                format!("{flag} must be 0 to 1, not {share}")
            })?;
        }
        self.supervision.check(crate::flags::flag)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    #[test]
    fn flags_and_keys_have_the_same_defaults() {
        let line = "train --data d --model m --run-dir r --steps 5".split(' ');
        let matches = Options::augment_args(Command::new("train")).get_matches_from(line);
        let keys = serde_json::json!({"data": ["d"], "model": "m", "run_dir": "r", "steps": 5});
        assert_eq!(Options::from_arg_matches(&matches).unwrap(), Options::new("d", "m", "r", 5));
        assert_eq!(Options::deserialize(keys).unwrap(), Options::new("d", "m", "r", 5));
    }
}
