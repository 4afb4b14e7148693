//! How a job is controlled from outside: by signals, by files in the run's folder, by a newer job.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use shardmill_store::{Error, ErrorKind, Result, Store, block_on, spawn};
use tokio::task::JoinHandle;

use crate::ledger;

const STOP: &str = "STOP";
const SAVE: &str = "SAVE";
const PERIOD: Duration = Duration::from_secs(2);

static REQUEST: Mutex<Option<String>> = Mutex::new(None);
/// Unlike the request, it stays until the job has ended.
static IS_TOLD: AtomicBool = AtomicBool::new(false);

/// Asks the run in this process to save on all ranks and stop, for a reason such as `"SIGTERM"`.
pub fn request_stop(reason: &str) {
    REQUEST.lock().get_or_insert_with(|| reason.into());
    note_stop_signal();
}

/// Says that [`request_stop`] will follow, unless the process is stuck. A signal handler may call it.
pub fn note_stop_signal() {
    IS_TOLD.store(true, Relaxed);
}

pub(super) fn is_told_to_stop() -> bool {
    IS_TOLD.load(Relaxed)
}

pub(super) fn forget_stop() {
    clear(&IS_TOLD);
}

pub(super) fn requested_stop() -> Option<String> {
    REQUEST.lock().take()
}

/// What rank 0 has seen in the run's folder.
#[derive(Default)]
pub(super) struct Seen {
    stop: AtomicBool,
    save: AtomicBool,
    successor: AtomicBool,
    /// A `SAVE` file has been obeyed, and has not been seen to go.
    served: AtomicBool,
}

/// Rank 0's watch on the run's folder.
pub(super) struct ControlFiles {
    store: Arc<dyn Store>,
    job: Arc<AtomicU64>,
    seen: Arc<Seen>,
    task: JoinHandle<()>,
}

impl ControlFiles {
    /// Watches for the job whose number is in `job`. What has been `seen` holds until its next look.
    pub fn watch(store: &Arc<dyn Store>, job: &Arc<AtomicU64>, seen: Seen) -> Self {
        let (store, job, seen) = (Arc::clone(store), Arc::clone(job), Arc::new(seen));
        let own = (Arc::clone(&store), Arc::clone(&job), Arc::clone(&seen));
        let task = spawn(async move {
            let (store, job, seen) = own;
            loop {
                tokio::time::sleep(PERIOD).await;
                seen.look_for_files(&*store).await;
                seen.look_for_a_successor(&*store, &job).await;
            }
        });
        Self { store, job, seen, task }
    }

    /// Why to stop, if so. A job that has been replaced must not even save.
    pub fn stop(&self) -> Result<Option<String>> {
        if self.seen.successor.load(Relaxed) {
            let (location, next) = (self.store.location(), self.job.load(Relaxed) + 1);
            let message = format!("job {next} has taken over {location}, so this one ends unsaved");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let reason = || format!("the file {}; delete it to go on", self.store.url(STOP));
        Ok(self.seen.stop.load(Relaxed).then(reason))
    }

    pub fn save(&self) -> bool {
        self.seen.save.load(Relaxed) && !self.seen.served.load(Relaxed)
    }

    /// Tells whoever made the `SAVE` file that the save is durable, by deleting it.
    pub fn saved(&self) {
        self.seen.served.store(true, Relaxed);
        match block_on(self.store.delete(SAVE)) {
            // A look that is under way may still find it, and cause one more save.
            Ok(()) => [&self.seen.save, &self.seen.served].into_iter().for_each(clear),
            // The interrupt is raised by whoever has seen it, and the file stays.
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => log::warn!("the save is durable, but {error}"),
        }
    }
}

fn clear(flag: &AtomicBool) {
    flag.store(false, Relaxed);
}

impl Seen {
    pub async fn look_for_files(&self, store: &dyn Store) {
        // Unlike asking for a name, listing a folder makes NFS forget that the name was absent.
        if let Ok((files, _)) = store.children("").await {
            let has = |name| files.iter().any(|file| file.path == name);
            self.stop.store(has(STOP), Relaxed);
            self.save.store(has(SAVE), Relaxed);
            self.served.fetch_and(has(SAVE), Relaxed);
        }
    }

    pub async fn look_for_a_successor(&self, store: &dyn Store, job: &AtomicU64) {
        let own = job.load(Relaxed);
        // A job that begins in the background may have taken that number itself meanwhile.
        if store.size(&ledger::path(own + 1, ledger::JOB)).await.is_ok() && job.load(Relaxed) == own
        {
            self.successor.store(true, Relaxed);
        }
    }
}

impl Drop for ControlFiles {
    fn drop(&mut self) {
        self.task.abort();
    }
}
