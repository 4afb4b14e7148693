//! The tasks that deduplicate and shuffle what is tokenized.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use shardmill_shards::{Dataset, Entry, Origin, Series, Shard};
use shardmill_store::{ErrorKind, Hash, Result};

use super::{
    Receipt, Site, give_back_memory,
    notes::{Note, Notes, Place},
};
use crate::{
    Counts, Dedup,
    curate::duplicates::{self, Keys, Numbering, Print, Verdict, Verdicts},
    shuffle::{self, Scatter},
    spill::Pile,
};

/// What the tasks of one step share: the piles of the step before.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Stage {
    pub piles: Vec<Pile>,
    /// The number of the first document in each pile of keys.
    pub firsts: Vec<u64>,
    /// All that have a number.
    pub documents: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Task {
    pub name: Hash,
    pub work: Work,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Work {
    /// A shard of the earlier version to a pile of keys.
    Index(Shard),
    /// Some partitions of all keys to a pile of verdicts.
    Match(Range<usize>),
    /// One task's tokenized documents, numbered from `first`, less their duplicates: to their final
    /// shards, or to a pile to be shuffled.
    Sift { shards: Vec<Shard>, first: u64 },
    /// Some partitions of the shuffled documents to their final shards.
    Gather(Range<usize>),
}

impl Task {
    pub(crate) fn run(&self, site: &Site, stage: &Stage) -> Result<Receipt> {
        let receipt = match self.attempt(site, stage) {
            // A wrong checksum may be the fault of the read and not of the file.
            Err(error) if error.kind() == ErrorKind::Damaged => self.attempt(site, stage),
            result => result,
        }?;
        give_back_memory();
        site.save(self.name, &receipt)?;
        Ok(receipt)
    }

    fn attempt(&self, site: &Site, stage: &Stage) -> Result<Receipt> {
        let (Site { context, store }, folder) = (site, site.new_folder());
        let Stage { piles, firsts, documents } = stage;
        let numbering = Numbering { firsts, earlier: context.earlier, documents: *documents };
        let mut receipt = Receipt::default();
        match &self.work {
            Work::Index(shard) => {
                let (mut keys, dedup) =
                    (Keys::new(), context.options.dedup.unwrap_or(Dedup::Exact));
                open(site, context.frame_tokens, std::slice::from_ref(shard))?.scan(|batch| {
                    batch.iter().try_for_each(|entry| keys.add(entry, &Print::of(entry, 0, dedup)))
                })?;
                receipt.pile = Some(keys.write(&**store, format!("{folder}/keys"))?);
            }
            Work::Match(partitions) => {
                let verdicts = duplicates::find(store, piles, partitions.clone(), &numbering)?;
                let path = format!("{folder}/verdicts");
                receipt.pile = Some(Pile::write(&**store, path, verdicts, Vec::new())?);
            }
            Work::Sift { shards, first } => {
                let dataset = open(site, context.first_layout().frame_tokens, shards)?;
                let numbers = *first..first + dataset.manifest().documents;
                let verdicts = Verdicts::read(store, piles, numbers, &numbering)?;
                receipt = sift(site, &folder, (&dataset, *first), verdicts)?;
            }
            Work::Gather(partitions) => {
                let mut series = series(site, &folder)?;
                shuffle::gather(store, piles, partitions.clone(), &context.tokenizer, &mut series)?;
                receipt.shards = series.finish()?;
            }
        }
        Ok(receipt)
    }
}

fn open(Site { context, store }: &Site, frame_tokens: u64, shards: &[Shard]) -> Result<Dataset> {
    Dataset::of_shards(Arc::clone(store), context.tokenizer.clone(), frame_tokens, shards.to_vec())
}

fn series(Site { context, store }: &Site, folder: &str) -> Result<Series> {
    Series::new(Arc::clone(store), folder.into(), &context.tokenizer, context.layout())
}

fn sift(
    site: &Site,
    folder: &str,
    (dataset, first): (&Dataset, u64),
    mut verdicts: Verdicts,
) -> Result<Receipt> {
    let (options, mut series) = (&site.context.options, series(site, folder)?);
    let mut scatter = options.shuffle.then(|| Scatter::new(options.seed));
    let mut dropped = Notes::new(&site.store, format!("{folder}/dropped.jsonl"));
    let (mut counts, mut numbers) = (Counts::default(), first..);
    dataset.scan(|mut batch| {
        let (mut lines, mut kept) = (Vec::new(), Vec::new());
        for (document, number) in batch.iter().zip(&mut numbers) {
            let verdict = verdicts.on(number)?;
            kept.push(verdict.is_none());
            match (verdict, &mut scatter) {
                (Some(verdict), _) => explain(document, &verdict, &mut counts, &mut lines),
                (None, Some(scatter)) => scatter.add(number, document)?,
                (None, None) => {}
            }
        }
        let mut kept = kept.into_iter();
        batch.retain(|_| kept.next() == Some(true) && scatter.is_none());
        dropped.append(&lines)?;
        series.write(&batch)
    })?;
    let pile = scatter.map(|scatter| scatter.write(&*site.store, format!("{folder}/shuffled")));
    let (pile, shards, dropped) = (pile.transpose()?, series.finish()?, dropped.finish()?);
    Ok(Receipt { counts, shards, pile, dropped, ..Receipt::default() })
}

fn explain(document: Entry, verdict: &Verdict, counts: &mut Counts, lines: &mut Vec<u8>) {
    let (reason, count) = match verdict.similarity {
        None => ("duplicate", &mut counts.duplicates),
        Some(_) => ("near_duplicate", &mut counts.near_duplicates),
    };
    *count += 1;
    counts.tokens += (document.ids.len() / document.width) as u64;
    counts.text_bytes += verdict.text_bytes;
    let Origin { file, row, id } = document.origin;
    let of = Some(Place { file: &verdict.file, row: verdict.row });
    let similarity = verdict.similarity.map(|percent| f64::from(percent) / 100.0);
    Note { file, row: *row, id: id.as_deref(), reason, cause: None, of, similarity }.write(lines);
}
