//! Finding the last checkpoint that fits a state which the latest does not.

use std::{future::ready, pin::pin, sync::Arc};

use futures::{StreamExt, stream};
use shardmill_store::{Result, log::Record};

use super::{Candidate, Contents, Damaged, LoadOptions, select::Keys};
use crate::{Checkpoint, Checkpointer, mirror::Survey};

/// The search gives up after this many, since another model altogether fits none.
const MOST_SEARCHED: usize = 256;
const OPENED_AT_ONCE: usize = 8;

/// A checkpoint of the run whose keys are not those of the state.
pub(super) struct Misfit<'a> {
    pub candidate: &'a Candidate,
    pub contents: &'a Contents,
    pub keys: &'a Keys,
}

impl Checkpointer {
    /// The newest earlier checkpoint that fits the state. A save of the weights alone becomes the
    /// latest like any other, and this is the one to resume from. If a step was asked for by
    /// number, only the other saves of that step are searched.
    pub(super) async fn last_that_fits(
        &self,
        misfit: &Misfit<'_>,
        options: &LoadOptions,
        damaged: &Damaged,
    ) -> Option<Candidate> {
        // A checkpoint that cannot be opened is no help, and must not hide the load's own error.
        let survey = self.mirrors.survey().await.ok()?;
        let Candidate { parent, named, .. } = misfit.candidate;
        let live = survey.state.live(&self.options.run).rev();
        let earlier = live
            .skip_while(|record| record.commit.id != parent.id)
            .skip(1)
            .filter(|record| !named || record.commit.step == Some(parent.step))
            .filter(|record| damaged.iter().all(|(id, _)| *id != record.commit.id));
        let searches: Vec<_> = earlier
            .take(MOST_SEARCHED)
            .map(|record| self.if_it_fits(record, &survey, misfit, options))
            .collect();
        let found = stream::iter(searches).buffered(OPENED_AT_ONCE);
        pin!(found.filter_map(|candidate| ready(candidate.ok().flatten()))).next().await
    }

    async fn if_it_fits(
        &self,
        record: &Record,
        survey: &Survey,
        misfit: &Misfit<'_>,
        options: &LoadOptions,
    ) -> Result<Option<Candidate>> {
        let candidate = Candidate::new(record, survey, None, misfit.candidate.named);
        let mut stores = self.stores_at(&candidate.holders)?;
        let checkpoint = Checkpoint::open_any(stores.remove(0), stores, &candidate.root).await?;
        let contents = Contents::new(Arc::new(checkpoint), options)?;
        Ok(contents.has_keys(misfit.keys, misfit.contents).then_some(candidate))
    }
}
