//! The values of `split_by`, and the folder that each one's dataset gets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardmill_store::{Error, Hash, Result};

use crate::json;

/// Each task writes a shard for each value. FineWeb-2's largest languages fit, and URLs do not.
const MAX_VALUES: usize = 256;
const NAME_BYTES: usize = 64;
const CHARACTERS_SHOWN: usize = 200;
/// The name for documents that lack the field.
const NO_VALUE: &str = "_none";
/// The folders that the whole dataset has beside those of its values.
const RESERVED: [&str; 2] = ["data", "log"];

/// A field's JSON as the value to split by: a text without its quotes, or `None` for null.
pub(crate) fn value(json: &str) -> Option<String> {
    json::id(json)
}

/// The name of a value's folder. It is the value itself if that is a plain word. Any other is made
/// safe and gets a hash after `--`, which no plain word holds, so no two values share a name.
pub(crate) fn name(value: Option<&str>) -> String {
    let Some(value) = value else { return NO_VALUE.into() };
    let is_plain = value.starts_with(char::is_alphanumeric)
        && value.ends_with(char::is_alphanumeric)
        && value.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
        && value.len() <= NAME_BYTES
        && !value.contains("--")
        && !RESERVED.iter().any(|name| name.eq_ignore_ascii_case(value));
    if is_plain {
        return value.into();
    }
    let safe = value.chars().map(|c| if c.is_alphanumeric() { c } else { '_' });
    let safe: String = safe.take(NAME_BYTES / 2).collect();
    format!(
        "{safe}{}--{:016x}",
        if safe.is_empty() { "_" } else { "" },
        Hash::of(value.as_bytes()).0 as u64
    )
}

/// Where the task that has `folder` puts the shards of one value. A later ingest into that value's
/// own dataset does not take this for a work folder of its own.
pub(crate) fn shard_folder(name: &str, folder: &str) -> String {
    format!("{name}/data/split-{}", folder.trim_start_matches("data/"))
}

/// For a path in a [`shard_folder`], the value's name and what follows the task's `data/`.
pub(crate) fn parse_path(path: &str) -> Option<(&str, &str)> {
    path.split_once("/data/split-").filter(|(name, _)| !name.contains('/'))
}

/// The values that were met, by the names of their folders. Long ones are cut short.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Values(pub BTreeMap<String, Option<String>>);

impl Values {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn insert(&mut self, json: &str) {
        let value = value(json);
        let shown = || Some(value.as_ref()?.chars().take(CHARACTERS_SHOWN).collect());
        self.0.entry(name(value.as_deref())).or_insert_with(shown);
    }

    /// Adds the values of `other`, and fails if they become too many for a split by `field`.
    pub(crate) fn merge(&mut self, other: &Self, field: &str) -> Result<()> {
        self.0.extend(other.0.clone());
        if self.0.len() <= MAX_VALUES {
            return Ok(());
        }
        let message = format!(
            "the field {field:?} has more than {MAX_VALUES} values, the most that a split takes"
        );
        Err(Error::invalid(message).with_hint(
            "give {split_by} another field, or keep only some of the values with {filter}",
        ))
    }
}
