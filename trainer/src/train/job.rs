//! One job of the loop, from its setup to its end. [`Run`] supervises it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::json;
use shardmill_ckpt::{Group, GroupError};
use shardmill_loader::LoaderOptions;
use shardmill_store::{Error, Result};

use super::{
    backend::{Backend, BatchSize, Model, Step},
    event::{Event, Start},
    export,
    feed::{Feed, Taken},
    options::Options,
    setup::{self, Prepared},
    state::{BackendState, Observer, attachments, measured},
    validation::Validation,
};
use crate::{
    check::require,
    ledger::{Ledger, RunState},
    supervisor::{BF16_TOLERANCE, Measured, Plan, Replay, Run, Verdict, seed_at},
};

/// A checkpoint's bytes for each parameter: the weight and AdamW's two moments, in float32.
pub const BYTES_PER_PARAMETER: u64 = 12;

/// Trains from the run's latest checkpoint, or from the start, and returns once the last step is
/// durable or the job has been stopped. An error from `observe` stops all ranks.
pub fn train(
    options: &Options,
    backend: &mut dyn Backend,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<()> {
    let group = backend.group()?.into();
    let outcome = job(options, None, backend, &group, &mut observe);
    leave(outcome.map(drop), backend, &*group, &mut observe)
}

/// Computes a step of a run of [`train`] again, from the checkpoint before it and on any number of
/// ranks. It writes no checkpoint and no ledger.
pub fn replay(
    run_dir: &str,
    mut replay: Replay,
    backend: &mut dyn Backend,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<Verdict> {
    let group: Arc<dyn Group> = backend.group()?.into();
    let found = group.broadcast("recorded options", || {
        Ok(json!(recorded(run_dir, &replay, group.size())?).to_string())
    });
    let outcome = found.and_then(|text| {
        let garbled =
            |error: serde_json::Error| GroupError::Together(Error::invalid(error.to_string()));
        let options: Options = serde_json::from_str(&text).map_err(garbled)?;
        replay.tolerance = replay.tolerance.or(options.parallel.bf16.then_some(BF16_TOLERANCE));
        let verdict = job(&options, Some(replay), backend, &group, &mut observe)?;
        verdict.ok_or_else(|| GroupError::Together(Error::invalid("the replay has not ended")))
    });
    leave(outcome, backend, &*group, &mut observe)
}

fn job(
    options: &Options,
    replay: Option<Replay>,
    backend: &mut dyn Backend,
    group: &Arc<dyn Group>,
    observe: &mut Observer<'_>,
) -> Result<Option<Verdict>, GroupError> {
    let began = Instant::now();
    let Prepared { loader, model, expects_checkpoint } =
        setup::prepare(options, replay.is_none(), backend, &**group)?;
    let files = (group.rank() == 0).then(|| attachments(&loader, &model)).transpose();
    let files = group.agree("attachments", files)?.unwrap_or_default();
    let plan = group.agree("plan", plan(options, backend, &model))?;
    let stacks = group.agree("stacks", backend.stack_provider())?;
    let launched = <_>::default();
    let state = BackendState {
        options,
        backend,
        observe,
        loader,
        model,
        files,
        launched,
        expects_checkpoint,
    };
    let plan = Plan { replay, age: began.elapsed().as_secs_f64(), ..plan };
    let mut run = Run::start(plan, Arc::clone(group), stacks, state)?;
    steps(&mut run, &**group).inspect_err(|error| run.fail(error))?;
    if run.run_state() == RunState::Finished {
        group.broadcast("export", || export::write(options, &run.job.history(), run.step()))?;
    }
    Ok(run.verdict)
}

fn steps(run: &mut Run<BackendState<'_>>, group: &dyn Group) -> Result<(), GroupError> {
    let options = run.job.state.options;
    let resumed = run.step();
    let has_steps = run.job.upcoming()?.is_some();
    let state = &mut run.job.state;
    group.broadcast("export folder", || export::check_room(options, has_steps))?;
    let validation = group.agree("validation", Validation::open(options, &state.loader))?;
    let sources = state.loader.summary(Some(options.steps.max(resumed)));
    let start = Start { resumed, ranks: group.size(), model: state.model.clone(), sources };
    group.agree("started", (state.observe)(Event::Started(&start)))?;

    let &LoaderOptions { rank, world_size, .. } = state.loader.options();
    let mut feed = Feed::default();
    while let Some(step) = run.next_step()? {
        let (Taken { batch, size }, all_loss_tokens) = feed.next(step, &mut run.job)?;
        feed.check_for_loss(all_loss_tokens, step, options.steps).map_err(GroupError::Together)?;
        let BatchSize { tokens, loss_tokens, .. } = size;
        let plan = Step {
            lr: options.lr_at(step),
            seed: seed_at(options.seed, step, rank),
            loss_scale: world_size as f64 / all_loss_tokens.max(1) as f64,
            micro_batch_size: options.micro_batch_rows(size),
        };

        run.computing();
        let known = Measured { loss_tokens, tokens, lr: Some(plan.lr), ..Measured::default() };
        let state = &mut run.job.state;
        if let Some(batch) = batch {
            let computed = state.backend.step(batch, &plan).map_err(GroupError::Alone)?;
            run.record(measured(known, computed));
        } else if let Some(queue) = state.backend.queue() {
            let blocked = queue.launch(&plan).map_err(GroupError::Alone)?;
            state.launched.push_back(known);
            run.blocked_by_save(Duration::try_from_secs_f64(blocked).unwrap_or_default());
            run.record_pending();
        }

        if options.validates_at(step) {
            run.validating().map_err(GroupError::Alone)?;
            let losses = validation.losses(&mut run.job)?;
            run.validated(losses);
        }
    }
    Ok(())
}

/// Tells of a failure that all ranks share, and leaves the job.
fn leave<T>(
    outcome: Result<T, GroupError>,
    backend: &mut dyn Backend,
    group: &dyn Group,
    observe: &mut Observer<'_>,
) -> Result<T> {
    let outcome = match outcome {
        Ok(value) => Ok(value),
        Err(GroupError::Alone(error)) if group.size() == 1 => return Err(error),
        Err(GroupError::Alone(error)) => {
            return Err(error.context(format!("rank {}", group.rank())));
        }
        Err(GroupError::Together(error)) => {
            // A launcher ends all ranks as soon as one has failed, so none may leave early.
            drop(group.agree("failed", observe(Event::Failed(&error))));
            Err(error)
        }
    };
    backend.close();
    outcome
}

fn plan(options: &Options, backend: &dyn Backend, model: &Model) -> Result<Plan> {
    let checkpoints = shardmill_ckpt::Options {
        // Tensor-parallel peers compute their copies of a weight apart, and may round otherwise.
        check_replicas: options.checkpoints.check_replicas.or(Some(false)),
        ..options.checkpoints.clone()
    };
    Ok(Plan {
        run_dir: options.run_dir.clone(),
        steps: Some(options.steps),
        save_every: options.supervision.save_minutes.is_none().then_some(options.save_every),
        supervision: options.supervision.clone(),
        checkpoints,
        weights: vec!["model".into()],
        settings: options.to_map(),
        device: model.device.clone(),
        gpu: model.gpu,
        flops_per_token: backend.flops_per_token()?,
        bytes: BYTES_PER_PARAMETER * model.parameters,
        builtin: true,
        ..Plan::default()
    })
}

/// The options of the job that took a step, for as many ranks as there are now.
fn recorded(run_dir: &str, replay: &Replay, ranks: usize) -> Result<Options> {
    let (ledger, step) = (Ledger::read(run_dir)?, replay.step);
    let job = &ledger.find_taken(step, replay.job)?.0.job;
    require(job.builtin, || {
        format!(
            "{run_dir} is not a run of `shardmill train`; start its own script with \
             shardmill.Run(..., replay={step})"
        )
    })?;
    let loader = job.loader_options()?;
    // A setting that this release does not know may change what the step computes.
    let unreadable = |error| {
        Error::invalid(format!(
            "cannot read the settings of {run_dir}: {error}; replay it with the release that ran it"
        ))
    };
    let mut options = Options::deserialize(&job.settings).map_err(unreadable)?;
    options.data = loader.sources.into_iter().map(|source| source.location).collect();
    options.run_dir = run_dir.into();
    options.export = None;
    options.supervision.keep_best = None;
    // On fewer ranks, no more rows at once than fitted then.
    let rows = options.batch_size_at(step) / loader.world_size.max(1) as u64;
    options.parallel.micro_batch_size = options.parallel.micro_batch_size.or(Some(rows.max(1)));
    if !ranks.is_multiple_of(options.parallel.tp as usize) {
        options.parallel.tp = 1;
        options.parallel.fsdp = true;
    }
    let has_same_rows = ranks / options.parallel.tp as usize == loader.world_size;
    require(options.optimizer.dropout == 0.0 || has_same_rows, || {
        let then = job.ranks.len();
        format!("step {step} had dropout, which repeats only on its own {then} ranks; use torchrun")
    })?;
    Ok(options)
}
