//! Which checkpoints to drop, and which files that frees. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::{Duration, UNIX_EPOCH},
};

use shardmill_store::{
    Listed,
    log::{Record, State, Status},
};

use crate::{
    format::{Attempt, DESCRIPTION},
    options::Retention,
};

/// An attempt that could still commit is given up once its files are this old. A wrong clock can
/// only fail that save, as the log then refuses its commit.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Only live checkpoints count towards `keep_last`, and a step saved twice counts once. Rewound
/// and damaged ones stay until that many live ones have come after them.
fn expired<'a>(retention: Retention, state: &'a State, run: &str, time: u64) -> Vec<&'a Record> {
    let last = retention.keep_last.unwrap_or(1) as usize;
    let mut newest: Vec<_> = state.live(run).rev().collect();
    newest.dedup_by_key(|record| record.commit.step);
    let oldest = newest[..last.min(newest.len())].last().filter(|_| retention.drops_any());
    let milestone = |record: &Record| {
        let every = retention.keep_every.zip(record.commit.step);
        record.status != Status::Damaged
            && every.is_some_and(|(every, step)| step.is_multiple_of(every))
    };
    let older =
        state.commits.iter().take_while(|r| oldest.is_some_and(|oldest| r.number < oldest.number));
    older.filter(|r| r.commit.run == run && !milestone(r) && !r.pinned(time)).collect()
}

/// Which of a run's checkpoints a prune is to drop.
#[derive(Clone, Copy)]
pub(crate) enum Unwanted {
    Expired(Retention),
    /// The expired ones, except for the saves of this step.
    ExpiredExcept(Retention, u64),
    /// The saves of this step that a newer live checkpoint has followed, unless they are pinned.
    Step(u64),
}

impl Unwanted {
    pub(crate) fn among<'a>(self, state: &'a State, run: &str, time: u64) -> Vec<&'a Record> {
        let retention = match self {
            Self::Expired(retention) | Self::ExpiredExcept(retention, _) => retention,
            Self::Step(_) => Retention { keep_last: Some(1), keep_every: None },
        };
        let is_meant = |record: &&Record| match self {
            Self::Expired(_) => true,
            Self::ExpiredExcept(_, step) => record.commit.step != Some(step),
            Self::Step(step) => record.commit.step == Some(step),
        };
        expired(retention, state, run, time).into_iter().filter(is_meant).collect()
    }
}

/// Whether the log shows that an attempt is not committed and never can be.
fn is_dead(state: &State, committed: &HashSet<&str>, attempt: &Attempt) -> bool {
    let id = attempt.id();
    !committed.contains(&*id) && (attempt.is_outrun(state) || state.abandoned.contains(&id))
}

pub(super) fn committed(state: &State) -> HashSet<&str> {
    state.commits.iter().map(|record| &*record.commit.id).collect()
}

/// The ids of a run's unfinished attempts that have been left for a day. A folder with a
/// description is never one: it may be a whole checkpoint whose log entry is lost.
pub(super) fn abandoned(state: &State, run: &str, files: &[Listed], time: u64) -> BTreeSet<String> {
    let committed = committed(state);
    let mut stale: BTreeMap<String, bool> = BTreeMap::new();
    // NFS keeps an exclusive create's verifier in the new file's times, so an empty file can look
    // decades old.
    for file in files.iter().filter(|file| file.size > 0) {
        let open = |a: &Attempt| {
            a.run == run && !committed.contains(&*a.id()) && !is_dead(state, &committed, a)
        };
        if let Some(attempt) = Attempt::holding(&file.path).filter(open) {
            let old = file.modified + ABANDONED_AFTER < UNIX_EPOCH + Duration::from_secs(time);
            *stale.entry(attempt.id()).or_insert(true) &=
                old && file.path != attempt.path(DESCRIPTION);
        }
    }
    stale.into_iter().filter_map(|(id, stale)| stale.then_some(id)).collect()
}

/// The files that no commit needs and none ever can. Files that are not ours are never among them.
pub(super) fn garbage<'a>(state: &State, files: &'a [Listed], time: u64) -> Vec<&'a Listed> {
    if files.is_empty() || state.awaits_a_copy(time) {
        return Vec::new();
    }
    let (held, committed) = (state.held_files(), committed(state));
    let dead = |file: &Listed| {
        Attempt::holding(&file.path).is_some_and(|a| is_dead(state, &committed, &a))
    };
    files.iter().filter(|file| !held.contains(&*file.path) && dead(file)).collect()
}
