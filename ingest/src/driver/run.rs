//! One ingest from its first task to its commit, in this process or on a cluster.

use std::sync::Arc;

use shardmill_store::Result;

use super::{
    append, array,
    cluster::{self, Cluster},
    commit,
    job::Job,
    request::Request,
    steps,
};
use crate::{
    Step, Summary,
    memory::trim_heap,
    plan,
    summary::Report,
    tasks::{Receipt, tokenize},
    threads::Background,
};

/// Runs every task that is not done, and commits.
pub(super) fn run(
    mut job: Job,
    request: &Request,
    mut cluster: Option<&mut (dyn Cluster + '_)>,
    report: Report,
) -> Result<Summary> {
    let mut receipts = match cluster.as_deref_mut() {
        _ if request.options.finish => array::receipts(&job, report)?,
        Some(cluster) => cluster::tokenize(cluster, &job.workspace, &mut job.tasks, report)?,
        None => {
            tokenize::number_if_few(request.options, &mut job.tasks, report)?;
            let tasks = plan::hand_out(&mut job.tasks);
            tokenize::complete(&job.workspace, &job.tokenizer, tasks, report)?
        }
    };
    renumber(&mut job, &mut receipts, report)?;
    let made = commit::validate(request, &job, &receipts)?;
    if let Some((same, dataset)) = request
        .similar_ingests()
        .find(|same| same.input_hash == made.input_hash)
        .zip(request.base.as_ref())
        && request.is_stream()
    {
        job.workspace.discard(&job.names, &receipts);
        return Ok(same.summary(dataset, true));
    }
    append::check(request, &job.workspace, &receipts)?;
    let mut schedule = job.schedule(receipts);
    let workspace = job.workspace.clone();
    let indexes =
        Step::later(request.options, request.base.is_some()).next() == Some(Step::Indexing);
    let mut tokenizer = indexes.then(|| Arc::clone(&job.tokenizer));
    // The tokenizer's tables make room for those of the later steps, and are slow to free.
    Background::start(move || {
        drop(job);
        trim_heap();
    })?;
    while let Some((step, mut input, tasks)) = schedule.next(&workspace.context) {
        input.tokenizer = tokenizer.take();
        let receipts = steps::run(&workspace, step, input, tasks, cluster.as_deref_mut(), report)?;
        schedule.done.push((step, receipts));
    }
    commit::publish(request, &workspace, made, &schedule)
}

/// Runs again the ranges of lines whose numbers have moved, since a line before them was fixed.
fn renumber(job: &mut Job, receipts: &mut [Receipt], report: Report) -> Result<()> {
    plan::number(&mut job.tasks, receipts.iter().map(|receipt| receipt.rows.clone()));
    let mut tasks = Vec::new();
    let mut stale = Vec::new();
    for (task, receipt) in job.tasks.iter_mut().zip(receipts) {
        if plan::first_row(task).and_then(|row| *row) != receipt.rows.as_ref().map(|r| r.start) {
            tasks.push(task.clone());
            stale.push(receipt);
        }
    }
    if !tasks.is_empty() {
        let made = tokenize::complete(&job.workspace, &job.tokenizer, tasks, report)?;
        stale.into_iter().zip(made).for_each(|(stale, made)| *stale = made);
    }
    Ok(())
}
