//! The first tasks of every ingest: parts of the input to shards.

use std::sync::Arc;

use shardmill_store::{Hash, Result};

use super::{
    Receipt, Site, Stamp,
    concurrent::{self, Pending},
    hash_of, reader, unfinished,
};
use crate::{
    OnError, Options, Step,
    input::Part,
    pipeline::{self, Seen},
    plan::{self, first_row, lacks_first_row},
    tokenizer::Tokenizer,
};

/// One reader of lines that are not compressed keeps about this many threads busy.
const THREADS_OF_PLAIN_LINES: usize = 24;

/// Takes a step, the bytes of input that it has behind it, and the tokens so far.
pub(crate) type Report<'a> = &'a mut dyn FnMut(Step, u64, u64);

pub(crate) fn bytes(task: &[Part]) -> u64 {
    task.iter().map(Part::bytes).sum()
}

/// A file's size and date are no part of it, so that mending a line keeps the ranges before that line.
pub(crate) fn name(site: &Site, task: &[Part]) -> Hash {
    let mut parts = task.to_vec();
    parts.iter_mut().for_each(|part| (part.size, part.date) = (0, None));
    first_row(&mut parts).map(Option::take);
    hash_of(&(site.context.settings, parts))
}

/// The receipts that may still hold, as far as can be told without reading the input.
fn receipts(site: &Site, tasks: &[Vec<Part>]) -> Result<Vec<Option<Receipt>>> {
    let names: Vec<_> = tasks.iter().map(|task| name(site, task)).collect();
    let holds = |receipt: &Receipt| receipt.pieces().all(|piece| is_allowed(site, piece));
    Ok(site.receipts(&names)?.into_iter().map(|receipt| receipt.filter(holds)).collect())
}

fn is_allowed(site: &Site, piece: &Receipt) -> bool {
    piece.counts_its_shards()
        && (site.context.options.on_error == OnError::Skip || piece.counts.rejected == 0)
}

/// The pieces that an earlier run has done of a task that it did not finish.
fn earlier_pieces(site: &Site, task: &[Part]) -> Result<Vec<Receipt>> {
    if site.context.task_bytes.is_none_or(|piece| bytes(task) <= piece + piece / 2) {
        return Ok(Vec::new());
    }
    let found = site.receipts(&[unfinished(name(site, task))])?.into_iter().flatten();
    Ok(found.flat_map(Receipt::into_pieces).take_while(|piece| is_allowed(site, piece)).collect())
}

/// The receipts of the tasks whose files still have the same sizes.
pub(crate) fn trusted(site: &Site, tasks: &[Vec<Part>]) -> Result<Vec<Option<Receipt>>> {
    let found = receipts(site, tasks)?.into_iter().zip(tasks);
    let same = |receipt: &Receipt, task| receipt.stamp.sizes == Stamp::of(task).sizes;
    Ok(found.map(|(receipt, task)| receipt.filter(|receipt| same(receipt, task))).collect())
}

/// Those of them whose files have the same dates too, or else prove to hold the same records.
pub(crate) fn checked(
    site: &Site,
    tasks: &[Vec<Part>],
    report: Report,
) -> Result<Vec<Option<Receipt>>> {
    let mut found = trusted(site, tasks)?;
    let doubted = |stamp: Stamp, task: &[Part]| stamp.dates.is_none() || stamp != Stamp::of(task);
    compare(site, tasks, &mut found, doubted, report)?;
    Ok(found)
}

/// Reads the tasks whose receipts are `doubted`, and takes away the receipts of the changed ones.
fn compare(
    site: &Site,
    tasks: &[Vec<Part>],
    found: &mut [Option<Receipt>],
    doubted: impl Fn(Stamp, &[Part]) -> bool,
    report: Report,
) -> Result<()> {
    let is_doubted = |&at: &usize| found[at].as_ref().is_some_and(|r| doubted(r.stamp, &tasks[at]));
    let places: Vec<_> = (0..tasks.len()).filter(is_doubted).collect();
    let (surveyed, mut behind) = (places.iter().map(|&place| tasks[place].clone()).collect(), 0);
    survey(&site.context.options, surveyed, |at, seen| {
        found[places[at]].take_if(|receipt| receipt.input_hash != seen.hash);
        behind += bytes(&tasks[places[at]]);
        report(Step::Checking, behind, 0);
    })
}

