//! Rank 0's part of a save: claim the run, describe what all ranks wrote, and log the commit.

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, Shared, join, try_join_all},
    stream, try_join,
};
use shardmill_store::{
    Bytes, Error, ErrorKind, FileRef, Hash, Result, compute,
    log::{Action, Commit, Kind, State, now},
    sealed::Sealed,
};

use super::{
    notes::REQUESTS_IN_FLIGHT,
    patience::Tries,
    saving::Reporter,
    writer::{Carried, Claim, Job, Writer},
};
use crate::{
    Description,
    catalog::{Index, Merger},
    description::DESCRIPTION,
    history::Destinations,
};

/// The writing of this rank's packs, which ends once they are durable.
type Written<'a> = Shared<BoxFuture<'a, Result<()>>>;

impl Writer {
    /// Fences earlier writers of the run, at the job's first save.
    pub(super) async fn claim(&self, save: &Job, carried: &mut Carried) -> Result<()> {
        self.claim_for(&save.attempt.run, &save.attempt.job, save.follows.as_ref(), carried).await
    }

    pub(super) async fn claim_for(
        &self,
        run: &str,
        job: &str,
        follows: Option<&Claim>,
        carried: &mut Carried,
    ) -> Result<()> {
        if self.rank > 0 || carried.generation.is_some() && self.mirrors.is_empty() {
            return Ok(());
        }
        if let Some(generation) = carried.generation {
            return self.mirrors.reclaim(self.log(carried).await?, job, generation).await;
        }
        let (location, mut generation) = (self.store.location(), 0);
        let log = self.log(carried).await?;
        // This goes to the store by its own handle, which does not sit out an outage.
        let mut tries = Tries::default();
        while let Err(error) = self.mirrors.before_claim(log).await {
            if self.spool.is_none() {
                return Err(error);
            }
            self.patience.pause(&mut tries, error).await?;
        }
        if let Some(Claim { generation, job }) = follows.cloned() {
            // A mirror may not have heard of it yet, and must count generations as the run does.
            let claim = Action::Claim { run: run.into(), job, generation };
            let news = |state: &State| state.writers(run).generation < generation;
            log.append(|state| Ok(news(state).then(|| claim.clone()))).await?;
        }
        log.append(|state| {
            if state.commits.iter().any(|record| record.commit.kind != Kind::Checkpoint) {
                return Err(Error::invalid(format!("{location} holds a dataset; save elsewhere")));
            }
            let writers = state.writers(run);
            if follows.is_some_and(|last| ![&*last.job, job].contains(&&*writers.job)) {
                let message = format!("another job has taken over run {run:?}");
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            // An earlier try at this claim may have taken effect and reported failure.
            generation = writers.generation + u64::from(writers.job != job);
            Ok((writers.job != job).then(|| Action::Claim {
                run: run.into(),
                job: job.into(),
                generation,
            }))
        })
        .await?;
        carried.generation = Some(generation);
        self.tally.lock().last_claim = Claim { generation, job: job.into() };
        Ok(())
    }

    /// The `index` may come before the packs are `written`. A rank on its own then does what
    /// needs only the index while their last bytes are on their way.
    pub(super) async fn commit(
        &self,
        job: &Job,
        index: impl Future<Output = Result<Index>>,
        written: Written<'_>,
        carried: &mut Carried,
        reporter: &Reporter,
    ) -> Result<()> {
        let attempt = &job.attempt;
        let described = async {
            self.claim(job, carried).await.map_err(|error| self.of_this_rank(error))?;
            let describe = async {
                // Other ranks tell only of durable packs, so they are not late before ours are.
                if self.ranks > 1 {
                    written.clone().await?;
                }
                let merger = self.merge(attempt, index.await?, reporter).await?;
                self.describe(job, merger, &written, carried).await
            };
            try_join!(written.clone(), describe).map(|((), described)| described)
        };
        // A failed attempt is cleared only once its packs are no longer written. A small file that
        // lands after that is left to the next prune, or an overtaken save would wait for it.
        let (commit, parent) = match join(described, written.clone()).await.0 {
            Ok(described) => described,
            Err(error) => return Err(self.abandon(attempt, error).await),
        };
        let append = async {
            self.log_so_far(carried)
                .await?
                .append(|state| {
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

    /// Writes the catalog, the attached files and the description. Gives the parent's id too.
    async fn describe(
        &self,
        job: &Job,
        merger: Merger,
        written: &Written<'_>,
        carried: &mut Carried,
    ) -> Result<(Commit, Option<String>)> {
        let (attempt, store) = (&job.attempt, &*self.store);
        let catalog = compute(move || merger.finish()).await?;
        let mut uploads = Vec::new();
        let refer = |name: &str, data: &[u8]| FileRef {
            path: attempt.path(name),
            size: data.len() as u64,
            hash: Hash::of(data),
        };
        let mut stage = |name: &str, data: Bytes| {
            uploads.push((attempt.path(name), data.clone()));
            refer(name, &data)
        };
        // A load between two saves that go forward was a look at an old checkpoint, not a rewind.
        let forward = carried.saved.as_ref().filter(|saved| saved.step < attempt.step);
        let parent = forward.or(carried.loaded.as_ref()).or(carried.saved.as_ref()).cloned();
        let headers = catalog.directory.tensors.iter().map(|tensor| &tensor.header);
        let local_dir = self.options.local_dir.as_deref();
        let description = Description {
            id: attempt.id(),
            run: attempt.run.clone(),
            step: attempt.step,
            generation: carried.generation.unwrap_or_default(),
            counter: attempt.counter,
            time: job.time.unwrap_or_else(now),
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
            destinations: Destinations::of(&self.mirrors.stores(), local_dir),
            catalog: stage("catalog", catalog.file.into()),
            directory_offset: catalog.directory_offset,
            directory_hash: catalog.directory_hash,
        };
        let sealed = description.seal()?;
        let commit = description.commit(refer(DESCRIPTION, &sealed));
        let exists = |pack: &FileRef| {
            let path = pack.path.clone();
            async move { store.size(&path).await }
        };
        // A run with mirrors goes on in a store that was deleted, so no pack is taken on trust.
        let packs = if self.mirrors.is_empty() { &commit.reused } else { &description.packs };
        let checks: Vec<_> = packs.iter().map(exists).collect();
        let checks = async {
            written.clone().await?;
            stream::iter(checks).buffered(REQUESTS_IN_FLIGHT).try_collect::<Vec<_>>().await
        };
        // A description says that its packs are durable, and needs a log beside it, though the
        // store may have been deleted since the save began.
        let is_true = async {
            written.clone().await?;
            self.claim(job, carried).await
        };
        try_join!(
            try_join_all(uploads.iter().map(|(path, data)| self.patience.put(store, path, data))),
            self.patience.put_after(store, &commit.root.path, &sealed, is_true),
            checks,
        )?;
        Ok((commit, description.parent.map(|parent| parent.id)))
    }
}
