//! `shardmill data`: looking into a dataset.

use std::num::NonZero;

use clap::Subcommand;
use serde::Serialize;
use serde_json::json;
use shardmill_shards::{Dataset, Manifest, Origin};
use shardmill_store::{Error, ErrorKind, Result};

use crate::{
    output::{Output, bytes, count, note, table},
    progress::Meter,
};

/// A document, as `cat` prints it.
#[derive(Serialize)]
struct Line {
    document: u64,
    #[serde(flatten)]
    origin: Origin,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    ids: Vec<u32>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show a dataset's counts, tokenizer and content hash
    Info {
        /// A path or an s3:// URL
        dataset: String,
    },
    /// Check every byte of a dataset, and name each damaged file
    Verify {
        /// A path or an s3:// URL
        dataset: String,
    },
    /// Print documents as text; with --json, also their ids and where they came from
    Cat {
        /// A path or an s3:// URL
        dataset: String,
        /// The first document, from 0
        #[arg(long, value_name = "N", default_value_t = 0)]
        start: u64,
        /// How many documents [default: all]
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
        /// Print token ids in place of text
        #[arg(long)]
        ids: bool,
    },
}

pub(crate) fn run(command: Command, output: &Output) -> Result<()> {
    match command {
        Command::Info { dataset } => info(&Dataset::open(&dataset)?, output),
        Command::Verify { dataset } => verify(&Dataset::open(&dataset)?, output),
        Command::Cat { dataset, start, limit, ids } => {
            cat(&Dataset::open(&dataset)?, start, limit.unwrap_or(u64::MAX), ids, output)
        }
    }
}

fn stored_bytes(manifest: &Manifest) -> u64 {
    manifest.files().fold(0, |sum, file| file.size.saturating_add(sum))
}

fn info(dataset: &Dataset, output: &Output) -> Result<()> {
    let (manifest, location) = (dataset.manifest(), dataset.store().location());
    let (tokenizer, stored) = (&manifest.tokenizer, stored_bytes(manifest));
    let value = json!({
        "dataset": location,
        "version": dataset.version(),
        "content_hash": manifest.content_hash,
        "documents": manifest.documents,
        "tokens": manifest.tokens,
        "loss_tokens": manifest.loss_tokens,
        "token_width": manifest.token_width,
        "frame_tokens": manifest.frame_tokens,
        "shards": manifest.shards.len(),
        "stored_bytes": stored,
        "tokenizer": tokenizer,
        "ingest": manifest.ingest,
    });
    output.result(&value, || {
        let id = |id: Option<u32>| id.map_or("none".into(), |id| id.to_string());
        let each = stored as f64 / manifest.tokens as f64;
        let [end, start, pad] = [tokenizer.eos, tokenizer.bos, tokenizer.pad].map(id);
        let rows = [
            ("dataset", format!("{location}, version {}", dataset.version())),
            ("documents", count(manifest.documents)),
            ("tokens", format!("{}, as {}-byte ids", count(manifest.tokens), manifest.token_width)),
            ("shards", count(manifest.shards.len() as u64)),
            ("stored", format!("{}, {each:.2} bytes a token", bytes(stored))),
            ("tokenizer", format!("{}, run by {}", tokenizer.name, tokenizer.engine)),
            ("vocabulary", format!("{}, hash {}", count(tokenizer.vocab_size), tokenizer.hash)),
            ("special ids", format!("end {end}, start {start}, padding {pad}")),
            ("content hash", manifest.content_hash.to_string()),
        ];
        table(&rows.map(|(name, value)| [name.into(), value]))
    })
}

fn verify(dataset: &Dataset, output: &Output) -> Result<()> {
    let (manifest, location) = (dataset.manifest(), dataset.store().location());
    let (total, files) = (stored_bytes(manifest), manifest.files().count() as u64);
    let (mut meter, mut done) = (Meter::new(), 0u64);
    let damage = dataset.verify(|size| {
        done = done.saturating_add(size);
        meter.show(done, total, String::new());
    })?;
    drop(meter);
    let damaged: Vec<_> = damage.iter().map(Error::to_string).collect();
    let value = json!({
        "dataset": location,
        "ok": damaged.is_empty(),
        "files": files,
        "bytes": total,
        "damaged": damaged,
    });
    output.result(&value, || match damaged.len() {
        0 => format!("{location} is intact: {} files, {}", count(files), bytes(total)),
        wrong => format!("{location}: damage in {wrong} of {} files", count(files)),
    })?;
    let Some((last, others)) = damaged.split_last() else { return Ok(()) };
    others.iter().for_each(|damage| note(&format!("error: {damage}")));
    Err(Error::new(ErrorKind::Damaged, last))
}

fn cat(dataset: &Dataset, start: u64, limit: u64, as_ids: bool, output: &Output) -> Result<()> {
    let (mut next, end) = (start, start.saturating_add(limit));
    while let Some(left) = NonZero::new(end - next) {
        let documents = dataset.documents(next, left)?;
        let numbers = next..next + documents.len() as u64;
        next = numbers.end;
        for (document, origin) in documents.iter().zip(dataset.provenance(numbers)?) {
            let ids = document.to_vec();
            let text = (!as_ids).then(|| dataset.decode(&ids)).transpose()?;
            let line = Line { document: document.first_document, origin, text, ids };
            let numbers = || line.ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ");
            output.result(&line, || line.text.clone().unwrap_or_else(numbers))?;
        }
        if next == dataset.manifest().documents {
            break;
        }
    }
    Ok(())
}
