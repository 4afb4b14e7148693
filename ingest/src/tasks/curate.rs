//! The tasks that deduplicate and shuffle what is tokenized.

use std::{future::ready, ops::Range, sync::Arc};

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use shardmill_shards::{Dataset, Entry, Origin, Shard};
use shardmill_store::{Hash, Result, retry_if_damaged};

use super::{
    Context, Receipt, Workspace,
    exclusions::{Exclusion, ExclusionLog, FileRow, check},
    index::Index,
};
use crate::{
    Counts,
    dedup::{self, Duplicate, Duplicates, Numbering},
    input::Part,
    memory::trim_heap,
    shuffle::{self, Scatter},
    spill::SortedRun,
    threads::stopped,
    tokenizer::Tokenizer,
};

/// What the tasks of one step share: the sorted runs of the step before.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StepInput {
    pub sorted_runs: Vec<SortedRun>,
    /// The number of the first document in each sorted run of keys.
    pub firsts: Vec<u64>,
    /// The number of documents, those of the earlier version included.
    pub documents: u64,
    /// Only indexing needs it, and each process loads its own.
    #[serde(skip)]
    pub tokenizer: Option<Arc<Tokenizer>>,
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
    /// The same for a shard of another dataset.
    IndexOther(Part),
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
        let StepInput { sorted_runs, firsts, documents, .. } = input;
        let compares_new = context.options.dedup.is_some();
        let numbering =
            Numbering { firsts, compares_new, earlier: context.earlier, documents: *documents };
        let mut receipt = Receipt::default();
        match &self.work {
            Work::Index(shard) => {
                let mut index = Index::new(&context.options, input.tokenizer.as_deref())?;
                let dataset = open(workspace, context.frame_tokens, std::slice::from_ref(shard))?;
                dataset.scan(|batch| index.add(&batch))?;
                receipt.sorted_run = Some(index.write(&**store, format!("{folder}/keys"))?);
            }
            Work::IndexOther(part) => {
                let mut index = Index::new(&context.options, input.tokenizer.as_deref())?;
                index.add_other(part)?;
                receipt.sorted_run = Some(index.write(&**store, format!("{folder}/keys"))?);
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
    let context = &workspace.context;
    let options = &context.options;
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
                (Some(duplicate), _) => {
                    explain(context, document, &duplicate, &mut counts, &mut lines)
                }
                (None, Some(scatter)) => {
                    scatter.add(number - context.other_documents(), document)?
                }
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

fn explain(
    context: &Context,
    document: Entry,
    duplicate: &Duplicate,
    counts: &mut Counts,
    lines: &mut Vec<u8>,
) {
    let (reason, count) = match duplicate.similarity {
        None => ("duplicate", &mut counts.duplicates),
        Some(_) => ("near_duplicate", &mut counts.near_duplicates),
    };
    *count += 1;
    let others = &context.other_shards;
    let other = others.get(others.partition_point(|it| it.documents.end <= duplicate.original));
    let rule = other.map(|other| format!("dedup_against:{}", other.part.name));
    *counts.dropped_by_rule.entry(rule.as_deref().unwrap_or(reason).into()).or_default() += 1;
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
        rule: rule.as_deref(),
        of,
        similarity,
        check: context.reads_datasets.then(|| check(document)),
        ..Exclusion::default()
    }
    .write(lines);
}
