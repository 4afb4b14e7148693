//! A job's writing to the primary's log: its claim, its commits and its prunes.
//!
//! A job goes on saving to a primary that has been deleted, in an order that its mirrors can
//! follow.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::{join_all, try_join, try_join_all};
use shardmill_store::{
    Error, RequestOptions, Result, Store, check_writable,
    log::{Action, Commit, Log},
};
use tokio::time::timeout;

use super::{
    Stores,
    lookup::{IfLogIsLost, check_log_is_not_lost, holds_a_dataset},
    prune::{clear_leftovers, prune},
    rebuild::{recover_torn, restore_claim, rewinds_to},
    retention::Unwanted,
    taken_over,
};
use crate::format::{Claim, JobId};

/// What a run's first save waits for its mirrors.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(3);

/// It keeps the log between saves, so that each reads only the new entries.
pub(crate) struct LogWriter {
    stores: Arc<Stores>,
    /// The primary, with the priority, the rate limit and the retry policy of the saves.
    store: Arc<dyn Store>,
    log: Option<Log>,
    /// Whether the log has been found deleted, and begun again.
    pub reopened: bool,
    /// Whether the next refresh is to look for that.
    doubted: bool,
    /// Whether the job has had to log its claim again.
    restored: bool,
    /// That of the job's claim, once it has one.
    generation: Option<u64>,
    /// The jobs that its claim has fenced.
    fenced: BTreeSet<String>,
}

impl LogWriter {
    pub fn new(stores: &Arc<Stores>, store: &Arc<dyn Store>) -> Self {
        Self {
            stores: Arc::clone(stores),
            store: Arc::clone(store),
            log: None,
            reopened: false,
            doubted: false,
            restored: false,
            generation: None,
            fenced: BTreeSet::new(),
        }
    }

    /// Makes the next refresh check that the log has not been deleted, which costs a read.
    pub fn doubt(&mut self) {
        self.doubted = true;
    }

    /// Whether the log may be begun again during a save, whose files may then be gone.
    pub fn is_wary(&self) -> bool {
        self.restored || self.stores.has_mirrors()
    }

    /// Whether the log has been deleted, and nothing has taken its place.
    pub async fn is_gone(&mut self) -> bool {
        self.doubt();
        self.refreshed().await.is_ok_and(|log| log.state().entries == 0)
    }

