//! The local tier: a spool on a fast disk between the snapshot and the store.
//!
//! A spooled save is this rank's chunks, whole and raw, and owes nothing to any other save. What
//! to compress and which stored tiles to reuse is decided only by the upload, so superseding a save
//! cannot take anything from a later one. A chunk that the disk does not take goes on in memory.

mod disk;
mod part;
mod recover;
mod refuge;
mod stranded;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use shardmill_store::{Error, ErrorKind, Hash, Lock, Result, Store, log::now, put, spawn};
use tokio::sync::oneshot;

use self::{
    disk::Disk,
    part::{CHUNKS_TO_A_FILE, Label, PART, Part, file_of},
};
pub(crate) use self::{recover::LocalTiles, stranded::stranded_step};
use super::{
    Saving, Stage,
    chunk::{Body, Copied, Incoming, Spot, stopped},
    notes::encode_note,
    stats::Tally,
    writer::Job,
};

/// Their chunks are fewer than the snapshot's fewest buffers.
const FILES_IN_FLIGHT: usize = 3;
/// A disk that has failed other than by being full is left alone this long: each try may cost
/// training its deadline.
const SHUNNED_FOR: Duration = Duration::from_secs(600);

type Onward = oneshot::Sender<Result<Copied>>;

/// One rank's saves on the local disk.
pub(super) struct Spool {
    disk: Disk,
    rank: usize,
    ranks: usize,
    tally: Arc<Mutex<Tally>>,
    kept: Mutex<Kept>,
    /// Held while old saves are deleted or marked.
    clearing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Kept {
    lock: Option<Lock>,
    /// Each with its size, by counter.
    saves: BTreeMap<u64, (Saving, u64)>,
    /// The newest save that all ranks were known to have.
    everywhere: Option<u64>,
    shunned: Option<(Instant, Error)>,
}

impl Kept {
    /// The saves that neither an upload, a restart nor a load has use for.
    fn spent(&self, pressed: bool) -> Vec<u64> {
        let saves = || self.saves.values().map(|(saving, _)| saving);
        let newest_whole = saves().rfind(|s| s.local() == Some(true)).map(Saving::counter);
        let newest_durable = saves().rfind(|s| s.stage() == Stage::Durable).map(Saving::counter);
        let spent = |saving: &&Saving| {
            let counter = Some(saving.counter());
            let of_use = match saving.stage() {
                Stage::Pending | Stage::Local => return false,
                Stage::Durable => counter == newest_whole && !pressed,
                _ if saving.is_milestone() => true,
                _ => [newest_whole, self.everywhere].contains(&counter) && !pressed,
            };
            saving.local().is_some_and(|whole| !(whole && of_use && counter >= newest_durable))
        };
        saves().filter(spent).map(Saving::counter).collect()
    }
}

impl Spool {
    /// Touches no storage.
    pub(super) fn new(
        folder: &str,
        remote: &dyn Store,
        run: &str,
        (rank, ranks): (usize, usize),
        tally: &Arc<Mutex<Tally>>,
    ) -> Result<Self> {
        let disk = Disk::new(folder, remote, run)?;
        let (tally, kept, clearing) = (Arc::clone(tally), Mutex::default(), Default::default());
        Ok(Self { disk, rank, ranks, tally, kept, clearing })
    }

    pub(super) fn store(&self) -> &Arc<dyn Store> {
        &self.disk.store
    }

    /// The counters of the saves that are whole here.
    pub(super) fn whole(&self) -> Vec<u64> {
        let kept = self.kept.lock();
        let whole = kept.saves.iter().filter(|(_, (saving, _))| saving.local() == Some(true));
        whole.map(|(counter, _)| *counter).collect()
    }

    /// Leaves what is here to the next job.
    pub(super) fn unlock(&self) {
        self.kept.lock().lock = None;
    }

    /// Starts writing a save's chunks to the disk, and gives them as they come out of it.
    pub(super) fn take(
        self: &Arc<Self>,
        job: &Arc<Job>,
        chunks: Vec<Incoming>,
        saving: &Saving,
        previous: Option<Saving>,
        everywhere: Option<u64>,
    ) -> Vec<Incoming> {
        let (onward, later): (Vec<Onward>, Vec<_>) =
            chunks.iter().map(|_| oneshot::channel()).unzip();
        let (spool, job, spooler) = (Arc::clone(self), Arc::clone(job), saving.spooler());
        let (saving, time) = (saving.clone(), now());
        self.kept.lock().everywhere = everywhere;
        spawn(async move {
            if let Some(previous) = previous {
                previous.spooled().await;
            }
            let chunks = chunks.into_iter().zip(onward).collect();
            match spool.write(&job, &saving, time, chunks).await {
                Ok(()) => {
                    spool.tally.lock().stats.local_step = Some(saving.step());
                    spooler.succeed();
                    spool.clear(false).await;
                }
                // The upload reports a snapshot that failed.
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    spool.tally.lock().stats.direct += 1;
                    let (rank, step) = (spool.rank, saving.step());
                    log::warn!("rank {rank}: step {step} goes straight to the store: {error}");
                    spool.shun(&error);
                }
            }
        });
        later.into_iter().map(|chunk| chunk.map(|c| c.unwrap_or(Err(stopped()))).boxed()).collect()
    }

