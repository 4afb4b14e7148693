//! What the ranks settle in a save's collectives: the plan, earlier failures, and the backlog.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardmill_store::{Error, Result, checksum};

use super::{
    Saver, State,
    census::{Census, Inventory},
    folder_id, is_optimizer_setting,
    plan::{Plan, Signature},
    saving::Turn,
};
use crate::{Checkpointer, Group};

/// What each rank tells the others at the start of a save.
#[derive(Serialize, Deserialize)]
struct Hello {
    job: String,
    step: u64,
    milestone: bool,
    /// A hash of the store's location and the run.
    place: u64,
    /// An earlier save that failed, by its counter, of which this rank's caller has not heard.
    failed: Option<(u64, Error)>,
    /// This rank's term of the replicas' digest, or `None` if it needs a new plan.
    digest: Option<u128>,
    /// Whether this rank may hold stale copies, and so has not made its digest yet.
    has_unchanged: bool,
    has_optimizer: bool,
    backlog: Backlog,
}

/// A rank's earlier saves, by their counters.
#[derive(Default, Serialize, Deserialize)]
struct Backlog {
    /// Those that are queued behind another, and may be superseded.
    waiting: Vec<u64>,
    /// Those that are whole on its local disk.
    local: Vec<u64>,
}

pub(super) struct Agreed {
    pub plan: Arc<Plan>,
    pub milestone: bool,
    /// Whether any rank's state holds an optimizer.
    pub has_optimizer: bool,
    /// The newest save that every rank has on its local disk.
    pub everywhere: Option<u64>,
}

impl Checkpointer {
    /// Takes one small collective when no rank's layout has changed, and four when one has.
    /// A backlog takes one more, and state that is unchanged since its load takes two.
    pub(super) fn agree(
        &mut self,
        step: u64,
        milestone: bool,
        state: Result<&mut State<'_>>,
    ) -> Result<Agreed> {
        let (group, saver) = (&*self.group, &mut self.saver);
        let place = checksum(0, self.store.url(&self.options.run).as_bytes());
        let hello = state.as_deref().map_err(Error::clone).and_then(|state| {
            let has_unchanged = !state.unchanged.is_empty();
            let digest = if has_unchanged { None } else { saver.digest(state)? };
            Ok(Hello {
                job: saver.job.clone(),
                step,
                milestone,
                place,
                failed: saver.untold_failure(),
                digest,
                has_unchanged,
                has_optimizer: state.values.keys().any(|key| is_optimizer_setting(key)),
                backlog: saver.backlog(),
            })
        });
        let hellos = group.vote("save", hello)?;
        let state = state?;
        saver.job.clone_from(&hellos[0].job);
        if let Some((counter, error)) = hellos.iter().find_map(|hello| hello.failed.clone()) {
            saver.told(counter, &error);
            return Err(error);
        }
        if let Some(rank) = hellos.iter().position(|hello| hello.step != hellos[0].step) {
            let (first, other) = (hellos[0].step, hellos[rank].step);
            return Err(Error::invalid(format!(
                "rank 0 is saving step {first} and rank {rank} step {other}"
            )));
        }
        if let Some(rank) = hellos.iter().position(|hello| hello.place != place)
            && group.rank() == 0
            && saver.counter == 0
        {
            log::warn!(
                "rank {rank} does not save to {}; unless its path leads to the same files, no save \
                 can be committed",
                self.store.url(&self.options.run)
            );
        }
        let mut digests: Vec<_> = hellos.iter().map(|hello| hello.digest).collect();
        if hellos.iter().any(|hello| hello.has_unchanged) {
            let changed: Vec<u64> = state.changed.iter().map(|it| folder_id(it)).collect();
            let changed = group.exchange("save: changed", &changed)?;
            state.drop_stale(&changed.into_iter().flatten().collect());
            let digest = if state.unchanged.is_empty() {
                Ok(digests[group.rank()])
            } else {
                saver.digest(state)
            };
            digests = group.vote("save: digests", digest)?;
        }
        let state = &*state;
        let digests: Option<Vec<u128>> = digests.into_iter().collect();
        let (plan, digests) = match saver.plan.clone().zip(digests) {
            Some(cached) => cached,
            None => {
                saver.plan = None;
                let signature = Signature::of(state);
                let own = signature.inventory();
                let offer = own.as_ref().map(Inventory::offer).map_err(Error::clone);
                let mut census = Census::new(group.vote("save: plan", offer)?);
                let (own, rank) = (own?, group.rank());
                census.learn(group.exchange("save: names", &census.spelling(&own, rank))?);
                let plan = Arc::new(Plan::new((signature, &own), &census, rank, &self.options));
                let digests = group.vote("save: replicas", plan.digest(state))?;
                (Arc::clone(saver.plan.insert(plan)), digests)
            }
        };
        if digests.into_iter().fold(0, u128::wrapping_add) != 0 {
            let hashes = group.vote("save: differences", plan.hashes(state))?;
            let difference = plan.difference(&hashes, group.rank()).map_or(Ok(()), Err);
            let all = group.exchange("save: difference", &difference)?;
            all.into_iter().collect::<Result<()>>()?;
        }
        let has_optimizer = hellos.iter().any(|hello| hello.has_optimizer);
        // A save of the weights alone cannot take the place of one that a job could resume from.
        if !has_optimizer && let Some(saving) = saver.last_with_optimizer.take() {
            saving.make_milestone();
        }
        let waiting = common(hellos.iter().map(|hello| &hello.backlog.waiting));
        if !waiting.is_empty() {
            saver.supersede(group, &waiting, step)?;
        }
        Ok(Agreed {
            plan,
            milestone: hellos.iter().any(|hello| hello.milestone),
            has_optimizer,
            everywhere: common(hellos.iter().map(|hello| &hello.backlog.local)).pop(),
        })
    }
}

