//! Saving: agree on a plan, snapshot, and hand the rest to the background.

mod commit;
mod pack;
pub(crate) mod plan;
mod saving;
mod share;
mod snapshot;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use shardmill_store::{
    Bytes, Error, Result, Store, block_on, check_path, checksum, spawn, unique_id,
};

use self::{
    commit::{Job, Writer},
    plan::{Offer, Plan, Signature},
    snapshot::Buffers,
};
pub(crate) use self::{pack::Known, snapshot::MIN_MEMORY};
pub use self::{
    saving::{Saved, Saving},
    share::{Share, Ticket},
};
use crate::{
    Checkpointer, DatasetRef, Layout, Options, Parent, description::Attempt, mirror::Mirrors,
};

/// Above any real value, and low enough that every rank can read them all when it loads.
pub(crate) const MAX_VALUE_BYTES: usize = 256 << 20;
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

/// What one rank saves.
#[derive(Default)]
pub struct State<'a> {
    /// A key may appear several times, with different boxes.
    pub tensors: Vec<Source<'a>>,
    /// JSON text by key. Ranks that hold the same key must hold the same text.
    pub values: BTreeMap<String, String>,
    /// What the run is reading. Rank 0's is stored.
    pub datasets: Vec<DatasetRef>,
    /// The user's own. Rank 0's is stored.
    pub metadata: serde_json::Map<String, serde_json::Value>,
    /// Files to attach, by name. Rank 0's are stored.
    pub files: BTreeMap<String, Bytes>,
}

/// A rank's share of a tensor to save.
pub struct Source<'a> {
    /// What the memory holds.
    pub layout: Layout,
    /// The memory.
    pub data: Data<'a>,
    /// What to do if other ranks hold the same boxes.
    pub replicas: Replicas,
}

impl<'a> Source<'a> {
    /// Memory that is copied before `save` returns, and compared with its replicas.
    pub fn new(layout: Layout, data: &'a [u8]) -> Self {
        Self { layout, data: Data::Now(data), replicas: Replicas::Compare }
    }
}

/// A tensor's memory.
#[derive(Clone)]
pub enum Data<'a> {
    /// Copied before `save` returns.
    Now(&'a [u8]),
    /// Asked for and copied after `save` returns, by one thread that takes sources in order.
    /// [`Saving::wait_copied`] tells when that is over.
    Later(Arc<dyn Fn() -> Result<Bytes> + Send + Sync>),
}

/// How a box that several ranks hold is treated. It is always written once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    /// They are compared, and a difference is an error, unless [`Options::check_replicas`] says no.
    Compare,
    /// Ranks that give the same number, which stands for a group that keeps them equal, are
    /// compared only if [`Options::check_replicas`] says so.
    Trust(u32),
    /// They may differ, and the lowest rank's is stored.
    First,
}

impl State<'_> {
    fn check(&self) -> Result<()> {
        for source in &self.tensors {
            source.layout.check(if let Data::Now(data) = source.data {
                data.len()
            } else {
                usize::MAX
            })?;
        }
        let bytes: usize = self.values.values().map(String::len).sum();
        if bytes > MAX_VALUE_BYTES
            && let Some((key, _)) = self.values.iter().max_by_key(|(_, text)| text.len())
        {
            return Err(Error::invalid(format!(
                "plain values take {bytes} bytes, past the limit of {MAX_VALUE_BYTES}; save the \
                 largest, {key}, as a tensor"
            )));
        }
        self.files.keys().try_for_each(|name| check_path(name).map_err(|e| e.context("files")))
    }
}

/// What each rank tells the others at the start of a save.
#[derive(Serialize, Deserialize)]
struct Hello {
    job: String,
    step: u64,
    /// A hash of the store's location and the run.
    place: u64,
    /// An earlier save that failed, by its counter, of which this rank's caller has not heard.
    failed: Option<(u64, Error)>,
    /// This rank's term of the replicas' digest, or `None` if it needs a new plan.
    digest: Option<u128>,
}

/// A checkpointer's side of its saves.
pub(crate) struct Saver {
    writer: Arc<Writer>,
    /// Rank 0's names the job.
    job: String,
    counter: u64,
    plan: Option<Arc<Plan>>,
    buffers: Buffers,
    /// The saves that are unfinished, or whose failure is untold.
    open: VecDeque<Saving>,
}

impl Saver {
    pub(crate) fn new(
        store: &Arc<dyn Store>,
        options: &Arc<Options>,
        mirrors: &Arc<Mirrors>,
        rank: usize,
        ranks: usize,
    ) -> Self {
        Self {
            writer: Arc::new(Writer::new(store, options, mirrors, rank, ranks)),
            job: unique_id(),
            counter: 0,
            plan: None,
            buffers: Buffers::new(options.memory_budget),
            open: VecDeque::new(),
        }
    }

