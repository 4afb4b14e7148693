//! A job's records, filtered and tokenized on any thread, and then written in order.

use std::sync::Arc;

use shardmill_shards::{Batch, Origin, Series};
use shardmill_store::{Hash, Result};

use super::{
    Receipt, Site, Stamp,
    notes::{Note, Notes},
    unfinished,
};
use crate::{
    Counts, Dedup, Options,
    curate::{
        duplicates::{Keys, Print},
        wrong_length,
    },
    encode::Encoder,
    fields::Wanted,
    input::Job,
    pipeline::{End, Later},
    record::{self, Body, Record, Reject},
    tokenizer::Tokenizer,
};

/// What became of a job.
pub(super) struct Tokenized {
    batch: Batch,
    /// One for each document, if duplicates are to be found.
    prints: Vec<Print>,
    pub counts: Counts,
    pub rejected: Vec<Reject>,
    filtered: Vec<(Origin, String)>,
}

impl Tokenized {
    pub(super) fn of(job: Job, tokenizer: &Tokenizer, wanted: &Wanted, options: &Options) -> Self {
        let (mut encoder, mut batch) = (Encoder::new(tokenizer), Batch::new(&tokenizer.info));
        let (mut counts, mut rejected, mut filtered) = (Counts::default(), Vec::new(), Vec::new());
        // For each document of the batch, the size of its text and what is said in it, unless it
        // is to be taken out again.
        let mut kept = Vec::new();
        let mut add = |record: Record| {
            let mut conditions = options.filter.iter().zip(&record.metadata);
            let readable = conditions.clone().try_for_each(|(it, value)| it.check(value));
            readable.map_err(|cause| record.reject(cause))?;
            if let Some(cause) = conditions.find_map(|(condition, value)| condition.fault(value)) {
                filtered.push((record.origin, cause));
                return Ok(());
            }
            let Some(encoded) = encoder.encode(&record, &mut batch)? else {
                counts.empty += 1;
                return Ok(());
            };
            let cause = wrong_length(encoded.tokens, options);
            let said = match &record.body {
                Body::Chat(conversation) if options.dedup == Some(Dedup::Near) => {
                    Some(tokenizer.said(conversation))
                }
                _ => None,
            };
            kept.push(cause.is_none().then_some((encoded.text_bytes, said)));
            if let Some(cause) = cause {
                filtered.push((record.origin, cause));
                return Ok(());
            }
            counts.documents += 1;
            counts.repaired += u64::from(record.repaired);
            counts.text_bytes += encoded.text_bytes;
            counts.tokens += encoded.tokens;
            Ok(())
        };
        record::parse(job, wanted, |record| rejected.extend(record.and_then(&mut add).err()));
        (counts.rejected, counts.filtered) = (rejected.len() as u64, filtered.len() as u64);
        counts.records = counts.documents + counts.empty + counts.rejected + counts.filtered;
        let (mut kept, mut prints) = (kept.into_iter(), Vec::new());
        batch.retain(|document| {
            let Some((text_bytes, said)) = kept.next().flatten() else { return false };
            prints.extend(options.dedup.map(|dedup| match &said {
                Some(said) => Print::of_said(document, text_bytes, said, options.append),
                None => Print::of(document, text_bytes, dedup),
            }));
            true
        });
        Self { batch, prints, counts, rejected, filtered }
    }
}

/// The files of the task that is running.
pub(super) struct Output {
    site: Site,
    folder: String,
    series: Series,
    keys: Option<Keys>,
    rejects: Notes,
    dropped: Notes,
    receipt: Receipt,
}

impl Output {
    pub(super) fn new(site: &Site) -> Result<Self> {
        let (Site { context, store }, folder) = (site, site.new_folder());
        let layout = context.first_layout();
        Ok(Self {
            site: site.clone(),
            series: Series::new(Arc::clone(store), folder.clone(), &context.tokenizer, layout)?,
            keys: context.options.dedup.map(|_| Keys::new()),
            rejects: Notes::new(store, format!("{folder}/rejects.jsonl")),
            dropped: Notes::new(store, format!("{folder}/dropped.jsonl")),
            receipt: Receipt::default(),
            folder,
        })
    }

    pub(super) fn add(&mut self, job: Tokenized) -> Result<()> {
        let (receipt, mut rejects, mut dropped) = (&mut self.receipt, Vec::new(), Vec::new());
        for reject @ Reject { file, row, cause, .. } in &job.rejected {
            receipt.first_rejected.get_or_insert_with(|| reject.to_string());
            let (reason, cause) = ("rejected", Some(&**cause));
            Note { file, row: *row, reason, cause, ..Note::default() }.write(&mut rejects);
        }
        for (origin @ Origin { file, row, id }, cause) in &job.filtered {
            receipt.first_filtered.get_or_insert_with(|| format!("{origin}, where {cause}"));
            let (id, reason, cause) = (id.as_deref(), "filtered", Some(&**cause));
            Note { file, row: *row, id, reason, cause, ..Note::default() }.write(&mut dropped);
        }
        receipt.counts.add(&job.counts);
        receipt.has_ids |= job.batch.iter().any(|document| document.origin.id.is_some());
        self.rejects.append(&rejects)?;
        self.dropped.append(&dropped)?;
        if let Some(keys) = &mut self.keys {
            let mut documents = job.batch.iter().zip(&job.prints);
            documents.try_for_each(|(document, print)| keys.add(document, print))?;
        }
        self.series.write(&job.batch)
    }

    pub(super) fn finish(
        self,
        (name, stamp): (Hash, Stamp),
        end: End,
        before: Vec<Receipt>,
    ) -> Result<Receipt> {
        let Self { site, folder, series, keys, rejects, dropped, receipt } = self;
        let (name, receipt) = match end {
            End::Piece(mark) => (unfinished(name), Receipt { mark: Some(mark), ..receipt }),
            End::Task(seen) => {
                (name, Receipt { input_hash: seen.hash, rows: seen.rows, ..receipt })
            }
        };
        // The keys are sorted while the shards are synced.
        let store = Arc::clone(&site.store);
        let write =
            |keys: Keys| Later::start(move || keys.write(&*store, format!("{folder}/keys")));
        let (pile, shards) = (keys.map(write).transpose()?, series.finish());
        let pile = pile.map(|pile| pile.wait()?).transpose();
        let receipt = Receipt {
            stamp,
            before,
            shards: shards?,
            pile: pile?,
            rejects: rejects.finish()?,
            dropped: dropped.finish()?,
            ..receipt
        };
        site.save(name, &receipt)?;
        Ok(receipt)
    }
}
