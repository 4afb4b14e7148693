//! `shardmill ingest`.

use std::time::Instant;

use serde::Serialize;
use shardmill_ingest::{Options, Special, Summary};
use shardmill_store::Result;

use crate::{
    output::{Output, bytes, count, table},
    progress::Meter,
};

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    summary: Summary,
    seconds: f64,
}

pub(crate) fn run(options: &Options, output: &Output) -> Result<()> {
    let (start, mut meter) = (Instant::now(), Meter::new());
    let summary = shardmill_ingest::ingest(options, |progress| {
        let done = match progress.tokens {
            0 => String::new(),
            tokens => format!("{} tokens", count(tokens)),
        };
        meter.show(progress.done, progress.total, done);
    });
    drop(meter);
    let report = Report { summary: summary?, seconds: start.elapsed().as_secs_f64() };
    output.result(&report, || describe(&report))
}

fn describe(Report { summary, seconds }: &Report) -> String {
    let Summary { dataset, counts, engine, .. } = summary;
    let title = if summary.already_done {
        format!("{dataset} already holds this dataset; there was nothing to do")
    } else {
        let rate = bytes((counts.text_bytes as f64 / seconds) as u64);
        format!("Wrote {dataset} in {seconds:.1} s, at {rate} of text a second")
    };
    let special = |special: &Option<Special>| match special {
        Some(Special { token, id, source }) => format!("{token:?} (id {id}), from {source}"),
        None => "none".into(),
    };
    let [records, documents, empty, rejected] =
        [counts.records, counts.documents, counts.empty, counts.rejected].map(count);
    let slow = match counts.slow_documents {
        slow if slow == 0 || slow == counts.documents => String::new(),
        slow => format!(" (documents left to 0.23: {})", count(slow)),
    };
    let mut rows = vec![
        ("files", format!("{} ({})", count(counts.files), bytes(counts.input_bytes))),
        (
            "records",
            format!("{records}: {documents} documents, {empty} empty, {rejected} rejected"),
        ),
        ("tokens", format!("{} from {} of text", count(counts.tokens), bytes(counts.text_bytes))),
        ("shards", format!("{} ({})", count(summary.shards), bytes(summary.stored_bytes))),
        ("end token", special(&summary.eos)),
        ("start token", special(&summary.bos)),
        ("engine", format!("{engine}{slow}")),
        ("content hash", summary.content_hash.to_string()),
    ];
    if counts.repaired > 0 {
        let what = "documents in which half a surrogate pair became U+FFFD";
        rows.insert(2, ("repaired", format!("{} {what}", count(counts.repaired))));
    }
    let rows: Vec<_> = rows.into_iter().map(|(name, value)| [format!("  {name}"), value]).collect();
    format!("{title}\n{}", table(&rows))
}
