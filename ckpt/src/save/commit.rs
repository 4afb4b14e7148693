//! A save's background half: write, tell the committer, and commit or learn the outcome.
//!
//! Ranks meet only in the store here, so no collective can cross the trainer's own.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{
    StreamExt, TryStreamExt,
    future::{join, try_join_all},
    stream, try_join,
};
use parking_lot::Mutex;
use shardmill_store::{
    Bytes, Error, ErrorKind, FileRef, Hash, Result, Store, compute,
    log::{Action, Commit, Kind, Log, now},
    put,
    sealed::{MAX_BYTES, Sealed},
};
use tokio::time::{Instant, sleep};

use super::{
    Saved, Saving,
    pack::{Known, Packer, Speed},
    plan::Plan,
    saving::Reporter,
    snapshot::Pending,
};
use crate::{
    DatasetRef, Description, Options, Parent,
    catalog::{Index, Merger, unencodable},
    description::{Attempt, DESCRIPTION},
    mirror::Mirrors,
    prune::{delete_all, prune},
};

/// The committer's word that an attempt will never commit.
const FAILURE: &str = "failed";
const REQUESTS_IN_FLIGHT: usize = 32;

pub(super) struct Job {
    pub attempt: Attempt,
    pub plan: Arc<Plan>,
    pub values: Vec<(String, String)>,
    pub datasets: Vec<DatasetRef>,
    pub metadata: serde_json::Map<String, serde_json::Value>,
    pub files: BTreeMap<String, Bytes>,
}

/// What one save leaves for the next.
#[derive(Default)]
struct Carried {
    log: Option<Log>,
    /// Whether the log has been found deleted, and begun again.
    reopened: bool,
    generation: Option<u64>,
    known: Known,
    saved: Option<Parent>,
    /// A checkpoint loaded since the last save.
    loaded: Option<Parent>,
}

/// Runs one rank's saves, one at a time.
pub(super) struct Writer {
    store: Arc<dyn Store>,
    options: Arc<Options>,
    mirrors: Arc<Mirrors>,
    rank: usize,
    ranks: usize,
    speed: Speed,
    carried: Mutex<Carried>,
}

impl Writer {
    pub(super) fn new(
        store: &Arc<dyn Store>,
        options: &Arc<Options>,
        mirrors: &Arc<Mirrors>,
        rank: usize,
        ranks: usize,
    ) -> Self {
        Self {
            store: Arc::clone(store),
            options: Arc::clone(options),
            mirrors: Arc::clone(mirrors),
            rank,
            ranks,
            speed: Speed::default(),
            carried: Mutex::default(),
        }
    }

    /// No save may be under way.
    pub(super) fn loaded(&self, parent: Parent, verified: Option<Known>, rewound: bool) {
        let mut carried = self.carried.lock();
        carried.saved.take_if(|_| rewound);
        carried.loaded = Some(parent);
        carried.known = verified.unwrap_or_default();
    }

    /// No save may be under way.
    pub(super) fn distrust(&self) {
        self.carried.lock().known = Known::default();
    }

    pub(super) async fn run(
        self: Arc<Self>,
        job: Job,
        chunks: Vec<Pending>,
        previous: Option<Saving>,
        reporter: Reporter,
    ) {
        if let Some(previous) = previous {
            previous.finished().await;
        }
        let mut carried = std::mem::take(&mut *self.carried.lock());
        let outcome = self.save(&job, chunks, &mut carried, &reporter).await;
        let committed = outcome.is_ok();
        if committed {
            self.mirrors.committed(&job.attempt.job, job.attempt.step);
        }
        reporter.report(outcome);
        if committed
            && self.rank == 0
            && let Some(log) = &mut carried.log
            && let Err(error) = self.tidy(&job.attempt, log).await
        {
            log::warn!("step {} is saved, but old files remain: {error}", job.attempt.step);
        }
        *self.carried.lock() = carried;
    }

