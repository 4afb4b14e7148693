//! Getting the right to write: the ranks try the store, and rank 0 fences the run's earlier writers.

use std::sync::Arc;

use futures::{FutureExt, TryFutureExt};
use shardmill_store::{
    Error, ErrorKind, Race, Result, Verdict, block_on, check_writable, judge_across, spawn,
};

use super::saver::{Claiming, Saver};
use crate::{format::Claim, group::Group};

impl Saver {
    /// Fails on all ranks if they cannot write the primary safely. A rank on its own finds that
    /// out in the background.
    pub fn judge(&mut self, group: &dyn Group) -> Result<()> {
        if group.size() > 1 && !self.is_judged {
            let store = &*self.destination.stores.primary;
            match judge_across(store, group.rank(), |data| group.all_gather(data))? {
                Verdict::Unsafe(refusal) => return Err(refusal),
                Verdict::Unknown(error) => log::info!("the ranks could not try the store: {error}"),
                Verdict::Safe => {}
            }
            self.is_judged = true;
        }
        Ok(())
    }

    /// Leaves that to the background, and to the ranks' next saves and snapshots. No save that
    /// begins from now on is committed before it.
    pub fn judge_later(&mut self, group: &dyn Group) -> Result<()> {
        if group.size() > 1 && !self.is_judged {
            let name = group.broadcast("store: race", || Ok(Race::new_name()))?;
            let to = &self.destination;
            to.race.get_or_init(|| Race::begin(&to.stores.primary, name, to.rank, to.ranks));
            self.is_judged = true;
        }
        Ok(())
    }

    /// Fences the run's earlier writers now.
    pub fn claim(&self) -> Result<()> {
        if self.destination.rank > 0 || self.wait_for_claim()? {
            return Ok(());
        }
        self.settle()?;
        let to = &self.destination;
        block_on(async { to.claim(&mut to.writer.lock().await.log, &self.job).await })
    }

    /// On rank 0, starts to claim the run in the background, unless that is done or under way. With
    /// `follows`, the claim fails unless that is the run's last.
    pub(super) fn begin_claim(&mut self, follows: Option<Claim>) {
        let (to, job) = (Arc::clone(&self.destination), self.job.clone());
        let is_under_way = self.claiming.as_ref().is_some_and(|it| !it.task.is_finished());
        if to.rank > 0 || is_under_way || to.lineage.lock().generation.is_some() {
            return;
        }
        let is_first = self.claiming.is_none() && follows.is_none();
        let task = spawn(async move {
            let claim = async {
                check_writable(&*to.store).await?;
                to.claim_after(&mut to.writer.lock().await.log, &job, follows.as_ref()).await
            };
            claim.await.inspect_err(|error| {
                if is_first {
                    log::warn!("snapshots go on, but the store cannot be written: {error}");
                }
            })
        });
        let stopped = |_| Err(Error::new(ErrorKind::Interrupted, "the claim was stopped"));
        self.claiming = Some(Claiming {
            task: task.abort_handle(),
            outcome: task.unwrap_or_else(stopped).boxed().shared(),
        });
    }

    /// Whether a claim that was begun in the background has succeeded, once it is over.
    pub(super) fn wait_for_claim(&self) -> Result<bool> {
        let Some(claiming) = &self.claiming else { return Ok(false) };
        block_on(claiming.outcome.clone().map(|outcome| Ok(outcome.is_ok())))
    }
}
