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
    Receipt, Stamp, Workspace,
    output::{TaskOutput, Tokenized},
};
use crate::{
    Counts, OnError, Step,
    input::{Part, Reader},
    pipeline::{self, End, Event, Reading, Results, Workers},
    plan,
    record::Reject,
    summary::Report,
    threads::{self, Background, stopped},
    tokenizer::Tokenizer,
};

/// The bad records that each get a warning. The rejects file has them all.
const WARNINGS: usize = 20;

/// A field that none of this many records has is likely misspelled, which only the end can prove.
const RECORDS_BEFORE_DOUBT: u64 = 100_000;

/// A task that is to be tokenized.
pub(super) struct Pending {
    pub parts: Vec<Part>,
    pub name: Hash,
    /// The subtasks of it that an earlier run has done.
    pub earlier: Vec<Receipt>,
}

/// What a writer needs to know of a task.
struct TaskLabel {
    name: Hash,
    stamp: Stamp,
    bytes: u64,
    earlier: Mutex<Vec<Receipt>>,
}

/// What a writer tells the calling thread.
enum WriterEvent {
    Progress(WriterProgress),
    Done(usize, Box<Receipt>),
    Failed(usize, Failure),
}

/// What a writer has done since its last message.
#[derive(Default)]
struct WriterProgress {
    chunks: usize,
    bytes: u64,
    counts: Counts,
    skipped: Vec<Reject>,
    /// The kept or tested fields that it has met.
    fields: Vec<String>,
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
    workspace: &Workspace,
    tokenizer: &Arc<Tokenizer>,
    tasks: Vec<Pending>,
    report: Report,
) -> Result<Vec<Receipt>> {
    let mut receipts = vec![None; tasks.len()];
    // The tasks from this place on are not wanted. Dropping it stops all writers.
    let limit = watch::Sender::new(tasks.len());
    let mut messages = start(workspace, tokenizer, tasks, &limit)?;
    let mut counts = Counts::default();
    let mut bytes = 0;
    let mut warnings = 0..WARNINGS;
    let mut unseen = workspace.context.options.metadata_fields();
    let mut first_failure = None;
    while let Some(message) = block_on(async { Ok(messages.recv().await) })? {
        match message {
            WriterEvent::Progress(progress) => {
                for (reject, _) in progress.skipped.iter().zip(&mut warnings) {
                    log::warn!("skipped {reject}");
                }
                counts.add(&progress.counts);
                unseen.retain(|field| !progress.fields.contains(field));
                if counts.records >= RECORDS_BEFORE_DOUBT {
                    for field in unseen.drain(..) {
                        log::warn!(
                            "no record so far has the field {field:?}; is it spelled right?"
                        );
                    }
                }
                bytes += progress.bytes;
                report(Step::Tokenizing, bytes, counts.tokens);
            }
            WriterEvent::Done(place, receipt) => receipts[place] = Some(*receipt),
            WriterEvent::Failed(place, failure) => {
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
            let hint = if any_good { "{on_error=skip} leaves it out" } else { "" };
            let place = reject.place();
            Err(reject.fault.at(place).with_path(reject.file).with_hint(hint))
        }
    }
}

/// Starts all threads. The channel closes when the last writer has ended.
fn start(
    workspace: &Workspace,
    tokenizer: &Arc<Tokenizer>,
    tasks: Vec<Pending>,
    limit: &watch::Sender<usize>,
) -> Result<mpsc::Receiver<WriterEvent>> {
    let context = Arc::clone(&workspace.context);
    let tokenizer = Arc::clone(tokenizer);
    let options = &workspace.context.options;
    let fields = options.wanted_fields();
    let threads = options.thread_count();
    let selection = context.selection()?;
    let workers = Workers::start(threads, move |chunk| {
        Tokenized::of(chunk, &tokenizer, &fields, &selection, &context)
    })?;

    let most_readers = pipeline::readers(threads, tasks.iter().flat_map(|task| &task.parts));
    let (labels, sequences) = sequences(tasks, workspace.context.task_bytes.unwrap_or(u64::MAX));
    let readers = most_readers.min(sequences.len());
    let labels = Arc::<[TaskLabel]>::from(labels);
    let queue = Arc::new(Mutex::new(sequences.into_iter()));
    let (sender, messages) = mpsc::channel(most_readers);
    for _ in 0..readers {
        let queue = Arc::clone(&queue);
        let tasks = iter::from_fn(move || queue.lock().next()).flatten();
        let reader = Reader::new(options).among(readers);
        let results = workers.read(reader, tasks, threads.div_ceil(readers))?;
        let writer = TaskWriter {
            workspace: workspace.clone(),
            labels: Arc::clone(&labels),
            limit: limit.subscribe(),
            messages: sender.clone(),
            chunks_a_message: readers,
            place: 0,
            progress: WriterProgress::default(),
            closing: None,
        };
        threads::start("shardmill-write", move || writer.run(results))?;
    }
    Ok(messages)
}

/// The tasks, in sequences that each go to one reader. A range of lines that does not know its
/// first number follows the range before it, since another reader would have to count those lines.
fn sequences(tasks: Vec<Pending>, subtask_bytes: u64) -> (Vec<TaskLabel>, Vec<Vec<Reading>>) {
    let mut labels = Vec::new();
    let mut sequences = Vec::<Vec<Reading>>::new();
    for (place, Pending { parts, name, earlier }) in tasks.into_iter().enumerate() {
        let marks = earlier.iter().filter_map(|subtask| subtask.mark).collect();
        let stamp = Stamp::of(&parts);
        let bytes = parts.iter().map(Part::bytes).sum();
        labels.push(TaskLabel { name, stamp, bytes, earlier: earlier.into() });
        let follows = plan::lacks_first_row(&parts);
        let reading = Reading { place, parts, marks, subtask_bytes };
        match sequences.last_mut() {
            Some(sequence) if follows => sequence.push(reading),
            _ => sequences.push(vec![reading]),
        }
    }
    (labels, sequences)
}

/// Writes the results of one reader's tasks.
struct TaskWriter {
    workspace: Workspace,
    labels: Arc<[TaskLabel]>,
    limit: watch::Receiver<usize>,
    messages: mpsc::Sender<WriterEvent>,
    /// With this, the calling thread's work does not grow with the number of writers.
    chunks_a_message: usize,
    /// The task that it is writing.
    place: usize,
    progress: WriterProgress,
    /// The task or subtask whose files become durable while the next chunks are tokenized.
    closing: Option<(usize, Background<Result<Receipt>>)>,
}

impl TaskWriter {
    fn run(mut self, results: Results<Tokenized>) {
        let written = self.write(results);
        // The task before a bad record is finished work too.
        let closed = self.close().map(drop).map_err(Failure::from);
        self.send_progress();
        if let Err(failure) = written.and(closed) {
            self.send(WriterEvent::Failed(self.place, failure));
        }
    }

    fn write(&mut self, mut results: Results<Tokenized>) -> Result<(), Failure> {
        let mut open = None;
        let mut reported = 0;
        while let Some(event) = self.next(&mut results)? {
            let mut output = || open.take().map_or_else(|| TaskOutput::new(&self.workspace), Ok);
            match event {
                Event::Start(place) => (self.place, reported) = (place, 0),
                Event::Chunk(chunk, position) => {
                    let mut output = output()?;
                    self.count(&chunk, position.saturating_sub(reported))?;
                    reported = reported.max(position);
                    output.add(chunk)?;
                    open = Some(output);
                    if self.progress.chunks >= self.chunks_a_message {
                        self.send_progress();
                    }
                }
                Event::End(end, proven) => {
                    let output = output()?;
                    let subtask = self.close()?;
                    let TaskLabel { name, stamp, bytes, ref earlier } = self.labels[self.place];
                    let mut earlier = std::mem::take(&mut *earlier.lock());
                    earlier.truncate(proven);
                    let before = subtask.map_or(earlier, Receipt::into_subtasks);
                    if let End::Task(_) = end {
                        self.progress.bytes += bytes.saturating_sub(reported);
                    }
                    let finish = move || output.finish(name, stamp, end, before);
                    self.closing = Some((self.place, Background::start(finish)?));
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

    fn count(&mut self, chunk: &Tokenized, bytes: u64) -> Result<(), Failure> {
        let progress = &mut self.progress;
        progress.chunks += 1;
        progress.bytes += bytes;
        progress.counts.add(&chunk.counts);
        progress.fields.extend_from_slice(&chunk.fields);
        match chunk.rejected.first() {
            Some(first) if self.workspace.context.options.on_error == OnError::Fail => {
                return Err(Failure::BadRecord(first.clone()));
            }
            _ => progress.skipped.extend(chunk.rejected.iter().take(WARNINGS).cloned()),
        }
        Ok(())
    }

    /// Waits for the files that are closing. If they are only a subtask of a task, it gives that.
    fn close(&mut self) -> Result<Option<Receipt>> {
        let Some((place, closing)) = self.closing.take() else { return Ok(None) };
        let receipt = closing.wait()??;
        if receipt.mark.is_some() {
            return Ok(Some(receipt));
        }
        self.send(WriterEvent::Done(place, Box::new(receipt)));
        Ok(None)
    }

    fn send_progress(&mut self) {
        let progress = std::mem::take(&mut self.progress);
        if progress.chunks > 0 || progress.bytes > 0 {
            self.send(WriterEvent::Progress(progress));
        }
    }

    /// If the caller has gone, the limit says so too.
    fn send(&self, message: WriterEvent) {
        drop(self.messages.blocking_send(message));
    }
}