    /// Starts the background work and takes the snapshot. The call began at `start`, and has
    /// been `behind` an earlier save for so long.
    fn start(
        &mut self,
        run: &str,
        step: u64,
        plan: Arc<Plan>,
        state: State<'_>,
        (start, behind): (Instant, Duration),
    ) -> Result<Saving> {
        self.counter += 1;
        let attempt =
            Attempt { run: run.into(), step, job: self.job.clone(), counter: self.counter };
        let (mut saving, reporter) = Saving::new(&attempt, start);
        let (snapshot, chunks) = self.buffers.begin(&plan);
        let State { tensors, values, datasets, metadata, files } = state;
        let values = values.into_iter().zip(&plan.own_values).filter(|(_, own)| **own);
        let values = values.map(|(value, _)| value).collect();
        let job = Job { attempt, plan, values, datasets, metadata, files };
        let previous = self.open.back().cloned();
        spawn(Arc::clone(&self.writer).run(job, chunks, previous, reporter));
        self.open.push_back(saving.clone());

        let sources = tensors.into_iter().map(|source| source.data).collect();
        match snapshot.take(sources, saving.copier()) {
            Ok(waited) => saving.returned(behind + waited),
            Err(error) => {
                saving.give_up(&error);
                return Err(error);
            }
        }
        Ok(saving)
    }

    /// Waits until no save is under way.
    pub(crate) fn settle(&self) -> Result<()> {
        block_on(async {
            for saving in &self.open {
                saving.finished().await;
            }
            Ok(())
        })
    }

    pub(crate) fn take_failure(&mut self) -> Result<()> {
        let Some((counter, error)) = self.untold_failure() else { return Ok(()) };
        self.told(counter, &error);
        Err(error)
    }

    /// Notes that training goes on from `parent`, whose `verified` tiles a save may reuse.
    pub(crate) fn loaded(&self, parent: Parent, verified: Option<Known>, rewound: bool) {
        self.writer.loaded(parent, verified, rewound);
    }

    /// Keeps the next save from reusing any stored tile.
    pub(crate) fn distrust(&self) {
        self.writer.distrust();
    }

    fn untold_failure(&mut self) -> Option<(u64, Error)> {
        self.open.retain(|saving| !saving.is_finished() || saving.untold_failure().is_some());
        self.open.iter().find_map(|saving| Some((saving.counter(), saving.untold_failure()?)))
    }

    fn told(&self, counter: u64, error: &Error) {
        self.open.iter().filter(|s| s.counter() == counter).for_each(|s| s.give_up(error));
    }
}

impl Checkpointer {
    /// Starts a save, and returns once the state's [`Data::Now`] memory may change.
    ///
    /// If an earlier save failed and no caller has heard of it, all ranks get that error instead.
    pub fn save(&mut self, step: u64, state: State<'_>) -> Result<Saving> {
        self.check_process()?;
        let start = Instant::now();
        // An earlier save takes its buffers first, or both could wait for ever with half of theirs.
        let ready = self.saver.open.back().map_or(Ok(()), Saving::wait_copied);
        let behind = start.elapsed();
        let plan = self.agree(step, ready.and_then(|()| state.check()).map(|()| &state))?;

        let saving = self.saver.start(&self.options.run, step, plan, state, (start, behind))?;
        if saving.waited() > NOTABLE_WAIT {
            log::warn!(
                "the save of step {step} waited {:.1?} for a free buffer: the store is behind, or \
                 the state is larger than memory_budget",
                saving.waited()
            );
        }
        Ok(saving)
    }

    /// Takes this rank's place in a save for which it has no state, so that every rank fails with
    /// `error` and none is left waiting.
    pub fn fail_save(&mut self, error: Error) -> Error {
        self.agree(0, Err(error.clone())).err().unwrap_or(error)
    }

    /// Takes one small collective when no rank's layout has changed, and three when one has.
    fn agree(&mut self, step: u64, state: Result<&State<'_>>) -> Result<Arc<Plan>> {
        let (group, saver) = (&*self.group, &mut self.saver);
        let place = checksum(0, self.store.url(&self.options.run).as_bytes());
        let hello = state.clone().and_then(|state| {
            let plan = saver.plan.as_ref().filter(|plan| plan.signature.describes(state));
            let digest = plan.map(|plan| plan.digest(state)).transpose()?;
            Ok(Hello {
                job: saver.job.clone(),
                step,
                place,
                failed: saver.untold_failure(),
                digest,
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
        let digests: Option<Vec<u128>> = hellos.iter().map(|hello| hello.digest).collect();
        let (plan, digests) = match saver.plan.clone().zip(digests) {
            Some(cached) => cached,
            None => {
                saver.plan = None;
                let signature = Signature::of(state);
                let offers: Vec<Offer> = group.vote("save: plan", signature.offer())?;
                let plan = Arc::new(Plan::new(signature, &offers, group.rank(), &self.options));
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
        Ok(plan)
    }
}
