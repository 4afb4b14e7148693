//! Where work in progress lies, and when it may go.
//!
//! Every folder has the number of the version that it is meant for. The log takes each version only
//! once, so when it has, whatever it does not name in those folders can never be needed again.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use shardmill_shards::Dataset;
use shardmill_store::{
    Error, ErrorKind, Hash, Optional, Result, Store, block_on, check_path, literal,
    log::{Kind, Log},
    put,
    sealed::{MAX_BYTES, Sealed},
    unique_id,
};

use super::{Context, Receipt, unfinished};
use crate::split;

const REQUESTS_IN_FLIGHT: usize = 32;
/// No file has as many lines.
const MAX_ROWS: u64 = 1 << 48;

/// An ingest's context, with its output open.
#[derive(Clone)]
pub(crate) struct Workspace {
    pub context: Arc<Context>,
    pub store: Arc<dyn Store>,
}

impl Workspace {
    /// A folder that nobody else writes to.
    pub(crate) fn new_folder(&self) -> String {
        format!("data/v{}-{}", self.context.version, unique_id())
    }

    /// The folder of the receipts.
    pub(crate) fn work_folder(&self) -> String {
        work_folder(self.context.version)
    }

    fn receipt_path(&self, task: Hash) -> String {
        format!("{}/{task}.json", self.work_folder())
    }

    pub(crate) fn save(&self, task: Hash, receipt: &Receipt) -> Result<()> {
        block_on(put(&*self.store, &self.receipt_path(task), receipt.seal()?)).map(drop)
    }

    /// The receipt of each task that has a whole one, whose files are all there.
    pub(crate) fn receipts(&self, tasks: &[Hash]) -> Result<Vec<Option<Receipt>>> {
        let load = async |task| -> Result<_> {
            let path = self.receipt_path(task);
            let data = self.store.read(&path, 0..MAX_BYTES).await?;
            let mut receipt = Receipt::unseal(&data, &self.store.url(&path))?;
            if !self.is_sound(&receipt) || self.lacking(&receipt).await?.is_some() {
                return Ok(None);
            }
            receipt.before.iter_mut().for_each(|subtask| subtask.resumed = true);
            Ok(Some(Receipt { resumed: true, ..receipt }))
        };
        let receipts = stream::iter(tasks).map(async |task| match load(*task).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Damaged) => {
                Ok(None)
            }
            result => result,
        });
        block_on(receipts.buffered(REQUESTS_IN_FLIGHT).try_collect())
    }

    /// Whether a task of this ingest can have left it. Its files may be committed, or deleted.
    fn is_sound(&self, receipt: &Receipt) -> bool {
        let Context { version, tokenizer, frame_tokens, .. } = &*self.context;
        let is_ours = |(path, _)| check_path(path).is_ok() && version_of(path) == Some(*version);
        receipt.subtasks().all(|subtask| {
            let opens = |frame_tokens| {
                let store = Arc::clone(&self.store);
                let shards = subtask.shards.clone();
                Dataset::of_shards(store, tokenizer.clone(), frame_tokens, shards).is_ok()
            };
            subtask.files().all(is_ours)
                && (opens(*frame_tokens) || opens(self.context.first_layout().frame_tokens))
                && subtask.rows.iter().all(|rows| rows.start <= rows.end && rows.end <= MAX_ROWS)
                && subtask
                    .sorted_run
                    .iter()
                    .all(|sorted_run| sorted_run.footer.start < sorted_run.footer.end)
        })
    }

    /// The first of a task's files that is not there whole.
    pub(crate) async fn lacking<'a>(&self, receipt: &'a Receipt) -> Result<Option<&'a str>> {
        for (path, size) in receipt.subtasks().flat_map(Receipt::files) {
            if self.store.size(path).await.optional()? != Some(size) {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// A work file has no copy to be restored from, but it can be made again.
    pub(crate) fn with_remedy(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Damaged {
            return error;
        }
        let folder = self.store.url(&self.work_folder());
        error.with_hint(format!("or delete {} to start the ingest from scratch", literal(folder)))
    }

    /// Removes tasks whose files no commit can come to name.
    pub(crate) fn discard(&self, tasks: &[Hash], receipts: &[Receipt]) {
        let files = receipts.iter().flat_map(Receipt::subtasks).flat_map(Receipt::files);
        let tasks = tasks.iter().flat_map(|&task| [task, unfinished(task)]);
        let paths =
            tasks.map(|task| self.receipt_path(task)).chain(files.map(|(path, _)| path.into()));
        warn_of_leftovers(block_on(delete(&*self.store, paths)));
    }
}

/// The folder of the receipts for a version.
pub(crate) fn work_folder(version: u64) -> String {
    format!("data/v{version}-work")
}

/// The latest version in the log, or 0.
fn latest(log: &Log) -> u64 {
    let versions = log.state().commits.iter().filter(|record| record.commit.kind == Kind::Dataset);
    versions.map(|record| record.commit.counter).max().unwrap_or(0)
}

/// Deletes the work on versions that are committed, but for what the commits name.
pub(crate) fn remove_work_files(store: &Arc<dyn Store>) {
    warn_of_leftovers(block_on(async {
        let log = Log::open(Arc::clone(store)).await?;
        log.state().readable_after(0)?;
        let held = log.state().held_files();
        let latest = latest(&log);
        let dead = |path: &String| {
            version_of(path).is_some_and(|version| version <= latest) && !held.contains(&**path)
        };
        let values = held.iter().filter_map(|path| split::parse_path(path));
        let folders: BTreeSet<_> = values.map(|(name, _)| format!("{name}/data")).collect();
        for folder in folders.iter().map(String::as_str).chain(["data"]) {
            let paths = store.list(folder).await?.into_iter().map(|file| file.path).filter(dead);
            delete(&**store, paths).await?;
        }
        Ok(())
    }));
}

/// `None` for a file that is not in a folder of ours.
fn version_of(path: &str) -> Option<u64> {
    let within = split::parse_path(path).map(|(_, rest)| rest).or(path.strip_prefix("data/"))?;
    let (version, name) = within.strip_prefix('v')?.split_once('/')?.0.split_once('-')?;
    let is_id = name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    version.parse().ok().filter(|_| is_id || name == "work")
}

async fn delete(store: &dyn Store, paths: impl Iterator<Item = String>) -> Result<()> {
    let deletes = stream::iter(paths).map(async |path| store.delete(&path).await);
    deletes.buffered(REQUESTS_IN_FLIGHT).try_collect().await
}

fn warn_of_leftovers(result: Result<()>) {
    if let Err(error) = result {
        log::warn!("work files are left over, until the next ingest into this dataset: {error}");
    }
}
