//! Work on many threads, whose results are taken in order.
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
/// A reader of gzip keeps about seven threads busy. There are more readers than that needs, so that
/// the few dozen tasks of a middling input all run at once.
const THREADS_A_READER: usize = 2;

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
    /// Among the tasks of all readers.
    pub place: usize,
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
    /// The task at this place comes next.
    Start(usize),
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

/// How many tasks are read at once. Unpacking xz or bzip2 is more work than tokenizing the text.
pub(crate) fn readers<'a>(threads: usize, mut parts: impl Iterator<Item = &'a Part>) -> usize {
    match parts.any(Part::is_slow_to_unpack) {
        true => threads,
        false => threads.div_ceil(THREADS_A_READER),
    }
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
        send(Event::Start(self.place))?;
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

/// The threads that work on the jobs of all readers.
pub(crate) struct Workers<T>(crossbeam_channel::Sender<(Job, oneshot::Sender<T>)>);

impl<T: Send + 'static> Workers<T> {
    pub(crate) fn start(
        threads: usize,
        work: impl Fn(Job) -> T + Send + Sync + 'static,
    ) -> Result<Self> {
        let (jobs, waiting) = crossbeam_channel::unbounded::<(Job, oneshot::Sender<T>)>();
        let work = Arc::new(work);
        for _ in 0..threads {
            let (waiting, work) = (waiting.clone(), Arc::clone(&work));
            start("shardmill-token", move || {
                for (job, result) in waiting.iter().filter(|(_, result)| !result.is_closed()) {
                    drop(result.send(work(job)));
                }
            })?;
        }
        Ok(Self(jobs))
    }

    /// Starts a thread that reads task after task, far enough ahead to keep `threads` busy. No
    /// thread waits at a task's end.
    pub(crate) fn read(
        &self,
        mut reader: Reader,
        mut tasks: impl Iterator<Item = Reading> + Send + 'static,
        threads: usize,
    ) -> Result<Results<T>> {
        let (order, slots) = mpsc::channel(threads * JOBS_A_THREAD + SPARE_JOBS);
        let jobs = self.0.clone();
        start("shardmill-read", move || {
            let put = |slot| order.blocking_send(slot).map_err(stopped);
            let send = |event: Event<Job>| match event {
                Event::Start(place) => put(Slot::Event(Ok(Event::Start(place)))),
                Event::Job(job, position) => {
                    let ((result, later), weight) = (oneshot::channel(), job.bytes / JOB_BYTES);
                    put(Slot::Event(Ok(Event::Job(later, position))))?;
                    jobs.send((job, result)).map_err(stopped)?;
                    (1..weight).try_for_each(|_| put(Slot::Weight))
                }
                Event::End(end, proven) => put(Slot::Event(Ok(Event::End(end, proven)))),
            };
            if let Err(error) = tasks.try_for_each(|task| task.run(&mut reader, &send)) {
                drop(put(Slot::Event(Err(error))));
            }
        })?;
        Ok(Results(slots))
    }
}

/// What became of one reader's jobs, in the order of the input.
pub(crate) struct Results<T>(mpsc::Receiver<Slot<T>>);

impl<T> Results<T> {
    pub(crate) async fn next(&mut self) -> Result<Option<Event<T>>> {
        while let Some(slot) = self.0.recv().await {
            let Slot::Event(event) = slot else { continue };
            return Ok(Some(match event? {
                Event::Start(place) => Event::Start(place),
                Event::Job(later, position) => Event::Job(later.await.map_err(stopped)?, position),
                Event::End(end, proven) => Event::End(end, proven),
            }));
        }
        Ok(None)
    }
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
    for _ in 0..threads.min(count) {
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

pub(crate) fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).map_err(|error| Error::io("start", "a thread (try fewer --threads)", &error))
}

pub(crate) fn stopped<E>(_: E) -> Error {
    Error::new(ErrorKind::Interrupted, "a thread of the ingest stopped before its work was done")
}
