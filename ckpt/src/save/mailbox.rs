//! How ranks hear from each other in the background: each leaves its index for rank 0, which
//! answers with the commit, or says why there is none.
//!
//! They meet only in the store here, so no collective can cross the trainer's own.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shardmill_store::{Error, ErrorKind, Optional, Result, sealed::MAX_BYTES};
use tokio::time::{Instant, sleep};

use super::{destination::Destination, saving::Saving};
use crate::{
    format::{Attempt, Index, Merger, listing, parse_checksummed, with_checksum},
    stores::{LogWriter, delete_all},
};

/// The file in which rank 0 says that an attempt will never commit.
const ABORTED: &str = "failed";
/// How long a rank whose files have vanished waits to hear the cause.
const CLEARING: Duration = Duration::from_secs(2);
pub(crate) const REQUESTS_IN_FLIGHT: usize = 128;
const FOLDERS_CLEARED_AT_ONCE: usize = 4;
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));
/// One poll in so many also looks for a deleted log or a later job.
const POLLS_TO_A_DOUBT: u64 = 8;
/// However many ranks wait, together they ask the store 4,000 times a second at most.
pub(crate) const PAUSE_A_REQUEST: Duration = Duration::from_micros(250);

/// Why an upload ends without a commit. It travels between the ranks, so that all end the same way.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Abort {
    Failed(Error),
    /// A job that is stopping has cancelled it for a newer save.
    Superseded,
}

impl From<Error> for Abort {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Ends `work` if the save must make way.
pub(super) async fn unless_cancelled<T>(
    saving: &Saving,
    work: impl Future<Output = Result<T>>,
) -> Result<T, Abort> {
    tokio::select! {
        biased;
        () = saving.cancelled() => Err(Abort::Superseded),
        result = work => Ok(result?),
    }
}

/// One rank's view of the folders of an attempt.
///
/// Rank 0 waits for the `timeout` without any further rank finishing, and the others twice that.
pub(super) struct Mailbox<'a> {
    pub to: &'a Destination,
    pub attempt: &'a Attempt,
}

