//! `shardmill ckpt import`, `export`, `average` and `diff`.

use clap::Subcommand;
use shardmill_ckpt::{Reference, listing};
use shardmill_convert::{
    self as convert, AverageOptions, Averaged, Change, Converted, Diff, ExportOptions,
    ImportOptions, Progress,
};
use shardmill_store::Result;

use super::which::{Which, name};
use crate::{
    output::{Output, bytes, count, printable, table},
    progress::Meter,
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Save safetensors, a PyTorch distributed checkpoint (DCP) or a torch.save file as a checkpoint
    #[command(mut_arg("step", |step| step.help("The step that it becomes [default: Megatron's iteration, or else 0]")))]
    #[command(mut_arg("run", |run| run.help("The run that it joins [default: main]")))]
    Import {
        /// A folder, or one file: a path or a bucket URL (s3://, gs://, az://)
        #[arg(value_name = "SRC")]
        source: String,
        #[command(flatten)]
        to: Which,
        #[command(flatten)]
        options: ImportOptions,
    },
    /// Write a checkpoint's model as safetensors with its config and tokenizer, or all of it as DCP
    #[command(mut_arg("step", |step| step.help("The step [default: the latest]")))]
    #[command(mut_arg("run", |run| run.help("The run [default: main]")))]
    Export {
        #[command(flatten)]
        which: Which,
        /// The folder to write: a path or a bucket URL (s3://, gs://, az://)
        out: String,
        #[command(flatten)]
        options: ExportOptions,
    },
    /// Save the mean of several checkpoints' weights as a checkpoint
    Average {
        /// Each is STORE, STORE@STEP or STORE@RUN:STEP. The last one gives what is not averaged
        #[arg(value_name = "CHECKPOINT", required = true, num_args = 2..)]
        sources: Vec<Reference>,
        /// Where to save it [default step: their greatest; default run: main, or average if main is a training run]
        #[arg(long, value_name = "STORE")]
        out: Reference,
        #[command(flatten)]
        options: AverageOptions,
    },
    /// Say which tensors of two checkpoints differ, and by how much
    Diff {
        /// STORE, STORE@STEP or STORE@RUN:STEP
        first: Reference,
        /// The checkpoint to compare it with
        second: Reference,
        /// Fail when one call to storage makes no progress for this long [default: 300]
        #[arg(long, value_name = "SECONDS")]
        storage_timeout: Option<f64>,
    },
}

pub(crate) fn run(command: Command, output: &Output) -> Result<()> {
    match command {
        Command::Import { source, to, options } => {
            let to = to.reference();
            let done = metered(|progress| convert::import(&source, &to, &options, None, progress))?;
            let title = format!("Imported {} in {}", name(&done.run, done.step), to.store);
            output.result(&done, || summary(&title, &done))
        }
        Command::Export { which, out, options } => {
            let checkpoint = which.reference().open_with_timeout(options.storage_timeout)?;
            let folder = shardmill_store::open_with_timeout(&out, options.storage_timeout)?;
            let done = metered(|progress| {
                convert::export(&checkpoint, &*folder, &options, None, progress)
            })?;
            let title = format!("Exported {} to {out}", name(&done.run, done.step));
            output.result(&done, || summary(&title, &done))
        }
        Command::Average { sources, out, options } => {
            let done = metered(|progress| convert::average(&sources, &out, &options, progress))?;
            output.result(&done, || averaged(sources.len(), &out.store, &done))
        }
        Command::Diff { first, second, storage_timeout } => {
            let first = first.open_with_timeout(storage_timeout)?;
            let second = second.open_with_timeout(storage_timeout)?;
            let diff = metered(|progress| convert::diff(&first, &second, progress))?;
            output.result(&diff, || differences(&diff))
        }
    }
}

fn metered<T>(work: impl FnOnce(Progress<'_>) -> T) -> T {
    let mut meter = Meter::new();
    work(&mut |done, total| meter.show(done, total, String::new()))
}

fn summary(title: &str, done: &Converted) -> String {
    let mut rows = vec![("tensors", format!("{} ({})", count(done.tensors), bytes(done.bytes)))];
    rows.extend((done.values > 0).then(|| ("values", count(done.values))));
    rows.extend((!done.files.is_empty()).then(|| ("files", done.files.join(", "))));
    rows.extend(done.skipped.iter().map(|s| ("skipped", format!("{}: {}", s.key, s.reason))));
    titled(title, rows)
}

fn averaged(sources: usize, store: &str, done: &Averaged) -> String {
    let mut rows = vec![("tensors", format!("{} ({})", count(done.tensors), bytes(done.bytes)))];
    rows.extend((!done.from_last.is_empty()).then(|| ("from the last", listing(&done.from_last))));
    rows.extend((!done.files.is_empty()).then(|| ("files", done.files.join(", "))));
    titled(&format!("Averaged {sources} checkpoints as {store}@{}:{}", done.run, done.step), rows)
}

fn titled(title: &str, rows: Vec<(&str, String)>) -> String {
    let rows = rows.into_iter().map(|(label, text)| [format!("  {label}"), printable(&text)]);
    format!("{title}\n{}", table(&Vec::from_iter(rows)))
}

fn differences(diff: &Diff) -> String {
    let mut parts = Vec::new();
    if !diff.tensors.is_empty() {
        let heading = ["tensor", "changed", "max abs", "relative", ""].map(String::from);
        parts.push(table(&Vec::from_iter(
            [heading].into_iter().chain(diff.tensors.iter().map(row)),
        )));
    }
    let lists = [
        ("another value", &diff.values),
        ("only in the first", &diff.only_first),
        ("only in the second", &diff.only_second),
    ];
    let keys = lists.iter().flat_map(|(what, keys)| keys.iter().map(|key| (key, *what)));
    let keys = Vec::from_iter(keys.map(|(key, what)| [printable(key), what.into()]));
    parts.extend((!keys.is_empty()).then(|| table(&keys)));
    let (same, differing) = (count(diff.same), count(diff.tensors.len() as u64));
    parts.push(match diff.equal {
        true => format!("The checkpoints are equal, in all {same} tensor(s)"),
        false => format!("{differing} tensor(s) differ, and {same} are the same"),
    });
    parts.join("\n\n")
}

fn row(change: &Change) -> [String; 5] {
    let Change { dtypes, shapes, .. } = change;
    let figure = |figure: Option<f64>| figure.map_or("-".into(), |figure| format!("{figure:.3e}"));
    let of = |changed| format!("{} of {}", count(changed), count(shapes[0].iter().product()));
    let notes = [
        (dtypes[0] != dtypes[1]).then(|| format!("{} -> {}", dtypes[0], dtypes[1])),
        (shapes[0] != shapes[1]).then(|| format!("{:?} -> {:?}", shapes[0], shapes[1])),
        change.non_finite.filter(|n| *n > 0).map(|n| format!("{} infinite or NaN", count(n))),
    ];
    [
        printable(&change.key),
        change.changed.map_or("-".into(), of),
        figure(change.max_abs),
        figure(change.relative),
        printable(&Vec::from_iter(notes.into_iter().flatten()).join(", ")),
    ]
}
