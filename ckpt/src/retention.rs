//! Which checkpoints to drop, and which files that frees. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use shardmill_store::{
    Error, Listed, Result,
    log::{Record, State, Status},
};

use crate::description::{Attempt, DESCRIPTION};

/// An attempt that could still commit is given up once its files are this old. A wrong clock can
/// only fail that save, as the log then refuses its commit.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Which of a run's checkpoints are kept, besides the latest and the pinned. With neither set, all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// This many of the newest.
    pub keep_last: Option<u64>,
    /// Those whose step is a multiple of this.
    pub keep_every: Option<u64>,
}

impl Retention {
    pub(crate) fn check(self) -> Result<()> {
        if self.keep_last == Some(0) || self.keep_every == Some(0) {
            return Err(Error::invalid("keep_last and keep_every must be at least 1"));
        }
        Ok(())
    }

    pub(crate) fn drops_any(self) -> bool {
        self != Self::default()
    }

    /// Only live checkpoints count towards `keep_last`, and a step saved twice counts once. Rewound
    /// and damaged ones stay until that many live ones have come after them.
    fn expired<'a>(self, state: &'a State, run: &str, time: u64) -> Vec<&'a Record> {
        let last = self.keep_last.unwrap_or(1) as usize;
        let mut newest: Vec<_> = state.live(run).rev().collect();
        newest.dedup_by_key(|record| record.commit.step);
        let oldest = newest[..last.min(newest.len())].last().filter(|_| self.drops_any());
        let milestone = |record: &Record| {
            let every = self.keep_every.zip(record.commit.step);
            record.status != Status::Damaged
                && every.is_some_and(|(every, step)| step.is_multiple_of(every))
        };
        let older = state
            .commits
            .iter()
            .take_while(|r| oldest.is_some_and(|oldest| r.number < oldest.number));
        older.filter(|r| r.commit.run == run && !milestone(r) && !r.pinned(time)).collect()
    }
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

impl From<Retention> for Unwanted {
    fn from(retention: Retention) -> Self {
        Self::Expired(retention)
    }
}

impl Unwanted {
    pub(crate) fn among<'a>(self, state: &'a State, run: &str, time: u64) -> Vec<&'a Record> {
        match self {
            Self::Expired(retention) => retention.expired(state, run, time),
            Self::ExpiredExcept(retention, step) => {
                let expired = retention.expired(state, run, time).into_iter();
                expired.filter(|record| record.commit.step != Some(step)).collect()
            }
            Self::Step(step) => {
                let latest_alone = Retention { keep_last: Some(1), keep_every: None };
                let older = latest_alone.expired(state, run, time).into_iter();
                older.filter(|record| record.commit.step == Some(step)).collect()
            }
        }
    }
}

/// Whether the log shows that an attempt is not committed and never can be.
fn is_dead(state: &State, committed: &HashSet<&str>, attempt: &Attempt) -> bool {
    let id = attempt.id();
    let outrun = state.runs.get(&attempt.run).is_some_and(|writers| {
        writers.fenced.contains(&attempt.job)
            || writers.job == attempt.job && attempt.counter <= writers.counter
    });
    !committed.contains(&*id) && (outrun || state.abandoned.contains(&id))
}

pub(crate) fn committed(state: &State) -> HashSet<&str> {
    state.commits.iter().map(|record| &*record.commit.id).collect()
}

/// The ids of a run's unfinished attempts that have been left for a day. A folder with a
/// description is never one: it may be a whole checkpoint whose log entry is lost.
pub(crate) fn abandoned(state: &State, run: &str, files: &[Listed], time: u64) -> BTreeSet<String> {
    let committed = committed(state);
    let mut stale: BTreeMap<String, bool> = BTreeMap::new();
    for file in files {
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
pub(crate) fn garbage<'a>(state: &State, files: &'a [Listed], time: u64) -> Vec<&'a Listed> {
    if files.is_empty() || state.awaits_a_copy(time) {
        return Vec::new();
    }
    let (held, committed) = (state.held_files(), committed(state));
    let dead = |file: &Listed| {
        Attempt::holding(&file.path).is_some_and(|a| is_dead(state, &committed, &a))
    };
    files.iter().filter(|file| !held.contains(&*file.path) && dead(file)).collect()
}
