//! The settings of a checkpointer and of a load.

use std::{collections::BTreeMap, time::Duration};

use clap::{Args, value_parser};
use serde::{Deserialize, Deserializer, Serialize};
use shardmill_store::{Error, Location, Result, parse_bytes};

use crate::{
    format::{Compression, check_run},
    tensor::tiling::CHUNK_BYTES,
};

/// The smallest [`memory_budget`](Options::memory_budget). Writers hold a few chunks until more
/// arrive, so fewer buffers could stall.
pub const MIN_MEMORY_BUDGET: u64 = 16 * CHUNK_BYTES as u64;
/// Anything less was meant in another unit.
const MIN_LIMIT: u64 = 10_000;
/// Each copy costs a node twice its share of the state.
const MAX_PEER_COPIES: usize = 8;

/// A [`Checkpointer`]'s settings. They must be the same on all ranks, but for `local_dir`.
///
/// They are also Python's keywords, and the flags and the TOML keys of `shardmill train`. Releases
/// add fields, so end a literal with `..Default::default()`.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[group(id = "checkpoints")]
#[command(about = None, long_about = None, next_help_heading = "Checkpoints")]
pub struct Options {
    /// The branch to save to and resume from
    #[arg(skip = Self::default().run)]
    pub run: String,
    /// A folder on each node's fast disk; checkpoints go there first, and from there to the store
    #[arg(long, value_name = "DIR")]
    pub local_dir: Option<String>,
    /// Copy what each rank puts in its local folder to this many other nodes
    #[arg(long, value_name = "N", default_value_t)]
    pub peer_copies: usize,
    /// The most bytes a second that each rank sends to other nodes, such as 1GB
    #[arg(long, value_name = "RATE", value_parser = parse_bytes)]
    #[serde(deserialize_with = "optional_bytes")]
    pub peer_limit: Option<u64>,
    /// The most bytes a second that each rank writes to the store and its mirrors, such as 50MB
    #[arg(long, value_name = "RATE", value_parser = parse_bytes)]
    #[serde(deserialize_with = "optional_bytes")]
    pub upload_limit: Option<u64>,
    /// Delete all but this many of the newest checkpoints [default: keep all]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub keep_last: Option<u64>,
    /// Also keep each checkpoint whose step is a multiple of this; alone, it keeps those and the
    /// latest
    #[arg(long, value_name = "STEPS", value_parser = value_parser!(u64).range(1..))]
    pub keep_every: Option<u64>,
    /// When floating-point tiles are compressed
    #[arg(long, value_enum, default_value_t)]
    pub codec: Compression,
    /// The most bytes that a rank's save buffers may take, such as 8GiB; a larger state streams
    /// through them
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    #[arg(default_value_t = Self::default().memory_budget)]
    #[serde(deserialize_with = "bytes")]
    pub memory_budget: u64,
    /// How long a commit waits without any further rank finishing, and a save on the local disk for
    /// a failing store
    #[arg(long, value_name = "SECONDS", default_value_t = Self::default().timeout)]
    pub timeout: f64,
    /// Fail when a call to storage makes no progress for this long [default: 300, or the store's
    /// own]
    #[arg(long, value_name = "SECONDS")]
    pub storage_timeout: Option<f64>,
    /// Compare the replicas of all tensors, or of none [default: those that nothing keeps equal]
    #[arg(long, value_name = "BOOL")]
    pub check_replicas: Option<bool>,
    /// A second folder or URL, which gets a copy of each checkpoint in the background; may be given
    /// again
    #[arg(long = "mirror", value_name = "RUN")]
    pub mirrors: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            run: "main".into(),
            local_dir: None,
            peer_copies: 0,
            peer_limit: None,
            upload_limit: None,
            keep_last: None,
            keep_every: None,
            codec: Compression::Auto,
            memory_budget: 16 << 30,
            timeout: 1800.0,
            storage_timeout: None,
            check_replicas: None,
            mirrors: Vec::new(),
        }
    }
}

/// A size or a rate, as a number or as text.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected bytes, as a number or like \"50MB\"")]
enum Size {
    Exact(u64),
    Rounded(f64),
    Text(String),
}