/// Reads the tasks side by side, without parsing them. `take` gets each one's place and findings.
pub(crate) fn survey(
    options: &Options,
    mut tasks: Vec<Vec<Part>>,
    take: impl FnMut(usize, Seen),
) -> Result<()> {
    // Counting the lines before a range would change neither its hash nor its length.
    tasks.iter_mut().filter_map(|task| first_row(task)).for_each(|row| *row = row.or(Some(2)));
    let (threads, options) = (pipeline::threads(options).min(tasks.len()), options.clone());
    let read =
        move |task| pipeline::read(&mut reader(&options)?.among(threads), task, &mut |_, _| Ok(()));
    pipeline::side_by_side(tasks, threads, read, take)
}

/// The receipts of the tasks whose records are unchanged. Neither a size nor a date proves that, so
/// their input is read, which is many times faster than tokenizing it.
fn proven(site: &Site, tasks: &mut [Vec<Part>], report: Report) -> Result<Vec<Option<Receipt>>> {
    let mut found = receipts(site, tasks)?;
    compare(site, tasks, &mut found, |_, _| true, report)?;
    let mut next_row = None;
    for (task, found) in tasks.iter_mut().zip(&mut found) {
        if let Some(row) = first_row(task) {
            *row = row.or(next_row);
            let start = |receipt: &Receipt| receipt.rows.as_ref().map(|rows| rows.start);
            found.take_if(|receipt| row.is_some() && start(receipt) != *row);
        }
        next_row = found.as_ref().and_then(|receipt| Some(receipt.rows.as_ref()?.end));
        if let Some(receipt) = found.as_mut().filter(|receipt| receipt.stamp != Stamp::of(task)) {
            receipt.stamp = Stamp::of(task);
            site.save(name(site, task), receipt)?;
        }
    }
    Ok(found)
}

/// Gives the receipts of consecutive tasks, and runs those that are not done.
pub(crate) fn complete(
    site: &Site,
    tokenizer: &Arc<Tokenizer>,
    mut tasks: Vec<Vec<Part>>,
    report: Report,
) -> Result<Vec<Receipt>> {
    let found = proven(site, &mut tasks, report)?;
    let (mut behind, mut tokens, mut missing) = (0, 0, Vec::new());
    for (task, found) in tasks.into_iter().zip(&found) {
        match found {
            Some(done) => (behind, tokens) = (behind + bytes(&task), tokens + done.tokens()),
            None => {
                let (name, earlier) = (name(site, &task), earlier_pieces(site, &task)?);
                missing.push(Pending { parts: task, name, earlier });
            }
        }
    }
    let report: Report = &mut |step, more, of| report(step, behind + more, tokens + of);
    let mut made = concurrent::run(site, tokenizer, missing, report)?.into_iter();
    Ok(found.into_iter().filter_map(|found| found.or_else(|| made.next())).collect())
}

/// Numbers the ranges of lines if there are too few files to keep many cores busy. This reads them
/// once more, and lets each range have a reader of its own.
pub(crate) fn number_if_few(
    options: &Options,
    tasks: &mut [Vec<Part>],
    report: Report,
) -> Result<()> {
    let following = tasks.iter().filter(|task| lacks_first_row(task)).count();
    let readers = tasks.len() - following;
    if following == 0 || pipeline::threads(options) <= readers * THREADS_OF_PLAIN_LINES {
        return Ok(());
    }
    let ranges: Vec<_> =
        (0..tasks.len()).filter(|&at| first_row(&mut tasks[at]).is_some()).collect();
    let (mut rows, mut behind) = (vec![None; tasks.len()], 0);
    let surveyed = ranges.iter().map(|&at| tasks[at].clone()).collect();
    survey(options, surveyed, |at, seen| {
        rows[ranges[at]] = seen.rows;
        behind += bytes(&tasks[ranges[at]]);
        report(Step::Checking, behind, 0);
    })?;
    plan::number(tasks, rows);
    Ok(())
}
