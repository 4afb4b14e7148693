//! A run's primary store and its mirrors, as one value.
//!
//! Whatever lists, opens, claims, pins, prunes or replicates checkpoints goes through [`Stores`],
//! so that all of it sees the same ones. With no mirrors, it is the primary alone.

mod copies;
mod copy;
mod follow;
mod hold;
mod keep;
mod lookup;
mod mirror;
mod prune;
mod rebuild;
mod reference;
mod retention;
mod survey;
mod writer;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use shardmill_store::{
    Error, ErrorKind, Location, RateLimit, Result, Store,
    log::{Action, Log, Record, State, Status},
};

pub(crate) use self::{
    copies::Copies,
    follow::follow,
    hold::Holds,
    lookup::{absent, check_is_no_other_thing, find, readable},
    mirror::unless_silent,
    prune::delete_all,
    rebuild::rebuild,
    retention::Unwanted,
    survey::Survey,
    writer::LogWriter,
};
pub use self::{
    copy::copy, follow::Hold, keep::Pins, lookup::Summary, mirror::MirrorStats, prune::Pruned,
    reference::Reference,
};
use self::{
    keep::{BEST, USER},
    lookup::{IfLogIsLost, open_log, read_log},
    mirror::{Mirror, Route},
    prune::Spared,
    rebuild::described,
};
use crate::{
    format::{Attempt, Claim, Destinations, JobId, Parent},
    options::Options,
};

/// More ranks than this would only queue at the mirror, and each of them reads both logs.
const MAX_COPIERS: usize = 64;
/// The end of a job waits for a mirror for as long as bytes move, and then this long.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// One rank's view of a run's stores.
pub(crate) struct Stores {
    pub primary: Arc<dyn Store>,
    pub options: Arc<Options>,
    /// The rank's `upload_limit`, which its saves and its copies share.
    pub limit: RateLimit,
    /// This rank's place among those that copy to the mirrors, if it is one.
    copier: Option<usize>,
    copiers: usize,
    mirrors: Mutex<Vec<Arc<Mirror>>>,
    /// The jobs of the run that mirrors are known to have, by generation. `None` before any look.
    claims: Mutex<Option<BTreeMap<u64, JobId>>>,
    spared: Spared,
    /// The last fallback of a job that has not claimed the run, and so may only be reading it.
    fallback: Mutex<Option<Fallback>>,
    /// The checkpoint that a follower holds, whose files stay even if a prune has just dropped it.
    held: Mutex<Weak<Record>>,
}

/// Why a run goes back to an earlier checkpoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rewind {
    Requested,
    /// The later ones are damaged.
    Fallback,
}

struct Fallback {
    to: Parent,
    holders: Vec<usize>,
    damaged: Vec<String>,
}

impl Stores {
    /// A store with no mirrors.
    pub fn alone(primary: Arc<dyn Store>, options: Arc<Options>) -> Self {
        Self {
            primary,
            limit: RateLimit::new(options.upload_limit),
            options,
            copier: Some(0),
            copiers: 1,
            mirrors: Mutex::default(),
            claims: Mutex::default(),
            spared: Spared::default(),
            fallback: Mutex::default(),
            held: Mutex::default(),
        }
    }

    /// The store at a path or URL, with no mirrors.
    pub fn at(location: &str, storage_timeout: Option<f64>) -> Result<Self> {
        let store = shardmill_store::open_with_timeout(location, storage_timeout)?;
        Ok(Self::alone(store, Arc::default()))
    }

    /// `primary` and the mirrors that `options` name, for one of `ranks`. It touches no storage.
    pub fn open(
        primary: &Arc<dyn Store>,
        options: Options,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        if Reference::names_a_checkpoint(primary.location()) {
            return Err(Error::invalid(format!(
                "{} names one checkpoint; name its store, and give the step to `load`",
                primary.location()
            )));
        }
        let timeout = options.storage_timeout;
        let mut stores =
            Self::alone(shardmill_store::with_timeout(primary, timeout)?, Arc::new(options));
        // Ranks that are far apart are on different nodes.
        let stride = ranks.div_ceil(MAX_COPIERS).max(1);
        stores.copier = rank.is_multiple_of(stride).then_some(rank / stride);
        stores.copiers = ranks.div_ceil(stride);
        for location in &stores.options.mirrors {
            let mirror = shardmill_store::open_with_timeout(location, timeout);
            stores.add_mirror(mirror.map_err(|error| error.context("mirrors"))?)?;
        }
        Ok(stores)
    }

