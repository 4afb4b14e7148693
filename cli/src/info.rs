//! `shardmill data info`: what a dataset holds, and what its ingest left out.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use shardmill_ingest::Counts;
use shardmill_shards::{Dataset, Manifest, Survey};
use shardmill_store::{ErrorKind, Result};

use crate::output::{Output, bytes, count, table};

/// The counts of an ingest that stand for records left out.
const DROPPED: [&str; 5] = ["empty", "rejected", "filtered", "duplicates", "near_duplicates"];
const BAR_WIDTH: u64 = 40;

pub(crate) fn run(dataset: &Dataset, exact: bool, output: &Output) -> Result<()> {
    let (manifest, location) = (dataset.manifest(), dataset.store().location());
    let (tokenizer, stored) = (&manifest.tokenizer, manifest.stored_bytes());
    let survey = match dataset.survey(exact) {
        Err(error) if error.kind() == ErrorKind::Damaged => {
            log::warn!("sources and lengths are not shown: {error}");
            None
        }
        survey => Some(survey?),
    };
    let counts = &manifest.ingest["counts"];
    let dropped: Map<_, _> = DROPPED
        .iter()
        .map(|name| ((*name).into(), counts[name].as_u64().unwrap_or(0).into()))
        .collect();
    let rules = Counts::deserialize(counts).unwrap_or_default();
    let (rules, records) = (rules.dropped_by_rule, rules.records);
    let shard_bytes = manifest.shards.iter().fold(0, |sum, it| it.file.size.saturating_add(sum));
    let each = shard_bytes as f64 / manifest.tokens as f64;
    let text = counts["text_bytes"].as_f64().zip(counts["tokens"].as_f64());
    let text = text.filter(|(text, _)| *text > 0.0).map(|(text, tokens)| text / tokens);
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
        "shard_bytes": shard_bytes,
        "stored_bytes": stored,
        "stored_bytes_per_token": each,
        "text_bytes_per_token": text,
        "dropped": dropped,
        "dropped_by_rule": rules,
        "fields": manifest.fields,
        "survey": survey,
        "tokenizer": tokenizer,
        "ingest": manifest.ingest,
    });
    output.result(&value, || {
        let id = |id: Option<u32>| id.map_or("none".into(), |id| id.to_string());
        let [end, start, pad] = [tokenizer.eos, tokenizer.bos, tokenizer.pad].map(id);
        let masked = (manifest.loss_tokens < manifest.tokens).then_some(manifest.loss_tokens);
        let shards = format!("{}, of {}", count(manifest.shards.len() as u64), bytes(shard_bytes));
        // What a split has dropped is counted in the dataset of all its values.
        let is_split = manifest.ingest["split_by"].is_string();
        let width = manifest.token_width;
        let rows = [
            ("dataset", Some(format!("{location}, version {}", dataset.version()))),
            ("documents", Some(count(manifest.documents))),
            ("tokens", Some(format!("{}, as {width}-byte ids", count(manifest.tokens)))),
            ("with loss", masked.map(|n| format!("{} ({})", count(n), share(n, manifest.tokens)))),
            ("dropped", (!is_split).then(|| describe_dropped(&dropped))),
            ("kept fields", Some(manifest.fields.join(", ")).filter(|names| !names.is_empty())),
            ("shards", Some(format!("{shards}, {each:.2} bytes a token"))),
            ("stored", Some(format!("{}, with origins and tokenizer", bytes(stored)))),
            ("text", text.map(|each| format!("{each:.2} bytes a token"))),
            ("tokenizer", Some(format!("{}, run by {}", tokenizer.name, tokenizer.engine))),
            (
                "vocabulary",
                Some(format!("{}, hash {}", count(tokenizer.vocab_size), tokenizer.hash)),
            ),
            ("special ids", Some(format!("end {end}, start {start}, padding {pad}"))),
            ("content hash", Some(manifest.content_hash.to_string())),
        ];
        let rows: Vec<_> =
            rows.into_iter().filter_map(|(name, value)| Some([name.into(), value?])).collect();
        let survey = survey.as_ref().map(|survey| describe_survey(survey, manifest));
        [table(&rows)]
            .into_iter()
            .chain(describe_rules(&rules, records))
            .chain(survey)
            .collect::<Vec<_>>()
            .join("\n\n")
    })
}

/// The table of drops by rule, with the commonest first, if there are any.
pub(crate) fn describe_rules(rules: &BTreeMap<String, u64>, records: u64) -> Option<String> {
    let mut rules: Vec<_> = rules.iter().collect();
    rules.sort_by_key(|(_, number)| Reverse(**number));
    let mut rows = vec![["dropped by", "records", ""].map(String::from)];
    rows.extend(rules.iter().map(|&(rule, &n)| [rule.clone(), count(n), share(n, records)]));
    (!rules.is_empty()).then(|| table(&rows))
}

pub(crate) fn share(part: u64, all: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / all as f64)
}

fn describe_dropped(dropped: &Map<String, Value>) -> String {
    let phrase = |name: &&str| {
        let number = dropped[*name].as_u64().filter(|number| *number > 0)?;
        Some(format!("{} {}", count(number), name.replace('_', " ")))
    };
    let phrases: Vec<_> = DROPPED.iter().filter_map(phrase).collect();
    if phrases.is_empty() { "nothing".into() } else { phrases.join(", ") }
}

fn describe_survey(survey: &Survey, manifest: &Manifest) -> String {
    let mut sources = vec![["source", "documents", "tokens", ""].map(String::from)];
    sources.extend(survey.sources.iter().map(|group| {
        let name = group.key.clone().unwrap_or_else(|| "(all others)".into());
        [name, count(group.documents), count(group.tokens), share(group.tokens, manifest.tokens)]
    }));
    let most = survey.lengths.iter().map(|group| group.documents).fold(1, u64::max);
    let mut lengths = vec![["length in tokens", "documents", "tokens", ""].map(String::from)];
    lengths.extend(survey.lengths.iter().map(|group| {
        let range = format!("{} to {}", count(group.key), count(2 * group.key - 1));
        let bar = "#".repeat((group.documents * BAR_WIDTH).div_ceil(most) as usize);
        [range, count(group.documents), count(group.tokens), bar]
    }));
    let mut text = format!("{}\n\n{}", table(&sources), table(&lengths));
    if survey.shards_read < manifest.shards.len() {
        let read = survey.shards_read;
        text += &format!("\n\nThese tables are estimates from {read} shards; --exact reads all.");
    }
    text
}
