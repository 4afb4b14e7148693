//! What a user asks of a loader.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use serde::{
    Deserialize, Serialize,
    de::{IntoDeserializer, value},
};
use shardmill_store::{DiskCache, Error, Location, Result};

pub(crate) const MAX_SEQ_LEN: usize = 1 << 24;
pub(crate) const MAX_BATCH_SIZE: u64 = 1 << 20;
pub(crate) const MAX_STEP: u64 = 1 << 40;
pub(crate) const MAX_SOURCES: usize = 1 << 16;
/// Sources times changes of weights.
pub(crate) const MAX_WEIGHTS: usize = 1 << 22;
pub(crate) const MAX_RANK_TOKENS: u64 = 1 << 28;

/// The settings of a [`Loader`](crate::Loader). `docs/loader.md` is the manual.
///
/// Releases add fields, so end a literal with `..Default::default()`. With the feature `clap`, it
/// also declares the flags of `shardmill train`, which sets the skipped options itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct LoaderOptions {
    /// The datasets to mix.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub sources: Vec<Source>,
    /// Tokens in a row.
    #[cfg_attr(feature = "clap", arg(long, value_name = "L"))]
    #[cfg_attr(feature = "clap", arg(default_value_t = Self::default().seq_len))]
    pub seq_len: usize,
    /// Rows in a step, over all ranks. As text, 8,1000:16 changes it at step 1000.
    #[cfg_attr(feature = "clap", arg(long, value_name = "G", default_value = "32"))]
    pub global_batch_size: Schedule<u64>,
    /// Decides the order and the noise.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub seed: u64,
    /// This process among the data-parallel ranks.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub rank: usize,
    /// How many data-parallel ranks share each step.
    #[cfg_attr(feature = "clap", arg(skip = Self::default().world_size))]
    pub world_size: usize,
    /// This process among the context-parallel ranks.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub context_rank: usize,
    /// How many context-parallel ranks share each row.
    #[cfg_attr(feature = "clap", arg(skip = Self::default().context_size))]
    pub context_size: usize,
    /// How they share it.
    #[cfg_attr(feature = "clap", arg(skip = Self::default().context_layout))]
    pub context_layout: ContextLayout,
    /// End when a source has been read this many times. `None` is endless.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub epochs: Option<u64>,
    /// Drop a last batch that is not full, instead of padding it.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub drop_last: bool,
    /// `false` reads the rows in stored order, the last partial one included.
    #[cfg_attr(feature = "clap", arg(skip = Self::default().shuffle))]
    pub shuffle: bool,
    /// Which documents of each dataset to read.
    #[cfg_attr(feature = "clap", arg(skip = Self::default().split))]
    pub split: Split,
    /// The share of documents in the validation split.
    #[cfg_attr(feature = "clap", arg(long, value_name = "SHARE"))]
    #[cfg_attr(feature = "clap", arg(default_value_t = Self::default().validation_fraction))]
    pub validation_fraction: f64,
    /// How documents become rows: concat, best_fit, whole or none; auto is whole for data with loss
    /// masks, else concat.
    #[cfg_attr(feature = "clap", arg(long, default_value = "auto"))]
    pub packing: Packing,
    /// How rows become inputs and targets.
    #[cfg_attr(feature = "clap", arg(skip = Self::default().objective))]
    pub objective: Objective,
    /// Add the documents' positions and boundaries, and let no target cross one.
    #[cfg_attr(feature = "clap", arg(long))]
    pub document_masks: bool,
    /// For span corruption and UL2: `false` joins inputs and targets in one row, for a decoder.
    #[cfg_attr(feature = "clap", arg(skip = Self::default().encoder_decoder))]
    pub encoder_decoder: bool,
    /// The share of tokens that span corruption hides.
    #[cfg_attr(feature = "clap", arg(long, value_name = "SHARE"))]
    #[cfg_attr(feature = "clap", arg(default_value_t = Self::default().noise_density))]
    pub noise_density: f64,
    /// The mean length of the spans it hides.
    #[cfg_attr(feature = "clap", arg(long, value_name = "TOKENS"))]
    #[cfg_attr(feature = "clap", arg(default_value_t = Self::default().mean_span_length))]
    pub mean_span_length: f64,
    /// The bytes that this loader may hold: tokens read ahead or in use, and batches made ahead.
    #[cfg_attr(feature = "clap", arg(id = "loader_memory_budget", long = "loader-memory-budget"))]
    #[cfg_attr(feature = "clap", arg(value_name = "SIZE", default_value = "320MiB"))]
    #[cfg_attr(feature = "clap", arg(value_parser = shardmill_store::parse_bytes))]
    pub memory_budget: u64,
    /// The seconds of training to read ahead, as far as the memory allows.
    #[cfg_attr(feature = "clap", arg(long, value_name = "SECONDS"))]
    #[cfg_attr(feature = "clap", arg(default_value_t = Self::default().read_ahead))]
    pub read_ahead: f64,
    /// A local folder that keeps what is read for all of a node's ranks, and `best_fit` plans.
    /// A URL keeps only the plans.
    #[cfg_attr(feature = "clap", arg(long, value_name = "DIR"))]
    pub cache_dir: Option<String>,
    /// The bytes that reads may take there. With 0 it keeps only the plans.
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", default_value = "16GiB"))]
    #[cfg_attr(feature = "clap", arg(requires = "cache_dir"))]
    #[cfg_attr(feature = "clap", arg(value_parser = shardmill_store::parse_bytes))]
    pub cache_size: u64,
    /// The seconds that a call to a source may go without progress. `None` is 300.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub storage_timeout: Option<f64>,
}

