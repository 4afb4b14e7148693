//! How a run is supervised, and what a loop tells its supervisor.

use std::str::FromStr;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::{Map, Value};
use shardmill_store::{Error, Result, as_flag};

use crate::{
    check::{defaults, require, require_option},
    ledger::MAIN,
};

/// The metric that is the mean of a step's validation losses. Each of them is `validation/NAME`.
pub(super) const VALIDATION: &str = "validation";
const MAX_BEST: usize = 1000;

/// The settings that `shardmill train` and `shardmill.Run` share.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "Supervision")]
#[non_exhaustive]
pub struct Supervision {
    /// Save by the clock instead; "auto" weighs the cost of a save against the rate of failures
    #[arg(long, value_name = "MINUTES|auto|never")]
    pub save_minutes: Option<Minutes>,
    /// Keep the state in --local-dir and on peers this often; "auto" goes by the measured cost
    /// [default: auto with --peer-copies, else never]
    #[arg(long, value_name = "STEPS|auto|never")]
    pub snapshot_every: Option<SnapshotEvery>,
    /// Save each step that is among this many best so far, and keep those from being deleted
    #[arg(long, value_name = "N")]
    pub keep_best: Option<usize>,
    /// What ranks them: validation (the mean of its losses), validation/DATASET, or loss (of the
    /// steps that are saved anyway)
    #[arg(long, value_name = "METRIC", default_value = VALIDATION, requires = "keep_best")]
    pub best_metric: String,
    /// Whether the lowest or the highest metric is the best
    #[arg(long, value_enum, default_value_t, requires = "keep_best")]
    pub best_mode: BestMode,
    /// Save and stop before the job is this old, such as 3h50m
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    #[serde(deserialize_with = "time")]
    pub time_limit: Option<f64>,
    /// End the job when a rank hangs for this long [default: only name it, after 5m]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    #[serde(deserialize_with = "time")]
    pub hang_timeout: Option<f64>,
    /// On a spike or a NaN, go back to a checkpoint and skip data, up to this often in the run
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub max_rewinds: u32,
    /// Skip this many steps on each side of the spike [default: 100, or 1% of a shorter run]
    #[arg(long, value_name = "STEPS")]
    pub skip_around: Option<u64>,
    /// A spike lies at least this share above the recent loss, and far outside its noise
    #[arg(long, value_name = "SHARE", default_value_t = 0.1)]
    pub spike_rise: f64,
    /// Begin as a branch of another run: with its weights, optimizer, step and place in the data
    #[arg(long, value_name = "RUN[@STEP]")]
    pub init_from: Option<String>,
    /// Begin at step 1 with another run's weights alone
    #[arg(long, value_name = "RUN[@STEP]", conflicts_with = "init_from")]
    pub init_weights: Option<String>,
    /// One device's peak, for MFU, such as 989e12 [default: the dense bf16 peak of a known GPU]
    #[arg(long, value_name = "FLOPS")]
    pub peak_flops: Option<f64>,
    /// What training on one token takes, for MFU [default: from the model's size]
    #[arg(long, value_name = "FLOPS")]
    pub flops_per_token: Option<f64>,
}

impl Default for Supervision {
    fn default() -> Self {
        defaults()
    }
}

