//! What to train, on what, and how.

use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use shardmill_loader::{LoaderOptions, Objective, Schedule};
use shardmill_store::{Error, Result};

use super::loader_settings;
use crate::{
    check::{defaults, require_option},
    supervisor::Supervision,
};

/// The settings of a run, which are also the flags of `shardmill train`. Every node needs the same,
/// though its paths may differ. `check_replicas` is off unless it is given.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[serde(default)]
#[command(mut_arg("seq_len", |flag| flag.default_value("256")))]
#[command(mut_arg("global_batch_size", |flag| flag.default_value("8")))]
#[command(mut_arg("validation_fraction", |flag| flag.requires("validate_every")))]
#[non_exhaustive]
pub struct Options {
    /// One or more datasets: paths or bucket URLs (s3://, gs://, az://)
    #[arg(long, value_name = "DATASET", num_args = 1.., required = true)]
    pub data: Vec<String>,
    /// A model's name on the Hugging Face Hub, a folder with one, or "tiny"
    ///
    /// tiny is a Llama with 2 layers, width 64 and tied embeddings. It is sized for the data's
    /// vocabulary and the objective's special tokens, so a resume cannot change their number.
    ///
    /// A pretrained model's tokenizer is compared with the data's id by id. If the model has none,
    /// its embeddings may outnumber the data's tokens by a sixteenth plus 256. Of ids that were
    /// imported without their tokenizer, only the end token can be checked.
    #[arg(long, value_name = "NAME|DIR|tiny")]
    pub model: String,
    /// Take only the model's config, and start from random weights
    #[arg(long)]
    pub from_scratch: bool,
    /// The run's folder or bucket URL; training goes on from the latest checkpoint there
    #[arg(long, value_name = "RUN")]
    pub run_dir: String,
    /// The step at which the run ends; it fails after 100 steps in a row without a target
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_STEPS))]
    pub steps: u64,
    /// Decides the order of the data, the first weights and the dropout
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub seed: u64,
    /// Save a checkpoint at every multiple of this step, and at the last step
    #[arg(long, value_name = "K", default_value_t = SAVE_EVERY)]
    #[arg(value_parser = save_every, conflicts_with = "save_minutes")]
    pub save_every: u64,
    /// When the run has finished, write its model here, for transformers' from_pretrained
    #[arg(long, value_name = "DIR")]
    pub export: Option<String>,

    /// Each dataset's share of the rows; 0.8,1000:0.2 changes one at step 1000
    #[arg(long, help_heading = "Data", value_name = "W", num_args = 1..)]
    pub weights: Vec<Schedule<f64>>,
    /// causal, prefix_lm, span_corruption or ul2 [default: span_corruption for an encoder-decoder, else causal]
    #[arg(long, help_heading = "Data")]
    pub objective: Option<Objective>,
    /// Hold documents out of each dataset, and measure their loss at each multiple of this step
    #[arg(long, help_heading = "Data", value_name = "K")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub validate_every: Option<u64>,
    /// The most global batches of each dataset that are measured
    #[arg(long, help_heading = "Data", value_name = "N", requires = "validate_every")]
    #[arg(default_value_t = VALIDATION_BATCHES)]
    pub validation_batches: u64,

    /// Its `mirrors` are the folders of other runs, and its `run` stays `main`.
    #[command(flatten)]
    #[serde(flatten)]
    pub checkpoints: shardmill_ckpt::Options,
    /// How the weights are updated.
    #[command(flatten)]
    #[serde(flatten)]
    pub optimizer: OptimizerOptions,
    /// How the ranks share the work.
    #[command(flatten)]
    #[serde(flatten)]
    pub parallel: ParallelOptions,
    /// When to stop and to rewind, and what to begin from.
    #[command(flatten)]
    #[serde(flatten)]
    pub supervision: Supervision,
    /// Only the options that have a flag may be changed. It comes last because it is read from the
    /// settings that no other field has taken, and refuses the unknown ones.
    #[command(flatten, next_help_heading = "Data")]
    #[serde(flatten, with = "loader_settings")]
    pub loader: LoaderOptions,
}

/// The loader's own limit.
const MAX_STEPS: u64 = 1 << 40;
const SAVE_EVERY: u64 = 100;
const VALIDATION_BATCHES: u64 = 8;

/// A number of steps. Whoever gives a time is told of the flag for that.
fn save_every(text: &str) -> Result<u64, &'static str> {
    let steps = text.parse().ok().filter(|&steps| steps > 0);
    steps.ok_or("give a number of steps from 1, or else --save-minutes MINUTES|auto")
}

