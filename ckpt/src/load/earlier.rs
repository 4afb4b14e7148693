//! Finding the last checkpoint that fits a state which the latest does not.

use std::{future::ready, pin::pin, sync::Arc};

use futures::{StreamExt, stream};
use shardmill_store::{Result, log::Record};

use super::{Contents, LoadOptions, select::Keys};
use crate::{Checkpoint, Checkpointer};

/// The search gives up after this many, since another model altogether fits none.
const MOST_SEARCHED: usize = 256;
const OPENED_AT_ONCE: usize = 8;

impl Checkpointer {
    /// The step of the newest checkpoint before `latest` that has the `wanted` keys. A save of the
    /// weights alone becomes the latest like any other, and this is the step to resume from.
    pub(super) async fn last_that_fits(
        &self,
        latest: &Contents,
        wanted: &Keys,
        options: &LoadOptions,
    ) -> Result<Option<u64>> {
        let survey = self.mirrors.survey().await?;
        let failed = &latest.checkpoint().description().id;
        let live = survey.state.live(&self.options.run).rev();
        let earlier = live.skip_while(|record| record.commit.id != *failed).skip(1);
        let fits = async |record: &Record| -> Result<Option<u64>> {
            let mut stores = self.stores_at(&survey.holders(&record.commit.id))?;
            let opening = Checkpoint::open_any(stores.remove(0), stores, &record.commit.root);
            let contents = Contents::new(Arc::new(opening.await?), options)?;
            Ok(record.commit.step.filter(|_| contents.has_keys(wanted, latest)))
        };
        let searches: Vec<_> = earlier.take(MOST_SEARCHED).map(|record| fits(record)).collect();
        // A checkpoint that cannot be opened is no help, and must not hide the load's own error.
        let found = stream::iter(searches).buffered(OPENED_AT_ONCE);
        Ok(pin!(found.filter_map(|step| ready(step.ok().flatten()))).next().await)
    }
}
