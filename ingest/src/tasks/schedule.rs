//! Which tasks follow from the receipts so far. No I/O.

use std::ops::Range;

use shardmill_shards::Shard;
use shardmill_store::Hash;

use super::{Context, CurationTask, Receipt, StepInput, Work, hash_of};
use crate::{Step, spill::PARTITIONS};

/// An ingest whose input is tokenized.
pub(crate) struct Schedule {
    /// A hash of the settings and of every record, which goes into the names of the later tasks.
    name: Hash,
    task_bytes: u64,
    /// The shards of the version before.
    earlier: Vec<Shard>,
    /// Each subtask counts as a task from here on.
    pub tokenized: Vec<Receipt>,
    /// The steps after that, in order.
    pub done: Vec<(Step, Vec<Receipt>)>,
}

impl Schedule {
    pub(crate) fn new(
        names: &[Hash],
        tokenized: Vec<Receipt>,
        earlier: Vec<Shard>,
        task_bytes: u64,
    ) -> Self {
        let tokenized: Vec<_> = tokenized.into_iter().flat_map(Receipt::into_subtasks).collect();
        let read: Vec<_> = tokenized.iter().map(|t| (t.input_hash, &t.rows, t.mark)).collect();
        let name = hash_of(&(names, read, task_bytes));
        Self { name, task_bytes, earlier, tokenized, done: Vec::new() }
    }

    pub(crate) fn receipts(&self, step: Step) -> &[Receipt] {
        self.done.iter().find(|done| done.0 == step).map_or(&[], |done| &done.1)
    }

    /// The shards that the last step wrote.
    pub(crate) fn shards(&self) -> impl Iterator<Item = &Shard> {
        let last = self.done.last().map_or(&self.tokenized, |done| &done.1);
        last.iter().flat_map(|receipt| &receipt.shards)
    }

    /// The next step and its tasks, or `None` if only the commit is left.
    pub(crate) fn next(&self, context: &Context) -> Option<(Step, StepInput, Vec<CurationTask>)> {
        let step = Step::later(&context.options, !self.earlier.is_empty()).nth(self.done.len())?;
        let new = self.tokenized.iter().map(|task| task.counts.documents);
        let documents = context.earlier + new.clone().sum::<u64>();
        let mut input = StepInput { documents, ..StepInput::default() };
        let sorted_runs =
            |tasks: &[Receipt]| tasks.iter().filter_map(|t| t.sorted_run.clone()).collect();
        let indexed = if context.options.dedup.is_some() { &self.earlier[..] } else { &[] };
        let work: Vec<_> = match step {
            Step::Indexing => {
                let others =
                    context.other_shards.iter().map(|it| Work::IndexOther(it.part.clone()));
                others.chain(indexed.iter().cloned().map(Work::Index)).collect()
            }
            Step::Matching => {
                input.sorted_runs =
                    sorted_runs(&[self.receipts(Step::Indexing), &self.tokenized].concat());
                let others = context.other_shards.iter().map(|shard| shard.documents.start);
                let earlier =
                    firsts(context.other_documents(), indexed.iter().map(|it| it.documents));
                input.firsts = others.chain(earlier).chain(firsts(context.earlier, new)).collect();
                self.partitions(&input).map(Work::Match).collect()
            }
            Step::Rewriting => {
                input.sorted_runs = sorted_runs(self.receipts(Step::Matching));
                let tasks = self.tokenized.iter().zip(firsts(context.earlier, new));
                let tasks = tasks.filter(|(task, _)| !task.shards.is_empty());
                tasks
                    .map(|(task, first)| Work::Rewrite { shards: task.shards.clone(), first })
                    .collect()
            }
            _ => {
                input.sorted_runs = sorted_runs(self.receipts(Step::Rewriting));
                self.partitions(&input).map(Work::Gather).collect()
            }
        };
        let task = |(place, work)| CurationTask { name: hash_of(&(self.name, step, place)), work };
        Some((step, input, work.into_iter().enumerate().map(task).collect()))
    }

    /// Ranges that each hold about a task's size of the sorted runs.
    fn partitions(&self, input: &StepInput) -> impl Iterator<Item = Range<usize>> + use<> {
        let bytes: u64 = input.sorted_runs.iter().map(|sorted_run| sorted_run.footer.start).sum();
        let count = bytes.div_ceil(self.task_bytes).clamp(1, PARTITIONS as u64) as usize;
        (0..count).map(move |place| place * PARTITIONS / count..(place + 1) * PARTITIONS / count)
    }
}

fn firsts(start: u64, counts: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    counts.scan(start, |next, count| Some(std::mem::replace(next, *next + count)))
}
