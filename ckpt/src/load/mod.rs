//! Loading: rank 0 names a candidate, every rank reads its share, and all vote on the result.

mod read;
mod select;

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use shardmill_store::{
    Error, ErrorKind, FileRef, Result, Store, block_on,
    log::{Action, Log, Record, State, Status},
};

pub use self::{
    read::{Memory, Target},
    select::{Contents, Wanted},
};
pub(crate) use self::{
    read::{Reader, pack_reads},
    select::{below, listing},
};
use crate::{Checkpoint, Checkpointer, Parent, Reference, history, save::Known};

/// Which checkpoint to load, and how much of it. They must be the same on all ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadOptions {
    /// This step, which must be there and whole. Otherwise the run's latest whole checkpoint.
    pub step: Option<u64>,
    /// Whether a run without a checkpoint is an error.
    pub required: bool,
    /// The [`Reference`] of a checkpoint to start from while this run has none. With it, the
    /// five options that select and convert apply to that checkpoint alone.
    pub init_from: Option<String>,
    /// Whether to make the loaded step the run's latest at once, and not only by the next save.
    pub rewind: bool,
    /// If any are given, only keys under these are loaded. `*` stands for any text.
    pub prefix: Vec<String>,
    /// Keys under these are not loaded. `*` stands for any text.
    pub exclude: Vec<String>,
    /// New prefixes for stored keys, by the old. They apply before `prefix` and `exclude`.
    pub rename: BTreeMap<String, String>,
    /// Whether to convert between float64, float32, float16 and bfloat16.
    pub cast: bool,
    /// Whether a key that only one side has is an error, and not just a warning.
    pub strict: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            step: None,
            required: false,
            init_from: None,
            rewind: false,
            prefix: Vec::new(),
            exclude: Vec::new(),
            rename: BTreeMap::new(),
            cast: false,
            strict: true,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Candidate {
    /// Its `store` is set if it lies in another one.
    parent: Parent,
    root: FileRef,
    /// Whether it was asked for by name, so that no other will do.
    named: bool,
    /// Whether an earlier load found it damaged.
    suspect: bool,
}

impl Candidate {
    fn new(Record { commit, status, .. }: &Record, store: Option<String>, named: bool) -> Self {
        let (run, id, step) = (commit.run.clone(), commit.id.clone(), commit.step.unwrap_or(0));
        let suspect = !named && *status == Status::Damaged;
        Self { parent: Parent { store, run, step, id }, root: commit.root.clone(), named, suspect }
    }
}

/// The candidates that failed, by id.
type Damaged = Vec<(String, Error)>;