impl Default for LoaderOptions {
    fn default() -> Self {
        Self {
            sources: Vec::new(),
            seq_len: 2048,
            global_batch_size: 32.into(),
            seed: 0,
            rank: 0,
            world_size: 1,
            context_rank: 0,
            context_size: 1,
            context_layout: ContextLayout::Contiguous,
            epochs: None,
            drop_last: false,
            shuffle: true,
            split: Split::All,
            validation_fraction: 0.01,
            packing: Packing::Auto,
            objective: Objective::Causal,
            document_masks: false,
            encoder_decoder: true,
            noise_density: 0.15,
            mean_span_length: 3.0,
            memory_budget: 320 << 20,
            read_ahead: 120.0,
            cache_dir: None,
            cache_size: 16 << 30,
            storage_timeout: None,
        }
    }
}

/// A dataset and its share of the samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// A path or URL.
    pub location: String,
    /// Relative to the other sources' weights.
    pub weight: Schedule<f64>,
}

impl Source {
    /// The dataset at `location`, with a weight or a schedule of weights.
    pub fn new(location: impl Into<String>, weight: impl Into<Schedule<f64>>) -> Self {
        Self { location: location.into(), weight: weight.into() }
    }
}

/// A value that may change at given steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number, or pairs of a step and a number")]
pub enum Schedule<T> {
    /// The same at every step.
    Fixed(T),
    /// Each value holds from its step until the next. The first step is 1.
    Steps(Vec<(u64, T)>),
}

impl<T> From<T> for Schedule<T> {
    fn from(value: T) -> Self {
        Self::Fixed(value)
    }
}

/// `VALUE`, or `VALUE,STEP:VALUE,...` for one that changes at those steps.
impl<T: FromStr<Err: Display>> FromStr for Schedule<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = |text: &str| text.parse().map_err(|error| format!("{text:?}: {error}"));
        let Some((first, later)) = text.split_once(',') else {
            return value(text).map(Self::Fixed);
        };
        let mut changes = vec![(1, value(first)?)];
        for change in later.split(',') {
            let parts =
                change.split_once(':').and_then(|(step, to)| Some((step.parse().ok()?, to)));
            let (step, to) = parts.ok_or_else(|| {
                format!("{change:?} is not STEP:VALUE; a schedule reads like 8,1000:16")
            })?;
            changes.push((step, value(to)?));
        }
        Ok(Self::Steps(changes))
    }
}

impl<T: Copy> Schedule<T> {
    /// The values by their first steps.
    pub(crate) fn changes(&self, what: &str) -> Result<BTreeMap<u64, T>> {
        let pairs = match self {
            Self::Fixed(value) => return Ok([(1, *value)].into()),
            Self::Steps(pairs) => pairs,
        };
        let changes: BTreeMap<u64, T> = pairs.iter().copied().collect();
        let sound = changes.keys().next() == Some(&1) && changes.len() == pairs.len();
        require(sound && changes.keys().all(|&step| step <= MAX_STEP), || {
            format!("the schedule of {what} must start at step 1 and name each step once")
        })?;
        Ok(changes)
    }
}

/// How documents become rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Packing {
    /// For each source, what a loaded state says. Otherwise [`Whole`](Self::Whole) for a source
    /// with loss masks, and [`Concat`](Self::Concat) for any other.
    Auto,
    /// Join all documents and cut wherever a row is full.
    Concat,
    /// Fill rows with whole documents and the parts of those that are longer than a row. A source
    /// of over 2²⁷ documents has shorter ones cut too, where its rows would otherwise have gaps.
    BestFit,
    /// Fill rows with whole documents. One that is longer than a row loses its end, so no token is
    /// ever trained without the start of its document.
    Whole,
    /// One document a row, padded or truncated.
    None,
}