impl Size {
    fn bytes<E: serde::de::Error>(self) -> Result<u64, E> {
        match self {
            Self::Exact(bytes) => Ok(bytes),
            Self::Rounded(bytes) => Ok(bytes as u64),
            Self::Text(text) => parse_bytes(&text).map_err(E::custom),
        }
    }
}

fn bytes<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    Size::deserialize(from)?.bytes()
}

fn optional_bytes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    Option::deserialize(from)?.map(Size::bytes).transpose()
}

impl Options {
    pub(crate) fn retention(&self) -> Retention {
        Retention { keep_last: self.keep_last, keep_every: self.keep_every }
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout)
    }

    /// Fails if a setting is out of range, or lacks another that it needs.
    pub fn check(&self) -> Result<()> {
        if self.peer_copies > 0 && self.local_dir.is_none() {
            let error = Error::option("peer_copies", "needs a folder on each node");
            return Err(error.with_hint("give {local_dir}, such as /dev/shm/job"));
        }
        self.check_ranges()
    }

    pub(crate) fn check_ranges(&self) -> Result<()> {
        check_run(&self.run)?;
        self.retention().check()?;
        if let Some(folder) = &self.local_dir
            && Location::parse(folder)
                .local_path()
                .is_none_or(|path| path.is_empty() || path != folder)
        {
            let what = format!("must be the path of a folder on this machine, not {folder:?}");
            return Err(Error::option("local_dir", what));
        }
        for (name, limit) in [("upload_limit", self.upload_limit), ("peer_limit", self.peer_limit)]
        {
            if limit.is_some_and(|limit| limit < MIN_LIMIT) {
                let what = format!("is in bytes a second, and must be at least {MIN_LIMIT}");
                return Err(Error::option(name, what).with_hint("write it like 50MB"));
            }
        }
        if self.peer_copies > MAX_PEER_COPIES {
            return Err(Error::option("peer_copies", format!("must be at most {MAX_PEER_COPIES}")));
        }
        if self.memory_budget < MIN_MEMORY_BUDGET {
            let what = format!("must be at least {MIN_MEMORY_BUDGET} bytes");
            return Err(Error::option("memory_budget", what));
        }
        if !(self.timeout > 0.0 && self.timeout <= 1e9) {
            return Err(Error::option("timeout", "must be a positive number of seconds"));
        }
        Ok(())
    }
}

/// Which of a run's checkpoints are kept, besides the latest and the pinned. With neither set, all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// This many of the newest.
    pub keep_last: Option<u64>,
    /// Those whose step is a multiple of this.
    pub keep_every: Option<u64>,
}

impl Retention {
    pub(crate) fn check(self) -> Result<()> {
        let counts = [("keep_last", self.keep_last), ("keep_every", self.keep_every)];
        let zero = counts.into_iter().find(|(_, count)| *count == Some(0));
        zero.map_or(Ok(()), |(name, _)| Err(Error::option(name, "must be at least 1")))
    }

    pub(crate) fn drops_any(self) -> bool {
        self != Self::default()
    }
}

/// Which checkpoint to load, and how much of it. They must be the same on all ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadOptions {
    /// This step, which must be there and whole. Otherwise the run's latest whole checkpoint.
    pub step: Option<u64>,
    /// Whether a run without a checkpoint is an error.
    pub required: bool,
    /// The [`Reference`](crate::Reference) of a checkpoint to start from while this run has none.
    /// With it, the five options that select and convert apply to that checkpoint alone.
    pub init_from: Option<String>,
    /// Whether to make the loaded step the run's latest at once, and not only by the next save.
    pub rewind: bool,
    /// If any are given, only keys under these are loaded. `*` stands for any text.
    pub prefix: Vec<String>,
    /// Keys under these are not loaded. `*` stands for any text.
    pub exclude: Vec<String>,
    /// New prefixes for stored keys, by the old. They apply before `prefix` and `exclude`.
    pub rename: BTreeMap<String, String>,
    /// Whether to convert between float64, float32, float16 and bfloat16.
    pub cast: bool,
    /// Whether a key that only one side has is an error, and not just a warning.
    pub strict: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            step: None,
            required: false,
            init_from: None,
            rewind: false,
            prefix: Vec::new(),
            exclude: Vec::new(),
            rename: BTreeMap::new(),
            cast: false,
            strict: true,
        }
    }
}
