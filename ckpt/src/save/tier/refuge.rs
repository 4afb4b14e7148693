//! Getting a stopping job's last save into whichever of its stores takes it first.
//!
//! A stop has no collective, since it may be one rank's exception, so the ranks cannot pick a
//! store. Instead each sends its part to all of them, and the first commit shows the fastest.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use shardmill_store::{Error, ErrorKind, Result, Store};
use tokio::time::{Instant, timeout};

use super::{Spool, recover::may_pass};
use crate::{
    description::Attempt,
    mirror::Mirrors,
    save::{Saved, Saver, Saving, Stage, writer::Writer},
};

/// A store that commits within this is left to win, and its mirrors get their usual copies.
const HEAD_START: Duration = Duration::from_secs(2);
/// Once a mirror has the save, the run's own store is waited for until it is silent this long.
const SILENCE: Duration = Duration::from_secs(30);
/// The time that a mirror which has lost gets to delete what it was sent.
const CLEAN_UP: Duration = Duration::from_secs(5);

impl Saver {
    /// Sends the newest save, and milestones before it, to the mirrors too. Says whether the run's
    /// own store was then given up, in which case no save is open any more.
    pub(crate) async fn seek_refuge(&mut self) -> bool {
        let (Some(spool), Some(last)) = (self.writer.spool.clone(), self.last.clone()) else {
            return false;
        };
        let mirrors = self.writer.mirrors.stores().split_off(1);
        if mirrors.is_empty() || timeout(HEAD_START, needs_no_refuge(&last)).await.is_ok() {
            return false;
        }
        let earlier = self.open.iter().filter(|s| s.is_milestone() && s.counter() < last.counter());
        let wanted = Vec::from_iter(earlier.chain([&last]).cloned());
        let (mut sheltered, mut twins) = (Vec::new(), Vec::new());
        for saving in &wanted {
            let send = |(number, mirror)| self.send_twin(&spool, saving, number, mirror);
            let mut race: FuturesUnordered<_> = (1..).zip(&mirrors).map(send).collect();
            while let Some(outcome) = race.next().await {
                if let Some((twin, location)) = outcome {
                    sheltered.push((saving.clone(), twin, location));
                    break;
                }
            }
            // The other mirrors need it too.
            twins.push(race);
        }
        let others = async {
            for mut race in twins {
                while race.next().await.is_some() {}
            }
        };
        if sheltered.last().is_none_or(|(saving, ..)| saving.counter() != last.counter()) {
            return false;
        }
        self.while_the_store_answers(&last, others).await;
        sheltered.retain(|(saving, ..)| saving.stage() != Stage::Durable);
        if last.stage() == Stage::Durable {
            return false;
        }
        for (saving, twin, location) in sheltered {
            if self.writer.rank == 0 {
                log::warn!(
                    "step {} is durable in the mirror {location}, but not in {}; a load finds it",
                    twin.step,
                    self.writer.store.location()
                );
            }
            self.writer.tally.lock().sheltered(&saving, &twin);
            let answered = self.open.iter().filter(|s| s.counter() <= saving.counter());
            answered.for_each(|earlier| earlier.shelter(&twin));
        }
        self.open.clear();
        true
    }

    /// Sends this rank's part of `saving` to a mirror, unless the run's own store commits it first.
    /// The files differ from those there, so it is a checkpoint of its own, with a later counter.
    async fn send_twin(
        &self,
        spool: &Spool,
        saving: &Saving,
        number: u64,
        mirror: &Arc<dyn Store>,
    ) -> Option<(Saved, String)> {
        let Writer { options, rank, ranks, tally, .. } = &*self.writer;
        let (run, job, counter) = (options.run.clone(), self.job.clone(), saving.counter());
        let attempt = Attempt { run, step: saving.step(), job, counter: counter + number };
        let send = async {
            // A stop that was interrupted has begun it. A second writer of the same files would
            // lose the commit to the first, and then clear them away.
            if let Some(twin) = self.twins.lock().get(&attempt.counter) {
                return Ok(twin.clone());
            }
            let (options, folder) = (options.for_rescue(), spool.disk.folder(counter));
            let none = Mirrors::open(mirror, &options, *rank, *ranks)?;
            let writer = Writer::new(mirror, &options, &none, *rank, *ranks)?;
            saving.spooled().await;
            match spool.disk.read_part(&folder).await {
                Ok(part) => {
                    let tally = tally.lock();
                    let (follows, saved) = (tally.last_claim.clone(), tally.saved.clone());
                    let twin = spool.send(&part, &folder, attempt, writer, follows, saved);
                    self.twins.lock().insert(twin.counter(), twin.clone());
                    Ok(twin)
                }
                Err(error) if *rank == 0 => Err(writer.announce(&attempt, error).await),
                Err(error) => writer.publish(&attempt, Err(error.clone())).await.and(Err(error)),
            }
        };
        let twin: Result<Saving> = tokio::select! {
            biased;
            () = needs_no_refuge(saving) => return None,
            twin = send => twin,
        };
        let outcome = match twin {
            Ok(twin) => tokio::select! {
                outcome = twin.outcome() => outcome,
                () = needs_no_refuge(saving) => {
                    twin.overtake();
                    twin.give_up(&Error::new(ErrorKind::Interrupted, "it is not needed"));
                    drop(timeout(CLEAN_UP, twin.finished()).await);
                    return None;
                }
            },
            Err(error) => Err(error),
        };
        let (step, location) = (saving.step(), mirror.location());
        let warn = |error: &Error| log::info!("the mirror {location} has no step {step}: {error}");
        outcome.inspect_err(warn).ok().map(|saved| (saved, location.into()))
    }

    /// Waits for `last` in the run's own store, which is where users look first, and for `others`.
    async fn while_the_store_answers(&self, last: &Saving, others: impl Future<Output = ()>) {
        let silence = SILENCE.min(Duration::from_secs_f64(self.writer.options.timeout));
        let answers = || {
            let stats = self.writer.store.stats();
            [stats.read, stats.write].map(|counts| counts.calls - counts.failures)
        };
        let own = async {
            let (mut seen, mut since) = (answers(), Instant::now());
            while timeout(silence / 16, last.finished()).await.is_err() {
                if std::mem::replace(&mut seen, answers()) != seen {
                    since = Instant::now();
                } else if since.elapsed() > silence {
                    break;
                }
            }
        };
        tokio::pin!(own, others);
        tokio::select! {
            () = &mut own => drop(timeout(silence, others).await),
            () = &mut others => own.await,
        }
    }
}

/// Ends once the save is durable, or has failed in a way that another store would not mend.
async fn needs_no_refuge(saving: &Saving) {
    if saving.outcome().await.is_err_and(|error| may_pass(&error)) {
        std::future::pending().await
    }
}
