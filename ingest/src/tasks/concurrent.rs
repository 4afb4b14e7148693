//! Tokenizes several tasks at once, so that no one thread limits a large machine.
//!
//! Each reader takes the next task that nobody has, and has a writer that puts its results in
//! order. All readers share the threads that tokenize. A task makes the same documents whichever
//! reader has it, and the failure that is reported is the first in the order of the input.

use std::{iter, sync::Arc};

use parking_lot::Mutex;
use shardmill_store::{Error, Hash, Result, block_on};
use tokio::sync::{mpsc, watch};

use super::{
    Receipt, Site, Stamp,
    output::{Output, Tokenized},
    reader,
    tokenize::Report,
    wanted,
};
use crate::{
    Counts, OnError, Step,
    input::Part,
    pipeline::{self, End, Event, Later, Reading, Results, Workers, stopped},
    plan,
    record::Reject,
    tokenizer::Tokenizer,
};

/// The bad records that each get a warning. The rejects file has them all.
const WARNINGS: usize = 20;

/// A task that is to be tokenized.
pub(super) struct Pending {
    pub parts: Vec<Part>,
    pub name: Hash,
    /// The pieces of it that an earlier run has done.
    pub earlier: Vec<Receipt>,
}

/// What a writer needs to know of a task.
struct Label {
    name: Hash,
    stamp: Stamp,
    bytes: u64,
    earlier: Mutex<Vec<Receipt>>,
}

/// From a writer to the calling thread.
enum Message {
    Progress(Progress),
    Done(usize, Box<Receipt>),
    Failed(usize, Failure),
}

/// What a writer has done since its last message.
#[derive(Default)]
struct Progress {
    jobs: usize,
    bytes: u64,
    counts: Counts,
    skipped: Vec<Reject>,
}

enum Failure {
    BadRecord(Reject),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Gives the receipts of `tasks`, in their order.
pub(super) fn run(
    site: &Site,
    tokenizer: &Arc<Tokenizer>,
    tasks: Vec<Pending>,
    report: Report,
) -> Result<Vec<Receipt>> {
    let mut receipts = vec![None; tasks.len()];
    // The tasks from this place on are not wanted. Dropping it stops all writers.
    let limit = watch::Sender::new(tasks.len());
    let mut messages = start(site, tokenizer, tasks, &limit)?;
    let (mut counts, mut bytes, mut warnings) = (Counts::default(), 0, 0..WARNINGS);
    let mut first_failure = None;
    while let Some(message) = block_on(async { Ok(messages.recv().await) })? {
        match message {
            Message::Progress(progress) => {
                for (reject, _) in progress.skipped.iter().zip(&mut warnings) {
                    log::warn!("skipped {reject}");
                }
                counts.add(&progress.counts);
                bytes += progress.bytes;
                report(Step::Tokenizing, bytes, counts.tokens);
            }
            Message::Done(place, receipt) => receipts[place] = Some(*receipt),
            Message::Failed(place, failure) => {
                if place < *limit.borrow() {
                    limit.send_replace(place);
                    first_failure = Some(failure);
                }
            }
        }
    }
    match first_failure {
        None => receipts.into_iter().collect::<Option<_>>().ok_or_else(|| stopped(())),
        Some(Failure::Other(error)) => Err(error),
        Some(Failure::BadRecord(reject)) => {
            // Where no record is good, a setting is wrong, and skipping would leave nothing.
            let any_good = counts.documents + counts.filtered > 0;
            let remedy = if any_good { " (--on-error skip leaves it out)" } else { "" };
            Err(Error::invalid(format!("{reject}{remedy}")))
        }
    }
}

/// Starts all threads. The channel closes when the last writer has ended.
fn start(
    site: &Site,
    tokenizer: &Arc<Tokenizer>,
    tasks: Vec<Pending>,
    limit: &watch::Sender<usize>,
) -> Result<mpsc::Receiver<Message>> {
    let (context, tokenizer) = (Arc::clone(&site.context), Arc::clone(tokenizer));
    let options = &site.context.options;
    let fields = wanted(options)?;
    let threads = pipeline::threads(options);
    let workers = Workers::start(threads, move |job| {
        Tokenized::of(job, &tokenizer, &fields, &context.options)
    })?;

    let most_readers = pipeline::readers(threads, tasks.iter().flat_map(|task| &task.parts));
    let (labels, sequences) = sequences(tasks, site.context.task_bytes.unwrap_or(u64::MAX));
    let readers = most_readers.min(sequences.len());
    let (labels, queue) =
        (Arc::<[Label]>::from(labels), Arc::new(Mutex::new(sequences.into_iter())));
    let (sender, messages) = mpsc::channel(most_readers);
    for _ in 0..readers {
        let queue = Arc::clone(&queue);
        let tasks = iter::from_fn(move || queue.lock().next()).flatten();
        let reader = reader(options)?.among(readers);
        let results = workers.read(reader, tasks, threads.div_ceil(readers))?;
        let writer = Writer {
            site: site.clone(),
            labels: Arc::clone(&labels),
            limit: limit.subscribe(),
            messages: sender.clone(),
            jobs_a_message: readers,
            place: 0,
            progress: Progress::default(),
            closing: None,
        };
        pipeline::start("shardmill-write", move || writer.run(results))?;
    }
    Ok(messages)
}

/// The tasks, in sequences that each go to one reader. A range of lines that does not know its
/// first number follows the range before it, since another reader would have to count those lines.
fn sequences(tasks: Vec<Pending>, piece_bytes: u64) -> (Vec<Label>, Vec<Vec<Reading>>) {
    let (mut labels, mut sequences) = (Vec::new(), Vec::<Vec<Reading>>::new());
    for (place, Pending { parts, name, earlier }) in tasks.into_iter().enumerate() {
        let marks = earlier.iter().filter_map(|piece| piece.mark).collect();
        let (stamp, bytes) = (Stamp::of(&parts), parts.iter().map(Part::bytes).sum());
        labels.push(Label { name, stamp, bytes, earlier: earlier.into() });
        let follows = plan::lacks_first_row(&parts);
        let reading = Reading { place, parts, marks, piece_bytes };
        match sequences.last_mut() {
            Some(sequence) if follows => sequence.push(reading),
            _ => sequences.push(vec![reading]),
        }
    }
    (labels, sequences)
}

/// Writes the results of one reader's tasks.
struct Writer {
    site: Site,
    labels: Arc<[Label]>,
    limit: watch::Receiver<usize>,
    messages: mpsc::Sender<Message>,
    /// With this, the calling thread's work does not grow with the number of writers.
    jobs_a_message: usize,
    /// The task that it is writing.
    place: usize,
    progress: Progress,
    /// The task or piece whose files become durable while the next jobs are tokenized.
    closing: Option<(usize, Later<Result<Receipt>>)>,
}

impl Writer {
    fn run(mut self, results: Results<Tokenized>) {
        let written = self.write(results);
        // The task before a bad record is finished work too.
        let closed = self.close().map(drop).map_err(Failure::from);
        self.send_progress();
        if let Err(failure) = written.and(closed) {
            self.send(Message::Failed(self.place, failure));
        }
    }

