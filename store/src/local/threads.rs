//! Detached threads for system calls that may never return.
//!
//! Nothing ever joins them, so a sick mount cannot keep the process from exiting.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst},
};

use crossbeam_channel::{Receiver, Sender, unbounded};
use tokio::sync::oneshot;

use crate::runtime::{PerProcess, rethrow};

const MAX_THREADS: usize = 128;

type Job = Box<dyn FnOnce() + Send>;

struct Threads {
    jobs: (Sender<Job>, Receiver<Job>),
    count: AtomicUsize,
    /// Threads less the jobs that are queued or running.
    spare: AtomicIsize,
}

/// Starts `call` at once, on a new thread if all are busy. The future gives its result.
pub(crate) fn blocking<T, F>(call: F) -> impl Future<Output = T> + Send + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    static THREADS: PerProcess<Threads> = PerProcess::new();
    let threads = THREADS.get(|| Threads { jobs: unbounded(), count: 0.into(), spare: 0.into() });
    let (done, result) = oneshot::channel();
    let job = move || {
        let outcome = catch_unwind(AssertUnwindSafe(call));
        threads.spare.fetch_add(1, SeqCst);
        drop(done.send(outcome));
    };
    let one_more = |count| (count < MAX_THREADS).then_some(count + 1);
    if threads.spare.fetch_sub(1, SeqCst) <= 0
        && threads.count.fetch_update(SeqCst, SeqCst, one_more).is_ok()
    {
        let serve = || threads.jobs.1.iter().for_each(|job| job());
        if std::thread::Builder::new().name("shardmill-fs".into()).spawn(serve).is_ok() {
            threads.spare.fetch_add(1, SeqCst);
        } else if threads.count.fetch_sub(1, SeqCst) == 1 {
            // With no thread to be had at all, blocking the caller beats never answering.
            job();
            return rethrow(result);
        }
    }
    drop(threads.jobs.0.send(Box::new(job)));
    rethrow(result)
}
