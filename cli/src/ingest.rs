//! `shardmill ingest`.

use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;
use shardmill_ingest::{
    Element, Estimate, Executor, Options, Progress, Share, Special, Step, Summary, ingest,
    ingest_on, ingest_share,
};
use shardmill_store::Result;

use crate::{
    Host,
    info::{describe_rules, share},
    output::{Output, bytes, count, table},
    progress::{Measure, Meter},
};

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Do only this element's share of the tasks in a job array, with I from 0
    #[arg(long, value_name = "I/N", help_heading = "Many machines")]
    #[arg(conflicts_with_all = ["finish", "executor", "dry_run"])]
    task: Option<Element>,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    summary: Summary,
    seconds: f64,
}

/// glibc raises these two limits as large buffers are freed, until each thread's heap keeps tens of
/// megabytes. They are the whole process's, so the library leaves them alone.
fn keep_heaps_small() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` changes only where later allocations come from, and `limit` is ours.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        // Each heap reserves 64 MiB, and together they would take most of a small `ulimit -v`.
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        libc::getrlimit(libc::RLIMIT_AS, &raw mut limit);
        if let gibibytes @ ..16 = limit.rlim_cur >> 30 {
            libc::mallopt(libc::M_ARENA_MAX, gibibytes as i32 + 1);
        }
    }
}

pub(crate) fn run(arguments: &Arguments, output: &Output, host: &dyn Host) -> Result<()> {
    keep_heaps_small();
    let (options, start, mut meter) = (&arguments.options, Instant::now(), Meter::new());
    // It goes with the call, which clears the bar.
    let progress = move |progress| show(&mut meter, &progress);
    if let Some(element) = arguments.task {
        let share = ingest_share(element, options, progress)?;
        return output.result(&share, || describe_share(element, &share, options));
    }
    let summary = match options.executor {
        Executor::Ray if !options.dry_run => ingest_on(&mut *host.ray()?, options, progress)?,
        _ => ingest(options, progress)?,
    };
    let report = Report { summary, seconds: start.elapsed().as_secs_f64() };
    output.result(&report, || describe(&report))
}

fn show(meter: &mut Meter, progress: &Progress) {
    let &Progress { step, stage, stages, done, total, tokens, .. } = progress;
    let (measure, message) = match step {
        Step::Tokenizing if total == 0 => (Measure::Endless, format!("{} tokens", count(tokens))),
        Step::Tokenizing => (Measure::Bytes, format!("{} tokens", count(tokens))),
        Step::Checking => (Measure::Bytes, String::new()),
        _ => (Measure::Share, String::new()),
    };
    meter.show_stage(&format!("[{stage}/{stages}] {step}  "), measure, (done, total), message);
}

fn describe_share(element: Element, share: &Share, options: &Options) -> String {
    let &Share { tasks, all_tasks, .. } = share;
    match share.step {
        _ if share.already_done => format!("{} already holds this dataset", options.out),
        None => "Every task is done; run the same command with --finish in place of --task".into(),
        Some(step) => format!(
            "Element {element} has done its {tasks} of {all_tasks} {step} tasks; when all have, \
             run the same command with --finish in place of --task"
        ),
    }
}

fn describe(Report { summary, seconds }: &Report) -> String {
    let Summary { dataset, version, counts, engine, .. } = summary;
    let title = if summary.estimate.is_some() {
        format!("Nothing was written to {dataset}. A sample gave, in {seconds:.1} s:")
    } else if summary.already_done {
        format!("{dataset} already holds this dataset; there was nothing to do")
    } else {
        let version = if *version > 1 { format!("version {version} of ") } else { String::new() };
        let pace = match summary.resumed_tasks {
            // Tokens that are copied from a dataset have no text.
            0 if counts.text_bytes == 0 => {
                format!("at {} tokens a second", count((counts.tokens as f64 / seconds) as u64))
            }
            // Only the text that is kept has been counted.
            0 if counts.documents < counts.records => {
                format!(
                    "at {} of input a second",
                    bytes((counts.input_bytes as f64 / seconds) as u64)
                )
            }
            0 => format!(
                "at {} of text a second",
                bytes((counts.text_bytes as f64 / seconds) as u64)
            ),
            done => format!("with {done} of {} tasks done before", summary.tasks),
        };
        format!("Wrote {version}{dataset} in {seconds:.1} s, {pace}")
    };
    let special = |special: &Option<Special>| match special {
        Some(Special { token, id, source }) => format!("{token:?} (id {id}), from {source}"),
        None => "none added".into(),
    };
    let always =
        [(counts.documents, "documents"), (counts.empty, "empty"), (counts.rejected, "rejected")];
    let curated = [
        (counts.filtered, "filtered"),
        (counts.duplicates, "duplicates"),
        (counts.near_duplicates, "near duplicates"),
    ];
    let fates = always.into_iter().chain(curated.into_iter().filter(|(number, _)| *number > 0));
    let fates: Vec<_> = fates.map(|(number, fate)| format!("{} {fate}", count(number))).collect();
    let text =
        (counts.text_bytes > 0).then(|| format!(" from {} of text", bytes(counts.text_bytes)));
    let mut rows = vec![
        ("files", format!("{} ({})", count(counts.files), bytes(counts.input_bytes))),
        ("records", format!("{}: {}", count(counts.records), fates.join(", "))),
        ("tokens", count(counts.tokens) + &text.unwrap_or_default()),
        (
            "shards",
            format!(
                "{} ({} with origins and tokenizer)",
                count(summary.shards),
                bytes(summary.stored_bytes)
            ),
        ),
        ("end token", special(&summary.eos)),
        ("start token", special(&summary.bos)),
        ("engine", engine.clone()),
        ("content hash", summary.content_hash.to_string()),
    ];
    if let Some(share) = summary.loss_share {
        rows.insert(3, ("with loss", format!("{:.1}% of the dataset's tokens", 100.0 * share)));
    }
    if !counts.contaminated.is_empty() {
        let sets =
            counts.contaminated.iter().map(|(set, hits)| format!("{} in {set}", count(*hits)));
        rows.insert(2, ("evaluation hits", sets.collect::<Vec<_>>().join(", ")));
    }
    if counts.repaired > 0 {
        let what = "documents in which half a surrogate pair became U+FFFD";
        rows.insert(2, ("repaired", format!("{} {what}", count(counts.repaired))));
    }
    rows.extend(summary.rejects_file.clone().map(|file| ("rejects", file)));
    rows.extend(summary.dropped_file.clone().map(|file| ("dropped", file)));
    let rows: Vec<_> = rows.into_iter().map(|(name, value)| [format!("  {name}"), value]).collect();
    let parts = [
        Some(format!("{title}\n{}", table(&rows))),
        describe_rules(&counts.dropped_by_rule, counts.records),
        describe_splits(summary),
        summary.estimate.as_ref().map(describe_estimate),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

fn describe_splits(Summary { splits, .. }: &Summary) -> Option<String> {
    let all = splits.iter().map(|split| split.tokens).sum();
    let mut rows = vec![["value", "documents", "tokens", "", "dataset"].map(String::from)];
    rows.extend(splits.iter().map(|split| {
        let value =
            split.value.as_ref().map_or("(none)".into(), |it| format!("{:?}", format!("{it:.40}")));
        let share = share(split.tokens, all);
        [value, count(split.documents), count(split.tokens), share, split.dataset.clone()]
    }));
    (!splits.is_empty()).then(|| table(&rows))
}

fn describe_estimate(estimate: &Estimate) -> String {
    let time = indicatif::HumanDuration(Duration::from_secs_f64(estimate.seconds.max(1.0)));
    let rows = [
        ("documents", count(estimate.documents)),
        ("tokens", count(estimate.tokens)),
        ("size", bytes(estimate.stored_bytes)),
        ("time", format!("{time} on this machine")),
    ];
    let rows = rows.map(|(name, value)| [format!("  {name}"), value]);
    let (files, size) = (count(estimate.files), bytes(estimate.input_bytes));
    format!("Expected of the whole input, {size} in {files} file(s):\n{}", table(&rows))
}
