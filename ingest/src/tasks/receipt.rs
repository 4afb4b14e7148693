//! The receipt that a finished task leaves in the store.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use shardmill_shards::Shard;
use shardmill_store::{FileRef, Hash, sealed::Sealed};

use crate::{Counts, input::Part, pipeline::ResumePoint, spill::SortedRun, split::Values};

/// What a task's files looked like before it read them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub sizes: Hash,
    /// `None` unless each file has one.
    pub dates: Option<Hash>,
}

impl Stamp {
    pub(super) fn of(task: &[Part]) -> Self {
        let sizes: Vec<_> = task.iter().map(|part| part.size).collect();
        let dates: Option<Vec<_>> = task.iter().map(|part| part.date).collect();
        Self { sizes: hash_of(&sizes), dates: dates.as_ref().map(hash_of) }
    }
}

/// What a task has made. All its files are durable.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// Whether it was found in the store, from an earlier run.
    pub resumed: bool,
    pub stamp: Stamp,
    /// The hash of the records that it read.
    pub input_hash: Hash,
    /// If it read a range of lines, their numbers.
    pub rows: Option<Range<u64>>,
    /// What it tokenized, or what it dropped as duplicates.
    pub counts: Counts,
    pub shards: Vec<Shard>,
    #[serde(rename = "pile")]
    pub sorted_run: Option<SortedRun>,
    pub rejects: Option<FileRef>,
    pub dropped: Option<FileRef>,
    pub first_rejected: Option<String>,
    pub first_filtered: Option<String>,
    pub has_ids: bool,
    /// The kept or tested fields that none of its records has.
    #[serde(default)]
    pub missing_fields: Vec<String>,
    /// The values that its documents have for `split_by`.
    #[serde(default)]
    pub values: Values,
    /// A task over a large file that cannot be divided works in subtasks. These came before this
    /// one.
    pub before: Vec<Receipt>,
    /// Where this subtask ends, if that is not the task's end.
    pub mark: Option<ResumePoint>,
}

impl Sealed for Receipt {
    const FORMAT: &'static str = "shardmill-ingest-task";
    const VERSION: u32 = 1;
}

impl Receipt {
    pub(crate) fn subtasks(&self) -> impl Iterator<Item = &Self> {
        self.before.iter().chain([self])
    }

    pub(crate) fn into_subtasks(mut self) -> Vec<Self> {
        let mut subtasks = std::mem::take(&mut self.before);
        subtasks.push(self);
        subtasks
    }

    pub(crate) fn tokens(&self) -> u64 {
        self.subtasks().map(|subtask| subtask.counts.tokens).sum()
    }

    /// Whether the subtasks count as tokenized just what their shards hold.
    pub(super) fn counts_its_shards(&self) -> bool {
        self.subtasks().all(|Self { counts, shards, .. }| {
            let total = |of: fn(&Shard) -> u64| shards.iter().map(of).fold(0, u64::saturating_add);
            (counts.documents, counts.tokens) == (total(|it| it.documents), total(|it| it.tokens))
        })
    }

    /// The path and the size of each of this subtask's files.
    pub(super) fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        let shards = self.shards.iter().flat_map(|shard| [&shard.file, &shard.provenance]);
        let files = shards.chain(&self.rejects).chain(&self.dropped);
        let sorted_run =
            self.sorted_run.iter().map(|sorted_run| (&*sorted_run.path, sorted_run.footer.end));
        files.map(|file| (&*file.path, file.size)).chain(sorted_run)
    }
}

/// The name of the receipt for a task's subtasks so far. It is not the task's own, so that a slow
/// run cannot undo a finished one.
pub(super) fn unfinished(task: Hash) -> Hash {
    Hash(!task.0)
}

/// The hash of plain data.
pub(crate) fn hash_of(value: &impl Serialize) -> Hash {
    Hash::of(&serde_json::to_vec(value).unwrap_or_default())
}
