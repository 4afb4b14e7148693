//! Finding exact and near duplicates.

mod duplicates;
mod near;
mod sketch;
mod words;

pub(crate) use self::{
    duplicates::{Duplicate, Duplicates, Fingerprint, Keys, Numbering, find},
    near::Dialogue,
    words::WordStarts,
};

/// Changes with the way that keys are made, so that keys from unfinished work are made again.
pub(crate) const KEYS_VERSION: u32 = 2;