    async fn save(
        &self,
        job: &Job,
        chunks: Vec<Pending>,
        carried: &mut Carried,
        reporter: &Reporter,
    ) -> Result<Saved> {
        let attempt = &job.attempt;
        let mut known = std::mem::take(&mut carried.known);
        if !known.tiles.is_empty() {
            self.forget_pruned(&mut known, carried).await;
        }
        let packer = Packer {
            store: &*self.store,
            attempt,
            rank: self.rank,
            plan: &job.plan,
            known: &known,
            codec: self.options.codec,
            speed: &self.speed,
        };
        let (index, claim) = join(packer.write(chunks), self.claim(attempt, carried)).await;
        let index = claim.and(index).map(|index| Index { values: job.values.clone(), ..index });
        let index = index.map_err(|error| match self.ranks {
            1 => error,
            _ => error.context(format!("rank {}", self.rank)),
        });
        let known = index.as_ref().map(Known::of).unwrap_or_default();
        if self.rank == 0 {
            self.commit(job, index, carried, reporter).await?;
        } else {
            self.publish(attempt, index).await?;
            self.await_commit(attempt, carried, reporter).await?;
        }

        let (id, step, folder) = (attempt.id(), attempt.step, attempt.path(""));
        let own = known.packs.iter().filter(|pack| pack.path.starts_with(&folder));
        let slots = job.plan.chunks.iter().flat_map(|chunk| &chunk.slots);
        let bytes = slots.map(|slot| slot.bytes.len() as u64).sum();
        let bytes_written = own.map(|pack| pack.size).sum();
        carried.saved =
            Some(Parent { store: None, run: attempt.run.clone(), step, id: id.clone() });
        (carried.known, carried.loaded) = (known, None);
        Ok(Saved { id, step, bytes, bytes_written, seconds: reporter.seconds() })
    }

