//! How ranks hear from each other in the background.
//!
//! They meet only in the store here, so no collective can cross the trainer's own.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Serialize, de::DeserializeOwned};
use shardmill_store::{Bytes, Error, ErrorKind, Hash, Result, sealed::MAX_BYTES};
use tokio::time::{Instant, sleep};

use super::{
    saving::Reporter,
    writer::{Carried, Writer},
};
use crate::{
    catalog::{Index, Merger, unencodable},
    description::Attempt,
    prune::delete_all,
};

/// The committer's word that an attempt will never commit.
const FAILURE: &str = "failed";
/// What a rank says in place of its index when it has made way for a newer save.
const OVERTAKEN: &str = "the job is stopping, and has a newer save";
/// How long a rank whose files have vanished waits to hear the cause.
const CLEARING: Duration = Duration::from_secs(2);
pub(super) const REQUESTS_IN_FLIGHT: usize = 128;
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));
/// However many ranks wait, together they ask the store 4,000 times a second at most.
const PAUSE_A_REQUEST: Duration = Duration::from_micros(250);

impl Writer {
    /// Tells the committer what this rank wrote, or why it could not. It is for a rank's first word
    /// only: once an index has been sent, a commit may need the packs that an error deletes.
    pub(super) async fn publish(&self, attempt: &Attempt, index: Result<Index>) -> Result<()> {
        if index.is_err() {
            // On a full disk, this makes room for the note.
            drop(self.delete(attempt, &format!("rank-{:05}-", self.rank)).await);
        }
        let sent = self.store.create(&index_path(attempt, self.rank), encode_note(&index)?).await;
        match index.and(sent) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(self.announced(attempt).await.unwrap_or(error))
            }
            result => result,
        }
    }

    /// Rank 0 clears a failed attempt, with the files that are being written, and then says why.
    async fn announced(&self, attempt: &Attempt) -> Option<Error> {
        let listen = async {
            loop {
                if let Err(cause) = self.read_note::<()>(&attempt.path(FAILURE)).await {
                    return cause;
                }
                sleep(CLEARING / 100).await;
            }
        };
        tokio::time::timeout(CLEARING, listen).await.ok()
    }

    pub(super) async fn await_commit(
        &self,
        attempt: &Attempt,
        carried: &mut Carried,
        reporter: &Reporter,
    ) -> Result<()> {
        let (id, mut poll) = (attempt.id(), self.poll(2.0));
        let (index, mut missed) = (index_path(attempt, self.rank), false);
        loop {
            let log = self.log(carried).await?;
            let state = log.state();
            if state.find(&id).is_some() {
                return log.sync().await;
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
            // Rank 0 deletes the indexes after its commit, so the log has been read since the miss.
            if missed {
                let lost = Error::damaged(self.store.url(&index), "it was deleted with its store");
                let sent = self.store.create(&index, encode_note(&Err::<(), _>(&lost))?).await;
                if !sent.is_err_and(|error| error.kind() == ErrorKind::Exists) {
                    return Err(lost);
                }
            }
            missed =
                std::mem::take(&mut carried.reopened) && self.store.size(&index).await.is_err();
            // Each of them asks for the next entry and for the failure.
            poll.pause(reporter, 2 * self.ranks, || "rank 0 has not committed it".into()).await?;
        }
    }

    /// Merges all ranks' indexes, asking for each by name until it is there.
    pub(super) async fn merge(
        &self,
        attempt: &Attempt,
        own: Index,
        reporter: &Reporter,
    ) -> Result<Merger> {
        let mut merger = Merger::default();
        merger.add(0, own)?;
        let mut missing: Vec<usize> = (1..self.ranks).collect();
        let mut poll = self.poll(1.0);
        while !missing.is_empty() {
            let read = |rank| async move {
                let path = index_path(attempt, rank);
                let index = self.read_note::<Index>(&path).await?;
                let checked = index.as_ref().map_or(Ok(()), Index::check);
                checked
                    .map(|()| (rank, index))
                    .map_err(|what| Error::damaged(self.store.url(&path), what))
            };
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
                let late = || format!("{} did not finish", crate::load::listing(&ranks()));
                unless_overtaken(reporter, poll.pause(reporter, missing.len(), late)).await?;
            }
        }
        Ok(merger)
    }

    /// Clears an attempt that is known not to have committed, and tells the other ranks.
    pub(super) async fn abandon(&self, attempt: &Attempt, error: Error) -> Error {
        // A rank that has not stopped yet would fail if its files vanished. The next commit clears.
        if !(was_overtaken(&error) && self.spool.is_some()) {
            drop(self.delete(attempt, "").await);
        }
        self.announce(attempt, error).await
    }

    pub(super) async fn announce(&self, attempt: &Attempt, error: Error) -> Error {
        if self.ranks > 1
            && let Ok(note) = encode_note(&Err::<(), _>(&error))
        {
            // If this fails too, they hear at their next save, or reach their deadline.
            drop(self.store.create(&attempt.path(FAILURE), note).await);
        }
        error
    }

    pub(super) async fn delete(&self, attempt: &Attempt, prefix: &str) -> Result<()> {
        let (files, prefix) = (self.store.list(&attempt.folder()).await?, attempt.path(prefix));
        let paths =
            files.into_iter().map(|file| file.path).filter(|path| path.starts_with(&prefix));
        delete_all(&*self.store, paths.collect()).await
    }

    /// `None` if the note is not there yet, and the note's error if it holds one.
    async fn read_note<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let data = match self.store.read(path, 0..MAX_BYTES).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            data => data?,
        };
        // Without hard links a note can be seen half written, so a bad one counts as not there.
        let Some(body) = checked_body(&data) else { return Ok(None) };
        let note = postcard::from_bytes::<Result<T>>(body);
        note.map_err(|error| Error::damaged(self.store.url(path), error))?.map(Some)
    }

    fn poll(&self, timeouts: f64) -> Poll {
        let timeout = Duration::from_secs_f64(self.options.timeout * timeouts);
        Poll { start: Instant::now(), timeout }
    }
}

