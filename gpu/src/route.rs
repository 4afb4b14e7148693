//! Which way bytes take to a device, and why.

use std::fmt;

use serde::Serialize;
use shardmill_store::{Error, Result};

/// Names the fastest path that may be tried.
const VARIABLE: &str = "SHARDMILL_GPU_PATH";

/// A way between storage and a device, from the slowest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Path {
    /// Ordinary copies, which the caller waits for.
    Plain,
    /// Through pinned host memory, on side streams.
    Pinned,
    /// From the file to the device, by GPUDirect Storage.
    Direct,
}

/// The path that is taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Route {
    /// Which.
    pub path: Path,
    /// Why no faster one is, or what the fastest carries.
    pub reason: String,
}

impl Route {
    /// `path`, for that reason.
    pub fn new(path: Path, reason: impl fmt::Display) -> Self {
        Self { path, reason: reason.to_string() }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = match self.path {
            Path::Plain => "plain copies",
            Path::Pinned => "pinned memory",
            Path::Direct => "GPUDirect Storage",
        };
        write!(f, "{path}: {}", self.reason)
    }
}

impl Path {
    /// The path that `SHARDMILL_GPU_PATH` names, if it is set. No faster one is tried, and by
    /// default none faster than [`Path::Pinned`].
    pub fn chosen() -> Result<Option<Self>> {
        match std::env::var(VARIABLE).unwrap_or_default().as_str() {
            "" => Ok(None),
            "plain" => Ok(Some(Self::Plain)),
            "pinned" => Ok(Some(Self::Pinned)),
            "direct" => Ok(Some(Self::Direct)),
            other => Err(Error::invalid(format!(
                "{VARIABLE} must be plain, pinned or direct, not {other:?}"
            ))),
        }
    }
}

/// Fails, with the reason, if `path` may not be tried. cuFile is opt-in, since it has not run on
/// hardware, changes settings of the whole process, and can crash it at exit.
pub fn require_allowed(path: Path) -> Result<()> {
    match Path::chosen()? {
        Some(chosen) if chosen < path => Err(Error::invalid(format!("{VARIABLE} asks for it"))),
        None if path == Path::Direct => {
            Err(Error::invalid(format!("GPUDirect Storage is tried only with {VARIABLE}=direct")))
        }
        _ => Ok(()),
    }
}
