//! Refusing an append that would store an earlier version's documents a second time.

use std::{collections::HashSet, sync::Arc};

use shardmill_shards::{Dataset, Origin};
use shardmill_store::{Error, Result};

use super::{history, request::Request};
use crate::{
    input::unpinned,
    tasks::{Receipt, Workspace},
};

/// Each costs a few reads, and a dataset may have had an append a day for years.
const INGESTS_SAMPLED: usize = 16;
/// The samples of the latest ingest. Each earlier one has half as many, down to its two ends.
const MOST_SAMPLES: u64 = 32;
const ORIGINS_AT_ONCE: u64 = 1 << 14;

/// Looks among the new documents for samples of each recent ingest, with the same file, row and
/// tokens. Finding one means that a folder or a file has grown since it was ingested. A file that
/// has been replaced by new documents passes.
pub(super) fn check(request: &Request, workspace: &Workspace, tokenized: &[Receipt]) -> Result<()> {
    let Some(base) = &request.base else { return Ok(()) };
    if request.options.dedup.is_some() || request.datasets.is_against(base) || request.is_stream() {
        return Ok(());
    }
    let files: HashSet<_> = request.files.iter().map(|file| unpinned(&file.name)).collect();
    // A dataset's documents keep the names of the files that they came from.
    let is_input =
        |file: &Arc<str>| files.contains(&unpinned(file)) || !request.datasets.inputs.is_empty();
    let mut samples = Vec::new();
    let mut end = base.manifest().documents;
    for (age, made) in history::read(base).iter().rev().take(INGESTS_SAMPLED).enumerate() {
        let start = end.saturating_sub(made.counts.documents);
        let count = (MOST_SAMPLES >> age).max(2).min(end - start);
        for place in 0..count {
            let number = start + (end - start - 1) * place / (count - 1).max(1);
            let origins = base.provenance(number..number + 1)?.into_iter();
            samples.extend(origins.filter(|it| is_input(&it.file)).map(|it| (number, it)));
        }
        end = start;
    }
    if samples.is_empty() {
        return Ok(());
    }
    let store = Arc::clone(&workspace.store);
    let context = &workspace.context;
    let shards = tokenized.iter().flat_map(Receipt::subtasks).flat_map(|it| it.shards.clone());
    let new = Dataset::of_shards(
        store,
        context.tokenizer.clone(),
        context.frame_tokens,
        shards.collect(),
    )?;
    let documents = new.manifest().documents;
    for first in (0..documents).step_by(ORIGINS_AT_ONCE as usize) {
        let numbers = first..documents.min(first + ORIGINS_AT_ONCE);
        for (number, origin) in numbers.clone().zip(new.provenance(numbers)?) {
            let is_same = |it: &Origin| {
                (it.row, &it.id) == (origin.row, &origin.id)
                    && unpinned(&it.file) == unpinned(&origin.file)
            };
            for (earlier, _) in samples.iter().filter(|sample| is_same(&sample.1)) {
                if new.document(number)?.to_vec() == base.document(*earlier)?.to_vec() {
                    let out = &request.options.out;
                    let message = format!(
                        "{out} already holds {origin}, and this append would store it and others \
                         again"
                    );
                    let hint = "give only the new files, or add {dedup=exact}";
                    return Err(Error::invalid(message).with_hint(hint));
                }
            }
        }
    }
    Ok(())
}
