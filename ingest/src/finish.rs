//! From the tasks' receipts to the commit.

use std::sync::Arc;

use shardmill_shards::Draft;
use shardmill_store::{Error, Result};

use crate::{
    Counts, Options, Step, Summary,
    account::{self, Made},
    request::Request,
    run::Plan,
    tasks::{Receipt, Site, notes, stages::Course, tokenize},
};

/// More bad records than this share means a wrong setting or a damaged source, and not dirt.
const MAX_REJECTED: f64 = 0.1;
/// In a small file, a few bad records are a large share.
const ALWAYS_ALLOWED: u64 = 100;

/// Adds up what was tokenized, and fails unless that should become a dataset. It looks only at the
/// whole, so that the outcome does not depend on the tasks.
pub(crate) fn judge(request: &Request, plan: &Plan, receipts: &[Receipt]) -> Result<Made> {
    let Request { options, files, .. } = request;
    let (files, input_bytes) = (files.len() as u64, tokenize::bytes(files));
    let mut counts = Counts { files, input_bytes, ..Counts::default() };
    let pieces = || receipts.iter().flat_map(Receipt::pieces);
    pieces().for_each(|receipt| counts.add(&receipt.counts));
    let rejected = pieces().find_map(|receipt| receipt.first_rejected.as_deref());
    if counts.documents == 0 {
        plan.site.discard(&plan.names, receipts);
        let filtered = pieces().find_map(|receipt| receipt.first_filtered.as_deref());
        return Err(Error::invalid(match (filtered, rejected) {
            (Some(first), _) => format!("the filters leave no document; the first is {first}"),
            (_, Some(first)) => format!("no record could be used; the first bad one is {first}"),
            _ => format!("there is no text in {}", options.inputs.join(", ")),
        }));
    }
    let share = counts.rejected as f64 / counts.records as f64;
    let limit = options.max_rejected.or((counts.rejected > ALWAYS_ALLOWED).then_some(MAX_REJECTED));
    if let Some(limit) = limit.filter(|limit| share > *limit) {
        let path = format!("{}/rejects.jsonl", plan.site.work_folder());
        let pieces = pieces().flat_map(|receipt| &receipt.rejects);
        notes::join(&request.store, path.clone(), pieces)?;
        return Err(Error::invalid(format!(
            "{} of {} records are bad, which is more than --max-rejected {limit}; mend them, or \
             give --max-rejected {}. They are listed in {}, and the first is {}",
            counts.rejected,
            counts.records,
            (share * 1000.0 + 1.0).floor().min(1000.0) / 1000.0,
            request.store.url(&path),
            rejected.unwrap_or_default(),
        )));
    }
    if !pieces().any(|task| task.has_ids) && options.id_field != Options::default().id_field {
        log::warn!("no record has the --id-field {:?}, so no document has an id", options.id_field);
    }
    Ok(Made {
        fingerprint: request.fingerprint,
        input_hash: account::input_hash(receipts.iter().map(|task| task.input_hash).collect()),
        task_bytes: plan.site.context.task_bytes,
        tasks: 0,
        eos: plan.tokenizer.eos.clone(),
        bos: plan.tokenizer.bos.clone(),
        counts,
        rejects: None,
        dropped: None,
    })
}

pub(crate) fn commit(
    request: &Request,
    site: &Site,
    mut made: Made,
    course: &Course,
) -> Result<Summary> {
    let (Site { context, store }, folder) = (site, site.new_folder());
    let (base, counts) = (request.base.as_ref(), &mut made.counts);
    for Receipt { counts: dropped, .. } in course.receipts(Step::Sifting) {
        let &Counts { duplicates, near_duplicates, tokens, text_bytes, .. } = dropped;
        counts.add(&Counts { duplicates, near_duplicates, ..Counts::default() });
        counts.documents =
            counts.documents.saturating_sub(duplicates).saturating_sub(near_duplicates);
        counts.tokens = counts.tokens.saturating_sub(tokens);
        counts.text_bytes = counts.text_bytes.saturating_sub(text_bytes);
    }
    let all = || course.tokenized.iter().chain(course.done.iter().flat_map(|done| &done.1));
    let (rejects, dropped) = (all().flat_map(|t| &t.rejects), all().flat_map(|t| &t.dropped));
    let join = |name, pieces: Vec<_>| {
        let joined = notes::join(store, format!("{folder}/{name}.jsonl"), pieces.into_iter());
        joined.map_err(|error| site.with_remedy(error))
    };
    made.tasks = all().count() as u64;
    made.rejects = join("rejects", rejects.collect())?;
    made.dropped = join("dropped", dropped.collect())?;

    let tokenizer = &context.tokenizer;
    let first =
        || Draft::first(tokenizer.clone(), request.tokenizer.stored(), context.frame_tokens);
    let mut draft = base.map_or_else(first, Draft::after);
    draft.add_turn_ends(&tokenizer.turn_ends);
    draft.shards = course.shards().cloned().collect();
    draft.codec = context.options.codec;
    draft.attached = made.rejects.iter().chain(&made.dropped).cloned().collect();
    draft.ingest = made.account(request.options, base);
    let dataset = draft.commit(Arc::clone(store), &folder)?;
    let resumed_tasks = all().filter(|task| task.resumed).count() as u64;
    Ok(Summary { resumed_tasks, ..made.summary(&dataset, false) })
}
