//! Documents to tokens to shards. `docs/ingest.md` and `docs/corpus.md` are the manual.
//!
//! ```
//! use shardmill_ingest::{Options, ingest};
//! use shardmill_shards::Dataset;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # std::env::set_current_dir(&folder).unwrap();
//! # let vocab = serde_json::json!({"<|endoftext|>": 0, "hello": 1, "world": 2});
//! # let tokenizer = serde_json::json!({
//! #     "version": "1.0",
//! #     "pre_tokenizer": {"type": "WhitespaceSplit"},
//! #     "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<|endoftext|>"},
//! # });
//! # std::fs::write("tokenizer.json", tokenizer.to_string()).unwrap();
//! std::fs::write("notes.jsonl", r#"{"text": "hello world"}"#).unwrap();
//!
//! // The tokenizer may also be a folder, or a name on the Hugging Face Hub.
//! let options = Options::new(["*.jsonl"], "tokenizer.json", "data/notes");
//! let summary = ingest(&options, |progress| eprintln!("{} tokens", progress.tokens))?;
//! assert_eq!(summary.counts.documents, 1);
//! assert_eq!(Dataset::open("data/notes")?.document(0)?.to_vec(), [1, 2, 0]);
//! # Ok::<(), shardmill_store::Error>(())
//! ```
//!
//! The inputs are cut into tasks (`plan.rs`), which run step by step (`run.rs`) and end in one
//! commit (`finish.rs`). Several tasks run at once (`tasks/concurrent.rs`). In each, one thread
//! reads (`input/`), every core parses and tokenizes (`record.rs`, `encode.rs`), and one thread
//! writes the results in order.

mod account;
mod array;
mod chat;
mod cluster;
mod curate;
mod encode;
mod exchange;
mod fields;
mod finish;
#[doc(hidden)]
pub mod fuzzing;
mod input;
mod json;
mod memory;
mod options;
mod pipeline;
mod plan;
mod record;
mod request;
mod run;
mod shuffle;
mod spill;
mod summary;
mod tasks;
mod tokenizer;

use shardmill_shards::Draft;
use shardmill_store::{Error, ErrorKind, Result};

pub use crate::{
    array::{Element, Share},
    chat::TemplateVariables,
    cluster::{Cluster, run_task},
    curate::{Condition, Dedup},
    exchange::{
        ExportOptions, Exported, IdType, ImportOptions, Imported, TokenFormat, export, import,
    },
    options::{Executor, Format, OnError, Options},
    summary::{Counts, Progress, Special, Step, Summary},
};
use crate::{request::Request, run::Plan, tasks::work};

/// Makes a dataset, or with `append` its next version, which becomes visible whole or not at all.
///
/// It goes on from what an earlier run of the same ingest has finished. If the output already holds
/// what these options make of these inputs, it is left as it is.
pub fn ingest(options: &Options, progress: impl FnMut(Progress)) -> Result<Summary> {
    if options.executor == Executor::Ray {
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
    let mut request = Request::open(options, true)?;
    let report = &mut request.reporter(progress);
    let done = Share { already_done: true, ..Share::default() };
    // Reading all input to prove it the same is left to the finishing step, where that can be.
    if (!options.append && request.alike().next().is_some()) || request.recognize(report)?.is_some()
    {
        return Ok(done);
    }
    let result = Plan::new(&request).and_then(|plan| array::run(&plan, element, report));
    if overtaken(&mut request, &result) && request.alike().next().is_some() {
        return Ok(done);
    }
    result
}

fn complete(
    options: &Options,
    cluster: Option<&mut (dyn Cluster + '_)>,
    progress: impl FnMut(Progress),
) -> Result<Summary> {
    let mut request = Request::open(options, cluster.is_some() || options.finish)?;
    let report = &mut request.reporter(progress);
    let result = match request.recognize(report)? {
        Some(summary) => Ok(summary),
        None => Plan::new(&request).and_then(|plan| plan.complete(&request, cluster, report)),
    };
    if result.is_ok() {
        work::sweep(&request.store);
        return result;
    }
    let version = request.version();
    if overtaken(&mut request, &result) {
        // The other run may have been this same ingest, and may have removed this one's work files.
        if !request.is_stream()
            && let Some(summary) = request.recognize(report)?
        {
            return Ok(summary);
        }
        Draft::check_next(&request.store, version)?;
    }
    result
}

/// Whether another run has committed meanwhile. What this one has written is then removed.
fn overtaken<T>(request: &mut Request, result: &Result<T>) -> bool {
    let interrupted = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted);
    let overtaken = !interrupted && request.refresh().unwrap_or(false);
    if overtaken {
        work::sweep(&request.store);
    }
    overtaken
}
