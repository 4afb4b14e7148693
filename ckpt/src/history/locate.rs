//! Finding a checkpoint that a run's own store lacks, as when it was full at the last save.

use std::{path::Path, sync::Arc, time::Duration};

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use shardmill_store::{
    Error, ErrorKind, Result, Store, compute,
    log::{Commit, State},
};
use tokio::time::timeout;

use super::{Reference, find, open_log};
use crate::{checkpoint::read_description, save::stranded_step};

/// How long a mirror has to answer.
const MIRROR_TIMEOUT: Duration = Duration::from_secs(20);

/// Where a job was saving, and so where a later save than one of its checkpoints may be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Destinations {
    store: String,
    mirrors: Vec<String>,
    local_dir: Option<String>,
}

impl Destinations {
    /// `stores` are the run's own and its mirrors. `None` if the own store is all that there is.
    pub(crate) fn of(stores: &[Arc<dyn Store>], local_dir: Option<&str>) -> Option<Self> {
        let mut locations = stores.iter().map(|store| absolute(store.location()));
        let (store, mirrors) = (locations.next()?, Vec::from_iter(locations));
        let has_others = !mirrors.is_empty() || local_dir.is_some();
        has_others.then(|| Self { store, mirrors, local_dir: local_dir.map(absolute) })
    }
}

fn absolute(location: &str) -> String {
    let path = std::path::absolute(location).ok().filter(|_| !location.contains("://"));
    path.map_or(location.into(), |path| path.to_string_lossy().into())
}

async fn is_same_place(first: &str, second: &str) -> bool {
    let [first, second] = [first, second].map(|place| place.trim_end_matches('/').to_owned());
    let real = |place: &str| Path::new(place.trim_start_matches("file://")).canonicalize().ok();
    first == second
        || compute(move || real(&first).is_some_and(|it| Some(it) == real(&second))).await
}

impl Reference {
    /// Names the same checkpoint in a store that holds it: this one, or a mirror of the job that
    /// last saved here. It fails if the latest is meant, and a later save cannot be ruled out.
    pub(crate) async fn locate(self) -> Result<Self> {
        let (store, run) = (shardmill_store::open(&self.store)?, self.run());
        let log = open_log(&store).await?;
        let own = log.state();
        let is_here = self.step.is_some() && find(&self.store, own, &run, self.step).is_ok();
        let Some(latest) = own.live(&run).next_back().filter(|_| !is_here) else { return Ok(self) };
        // Whoever opens a damaged checkpoint reports that.
        let description = read_description(&*store, &latest.commit.root).await.ok();
        let Some(places) = description.and_then(|it| it.destinations) else { return Ok(self) };
        // A copy of the store holds what was copied, and is not the run.
        if !is_same_place(&places.store, store.location()).await {
            return Ok(self);
        }

        let step = latest.commit.step.unwrap_or(0);
        let remedy = format!("name a step, as in {}@{run}:{step}", self.store);
        let logs = join_all(places.mirrors.iter().map(|mirror| read_log(mirror))).await;
        let mut best: Option<(&String, &State, &Commit)> = None;
        for (mirror, log) in places.mirrors.iter().zip(&logs) {
            let log = match log {
                Ok(log) if own.is_stranger_to(log, &run) => continue,
                Ok(log) => log,
                Err(error) if self.step.is_some() || error.kind() == ErrorKind::NotFound => {
                    continue;
                }
                Err(error) => {
                    return Err(error.clone().context(format!(
                        "the mirror {mirror} may hold a later step than {step} ({remedy})"
                    )));
                }
            };
            let Ok(theirs) = find(mirror, log, &run, self.step).map(|record| &record.commit) else {
                continue;
            };
            let is_later = own.newest(&run).is_none_or(|ours| is_later(theirs, &ours.commit));
            if (is_later || self.step.is_some())
                && best.is_none_or(|(.., other)| theirs.order() > other.order())
            {
                best = Some((mirror, log, theirs));
            }
        }

        if let Some(folder) = places.local_dir.as_ref().filter(|_| self.step.is_none()) {
            let furthest = best.map_or(own, |(_, log, _)| log);
            if let Some(later) = stranded_step(folder, &places.store, furthest, &run).await {
                return Err(Error::invalid(format!(
                    "step {later} is only in the local_dir {folder}; start its job again, which \
                     commits it, or {remedy}"
                )));
            }
        }
        Ok(match best.filter(|(.., commit)| commit.step != latest.commit.step) {
            Some((mirror, _, commit)) => {
                log::warn!("step {} is read from the mirror {mirror}", commit.step.unwrap_or(0));
                Self { store: mirror.clone(), run: Some(run), step: commit.step }
            }
            None => self,
        })
    }
}

/// Two jobs get one generation if the second could not reach the mirror. The second then counts.
fn is_later(theirs: &Commit, ours: &Commit) -> bool {
    theirs.order() > ours.order()
        && (theirs.generation > ours.generation || theirs.job() == ours.job())
}

async fn read_log(mirror: &str) -> Result<State> {
    let store = shardmill_store::open(mirror)?;
    let log = timeout(MIRROR_TIMEOUT, open_log(&store)).await.map_err(|_| {
        Error::new(ErrorKind::Unavailable, format!("it did not answer within {MIRROR_TIMEOUT:?}"))
    })?;
    Ok(log?.state().clone())
}
