//! Getting a stopping job's last save into whichever of its stores takes it first.
//!
//! A stop has no collective, since it may be one rank's exception, so the ranks cannot pick a
//! store. Instead each sends its part to all of them, and the first commit shows the fastest.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use shardmill_store::{Error, ErrorKind, Result, Store, spawn};
use tokio::time::timeout;

use super::{
    destination::Destination,
    mailbox::Mailbox,
    queue::Queue,
    recover::is_transient,
    saving::{Purpose, Reporter, Saved, Saving, Stage},
    spool::Spool,
};
use crate::{
    format::{Attempt, Parent},
    stores::{Stores, unless_silent},
};

/// A store that commits within this is left to win, and its mirrors get their usual copies.
const HEAD_START: Duration = Duration::from_secs(2);
/// Once a mirror has the save, the primary is waited for until it is silent this long.
const SILENCE: Duration = Duration::from_secs(30);
/// The time that a mirror which has lost gets to delete what it was sent.
const CLEAN_UP: Duration = Duration::from_secs(5);

/// One rank's failover at one stop.
pub(super) struct Failover<'a> {
    pub spool: &'a Spool,
    pub primary: &'a Destination,
    /// The uploads to mirrors that this stop or an earlier one has begun, by their own counters.
    pub begun: &'a Mutex<BTreeMap<u64, Saving>>,
}

/// A save that a mirror has committed.
struct MirrorCopy<'a> {
    of: &'a Saving,
    saved: Saved,
    mirror: &'a str,
}

impl Failover<'_> {
    /// Sends the newest save, and milestones before it, to the mirrors too. Says whether the
    /// primary was then given up, in which case every open save has its outcome.
    pub async fn run(&self, queue: &Queue) -> bool {
        let Some(last) = &queue.last else { return false };
        let mirrors = self.primary.stores.all().split_off(1);
        if mirrors.is_empty() || timeout(HEAD_START, needs_no_failover(last)).await.is_ok() {
            return false;
        }
        let earlier =
            queue.open.iter().filter(|s| s.is_milestone() && s.counter() < last.counter());
        let (mut copies, mut races) = (Vec::new(), Vec::new());
        for saving in earlier.chain([last]) {
            let send = |(number, mirror)| self.send(saving, number, mirror);
            let mut race: FuturesUnordered<_> = (1..).zip(&mirrors).map(send).collect();
            while let Some(outcome) = race.next().await {
                if let Some(copy) = outcome {
                    copies.push(copy);
                    break;
                }
            }
            // The other mirrors need it too.
            races.push(race);
        }
        if copies.last().is_none_or(|copy| copy.of.counter() != last.counter()) {
            return false;
        }
        let others = async {
            for mut race in races {
                while race.next().await.is_some() {}
            }
        };
        self.while_the_primary_answers(last, others).await;
        copies.retain(|copy| copy.of.stage() != Stage::Durable);
        // No later save can stand in for a milestone that no store has taken.
        let is_nowhere = |saving: &Saving| {
            saving.is_milestone()
                && saving.stage() != Stage::Durable
                && copies.iter().all(|copy| copy.of.counter() != saving.counter())
        };
        if last.stage() == Stage::Durable || queue.open.iter().any(is_nowhere) {
            return false;
        }
        for MirrorCopy { of, saved, mirror } in copies {
            if self.primary.rank == 0 {
                log::warn!(
                    "step {} is durable in the mirror {mirror}, but not in {}; a load finds it",
                    saved.step,
                    self.primary.store.location()
                );
            }
            self.primary.counters.lock().failed_over(of, &saved);
            let (run, id) = (of.attempt().run.clone(), saved.id.clone());
            let parent = Parent { store: None, run, step: saved.step, id };
            self.primary.lineage.lock().mirrored = Some(parent);
            let answered = queue.open.iter().filter(|saving| saving.counter() <= of.counter());
            answered.for_each(|saving| saving.fail_over(&saved));
        }
        true
    }

    /// Sends this rank's part of `saving` to the mirror of this `number`, unless the primary
    /// commits it first.
    async fn send<'a>(
        &self,
        saving: &'a Saving,
        number: u64,
        mirror: &'a Arc<dyn Store>,
    ) -> Option<MirrorCopy<'a>> {
        let begun = tokio::select! {
            biased;
            () = needs_no_failover(saving) => return None,
            begun = self.begin(saving, number, mirror) => begun,
        };
        let outcome = match begun {
            Ok(copy) => tokio::select! {
                biased;
                outcome = copy.outcome() => outcome,
                // No later save will give it an outcome.
                () = copy.finished() => {
                    Err(Error::new(ErrorKind::Interrupted, "another rank has cancelled it"))
                }
                () = needs_no_failover(saving) => {
                    copy.cancel();
                    copy.give_up(&Error::new(ErrorKind::Interrupted, "it is not needed"));
                    drop(timeout(CLEAN_UP, copy.finished()).await);
                    return None;
                }
            },
            Err(error) => Err(error),
        };
        let (step, mirror) = (saving.step(), mirror.location());
        let warn = |error: &Error| log::info!("the mirror {mirror} has no step {step}: {error}");
        outcome.inspect_err(warn).ok().map(|saved| MirrorCopy { of: saving, saved, mirror })
    }

    /// Its files differ from those in the primary, so it is a checkpoint of its own, with a later
    /// counter.
    async fn begin(&self, saving: &Saving, number: u64, mirror: &Arc<dyn Store>) -> Result<Saving> {
        let counter = saving.counter() + number;
        // A stop that was interrupted has begun it. A second writer of the same files would lose
        // the commit to the first, and then clear them away.
        if let Some(copy) = self.begun.lock().get(&counter) {
            return Ok(copy.clone());
        }
        let attempt = Attempt { counter, ..saving.attempt().clone() };
        let spooled = self.spool.spooled(saving).await;
        let Destination { options, rank, ranks, lineage, .. } = self.primary;
        let stores = Arc::new(Stores::alone(Arc::clone(mirror), Arc::clone(options)));
        let follows = lineage.lock().last_claim.clone();
        let mut to = Destination::for_resend(&stores, *rank, *ranks, follows);
        if let Err(error) = &spooled {
            Mailbox { to: &to, attempt: &attempt }.withdraw(error.clone()).await;
        }
        let spooled = spooled?;
        let (ours, theirs) = (lineage.lock(), to.lineage.get_mut());
        theirs.saved = ours.mirrored.clone().or_else(|| ours.saved.clone());
        theirs.loaded.clone_from(&ours.loaded);
        drop(ours);
        let copy = Saving::from_tier(&attempt, Purpose::Save).0.clone();
        spawn(spooled.upload(Reporter::new(&copy), None, Arc::new(to)).map(drop));
        self.begun.lock().insert(counter, copy.clone());
        Ok(copy)
    }

    /// Waits for `last` in the primary, which is where users look first, and for `others`.
    async fn while_the_primary_answers(&self, last: &Saving, others: impl Future<Output = ()>) {
        let silence = SILENCE.min(self.primary.options.timeout());
        let answers = || {
            let stats = self.primary.store.stats();
            [stats.read, stats.write].map(|counts| counts.calls - counts.failures)
        };
        let own = unless_silent(last.finished(), answers, silence).map(drop);
        tokio::pin!(own, others);
        tokio::select! {
            () = &mut own => drop(timeout(silence, others).await),
            () = &mut others => own.await,
        }
    }
}

/// Ends once the save is durable, or has failed in a way that another store would not fix.
async fn needs_no_failover(saving: &Saving) {
    if saving.outcome().await.is_err_and(|error| is_transient(&error)) {
        std::future::pending().await
    }
}