impl Mailbox<'_> {
    /// Tells rank 0 what this rank wrote, or why it could not. It is for a rank's first word only:
    /// once an index has been sent, a commit may need the packs that an abort deletes.
    pub async fn publish(&self, index: Result<Index, Abort>) -> Result<(), Abort> {
        if index.is_err() {
            // On a full disk, this makes room for the message.
            let (attempt, rank) = (self.attempt, self.to.rank);
            drop(self.delete(&attempt.folder_of(rank), &attempt.pack_prefix(rank)).await);
        }
        if let Some(race) = self.to.race.get().filter(|_| index.is_ok()) {
            race.finished().await;
        }
        let path = self.attempt.index_path(self.to.rank);
        let sent = self.send(&path, &index).await;
        match index.and(sent.map_err(Abort::Failed)) {
            Err(Abort::Failed(error)) if error.kind() == ErrorKind::NotFound => {
                if let Some(cause) = self.await_abort().await {
                    return Err(cause);
                }
                // The message may have gone with the store, and rank 0 would wait for it in vain.
                drop(self.send(&path, &Err::<(), Abort>(error.clone().into())).await);
                Err(error.into())
            }
            result => result,
        }
    }

    /// Rank 0 clears a failed attempt, with the files that are being written, and then says why.
    async fn await_abort(&self) -> Option<Abort> {
        let listen = async {
            loop {
                if let Err(cause) = self.receive::<()>(&self.attempt.path(ABORTED)).await {
                    return cause;
                }
                sleep(CLEARING / 100).await;
            }
        };
        tokio::time::timeout(CLEARING, listen).await.ok()
    }

    /// On the other ranks, waits for rank 0's answer.
    pub async fn await_commit(&self, writer: &mut LogWriter, saving: &Saving) -> Result<(), Abort> {
        let (id, index) = (self.attempt.id(), self.attempt.index_path(self.to.rank));
        let mut poll = Poll::new(2 * self.to.options.timeout());
        let mut index_is_gone = false;
        loop {
            if poll.rounds.is_multiple_of(POLLS_TO_A_DOUBT) {
                writer.doubt();
            }
            let log = writer.refreshed().await?;
            if log.state().find(&id).is_some() {
                return Ok(log.sync().await?);
            }
            let outrun = self.attempt.is_outrun(log.state());
            self.receive::<()>(&self.attempt.path(ABORTED)).await?;
            if outrun {
                let message = "the run has gone on without it, or pruned it";
                return Err(Error::new(ErrorKind::Conflict, message).into());
            }
            // Rank 0 deletes the indexes after its commit, so the log has been read since the miss.
            if index_is_gone {
                let url = self.to.store.url(&index);
                let lost = Abort::Failed(Error::damaged(url, "it was deleted with its store"));
                let sent = self.send(&index, &Err::<(), _>(lost.clone())).await;
                if !sent.is_err_and(|error| error.kind() == ErrorKind::Exists) {
                    return Err(lost);
                }
            }
            index_is_gone =
                std::mem::take(&mut writer.reopened) && self.to.store.size(&index).await.is_err();
            // Each of them asks for the next entry and for the abort.
            poll.pause(saving, 2 * self.to.ranks, || "rank 0 has not committed it".into()).await?;
        }
    }

    /// On rank 0, merges all ranks' indexes, asking for each by name until it is there.
    pub async fn collect(
        &self,
        own: Index,
        writer: &mut LogWriter,
        saving: &Saving,
    ) -> Result<Merger, Abort> {
        let mut merger = Merger::default();
        merger.add(0, own)?;
        let mut missing: Vec<usize> = (1..self.to.ranks).collect();
        let mut poll = Poll::new(self.to.options.timeout());
        while !missing.is_empty() {
            let read = |rank| async move {
                let path = self.attempt.index_path(rank);
                let index = self.receive::<Index>(&path).await?;
                let checked = index.as_ref().map_or(Ok(()), Index::check);
                checked.map_err(|what| Error::damaged(self.to.store.url(&path), what))?;
                Ok::<_, Abort>((rank, index))
            };
            let mut indexes =
                stream::iter(std::mem::take(&mut missing)).map(read).buffered(REQUESTS_IN_FLIGHT);
            while let Some((rank, index)) = indexes.try_next().await? {
                match index {
                    Some(index) => merger.add(rank, index).map(|()| poll.start = Instant::now())?,
                    None => missing.push(rank),
                }
            }
            if !missing.is_empty() {
                let ranks = || Vec::from_iter(missing.iter().map(|rank| format!("rank {rank}")));
                let late = || format!("{} did not finish", listing(&ranks()));
                unless_cancelled(saving, poll.pause(saving, missing.len(), late)).await?;
                // A later job may have deleted the indexes.
                if poll.rounds.is_multiple_of(POLLS_TO_A_DOUBT) && poll.is_long() {
                    writer.check_is_not_fenced().await?;
                }
            }
        }
        saving.set_awaits_ranks(false);
        Ok(merger)
    }

    /// On rank 0, tells the other ranks that there will be no commit, and gives `abort` back.
    pub async fn announce(&self, abort: Abort) -> Abort {
        if self.to.ranks > 1 {
            // If this fails too, they hear at their next save, or reach their deadline.
            drop(self.send(&self.attempt.path(ABORTED), &Err::<(), _>(abort.clone())).await);
        }
        abort
    }

    /// Tells the other ranks that this one has no part to upload.
    pub async fn withdraw(&self, error: Error) {
        match self.to.rank {
            0 => drop(self.announce(error.into()).await),
            _ => drop(self.publish(Err(error.into())).await),
        }
    }

    /// Deletes all of the attempt's files.
    pub async fn clear(&self) -> Result<()> {
        let folders = stream::iter(Vec::from_iter(self.attempt.folders(self.to.ranks))).map(Ok);
        let clear = |folder: String| async move { self.delete(&folder, "").await };
        folders.try_for_each_concurrent(FOLDERS_CLEARED_AT_ONCE, clear).await
    }

    /// Deletes the files in `folder` whose paths start with `prefix`.
    async fn delete(&self, folder: &str, prefix: &str) -> Result<()> {
        let store = &*self.to.store;
        let paths = store.list(folder).await?.into_iter().map(|file| file.path);
        delete_all(store, paths.filter(|path| path.starts_with(prefix)).collect()).await
    }

    async fn send<T: Serialize>(&self, path: &str, message: &Result<T, Abort>) -> Result<()> {
        self.to.store.create(path, with_checksum(message)?).await
    }

    /// `None` if the message is not there yet, and the abort if it holds one.
    async fn receive<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Abort> {
        let data = self.to.store.read(path, 0..MAX_BYTES).await.optional()?;
        // Without hard links a file can be seen half written, so a bad one counts as not there.
        let message = data.and_then(|data| parse_checksummed::<Result<T, Abort>>(&data));
        let damaged = |error| Error::damaged(self.to.store.url(path), error);
        message.transpose().map_err(damaged)?.transpose()
    }
}

/// Pauses that grow with the time already waited, up to a deadline.
struct Poll {
    start: Instant,
    timeout: Duration,
    rounds: u64,
}

impl Poll {
    fn new(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout, rounds: 0 }
    }

    /// Whether one more request is nothing beside the time already waited.
    fn is_long(&self) -> bool {
        self.start.elapsed() > PAUSES.1
    }

    /// `requests` is how many a round of asking takes.
    async fn pause(
        &mut self,
        saving: &Saving,
        requests: usize,
        what: impl FnOnce() -> String,
    ) -> Result<()> {
        self.rounds += 1;
        saving.set_awaits_ranks(true);
        let waited = self.start.elapsed();
        if waited > self.timeout {
            let message =
                format!("{} within {:?}; all ranks must see the same store", what(), self.timeout);
            let hint = "if it is only slow, raise {timeout}";
            return Err(Error::new(ErrorKind::Unavailable, message).with_hint(hint));
        }
        let pause = (waited / 8).clamp(PAUSES.0, PAUSES.1).max(PAUSE_A_REQUEST * requests as u32);
        tokio::select! {
            () = sleep(pause) => Ok(()),
            error = saving.given_up() => Err(error),
        }
    }
}
