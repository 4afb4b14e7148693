//! `shardmill train`.

use clap::Args;
use shardmill_store::{Error, Result};
use shardmill_trainer::{Event, Options, Start, StepReport, Totals};

use crate::{
    Host,
    output::{Output, count, note},
};

#[derive(Args)]
pub(crate) struct Arguments {
    /// A TOML file whose keys are these flags, as in seq_len = 2048; flags given here win
    ///
    /// A key may have _ or -, and a schedule is a string. Paths are relative to the working
    /// directory. The file may have up to 32 MiB.
    #[arg(long, value_name = "FILE")]
    config: Option<std::path::PathBuf>,
    #[command(flatten)]
    pub options: Options,
}

/// One rank speaks for all.
pub(crate) fn tell_failure(error: &Error, speaks: bool, output: &Output) {
    if speaks {
        output.failure(error);
    }
    output.failure_is_told();
}

pub(crate) fn run(options: &Options, output: &Output, host: &dyn Host) -> Result<()> {
    let mut backend = host.backend()?;
    let speaks = backend.group()?.rank() == 0;
    shardmill_trainer::train(options, &mut *backend, |event| {
        match event {
            Event::Failed(error) => tell_failure(error, speaks, output),
            _ if !speaks => {}
            Event::Started(start) => note(&describe_start(options, start)),
            Event::Stepped(step) => {
                // Unlike a listing, a run is not done just because its reader has gone.
                let stopped = |e| Error::invalid(format!("stopped at step {}: {e}", step.step));
                output.result(step, || describe_step(options, step)).map_err(stopped)?;
            }
            Event::Saved(saved) => {
                note(&format!("Saved step {}, durable after {:.2} s", saved.step, saved.seconds));
            }
            Event::Finished(totals) => note(&describe_end(options, totals)),
        }
        Ok(())
    })
}

fn describe_start(options: &Options, start: &Start) -> String {
    let Start { resumed, ranks, model, sources, .. } = start;
    let layout = match (ranks, options.parallel.tp) {
        (1, _) => "one process".into(),
        (_, 1) if options.parallel.fsdp => format!("{ranks} ranks with FSDP"),
        (_, 1) => format!("{ranks} ranks with DDP"),
        (_, tp) => format!("{ranks} ranks with FSDP and tensor parallelism of {tp}"),
    };
    let (name, parameters) = (&options.model, count(model.parameters));
    let mut lines =
        vec![format!("Training {name} ({parameters} parameters) on {}, {layout}", model.device)];
    lines.extend(sources.iter().map(|source| {
        let (rows, epochs) = (count(source.samples), source.epochs);
        format!("  {}: {rows} rows, {epochs:.3} epochs", source.source)
    }));
    lines.extend((*resumed > 0).then(|| format!("Resumed from step {resumed}")));
    lines.join("\n")
}

fn describe_step(Options { steps, .. }: &Options, step: &StepReport) -> String {
    let mfu = step.mfu.map_or(String::new(), |mfu| format!("  MFU {:.1}%", mfu * 100.0));
    let losses =
        step.validation.iter().map(|(name, it)| format!("\n  validation loss {it:7.4}  {name}"));
    format!(
        "step {:>width$}/{steps}  loss {:7.4}  grad norm {:6.3}  lr {:.2e}  {:>7} tokens/s  \
         data wait {:.1} ms  save blocked {:.1} ms{mfu}{}",
        step.step,
        step.loss,
        step.grad_norm,
        step.lr,
        count(step.tokens_per_second as u64),
        step.data_wait_seconds * 1e3,
        step.save_blocked_seconds * 1e3,
        String::from_iter(losses),
        width = steps.to_string().len(),
    )
}

fn describe_end(options: &Options, totals: &Totals) -> String {
    let &Totals { steps, tokens, seconds, data_wait_seconds, save_blocked_seconds, .. } = totals;
    if let Some(reason) = &totals.stopped {
        return format!("Stopped at step {}, with nothing lost, by {reason}", totals.step);
    }
    if steps == 0 {
        let Options { run_dir, steps, .. } = options;
        return format!("{run_dir} has already reached step {steps}; raise --steps to go on");
    }
    format!(
        "Finished at step {} after {seconds:.1} s, at {} tokens a second; waited \
         {data_wait_seconds:.2} s for data and {save_blocked_seconds:.2} s for saves",
        totals.step,
        count((tokens as f64 / seconds) as u64),
    )
}