/// Pauses that grow with the time already waited, up to a deadline.
struct Poll {
    start: Instant,
    timeout: Duration,
}

impl Poll {
    /// `requests` is how many a round of asking takes.
    async fn pause(
        &mut self,
        reporter: &Reporter,
        requests: usize,
        what: impl FnOnce() -> String,
    ) -> Result<()> {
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
        let pause = (waited / 8).clamp(PAUSES.0, PAUSES.1).max(PAUSE_A_REQUEST * requests as u32);
        tokio::select! {
            () = sleep(pause) => Ok(()),
            error = reporter.given_up() => Err(error),
        }
    }
}

pub(super) fn index_path(attempt: &Attempt, rank: usize) -> String {
    attempt.path(&format!("rank-{rank:05}.index"))
}

pub(super) fn encode_note(note: &impl Serialize) -> Result<Bytes> {
    let mut data = postcard::to_stdvec(note).map_err(unencodable)?;
    data.extend(Hash::of(&data).0.to_le_bytes());
    Ok(data.into())
}

pub(super) fn decode_note<T: DeserializeOwned>(data: &[u8]) -> Option<T> {
    postcard::from_bytes(checked_body(data)?).ok()
}

fn checked_body(data: &[u8]) -> Option<&[u8]> {
    let (body, hash) = data.split_last_chunk()?;
    (Hash::of(body).0.to_le_bytes() == *hash).then_some(body)
}

/// Ends `work` if the save must make way. The error travels as any other, so all ranks agree.
pub(super) async fn unless_overtaken<T>(
    reporter: &Reporter,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = reporter.saving.overtaken() => Err(Error::new(ErrorKind::Interrupted, OVERTAKEN)),
        result = work => result,
    }
}

pub(super) fn was_overtaken(error: &Error) -> bool {
    error.kind() == ErrorKind::Interrupted && error.to_string().ends_with(OVERTAKEN)
}