impl Checkpointer {
    /// Loads a checkpoint into the memory that `wanted` names for it, after waiting for this
    /// checkpointer's own saves. `None` if the run has no checkpoint.
    ///
    /// `wanted` is asked again if the checkpoint proves damaged and an older one is tried. Keys
    /// and shapes are checked on all ranks before any memory is written.
    pub fn load<'a>(
        &mut self,
        options: &LoadOptions,
        mut wanted: impl FnMut(&Arc<Contents>) -> Result<Wanted<'a>>,
    ) -> Result<Option<Arc<Checkpoint>>> {
        self.check_process()?;
        self.saver.settle()?;
        let mut damaged = Damaged::new();
        loop {
            let choice = self.group.decide("load", || block_on(self.choose(options, &damaged)))?;
            let Some(candidate) = choice else { return Ok(None) };
            // What a base needs left out or renamed must not be done to the run's own checkpoints.
            let from_base = candidate.named && options.step.is_none();
            let whole = (options.init_from.is_some() && !from_base).then(LoadOptions::default);
            match self.try_load(&candidate, whole.as_ref().unwrap_or(options), &mut wanted) {
                Ok((checkpoint, verified)) => {
                    let Candidate { parent, named, suspect, .. } = candidate;
                    let own = parent.store.is_none() && parent.run == self.options.run;
                    let rewound = own && (options.rewind || suspect || !damaged.is_empty());
                    if rewound {
                        let rewind = || block_on(self.rewind(&parent, &damaged, named)).map(Some);
                        self.group.decide("load: rewind", rewind)?;
                    }
                    let verified = parent.store.is_none().then_some(verified);
                    self.saver.loaded(parent, verified, rewound);
                    return Ok(Some(checkpoint));
                }
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    self.saver.distrust();
                    damaged.push((candidate.parent.id, error));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Reads the log afresh each time: what looked like damage may have been a prune.
    async fn choose(&self, options: &LoadOptions, damaged: &Damaged) -> Result<Option<Candidate>> {
        let (run, location) = (&self.options.run, self.store.location());
        let log = history::open_log(&self.store).await?;
        let state = log.state();
        let damage = |record: &Record| {
            damaged.iter().find(|(id, _)| *id == record.commit.id).map(|(_, e)| e.clone())
        };
        let named = |record: &Record, store| {
            damage(record).map_or(Ok(Some(Candidate::new(record, store, true))), Err)
        };
        if options.step.is_some() {
            return named(history::find(location, state, run, options.step)?, None);
        }
        let candidates = candidates(state, run);
        let newest_damage = || candidates.iter().rev().find_map(|record| damage(record));
        if let Some(record) = candidates.iter().rfind(|record| damage(record).is_none()) {
            if let Some(error) = newest_damage().or(history::readable(state, record.number).err()) {
                log::warn!("falling back to step {}: {error}", record.commit.step.unwrap_or(0));
            }
            return Ok(Some(Candidate::new(record, None, false)));
        }
        if let Some(error) = newest_damage().or(history::readable(state, 0).err()) {
            return Err(
                error.context(format!("no checkpoint of run {run:?} in {location} is whole"))
            );
        }
        if state.entries == 0 {
            history::check_is_no_other_thing(&*self.store).await?;
        }
        match &options.init_from {
            Some(text) => {
                let Reference { store, run, step } = text.parse()?;
                let other = history::open_log(&shardmill_store::open(&store)?).await?;
                let record =
                    history::find(&store, other.state(), run.as_deref().unwrap_or("main"), step)?;
                named(record, state.find(&record.commit.id).is_none().then_some(store))
            }
            None if options.required => Err(history::absent(location, state, run, None)),
            None => Ok(None),
        }
    }

    fn try_load<'a>(
        &self,
        candidate: &Candidate,
        options: &LoadOptions,
        wanted: &mut impl FnMut(&Arc<Contents>) -> Result<Wanted<'a>>,
    ) -> Result<(Arc<Checkpoint>, Known)> {
        let mut open = || {
            let other = candidate.parent.store.as_deref().map(shardmill_store::open).transpose()?;
            let store: Arc<dyn Store> = other.unwrap_or_else(|| Arc::clone(&self.store));
            let checkpoint = Arc::new(block_on(Checkpoint::open(store, &candidate.root))?);
            let contents = Arc::new(Contents::new(checkpoint, options)?);
            Ok((wanted(&contents)?, contents))
        };
        let opened: Result<_> = open();
        let fitted =
            opened.as_ref().map(|(wanted, contents)| contents.fit(wanted)).map_err(Error::clone);
        let (targets, fit) = match fitted {
            Ok((targets, fit)) => (targets, Ok(fit)),
            Err(error) => (Vec::new(), Err(error)),
        };
        let fits = self.group.vote("load: keys", fit)?;
        let (_, contents) = opened.as_ref().map_err(Error::clone)?;
        contents.judge(fits, self.group.rank() == 0)?;

        let verified = Reader::new(contents.checkpoint()).fill(targets);
        self.group.vote("load: result", verified.as_ref().map(drop).map_err(Error::clone))?;
        Ok((Arc::clone(contents.checkpoint()), verified?))
    }

    /// Logs that the run goes on from `to`. A fallback that cannot be logged, as by a job that
    /// may only read, is a warning: the next load finds the same damage.
    async fn rewind(&self, to: &Parent, damaged: &Damaged, asked: bool) -> Result<()> {
        let damaged: Vec<String> = damaged.iter().map(|(id, _)| id.clone()).collect();
        let append = async {
            let mut log = Log::open(Arc::clone(&self.store)).await?;
            log.append(|state| {
                let target = state.find(&to.id);
                let after = target.map_or(0, |record| record.number);
                let later: Vec<_> = state.live(&to.run).filter(|r| r.number > after).collect();
                let live = target.is_some_and(|record| record.status == Status::Live);
                // A checkpoint committed since the choice is not this load's to set aside.
                let ours = asked || later.iter().all(|record| damaged.contains(&record.commit.id));
                let needed = ours && !(live && later.is_empty());
                Ok(needed.then(|| Action::Rewind { to: to.id.clone(), damaged: damaged.clone() }))
            })
            .await
        };
        match append.await {
            Err(error) if !asked => {
                log::warn!("the fallback to step {} is not recorded: {error}", to.step);
                Ok(())
            }
            result => result,
        }
    }
}

/// The run's live checkpoints, oldest first, and the damaged ones that directly follow them: until
/// the run saves again, a file that was only absent or has been restored brings its step back.
fn candidates<'a>(state: &'a State, run: &'a str) -> Vec<&'a Record> {
    let last = state.live(run).next_back().map_or(0, |record| record.number);
    let later = state.commits.iter().filter(|r| r.commit.run == run && r.number > last);
    state.live(run).chain(later.take_while(|r| r.status == Status::Damaged)).collect()
}
