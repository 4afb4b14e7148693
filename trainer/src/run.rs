//! The loop.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shardmill_loader::{Batch, Loader};
use shardmill_store::{Error, Result};

use crate::{
    Backend, Computed, Event, Options, Start, Step, StepReport, Totals,
    ranks::{Ranks, Stop},
    saves::Saves,
    setup,
};

type Observer<'a> = dyn FnMut(Event<'_>) -> Result<()> + 'a;

/// Trains from the run's latest checkpoint, or from the start, and returns once the last step is
/// durable. An error from `observe` stops all ranks.
pub fn train(
    options: &Options,
    backend: &mut dyn Backend,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<()> {
    let ranks = Ranks::new(backend.group()?, options.tp);
    let outcome = match run(options, backend, &ranks, &mut observe) {
        Ok(()) => Ok(()),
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

fn run(
    options: &Options,
    backend: &mut dyn Backend,
    ranks: &Ranks,
    observe: &mut Observer<'_>,
) -> Result<(), Stop> {
    let (mut loader, model) = setup::prepare(options, backend, ranks)?;
    let mut saves = ranks.agree(Saves::open(options, backend, &loader, &model))?;
    let resumed = ranks.agree(saves.resume(options, backend, &mut loader, &model))?;
    let sources = loader.summary(Some(options.steps.max(resumed)));
    ranks.agree(observe(Event::Started(&Start {
        resumed,
        ranks: ranks.size(),
        model,
        sources,
    })))?;

    let (mark, totals) = (Instant::now(), Totals::default());
    let mut job = Job { options, backend, ranks, observe, loader, saves, mark, totals };
    let outcome = job.finish_from(resumed);
    if matches!(outcome, Err(Stop::Together(_))) || ranks.size() == 1 {
        // A save that is under way is still worth having.
        drop(job.settle());
    }
    outcome
}

/// One process's part in a run, from a start or a resume to the end.
struct Job<'a, 'b> {
    options: &'a Options,
    backend: &'a mut dyn Backend,
    ranks: &'a Ranks,
    observe: &'a mut Observer<'b>,
    loader: Loader,
    saves: Saves,
    /// When the last step ended.
    mark: Instant,
    totals: Totals,
}

/// What each rank tells the others before a step.
#[derive(Serialize, Deserialize)]
struct Ready {
    tokens: u64,
    loss_tokens: u64,
    data_wait: Duration,
    save_blocked: Duration,
}

impl Job<'_, '_> {
    fn finish_from(&mut self, resumed: u64) -> Result<(), Stop> {
        let start = self.mark;
        // What goes wrong between two steps reaches the other ranks as the next one begins.
        let mut blocked = Ok(Duration::ZERO);
        for step in resumed + 1..=self.options.steps {
            let report = self.step(step, blocked)?;
            self.totals.add(&report);
            let observed = (self.observe)(Event::Stepped(&report));
            blocked = observed.and(self.save_if_due(step));
        }
        let blocked = blocked.and_then(|blocked| {
            let waiting = Instant::now();
            self.settle().map(|()| blocked + waiting.elapsed())
        });
        self.totals.save_blocked_seconds += longest(self.ranks.gather(blocked)?);
        self.totals.seconds = start.elapsed().as_secs_f64();
        self.ranks.agree((self.observe)(Event::Finished(&self.totals)))
    }

    fn step(&mut self, step: u64, blocked: Result<Duration>) -> Result<StepReport, Stop> {
        let (options, ranks) = (self.options, self.ranks);
        let (batch, ready) = match blocked.and_then(|blocked| self.get_ready(blocked)) {
            Ok((batch, ready)) => (Ok(batch), Ok(ready)),
            Err(error) => (Err(error.clone()), Err(error)),
        };
        let ready = ranks.gather(ready)?;
        let batch = batch.map_err(Stop::Together)?;
        let tokens = ranks.once_a_share(&ready).map(|ready| ready.tokens).sum();
        let loss_tokens: u64 = ranks.once_a_share(&ready).map(|ready| ready.loss_tokens).sum();
        let divisor = loss_tokens.max(1) as f64;

        let plan = Step {
            lr: options.lr_at(step),
            seed: options.seed_at(step, ranks.data_rank()),
            loss_scale: ranks.data_size() as f64 / divisor,
            micro_batch_size: options.micro_batch_size.unwrap_or(batch.input_ids.shape()[0] as u64),
        };
        let computed = self.backend.step(batch, &plan).map_err(Stop::Alone)?;
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut self.mark, now);
        let done = ranks.gather(check_finite(step, computed).map(|()| (computed.loss, elapsed)))?;

        let seconds = longest(done.iter().map(|&(_, elapsed)| elapsed));
        Ok(StepReport {
            step,
            loss: ranks.once_a_share(&done).map(|(loss, _)| loss).sum::<f64>() / divisor,
            grad_norm: computed.grad_norm,
            lr: plan.lr,
            tokens,
            loss_tokens,
            tokens_per_second: tokens as f64 / seconds,
            seconds,
            data_wait_seconds: longest(ready.iter().map(|ready| ready.data_wait)),
            save_blocked_seconds: longest(ready.iter().map(|ready| ready.save_blocked)),
            saved_step: self.saves.durable(),
        })
    }

    fn get_ready(&mut self, save_blocked: Duration) -> Result<(Batch, Ready)> {
        self.acknowledge()?;
        let waiting = Instant::now();
        let batch = self.loader.next().ok_or_else(|| Error::invalid("the data has ended"))??;
        let (tokens, loss_tokens) = (batch.input_ids.len() as u64, batch.loss_tokens);
        Ok((batch, Ready { tokens, loss_tokens, data_wait: waiting.elapsed(), save_blocked }))
    }

    /// Gives the time for which the save blocked training.
    fn save_if_due(&mut self, step: u64) -> Result<Duration> {
        if !self.options.saves_at(step) {
            return Ok(Duration::ZERO);
        }
        let start = Instant::now();
        self.saves.start(step, self.backend, &self.loader).map(|()| start.elapsed())
    }

    /// Tells of the saves that have become durable.
    fn acknowledge(&mut self) -> Result<()> {
        while let Some(saved) = self.saves.poll()? {
            (self.observe)(Event::Saved(&saved))?;
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        let settled = self.saves.settle();
        self.acknowledge().and(settled)
    }
}

/// A state that has taken such a step is ruined, and must not become the latest checkpoint.
fn check_finite(step: u64, Computed { loss, grad_norm }: Computed) -> Result<()> {
    if loss.is_finite() && grad_norm.is_finite() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "step {step} has diverged, with a loss of {loss} and a gradient norm of {grad_norm}, and \
         is not saved; go on with a lower --lr or, if the saved weights diverge too, start afresh \
         in another --run-dir"
    )))
}

/// In seconds.
fn longest(times: impl IntoIterator<Item = Duration>) -> f64 {
    times.into_iter().max().unwrap_or_default().as_secs_f64()
}
