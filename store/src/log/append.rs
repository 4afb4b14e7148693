//! Adding entries to a log, and the summaries that make it quick to open.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, future::try_join, stream};
use tokio::time::sleep;

use super::{
    Action, Entry, FOLDER, Kind, Log, Presence, Record, SUMMARY, State, entry_path, now,
    read_entry, reserve, summary_path, torn,
};
use crate::{
    Error, ErrorKind, Optional, RequestOptions, Result, Store,
    backing::Backing,
    create_unique,
    file::{check_size, retry_if_missing},
    layers::without_caches,
    put,
    sealed::Sealed,
    unique_id,
};

const ENTRIES_TO_A_SUMMARY: u64 = 100;
/// Entries that list this many files get a summary sooner, if that is half as large: every rank of
/// a job reads them, and each lists a file of every rank.
const FILES_TO_A_SUMMARY: usize = 10_000;
const SIZES_IN_FLIGHT: usize = 128;
/// How long the writer of a torn entry gets to finish it.
const TORN_GRACE: Duration = Duration::from_secs(1);
/// How often an append may lose its temporary file or meet a torn entry.
const SETBACKS: u32 = 8;
/// Some filesystems take a moment to reuse the room of a deleted file.
const RECLAIMING: Duration = Duration::from_millis(250);

impl Log {
    /// Makes the entries read so far durable. An entry can be read before its writer has synced
    /// it, so this comes before acknowledging, or deleting files for, someone else's.
    pub async fn sync(&self) -> Result<()> {
        if self.state.entries == 0 {
            return Ok(());
        }
        let last = entry_path(self.state.entries);
        retry_if_missing(&*self.store, |options| self.store.sync_opts(&last, options)).await
    }

    /// Appends the action that `decide` chooses, if any. Whenever another writer comes first,
    /// `decide` is asked again, so an entry is always chosen knowing all entries before it. If it
    /// chooses none, the entries that made one needless are durable when this returns.
    ///
    /// It fails on a store that [`check_writable`](crate::check_writable) refuses, and drops no
    /// commit unless the latest that its run would keep is really there.
    pub async fn append(
        &mut self,
        mut decide: impl FnMut(&State) -> Result<Option<Action>>,
    ) -> Result<()> {
        let store = Arc::clone(&self.store);
        self.catch_up().await?;
        let (mut setbacks, mut has_made_room) = (0, false);
        loop {
            let Some(action) = decide(&self.state)? else { return self.sync().await };
            let (number, time) = (self.state.entries + 1, now());
            self.state.check(&action, time).map_err(|e| e.context(store.location()))?;
            let backing = store.backing(RequestOptions::default()).await?;
            backing.check(store.location())?;
            let leads_to_room =
                matches!(action, Action::Drop { .. } | Action::Pin { until: Some(0), .. });
            if let Some(last) = self.recovered.clone() {
                setbacks += 1;
                if setbacks >= SETBACKS {
                    return Err(Error::damaged(store.url(&entry_path(last.number)), "it is torn"));
                }
                // Its writer may have died before it synced them, if the entry was another's.
                if let Action::Commit(commit) = &last.action {
                    let syncs = Vec::from_iter(commit.all_files().map(|it| store.sync(&it.path)));
                    stream::iter(syncs)
                        .buffer_unordered(SIZES_IN_FLIGHT)
                        .try_collect::<()>()
                        .await?;
                }
                self.replace_torn(&last, Some(&backing).filter(|_| leads_to_room)).await?;
                self.catch_up().await?;
                continue;
            }
            if let Action::Drop { ids } = &action
                && let Err(error) = self.confirm_what_stays(ids).await
            {
                // Another prune may have come first.
                self.refresh().await?;
                if self.state.entries < number {
                    return Err(error);
                }
                continue;
            }
            let leads_to_prunes = match &action {
                Action::Commit(commit) => commit.kind == Kind::Checkpoint,
                other => matches!(other, Action::Claim { .. }),
            };
            let entry = Entry { number, writer: unique_id(), time, action };
            let Err(error) = create_unique(&*store, &entry_path(number), entry.seal()?).await
            else {
                self.check_is_not_alone(number).await?;
                self.advance(Ok(entry))?;
                self.summarize().await;
                if leads_to_prunes {
                    self.keep_reserve().await;
                }
                return Ok(());
            };
            match error.kind() {
                ErrorKind::Exists => {
                    let winner = read_entry(&store, number, Presence::Shown).await;
                    // One wrong read hides its own entry from a create, but not from this read.
                    let is_own = winner.as_ref().is_ok_and(|winner| winner.writer == entry.writer);
                    if self.advance_unless_torn(winner).await? {
                        if is_own {
                            return self.sync().await;
                        }
                        self.refresh().await?;
                        continue;
                    }
                    let reserve = Some(&backing).filter(|_| leads_to_room);
                    self.replace_torn(&torn::stand_in(number, 0, None), reserve).await?;
                }
                // Whoever replaces a torn entry deletes the other writers' temporary files.
                ErrorKind::NotFound => {}
                ErrorKind::Refused if has_made_room => sleep(RECLAIMING).await,
                ErrorKind::Refused if leads_to_room && reserve::release(&backing).await => {
                    (self.has_reserve, has_made_room) = (false, true);
                }
                _ => return Err(error),
            }
            setbacks += 1;
            if setbacks >= SETBACKS {
                return Err(error);
            }
            self.catch_up().await?;
        }
    }

