//! Work on many threads, whose results the caller's thread takes.
//!
//! The threads are detached, so that an error never waits for a read that hangs. They end when
//! they find their channels closed.

use std::{num::NonZero, ops::Range, sync::Arc, thread};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use shardmill_store::{Error, ErrorKind, Hash, Result, block_on};
use tokio::sync::{mpsc, oneshot};

use crate::{
    Options,
    input::{JOB_BYTES, Job, Part, Reader},
    plan,
};

/// How far the reader runs ahead, in jobs of the usual size. This is what bounds memory.
const JOBS_A_THREAD: usize = 8;
/// So that a few threads keep busy while one of them has a book.
const SPARE_JOBS: usize = 16;
/// Each whole task has its own buffers, and leaves compressing to a pool of this many threads.
const MAX_TASKS_AT_ONCE: usize = 16;

/// What reading a task has shown.
pub(crate) struct Seen {
    /// Of its records.
    pub hash: Hash,
    /// If it is a range of lines, their numbers.
    pub rows: Option<Range<u64>>,
}

/// A place within a task, at which a piece of its work ends.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mark {
    jobs: u64,
    /// Of the records in those jobs.
    hash: Hash,
}

/// A task to read.
pub(crate) struct Reading {
    pub parts: Vec<Part>,
    /// The ends of the pieces that an earlier run has done.
    pub marks: Vec<Mark>,
    /// The stored bytes of a piece.
    pub piece_bytes: u64,
}

pub(crate) enum End {
    Piece(Mark),
    Task(Seen),
}

pub(crate) enum Event<T> {
    /// A job's result, and the bytes of its task up to its end.
    Job(T, u64),
    /// With how many of the earlier run's pieces proved unchanged, and were passed over.
    End(End, usize),
}

enum Slot<T> {
    Event(Result<Event<oneshot::Receiver<T>>>),
    /// Stands behind a job of several times the usual size, to hold the reader back.
    Weight,
}

pub(crate) fn threads(options: &Options) -> usize {
    let cores = || thread::available_parallelism().map_or(1, NonZero::get);
    options.threads.map_or_else(cores, usize::from).max(1)
}

pub(crate) fn read(
    reader: &mut Reader,
    mut task: Vec<Part>,
    submit: &mut dyn FnMut(Job, u64) -> Result<()>,
) -> Result<Seen> {
    reader.number(&mut task)?;
    let read = reader.read(&task, submit)?;
    let rows = plan::first_row(&mut task).and_then(|first| Some((*first)?..read.next_row?));
    Ok(Seen { hash: read.hash, rows })
}

impl Reading {
    /// A file that cannot be divided is read from its start, but only its new jobs are passed on.
    fn run(mut self, reader: &mut Reader, send: &dyn Fn(Event<Job>) -> Result<()>) -> Result<()> {
        let total: u64 = self.parts.iter().map(Part::bytes).sum();
        loop {
            let (mut jobs, mut proven, mut last_end, mut changed) = (0, 0, 0, false);
            let seen = read(reader, self.parts.clone(), &mut |job, position| {
                jobs += 1;
                let mark = Mark { jobs, hash: job.hash };
                if let Some(next) = self.marks.get(proven) {
                    changed |= next.jobs == jobs && *next != mark;
                    if changed {
                        return Err(stopped(()));
                    } else if *next == mark {
                        (proven, last_end) = (proven + 1, position);
                    }
                    return send(Event::Job(Job::default(), position));
                }
                send(Event::Job(job, position))?;
                if mark.hash != Hash::default()
                    && position.saturating_sub(last_end) >= self.piece_bytes
                    && total.saturating_sub(position) > self.piece_bytes / 2
                {
                    last_end = position;
                    send(Event::End(End::Piece(mark), proven))?;
                }
                Ok(())
            });
            if proven == self.marks.len() || (seen.is_err() && !changed) {
                return send(Event::End(End::Task(seen?), proven));
            }
            // The jobs since the last mark that holds were passed over, and are needed after all.
            self.marks.truncate(proven);
        }
    }
}

