//! From the tasks' receipts to the commit.

use std::sync::Arc;

use shardmill_shards::{Draft, Shard};
use shardmill_store::{Error, Result};

use super::{
    history::{self, IngestRecord, Inputs},
    job::Job,
    request::Request,
    splits,
};
use crate::{
    Counts, Options, Step, Summary,
    filter::EXCLUDED,
    input::Reader,
    record,
    select::DETECTED_LANGUAGE,
    split::{self, Values},
    tasks::{Receipt, Schedule, Workspace, exclusions, tokenize},
    threads::stopped,
};

/// More bad records than this share means a wrong setting or a damaged source, and not dirt.
const MAX_REJECTED: f64 = 0.1;
/// In a small file, a few bad records are a large share.
const ALWAYS_ALLOWED: u64 = 100;

/// Adds up what was tokenized, and fails unless that should become a dataset. It looks only at the
/// whole, so that the outcome does not depend on the tasks.
pub(super) fn validate(request: &Request, job: &Job, receipts: &[Receipt]) -> Result<IngestRecord> {
    let Request { options, files, .. } = request;
    let (files, input_bytes) = (files.len() as u64, tokenize::bytes(files));
    let mut counts = Counts { files, input_bytes, ..Counts::default() };
    let subtasks = || receipts.iter().flat_map(Receipt::subtasks);
    subtasks().for_each(|receipt| counts.add(&receipt.counts));
    let rejected = subtasks().find_map(|receipt| receipt.first_rejected.as_deref());
    let values = check_fields(request, receipts, &counts);
    let values = values.inspect_err(|_| job.workspace.discard(&job.names, receipts))?;
    splits::check_places(options, request.base.as_ref(), &values)?;
    if counts.documents == 0 {
        job.workspace.discard(&job.names, receipts);
        let filtered = subtasks().find_map(|receipt| receipt.first_filtered.as_deref());
        return Err(Error::invalid(match (filtered, rejected) {
            (Some(first), _) => format!("the filters leave no document; the first is {first}"),
            (_, Some(first)) => format!("no record could be used; the first bad one is {first}"),
            _ => format!("there is no text in {}", options.inputs.join(", ")),
        }));
    }
    let share = counts.rejected as f64 / counts.records as f64;
    let limit = options.max_rejected.or((counts.rejected > ALWAYS_ALLOWED).then_some(MAX_REJECTED));
    if let Some(limit) = limit.filter(|limit| share > *limit) {
        let path = format!("{}/rejects.jsonl", job.workspace.work_folder());
        let subtasks = subtasks().flat_map(|receipt| &receipt.rejects);
        exclusions::join(&request.store, path.clone(), subtasks)?;
        let message = format!(
            "{} of {} records are bad, which is more than the allowed share of {limit}. They are \
             listed in {}, and the first is {}",
            counts.rejected,
            counts.records,
            request.store.url(&path),
            rejected.unwrap_or_default()
        );
        let enough = (share * 1000.0 + 1.0).floor().min(1000.0) / 1000.0;
        return Err(Error::invalid(message)
            .with_hint(format!("fix them, or give {{max_rejected={enough}}}")));
    }
    if !subtasks().any(|task| task.has_ids) && options.id_field != Options::default().id_field {
        log::warn!("no record has the id field {:?}, so no document has an id", options.id_field);
    }
    let excluded = counts.dropped_by_rule.get(EXCLUDED).copied().unwrap_or(0);
    let named = request.selection.excluded.fewest();
    if excluded < named && !options.dry_run {
        log::warn!(
            "fewer documents were excluded ({excluded}) than are named (at least {named}); \
             `shardmill data cat --origin` shows how files and ids are spelled"
        );
    }
    Ok(IngestRecord {
        fingerprint: request.fingerprint,
        input_hash: history::input_hash(receipts.iter().map(|task| task.input_hash).collect()),
        task_bytes: job.workspace.context.task_bytes,
        tasks: 0,
        eos: job.tokenizer.eos.clone(),
        bos: job.tokenizer.bos.clone(),
        counts,
        rejects: None,
        dropped: None,
        inputs: None,
        values,
        reads_datasets: job.workspace.context.reads_datasets,
    })
}

