//! The coordinator of an ingest: it plans the tasks, has them run, and commits what they made.

mod append;
mod array;
mod cluster;
mod commit;
mod datasets;
mod dry_run;
mod history;
mod job;
mod request;
mod review;
mod run;
mod splits;
mod steps;

use shardmill_shards::Draft;
use shardmill_store::{Error, ErrorKind, Result};

pub use self::{
    array::{Element, Share},
    cluster::{Cluster, run_task},
    review::{DroppedDocument, dropped_documents},
};
use self::{
    job::Job,
    request::{Readers, Request},
};
use crate::{Executor, Options, Progress, Summary, tasks::remove_work_files};

/// Makes a dataset, or with `append` its next version, which becomes visible whole or not at all.
///
/// It goes on from what an earlier run of the same ingest has finished. If the output already holds
/// what these options make of these inputs, it is left as it is.
pub fn ingest(options: &Options, progress: impl FnMut(Progress)) -> Result<Summary> {
    if options.executor == Executor::Ray && !options.dry_run {
        return Err(Error::invalid("the executor ray needs `ingest_on`, with a cluster"));
    }
    complete(options, None, progress)
}

/// [`ingest`], with the tasks run by `cluster`.
pub fn ingest_on(
    cluster: &mut dyn Cluster,
    options: &Options,
    progress: impl FnMut(Progress),
) -> Result<Summary> {
    complete(options, Some(cluster), progress)
}

/// Runs the tasks of one element of a job array. An [`ingest`] with `finish` then commits them.
pub fn ingest_share(
    element: Element,
    options: &Options,
    progress: impl FnMut(Progress),
) -> Result<Share> {
    if options.dry_run {
        return Err(Error::option("dry_run", "runs on one machine").with_hint("leave out {task}"));
    }
    let mut request = Request::open(options, Readers::ManyProcesses)?;
    let report = &mut request.reporter(progress);
    let done = Share { already_done: true, ..Share::default() };
    // Reading all input to prove it the same is left to the finishing step, where that can be.
    if (!options.append && request.similar_ingests().next().is_some())
        || request.already_done(report)?.is_some()
    {
        return Ok(done);
    }
    let result = Job::new(&request).and_then(|job| array::run(&job, element, report));
    if lost_race(&mut request, &result) && request.similar_ingests().next().is_some() {
        return Ok(done);
    }
    result
}

fn complete(
    options: &Options,
    cluster: Option<&mut (dyn Cluster + '_)>,
    progress: impl FnMut(Progress),
) -> Result<Summary> {
    if options.dry_run {
        return dry_run::run(options, progress);
    }
    let mut summary = commit_whole(options, cluster, progress)?;
    splits::publish(options, &mut summary)?;
    Ok(summary)
}

fn commit_whole(
    options: &Options,
    cluster: Option<&mut (dyn Cluster + '_)>,
    progress: impl FnMut(Progress),
) -> Result<Summary> {
    let is_shared = cluster.is_some() || options.finish;
    let readers = if is_shared { Readers::ManyProcesses } else { Readers::ThisProcess };
    let mut request = Request::open(options, readers)?;
    let report = &mut request.reporter(progress);
    let result = match request.already_done(report)? {
        Some(summary) => Ok(summary),
        None => Job::new(&request).and_then(|job| run::run(job, &request, cluster, report)),
    };
    if result.is_ok() {
        remove_work_files(&request.store);
        return result;
    }
    let version = request.version();
    if lost_race(&mut request, &result) {
        // The other run may have been this same ingest, and may have removed this one's work files.
        if !request.is_stream()
            && let Some(summary) = request.already_done(report)?
        {
            return Ok(summary);
        }
        Draft::check_next(&request.store, version)?;
    }
    result
}

/// Whether another run has committed meanwhile. What this one has written is then removed.
fn lost_race<T>(request: &mut Request, result: &Result<T>) -> bool {
    let interrupted = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted);
    let lost_race = !interrupted && request.refresh().unwrap_or(false);
    if lost_race {
        remove_work_files(&request.store);
    }
    lost_race
}
