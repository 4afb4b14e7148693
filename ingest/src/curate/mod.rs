//! Leaving documents out on purpose: by filters, and as duplicates.

pub(crate) mod duplicates;
mod filter;
mod near;
mod sketch;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use self::filter::Condition;
pub(crate) use self::{filter::wrong_length, near::Said};

/// Which documents count as copies of an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dedup {
    /// Those with the same tokens
    Exact,
    /// Those too that share most of their runs of five tokens
    Near,
}
