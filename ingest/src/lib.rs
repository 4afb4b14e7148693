//! Documents to tokens to shards. `docs/ingest.md` is the manual.
//!
//! ```no_run
//! use shardmill_ingest::{Options, ingest};
//!
//! let options = Options::new(["corpus/*.jsonl.gz"], "openai-community/gpt2", "data/web");
//! let summary = ingest(&options, |progress| eprintln!("{} tokens", progress.tokens))?;
//! println!("{} documents", summary.counts.documents);
//! # Ok::<(), shardmill_store::Error>(())
//! ```
//!
//! One thread reads the inputs and cuts them into jobs (`input/`). Every core parses and tokenizes
//! jobs (`encode.rs`), and the caller's thread writes their results in order (`pipeline.rs`).

mod chat;
mod encode;
mod fields;
mod input;
mod json;
mod options;
mod pipeline;
mod record;
mod summary;
mod tokenizer;

use std::{path::Path, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::json;
use shardmill_shards::{Batch, Dataset, Layout, Writer};
use shardmill_store::{Error, ErrorKind, Hash, Hasher, Result};

use crate::{
    encode::Encoder,
    fields::Wanted,
    input::{Job, Part},
    record::Reject,
    tokenizer::{Files, Tokenizer},
};
pub use crate::{
    options::{Format, OnError, Options},
    summary::{Counts, Progress, Special, Summary},
};

/// The bad records that each get a warning. The rest are only counted.
const WARNINGS: u64 = 20;

/// What the manifest keeps of an ingest.
#[derive(Serialize, Deserialize)]
struct Account {
    /// Of the settings, the tokenizer's files, and the inputs' names and sizes.
    fingerprint: Hash,
    /// Of the records as they were read.
    input_hash: Hash,
    settings: serde_json::Value,
    eos: Option<Special>,
    bos: Option<Special>,
    counts: Counts,
}

/// Makes a dataset, which becomes visible whole or not at all.
///
/// If the output already holds what these options make of these inputs, it is left as it is.
pub fn ingest(options: &Options, mut progress: impl FnMut(Progress)) -> Result<Summary> {
    let store = shardmill_store::open(&options.out)?;
    if Path::new(store.location()).is_file() {
        let message = format!("--out {} is a file; give a folder for the dataset", options.out);
        return Err(Error::invalid(message));
    }
    let wanted = Wanted::new(options, &[])?;
    let inputs = input::find(options)?;
    let existing = match Dataset::open_in(Arc::clone(&store), None) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        result => Some(result?),
    };
    let files = Files::of(options)?;
    let settings = json!({
        "inputs": options.inputs,
        "format": options.format,
        "text_field": options.text_field,
        "id_field": options.id_field,
        "on_error": options.on_error,
        "eos": options.eos,
        "bos": options.bos,
        "parse_special_tokens": options.parse_special_tokens,
        "codec": options.codec,
        "shard_tokens": options.shard_tokens,
    });
    let fingerprint = fingerprint(&settings, &files, &inputs);
    if let Some(dataset) = existing {
        return recognize(&dataset, fingerprint, inputs, options, progress);
    }

    let tokenizer = Tokenizer::load(&files, options)?;
    let (eos, bos) = (tokenizer.eos.clone(), tokenizer.bos.clone());
    let shard_tokens = options.shard_tokens.get();
    let layout = Layout { codec: options.codec, shard_tokens, ..Layout::default() };
    let mut writer = Writer::create(store, tokenizer.info.clone(), files.stored(), layout)?;
    let mut counts = Counts { files: inputs.len() as u64, ..Counts::default() };
    counts.input_bytes = inputs.iter().map(|input| input.size).sum();
    let (mut first_rejected, mut has_ids) = (None, false);
    let encode = move |job| encode(job, &wanted, &tokenizer);
    let input_hash = pipeline::run(inputs, options, encode, |encoded, done| {
        for (error, number) in encoded.rejected.into_iter().zip(counts.rejected..) {
            if options.on_error == OnError::Fail {
                // Where no record is good, a setting is wrong, and skipping would leave nothing.
                let any_good = counts.documents + encoded.counts.documents > 0;
                let remedy = if any_good { " (--on-error skip leaves it out)" } else { "" };
                return Err(Error::invalid(format!("{error}{remedy}")));
            } else if number < WARNINGS {
                log::warn!("skipped {error}");
            }
            first_rejected.get_or_insert(error);
        }
        writer.write(&encoded.batch)?;
        counts.add(&encoded.counts);
        has_ids |= encoded.has_ids;
        progress(Progress { done, total: counts.input_bytes, tokens: counts.tokens });
        Ok(())
    })?;
    if counts.documents == 0 {
        return Err(Error::invalid(match first_rejected {
            Some(error) => format!("no record could be used; the first bad one is {error}"),
            None => format!("there is no text in {}", options.inputs.join(", ")),
        }));
    }
    if !has_ids && options.id_field != Options::default().id_field {
        log::warn!("no record has the --id-field {:?}, so no document has an id", options.id_field);
    }
    let account = Account { fingerprint, input_hash, settings, eos, bos, counts };
    Ok(summarize(&writer.commit(json!(account))?, account, false))
}

