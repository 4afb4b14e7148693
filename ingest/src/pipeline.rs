//! One thread reads, many work, and the caller takes the results in the order of the input.

use std::{num::NonZero, sync::Arc, thread};

use shardmill_store::{Error, ErrorKind, Hash, Result, block_on};
use tokio::sync::{mpsc, oneshot};

use crate::{
    Options,
    fields::Wanted,
    input::{JOB_BYTES, Job, Part, Reader},
};

/// How far the reader runs ahead, in jobs of the usual size. This is what bounds memory.
const JOBS_A_THREAD: usize = 8;
/// So that a few threads keep busy while one of them has a book.
const SPARE_JOBS: usize = 16;

enum Slot<T> {
    /// A job's result to come, and the bytes of input up to its end.
    Job(oneshot::Receiver<T>, u64),
    /// Stands behind a job of several times the usual size, to hold the reader back.
    Weight,
    End(Result<Hash>),
}

/// Gives `take` the result of `work` on each job, and returns the hash of all records.
///
/// The threads are detached, so that an error never waits for a read that hangs. They end when
/// they find their channels closed.
pub(crate) fn run<T: Send + 'static>(
    inputs: Vec<Part>,
    options: &Options,
    work: impl Fn(Job) -> T + Send + Sync + 'static,
    mut take: impl FnMut(T, u64) -> Result<()>,
) -> Result<Hash> {
    let cores = || thread::available_parallelism().map_or(1, NonZero::get);
    let threads = options.threads.map_or_else(cores, usize::from).max(1);
    let (jobs, waiting) = crossbeam_channel::unbounded::<(Job, oneshot::Sender<T>)>();
    let (order, mut slots) = mpsc::channel(threads * JOBS_A_THREAD + SPARE_JOBS);
    let work = Arc::new(work);
    for _ in 0..threads {
        let (waiting, work) = (waiting.clone(), Arc::clone(&work));
        start("shardmill-token", move || {
            for (job, result) in waiting.iter().filter(|(_, result)| !result.is_closed()) {
                drop(result.send(work(job)));
            }
        })?;
    }
    let mut reader = Reader::new(options, &Wanted::new(options, &[])?);
    start("shardmill-read", move || {
        let end = reader.read(&inputs, &mut |job, position| {
            let ((result, later), weight) = (oneshot::channel(), job.bytes / JOB_BYTES);
            order.blocking_send(Slot::Job(later, position)).map_err(stopped)?;
            jobs.send((job, result)).map_err(stopped)?;
            (1..weight).try_for_each(|_| order.blocking_send(Slot::Weight).map_err(stopped))
        });
        drop(order.blocking_send(Slot::End(end.map(|read| read.hash))));
    })?;
    drop(waiting);
    loop {
        match block_on(async { slots.recv().await.ok_or_else(|| stopped(())) })? {
            Slot::Job(later, position) => {
                take(block_on(async { later.await.map_err(stopped) })?, position)?;
            }
            Slot::Weight => {}
            Slot::End(result) => return result,
        }
    }
}

fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).map_err(|error| Error::io("start", "a thread (try fewer --threads)", &error))
}

fn stopped<E>(_: E) -> Error {
    Error::new(ErrorKind::Interrupted, "a thread of the ingest stopped before its work was done")
}
