//! The first collective of a save or a snapshot, in which the ranks compare their calls.

use serde::{Deserialize, Serialize};
use shardmill_store::{Error, RaceStage, Result, checksum};

use super::{
    agree::Digest,
    kept::Progress,
    saver::{Request, Saver},
    saving::Saving,
    state::State,
};
use crate::{
    format::{JobId, keys::is_optimizer_setting},
    group::Group,
    tiers::Kind,
};

/// What each rank tells the others at the start of a save.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    job: JobId,
    step: u64,
    pub kind: Kind,
    /// A hash of the store's location and the run.
    place: u64,
    /// An earlier save that failed, by its counter, of which this rank's caller has not heard.
    failed: Option<(u64, Error)>,
    pub digest: Digest,
    pub has_optimizer: bool,
    /// The counters of its saves that may be superseded.
    pub waiting: Vec<u64>,
    progress: Progress,
    /// Whether a snapshot would have to wait.
    pub is_busy: bool,
    race: Option<RaceStage>,
}

impl Saver {
    /// Gives every rank's hello. These also tell which generations may be released.
    pub(super) fn greet<'a>(
        &mut self,
        group: &dyn Group,
        request: &Request,
        state: Result<State<'a>>,
    ) -> Result<(Vec<Hello>, State<'a>)> {
        let hello =
            state.as_ref().map_err(Error::clone).and_then(|state| self.hello(request, state));
        let hellos = group.vote("save", hello)?;
        let state = state?;
        self.check_hellos(&hellos)?;
        if let Some(race) = self.destination.race.get() {
            let stages = Vec::from_iter(hellos.iter().filter_map(|hello| hello.race.as_ref()));
            race.advance(&stages, request.kind != Kind::Snapshot)?;
        }
        self.connect(group)?;
        if let Some(spool) = &self.spool {
            let mut kept = spool.kept.lock();
            kept.agree(&Vec::from_iter(hellos.iter().map(|hello| &hello.progress)), self.counter);
            let step = kept.replicated.and_then(|it| Some(kept.saves.get(&it)?.saving.step()));
            drop(kept);
            self.destination.counters.lock().stats.snapshot_step = step;
        }
        Ok((hellos, state))
    }

    fn hello(&mut self, request: &Request, state: &State<'_>) -> Result<Hello> {
        state.check()?;
        let failed = if request.kind == Kind::Snapshot {
            self.queue.failure_for_a_snapshot()
        } else {
            self.queue.dismiss_excused(true);
            self.queue.untold_failure()
        };
        let progress = self.spool.as_ref().map(|it| it.kept.lock().progress()).unwrap_or_default();
        // A save that the tier did not take holds the buffers until it is uploaded.
        let is_direct = |it: &Saving| it.is_spooled() == Some(false) && !it.is_finished();
        Ok(Hello {
            job: self.job.clone(),
            step: request.step,
            kind: request.kind,
            place: checksum(0, self.place().as_bytes()),
            digest: self.planner.first_digest(state)?,
            failed,
            has_optimizer: state.values.keys().any(|key| is_optimizer_setting(key)),
            waiting: self.spool.as_ref().map(|_| self.queue.waiting()).unwrap_or_default(),
            is_busy: progress.unsettled.is_some()
                || self.queue.open.iter().any(is_direct)
                || self.warming.as_ref().is_some_and(|recycler| recycler.is_warming()),
            race: self.destination.race.get().map(|race| race.stage()),
            progress,
        })
    }

    fn place(&self) -> String {
        self.destination.stores.primary.url(&self.destination.options.run)
    }

    /// Takes rank 0's id for the job, and fails if an earlier save has, or the ranks differ in the
    /// step.
    fn check_hellos(&mut self, hellos: &[Hello]) -> Result<()> {
        let first = &hellos[0];
        self.job.clone_from(&first.job);
        if let Some((counter, error)) = hellos.iter().find_map(|hello| hello.failed.clone()) {
            return Err(self.queue.tell(counter, error));
        }
        if let Some(rank) = hellos.iter().position(|hello| hello.step != first.step) {
            let (first, other) = (first.step, hellos[rank].step);
            return Err(Error::invalid(format!(
                "rank 0 is saving step {first} and rank {rank} step {other}"
            )));
        }
        let is_snapshot = |hello: &Hello| hello.kind == Kind::Snapshot;
        if let Some(rank) = hellos.iter().position(|it| is_snapshot(it) != is_snapshot(first)) {
            return Err(Error::invalid(format!(
                "of ranks 0 and {rank}, one is saving step {} and the other taking a snapshot",
                first.step
            )));
        }
        if let Some(rank) = hellos.iter().position(|hello| hello.place != first.place)
            && self.destination.rank == 0
            && self.counter == 0
        {
            log::warn!(
                "rank {rank} does not save to {}; unless its path leads to the same files, no save \
                 can be committed",
                self.place()
            );
        }
        Ok(())
    }
}
