//! The one wrapper that gives calls a deadline, repeats them and counts them.
//!
//! `docs/storage.md` describes it from outside.

mod attempt;
mod hedging;
mod link;
mod patience;
mod race;
mod slots;
mod terms;
mod writer;

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use self::{attempt::Attempt, patience::Warnings, race::Call, terms::Terms};
use self::{
    hedging::Hedging,
    link::{LARGEST_PIECE, Link, Room},
    patience::Contact,
    slots::Slots,
    writer::Guarded,
};
pub use self::{
    patience::DEFAULT_TIMEOUT,
    terms::{Priority, with_priority, with_timeout},
};
use crate::{
    Error, ErrorKind, Listed, OperationStats, Result, Store, StoreStats, Writer,
    reread::until_found, runtime::PerProcess, stats::Operation,
};

/// A store whose calls have deadlines, and are retried, hedged and counted.
///
/// All its waiting is on tokio's clock. Of several, one inside another, the outermost acts alone.
pub struct Retrying {
    inner: Arc<dyn Store>,
    timeout: Duration,
    seed: Option<u64>,
    answered: Arc<AtomicBool>,
    /// A forked child may inherit a held lock, and calls that will never end.
    guard: PerProcess<Arc<Guard>>,
}

/// What the calls to one store have in common.
#[derive(Default)]
struct Guard {
    contact: Contact,
    hedging: Hedging,
    slots: Slots,
    random: Mutex<fastrand::Rng>,
    stats: Mutex<StoreStats>,
    warnings: Warnings,
}

/// A store's guard, with the terms of one call.
#[derive(Clone)]
pub(crate) struct Caller {
    guard: Arc<Guard>,
    priority: Priority,
    timeout: Duration,
    keep: bool,
    impatient: bool,
    reread: bool,
}

impl Retrying {
    /// Wraps `store`, with a timeout of [`DEFAULT_TIMEOUT`].
    pub fn new(store: Arc<dyn Store>) -> Self {
        let (answered, guard) = (Arc::default(), PerProcess::new());
        Self { inner: store, timeout: DEFAULT_TIMEOUT, seed: None, answered, guard }
    }

    /// Sets how long a call may go without progress.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        let timeout = timeout.clamp(Duration::from_millis(1), Duration::from_secs(1_000_000_000));
        Self { timeout, ..self }
    }

    /// Seeds the jitter of its pauses, so that a run of faults can be replayed.
    #[must_use]
    #[doc(hidden)]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// A location that has answered another handle is not mistyped, and is worth waiting for.
    pub(crate) fn remembering(self) -> Self {
        static ANSWERED: PerProcess<Mutex<HashMap<String, Arc<AtomicBool>>>> = PerProcess::new();
        let mut known = ANSWERED.get(Mutex::default).lock();
        let answered = Arc::clone(known.entry(self.location().into()).or_default());
        Self { answered, ..self }
    }

    fn guard(&self) -> &Arc<Guard> {
        self.guard.get(|| {
            // Ranks that were forked from one process must not pause in step.
            let seed = self.seed.unwrap_or_else(|| uuid::Uuid::new_v4().as_u64_pair().0);
            Arc::new(Guard {
                contact: Contact::new(Arc::clone(&self.answered)),
                random: Mutex::new(fastrand::Rng::with_seed(seed)),
                ..Guard::default()
            })
        })
    }

    /// `None` inside another guard's attempt.
    fn caller(&self) -> Option<Caller> {
        (!Attempt::is_under_way()).then(|| Caller::new(Arc::clone(self.guard()), self.timeout))
    }

    async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        (operation, path, bytes): (Operation, &str, u64),
        mut start: impl FnMut() -> F,
    ) -> Result<T> {
        let Some(caller) = self.caller() else { return start().await };
        caller.call(Call { operation, url: &|| self.url(path), bytes }, start).await
    }
}

/// Guards one question about `path`, which is in no store.
pub(crate) async fn alone<T, F: Future<Output = Result<T>>>(
    path: &str,
    seconds: Option<f64>,
    start: impl FnMut() -> F,
) -> Result<T> {
    let caller = Caller::new(Arc::default(), seconds.map_or(Ok(DEFAULT_TIMEOUT), terms::timeout)?);
    caller.call(Call { operation: Operation::Size, url: &|| path.into(), bytes: 0 }, start).await
}

