//! The tasks that deduplicate and shuffle what is tokenized.

use std::{future::ready, ops::Range, sync::Arc};

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use shardmill_shards::{Dataset, Entry, Origin, Shard};
use shardmill_store::{Hash, Result, retry_if_damaged};

use super::{
    Receipt, Workspace,
    exclusions::{Exclusion, ExclusionLog, FileRow},
};
use crate::{
    Counts, Dedup,
    dedup::{self, Duplicate, Duplicates, Fingerprint, Keys, Numbering},
    memory::trim_heap,
    shuffle::{self, Scatter},
    spill::SortedRun,
    threads::stopped,
};

/// What the tasks of one step share: the sorted runs of the step before.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StepInput {
    pub sorted_runs: Vec<SortedRun>,
    /// The number of the first document in each sorted run of keys.
    pub firsts: Vec<u64>,
    /// The number of documents, those of the earlier version included.
    pub documents: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CurationTask {
    pub name: Hash,
    pub work: Work,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Work {
    /// A shard of the earlier version to a sorted run of keys.
    Index(Shard),
    /// Some partitions of all keys to a sorted run of duplicates.
    Match(Range<usize>),
    /// One task's tokenized documents, numbered from `first`, less their duplicates: to their final
    /// shards, or to a sorted run to be shuffled.
    Rewrite { shards: Vec<Shard>, first: u64 },
    /// Some partitions of the shuffled documents to their final shards.
    Gather(Range<usize>),
}

impl CurationTask {
    pub(crate) fn run(&self, workspace: &Workspace, input: &StepInput) -> Result<Receipt> {
        // The task blocks, so each attempt is over before it is polled.
        let attempt = |store| ready(self.attempt(&Workspace { store, ..workspace.clone() }, input));
        let attempts = retry_if_damaged(&workspace.store, attempt);
        let receipt = attempts.now_or_never().ok_or_else(|| stopped(()))??;
        trim_heap();
        workspace.save(self.name, &receipt)?;
        Ok(receipt)
    }

    fn attempt(&self, workspace: &Workspace, input: &StepInput) -> Result<Receipt> {
        let Workspace { context, store } = workspace;
        let folder = workspace.new_folder();
        let StepInput { sorted_runs, firsts, documents } = input;
        let numbering = Numbering { firsts, earlier: context.earlier, documents: *documents };
        let mut receipt = Receipt::default();
        match &self.work {
            Work::Index(shard) => {
                let mut keys = Keys::new();
                let dedup = context.options.dedup.unwrap_or(Dedup::Exact);
                open(workspace, context.frame_tokens, std::slice::from_ref(shard))?.scan(
                    |batch| {
                        batch.iter().try_for_each(|entry| {
                            keys.add(entry, &Fingerprint::of(entry, 0, dedup))
                        })
                    },
                )?;
                receipt.sorted_run = Some(keys.write(&**store, format!("{folder}/keys"))?);
            }
            Work::Match(partitions) => {
                let duplicates = dedup::find(store, sorted_runs, partitions.clone(), &numbering)?;
                let path = format!("{folder}/verdicts");
                receipt.sorted_run =
                    Some(SortedRun::write(&**store, path, duplicates, Vec::new())?);
            }
            Work::Rewrite { shards, first } => {
                let dataset = open(workspace, context.first_layout().frame_tokens, shards)?;
                let numbers = *first..first + dataset.manifest().documents;
                let duplicates = Duplicates::read(store, sorted_runs, numbers, &numbering)?;
                receipt = rewrite(workspace, &folder, &dataset, *first, duplicates)?;
            }
            Work::Gather(partitions) => {
                let mut series = workspace.sink(&folder)?;
                shuffle::gather(
                    store,
                    sorted_runs,
                    partitions.clone(),
                    &context.tokenizer,
                    |batch| series.write(batch),
                )?;
                receipt.shards = series.finish()?;
            }
        }
        Ok(receipt)
    }
}

fn open(
    Workspace { context, store }: &Workspace,
    frame_tokens: u64,
    shards: &[Shard],
) -> Result<Dataset> {
    Dataset::of_shards(Arc::clone(store), context.tokenizer.clone(), frame_tokens, shards.to_vec())
}

fn rewrite(
    workspace: &Workspace,
    folder: &str,
    dataset: &Dataset,
    first: u64,
    mut duplicates: Duplicates,
) -> Result<Receipt> {
    let options = &workspace.context.options;
    let mut series = workspace.sink(folder)?;
    let mut scatter = options.shuffle.then(|| Scatter::new(options.seed));
    let mut dropped = ExclusionLog::new(&workspace.store, format!("{folder}/dropped.jsonl"));
    let mut counts = Counts::default();
    let mut numbers = first..;
    dataset.scan(|mut batch| {
        let mut lines = Vec::new();
        let mut kept = Vec::new();
        for (document, number) in batch.iter().zip(&mut numbers) {
            let duplicate = duplicates.on(number)?;
            kept.push(duplicate.is_none());
            match (duplicate, &mut scatter) {
                (Some(duplicate), _) => explain(document, &duplicate, &mut counts, &mut lines),
                (None, Some(scatter)) => scatter.add(number, document)?,
                (None, None) => {}
            }
        }
        let mut kept = kept.into_iter();
        batch.retain(|_| kept.next() == Some(true) && scatter.is_none());
        dropped.append(&lines)?;
        series.write(&batch)
    })?;
    let sorted_run =
        scatter.map(|scatter| scatter.write(&*workspace.store, format!("{folder}/shuffled")));
    let sorted_run = sorted_run.transpose()?;
    let shards = series.finish()?;
    let dropped = dropped.finish()?;
    Ok(Receipt { counts, shards, sorted_run, dropped, ..Receipt::default() })
}

fn explain(document: Entry, duplicate: &Duplicate, counts: &mut Counts, lines: &mut Vec<u8>) {
    let (reason, count) = match duplicate.similarity {
        None => ("duplicate", &mut counts.duplicates),
        Some(_) => ("near_duplicate", &mut counts.near_duplicates),
    };
    *count += 1;
    *counts.dropped_by_rule.entry(reason.into()).or_default() += 1;
    counts.tokens += (document.ids.len() / document.width) as u64;
    counts.text_bytes += duplicate.text_bytes;
    let Origin { file, row, id, .. } = document.origin;
    let of = Some(FileRow { file: &duplicate.file, row: duplicate.row });
    let similarity = duplicate.similarity.map(|percent| f64::from(percent) / 100.0);
    Exclusion {
        file,
        row: *row,
        id: id.as_deref(),
        reason,
        of,
        similarity,
        ..Exclusion::default()
    }
    .write(lines);
}
