//! The datasets of `split_by`. The output is committed first, as one dataset of all values, whose
//! shards lie in the values' folders. Each value's dataset then names its share of those shards, so
//! a run that is killed in between has only these commits left to do.

use std::{collections::HashSet, sync::Arc};

use shardmill_shards::{Codec, Dataset, Draft, Manifest, Shard};
use shardmill_store::{
    Bytes, Error, ErrorKind, Optional, Result, Store, block_on, literal, open_with_timeout,
    unique_id,
};

use super::history;
use crate::{
    Options, Split, Summary,
    split::{self, Values},
    tasks::remove_work_files,
};

/// Fails unless an append splits as the dataset does.
pub(super) fn check_append(options: &Options, base: Option<&Dataset>) -> Result<()> {
    let Some(base) = base else { return Ok(()) };
    let theirs = base.manifest().ingest["settings"]["split_by"].as_str();
    if theirs == options.split_by.as_deref() {
        return Ok(());
    }
    let (how, hint) = match theirs {
        Some(field) => (format!("is split by {field:?}"), "give the same {split_by}"),
        None => ("is not split".into(), "leave out {split_by}"),
    };
    Err(Error::invalid(format!("{} {how}, and this append differs", options.out))
        .with_hint(format!("{hint}, or give another {{out}}")))
}

/// Fails if something else is in the place of a value's dataset.
pub(super) fn check_places(
    options: &Options,
    base: Option<&Dataset>,
    values: &Values,
) -> Result<()> {
    let check = |name: &String| {
        let shards = base.map(|base| shards_of(base.manifest(), name)).unwrap_or_default();
        let store = open(options, name)?;
        match latest(&store, &shards)? {
            Some(_) => Ok(()),
            None => Draft::check_next(&store, 1),
        }
    };
    values.0.keys().try_for_each(check)
}

/// Commits what each value's dataset lacks, and lists the datasets in the summary.
pub(super) fn publish(options: &Options, summary: &mut Summary) -> Result<()> {
    let Some(field) = &options.split_by else { return Ok(()) };
    let whole = Dataset::open_in(options.open_output()?, None)?;
    let names = whole.manifest().tokenizer.files.keys();
    let tokenizer = names.map(|name| Ok((name.clone(), whole.tokenizer_file(name)?)));
    let tokenizer = tokenizer.collect::<Result<Vec<_>>>()?;
    let values = history::read(&whole).into_iter().flat_map(|made| made.values.0);
    for (name, value) in Values(values.collect()).0 {
        let shards = shards_of(whole.manifest(), &name);
        // All its documents were duplicates.
        if shards.is_empty() {
            continue;
        }
        let store = open(options, &name)?;
        let ingest = serde_json::json!({"split_by": field, "value": value});
        let commit = || commit(&store, whole.manifest(), &shards, &tokenizer, &ingest);
        let (dataset, is_new) = match commit() {
            // Another run of this ingest may have come first.
            Err(error) if matches!(error.kind(), ErrorKind::Exists | ErrorKind::Conflict) => {
                commit()
            }
            result => result,
        }?;
        remove_work_files(&store);
        if is_new && std::mem::take(&mut summary.already_done) {
            summary.resumed_tasks = summary.tasks;
        }
        let &Manifest { documents, tokens, .. } = dataset.manifest();
        summary.splits.push(Split { value, dataset: store.location().into(), documents, tokens });
    }
    Ok(())
}

fn open(options: &Options, name: &str) -> Result<Arc<dyn Store>> {
    let location = format!("{}/{name}", options.out.trim_end_matches('/'));
    open_with_timeout(&location, options.storage_timeout)
}

/// The shards in a value's folder, with paths from there.
fn shards_of(whole: &Manifest, name: &str) -> Vec<Shard> {
    let is_its =
        |shard: &&Shard| split::parse_path(&shard.file.path).is_some_and(|it| it.0 == name);
    let mut shards: Vec<_> = whole.shards.iter().filter(is_its).cloned().collect();
    for file in shards.iter_mut().flat_map(|shard| [&mut shard.file, &mut shard.provenance]) {
        file.path = file.path.split_once('/').unwrap_or_default().1.into();
    }
    shards
}

/// The dataset in a value's folder, which must be one that was made of its `shards`.
fn latest(store: &Arc<dyn Store>, shards: &[Shard]) -> Result<Option<Dataset>> {
    match Dataset::open_in(Arc::clone(store), None).optional()? {
        Some(found) if found.manifest().shards.first() != shards.first() => {
            let message = format!("{} already holds another dataset", store.location());
            Err(Error::new(ErrorKind::Exists, message)
                .with_hint("give another {out}, or delete that one"))
        }
        found => Ok(found),
    }
}

/// A value's dataset with all of `shards`, and whether that has taken a commit.
fn commit(
    store: &Arc<dyn Store>,
    whole: &Manifest,
    shards: &[Shard],
    tokenizer_files: &[(String, Bytes)],
    ingest: &serde_json::Value,
) -> Result<(Dataset, bool)> {
    let base = latest(store, shards)?;
    let held = base.iter().flat_map(|base| &base.manifest().shards);
    let held: HashSet<_> = held.map(|shard| &shard.file.path).collect();
    let new: Vec<_> = shards.iter().filter(|it| !held.contains(&it.file.path)).cloned().collect();
    let mut draft = match (&base, new.first()) {
        (Some(base), None) => return Ok((base.clone(), false)),
        (_, Some(first)) if block_on(store.size(&first.file.path)).optional()?.is_none() => {
            let error = Error::damaged(store.location(), "its shards have been deleted");
            let place = literal(store.location());
            return Err(error.with_hint(format!("to make {place} again, give another {{out}}")));
        }
        (Some(base), _) => Draft::after(base),
        (None, _) => {
            Draft::first(whole.tokenizer.clone(), tokenizer_files.into(), whole.frame_tokens)
        }
    };
    draft.shards = new;
    // The codec only tells which readers can open the shards.
    draft.codec = if whole.reader_version > 1 { Codec::Lz } else { Codec::Zstd };
    draft.add_turn_ends(&whole.tokenizer.turn_ends);
    draft.fields = crate::options::distinct(draft.fields.iter().chain(&whole.fields));
    draft.ingest = ingest.clone();
    let version = base.map_or(0, |base| base.version()) + 1;
    Ok((draft.commit(Arc::clone(store), &format!("data/v{version}-{}", unique_id()))?, true))
}
