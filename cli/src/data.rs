//! `shardmill data`: looking into a dataset, and exchanging its tokens.

use std::num::NonZero;

use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::json;
use shardmill_ingest::{ExportOptions, ImportOptions};
use shardmill_shards::{Dataset, Origin};
use shardmill_store::{Error, ErrorKind, Result};

use crate::{
    dropped, exchange, info,
    output::{Output, bytes, count, note, printable},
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
    /// The ranges of tokens that have no loss.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    masked: Vec<[usize; 2]>,
}

impl Line {
    fn describe(&self, with_origin: bool) -> String {
        let numbers = || self.ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ");
        let body = self.text.clone().unwrap_or_else(numbers);
        if !with_origin {
            return body;
        }
        let id = self.origin.id.as_ref().map(|id| format!(", id {id:?}")).unwrap_or_default();
        let origin = printable(&self.origin.to_string());
        let field = |(name, value): &(_, _)| printable(&format!(", {name} {value}"));
        let fields: String = self.origin.fields.iter().map(field).collect();
        format!("==> document {}, from {origin}{id}{fields} <==\n{body}", self.document)
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show a dataset's counts, sources, document lengths and tokenizer
    Info {
        /// A path or a URL
        dataset: String,
        /// Count sources and lengths over all shards, and not a sample of a large dataset's
        #[arg(long)]
        exact: bool,
    },
    /// Check every byte of a dataset, and name each damaged file
    Verify {
        /// A path or a URL
        dataset: String,
    },
    /// Print documents as text; with --json, also their ids, origins and kept fields
    Cat(Cat),
    /// Print the documents that an ingest left out, with the reason and the text from its input
    Dropped(dropped::Arguments),
    /// Make a dataset of another tool's tokens
    Import(ImportOptions),
    /// Write a dataset's tokens for another tool
    Export(ExportOptions),
}

#[derive(Args)]
pub(crate) struct Cat {
    /// A path or a URL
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
    /// Before each document, print its number, file, row, id and kept fields
    #[arg(long)]
    origin: bool,
}

pub(crate) fn run(command: Command, output: &Output) -> Result<()> {
    match command {
        Command::Info { dataset, exact } => info::run(&Dataset::open(&dataset)?, exact, output),
        Command::Verify { dataset } => verify(&Dataset::open(&dataset)?, output),
        Command::Cat(options) => cat(&options, output),
        Command::Dropped(arguments) => dropped::run(&arguments, output),
        Command::Import(options) => exchange::import(&options, output),
        Command::Export(options) => exchange::export(&options, output),
    }
}

fn verify(dataset: &Dataset, output: &Output) -> Result<()> {
    let (expected, location) = (dataset.manifest().stored_bytes(), dataset.store().location());
    let (mut meter, mut files, mut total) = (Meter::new(), 0u64, 0u64);
    let damage = dataset.verify(|size| {
        (files, total) = (files + 1, total.saturating_add(size));
        meter.show(total, expected.max(total), String::new());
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

fn cat(options: &Cat, output: &Output) -> Result<()> {
    let dataset = Dataset::open(&options.dataset)?;
    let as_ids = options.ids || !dataset.manifest().tokenizer.files.contains_key("tokenizer.json");
    let mut next = options.start;
    let end = next.saturating_add(options.limit.unwrap_or(u64::MAX));
    while let Some(left) = NonZero::new(end - next) {
        let documents = dataset.documents(next, left)?;
        let numbers = next..next + documents.len() as u64;
        next = numbers.end;
        for (document, origin) in documents.iter().zip(dataset.provenance(numbers)?) {
            let ids = document.to_vec();
            let text = (!as_ids).then(|| dataset.decode(&ids)).transpose()?;
            let range = |flips: &[usize]| [flips[0], flips.get(1).copied().unwrap_or(ids.len())];
            let masked = document.flips.chunks(2).map(range).collect();
            let line = Line { document: document.first_document, origin, text, ids, masked };
            output.result(&line, || line.describe(options.origin))?;
        }
        if next == dataset.manifest().documents {
            break;
        }
    }
    Ok(())
}
