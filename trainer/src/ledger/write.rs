//! Rank 0's writing of the ledger. The training thread only adds to a buffer.

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardmill_store::{
    Bytes, ErrorKind, Result, Store, block_on, compute, put, sealed::Sealed, spawn,
};
use tokio::{sync::Notify, task::JoinHandle, time};

use super::{
    Detail, Details, FAILURE, Failure, Happened, JOB, Job, Note, RANKS, RankTotal, Row, STEPS,
    Segment, State, now, path, segment_path,
};

/// A segment is written this often even without a step, as a sign of life.
const PERIOD: Duration = Duration::from_secs(10);
/// This many segments are joined into one file, so that a long run has few.
const MERGED: u64 = 100;
/// The most figures of single ranks and rows that wait for a store, or are merged.
const MAX_DETAILS: usize = 1 << 21;
/// How long the end of a job waits for its record.
const LAST_WORDS: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Part {
    segment: Segment,
    details: Details,
    /// The ranks and rows in `details`.
    size: usize,
}

impl Part {
    fn append(&mut self, Self { segment, details, size }: Self) {
        let own = &mut self.segment;
        own.first = if own.steps.is_empty() { segment.first } else { own.first };
        own.steps.extend(segment.steps);
        own.notes.extend(segment.notes);
        RankTotal::add_all(&mut own.ranks, &segment.ranks);
        (own.sources, own.standing) = (segment.sources, segment.standing);
        self.details.steps.extend(details.steps);
        self.size += size;
    }
}

struct Shared {
    store: Arc<dyn Store>,
    number: u64,
    job: Bytes,
    open: Mutex<Part>,
    wake: Notify,
}

pub(crate) struct Writer {
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

impl Writer {
    /// Takes the first free number from `number` on. An earlier job that still runs then stops.
    pub fn begin(store: &Arc<dyn Store>, mut number: u64, job: &Job) -> Result<Self> {
        let sealed = job.seal()?;
        while let Err(error) = block_on(store.create(&path(number, JOB), sealed.clone())) {
            if error.kind() != ErrorKind::Exists {
                return Err(error);
            }
            // A create can take effect and report failure.
            if block_on(store.read(&path(number, JOB), 0..sealed.len() as u64))? == sealed {
                break;
            }
            number += 1;
        }
        let segment = Segment { standing: job.standing.clone(), ..Segment::default() };
        let open = Mutex::new(Part { segment, ..Part::default() });
        let (store, wake) = (Arc::clone(store), Notify::new());
        let shared = Arc::new(Shared { store, number, job: sealed, open, wake });
        Ok(Self { task: spawn(Arc::clone(&shared).run()), shared })
    }

    pub fn number(&self) -> u64 {
        self.shared.number
    }

    pub fn step(&self, row: Row, mut detail: Detail) {
        let Part { segment, details, size } = &mut *self.shared.open.lock();
        detail.after = segment.first + segment.steps.len() as u64;
        segment.steps.push(row);
        segment.standing.step = row.step;
        segment.ranks.resize(detail.ranks.len(), RankTotal::default());
        for (total, rank) in segment.ranks.iter_mut().zip(&detail.ranks) {
            total.add(&RankTotal { steps: 1, own: rank.own, times: rank.times });
        }
        if *size < MAX_DETAILS {
            *size += detail.ranks.len() + detail.rows.len();
            details.steps.push(detail);
        }
    }

    pub fn note(&self, what: Happened) {
        let segment = &mut self.shared.open.lock().segment;
        let after = segment.first + segment.steps.len() as u64;
        segment.notes.push(Note { after, time: now(), what });
    }

    /// Changes what every segment repeats: the standing and the sources.
    pub fn update(&self, change: impl FnOnce(&mut Segment)) {
        change(&mut self.shared.open.lock().segment);
    }

    /// Has what there is written at once. It does not wait.
    pub fn flush(&self) {
        self.shared.wake.notify_one();
    }