    async fn log<'a>(&self, carried: &'a mut Carried) -> Result<&'a mut Log> {
        let log = match carried.log.take() {
            Some(mut log) => {
                carried.reopened |= self.mirrors.refresh(&mut log).await?;
                log
            }
            None => Log::open(Arc::clone(&self.store)).await?,
        };
        Ok(carried.log.insert(log))
    }

    /// A commit that needs a pruned pack fails, so only a prune during this save can cause that.
    async fn forget_pruned(&self, known: &mut Known, carried: &mut Carried) {
        let held = self.log(carried).await.map(|log| log.state().held_files()).unwrap_or_default();
        known.tiles.retain(|_, place| held.contains(&*known.packs[place.pack as usize].path));
    }

    /// Fences earlier writers of the run, at the job's first save.
    async fn claim(&self, Attempt { run, job, .. }: &Attempt, carried: &mut Carried) -> Result<()> {
        if self.rank > 0 || carried.generation.is_some() && self.mirrors.is_empty() {
            return Ok(());
        }
        if let Some(generation) = carried.generation {
            return self.mirrors.reclaim(self.log(carried).await?, job, generation).await;
        }
        let (location, mut generation) = (self.store.location(), 0);
        let log = self.log(carried).await?;
        self.mirrors.before_claim(log).await?;
        log.append(|state| {
            if state.commits.iter().any(|record| record.commit.kind != Kind::Checkpoint) {
                return Err(Error::invalid(format!("{location} holds a dataset; save elsewhere")));
            }
            let writers = state.writers(run);
            // An earlier try at this claim may have taken effect and reported failure.
            generation = writers.generation + u64::from(writers.job != *job);
            Ok((writers.job != *job).then(|| Action::Claim {
                run: run.clone(),
                job: job.clone(),
                generation,
            }))
        })
        .await?;
        carried.generation = Some(generation);
        Ok(())
    }

    /// Tells the committer what this rank wrote, or why it could not.
    async fn publish(&self, attempt: &Attempt, index: Result<Index>) -> Result<()> {
        if index.is_err() {
            // On a full disk, this makes room for the note.
            drop(self.delete(attempt, &format!("rank-{:05}-", self.rank)).await);
        }
        let sent = self.store.create(&index_path(attempt, self.rank), encode_note(&index)?).await;
        index.and(sent)
    }

    async fn await_commit(
        &self,
        attempt: &Attempt,
        carried: &mut Carried,
        reporter: &Reporter,
    ) -> Result<()> {
        let (id, mut poll) = (attempt.id(), self.poll(2.0));
        loop {
            let state = self.log(carried).await?.state();
            if state.find(&id).is_some() {
                return Ok(());
            }
            let writers = state.writers(&attempt.run);
            let over = writers.fenced.contains(&attempt.job)
                || writers.job == attempt.job && writers.counter > attempt.counter;
            self.read_note::<()>(&attempt.path(FAILURE)).await?;
            if over {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    "the run has gone on without it, or pruned it",
                ));
            }
            let index = index_path(attempt, self.rank);
            if std::mem::take(&mut carried.reopened) && self.store.size(&index).await.is_err() {
                let lost = Error::damaged(self.store.url(&index), "it was deleted with its store");
                return self.publish(attempt, Err(lost)).await;
            }
            poll.pause(reporter, || "rank 0 has not committed it".into()).await?;
        }
    }

    async fn commit(
        &self,
        job: &Job,
        index: Result<Index>,
        carried: &mut Carried,
        reporter: &Reporter,
    ) -> Result<()> {
        let attempt = &job.attempt;
        let described = async {
            let merger = self.merge(attempt, index?, reporter).await?;
            // The store may have been deleted since the save began.
            self.claim(attempt, carried).await?;
            self.describe(job, merger, carried).await
        };
        let (commit, parent) = match described.await {
            Ok(described) => described,
            Err(error) => return Err(self.abandon(attempt, error).await),
        };
        let append = async {
            let log = self.log(carried).await?;
            log.append(|state| {
                // Saving a step again, after loading an earlier one, leaves the steps between.
                let latest = state.live(&attempt.run).next_back().map(|record| &record.commit);
                let back = latest.is_some_and(|latest| latest.step >= commit.step);
                let ours =
                    |id: &String| state.find(id).is_some_and(|r| r.commit.run == attempt.run);
                let rewinds_to = parent.clone().filter(|id| back && ours(id));
                Ok(Some(Action::Commit(Box::new(Commit { rewinds_to, ..commit.clone() }))))
            })
            .await
        };
        match append.await {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                Err(self.abandon(attempt, error).await)
            }
            // The entry may exist all the same, so its files stay.
            Err(error) => Err(self.announce(attempt, error).await),
            Ok(()) => Ok(()),
        }
    }

    /// Merges all ranks' indexes, asking for each by name until it is there.
    async fn merge(&self, attempt: &Attempt, own: Index, reporter: &Reporter) -> Result<Merger> {
        let mut merger = Merger::default();
        merger.add(0, own)?;
        let mut missing: Vec<usize> = (1..self.ranks).collect();
        let mut poll = self.poll(1.0);
        while !missing.is_empty() {
            let read =
                |rank| async move { Ok((rank, self.read_note(&index_path(attempt, rank)).await?)) };
            let mut notes =
                stream::iter(std::mem::take(&mut missing)).map(read).buffered(REQUESTS_IN_FLIGHT);
            while let Some((rank, index)) = notes.try_next().await? {
                match index {
                    Some(index) => merger.add(rank, index).map(|()| poll = self.poll(1.0))?,
                    None => missing.push(rank),
                }
            }
            if !missing.is_empty() {
                let ranks =
                    || missing.iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>();
                poll.pause(reporter, || {
                    format!("{} did not finish", crate::load::listing(&ranks()))
                })
                .await?;
            }
        }
        Ok(merger)
    }

    /// Writes the catalog, the attached files and the description. Gives the parent's id too.
    async fn describe(
        &self,
        job: &Job,
        merger: Merger,
        carried: &Carried,
    ) -> Result<(Commit, Option<String>)> {
        let (attempt, store) = (&job.attempt, &*self.store);
        let catalog = compute(move || merger.finish()).await?;
        let mut uploads = Vec::new();
        let mut stage = |name: &str, data: Bytes| {
            let file = FileRef {
                path: attempt.path(name),
                size: data.len() as u64,
                hash: Hash::of(&data),
            };
            uploads.push((file.path.clone(), data));
            file
        };
        // A load between two saves that go forward was a look at an old checkpoint, not a rewind.
        let forward = carried.saved.as_ref().filter(|saved| saved.step < attempt.step);
        let parent = forward.or(carried.loaded.as_ref()).or(carried.saved.as_ref()).cloned();
        let headers = catalog.directory.tensors.iter().map(|tensor| &tensor.header);
        let description = Description {
            id: attempt.id(),
            run: attempt.run.clone(),
            step: attempt.step,
            generation: carried.generation.unwrap_or_default(),
            counter: attempt.counter,
            time: now(),
            world_size: self.ranks as u64,
            parent,
            datasets: job.datasets.clone(),
            metadata: job.metadata.clone(),
            tensors: headers.len() as u64,
            bytes: headers.map(|header| header.bytes()).sum(),
            files: job
                .files
                .iter()
                .map(|(name, data)| (name.clone(), stage(&format!("files/{name}"), data.clone())))
                .collect(),
            packs: catalog.packs,
            catalog: stage("catalog", catalog.file.into()),
            directory_offset: catalog.directory_offset,
            directory_hash: catalog.directory_hash,
        };
        let commit = description.commit(stage(DESCRIPTION, description.seal()?));
        let exists = |pack: &FileRef| {
            let path = pack.path.clone();
            async move { store.size(&path).await }
        };
        // A run with mirrors goes on in a store that was deleted, so no pack is taken on trust.
        let packs = if self.mirrors.is_empty() { &commit.reused } else { &description.packs };
        let checks: Vec<_> = packs.iter().map(exists).collect();
        try_join!(
            try_join_all(uploads.iter().map(|(path, data)| put(store, path, data.clone()))),
            stream::iter(checks).buffered(REQUESTS_IN_FLIGHT).try_collect::<Vec<_>>(),
        )?;
        Ok((commit, description.parent.map(|parent| parent.id)))
    }

    /// Clears an attempt that is known not to have committed, and tells the other ranks.
    async fn abandon(&self, attempt: &Attempt, error: Error) -> Error {
        drop(self.delete(attempt, "").await);
        self.announce(attempt, error).await
    }

    async fn announce(&self, attempt: &Attempt, error: Error) -> Error {
        if self.ranks > 1
            && let Ok(note) = encode_note::<()>(&Err(error.clone()))
        {
            // If this fails too, they hear at their next save, or reach their deadline.
            drop(self.store.create(&attempt.path(FAILURE), note).await);
        }
        error
    }

    async fn delete(&self, attempt: &Attempt, prefix: &str) -> Result<()> {
        let (files, prefix) = (self.store.list(&attempt.folder()).await?, attempt.path(prefix));
        let paths =
            files.into_iter().map(|file| file.path).filter(|path| path.starts_with(&prefix));
        delete_all(&*self.store, paths.collect()).await
    }

    async fn tidy(&self, attempt: &Attempt, log: &mut Log) -> Result<()> {
        delete_all(&*self.store, (1..self.ranks).map(|rank| index_path(attempt, rank)).collect())
            .await?;
        let retention = self.options.retention();
        if retention.drops_any() {
            prune(&*self.store, log, &attempt.run, retention, false).await?;
        }
        Ok(())
    }

    /// `None` if the note is not there yet, and the note's error if it holds one.
    async fn read_note<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let data = match self.store.read(path, 0..MAX_BYTES).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            data => data?,
        };
        // Without hard links a note can be seen half written, so a bad one counts as not there.
        let whole =
            data.split_last_chunk().filter(|(body, hash)| Hash::of(body).0.to_le_bytes() == **hash);
        let note = whole.and_then(|(body, _)| postcard::from_bytes::<Result<T>>(body).ok());
        note.transpose()
    }

    fn poll(&self, timeouts: f64) -> Poll {
        let timeout = Duration::from_secs_f64(self.options.timeout * timeouts);
        // However many ranks there are, together they ask about 4,000 times a second at most.
        let longest = Duration::from_micros(500 * self.ranks.max(1000) as u64);
        Poll { start: Instant::now(), timeout, longest }
    }
}

/// Pauses that grow with the time already waited, up to a deadline.
struct Poll {
    start: Instant,
    timeout: Duration,
    longest: Duration,
}

impl Poll {
    async fn pause(&mut self, reporter: &Reporter, what: impl FnOnce() -> String) -> Result<()> {
        let waited = self.start.elapsed();
        if waited > self.timeout {
            let message = format!(
                "{} within {:?}; all ranks must see the same store, and if it is only slow, raise \
                 `timeout`",
                what(),
                self.timeout
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        tokio::select! {
            () = sleep((waited / 8).clamp(self.longest / 250, self.longest)) => Ok(()),
            error = reporter.given_up() => Err(error),
        }
    }
}

fn index_path(attempt: &Attempt, rank: usize) -> String {
    attempt.path(&format!("rank-{rank:05}.index"))
}

fn encode_note<T: serde::Serialize>(note: &Result<T>) -> Result<Bytes> {
    let mut data = postcard::to_stdvec(note).map_err(unencodable)?;
    data.extend(Hash::of(&data).0.to_le_bytes());
    Ok(data.into())
}