impl Caller {
    fn new(guard: Arc<Guard>, timeout: Duration) -> Self {
        let Terms { priority, timeout: given, keep, impatient, reread } = Terms::current();
        let (priority, timeout) = (priority.unwrap_or_default(), given.unwrap_or(timeout));
        Self { guard, priority, timeout, keep, impatient: impatient || keep, reread }
    }

    fn standalone() -> Self {
        Self::new(Arc::default(), DEFAULT_TIMEOUT)
    }

    /// Waits until `bytes` may go onto the link. This is no part of any deadline.
    async fn room(&self, bytes: u64) -> Option<Room> {
        // A far longer read asks for a whole file, which is usually a small one.
        if self.priority != Priority::Background || !(1..=2 * LARGEST_PIECE).contains(&bytes) {
            return None;
        }
        Some(Link::shared().admit(bytes).await)
    }

    fn count(&self, operation: Operation, change: impl FnOnce(&mut OperationStats)) {
        change(self.guard.stats.lock().of(operation));
    }

    fn finished(&self, operation: Operation, began: Instant, bytes: u64, error: Option<&Error>) {
        self.count(operation, |counts| {
            counts.calls += 1;
            counts.latency.record(began.elapsed());
            match error.map(Error::kind) {
                None => counts.bytes += bytes,
                Some(ErrorKind::NotFound | ErrorKind::Exists) => {}
                Some(_) => counts.failures += 1,
            }
        });
    }
}

#[async_trait]
impl Store for Retrying {
    fn location(&self) -> &str {
        self.inner.location()
    }

    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        let Some(caller) = self.caller() else { return self.inner.read(path, range).await };
        let _reading = (caller.priority == Priority::Urgent).then(|| Link::shared().reading());
        let bytes = range.end.saturating_sub(range.start);
        let call = Call { operation: Operation::Read, url: &|| self.url(path), bytes };
        let result = caller.call(call, || self.inner.read(path, range.clone())).await;
        let mut stats = caller.guard.stats.lock();
        stats.read.bytes += result.as_ref().map_or(0, |data| data.len() as u64);
        stats.rereads += u64::from(caller.reread);
        result
    }

    async fn size(&self, path: &str) -> Result<u64> {
        self.call((Operation::Size, path, 0), || self.inner.size(path)).await
    }

    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>> {
        match self.caller() {
            Some(caller) => Guarded::open(&self.inner, caller, path, expected).await,
            None => self.inner.write(path, expected).await,
        }
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        let (len, mut attempts) = (data.len() as u64, 0);
        let start = || {
            attempts += 1;
            self.inner.create(path, data.clone())
        };
        let result = self.call((Operation::Create, path, len), start).await;
        if attempts > 1 && matches!(&result, Err(error) if error.kind() == ErrorKind::Exists) {
            let found = until_found(|| self.read(path, 0..len + 1)).await;
            // It exists, so an answer that it does not came from a cache.
            let stale = |error: Error| match error.kind() {
                ErrorKind::NotFound => Error::new(ErrorKind::Unavailable, error.to_string()),
                _ => error,
            };
            if found.map_err(stale)? == data {
                // An earlier attempt took effect but reported failure, perhaps of its sync. The
                // name is ours, so writing the same bytes over it is safe, and makes them durable.
                return crate::put(self, path, data).await.map(drop);
            }
        }
        result
    }

    async fn sync(&self, path: &str) -> Result<()> {
        self.call((Operation::Write, path, 0), || self.inner.sync(path)).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.call((Operation::List, folder, 0), || self.inner.list(folder)).await
    }

    async fn children(&self, folder: &str) -> Result<(Vec<Listed>, Vec<String>)> {
        self.call((Operation::List, folder, 0), || self.inner.children(folder)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.call((Operation::Delete, path, 0), || self.inner.delete(path)).await
    }

    fn stats(&self) -> StoreStats {
        let guard = self.guard();
        let mut stats = guard.stats.lock().clone();
        (stats.in_flight, stats.concurrency) = guard.slots.usage();
        stats
    }
}
