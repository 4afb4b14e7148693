//! Pruning: log what is dropped, and only then delete it.

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use shardmill_store::{
    Result, Store,
    log::{Action, Log, State, now},
};

use crate::{
    Retention, Summary,
    description::DESCRIPTION,
    retention::{abandoned, garbage},
};

const DELETES_IN_FLIGHT: usize = 16;

/// What a prune removed, or would remove.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Pruned {
    /// The checkpoints dropped.
    pub dropped: Vec<Summary>,
    /// The number of files deleted, those of failed saves included.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
}

pub(crate) async fn prune(
    store: &dyn Store,
    log: &mut Log,
    run: &str,
    retention: Retention,
    dry_run: bool,
) -> Result<Pruned> {
    let files = store.list("").await?;
    let mut dropped = Vec::new();
    let mut choose = |state: &State| {
        crate::history::readable(state, 0)
            .map_err(|error| error.context("nothing is pruned while the log is damaged"))?;
        dropped = retention.expired(state, run, now()).into_iter().map(Summary::of).collect();
        dropped.retain(|summary: &Summary| !crate::mirror::is_being_copied(store, &summary.id));
        let mut ids = abandoned(state, run, &files, now());
        ids.extend(dropped.iter().map(|summary| summary.id.clone()));
        Ok(ids)
    };
    let garbage = if dry_run {
        let mut state = log.state().clone();
        let mut ids = choose(&state)?;
        state.commits.retain(|record| !ids.contains(&record.commit.id));
        state.abandoned.append(&mut ids);
        garbage(&state, &files, now())
    } else {
        log.append(|state| {
            let ids = Vec::from_iter(choose(state)?);
            Ok((!ids.is_empty()).then_some(Action::Drop { ids }))
        })
        .await?;
        garbage(log.state(), &files, now())
    };
    let pruned = Pruned {
        dropped,
        files: garbage.len() as u64,
        bytes: garbage.iter().map(|f| f.size).sum(),
    };
    if !dry_run && !garbage.is_empty() {
        log.sync().await?;
        // Descriptions go first, so that a half-deleted folder never looks like a checkpoint.
        let paths = garbage.iter().map(|file| file.path.clone());
        let (descriptions, rest) = paths.partition(|path| path.ends_with(DESCRIPTION));
        delete_all(store, descriptions).await?;
        delete_all(store, rest).await?;
    }
    Ok(pruned)
}

pub(crate) async fn delete_all(store: &dyn Store, paths: Vec<String>) -> Result<()> {
    let deletes = stream::iter(paths).map(|path| async move { store.delete(&path).await });
    deletes.buffer_unordered(DELETES_IN_FLIGHT).try_collect().await
}