impl FromStr for Packing {
    type Err = value::Error;

    fn from_str(text: &str) -> Result<Self, value::Error> {
        Self::deserialize(text.replace('-', "_").into_deserializer())
    }
}

/// How rows become inputs and targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    /// Predict each next token.
    Causal,
    /// See a prefix both ways, and predict the rest.
    PrefixLm,
    /// T5's: restore hidden spans.
    SpanCorruption,
    /// UL2's mixture of seven denoisers.
    Ul2,
}

impl FromStr for Objective {
    type Err = value::Error;

    fn from_str(text: &str) -> Result<Self, value::Error> {
        Self::deserialize(text.replace('-', "_").into_deserializer())
    }
}

/// Which documents of a dataset are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    /// Every one.
    All,
    /// Those that are not held out.
    Train,
    /// Those that are held out.
    Validation,
}

/// Which tokens of a row a context-parallel rank gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContextLayout {
    /// Part `r` of `n`.
    Contiguous,
    /// Parts `r` and `2n - 1 - r` of `2n`, which balances causal attention.
    Zigzag,
}

pub(crate) fn require(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(message())) }
}

impl LoaderOptions {
    pub(crate) fn check(&self) -> Result<()> {
        require((1..=MAX_SOURCES).contains(&self.sources.len()), || {
            format!("a loader needs 1 to {MAX_SOURCES} datasets, not {}", self.sources.len())
        })?;
        require(i64::try_from(self.seed).is_ok(), || "seed must be below 2**63".into())?;
        require(self.epochs != Some(0), || "epochs must be at least 1, or none".into())?;
        require(self.rank < self.world_size, || {
            format!("rank {} is not below world_size {}", self.rank, self.world_size)
        })?;
        require(self.context_rank < self.context_size, || {
            let Self { context_rank, context_size, .. } = self;
            format!("context_rank {context_rank} is not below context_size {context_size}")
        })?;
        require(self.validation_fraction > 0.0 && self.validation_fraction < 1.0, || {
            format!("validation_fraction must be between 0 and 1, not {}", self.validation_fraction)
        })?;
        require(self.read_ahead >= 0.0, || {
            format!("read_ahead must be 0 or more seconds, not {}", self.read_ahead)
        })?;
        let sizes = self.global_batch_size.changes("global_batch_size")?;
        sizes.values().try_for_each(|&size| self.check_batch_size(size))?;
        // A resume may lie past all the others.
        sizes.values().next_back().map_or(Ok(()), |&size| self.check_shared(size))
    }

    pub(crate) fn disk_cache(&self) -> Result<Option<DiskCache>> {
        let folder = self.cache_dir.as_deref().and_then(|it| Location::parse(it).local_path());
        let folder = folder.filter(|_| self.cache_size > 0);
        folder.map(|folder| DiskCache::new(folder, self.cache_size)).transpose()
    }

    /// Checks that the ranks can share a step of `size` rows.
    pub(crate) fn check_shared(&self, size: u64) -> Result<()> {
        let ranks = self.world_size as u64;
        require(size.is_multiple_of(ranks), || {
            let sizes = match (size / ranks * ranks, size.div_ceil(ranks) * ranks) {
                (0, above) => format!("{above} or {}", above.saturating_mul(2)),
                (below, above) => format!("{below} or {above}"),
            };
            format!("global_batch_size {size} does not divide among {ranks} ranks; use {sizes}")
        })
    }

    fn check_batch_size(&self, size: u64) -> Result<()> {
        require((1..=MAX_BATCH_SIZE).contains(&size), || {
            format!("global_batch_size must be 1 to {MAX_BATCH_SIZE} rows, not {size}")
        })?;
        let ranks = self.world_size as u64;
        require((size / ranks).saturating_mul(self.seq_len as u64) <= MAX_RANK_TOKENS, || {
            format!(
                "{} rows of {} tokens exceed the {MAX_RANK_TOKENS} tokens that one rank's batch \
                 may hold; global_batch_size counts rows, not tokens",
                size / ranks,
                self.seq_len
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_is_a_first_value_and_its_changes() {
        assert_eq!("0.5".parse(), Ok(Schedule::Fixed(0.5)));
        assert_eq!("8,10:16,20:4".parse(), Ok(Schedule::Steps(vec![(1, 8), (10, 16), (20, 4)])));
        for wrong in ["", "8,", "8,16", "8,x:16", "8,10:", "1:8"] {
            assert!(wrong.parse::<Schedule<u64>>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_unknown_name_lists_the_known_ones() {
        assert_eq!("best-fit".parse(), Ok(Packing::BestFit));
        assert!("tight".parse::<Packing>().unwrap_err().to_string().contains("best_fit"));
    }
}