    /// Fails if the log shows that a later job has claimed the run.
    pub async fn check_is_not_fenced(&mut self) -> Result<()> {
        let (run, own) = (self.stores.options.run.clone(), self.generation);
        let last = self.refreshed().await.ok().map(|log| Claim::logged(log.state(), &run));
        match own.zip(last) {
            Some((own, last)) if last.generation > own => Err(taken_over(&run)),
            _ => Ok(()),
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation.unwrap_or_default()
    }

    /// The log, up to date.
    pub async fn refreshed(&mut self) -> Result<&mut Log> {
        // A log whose refresh fails is read from the start at the next call.
        let doubted = std::mem::take(&mut self.doubted);
        if let Some(mut log) = self.log.take() {
            if doubted || self.is_wary() {
                self.reopened |= log.refresh_or_reopen().await?;
            } else {
                log.refresh().await?;
            }
            self.log = Some(log);
        }
        self.cached().await
    }

    /// The log as it was last read, which will do for an append.
    async fn cached(&mut self) -> Result<&mut Log> {
        let log = match self.log.take() {
            Some(log) => log,
            None => Log::open(Arc::clone(&self.store)).await?,
        };
        Ok(self.log.insert(log))
    }

    /// Fences the run's earlier writers, unless the job has done so, and gives a claim that is new.
    /// With `follows`, it fails unless that is the run's last claim. If that is the job's own, the
    /// job has taken another id, and claims the run again.
    pub async fn claim(&mut self, job: &JobId, follows: Option<&Claim>) -> Result<Option<Claim>> {
        let (stores, store) = (Arc::clone(&self.stores), Arc::clone(&self.store));
        let run = &stores.options.run;
        let is_renamed =
            |own: &u64| follows.is_some_and(|it| it.generation == *own && it.job != *job);
        if let Some(generation) = self.generation.filter(|own| !is_renamed(own)) {
            return self.restore(&Claim { generation, job: job.clone() }).await.map(|()| None);
        }

        let mirrors = stores.all().into_iter().skip(1).map(check_mirror);
        let (log, _) = try_join(self.refreshed(), try_join_all(mirrors)).await?;
        check_log_is_not_lost(&*store, log, stores.if_log_is_lost()).await?;
        recover_torn(&*store, log).await?;
        if stores.claims.lock().is_none() && !log.state().runs.contains_key(run) {
            let look = |mirror| timeout(CLAIM_TIMEOUT, Log::open(mirror));
            let logs = join_all(stores.all().into_iter().skip(1).map(look)).await;
            stores.remember_claims(logs.iter().flatten().flatten().map(Log::state));
        }
        restore_mirrors_claims(&stores, log, u64::MAX).await?;
        if let Some(last) = follows {
            // A mirror may not have heard of it yet, and must count generations as the run does.
            restore_claim(log, run, last).await?;
        }
        let mut generation = 0;
        log.append(|state| {
            if holds_a_dataset(state) {
                let location = store.location();
                return Err(Error::invalid(format!("{location} holds a dataset; save elsewhere")));
            }
            let last = Claim::logged(state, run);
            // An earlier try at this claim may have taken effect and reported failure.
            let is_new = last.job != *job;
            if is_new && follows.is_some_and(|follows| follows.job != last.job) {
                return Err(taken_over(run));
            }
            generation = last.generation + u64::from(is_new);
            Ok(is_new.then(|| Action::Claim { run: run.clone(), job: job.to_string(), generation }))
        })
        .await?;
        self.fenced = log.state().writers(run).fenced;
        self.generation = Some(generation);
        Ok(Some(Claim { generation, job: job.clone() }))
    }

    /// Gives a log that has been begun again the job's `own` claim back, with the same generation.
    async fn restore(&mut self, own: &Claim) -> Result<()> {
        let (stores, store) = (Arc::clone(&self.stores), Arc::clone(&self.store));
        let run = &stores.options.run;
        let log = self.refreshed().await?;
        recover_torn(&*store, log).await?;
        let last = Claim::logged(log.state(), run);
        let is_stranger = ![&own.job, &JobId::default()].contains(&&last.job)
            && !self.fenced.contains(&last.job.to_string());
        // One that has begun in the emptied store is the later job, whatever its generation. With
        // mirrors, it would have a generation above theirs.
        if is_stranger && (last.generation == own.generation || !stores.has_mirrors()) {
            return Err(taken_over(run));
        }
        if last.generation >= own.generation {
            // An earlier try may have logged the claim again, and failed to sync it.
            return if self.restored { self.cached().await?.sync().await } else { Ok(()) };
        }
        self.restored = true;
        let log = self.cached().await?;
        check_log_is_not_lost(&*store, log, IfLogIsLost::IgnoreScraps).await?;
        log::warn!("{} has lost its checkpoints; saving goes on there", store.location());
        restore_mirrors_claims(&stores, log, own.generation).await?;
        restore_claim(log, run, own).await
    }

    /// Makes a checkpoint visible. `parent` is the id of the one that its training went on from.
    pub async fn commit(&mut self, commit: &Commit, parent: Option<&str>) -> Result<()> {
        let log = self.cached().await?;
        log.append(|state| {
            // Another writer may have taken a torn entry for it.
            let is_there = state.find(&commit.id).is_some();
            let rewinds_to = rewinds_to(state, commit, parent);
            let action = Action::Commit(Box::new(Commit { rewinds_to, ..commit.clone() }));
            Ok(Some(action).filter(|_| !is_there))
        })
        .await
    }

    /// Deletes what the jobs that have been fenced left unfinished.
    pub async fn clear_leftovers(&mut self) -> Result<()> {
        let store = Arc::clone(&self.store);
        clear_leftovers(&*store, self.cached().await?).await
    }

    pub async fn prune(&mut self, unwanted: Unwanted) -> Result<()> {
        let (stores, store) = (Arc::clone(&self.stores), Arc::clone(&self.store));
        let log = self.cached().await?;
        prune(&*store, log, &stores.options.run, unwanted, &stores.spared, false).await.map(drop)
    }
}

/// Fails if a mirror cannot be written safely. One that is down or full stops no job.
async fn check_mirror(mirror: Arc<dyn Store>) -> Result<()> {
    let check = async {
        match mirror.backing(RequestOptions::default()).await {
            Ok(_) => check_writable(&*mirror).await.map_err(|error| error.context("mirrors")),
            Err(_) => Ok(()),
        }
    };
    timeout(CLAIM_TIMEOUT, check).await.unwrap_or(Ok(()))
}

/// Gives the primary's log the claims below `generation` that only mirrors still have, so that the
/// job's own is above theirs.
async fn restore_mirrors_claims(stores: &Stores, log: &mut Log, generation: u64) -> Result<()> {
    let claims = stores.claims.lock().clone().unwrap_or_default();
    for (generation, job) in claims.into_iter().filter(|(earlier, _)| *earlier < generation) {
        restore_claim(log, &stores.options.run, &Claim { generation, job }).await?;
    }
    Ok(())
}
