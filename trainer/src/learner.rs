//! A back end and a loader, as the state that a run saves and loads.

use std::{collections::BTreeMap, sync::Arc};

use shardmill_ckpt::{Checkpoint, Checkpointer, Contents, DatasetRef, LoadOptions, State};
use shardmill_loader::{DatasetId, Loader};
use shardmill_store::{Bytes, Error, Result};

use crate::{
    Backend, Event, Model, Options, fit, framing::data_files, resume::Earlier, run::Trainee,
};

/// The key of the loader's state, beside the back end's `model` and `optimizer`.
const LOADER: &str = "loader";
/// Where an optimizer's settings are stored. A resume takes them from the options instead.
const HYPERPARAMETERS: &str = "optimizer/groups";
pub(crate) const CONFIG: &str = "config.json";

pub(crate) type Observer<'a> = dyn FnMut(Event<'_>) -> Result<()> + 'a;

pub(crate) struct Learner<'a, 'b> {
    pub options: &'a Options,
    pub backend: &'a mut dyn Backend,
    pub observe: &'a mut Observer<'b>,
    pub loader: Loader,
    pub model: Model,
    /// Empty on all ranks but the first.
    pub files: BTreeMap<String, Bytes>,
}

/// The model's config and the tokenizer, which make a checkpoint enough for an export.
pub(crate) fn attachments(loader: &Loader, model: &Model) -> Result<BTreeMap<String, Bytes>> {
    let mut files = data_files(loader.datasets())?;
    files.insert(CONFIG.into(), model.config.clone().into());
    Ok(files)
}

impl Trainee for Learner<'_, '_> {
    fn loader(&mut self, work: &mut dyn FnMut(&mut Loader) -> Result<()>) -> Result<()> {
        work(&mut self.loader)
    }

    fn lend(&mut self, work: &mut dyn FnMut(State<'_>) -> Result<()>) -> Result<()> {
        let position = serde_json::to_string(&self.loader.state());
        let position = position.map_err(|error| Error::invalid(error.to_string()))?;
        let reference = |DatasetId { location, content_hash, .. }| DatasetRef {
            location,
            content_hash: content_hash.to_string(),
        };
        let datasets = self.loader.dataset_ids().into_iter().map(reference).collect();
        let loan = self.backend.lend()?;
        let mut state = State { datasets, ..loan.state() };
        state.files.extend(self.files.clone());
        state.values.insert(LOADER.into(), position);
        work(state)
    }

    fn load(
        &mut self,
        from: &mut Checkpointer,
        settings: &LoadOptions,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let (options, is_whole) = (self.options, settings.prefix.is_empty());
        let exclude = Vec::from_iter(is_whole.then(|| HYPERPARAMETERS.into()));
        let settings = LoadOptions { exclude, ..settings.clone() };
        // A rank that cannot receive still takes part in the load, which then fails on all.
        let receiver = self.backend.receive();
        let receiver = receiver.as_ref().map_err(Error::clone);
        let (mut earlier, mut suits) =
            (Earlier::new(options, settings.init_from.is_some()), Ok(()));
        let mut offered = None;
        let loaded = from.load(&settings, |contents| {
            offered = Some(Arc::clone(contents));
            earlier.read(contents.checkpoint())?;
            suits = earlier.check(options, &self.model);
            // A whole state holds a loader's, which knows its tokenizer.
            if let (Ok(()), false, Some(place)) =
                (&suits, is_whole, &options.supervision.init_weights)
            {
                suits =
                    fit::check_weights(contents.checkpoint(), place, &self.loader.datasets()[0]);
            }
            suits.clone()?;
            let mut wanted = receiver.clone()?.wanted(contents)?;
            wanted.values.extend(is_whole.then(|| LOADER.into()));
            Ok(wanted)
        });
        suits?;
        if let Some(misfit) = offered.as_deref().and_then(Contents::misfit) {
            return Err(earlier.explain(misfit, options));
        }
        let Some(checkpoint) = loaded? else { return Ok(None) };
        if let Some(other) = earlier.other_name(options)
            && !self.files.is_empty()
            && settings.init_from.is_none()
        {
            log::warn!(
                "{} was saved with --model {other}; it goes on from its own weights, and not from \
                 those of {}",
                options.run_dir,
                options.model
            );
        }
        receiver?.finish()?;
        if is_whole {
            let state = serde_json::from_str(checkpoint.value(LOADER).unwrap_or_default());
            shardmill_loader::State::from_json(state.unwrap_or_default())
                .and_then(|state| self.loader.load_state(state))
                .map_err(|error| error.context(format!("cannot resume {}", options.run_dir)))?;
        }
        Ok(Some(checkpoint))
    }

    fn is_finite(&mut self) -> Result<bool> {
        self.backend.is_finite()
    }

    fn observe(&mut self, event: Event<'_>) -> Result<()> {
        (self.observe)(event)
    }
}