/// What became of a job.
struct Encoded {
    batch: Batch,
    counts: Counts,
    rejected: Vec<Reject>,
    has_ids: bool,
}

fn encode(job: Job, wanted: &Wanted, tokenizer: &Tokenizer) -> Encoded {
    let (mut batch, mut encoder) = (Batch::new(&tokenizer.info), Encoder::new(tokenizer));
    let (mut counts, mut rejected, mut has_ids) = (Counts::default(), Vec::new(), false);
    record::parse(job, wanted, |record| {
        counts.records += 1;
        match record.and_then(|record| Ok((encoder.encode(&record, &mut batch)?, record))) {
            Ok((Some(encoded), record)) => {
                has_ids |= record.origin.id.is_some();
                counts.documents += 1;
                counts.repaired += u64::from(record.repaired);
                counts.slow_documents += u64::from(encoded.slow);
                counts.text_bytes += encoded.text_bytes;
                counts.tokens += encoded.tokens;
            }
            Ok((None, _)) => counts.empty += 1,
            Err(reject) => rejected.push(reject),
        }
    });
    counts.rejected = rejected.len() as u64;
    Encoded { batch, counts, rejected, has_ids }
}

fn fingerprint(settings: &serde_json::Value, files: &Files, inputs: &[Part]) -> Hash {
    let mut hasher = Hasher::default();
    hasher.update(format!("{settings} {}", files.hash()).as_bytes());
    for Part { name, size, .. } in inputs {
        hasher.update(format!("{name}\0{size}\0").as_bytes());
    }
    hasher.finish()
}

/// The summary of `dataset`, if this very ingest made it.
fn recognize(
    dataset: &Dataset,
    fingerprint: Hash,
    inputs: Vec<Part>,
    options: &Options,
    mut progress: impl FnMut(Progress),
) -> Result<Summary> {
    let account = Account::deserialize(&dataset.manifest().ingest).ok();
    if let Some(account) = account.filter(|account| account.fingerprint == fingerprint) {
        // Neither a size nor a date proves that a file is unchanged, so the inputs are read.
        let total = account.counts.input_bytes;
        let input_hash = pipeline::run(inputs, options, drop, |(), done| {
            progress(Progress { done, total, tokens: 0 });
            Ok(())
        })?;
        if input_hash == account.input_hash {
            return Ok(summarize(dataset, account, true));
        }
    }
    let message = format!(
        "{} already holds another dataset, made from other inputs or settings; give another \
         --out, or delete that one",
        options.out
    );
    Err(Error::new(ErrorKind::Exists, message))
}

fn summarize(dataset: &Dataset, account: Account, already_done: bool) -> Summary {
    let manifest = dataset.manifest();
    Summary {
        dataset: dataset.store().location().into(),
        already_done,
        content_hash: manifest.content_hash,
        shards: manifest.shards.len() as u64,
        stored_bytes: manifest.files().map(|file| file.size).sum(),
        engine: manifest.tokenizer.engine.clone(),
        eos: account.eos,
        bos: account.bos,
        counts: account.counts,
    }
}
