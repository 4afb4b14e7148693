//! Going on saving to a store that has been deleted, in an order that its mirrors can follow.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use shardmill_store::{
    ErrorKind, Result,
    log::{Action, Log, State},
};
use tokio::time::timeout;

use super::Mirrors;
use crate::history::{check_log_is_not_lost, holds_a_whole_checkpoint, open_log};

/// What a run's first save waits for its mirrors, if no load has looked at them.
const CLAIM_PATIENCE: Duration = Duration::from_secs(3);

impl Mirrors {
    /// The log of the run's own store.
    pub(super) async fn open_primary(&self) -> Result<Log> {
        match open_log(&self.primary).await {
            Err(error) if error.kind() == ErrorKind::Damaged && !self.is_empty() => {
                let log = Log::open(Arc::clone(&self.primary)).await?;
                self.check_is_not_lost(&log).await.map(|()| log)
            }
            log => log,
        }
    }

    /// Fails if only the log is lost. Scraps of a deleted store are no reason to stop a run that
    /// has mirrors, but a whole checkpoint may be newer than theirs.
    async fn check_is_not_lost(&self, log: &Log) -> Result<()> {
        if log.state().entries > 0 {
            return Ok(());
        }
        match check_log_is_not_lost(&*self.primary).await {
            Err(error) if error.kind() == ErrorKind::Damaged && !self.is_empty() => {
                if holds_a_whole_checkpoint(&*self.primary).await? {
                    Err(error)
                } else {
                    Ok(())
                }
            }
            checked => checked,
        }
    }

    /// Reads the entries added since. With mirrors, a log that was deleted is begun again, and
    /// this says so.
    pub(crate) async fn refresh(&self, log: &mut Log) -> Result<bool> {
        if self.is_empty() {
            return log.refresh().await.map(|()| false);
        }
        log.refresh_or_reopen().await
    }

    pub(super) fn note_claims<'a>(&self, logs: impl Iterator<Item = &'a State>) {
        let (run, mut claims) = (&self.options.run, self.claims.lock());
        let claims = claims.get_or_insert_default();
        for log in logs {
            let (writers, newest) = (log.writers(run), log.newest(run).map(|r| &r.commit));
            claims.extend(newest.map(|commit| (commit.generation, commit.job().into())));
            claims.extend((!writers.job.is_empty()).then_some((writers.generation, writers.job)));
        }
    }

    /// Readies the log for a job's first claim: it gets the claims that only mirrors still have, so
    /// that the job's generation is above theirs.
    pub(crate) async fn before_claim(&self, log: &mut Log) -> Result<()> {
        self.check_is_not_lost(log).await?;
        let run = &self.options.run;
        if self.claims.lock().is_none() && !log.state().runs.contains_key(run) {
            let stores = self.stores();
            let look = |store| timeout(CLAIM_PATIENCE, Log::open(Arc::clone(store)));
            let logs = join_all(stores[1..].iter().map(look)).await;
            self.note_claims(logs.iter().flatten().flatten().map(Log::state));
        }
        self.adopt_claims(log, None).await
    }

    /// Puts the job's claim back into a log that has been begun again. It keeps its generation.
    pub(crate) async fn reclaim(&self, log: &mut Log, job: &str, generation: u64) -> Result<()> {
        if log.state().writers(&self.options.run).generation >= generation {
            return Ok(());
        }
        self.check_is_not_lost(log).await?;
        log::warn!("{} has lost its checkpoints; saving goes on there", self.primary.location());
        self.adopt_claims(log, Some((generation, job.into()))).await
    }

    async fn adopt_claims(&self, log: &mut Log, last: Option<(u64, String)>) -> Result<()> {
        let (run, mut claims) = (&self.options.run, self.claims.lock().clone().unwrap_or_default());
        if let Some((generation, job)) = last {
            claims.retain(|earlier, _| *earlier < generation);
            claims.insert(generation, job);
        }
        for (generation, job) in claims {
            let claim = Action::Claim { run: run.clone(), job, generation };
            let needed = |state: &State| state.writers(run).generation < generation;
            if needed(log.state()) {
                log.append(|state| Ok(needed(state).then(|| claim.clone()))).await?;
            }
        }
        Ok(())
    }
}
