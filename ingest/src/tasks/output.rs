//! A chunk's records, filtered and tokenized on any thread, and then written in order.

use std::{collections::HashSet, sync::Arc};

use shardmill_shards::{Batch, Origin};
use shardmill_store::{Hash, Result};

use super::{
    Context, Receipt, Stamp, Workspace,
    exclusions::{Exclusion, ExclusionLog, check},
    sink::Sink,
    unfinished,
};
use crate::{
    Counts, Dedup,
    dedup::{Fingerprint, Keys},
    dropped::Dropped,
    encode::Encoder,
    fields::WantedFields,
    input::Chunk,
    pipeline::End,
    record::{self, Body, Record, Reject},
    select::Selection,
    split::Values,
    threads::Background,
    tokenizer::Tokenizer,
};

/// What became of a chunk.
pub(super) struct Tokenized {
    batch: Batch,
    /// One for each document, if duplicates are to be found.
    fingerprints: Vec<Fingerprint>,
    pub counts: Counts,
    pub rejected: Vec<Reject>,
    filtered: Vec<(Origin, Option<u32>, Dropped)>,
    /// The kept or tested fields that some record has.
    pub fields: Vec<String>,
    values: Values,
}

impl Tokenized {
    pub(super) fn of(
        chunk: Chunk,
        tokenizer: &Tokenizer,
        wanted: &WantedFields,
        selection: &Selection,
        context: &Context,
    ) -> Self {
        let options = &context.options;
        let mut encoder = Encoder::new(tokenizer);
        let mut batch = Batch::new(&tokenizer.info);
        let mut counts = Counts::default();
        let mut rejected = Vec::new();
        let mut filtered = Vec::new();
        // For each document of the batch, the size of its text and what is said in it, unless it
        // is to be taken out again.
        let mut kept = Vec::new();
        let mut has_field = vec![false; wanted.values.len() - wanted.metadata];
        let mut add = |mut record: Record| {
            if let Body::Stored(document) = &mut record.body
                && selection.reads_text()
            {
                match tokenizer.text_of(document) {
                    Ok(text) => document.text = Some(text),
                    Err(fault) => return Err(record.reject(fault)),
                }
            }
            let check = match &record.body {
                Body::Stored(document) => Some(check(document.entry())),
                _ => None,
            };
            let verdict = selection.judge(&mut record, &mut counts);
            has_field.iter_mut().zip(&record.metadata).for_each(|(has, it)| *has |= !it.is_null());
            if let Some(dropped) = verdict? {
                filtered.push((record.origin, check, dropped));
                return Ok(());
            }
            let Some(encoded) = encoder.encode(&record, &mut batch)? else {
                counts.empty += 1;
                return Ok(());
            };
            let cause = options.wrong_length(encoded.tokens);
            let dialogue = match &record.body {
                Body::Chat(conversation) if options.dedup == Some(Dedup::Near) => {
                    Some(tokenizer.dialogue(conversation))
                }
                _ => None,
            };
            kept.push(cause.is_none().then_some((encoded.text_bytes, dialogue)));
            if let Some(cause) = cause {
                filtered.push((record.origin, check, cause));
                return Ok(());
            }
            counts.documents += 1;
            counts.repaired += u64::from(record.repaired);
            counts.text_bytes += encoded.text_bytes;
            counts.tokens += encoded.tokens;
            Ok(())
        };
        record::parse(chunk, wanted, |record| rejected.extend(record.and_then(&mut add).err()));
        (counts.rejected, counts.filtered) = (rejected.len() as u64, filtered.len() as u64);
        counts.records = counts.documents + counts.empty + counts.rejected + counts.filtered;
        let mut kept = kept.into_iter();
        let mut fingerprints = Vec::new();
        batch.retain(|document| {
            let Some((text_bytes, dialogue)) = kept.next().flatten() else { return false };
            fingerprints.extend(options.copies_sought().map(|dedup| match &dialogue {
                Some(dialogue) => {
                    let words = context.meets_stored.then_some(&tokenizer.words);
                    Fingerprint::of_dialogue(document, text_bytes, dialogue, words)
                }
                None => Fingerprint::of(document, text_bytes, dedup, &tokenizer.words),
            }));
            true
        });
        for set in &options.decontaminate {
            counts.contaminated.entry(set.clone()).or_default();
        }
        for (_, _, Dropped { rule, .. }) in &filtered {
            *counts.dropped_by_rule.entry(rule.clone()).or_default() += 1;
        }
        let fields = wanted.values[wanted.metadata..].iter().zip(has_field);
        let fields = fields.filter(|(_, found)| *found).map(|(name, _)| name.clone()).collect();
        let mut values = Values::default();
        if let Some(field) = &options.split_by {
            let all = batch.iter().map(|document| document.origin.field(field).unwrap_or("null"));
            all.collect::<HashSet<_>>().into_iter().for_each(|json| values.insert(json));
        }
        Self { batch, fingerprints, counts, rejected, filtered, fields, values }
    }
}

