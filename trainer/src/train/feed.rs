//! Each step's batch, with the number of targets that all ranks have in it.

use std::collections::VecDeque;

use shardmill_ckpt::GroupError;
use shardmill_loader::Batch;
use shardmill_store::{Error, Result};

use super::{backend::BatchSize, state::BackendJob};

/// A job ends with an error after this many steps in a row without loss.
const MOST_EMPTY_STEPS: u64 = 100;

/// When ranks meet for a step's count, they also count the later batches that all have ready. Those
/// steps then need no meeting, and a batch that fails is still an error on every rank.
#[derive(Default)]
pub(super) struct Feed {
    /// Steps and their counts, the same on all ranks.
    counted: VecDeque<(u64, u64)>,
    /// How many of the latest steps had no target with loss.
    empty_steps: u64,
}

/// A rank's batch of a step.
pub(super) struct Taken {
    /// `None` if the back end's queue has it.
    pub batch: Option<Batch>,
    pub size: BatchSize,
}

impl Feed {
    pub fn next(
        &mut self,
        step: u64,
        job: &mut BackendJob<'_>,
    ) -> Result<(Taken, u64), GroupError> {
        let loader = &mut job.state.loader;
        let batch = match job.state.backend.queue() {
            Some(queue) => queue.take(loader).map(|size| Ok(Taken { batch: None, size: size? })),
            None => loader
                .next()
                .map(|batch| batch.map(|it| Taken { size: (&it).into(), batch: Some(it) })),
        };
        let batch = batch.unwrap_or_else(|| Err(Error::invalid("the data has ended")));
        if let Some((_, count)) = self.counted.pop_front().filter(|&(counted, _)| counted == step) {
            return Ok((batch.map_err(GroupError::Alone)?, count));
        }
        let own = |it: &Taken| [vec![(step, it.size.loss_tokens)], loader.loss_tokens_ahead()];
        let own = batch.as_ref().map(own).map(|it| it.concat()).map_err(Error::clone);
        let all = job.vote("loss tokens", own)?;
        let shared = all.iter().map(Vec::len).min().unwrap_or(0);
        let count = |at: usize| job.state.once_a_share(&all).map(|own| own[at].1).sum();
        self.counted = (1..shared).map(|at| (all[0][at].0, count(at))).collect();
        Ok((batch.map_err(GroupError::Together)?, count(0)))
    }

    /// Fails if the run keeps getting no `loss_tokens`, or would end at `last` without any.
    pub fn check_for_loss(&mut self, loss_tokens: u64, step: u64, last: u64) -> Result<()> {
        self.empty_steps = if loss_tokens == 0 { self.empty_steps + 1 } else { 0 };
        if self.empty_steps < MOST_EMPTY_STEPS.min(last) {
            return Ok(());
        }
        let message = format!(
            "no target has loss in the {} steps up to step {step}, so they teach nothing",
            self.empty_steps
        );
        Err(Error::invalid(message)
            .with_hint("raise {seq_len} if it cuts off the answers, or check the data"))
    }
}
