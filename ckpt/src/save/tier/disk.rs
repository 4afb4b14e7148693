//! The folders in a `local_dir`, which any number of ranks, runs and stores may share.
//!
//! ```text
//! shardmill-spool/PLACE-OWNER/lock         locked for as long as its checkpointer lives
//!                            /COUNTER/     one save: its tiles, then its part, then `durable`
//! ```

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use shardmill_store::{
    Bytes, Engine, Error, ErrorKind, Listed, Local, Lock, Result, Store, checksum,
    open_with_timeout, put, sealed::MAX_BYTES, twice, unique_id,
};

use super::part::{PART, Part};
use crate::prune::delete_all;

const ROOT: &str = "shardmill-spool";
const DURABLE: &str = "durable";
/// A local disk that makes no progress for this long has failed.
const DEADLINE: Duration = Duration::from_secs(30);
/// What another run has left is kept this long for its restart.
const FORSAKEN_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
/// A twentieth of the disk is left to others, or this much of a large one.
const MOST_RESERVED: u64 = 8 << 30;

pub(super) struct Disk {
    pub store: Arc<dyn Store>,
    local: Local,
    /// How the folders of this store and run begin.
    place: String,
    pub own: String,
}

/// One checkpointer's folder.
#[derive(Default)]
pub(super) struct Owner {
    /// Whether it saved to the same store and run as this one does.
    pub same_place: bool,
    pub alive: bool,
    /// By their folders.
    pub saves: BTreeMap<String, Marks>,
    changed: Option<SystemTime>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Marks {
    pub whole: bool,
    /// Its part is in a version that this release does not read.
    pub foreign: bool,
    pub durable: bool,
}

impl Disk {
    pub(super) fn new(folder: &str, remote: &dyn Store, run: &str) -> Result<Self> {
        let url = remote.url(run);
        // The same relative path is another store in another working directory.
        let full = std::path::absolute(&url).ok().filter(|_| !url.contains("://"));
        let url = full.map_or(url, |full| full.to_string_lossy().into());
        let place = format!("{ROOT}/{:016x}-", checksum(0, url.as_bytes()));
        Ok(Self {
            store: open_with_timeout(folder, Some(DEADLINE.as_secs_f64()))?,
            local: Local::new(folder, Engine::Auto)?,
            own: format!("{place}{}", unique_id()),
            place,
        })
    }

    /// Where this checkpointer keeps a save.
    pub(super) fn folder(&self, counter: u64) -> String {
        format!("{}/{counter}", self.own)
    }

    pub(super) async fn lock(&self) -> Result<Lock> {
        self.in_time(self.local.lock(&lock_of(&self.own))).await
    }

    /// Fails unless the disk can spare `bytes`. The lock must be held.
    pub(super) async fn check_room(&self, bytes: u64) -> Result<()> {
        let (free, all) = self.in_time(self.local.room(&lock_of(&self.own))).await?;
        let needed = bytes + (all / 20).min(MOST_RESERVED);
        if free < needed {
            let (folder, free, needed) = (self.store.location(), free >> 20, needed >> 20);
            let message = format!("{folder} has {free} MiB free, of the {needed} that it needs");
            return Err(Error::new(ErrorKind::Refused, message));
        }
        Ok(())
    }

    /// Other ranks fill the disk too, so the room is checked for each file.
    pub(super) async fn write(&self, path: &str, blocks: Vec<Bytes>) -> Result<()> {
        let size = blocks.iter().map(|block| block.len() as u64).sum();
        self.check_room(size).await?;
        let mut writer = self.store.write(path, size).await?;
        for block in blocks {
            writer.append(block).await?;
        }
        writer.finish().await
    }

    pub(super) async fn read_part(&self, folder: &str) -> Result<Part> {
        let path = format!("{folder}/{PART}");
        let read = || async {
            Part::parse(&self.store.read(&path, 0..MAX_BYTES).await?, &self.store.url(&path))
        };
        twice(read).await
    }

    /// The log says the same, but not to other runs, and not once the store has been emptied.
    pub(super) async fn mark_durable(&self, folder: &str) -> Result<()> {
        put(&*self.store, &format!("{folder}/{DURABLE}"), Bytes::new()).await.map(drop)
    }

    /// Deletes a save. Its part goes first, so that what a crash leaves is not taken for whole.
    pub(super) async fn remove(&self, folder: &str) -> Result<()> {
        let paths = self.store.list(folder).await?.into_iter().map(|file| file.path);
        let (parts, rest) = paths.partition(|path| path.ends_with(PART));
        delete_all(&*self.store, parts).await?;
        delete_all(&*self.store, rest).await
    }

    /// All checkpointers' folders, by their paths.
    pub(super) async fn survey(&self) -> Result<BTreeMap<String, Owner>> {
        let mut owners: BTreeMap<String, Owner> = BTreeMap::new();
        for Listed { path, modified, .. } in self.store.list(ROOT).await? {
            let (name, save) = match path.split('/').collect::<Vec<_>>()[..] {
                [_, name, _] => (name, None),
                [_, name, counter, file] => (name, Some((counter, file))),
                _ => continue,
            };
            let owner = owners.entry(format!("{ROOT}/{name}")).or_default();
            owner.changed = owner.changed.max(Some(modified));
            if let Some((counter, file)) = save {
                let marks = owner.saves.entry(format!("{ROOT}/{name}/{counter}")).or_default();
                // A part of any version, so that releases can share a disk too.
                marks.whole |= file.starts_with("part-");
                marks.foreign |= file.starts_with("part-") && file != PART;
                marks.durable |= file == DURABLE;
            }
        }
        for (path, owner) in &mut owners {
            owner.same_place = path.starts_with(&self.place);
            // A lock that cannot be tried, such as another user's, may well be held.
            let locked = self.in_time(self.local.is_locked(&lock_of(path))).await;
            owner.alive = locked.unwrap_or(true);
        }
        Ok(owners)
    }

    /// Deletes what dead checkpointers have left and no restart can use, and with `pressed`, also
    /// their copies of durable saves. This run has gone on without anything that it left.
    pub(super) async fn sweep(&self, pressed: bool) -> Result<()> {
        for (path, owner) in self.survey().await?.iter().filter(|(_, owner)| !owner.alive) {
            let age = owner.changed.and_then(|time| time.elapsed().ok()).unwrap_or_default();
            // A lock's file is there a moment before it is locked.
            if owner.saves.is_empty() && age < DEADLINE {
                continue;
            }
            let useless = |marks: &Marks| {
                owner.same_place || age > FORSAKEN_AFTER || !marks.whole || marks.durable && pressed
            };
            let clear = async {
                for (folder, _) in owner.saves.iter().filter(|(_, marks)| useless(marks)) {
                    self.remove(folder).await?;
                }
                if owner.saves.values().all(useless) {
                    self.store.delete(&lock_of(path)).await?;
                }
                Ok::<_, Error>(())
            };
            match clear.await {
                // It is another user's.
                Err(error) if error.kind() == ErrorKind::Refused => {}
                result => result?,
            }
        }
        Ok(())
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(DEADLINE, call).await.unwrap_or_else(|_| {
            let message = format!("{} gave no answer in {DEADLINE:?}", self.store.location());
            Err(Error::new(ErrorKind::Unavailable, message))
        })
    }
}

fn lock_of(owner: &str) -> String {
    format!("{owner}/lock")
}