    fn write(&mut self, mut results: Results<Tokenized>) -> Result<(), Failure> {
        let (mut open, mut reported) = (None, 0);
        while let Some(event) = self.next(&mut results)? {
            let mut output = || open.take().map_or_else(|| Output::new(&self.site), Ok);
            match event {
                Event::Start(place) => (self.place, reported) = (place, 0),
                Event::Job(job, position) => {
                    let mut output = output()?;
                    self.count(&job, position.saturating_sub(reported))?;
                    reported = reported.max(position);
                    output.add(job)?;
                    open = Some(output);
                    if self.progress.jobs >= self.jobs_a_message {
                        self.send_progress();
                    }
                }
                Event::End(end, proven) => {
                    let output = output()?;
                    let piece = self.close()?;
                    let Label { name, stamp, bytes, ref earlier } = self.labels[self.place];
                    let mut earlier = std::mem::take(&mut *earlier.lock());
                    earlier.truncate(proven);
                    let before = piece.map_or(earlier, Receipt::into_pieces);
                    if let End::Task(_) = end {
                        self.progress.bytes += bytes.saturating_sub(reported);
                    }
                    let finish = move || output.finish((name, stamp), end, before);
                    self.closing = Some((self.place, Later::start(finish)?));
                }
            }
        }
        Ok(())
    }

    /// Gives `None` too once its task is not wanted, so that a failure never waits for a read.
    fn next(&mut self, results: &mut Results<Tokenized>) -> Result<Option<Event<Tokenized>>> {
        let Self { limit, place, .. } = self;
        block_on(async {
            tokio::select! {
                biased;
                _ = limit.wait_for(|limit| limit <= place) => Ok(None),
                event = results.next() => event,
            }
        })
    }

    fn count(&mut self, job: &Tokenized, bytes: u64) -> Result<(), Failure> {
        let progress = &mut self.progress;
        progress.jobs += 1;
        progress.bytes += bytes;
        progress.counts.add(&job.counts);
        match job.rejected.first() {
            Some(first) if self.site.context.options.on_error == OnError::Fail => {
                return Err(Failure::BadRecord(first.clone()));
            }
            _ => progress.skipped.extend(job.rejected.iter().take(WARNINGS).cloned()),
        }
        Ok(())
    }

    /// Waits for the files that are closing. If they are only a piece of a task, it gives that.
    fn close(&mut self) -> Result<Option<Receipt>> {
        let Some((place, closing)) = self.closing.take() else { return Ok(None) };
        let receipt = closing.wait()??;
        if receipt.mark.is_some() {
            return Ok(Some(receipt));
        }
        self.send(Message::Done(place, Box::new(receipt)));
        Ok(None)
    }

    fn send_progress(&mut self) {
        let progress = std::mem::take(&mut self.progress);
        if progress.jobs > 0 || progress.bytes > 0 {
            self.send(Message::Progress(progress));
        }
    }

    /// If the caller has gone, the limit says so too.
    fn send(&self, message: Message) {
        drop(self.messages.blocking_send(message));
    }
}
