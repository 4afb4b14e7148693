//! `shardmill data import` and `shardmill data export`.

use shardmill_ingest::{ExportOptions, ImportOptions};
use shardmill_store::Result;

use crate::{
    output::{Output, bytes, count, table},
    progress::Meter,
};

pub(crate) fn import(options: &ImportOptions, output: &Output) -> Result<()> {
    let mut meter = Meter::new();
    let made = shardmill_ingest::import(options, |done, all| meter.show(done, all, String::new()));
    drop(meter);
    let made = made?;
    output.result(&made, || {
        let rows = [
            ("files", count(made.files)),
            ("documents", format!("{}, and {} empty", count(made.documents), count(made.empty))),
            ("tokens", count(made.tokens)),
            ("vocabulary", count(made.vocab_size)),
            ("end id", made.eos.map_or("none".into(), |id| id.to_string())),
            ("content hash", made.content_hash.to_string()),
        ];
        let rows = rows.map(|(name, value)| [format!("  {name}"), value]);
        format!("Wrote {}\n{}", made.dataset, table(&rows))
    })
}

pub(crate) fn export(options: &ExportOptions, output: &Output) -> Result<()> {
    let mut meter = Meter::new();
    let made = shardmill_ingest::export(options, |done, all| meter.show(done, all, String::new()));
    drop(meter);
    let made = made?;
    output.result(&made, || {
        let width = made.id_bytes.map(|width| format!(" of {width} bytes")).unwrap_or_default();
        let (documents, tokens, size) =
            (count(made.documents), count(made.tokens), bytes(made.bytes));
        let files = made.files.join("\n  ");
        format!("Wrote {documents} documents and {tokens} ids{width} ({size}) to\n  {files}")
    })
}
