//! `shardmill copy`: a dataset or checkpoints, between any two stores.

use std::time::{Duration, Instant};

use clap::Args;
use shardmill_ckpt::{Reference, copy};
use shardmill_store::{
    Error, ErrorKind, Result, block_on,
    copy::{Copied, Only, Options, Progress},
    open, parse_bytes,
};

use crate::{
    output::printable,
    output::{Output, bytes, count},
    progress::Meter,
};

const REDRAW: Duration = Duration::from_millis(200);

#[derive(Args)]
pub(crate) struct Command {
    /// A path or a URL; with @STEP, @RUN:STEP or @latest, only that checkpoint or dataset version
    #[arg(value_name = "SRC")]
    source: String,
    /// A new place, or an earlier copy to bring up to date and repair
    #[arg(value_name = "DST")]
    destination: String,
    /// The most bytes a second, such as 50MB
    #[arg(long, value_name = "RATE", value_parser = rate)]
    limit: Option<u64>,
    /// Check only the sizes of what DST has committed, and do not read it
    #[arg(long)]
    quick: bool,
}

fn rate(text: &str) -> Result<u64> {
    Some(parse_bytes(text)?).filter(|rate| *rate > 0).ok_or(Error::invalid("it must be above 0"))
}

pub(crate) fn run(command: &Command, output: &Output) -> Result<()> {
    let named: Reference = command.source.parse()?;
    let only = (named.store != command.source).then(|| Only { run: named.run(), step: named.step });
    let (source, destination) = (open(&named.store)?, open(&command.destination)?);
    if command.destination.parse().is_ok_and(|to: Reference| to.store != command.destination) {
        return Err(Error::invalid(
            "a copy keeps its run and its step; name only the store as DST",
        ));
    }
    let (mut options, progress) = (Options::default(), Progress::default());
    (options.limit, options.quick) = (command.limit, command.quick);
    let start = Instant::now();
    let copied = block_on(async {
        let mut work =
            std::pin::pin!(copy(&source, &destination, only.as_ref(), &options, &progress));
        let mut meter = Meter::new();
        loop {
            if let Ok(copied) = tokio::time::timeout(REDRAW, &mut work).await {
                return copied;
            }
            let counts = progress.counts();
            // A file that is checked and then replaced counts twice.
            meter.show(
                counts.bytes_done,
                counts.bytes_expected.max(counts.bytes_done),
                String::new(),
            );
        }
    })?;
    output.result(&copied, || account(&copied, start.elapsed()))?;
    match copied.damaged.len() {
        0 => Ok(()),
        found => {
            let message =
                format!("{} is damaged in {found} place(s), which were left out", named.store);
            Err(Error::new(ErrorKind::Damaged, message))
        }
    }
}

fn account(copied: &Copied, time: Duration) -> String {
    let Copied { added, present, skipped, damaged, counts, .. } = copied;
    let mut lines = Vec::from_iter(added.iter().map(|item| format!("copied {item}")));
    let why = "which was pruned, or is older than the destination's newest";
    lines.extend(skipped.iter().map(|item| format!("skipped {item}, {why}")));
    lines.extend(counts.repaired.iter().map(|path| format!("repaired {path}")));
    lines.extend(damaged.iter().cloned());
    lines.push(format!(
        "{} copied and {} there already: wrote {} file(s), {}, in {:.1} s",
        added.len(),
        present.len(),
        count(counts.files_written),
        bytes(counts.bytes_written),
        time.as_secs_f64()
    ));
    Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
}
