//! Each step's batch, with the number of targets that all ranks have in it.

use std::collections::VecDeque;

use shardmill_loader::{Batch, Loader};
use shardmill_store::Error;

use crate::{
    ranks::{Ranks, Stop},
    run::Run,
};

/// When ranks meet for a step's count, they also count the later batches that all have ready. Those
/// steps then need no meeting, and a batch that fails is still an error on every rank.
#[derive(Default)]
pub(crate) struct Feed {
    /// Steps and their counts, the same on all ranks.
    counted: VecDeque<(u64, u64)>,
}

impl Feed {
    pub fn next(
        &mut self,
        step: u64,
        loader: &mut Loader,
        run: &mut Run,
        ranks: &Ranks,
    ) -> Result<(Batch, u64), Stop> {
        let batch = loader.next().unwrap_or_else(|| Err(Error::invalid("the data has ended")));
        if let Some((_, count)) = self.counted.pop_front().filter(|&(counted, _)| counted == step) {
            return Ok((batch.map_err(Stop::Alone)?, count));
        }
        let own = |batch: &Batch| [vec![(step, batch.loss_tokens)], loader.loss_tokens_ahead()];
        let all =
            run.gather(batch.as_ref().map(own).map(|it| it.concat()).map_err(Error::clone))?;
        let shared = all.iter().map(Vec::len).min().unwrap_or(0);
        let count = |at: usize| ranks.once_a_share(&all).map(|own| own[at].1).sum();
        self.counted = (1..shared).map(|at| (all[0][at].0, count(at))).collect();
        Ok((batch.map_err(Stop::Together)?, count(0)))
    }
}
