//! Making a new log from the checkpoints' own descriptions.

use std::sync::Arc;

use shardmill_store::{
    Error, ErrorKind, FileRef, Hash, Listed, Result, Store, block_on,
    log::{Action, Commit, Log, State},
    sealed::{MAX_BYTES, Sealed},
};

use super::{History, Summary};
use crate::{
    Description,
    description::{Attempt, DESCRIPTION},
};

fn described(file: &Listed) -> Option<Attempt> {
    Attempt::holding(&file.path).filter(|attempt| file.path == attempt.path(DESCRIPTION))
}

/// Fails if a store without a log holds checkpoints.
pub(crate) async fn check_log_is_not_lost(store: &dyn Store) -> Result<()> {
    match store.list("").await?.iter().find_map(described) {
        None => Ok(()),
        Some(attempt) => Err(Error::new(
            ErrorKind::Damaged,
            format!(
                "{} holds checkpoints, such as {}, but no log; restore its log folder, or run \
                 `shardmill ckpt rebuild`",
                store.location(),
                attempt.folder()
            ),
        )),
    }
}

/// Whether a store holds a description and all the files that it names.
pub(crate) async fn holds_a_whole_checkpoint(store: &dyn Store) -> Result<bool> {
    let files = store.list("").await?;
    for file in files.iter().filter(|file| described(file).is_some()) {
        match recover(store, &files, &file.path).await {
            Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::NotFound) => {}
            recovered => return recovered.map(|_| true),
        }
    }
    Ok(false)
}

/// Fails if a folder without a log holds what the caller probably meant to resume from.
pub(crate) async fn check_is_no_other_thing(store: &dyn Store) -> Result<()> {
    for Listed { path, .. } in store.list("").await? {
        let remedy = match path.rsplit('/').next().unwrap_or_default() {
            DESCRIPTION if format!("{}/{path}", store.location()).contains("/step-") => {
                "name the folder that holds `log`"
            }
            name if name == ".metadata" || name.ends_with(".safetensors") => {
                "bring that in with `shardmill ckpt import`"
            }
            _ => continue,
        };
        return Err(Error::invalid(format!(
            "{} is not a checkpoint store, though it holds {path}; {remedy}, or use a new folder",
            store.location()
        )));
    }
    Ok(())
}

/// Fails if an entry after number `after` cannot be read, and names the way out.
pub(crate) fn readable(state: &State, after: u64) -> Result<()> {
    let remedy = "or stop all jobs, move the log folder away and run `shardmill ckpt rebuild`";
    state.readable_after(after).map_err(|e| Error::new(e.kind(), format!("{e}, {remedy}")))
}

impl History {
    /// Gives a store whose log is lost a new one, with each checkpoint whose files are all there.
    /// Pins and rewinds were only in the log, and are not recovered.
    pub fn rebuild(&self) -> Result<Vec<Summary>> {
        let store = &*self.store;
        block_on(async {
            let mut log = Log::open(Arc::clone(&self.store)).await?;
            if log.state().entries > 0 {
                let log = store.url("log");
                return Err(Error::invalid(format!(
                    "{log} exists; to replace it, stop all jobs and move it away first"
                )));
            }
            let files = store.list("").await?;
            let mut found = Vec::new();
            for (file, attempt) in files.iter().filter_map(|file| Some((file, described(file)?))) {
                match recover(store, &files, &file.path).await {
                    Ok(commit) => found.push((commit, attempt.job)),
                    Err(error) if error.kind() == ErrorKind::Damaged => {
                        log::warn!("left out: {error}")
                    }
                    Err(error) => return Err(error),
                }
            }
            found.sort_by_key(|(commit, _)| (commit.generation, commit.counter));
            for (commit, job) in found {
                let (run, generation) = (&commit.run, commit.generation);
                let claim = Action::Claim { run: run.clone(), job, generation };
                log.append(|state| {
                    Ok((state.writers(run).generation < generation).then(|| claim.clone()))
                })
                .await?;
                log.append(|_| Ok(Some(Action::Commit(Box::new(commit.clone()))))).await?;
            }
            Ok(log.state().commits.iter().map(Summary::of).collect())
        })
    }
}

async fn recover(store: &dyn Store, files: &[Listed], path: &str) -> Result<Commit> {
    let data = store.read(path, 0..MAX_BYTES).await?;
    let root = FileRef { path: path.into(), size: data.len() as u64, hash: Hash::of(&data) };
    let mut commit = Description::unseal(&data, &store.url(path))?.commit(root);
    for file in commit.all_files() {
        let at = files.binary_search_by(|listed| listed.path.cmp(&file.path));
        if !at.is_ok_and(|at| files[at].size == file.size) {
            return Err(Error::damaged(store.url(&file.path), "it is missing or cut short"));
        }
    }
    // The checkpoints that wrote its shared packs may be gone, so it answers for them itself.
    commit.files.append(&mut commit.reused);
    Ok(commit)
}
