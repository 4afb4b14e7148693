//! Documents that are left out by name: by their file and row, or by their id.

use serde_json::Value;
use shardmill_shards::Origin;
use shardmill_store::{Hash, Result};

use super::list::ValueSet;
use crate::{Options, dropped::Dropped};

/// The rule that the summary counts them under.
pub(crate) const EXCLUDED: &str = "exclude";

pub(crate) struct Excluded(Vec<ValueSet>);

impl Excluded {
    pub(crate) fn load(options: &Options) -> Result<Self> {
        let (lists, names): (Vec<_>, Vec<_>) =
            options.exclude.iter().map(String::as_str).partition(|name| name.starts_with('@'));
        let lists = lists.iter().map(|list| ValueSet::read(&list[1..], options.storage_timeout));
        let names = (!names.is_empty()).then(|| ValueSet::of(names));
        lists.chain(names).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn hashes(&self) -> impl Iterator<Item = Hash> {
        self.0.iter().map(|set| set.hash)
    }

    /// The fewest documents that the names stand for, unless one has two of them.
    pub(crate) fn fewest(&self) -> u64 {
        let names = self.0.iter().map(ValueSet::plain_items).sum::<usize>();
        names.max(usize::from(!self.0.is_empty())) as u64
    }

    pub(crate) fn judge(&self, origin: &Origin) -> Option<Dropped> {
        self.0.first()?;
        let mut names = [origin.to_string()].into_iter().chain(origin.id.clone()).map(Value::from);
        let name = names.find(|name| self.0.iter().any(|set| set.contains(name) == Some(true)))?;
        Some(Dropped { rule: EXCLUDED.into(), cause: format!("--exclude names {name}") })
    }
}