/// The files of the task that is running.
pub(super) struct TaskOutput {
    workspace: Workspace,
    folder: String,
    series: Sink,
    keys: Option<Keys>,
    rejects: ExclusionLog,
    dropped: ExclusionLog,
    receipt: Receipt,
}

impl TaskOutput {
    pub(super) fn new(workspace: &Workspace) -> Result<Self> {
        let Workspace { context, store } = workspace;
        let folder = workspace.new_folder();
        Ok(Self {
            workspace: workspace.clone(),
            series: workspace.first_sink(&folder)?,
            keys: context.options.copies_sought().map(|_| Keys::new()),
            rejects: ExclusionLog::new(store, format!("{folder}/rejects.jsonl")),
            dropped: ExclusionLog::new(store, format!("{folder}/dropped.jsonl")),
            receipt: Receipt {
                missing_fields: context.options.metadata_fields(),
                ..Receipt::default()
            },
            folder,
        })
    }

    pub(super) fn add(&mut self, chunk: Tokenized) -> Result<()> {
        let receipt = &mut self.receipt;
        let mut rejects = Vec::new();
        let mut dropped = Vec::new();
        for reject @ Reject { file, row, fault, .. } in &chunk.rejected {
            receipt.first_rejected.get_or_insert_with(|| reject.to_string());
            let cause = fault.to_string();
            Exclusion {
                file,
                row: *row,
                reason: "rejected",
                cause: Some(&cause),
                ..Exclusion::default()
            }
            .write(&mut rejects);
        }
        for (origin @ Origin { file, row, id, .. }, check, Dropped { rule, cause }) in
            &chunk.filtered
        {
            receipt.first_filtered.get_or_insert_with(|| format!("{origin}, where {cause}"));
            let id = id.as_deref();
            let reason = "filtered";
            let rule = Some(&**rule);
            let cause = Some(&**cause);
            Exclusion {
                file,
                row: *row,
                id,
                reason,
                rule,
                cause,
                check: *check,
                ..Exclusion::default()
            }
            .write(&mut dropped);
        }
        if let Some(field) = &self.workspace.context.options.split_by {
            receipt.values.merge(&chunk.values, field)?;
        }
        receipt.missing_fields.retain(|field| !chunk.fields.contains(field));
        receipt.counts.add(&chunk.counts);
        receipt.has_ids |= chunk.batch.iter().any(|document| document.origin.id.is_some());
        self.rejects.append(&rejects)?;
        self.dropped.append(&dropped)?;
        if let Some(keys) = &mut self.keys {
            let mut documents = chunk.batch.iter().zip(&chunk.fingerprints);
            documents.try_for_each(|(document, fingerprint)| keys.add(document, fingerprint))?;
        }
        self.series.write(&chunk.batch)
    }

    pub(super) fn finish(
        self,
        name: Hash,
        stamp: Stamp,
        end: End,
        before: Vec<Receipt>,
    ) -> Result<Receipt> {
        let Self { workspace, folder, series, keys, rejects, dropped, receipt } = self;
        let (name, receipt) = match end {
            End::Subtask(mark) => (unfinished(name), Receipt { mark: Some(mark), ..receipt }),
            End::Task(digest) => {
                (name, Receipt { input_hash: digest.hash, rows: digest.rows, ..receipt })
            }
        };
        // The keys are sorted while the shards are synced.
        let store = Arc::clone(&workspace.store);
        let write =
            |keys: Keys| Background::start(move || keys.write(&*store, format!("{folder}/keys")));
        let sorted_run = keys.map(write).transpose()?;
        let shards = series.finish();
        let sorted_run = sorted_run.map(|sorted_run| sorted_run.wait()?).transpose();
        let receipt = Receipt {
            stamp,
            before,
            shards: shards?,
            sorted_run: sorted_run?,
            rejects: rejects.finish()?,
            dropped: dropped.finish()?,
            ..receipt
        };
        workspace.save(name, &receipt)?;
        Ok(receipt)
    }
}