/// One thread reads task after task, many `work` on the jobs, and `take` gets the results in the
/// order of the input. No thread waits at a task's end.
pub(crate) fn in_order<T: Send + 'static>(
    (mut reader, tasks): (Reader, Vec<Reading>),
    threads: usize,
    work: impl Fn(Job) -> T + Send + Sync + 'static,
    mut take: impl FnMut(Event<T>) -> Result<()>,
) -> Result<()> {
    let (jobs, waiting) = crossbeam_channel::unbounded::<(Job, oneshot::Sender<T>)>();
    let (order, mut slots) = mpsc::channel(threads * JOBS_A_THREAD + SPARE_JOBS);
    let (work, mut left) = (Arc::new(work), tasks.len());
    for _ in 0..threads {
        let (waiting, work) = (waiting.clone(), Arc::clone(&work));
        start("shardmill-token", move || {
            for (job, result) in waiting.iter().filter(|(_, result)| !result.is_closed()) {
                drop(result.send(work(job)));
            }
        })?;
    }
    start("shardmill-read", move || {
        let put = |slot| order.blocking_send(slot).map_err(stopped);
        let send = |event: Event<Job>| match event {
            Event::Job(job, position) => {
                let ((result, later), weight) = (oneshot::channel(), job.bytes / JOB_BYTES);
                put(Slot::Event(Ok(Event::Job(later, position))))?;
                jobs.send((job, result)).map_err(stopped)?;
                (1..weight).try_for_each(|_| put(Slot::Weight))
            }
            Event::End(end, proven) => put(Slot::Event(Ok(Event::End(end, proven)))),
        };
        if let Err(error) = tasks.into_iter().try_for_each(|task| task.run(&mut reader, &send)) {
            drop(put(Slot::Event(Err(error))));
        }
    })?;
    drop(waiting);
    while left > 0 {
        let slot = block_on(async { slots.recv().await.ok_or_else(|| stopped(())) })?;
        let Slot::Event(event) = slot else { continue };
        take(match event? {
            Event::Job(later, position) => Event::Job(Later(later).wait()?, position),
            Event::End(end, proven) => {
                left -= usize::from(matches!(end, End::Task(_)));
                Event::End(end, proven)
            }
        })?;
    }
    Ok(())
}

/// Gives `take` the result of `work` on each of `tasks`, with that task's place, as they end.
pub(crate) fn side_by_side<T: Send + 'static, R: Send + 'static>(
    tasks: Vec<T>,
    threads: usize,
    work: impl Fn(T) -> Result<R> + Send + Sync + 'static,
    mut take: impl FnMut(usize, R),
) -> Result<()> {
    let (count, (done, mut results)) = (tasks.len(), mpsc::unbounded_channel());
    let shared = Arc::new((Mutex::new(tasks.into_iter().enumerate()), work));
    for _ in 0..threads.min(count).min(MAX_TASKS_AT_ONCE) {
        let (shared, done) = (Arc::clone(&shared), done.clone());
        start("shardmill-task", move || {
            let mut tasks = std::iter::from_fn(|| shared.0.lock().next());
            drop(tasks.try_for_each(|(place, task)| done.send((place, shared.1(task)))));
        })?;
    }
    drop(done);
    for _ in 0..count {
        let (place, result) = block_on(async { results.recv().await.ok_or_else(|| stopped(())) })?;
        take(place, result?);
    }
    Ok(())
}

/// A result that another thread is working on.
pub(crate) struct Later<T>(oneshot::Receiver<T>);

impl<T: Send + 'static> Later<T> {
    pub(crate) fn start(work: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let (result, later) = oneshot::channel();
        start("shardmill-task", move || drop(result.send(work())))?;
        Ok(Self(later))
    }

    pub(crate) fn wait(self) -> Result<T> {
        block_on(async { self.0.await.map_err(stopped) })
    }
}

fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).map_err(|error| Error::io("start", "a thread (try fewer --threads)", &error))
}

fn stopped<E>(_: E) -> Error {
    Error::new(ErrorKind::Interrupted, "a thread of the ingest stopped before its work was done")
}
