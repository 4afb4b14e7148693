//! `shardmill data dropped`: the documents that an ingest left out, and why.

use clap::Args;
use shardmill_ingest::{DroppedDocument, dropped_documents};
use shardmill_shards::Dataset;
use shardmill_store::Result;

use crate::output::{Output, count, note, printable};

const CHARACTERS_SHOWN: usize = 1000;

#[derive(Args)]
pub(crate) struct Arguments {
    /// A path or a URL
    dataset: String,
    /// Only those whose rule starts so, such as filter, duplicate, gopher or rejected
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    /// How many documents
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: u64,
    /// Print whole texts, as --json does, and not their first 1,000 characters
    #[arg(long)]
    full: bool,
}

pub(crate) fn run(arguments: &Arguments, output: &Output) -> Result<()> {
    let dataset = Dataset::open(&arguments.dataset)?;
    let mut shown = 0;
    dropped_documents(
        &dataset,
        arguments.rule.as_deref().unwrap_or_default(),
        arguments.limit,
        |document| {
            shown += 1;
            output.result(&document, || describe(&document, arguments.full))
        },
    )?;
    match &arguments.rule {
        _ if shown == arguments.limit => {
            note(&format!("These are the first {shown}; --limit shows more."))
        }
        Some(rule) if shown == 0 => note(&format!(
            "Nothing was dropped under a rule that starts with {rule:?}; `shardmill data info` lists the rules."
        )),
        None if shown == 0 => note(&format!("{} lists no dropped documents.", arguments.dataset)),
        _ => {}
    }
    Ok(())
}

fn describe(document: &DroppedDocument, is_full: bool) -> String {
    let DroppedDocument { file, row, id, rule, details, .. } = document;
    let id = id.as_ref().map(|id| format!(", id {id:?}")).unwrap_or_default();
    let text = |value: &serde_json::Value| value.as_str().map(String::from);
    let copy_of = details.get("of").map(|of| {
        let within = text(&of["dataset"]).map(|it| format!(" in {it}")).unwrap_or_default();
        let alike = details.get("similarity").map(|it| format!(", similarity {it}"));
        let file = text(&of["file"]).unwrap_or_default();
        format!("it repeats {file}:{}{within}{}", of["row"], alike.unwrap_or_default())
    });
    let cause = details.get("cause").and_then(text).or(copy_of).unwrap_or_default();
    // A filter's cause already spells the condition that its rule is named after.
    let rule = if rule.starts_with("filter:") { "filter" } else { rule };
    let head = printable(&format!("==> {file}:{row}{id} <== {rule}: {cause}"));
    let Some(text) = &document.text else { return head };
    match text.char_indices().nth(CHARACTERS_SHOWN).filter(|_| !is_full) {
        Some((end, _)) => {
            let more = count(text[end..].chars().count() as u64);
            format!("{head}\n{}... ({more} more characters)\n", &text[..end])
        }
        None => format!("{head}\n{text}\n"),
    }
}