impl Supervision {
    pub(crate) fn check(&self, checkpoints: &shardmill_ckpt::Options) -> Result<()> {
        if self.snapshots(checkpoints) != SnapshotEvery::Never && checkpoints.local_dir.is_none() {
            let hint = "give {local_dir}, best a folder in memory such as /dev/shm/job";
            return Err(Error::invalid("snapshots need a folder on each node").with_hint(hint));
        }
        let minutes = match self.save_minutes {
            Some(Minutes::Every(minutes)) => Some(minutes),
            _ => None,
        };
        let sizes = [
            ("save_minutes", minutes, 1e7),
            ("time_limit", self.time_limit, 1e9),
            ("hang_timeout", self.hang_timeout, 1e9),
            ("spike_rise", Some(self.spike_rise), 1e9),
            ("peak_flops", self.peak_flops, 1e30),
            ("flops_per_token", self.flops_per_token, 1e30),
        ];
        for (name, size, most) in sizes {
            let size = size.unwrap_or(1.0);
            let rule = format_args!("must be above 0 and at most {most:e}, not {size}");
            require_option(size > 0.0 && size <= most, name, rule)?;
        }
        require_option(
            self.skip_around <= Some(1 << 32),
            "skip_around",
            "must be at most 4294967296",
        )?;
        let is_in_range = self.keep_best.is_none_or(|count| (1..=MAX_BEST).contains(&count));
        require_option(is_in_range, "keep_best", format_args!("must be 1 to {MAX_BEST}"))?;
        let metric = &*self.best_metric;
        require_option(
            metric == "loss" || metric.split('/').next() == Some(VALIDATION),
            "best_metric",
            format_args!("must be validation, validation/NAME or loss, not {metric:?}"),
        )?;
        if self.init_from.is_some() && self.init_weights.is_some() {
            let hint = "give {init_from} or {init_weights}, not both";
            return Err(Error::invalid("a run begins from one checkpoint").with_hint(hint));
        }
        Ok(())
    }

    /// How often snapshots are taken. Copies on peers are made for their sake.
    pub(super) fn snapshots(&self, checkpoints: &shardmill_ckpt::Options) -> SnapshotEvery {
        let has_peers = checkpoints.peer_copies > 0;
        let default = if has_peers { SnapshotEvery::Auto } else { SnapshotEvery::Never };
        self.snapshot_every.unwrap_or(default)
    }

    /// Whether the run keeps its best checkpoints by what its validation finds.
    pub(crate) fn ranks_by_validation(&self) -> bool {
        self.keep_best.is_some() && self.best_metric.starts_with(VALIDATION)
    }
}

/// Which end of a metric's range is the good one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BestMode {
    /// The lowest, as for a loss
    #[default]
    Min,
    /// The highest, as for an accuracy
    Max,
}

/// The time between two saves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Minutes {
    /// What loses least, by the measured cost of a save and the run's rate of failures.
    Auto,
    /// Only the last step is saved, and those that are asked for.
    Never,
    /// This many.
    #[serde(untagged)]
    Every(f64),
}

impl FromStr for Minutes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong =
            |_| format!("{text:?} is neither a number of minutes nor \"auto\" or \"never\"");
        match text {
            "auto" => Ok(Self::Auto),
            "never" => Ok(Self::Never),
            _ => text.parse().map(Self::Every).map_err(wrong),
        }
    }
}

impl<'de> Deserialize<'de> for Minutes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Given::deserialize(deserializer)? {
            Given::Number(minutes) => Ok(Self::Every(minutes)),
            Given::Text(text) => text.parse().map_err(D::Error::custom),
        }
    }
}

/// The steps between two snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SnapshotEvery {
    /// As few as the measured cost of a snapshot allows.
    Auto,
    /// No snapshots are taken.
    Never,
    /// This many.
    #[serde(untagged)]
    Steps(u64),
}

impl FromStr for SnapshotEvery {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.parse()) {
            ("auto", _) => Ok(Self::Auto),
            ("never", _) => Ok(Self::Never),
            (_, Ok(steps @ 1..)) => Ok(Self::Steps(steps)),
            _ => Err(format!("{text:?} is not a number of steps from 1, \"auto\" or \"never\"")),
        }
    }
}

impl<'de> Deserialize<'de> for SnapshotEvery {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Given::deserialize(deserializer)? {
            Given::Number(steps) => steps.to_string(),
            Given::Text(text) => text,
        };
        text.parse().map_err(D::Error::custom)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number or a string")]
enum Given {
    Number(f64),
    Text(String),
}

fn seconds(text: &str) -> Result<f64, String> {
    let spelled = || text.parse::<jiff::Span>().and_then(|span| span.to_duration(DAYS_OF_24_HOURS));
    let seconds = text.parse().or_else(|_| spelled().map(|time| time.as_secs_f64()));
    seconds.map_err(|_| format!("{text:?} is not a time; write seconds, 90m, 3h50m or 3:50:00"))
}

const DAYS_OF_24_HOURS: jiff::SpanRelativeTo<'static> = jiff::SpanRelativeTo::days_are_24_hours();

fn time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let read = |given| match given {
        Given::Number(seconds) => Ok(seconds),
        Given::Text(text) => seconds(&text).map_err(D::Error::custom),
    };
    Option::deserialize(deserializer)?.map(read).transpose()
}