    async fn write(
        &self,
        job: &Job,
        saving: &Saving,
        time: u64,
        chunks: Vec<(Incoming, Onward)>,
    ) -> Result<()> {
        let (folder, bytes) = (self.disk.folder(saving.counter()), job.plan.bytes());
        let health = Mutex::new(self.make_room(bytes).await);
        if health.lock().is_ok() {
            self.kept.lock().saves.insert(saving.counter(), (saving.clone(), bytes));
            self.tally.lock().stats.local_bytes += bytes;
        }
        let mut chunks = chunks.into_iter();
        let files: Vec<_> = (0..job.plan.chunks.len())
            .step_by(CHUNKS_TO_A_FILE)
            .map(|first| {
                let own = chunks.by_ref().take(CHUNKS_TO_A_FILE).collect();
                self.write_file(job, file_of(&folder, first), first, own, &health)
            })
            .collect();
        let hashes = stream::iter(files).buffered(FILES_IN_FLIGHT).concat().await;
        health.into_inner()?;

        let (last_claim, loaded) = {
            let tally = self.tally.lock();
            (tally.last_claim.job.clone(), tally.loaded.clone())
        };
        let label = Label {
            job: job.attempt.job.clone(),
            counter: job.attempt.counter,
            step: job.attempt.step,
            rank: self.rank,
            ranks: self.ranks,
            milestone: saving.is_milestone(),
            time,
            last_claim,
            loaded,
        };
        let part = encode_note(&Part::new(label, job, hashes))?;
        put(&*self.disk.store, &format!("{folder}/{PART}"), part).await.map(drop)
    }

    /// Sends the chunks from number `first` onward: on the disk while its `health` lasts, and in
    /// memory after that. Gives their hashes.
    async fn write_file(
        &self,
        job: &Job,
        path: String,
        first: usize,
        chunks: Vec<(Incoming, Onward)>,
        health: &Mutex<Result<()>>,
    ) -> Vec<Vec<Hash>> {
        let (chunks, onward): (Vec<_>, Vec<_>) = chunks.into_iter().unzip();
        let mut copies = match try_join_all(chunks).await {
            Ok(copies) => copies,
            Err(error) => {
                *health.lock() = Err(stopped());
                onward.into_iter().for_each(|to| drop(to.send(Err(error.clone()))));
                return Vec::new();
            }
        };
        if health.lock().is_ok() {
            let mut blocks = Vec::new();
            let share = |(copied, number): (Copied, usize)| match copied.body {
                Body::Fresh(leased) => {
                    let frozen = leased.freeze(job.plan.chunks[number].len());
                    blocks.push(frozen.data.clone());
                    Copied { body: Body::Shared(frozen), ..copied }
                }
                _ => copied,
            };
            copies = copies.into_iter().zip(first..).map(share).collect();
            let sizes: Vec<u64> = blocks.iter().map(|block| block.len() as u64).collect();
            match self.disk.write(&path, blocks).await {
                Ok(()) => {
                    for (number, copied) in copies.iter_mut().enumerate() {
                        let (disk, offset) = (Arc::clone(&self.disk.store), sizes[..number].iter());
                        let spot = Spot { disk, path: path.clone(), offset: offset.sum() };
                        copied.body = Body::Spooled(spot);
                    }
                }
                Err(error) => *health.lock() = Err(error),
            }
        }
        let hashes = copies.iter().map(|copied| copied.hashes.clone()).collect();
        // A save that has been superseded no longer listens.
        onward.into_iter().zip(copies).for_each(|(to, copied)| drop(to.send(Ok(copied))));
        hashes
    }

    async fn make_room(&self, bytes: u64) -> Result<()> {
        self.check_not_shunned()?;
        // The folder may have been emptied by hand, lock and all.
        let gone = self.disk.check_room(0).await.is_err_and(|e| e.kind() == ErrorKind::NotFound);
        if gone || self.kept.lock().lock.is_none() {
            let lock = self.disk.lock().await?;
            self.kept.lock().lock = Some(lock);
            self.disk.sweep(false).await?;
        }
        self.clear(false).await;
        if self.disk.check_room(bytes).await.is_err() {
            self.clear(true).await;
            self.disk.sweep(true).await?;
        }
        self.disk.check_room(bytes).await
    }

    /// Cleans up after a save that is over.
    pub(super) async fn ended(&self, saving: &Saving) {
        let whole = saving.spooled().await;
        let alone = self.clearing.lock().await;
        let kept = self.kept.lock().saves.contains_key(&saving.counter());
        if whole && kept && saving.stage() == Stage::Durable && self.check_not_shunned().is_ok() {
            let marked = self.disk.mark_durable(&self.disk.folder(saving.counter())).await;
            marked.unwrap_or_else(|error| self.shun(&error));
        }
        drop(alone);
        self.clear(false).await;
    }

    async fn clear(&self, pressed: bool) {
        let _alone = self.clearing.lock().await;
        let spent = self.kept.lock().spent(pressed);
        if self.check_not_shunned().is_err() {
            return;
        }
        for counter in spent {
            if let Err(error) = self.disk.remove(&self.disk.folder(counter)).await {
                log::warn!("rank {}: an old save remains in local_dir: {error}", self.rank);
                return self.shun(&error);
            }
            let bytes = self.kept.lock().saves.remove(&counter).map_or(0, |(_, bytes)| bytes);
            self.tally.lock().stats.local_bytes -= bytes;
        }
    }

    /// Stops using a disk that an upload could not read back.
    pub(super) fn suspect(&self, error: &Error) {
        if error.kind() == ErrorKind::Damaged && error.to_string().contains(&self.disk.own) {
            self.shun(error);
        }
    }

    fn shun(&self, error: &Error) {
        let failed = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Damaged);
        if failed && self.check_not_shunned().is_ok() {
            self.kept.lock().shunned = Some((Instant::now(), error.clone()));
        }
    }

    fn check_not_shunned(&self) -> Result<()> {
        let shunned = self.kept.lock().shunned.clone();
        shunned.filter(|(since, _)| since.elapsed() < SHUNNED_FOR).map_or(Ok(()), |(_, e)| Err(e))
    }
}
