//! What an ingest tells its caller.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use shardmill_store::Hash;

use crate::Options;

/// How far an ingest has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// What it is doing. Each step starts from 0.
    pub step: Step,
    /// The number of that step, from 1. [`Step::Checking`] counts as a part of the first.
    pub stage: usize,
    /// How many steps the ingest has.
    pub stages: usize,
    /// The bytes of input behind it. After tokenizing, it is only a share of `total`.
    pub done: u64,
    /// What `done` will come to, or 0 while it reads a stream, whose size is not known.
    pub total: u64,
    /// The tokens written.
    pub tokens: u64,
}

/// Takes a step, the bytes of input that it has behind it, and the tokens so far.
pub(crate) type Report<'a> = &'a mut dyn FnMut(Step, u64, u64);

/// The steps of an ingest, in order. A plain one has only [`Step::Tokenizing`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Step {
    /// Reading input that an earlier run has tokenized, to prove it unchanged, or counting the
    /// lines of a few large files.
    Checking,
    /// Records to shards.
    Tokenizing,
    /// Reading the earlier version or other datasets, to find copies of their documents.
    Indexing,
    /// Finding duplicates.
    Matching,
    /// Writing the documents again, without their duplicates.
    Rewriting,
    /// Writing them in their new order.
    Shuffling,
}

impl Step {
    /// The `total` of each step after tokenizing.
    pub(crate) const WHOLE: u64 = 1_000_000;

    /// The steps that follow tokenizing. `appends` says that there are earlier documents.
    pub(crate) fn later(options: &Options, appends: bool) -> impl Iterator<Item = Self> + use<> {
        let dedups = options.copies_sought().is_some();
        let indexes = (options.dedup.is_some() && appends) || !options.dedup_against.is_empty();
        let steps = [
            (Self::Indexing, indexes),
            (Self::Matching, dedups),
            (Self::Rewriting, dedups || options.shuffle),
            (Self::Shuffling, options.shuffle),
        ];
        steps.into_iter().filter_map(|(step, is_needed)| is_needed.then_some(step))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What an ingest made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Its location.
    pub dataset: String,
    /// Its latest version, from 1.
    pub version: u64,
    /// Whether an earlier run of the same ingest had made it.
    pub already_done: bool,
    /// The hash of its documents and its vocabulary.
    pub content_hash: Hash,
    /// The number of its shards.
    pub shards: u64,
    /// The size of its files.
    pub stored_bytes: u64,
    /// The library that made the ids.
    pub engine: String,
    /// The token that ends each document.
    pub eos: Option<Special>,
    /// The token that starts each document.
    pub bos: Option<Special>,
    /// The share of its tokens that have loss, if a mask excludes any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_share: Option<f64>,
    /// The tasks of all its steps.
    pub tasks: u64,
    /// Those of them that it took over from an earlier run or a job array.
    pub resumed_tasks: u64,
    /// The file that lists the bad records, if any were skipped.
    pub rejects_file: Option<String>,
    /// The file that lists what filters and deduplication left out, if they did.
    pub dropped_file: Option<String>,
    /// The dataset of each value of `split_by`.
    pub splits: Vec<Split>,
    /// After a dry run, what the whole input would give. All else is then about the sample.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
    /// What became of this ingest's input.
    #[serde(flatten)]
    pub counts: Counts,
}

/// The dataset of the documents that share a value of `split_by`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Split {
    /// The value as text, up to 200 characters, or `None` for the documents that have none.
    pub value: Option<String>,
    /// Its location.
    pub dataset: String,
    /// Its documents, of all versions.
    pub documents: u64,
    /// Their tokens.
    pub tokens: u64,
}

/// What a dry run expects of the whole input.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// All input files.
    pub files: u64,
    /// Their size, as they are stored.
    pub input_bytes: u64,
    /// The records that would be kept.
    pub documents: u64,
    /// Their tokens.
    pub tokens: u64,
    /// The size of the dataset.
    pub stored_bytes: u64,
    /// How long this machine would take.
    pub seconds: f64,
}

/// A token that is added to each document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Special {
    /// The token, as the vocabulary spells it.
    pub token: String,
    /// Its id.
    pub id: u32,
    /// The flag or file that chose it.
    pub source: String,
}

/// Every record is a document, empty, rejected, filtered, a duplicate or a near duplicate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counts {
    /// The files read.
    pub files: u64,
    /// Their size, as they are stored.
    pub input_bytes: u64,
    /// Their JSON objects, rows, lines or whole texts.
    pub records: u64,
    /// The records kept.
    pub documents: u64,
    /// The records that gave no token.
    pub empty: u64,
    /// The bad records that were skipped.
    pub rejected: u64,
    /// The records that a filter left out.
    pub filtered: u64,
    /// Those left out for having the tokens of an earlier document.
    pub duplicates: u64,
    /// Those left out for being much like an earlier document.
    pub near_duplicates: u64,
    /// The filtered records and the duplicates, each under the first rule that it failed.
    pub dropped_by_rule: BTreeMap<String, u64>,
    /// For each evaluation set, the documents that have one of its passages. A document may count
    /// for several.
    pub contaminated: BTreeMap<String, u64>,
    /// The documents, duplicates included, in which half a surrogate pair became U+FFFD.
    pub repaired: u64,
    /// The size in UTF-8 of the documents that were tokenized, and not copied from a dataset.
    pub text_bytes: u64,
    /// The documents' tokens, start and end tokens included.
    pub tokens: u64,
}

impl Counts {
    pub(crate) fn add(&mut self, other: &Self) {
        // Some were read from a store.
        let add = |sum: &mut u64, more| *sum = sum.saturating_add(more);
        add(&mut self.files, other.files);
        add(&mut self.input_bytes, other.input_bytes);
        add(&mut self.records, other.records);
        add(&mut self.documents, other.documents);
        add(&mut self.empty, other.empty);
        add(&mut self.rejected, other.rejected);
        add(&mut self.filtered, other.filtered);
        add(&mut self.duplicates, other.duplicates);
        add(&mut self.near_duplicates, other.near_duplicates);
        for (rule, count) in &other.dropped_by_rule {
            add(self.dropped_by_rule.entry(rule.clone()).or_default(), *count);
        }
        for (set, count) in &other.contaminated {
            add(self.contaminated.entry(set.clone()).or_default(), *count);
        }
        add(&mut self.repaired, other.repaired);
        add(&mut self.text_bytes, other.text_bytes);
        add(&mut self.tokens, other.tokens);
    }
}