/// Fails if no record has one of the fields, or if a split has too many values. Gives those.
fn check_fields(request: &Request, receipts: &[Receipt], counts: &Counts) -> Result<Values> {
    let options = request.options;
    let subtasks = || receipts.iter().flat_map(Receipt::subtasks);
    let is_missing = |field: &String| subtasks().all(|it| it.missing_fields.contains(field));
    let known = request.base.as_ref().map_or(&[][..], |base| &base.manifest().fields);
    let mut fields = options
        .metadata_fields()
        .into_iter()
        .filter(|it| it != DETECTED_LANGUAGE && !known.contains(it));
    if let Some(field) = fields.find(is_missing).filter(|_| counts.records > counts.rejected) {
        let first = first_lacks(request, &field).map(|cause| format!(": in {cause}"));
        let message =
            format!("no record has a value for the field {field:?}{}", first.unwrap_or_default());
        return Err(Error::invalid(message).with_hint(
            "check its spelling; a dotted path, such as meta.lang, finds a nested one",
        ));
    }
    let mut values = Values::default();
    if let Some(field) = &options.split_by {
        subtasks().try_for_each(|receipt| values.merge(&receipt.values, field))?;
    }
    Ok(values)
}

/// What a reader says of the first record if `field` is to be its text, which names its fields.
fn first_lacks(request: &Request, field: &str) -> Option<String> {
    let file = request.files.first().filter(|file| !file.is_stream() && !file.is_dataset())?;
    let Options { format, no_quotes, storage_timeout, .. } = *request.options;
    let text_field = field.into();
    let options = Options { text_field, format, no_quotes, storage_timeout, ..Options::default() };
    let mut first = None;
    let read = Reader::new(&options).read(std::slice::from_ref(file), &mut |chunk, _| {
        record::parse(chunk, &options.wanted_fields(), |record| {
            first.get_or_insert(
                record.err().map(|it| format!("{}, {}", it.place(), it.fault.cause())),
            );
        });
        if first.is_some() { Err(stopped(())) } else { Ok(()) }
    });
    first.unwrap_or_else(|| Some(read.err()?.message().into()))
}

pub(super) fn publish(
    request: &Request,
    workspace: &Workspace,
    mut made: IngestRecord,
    schedule: &Schedule,
) -> Result<Summary> {
    let Workspace { context, store } = workspace;
    let folder = workspace.new_folder();
    let base = request.base.as_ref();
    let counts = &mut made.counts;
    for Receipt { counts: dropped, .. } in schedule.receipts(Step::Rewriting) {
        let &Counts { duplicates, near_duplicates, tokens, text_bytes, .. } = dropped;
        let dropped_by_rule = dropped.dropped_by_rule.clone();
        counts.add(&Counts { duplicates, near_duplicates, dropped_by_rule, ..Counts::default() });
        counts.documents =
            counts.documents.saturating_sub(duplicates).saturating_sub(near_duplicates);
        counts.tokens = counts.tokens.saturating_sub(tokens);
        counts.text_bytes = counts.text_bytes.saturating_sub(text_bytes);
    }
    if counts.documents == 0 && base.is_none() {
        let others = request.options.dedup_against.join(" or ");
        return Err(Error::invalid(format!("every document is a copy of one in {others}"))
            .with_hint("give {dedup_against} only datasets that were made of other inputs"));
    }
    let all = || schedule.tokenized.iter().chain(schedule.done.iter().flat_map(|done| &done.1));
    let rejects = all().flat_map(|t| &t.rejects);
    let dropped = all().flat_map(|t| &t.dropped);
    let join = |name, subtasks: Vec<_>| {
        let joined =
            exclusions::join(store, format!("{folder}/{name}.jsonl"), subtasks.into_iter());
        joined.map_err(|error| workspace.with_remedy(error))
    };
    made.tasks = all().count() as u64;
    made.rejects = join("rejects", rejects.collect())?;
    made.dropped = join("dropped", dropped.collect())?;
    made.inputs = made
        .dropped
        .as_ref()
        .map(|_| Inputs::of(&request.pins.held(request.options), &request.files));

    let tokenizer = &context.tokenizer;
    let first =
        || Draft::first(tokenizer.clone(), request.tokenizer.stored(), context.frame_tokens);
    let mut draft = base.map_or_else(first, Draft::after);
    draft.add_turn_ends(&tokenizer.turn_ends);
    draft.shards = schedule.shards().cloned().collect();
    // A split is stored value by value, so that its order does not depend on where tasks end.
    let value = |shard: &Shard| split::parse_path(&shard.file.path).map(|it| it.0.to_owned());
    draft.shards.sort_by_cached_key(value);
    draft.fields.clone_from(&context.fields);
    draft.codec = context.options.codec;
    draft.attached = made.rejects.iter().chain(&made.dropped).cloned().collect();
    draft.ingest = made.manifest_entry(request.options, base);
    let dataset = draft.commit(Arc::clone(store), &folder)?;
    let resumed_tasks = all().filter(|task| task.resumed).count() as u64;
    Ok(Summary { resumed_tasks, ..made.summary(&dataset, false) })
}
