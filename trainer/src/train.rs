//! The loop of `shardmill train`. [`Run`] supervises it.

use std::time::Instant;

use serde::Deserialize;
use shardmill_store::{Error, Result};

use crate::{
    Backend, Breakdown, Event, Model, Options, Replay, Start, State, Step, Verdict,
    advice::BYTES_A_PARAMETER,
    export,
    feed::Feed,
    learner::{Learner, Observer, attachments},
    options::require,
    ranks::{Ranks, Stop},
    run::{Measured, Plan, Run, Trainee, recorded_job},
    setup,
    validation::Validation,
};

/// How far a loss in bfloat16 moves with the order of its sums.
const BF16_TOLERANCE: f64 = 5e-3;

/// Trains from the run's latest checkpoint, or from the start, and returns once the last step is
/// durable or the job has been stopped. An error from `observe` stops all ranks.
pub fn train(
    options: &Options,
    backend: &mut dyn Backend,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<()> {
    let ranks = Ranks::new(backend.group()?, options.tp);
    let outcome = job(options, None, backend, &ranks, &mut observe);
    leave(outcome.map(drop), backend, &ranks, &mut observe)
}

/// Computes a step of a run of [`train`] again, from the checkpoint before it and on any number of
/// ranks. It writes no checkpoint and no ledger.
pub fn replay(
    run_dir: &str,
    mut replay: Replay,
    backend: &mut dyn Backend,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<Verdict> {
    let ranks = Ranks::new(backend.group()?, 1);
    let found =
        ranks.first(|| Ok(recorded(run_dir, &replay, ranks.size())?.to_json()?.to_string()));
    let outcome = found.and_then(|text| {
        let garbled = |error: serde_json::Error| Stop::Together(Error::invalid(error.to_string()));
        let options: Options = serde_json::from_str(&text).map_err(garbled)?;
        replay.tolerance = replay.tolerance.or(options.bf16.then_some(BF16_TOLERANCE));
        let ranks = Ranks::new(ranks.group(), options.tp);
        let verdict = job(&options, Some(replay), backend, &ranks, &mut observe)?;
        verdict.ok_or_else(|| Stop::Together(Error::invalid("the replay has not ended")))
    });
    leave(outcome, backend, &ranks, &mut observe)
}

fn job(
    options: &Options,
    replay: Option<Replay>,
    backend: &mut dyn Backend,
    ranks: &Ranks,
    observe: &mut Observer<'_>,
) -> Result<Option<Verdict>, Stop> {
    let began = Instant::now();
    let (loader, model) = setup::prepare(options, backend, ranks)?;
    let files = (ranks.rank() == 0).then(|| attachments(&loader, &model)).transpose();
    let files = ranks.agree(files)?.unwrap_or_default();
    let (plan, witness) = (plan(options, backend, &model), backend.witness());
    let (plan, witness) = ranks.agree(plan.and_then(|plan| Ok((plan, witness?))))?;
    let mut learner = Learner { options, backend, observe, loader, model, files };
    let plan = Plan { replay, age: began.elapsed().as_secs_f64(), ..plan };
    let mut run = Run::start(plan, ranks.group(), witness, &mut learner)?;
    steps(&mut run, &mut learner, ranks).inspect_err(|stop| run.fail(&mut learner, stop))?;
    if run.state() == State::Finished {
        ranks.first(|| export::write(options, run.step()))?;
    }
    Ok(run.verdict().cloned())
}

fn steps(run: &mut Run, learner: &mut Learner<'_, '_>, ranks: &Ranks) -> Result<(), Stop> {
    let (options, resumed) = (learner.options, run.step());
    let has_steps = run.upcoming(learner)?.is_some();
    ranks.first(|| export::check_room(options, has_steps))?;
    let validation = ranks.agree(Validation::open(options, &learner.loader))?;
    let sources = learner.loader.summary(Some(options.steps.max(resumed)));
    let start = Start { resumed, ranks: ranks.size(), model: learner.model.clone(), sources };
    ranks.agree(learner.observe(Event::Started(&start)))?;

    let mut feed = Feed::default();
    while let Some(step) = run.next(learner)? {
        let (batch, all_loss_tokens) = feed.next(step, &mut learner.loader, run, ranks)?;
        feed.check_for_loss(all_loss_tokens, step, options.steps).map_err(Stop::Together)?;
        let (tokens, loss_tokens) = (batch.input_ids.len() as u64, batch.loss_tokens);
        let plan = Step {
            lr: options.lr_at(step),
            seed: options.seed_at(step, ranks.data_rank()),
            loss_scale: ranks.data_size() as f64 / all_loss_tokens.max(1) as f64,
            micro_batch_size: options.micro_batch_size.unwrap_or(batch.input_ids.shape()[0] as u64),
        };

        run.computing();
        let computed = learner.backend.step(batch, &plan).map_err(Stop::Alone)?;
        let Breakdown { rows, own_seconds } = learner.backend.breakdown().map_err(Stop::Alone)?;
        let (loss, grad_norm, lr) = (Some(computed.loss), Some(computed.grad_norm), Some(plan.lr));
        run.record(Measured { loss, loss_tokens, tokens, grad_norm, lr, own_seconds, rows });

        if options.validates_at(step) {
            run.validating();
            let losses = validation.losses(options, learner.backend, ranks, run)?;
            run.validated(losses);
        }
    }
    Ok(())
}

/// Tells of a failure that all ranks share, and leaves the job.
fn leave<T>(
    outcome: Result<T, Stop>,
    backend: &mut dyn Backend,
    ranks: &Ranks,
    observe: &mut Observer<'_>,
) -> Result<T> {
    let outcome = match outcome {
        Ok(value) => Ok(value),
        Err(Stop::Alone(error)) if ranks.size() == 1 => return Err(error),
        Err(Stop::Alone(error)) => return Err(error.context(format!("rank {}", ranks.rank()))),
        Err(Stop::Together(error)) => {
            // A launcher ends all ranks as soon as one has failed, so none may leave early.
            drop(ranks.agree(observe(Event::Failed(&error))));
            Err(error)
        }
    };
    backend.close();
    outcome
}

fn plan(options: &Options, backend: &dyn Backend, model: &Model) -> Result<Plan> {
    let checkpoints = shardmill_ckpt::Options {
        storage_timeout: options.storage_timeout,
        local_dir: options.local_dir.clone(),
        upload_limit: options.upload_limit,
        keep_last: options.keep_last,
        mirrors: options.mirrors.clone(),
        // Tensor-parallel peers compute their copies of a weight apart, and may round otherwise.
        check_replicas: Some(false),
        ..<_>::default()
    };
    Ok(Plan {
        run_dir: options.run_dir.clone(),
        steps: Some(options.steps),
        save_every: Some(options.save_every),
        supervision: options.supervision.clone(),
        checkpoints,
        weights: vec!["model".into()],
        settings: options.to_json()?.as_object().cloned().unwrap_or_default(),
        device: model.device.clone(),
        flops_per_token: backend.flops_per_token()?,
        bytes: BYTES_A_PARAMETER * model.parameters,
        builtin: true,
        ..Plan::default()
    })
}

/// The options of the job that took a step, for as many ranks as there are now.
fn recorded(run_dir: &str, replay: &Replay, ranks: usize) -> Result<Options> {
    let (job, step) = (recorded_job(run_dir, replay)?, replay.step);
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
    let mut options =
        Options::deserialize(serde_json::Value::from(job.settings)).map_err(unreadable)?;
    options.data = loader.sources.into_iter().map(|source| source.location).collect();
    (options.run_dir, options.export) = (run_dir.into(), None);
    // On fewer ranks, no more rows at once than fitted then.
    let rows = setup::batch_size_at(&options, step) / loader.world_size.max(1) as u64;
    options.micro_batch_size = options.micro_batch_size.or(Some(rows.max(1)));
    if !ranks.is_multiple_of(options.tp as usize) {
        (options.tp, options.fsdp) = (1, true);
    }
    require(options.dropout == 0.0 || ranks / options.tp as usize == loader.world_size, || {
        let then = job.ranks.len();
        format!("step {step} had dropout, which repeats only on its own {then} ranks; use torchrun")
    })?;
    Ok(options)
}