    pub fn add_mirror(&self, store: Arc<dyn Store>) -> Result<()> {
        let location = store.location();
        if Reference::names_a_checkpoint(location) {
            let message = format!("the mirror {location} names one checkpoint; name its store");
            return Err(Error::invalid(message));
        }
        if self.all().iter().any(|other| other.url("") == store.url("")) {
            let message = format!("{location} is named twice; a mirror must be another store");
            return Err(Error::invalid(message));
        }
        self.mirrors.lock().push(Mirror::new(Route {
            primary: Arc::clone(&self.primary),
            store,
            limit: self.limit.clone(),
            spared: self.spared.clone(),
            options: Arc::clone(&self.options),
            part: self.copier.unwrap_or(0),
            parts: self.copiers,
        }));
        Ok(())
    }

    /// The primary's path or URL.
    pub fn location(&self) -> &str {
        self.primary.location()
    }

    pub fn has_mirrors(&self) -> bool {
        !self.mirrors.lock().is_empty()
    }

    /// The primary, and then its mirrors.
    pub fn all(&self) -> Vec<Arc<dyn Store>> {
        let mirrors = self.mirrors.lock();
        let mirrors = mirrors.iter().map(|mirror| &mirror.route.store);
        std::iter::once(&self.primary).chain(mirrors).cloned().collect()
    }

    /// What a description says of these stores, or `None` if the primary is all that there is.
    pub fn destinations(&self, local_dir: Option<&str>) -> Option<Destinations> {
        let absolute = |location: &str| Location::parse(location).absolute();
        (self.has_mirrors() || local_dir.is_some()).then(|| Destinations {
            store: absolute(self.location()),
            mirrors: self.all()[1..].iter().map(|mirror| absolute(mirror.location())).collect(),
            local_dir: local_dir.map(absolute),
        })
    }

    /// The primary's own log.
    pub async fn primary_log(&self) -> Result<Log> {
        open_log(&self.primary, self.if_log_is_lost()).await
    }

    fn if_log_is_lost(&self) -> IfLogIsLost {
        if self.has_mirrors() { IfLogIsLost::IgnoreScraps } else { IfLogIsLost::Fail }
    }

    /// Lists the checkpoints of all stores.
    pub async fn survey(&self) -> Result<Survey> {
        let mut survey = Survey::take(&self.all(), self.primary_log(), &self.options.run).await?;
        if let Some(held) = self.held.lock().upgrade() {
            survey.include(&held);
        }
        self.remember_claims(survey.logs[1..].iter().flat_map(|(_, log)| log));
        Ok(survey)
    }