    /// Writes the last segment.
    pub fn close(mut self, state: State, reason: Option<String>) {
        self.update(|segment| (segment.standing.state, segment.standing.reason) = (state, reason));
        self.flush();
        let ended = block_on(async { Ok(time::timeout(LAST_WORDS, &mut self.task).await.is_ok()) });
        if ended == Ok(false) {
            let location = self.shared.store.location();
            log::warn!("{location} does not answer, so its ledger lacks the end of this job");
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Shared {
    async fn run(self: Arc<Self>) {
        let (mut merged, mut range) = (Part::default(), 0..0);
        loop {
            drop(time::timeout(PERIOD, self.wake.notified()).await);
            let part = self.take();
            let is_last = part.segment.standing.state != State::Running;
            let (part, written) = self.write(range.end..range.end + 1, part).await;
            range.end += 1;
            merged.append(part);
            let is_full = range.end - range.start == MERGED || merged.size >= MAX_DETAILS;
            // The run's folder may have been deleted under a job that has mirrors.
            if written && (is_last || is_full) && self.lacks_its_job().await {
                drop(self.store.create(&path(self.number, JOB), self.job.clone()).await);
            }
            if is_last {
                return;
            }
            if is_full {
                self.merge(range.clone(), std::mem::take(&mut merged)).await;
                range.start = range.end;
            }
        }
    }

    async fn lacks_its_job(&self) -> bool {
        let size = self.store.size(&path(self.number, JOB)).await;
        size.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    fn take(&self) -> Part {
        let mut open = self.open.lock();
        open.segment.standing.time = now();
        let Segment { first, steps, sources, standing, .. } = &open.segment;
        let (first, sources, standing) =
            (first + steps.len() as u64, sources.clone(), standing.clone());
        let segment = Segment { first, sources, standing, ..Segment::default() };
        std::mem::replace(&mut *open, Part { segment, ..Part::default() })
    }

    async fn merge(&self, range: Range<u64>, part: Part) {
        if range.end - range.start == 1 || !self.write(range.clone(), part).await.1 {
            return;
        }
        for single in range {
            for kind in [STEPS, RANKS] {
                let path = segment_path(self.number, &(single..single + 1), kind);
                drop(self.store.delete(&path).await);
            }
        }
    }

    /// Tries until it works or the job has ended, and says which.
    async fn write(&self, range: Range<u64>, part: Part) -> (Part, bool) {
        let (part, details, segment) = compute(move || {
            let details = (!part.details.steps.is_empty()).then(|| part.details.seal());
            let segment = part.segment.seal();
            (part, details, segment)
        })
        .await;
        let once = async || {
            let put = async |kind, data: &Result<Bytes>| {
                put(&*self.store, &segment_path(self.number, &range, kind), data.clone()?).await
            };
            if let Some(details) = &details {
                put(RANKS, details).await?;
            }
            put(STEPS, &segment).await
        };
        let mut warned = false;
        while let Err(error) = once().await {
            if !std::mem::replace(&mut warned, true) {
                log::warn!("the ledger is behind: {error}");
            }
            if self.open.lock().segment.standing.state != State::Running {
                return (part, false);
            }
            time::sleep(Duration::from_secs(2)).await;
        }
        (part, true)
    }
}

/// Any rank may do this, and the first one's reason stands. It gives up within seconds.
pub(crate) async fn record_failure(store: &dyn Store, job: u64, reason: String) {
    if let Ok(sealed) = (Failure { reason }).seal() {
        drop(
            time::timeout(Duration::from_secs(5), store.create(&path(job, FAILURE), sealed)).await,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::{Item, Ledger, folder};

    #[test]
    fn many_segments_become_few_files_with_the_same_steps_and_notes() {
        let (_folder, store) = shardmill_testkit::scratch();
        let writer = Writer::begin(&store, 1, &Job::default()).unwrap();
        for step in 0..MERGED + 2 {
            let detail = Detail { rows: vec![Some(step as f32)], ..Detail::default() };
            writer.step(Row { step, ..Row::default() }, detail);
            writer.note(Happened::Spike { step, loss: None, usual: None });
            writer.flush();
            while !writer.shared.open.lock().segment.notes.is_empty() {
                std::thread::yield_now();
            }
        }
        writer.close(State::Finished, None);
        assert!(block_on(store.list(&folder(1))).unwrap().len() < 20);

        let ledger = Ledger::read(store.location()).unwrap();
        let step = |item| match item {
            Item::Step(_, row) => row.step * 2,
            Item::Note(Note { what: Happened::Spike { step, .. }, .. }) => step * 2 + 1,
            Item::Note(_) => u64::MAX,
        };
        assert!(ledger.jobs[0].items().map(step).eq(0..2 * (MERGED + 2)));
        let details = ledger.details(&ledger.jobs[0], MERGED - 1..MERGED + 1).unwrap();
        assert!(details.iter().map(|it| it.rows[0]).eq([Some(99.0), Some(100.0)]));
    }

    #[test]
    fn two_jobs_that_start_at_once_get_numbers_of_their_own() {
        let (_folder, store) = shardmill_testkit::scratch();
        let begin = |began| Writer::begin(&store, 1, &Job { began, ..Job::default() }).unwrap();
        assert_eq!([1, 2].map(|began| begin(began).number()), [1, 2]);
    }
}