    /// Tries to put `entry` in the place of a torn one. On a full disk it deletes the `reserve`,
    /// for the next try.
    async fn replace_torn(&mut self, entry: &Entry, reserve: Option<&Backing>) -> Result<()> {
        sleep(TORN_GRACE).await;
        match (torn::replace(&self.store, entry).await, reserve) {
            (Err(error), Some(backing))
                if error.kind() == ErrorKind::Refused && reserve::release(backing).await =>
            {
                self.has_reserve = false;
                Ok(())
            }
            (replaced, _) => replaced,
        }
    }

    /// Sets aside the room that a drop needs on a full disk, if it can. A claim and a checkpoint's
    /// commit do so too.
    pub async fn keep_reserve(&mut self) {
        if !self.has_reserve
            && let Ok(backing) = self.store.backing(RequestOptions::default()).await
        {
            self.has_reserve = reserve::keep(&backing).await;
        }
    }

    /// [`Self::refresh`], for a writer: appending to a log that was deleted would acknowledge what
    /// nobody can find.
    async fn catch_up(&mut self) -> Result<()> {
        let (store, known) = (Arc::clone(&self.store), self.state.entries);
        let is_there = async {
            if known == 0 {
                return Ok(());
            }
            let last = entry_path(known);
            let size = retry_if_missing(&*store, |options| store.size_opts(&last, options)).await;
            let vanished = || Error::damaged(store.url(&last), "it has vanished");
            size.optional()?.map(drop).ok_or_else(vanished)
        };
        try_join(is_there, self.refresh()).await.map(drop)
    }

    /// Fails unless each run that loses any of `ids` has its latest remaining commit in the store.
    async fn confirm_what_stays(&self, ids: &[String]) -> Result<()> {
        let ids: HashSet<_> = ids.iter().collect();
        let goes = |record: &&Record| ids.contains(&record.commit.id);
        let runs: BTreeSet<_> =
            self.state.commits.iter().filter(goes).map(|r| &r.commit.run).collect();
        for run in runs {
            let Some(stays) = self.state.live(run).rfind(|record| !goes(record)) else { continue };
            confirm(&self.store, stays).await.map_err(|error| {
                error.context(format!("nothing is pruned, as {} is not confirmed", stays.commit.id))
            })?;
        }
        Ok(())
    }

    /// Fails if the log was deleted just before entry `number` was created, and takes that entry
    /// back: it names files that are gone, and would leave a new log with a gap.
    async fn check_is_not_alone(&self, number: u64) -> Result<()> {
        let (own, before) = (entry_path(number), entry_path(number - 1));
        let gone = |error: Error| error.kind() == ErrorKind::NotFound;
        if number > 1
            && self.store.size(&before).await.is_err_and(gone)
            && let Ok([only]) = self.store.list(FOLDER).await.as_deref()
            && only.path == own
        {
            self.store.delete(&own).await?;
            return Err(Error::damaged(self.store.url(&before), "it has vanished"));
        }
        Ok(())
    }

    /// A summary would hide an unreadable entry, even once it is restored, so none is written then.
    async fn summarize(&mut self) {
        let (store, State { entries, commits, unreadable, .. }) = (&*self.store, &self.state);
        let held = || commits.iter().map(|r| r.commit.all_files().count()).sum::<usize>();
        let is_due = entries.is_multiple_of(ENTRIES_TO_A_SUMMARY)
            || self.listed >= FILES_TO_A_SUMMARY && self.listed >= 2 * held();
        if !is_due || !unreadable.is_empty() {
            return;
        }
        self.listed = 0;
        let write = async {
            let own = summary_path(*entries);
            put(store, &own, self.state.seal()?).await?;
            let mut older = store.list(FOLDER).await?;
            older.retain(|file| file.path.ends_with(SUMMARY) && file.path < own);
            // One stays, for readers that listed the log before this one.
            older.pop();
            for stale in older {
                store.delete(&stale.path).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = write.await {
            ::log::warn!("the log will open more slowly: {error}");
        }
    }
}

/// Asks the store, past the caches, for a commit's entry and for the size of each of its files.
async fn confirm(store: &Arc<dyn Store>, Record { number, commit, .. }: &Record) -> Result<()> {
    let entry = async {
        match read_entry(&without_caches(store), *number, Presence::Unknown).await.optional()? {
            Some(Entry { action: Action::Commit(found), .. }) if found.id == commit.id => Ok(()),
            _ => {
                Err(Error::damaged(store.url(&entry_path(*number)), "it has been replaced or lost"))
            }
        }
    };
    let sizes = Vec::from_iter(commit.all_files().map(|file| check_size(&**store, file)));
    let sizes = stream::iter(sizes).buffer_unordered(SIZES_IN_FLIGHT).try_collect::<()>();
    try_join(entry, sizes).await.map(drop)
}
