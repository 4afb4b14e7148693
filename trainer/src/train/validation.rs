//! The loss on each dataset's held-out documents.

use std::collections::BTreeMap;

use shardmill_ckpt::GroupError;
use shardmill_loader::{Loader, LoaderOptions, Packing, Source, Split};
use shardmill_shards::Dataset;
use shardmill_store::Result;

use super::{options::Options, state::BackendJob};

/// A loader for each dataset, if the run validates.
pub(super) struct Validation(Vec<Loader>);

impl Validation {
    pub fn open(options: &Options, training: &Loader) -> Result<Self> {
        let sources = options.data.iter().zip(training.datasets()).zip(training.packings());
        let open = |((location, dataset), packing): ((&String, &Dataset), Packing)| {
            let settings = LoaderOptions {
                sources: vec![Source::new(location, 1.0)],
                split: Split::Validation,
                packing,
                epochs: Some(1),
                // The one size that is sure to divide among these ranks.
                global_batch_size: options.batch_size_at(u64::MAX).into(),
                // The dataset reads through the training loader's cache already.
                cache_size: 0,
                ..training.options().clone()
            };
            Loader::new(settings, vec![dataset.clone()])
        };
        let loaders = sources.filter(|_| options.validate_every.is_some()).map(open);
        loaders.collect::<Result<_>>().map(Self)
    }

    /// The mean over the same batches each time, by dataset.
    pub fn losses(&self, job: &mut BackendJob<'_>) -> Result<BTreeMap<String, f64>, GroupError> {
        let options = job.state.options;
        let mut losses = BTreeMap::new();
        for (location, loader) in options.data.iter().zip(&self.0) {
            let (mut sum, mut tokens) = (0.0, 0);
            for step in 1..=options.validation_batches.min(loader.last_step().unwrap_or(0)) {
                let batch = job.agree("validation batch", loader.batch_at(step))?;
                let rows = options.micro_batch_rows((&batch).into());
                tokens += batch.loss_tokens;
                sum += job.state.backend.evaluate(batch, rows).map_err(GroupError::Alone)?;
            }
            let all = job.vote("validation loss", Ok((sum, tokens)))?;
            let add = |(sum, tokens): (f64, u64), own: &(f64, u64)| (sum + own.0, tokens + own.1);
            let (sum, tokens) = job.state.once_a_share(&all).fold((0.0, 0), add);
            losses.insert(location.clone(), sum / tokens as f64);
        }
        Ok(losses)
    }
}
