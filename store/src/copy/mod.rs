//! Copying commits between stores, by the log's envelope and without understanding their files.
//!
//! ```
//! use shardmill_store::{block_on, copy::{Options, Progress, copy}, log::*, open, put};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let [from, to] = ["a", "b"].map(|name| folder.path().join(name).display().to_string());
//! let (source, destination) = (open(&from)?, open(&to)?);
//! # block_on(async {
//! #     let commit = Commit {
//! #         id: "x".into(), kind: Kind::Dataset, run: "main".into(), generation: 0, counter: 1,
//! #         step: None, rewinds_to: None, files: vec![], reused: vec![],
//! #         root: put(&*source, "data/x/manifest.json", "{}".into()).await?,
//! #     };
//! #     let mut log = Log::open(source.clone()).await?;
//! #     log.append(|_| Ok(Some(Action::Commit(Box::new(commit.clone()))))).await
//! # })?;
//! let (options, progress) = (Options::default(), Progress::default());
//! let copied = block_on(copy(&source, &destination, None, &options, &progress))?;
//! assert_eq!(copied.added.len(), 1);
//! # Ok::<(), shardmill_store::Error>(())
//! ```

mod held;
mod pair;
mod plan;
mod transfer;

use std::{collections::HashSet, sync::Arc};

use serde::{Deserialize, Serialize};

#[doc(hidden)]
pub use self::pair::Pair;
pub use self::transfer::{Counts, Progress};
use crate::{
    Error, ErrorKind, Result, Store,
    log::{Commit, Kind, Log},
};

/// How often a copy turns to a newer checkpoint because the source has pruned the one in hand.
const ROUNDS: usize = 4;

/// The settings of a copy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// The most bytes a second, for writing to the destination and reading from it.
    pub limit: Option<u64>,
    /// Whether to trust a committed file of the right size at the destination, without reading it.
    pub quick: bool,
}

/// One commit of a source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Only {
    /// Its run.
    pub run: String,
    /// A checkpoint's step or a dataset's version. `None` is the latest.
    pub step: Option<u64>,
}

/// A commit, as a copy reports it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Item {
    /// Its id, which is the same in both stores.
    pub id: String,
    /// What it is.
    pub kind: Kind,
    /// Its run.
    pub run: String,
    /// A checkpoint's step or a dataset's version.
    pub step: u64,
}

impl Item {
    fn of(commit: &Commit) -> Self {
        let Commit { id, kind, run, .. } = commit;
        Self { id: id.clone(), kind: *kind, run: run.clone(), step: plan::number(commit) }
    }
}

impl std::fmt::Display for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            Kind::Dataset => write!(f, "version {}", self.step),
            Kind::Checkpoint => write!(f, "step {} of run {}", self.step, self.run),
        }
    }
}

/// What a copy did.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Copied {
    /// The commits that it made visible.
    pub added: Vec<Item>,
    /// Those that the destination had. They have been checked, and repaired if need be.
    pub present: Vec<Item>,
    /// Those left out: the destination has later ones, or the source pruned them meanwhile.
    pub skipped: Vec<Item>,
    /// Why each of the rest could not be copied. The source is damaged, unless this is empty.
    pub damaged: Vec<String>,
    /// The files and bytes.
    #[serde(flatten)]
    pub counts: Counts,
}

/// Copies all live commits of `source`, or `only` one, and repairs those that `destination` has.
///
/// Each becomes visible once it is whole. After a kill, the same call goes on where it stopped.
///
/// A torn last entry in a log of checkpoints is reported as damage. It may stand for one more
/// checkpoint, which only `shardmill_ckpt::copy` can find.
pub async fn copy(
    source: &Arc<dyn Store>,
    destination: &Arc<dyn Store>,
    only: Option<&Only>,
    options: &Options,
    progress: &Progress,
) -> Result<Copied> {
    let mut is_torn = false;
    let note_torn = async |log: &mut Log| {
        is_torn = log.ends_torn() && log.state().runs.values().any(|it| it.generation > 0);
        Ok(())
    };
    let mut copied = copy_with(source, destination, only, options, progress, note_torn).await?;
    if is_torn {
        copied.damaged.push(format!("the last log entry of {} is unfinished", source.location()));
    }
    Ok(copied)
}

/// As [`copy`], but `recover` first gets the source's log, to make sense of a torn last entry.
#[doc(hidden)]
pub async fn copy_with(
    source: &Arc<dyn Store>,
    destination: &Arc<dyn Store>,
    only: Option<&Only>,
    options: &Options,
    progress: &Progress,
    recover: impl AsyncFnOnce(&mut Log) -> Result<()>,
) -> Result<Copied> {
    if options.limit == Some(0) {
        return Err(Error::invalid("the limit must be above 0 bytes a second"));
    }
    if source.url("") == destination.url("") {
        return Err(Error::invalid(format!("{} cannot be its own copy", source.location())));
    }
    let (mut copied, mut seen) = (Copied::default(), HashSet::new());
    let mut pair = Pair::for_copy(source, destination, options, progress).await?;
    recover(pair.source_log()).await?;
    for _ in 0..ROUNDS {
        let wanted = pair.choose(only).await?;
        progress.expect(wanted.iter().filter(|commit| !seen.contains(&commit.id)));
        let mut newest_was_pruned = false;
        for commit in wanted.iter().filter(|commit| seen.insert(commit.id.clone())) {
            let (item, had) = (Item::of(commit), pair.has(commit));
            if !had && !pair.accepts(commit) {
                copied.skipped.push(item);
                continue;
            }
            match pair.bring(commit).await {
                Ok(true) if had => copied.present.push(item),
                Ok(true) => copied.added.push(item),
                Ok(false) if only.is_some_and(|only| only.step.is_some()) => {
                    let message = format!("{item} was pruned during the copy");
                    return Err(Error::new(ErrorKind::NotFound, message));
                }
                Ok(false) => {
                    newest_was_pruned |= plan::is_last_of_its_run(commit, &wanted);
                    copied.skipped.push(item);
                }
                // The commits after it may be whole, and are then worth all the more.
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    copied.damaged.push(error.context(item).to_string());
                }
                Err(error) => return Err(error),
            }
        }
        if !newest_was_pruned {
            if only.is_none() {
                pair.follow_rewinds().await?;
                copied.damaged.extend(pair.source().unreadable.values().map(Error::to_string));
            }
            pair.destination_log().sync().await?;
            copied.counts = progress.counts();
            return Ok(copied);
        }
    }
    Err(Error::new(
        ErrorKind::Conflict,
        format!(
            "{} prunes its checkpoints faster than they can be copied; hold one with `shardmill \
             ckpt pin`, and copy STORE@STEP",
            source.location()
        ),
    ))
}