/// What a loop tells its supervisor. It is the same on all ranks, but for paths and the device.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    /// The run's folder or URL.
    pub run_dir: String,
    /// The step at which it ends, if the data does not end before.
    pub steps: Option<u64>,
    /// Save at the multiples of this step, and not by the clock.
    pub save_every: Option<u64>,
    /// Whether the last step is saved only for a stop that comes from outside the loop.
    pub skips_last_save: bool,
    /// The supervisor's options.
    pub supervision: Supervision,
    /// Its `mirrors` are folders of runs too.
    pub checkpoints: shardmill_ckpt::Options,
    /// The keys of the state that hold the weights.
    pub weights: Vec<String>,
    /// What a resume compares with the checkpoint's.
    pub settings: Map<String, Value>,
    /// The device's name, by which its peak is known.
    pub device: String,
    /// Its ordinal, if it is an NVIDIA GPU, for which a job pins its saves' buffers as it starts.
    pub gpu: Option<u32>,
    /// Unless the supervision gives them.
    pub flops_per_token: Option<f64>,
    /// About the size of the whole state.
    pub bytes: u64,
    /// Recompute a step, and change nothing.
    pub replay: Option<Replay>,
    /// Whether it is `shardmill train`.
    #[serde(skip)]
    pub builtin: bool,
    /// The seconds that the job has taken so far.
    #[serde(skip)]
    pub age: f64,
}

impl Plan {
    pub(super) fn check(&self) -> Result<()> {
        require(!self.run_dir.is_empty(), || "the run's location is empty".into())?;
        require_option(self.steps != Some(0), "steps", "must be at least 1")?;
        require_option(self.save_every != Some(0), "save_every", "must be at least 1")?;
        let has_weights = self.supervision.init_weights.is_none() || !self.weights.is_empty();
        require_option(
            has_weights,
            "init_weights",
            "needs a module among the entries of the state",
        )?;
        if self.save_every.is_some() && self.supervision.save_minutes.is_some() {
            let hint = "give {save_every} or {save_minutes}, not both";
            return Err(Error::invalid("a run saves by steps or by the clock").with_hint(hint));
        }
        if self.checkpoints.run != MAIN {
            let hint = "give another location, and {init_from}";
            return Err(Error::invalid("a Run has no branches").with_hint(hint));
        }
        self.supervision.check(&self.checkpoints)
    }

    /// An option's name as the user writes it, for warnings and the ledger.
    pub(super) fn spell(&self, option: &str) -> String {
        if self.builtin { as_flag(option) } else { option.into() }
    }
}

/// Which step to recompute.
#[derive(Clone, Copy, Debug, PartialEq, Args, Deserialize)]
#[non_exhaustive]
pub struct Replay {
    /// The step
    #[arg(long, value_name = "N")]
    pub step: u64,
    /// The job that took it, if several did [default: the last]
    #[arg(long, value_name = "N")]
    pub job: Option<u64>,
    /// The relative difference that always counts as rounding [default: 1e-4, or 5e-3 in bf16]
    #[arg(long, value_name = "SHARE")]
    pub tolerance: Option<f64>,
}

impl Replay {
    /// Of the last time that `step` was taken.
    pub fn new(step: u64) -> Self {
        Self { step, job: None, tolerance: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_people_write_it() {
        for text in ["13800", "230m", "3h50m", "3h 50min", "3:50:00"] {
            assert_eq!(seconds(text), Ok(13800.0), "{text}");
        }
        assert_eq!(seconds("2d"), Ok(172_800.0));
        assert!(seconds("soon").is_err() && seconds("3:50").is_err());
    }

    #[test]
    fn minutes_are_stored_as_they_are_given() {
        assert_eq!(
            serde_json::json!([Minutes::Auto, Minutes::Every(1.5)]).to_string(),
            r#"["auto",1.5]"#
        );
    }
}
