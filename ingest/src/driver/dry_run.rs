//! A dry run: a sample of the input goes through every step, into a temporary folder.

use std::{collections::HashSet, sync::Arc, time::Instant};

use shardmill_store::{Error, Result};

use super::{
    commit,
    job::Job,
    request::{Readers, Request},
    splits, steps,
};
use crate::{
    Estimate, Format, Options, Progress, Step, Summary,
    input::{Part, Reader},
    plan,
    summary::Report,
    tasks::{Receipt, sample, tokenize},
    threads,
};

/// The input is read at this many places, or at one for each thread if those are more.
const PLACES: u64 = 16;
/// The stored bytes that are read at each. Decoders read ahead, so less would blur the estimate.
const PLACE_BYTES: u64 = 4 << 20;
/// Row groups are read whole, so large ones are read at fewer places.
const MOST_BYTES_A_PLACE: u64 = 32 << 20;
/// A file is not divided into more parts, however large it is.
const MOST_PARTS: u64 = 1 << 16;
const MOST_FILES_A_PLACE: usize = 1024;

pub(super) fn run(given: &Options, progress: impl FnMut(Progress)) -> Result<Summary> {
    let place = std::env::temp_dir().display().to_string();
    let folder = tempfile::tempdir().map_err(|error| Error::io("write in", place, &error))?;
    let out = folder.path().display().to_string();
    let mut options = Options { out, append: false, max_rejected: Some(1.0), ..given.clone() };
    if !std::mem::take(&mut options.dedup_against).is_empty() {
        log::warn!("the sample is not compared with other datasets, which would read all of them");
    }
    // The inputs are found as the real ingest would find them, which passes over its output.
    let mut request = Request::open(given, Readers::ThisProcess)?;
    if request.is_stream() {
        return Err(Error::option("dry_run", "needs files, since a stream can be read only once"));
    }
    (request.options, request.store, request.base) = (&options, options.open_output()?, None);
    request.datasets.other_shards.clear();
    let (files, input_bytes) = (request.files.len() as u64, tokenize::bytes(&request.files));
    let (tasks, limit) = choose(&options, &request.files)?;
    let sampled: HashSet<_> = tasks.iter().flatten().map(|part| Arc::clone(&part.name)).collect();
    request.files.retain(|file| sampled.contains(&file.name));
    let report = &mut request.reporter(progress);
    let job = Job::new(&request)?;

    let start = Instant::now();
    let (receipts, sample_bytes) = tokenize_sample(&job, tasks, limit, report)?;
    let made = commit::validate(&request, &job, &receipts);
    let made = made.map_err(|error| error.context("in a sample of the input"))?;
    let mut schedule = job.schedule(receipts);
    while let Some((step, input, tasks)) = schedule.next(&job.workspace.context) {
        let receipts = steps::run(&job.workspace, step, input, tasks, None, report)?;
        schedule.done.push((step, receipts));
    }
    let seconds = start.elapsed().as_secs_f64();
    let shard_bytes: u64 = schedule.shards().map(|it| it.file.size + it.provenance.size).sum();
    let mut summary = commit::publish(&request, &job.workspace, made, &schedule)?;
    splits::publish(&options, &mut summary)?;

    let scale = input_bytes as f64 / sample_bytes.max(1) as f64;
    let scaled = |count: u64| (count as f64 * scale).round() as u64;
    summary.estimate = Some(Estimate {
        files,
        input_bytes,
        documents: scaled(summary.counts.documents),
        tokens: scaled(summary.counts.tokens),
        stored_bytes: scaled(shard_bytes) + summary.stored_bytes.saturating_sub(shard_bytes),
        seconds: seconds * scale,
    });
    summary.counts.input_bytes = sample_bytes;
    for split in &mut summary.splits {
        let name = split.dataset.rsplit('/').next().unwrap_or_default();
        split.dataset = format!("{}/{name}", given.out.trim_end_matches('/'));
    }
    Ok(Summary { dataset: given.out.clone(), rejects_file: None, dropped_file: None, ..summary })
}

/// The parts to read at places that are evenly spaced over the input's bytes, and how much of an
/// archive to read there. A small input is read whole.
fn choose(options: &Options, files: &[Part]) -> Result<(Vec<Vec<Part>>, u64)> {
    let mut reader = Reader::new(options);
    let total = tokenize::bytes(files);
    let places = PLACES.max(options.thread_count() as u64);
    if total <= places * PLACE_BYTES {
        return Ok((plan::cut(&mut reader, files, Some(PLACE_BYTES))?, u64::MAX));
    }
    let mut tasks = Vec::new();
    // The bytes before this file, and the first byte that no task has.
    let mut behind = 0;
    let mut free = 0;
    let mut offsets = (0..places).map(|place| total / places * place).peekable();
    for (number, file) in files.iter().enumerate() {
        let mut start = behind;
        behind += file.bytes();
        if offsets.peek().is_none_or(|offset| *offset >= behind) {
            continue;
        }
        for part in reader.divide(file, PLACE_BYTES.max(file.bytes() / MOST_PARTS))? {
            let end = start + part.bytes();
            let hits = std::iter::from_fn(|| offsets.next_if(|offset| *offset < end)).count();
            if hits > 0 && start >= free {
                let mut task = vec![part];
                free = end;
                // Small files are read along with those that follow them.
                let following = files[number + 1..].iter().take(MOST_FILES_A_PLACE);
                for next in following.take_while(|_| end == behind) {
                    if free - start + next.bytes() > PLACE_BYTES {
                        break;
                    }
                    free += next.bytes();
                    task.push(next.clone());
                }
                tasks.push(task);
            }
            start = end;
        }
    }
    let unlimited = tasks.iter().filter(|task| !can_stop_within(task));
    let bytes: u64 = unlimited.map(|task| tokenize::bytes(task)).sum();
    let step = bytes.div_ceil(places * MOST_BYTES_A_PLACE).max(1);
    Ok((tasks.into_iter().step_by(step as usize).collect(), PLACE_BYTES))
}

/// Whether the bytes that were read tell what share of the records was. They do not in a file that
/// is read by column.
fn can_stop_within(task: &[Part]) -> bool {
    task.iter()
        .all(|part| part.is_dataset() || !matches!(part.format, Format::Parquet | Format::Arrow))
}

/// The tasks' receipts, and the stored bytes that they have read.
fn tokenize_sample(
    job: &Job,
    tasks: Vec<Vec<Part>>,
    limit: u64,
    report: Report,
) -> Result<(Vec<Receipt>, u64)> {
    let workspace = job.workspace.clone();
    let tokenizer = Arc::clone(&job.tokenizer);
    let threads = workspace.context.options.thread_count();
    let mut receipts = vec![Receipt::default(); tasks.len()];
    let mut bytes = 0;
    let mut tokens = 0;
    let work = move |task: Vec<Part>| {
        let limit = if can_stop_within(&task) { limit } else { u64::MAX };
        sample::run(&workspace, &tokenizer, task, limit)
    };
    threads::parallel_map(tasks, threads, work, |place, (receipt, read)| {
        (bytes, tokens) = (bytes + read, tokens + receipt.tokens());
        report(Step::Tokenizing, bytes, tokens);
        receipts[place] = receipt;
    })?;
    Ok((receipts, bytes))
}