impl Default for Options {
    fn default() -> Self {
        Self {
            data: Vec::new(),
            model: String::new(),
            from_scratch: false,
            run_dir: String::new(),
            steps: 0,
            seed: 0,
            save_every: SAVE_EVERY,
            export: None,
            weights: Vec::new(),
            objective: None,
            validate_every: None,
            validation_batches: VALIDATION_BATCHES,
            checkpoints: <_>::default(),
            optimizer: <_>::default(),
            parallel: <_>::default(),
            supervision: <_>::default(),
            loader: loader_settings::defaults(),
        }
    }
}

/// AdamW, and the schedule of its learning rate.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "Optimizer")]
#[non_exhaustive]
pub struct OptimizerOptions {
    /// AdamW's peak learning rate [default: 0.003 for tiny, else 0.0003]
    #[arg(long, value_name = "RATE")]
    pub lr: Option<f64>,
    /// The steps over which the rate rises to its peak [default: 5% of --steps]
    #[arg(long, value_name = "N")]
    pub warmup_steps: Option<u64>,
    /// How the rate falls
    #[arg(long, default_value = "cosine")]
    pub decay: Decay,
    /// Hold the peak, and fall only over this many last steps [default: all after the warm-up]
    #[arg(long, value_name = "N")]
    pub decay_steps: Option<u64>,
    /// The last step's rate, as a share of the peak
    #[arg(long, value_name = "SHARE", default_value_t = 0.1)]
    pub final_lr_share: f64,
    /// AdamW's decay of the mean gradient
    #[arg(long, value_name = "B", default_value_t = 0.9)]
    pub beta1: f64,
    /// AdamW's decay of the mean squared gradient
    #[arg(long, value_name = "B", default_value_t = 0.95)]
    pub beta2: f64,
    /// For matrices; biases and norms have none
    #[arg(long, value_name = "RATE", default_value_t = 0.1)]
    pub weight_decay: f64,
    /// Scale the gradient down to this norm; 0 never does
    #[arg(long, value_name = "NORM", default_value_t = 1.0)]
    pub clip: f64,
    /// Replaces every dropout probability in the model's config; LayerDrop is always off
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    pub dropout: f64,
}

impl Default for OptimizerOptions {
    fn default() -> Self {
        defaults()
    }
}

/// How the ranks share a step, and how they save memory.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "Parallelism")]
#[non_exhaustive]
pub struct ParallelOptions {
    /// The most rows that a rank computes at once; gradients add up [default: all of its rows]
    #[arg(long, value_name = "ROWS", value_parser = value_parser!(u64).range(1..))]
    pub micro_batch_size: Option<u64>,
    /// Shard the model and the optimizer among the ranks, instead of copying them
    #[arg(long)]
    pub fsdp: bool,
    /// Split each layer among this many ranks, and shard as --fsdp does among those groups
    ///
    /// The ranks of a group are neighbours and read the same rows. N must divide the heads. The
    /// embeddings and the output layer are sharded but not split.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub tp: u32,
    /// Compute in bfloat16; weights, gradients and optimizer state stay in float32
    #[arg(long)]
    pub bf16: bool,
    /// Save memory by computing each layer again in the backward pass
    #[arg(long)]
    pub activation_checkpointing: bool,
    /// How attention is computed; the CPU trains only with sdpa and eager [default: transformers' choice, which is sdpa for most models]
    #[arg(long, value_name = "KIND")]
    pub attention: Option<Attention>,
}

/// An implementation of attention, by its name in transformers. None loads a model's own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Attention {
    /// PyTorch's fused kernels; document masks take one dense mask for each micro-batch
    Sdpa,
    /// FlexAttention, which is compiled at the first step and skips masked blocks
    FlexAttention,
    /// FlashAttention 2, which needs its package and --bf16, and no mask
    #[serde(rename = "flash_attention_2")]
    #[value(name = "flash_attention_2")]
    FlashAttention2,
    /// FlashAttention 3, likewise
    #[serde(rename = "flash_attention_3")]
    #[value(name = "flash_attention_3")]
    FlashAttention3,
    /// Plain matrix products, which keep every score in memory
    Eager,
}