    fn remember_claims<'a>(&self, logs: impl Iterator<Item = &'a State>) {
        let run = &self.options.run;
        let of_log = |log: &State| {
            let newest = log.newest(run).map(|record| Claim::of(&record.commit));
            newest.into_iter().chain(Some(Claim::logged(log, run)).filter(|it| it.generation > 0))
        };
        let claims = logs.flat_map(of_log).map(|claim| (claim.generation, claim.job));
        self.claims.lock().get_or_insert_default().extend(claims);
    }

    /// The stores that another rank's [`Survey::holders`] names.
    pub fn copies(&self, holders: &[usize]) -> Result<Copies> {
        let stores = self.all();
        let found: Option<Vec<_>> = holders.iter().map(|at| stores.get(*at).cloned()).collect();
        let differ = || Error::invalid("all ranks must be given the same mirrors");
        found.map(Copies::new).ok_or_else(differ)
    }

    /// Sets the user's pin on a checkpoint in each store that has it. `until` is as in the log.
    pub async fn pin(&self, run: &str, step: Option<u64>, until: Option<u64>) -> Result<Summary> {
        let survey = self.survey().await?;
        let record = find(self.location(), &survey.state, run, step)?;
        let id = &record.commit.id;
        let pin = async |store: &Arc<dyn Store>| {
            let mut log = open_log(store, IfLogIsLost::Fail).await?;
            log.append(|_| Ok(Some(Action::Pin { id: id.clone(), holder: USER.into(), until })))
                .await?;
            // Letting go also frees a checkpoint that was the best of its run.
            log.append(|state| {
                let is_best = state.find(id).is_some_and(|it| it.pins.contains_key(BEST));
                let release = Action::Pin { id: id.clone(), holder: BEST.into(), until };
                Ok((is_best && until == Some(0)).then_some(release))
            })
            .await?;
            let summary = log.state().find(id).map(Summary::of);
            summary.ok_or_else(|| absent(store.location(), log.state(), run, step))
        };
        let copies = survey.copies(record);
        let summary = pin(copies.first()).await?;
        for mirror in copies.fallbacks() {
            if let Err(error) = pin(mirror).await {
                log::warn!("the pin has not changed in {}: {error}", mirror.location());
            }
        }
        Ok(summary)
    }

    /// Logs that the run goes on from `to`, in each of its `holders`. `generation` is that of this
    /// job's claim. Without one, a fallback is left for [`Self::log_fallback`]. One that cannot be
    /// logged is a warning, as the next load finds the same damage.
    pub async fn rewind(
        &self,
        to: &Parent,
        holders: &[usize],
        damaged: &[String],
        why: Rewind,
        generation: Option<u64>,
    ) -> Result<()> {
        let requested = why == Rewind::Requested;
        let is_deferred = !requested && generation.is_none();
        *self.fallback.lock() = is_deferred.then(|| Fallback {
            to: to.clone(),
            holders: holders.into(),
            damaged: damaged.into(),
        });
        if is_deferred {
            return Ok(());
        }
        if requested && holders.first() != Some(&0) {
            let own = read_log(&self.primary).await?;
            if own.state().live(&to.run).next().is_some() {
                let (step, primary) = (to.step, self.location());
                let message = format!(
                    "step {step} is only in a mirror, so {primary} cannot be rewound to it"
                );
                let hint = "load it without {rewind}, and the next save goes on from it";
                return Err(Error::invalid(message).with_hint(hint));
            }
        }
        let decide = |state: &State| {
            if generation.is_some_and(|own| state.writers(&to.run).generation > own) {
                return Err(taken_over(&to.run));
            }
            let target = state.find(&to.id);
            let after = target.map_or(0, |record| record.number);
            let later: Vec<&Record> = state.live(&to.run).filter(|r| r.number > after).collect();
            let live = target.is_some_and(|record| record.status == Status::Live);
            // A checkpoint committed since the choice is not this load's to set aside.
            let ours = requested || later.iter().all(|record| damaged.contains(&record.commit.id));
            let needed = ours && !(live && later.is_empty());
            Ok(needed.then(|| Action::Rewind { to: to.id.clone(), damaged: damaged.into() }))
        };
        let copies = self.copies(holders)?;
        for (at, store) in std::iter::once(copies.first()).chain(copies.fallbacks()).enumerate() {
            match async { read_log(store).await?.append(decide).await }.await {
                Err(error) if !requested || at > 0 => {
                    log::warn!("the fallback to step {} is not recorded: {error}", to.step);
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// For a job that has just claimed the run, logs the fallback by which it came to `loaded`.
    pub async fn log_fallback(&self, loaded: Option<Parent>, generation: u64) -> Result<()> {
        let fallback = self.fallback.lock().take().filter(|it| Some(&it.to) == loaded.as_ref());
        let Some(Fallback { to, holders, damaged }) = fallback else { return Ok(()) };
        self.rewind(&to, &holders, &damaged, Rewind::Fallback, Some(generation)).await
    }

    /// Drops `unwanted` checkpoints from the primary, whose `log` this is, and deletes every file
    /// there that no checkpoint needs. Each mirror is pruned by its own log, as it gets new ones.
    pub async fn prune(
        &self,
        log: &mut Log,
        run: &str,
        unwanted: Unwanted,
        dry_run: bool,
    ) -> Result<Pruned> {
        let store = &*self.primary;
        let mut pruned = prune::prune(store, log, run, unwanted, &self.spared, dry_run).await;
        // A disk that is full, and has no reserve, takes no entry until something is deleted. A
        // delete that is refused says nothing of room, and must cost no live save its files.
        let lacks_room = |error: &Error| error.is_full() && error.operation() != Some("delete");
        if pruned.as_ref().is_err_and(lacks_room) {
            prune::free_without_an_entry(store, log, |_| true).await?;
            pruned = prune::prune(store, log, run, unwanted, &self.spared, dry_run).await;
        }
        if pruned.as_ref().is_err_and(lacks_room) {
            // The entry has passed all checks, so these may go first. No other checkpoint needs
            // a description, and each is larger than its id in the entry.
            let planned = prune::prune(store, log, run, unwanted, &self.spared, true).await?;
            let doomed = planned.dropped.iter().filter_map(|it| log.state().find(&it.id));
            delete_all(store, doomed.map(|it| it.commit.root.path.clone()).collect()).await?;
            pruned = prune::prune(store, log, run, unwanted, &self.spared, dry_run).await;
        }
        pruned
    }

    /// For a `job` that the primary has refused before its first commit, deletes all that earlier
    /// jobs of the run have left, and the `unwanted` checkpoints. Any of its ranks may call this,
    /// before or after its claim. It does nothing if the job is fenced, or cannot follow `follows`.
    pub async fn make_room(
        &self,
        job: &JobId,
        follows: Option<&Claim>,
        unwanted: Unwanted,
    ) -> Result<()> {
        let (store, run) = (&*self.primary, &self.options.run);
        let log = &mut read_log(&self.primary).await?;
        let last = Claim::logged(log.state(), run).job;
        if log.state().writers(run).fenced.contains(&job.to_string())
            || follows.is_some_and(|follows| ![job, &follows.job].contains(&&last))
        {
            return Ok(());
        }
        let is_others = |attempt: &Attempt| attempt.run == *run && attempt.job != *job;
        let files = prune::free_without_an_entry(store, log, is_others).await?;
        // An entry would hide that the log is lost, if it is.
        if log.state().entries == 0 {
            return Ok(());
        }
        // The claim may need this room, so it cannot be what fences them. A job may have died
        // before its own claim, but a description by an unknown job means that entries are lost.
        let unknown = files.iter().filter_map(described).filter(|attempt| attempt.job != last);
        let spared = Vec::from_iter(unknown);
        let mut unfinished =
            Vec::from_iter(files.iter().filter_map(|it| Attempt::holding(&it.path)));
        unfinished.dedup();
        unfinished.retain(|attempt| is_others(attempt) && !spared.contains(attempt));
        prune::abandon(log, &unfinished).await?;
        prune::prune(store, log, run, unwanted, &self.spared, false).await.map(drop)
    }

    /// The mirrors that this rank copies to.
    fn served(&self) -> Vec<Arc<Mirror>> {
        self.copier.map(|_| self.mirrors.lock().clone()).unwrap_or_default()
    }

    /// Every rank calls this once `job` has committed `step` to the primary. It never waits.
    pub fn replicate(&self, job: &JobId, step: u64) {
        self.served().iter().for_each(|mirror| mirror.committed(job, step));
    }

    /// Waits until the mirrors have caught up, failed or fallen silent.
    pub async fn flush_mirrors(&self) {
        let silence = MAX_SILENCE.min(self.options.timeout());
        let mirrors = self.served();
        join_all(mirrors.iter().map(|mirror| mirror.flush(silence))).await;
        // A checkpoint that was being copied has outlived the prune that would have dropped it.
        let retention = self.options.retention();
        if self.copier == Some(0) && retention.drops_any() && mirrors.iter().any(|m| m.has_work()) {
            let tidy = async {
                let mut log = read_log(&self.primary).await?;
                self.prune(&mut log, &self.options.run, Unwanted::Expired(retention), false).await
            };
            if let Err(error) = tidy.await {
                log::warn!("old checkpoints remain: {error}");
            }
        }
    }

    pub fn mirror_stats(&self) -> Vec<MirrorStats> {
        self.mirrors.lock().iter().map(|mirror| mirror.stats()).collect()
    }
}

impl Drop for Stores {
    fn drop(&mut self) {
        self.mirrors.get_mut().iter().for_each(|mirror| mirror.stop());
    }
}

fn taken_over(run: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("another job has taken over run {run:?}"))
        .with_hint("stop this one, or give it another run")
}