impl Saver {
    /// This rank's term of the replicas' digest, or `None` if the state needs a new plan.
    fn digest(&self, state: &State<'_>) -> Result<Option<u128>> {
        let plan = self.plan.as_ref().filter(|plan| plan.signature.describes(state));
        plan.map(|plan| plan.digest(state)).transpose()
    }

    fn backlog(&self) -> Backlog {
        let Some(spool) = &self.writer.spool else { return Backlog::default() };
        let queued = self.open.iter().filter(|saving| !saving.is_finished()).skip(1);
        let waiting = queued.filter(|s| s.turn() == Turn::Waiting && !s.is_milestone());
        Backlog { waiting: waiting.map(|saving| saving.counter()).collect(), local: spool.whole() }
    }

    /// Supersedes those of `waiting` that no rank has begun to upload by now.
    ///
    /// They are held only for this second collective, when all ranks are known to be here. Held
    /// during the first, they would hang a rank that waits for one of them before it saves again.
    fn supersede(&self, group: &(dyn Group + 'static), waiting: &[u64], step: u64) -> Result<()> {
        let named =
            self.open.iter().filter(|s| waiting.contains(&s.counter()) && !s.is_milestone());
        let held: Vec<_> = named.filter(|saving| saving.pass(Turn::Waiting, Turn::Held)).collect();
        let counters: Vec<u64> = held.iter().map(|saving| saving.counter()).collect();
        let agreed = group.exchange("save: backlog", &counters).map(|all| common(all.iter()));
        for saving in held {
            let goes = agreed.as_ref().is_ok_and(|all| all.contains(&saving.counter()));
            saving.pass(Turn::Held, if goes { Turn::Superseded } else { Turn::Waiting });
            if goes {
                self.writer.tally.lock().superseded(saving);
            }
            if goes && group.rank() == 0 {
                log::warn!(
                    "{} is behind, so step {step} supersedes step {}; {}",
                    self.writer.store.location(),
                    saving.step(),
                    self.writer.tally.lock().staleness()
                );
            }
        }
        agreed.map(drop)
    }
}

/// The counters that every rank names, in order.
fn common<'a>(mut ranks: impl Iterator<Item = &'a Vec<u64>>) -> Vec<u64> {
    let mut common = ranks.next().cloned().unwrap_or_default();
    ranks.for_each(|theirs| common.retain(|counter| theirs.contains(counter)));
    common
}