impl Default for ParallelOptions {
    fn default() -> Self {
        defaults()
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

impl Options {
    /// The defaults, with the four settings that have none.
    pub fn new(data: &str, model: &str, run_dir: &str, steps: u64) -> Self {
        let (data, model, run_dir) = (vec![data.into()], model.into(), run_dir.into());
        Self { data, model, run_dir, steps, ..Self::default() }
    }

    /// Each option's value, by its name.
    pub(super) fn to_map(&self) -> Map<String, Value> {
        json!(self).as_object().cloned().unwrap_or_default()
    }

    /// Checks all that can be checked without the data and the model.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        let Self { loader, optimizer, parallel, .. } = self;
        let given = [
            ("data", !self.data.is_empty()),
            ("model", !self.model.is_empty()),
            ("run_dir", !self.run_dir.is_empty()),
            ("export", !self.export.as_ref().is_some_and(String::is_empty)),
            ("mirrors", !self.checkpoints.mirrors.iter().any(String::is_empty)),
        ];
        for (name, is_given) in given {
            require_option(is_given, name, "is empty")?;
        }
        let (datasets, weights) = (self.data.len(), self.weights.len());
        if weights != datasets && (datasets, weights) != (1, 0) {
            let message = format!("there are {datasets} dataset(s) and {weights} weight(s)");
            let hint = "give one weight for each dataset, as in {data} web code {weights} 0.8 0.2";
            return Err(Error::invalid(message).with_hint(hint));
        }
        let counts = [
            ("steps", self.steps),
            ("save_every", self.save_every),
            ("micro_batch_size", parallel.micro_batch_size.unwrap_or(1)),
            ("tp", parallel.tp.into()),
            ("validate_every", self.validate_every.unwrap_or(1)),
            ("validation_batches", self.validation_batches),
        ];
        for (name, count) in counts {
            let rule = format_args!("must be 1 to {MAX_STEPS}, not {count}");
            require_option((1..=MAX_STEPS).contains(&count), name, rule)?;
        }
        let &OptimizerOptions { lr, final_lr_share, beta1, beta2, dropout, .. } = optimizer;
        for (name, size) in [
            ("weight_decay", optimizer.weight_decay),
            ("clip", optimizer.clip),
            ("read_ahead", loader.read_ahead),
        ] {
            let rule = format_args!("must be finite and not negative, not {size}");
            require_option(size.is_finite() && size >= 0.0, name, rule)?;
        }
        for (name, share) in [("beta1", beta1), ("beta2", beta2), ("dropout", dropout)] {
            let rule = format_args!("must be at least 0 and below 1, not {share}");
            require_option((0.0..1.0).contains(&share), name, rule)?;
        }
        // A rate of 3e4 is a slip for 3e-4, and would ruin the weights in one step.
        for (name, share) in [("lr", lr.unwrap_or(0.0)), ("final_lr_share", final_lr_share)] {
            let rule = format_args!("must be 0 to 1, not {share}");
            require_option((0.0..=1.0).contains(&share), name, rule)?;
        }
        let is_flash = matches!(
            parallel.attention,
            Some(Attention::FlashAttention2 | Attention::FlashAttention3)
        );
        require_option(!is_flash || parallel.bf16, "attention", "names a kernel for bfloat16")
            .map_err(|error| error.with_hint("give {bf16}, or {attention} sdpa"))?;
        if self.supervision.ranks_by_validation() {
            let rule = "needs a validation to rank by";
            let hint = "give {validate_every}, or {best_metric} loss";
            require_option(self.validate_every.is_some(), "keep_best", rule)
                .map_err(|error| error.with_hint(hint))?;
            let named = self.supervision.best_metric.split_once('/').map(|(_, name)| name.into());
            let is_known = named.is_none_or(|name| self.data.contains(&name));
            let rule = format_args!("must name one of the datasets {:?}", self.data);
            require_option(is_known, "best_metric", rule)?;
        }
        loader_settings::check(loader)?;
        self.checkpoints.check()?;
        self.supervision.check(&self.checkpoints)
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

    #[test]
    fn stored_settings_are_flat_and_an_unknown_one_is_refused() {
        let mut options = Options::new("d", "m", "r", 5);
        options.checkpoints.keep_every = Some(7);
        options.optimizer.lr = Some(0.5);
        options.loader.memory_budget = 9;
        let mut stored = options.to_map();
        assert_eq!((&stored["keep_every"], &stored["lr"]), (&json!(7), &json!(0.5)));
        assert!(stored["loader_memory_budget"] == 9 && !stored.contains_key("rank"));
        assert_eq!(Options::deserialize(&stored).unwrap(), options);
        stored.insert("momentum".into(), json!(1));
        assert!(Options::deserialize(&stored).is_err());
    }
}
