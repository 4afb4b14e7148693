//! A back end and a loader, as the state that a run saves and loads.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use shardmill_ckpt::{Checkpoint, Checkpointer, Contents, DatasetRef, LoadOptions, Saved, State};
use shardmill_loader::{DatasetId, Loader};
use shardmill_store::{Bytes, Error, Result};

use super::{
    backend::{Backend, Computed, Model},
    event::Event,
    fit,
    options::Options,
    resume::{CONFIG, SavedModel},
};
use crate::check::require;
use crate::supervisor::{Executor, Measured, StepReport, Totals, TrainingState, data_files};

/// The key of the loader's state, beside the back end's `model` and `optimizer`.
const LOADER: &str = "loader";
/// Where an optimizer's settings are stored. A resume takes them from the options instead.
const HYPERPARAMETERS: &str = "optimizer/groups";

pub(super) type Observer<'a> = dyn FnMut(Event<'_>) -> Result<()> + 'a;

pub(super) struct BackendState<'a> {
    pub options: &'a Options,
    pub backend: &'a mut dyn Backend,
    pub observe: &'a mut Observer<'a>,
    pub loader: Loader,
    pub model: Model,
    /// What each checkpoint carries beside its state. It is empty on all ranks but the first.
    pub files: BTreeMap<String, Bytes>,
    /// What the loop knows of each step in the back end's queue, oldest first.
    pub launched: VecDeque<Measured>,
    /// Whether the model may lack its pretrained weights, as the run had a checkpoint at its start.
    pub expects_checkpoint: bool,
}

pub(super) type BackendJob<'a> = Executor<BackendState<'a>>;

impl BackendState<'_> {
    /// Of a value for each rank, one for each share of the rows. Ranks that split a layer are
    /// neighbours, and read the same rows.
    pub fn once_a_share<'a, T>(&self, all: &'a [T]) -> impl Iterator<Item = &'a T> {
        all.iter().step_by(self.options.parallel.tp as usize)
    }
}

/// Completes what the loop knows of a step.
pub(super) fn measured(known: Measured, computed: Computed) -> Measured {
    let Computed { loss, grad_norm, rows, own_seconds } = computed;
    Measured { loss: Some(loss), grad_norm: Some(grad_norm), own_seconds, rows, ..known }
}

/// The model's config and the tokenizer, which make a checkpoint enough for an export.
pub(super) fn attachments(loader: &Loader, model: &Model) -> Result<BTreeMap<String, Bytes>> {
    let mut files = data_files(loader.datasets())?;
    files.insert(CONFIG.into(), model.config.clone().into());
    Ok(files)
}

impl TrainingState for BackendState<'_> {
    fn with_loader<T>(&mut self, work: impl FnOnce(&mut Loader) -> Result<T>) -> Result<T> {
        work(&mut self.loader)
    }

    fn with_state<T>(&mut self, work: impl FnOnce(State<'_>) -> T) -> Result<T> {
        let position = serde_json::to_string(&self.loader.state());
        let position = position.map_err(|error| Error::invalid(error.to_string()))?;
        let reference = |DatasetId { location, content_hash, .. }| DatasetRef {
            location,
            content_hash: content_hash.to_string(),
        };
        let datasets = self.loader.dataset_ids().into_iter().map(reference).collect();
        let tensors = self.backend.state_to_save()?;
        let mut state = State { datasets, ..tensors.state() };
        state.files.extend(self.files.clone());
        state.values.insert(LOADER.into(), position);
        Ok(work(state))
    }

    fn load(
        &mut self,
        from: &mut Checkpointer,
        settings: &LoadOptions,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let options = self.options;
        let is_whole = settings.prefix.is_empty();
        let exclude = Vec::from_iter(is_whole.then(|| HYPERPARAMETERS.into()));
        let settings = LoadOptions { exclude, ..settings.clone() };
        // A rank that cannot open its tensors still takes part in the load, which then fails on all.
        let target = self.backend.state_to_load();
        let target = target.as_ref().map_err(Error::clone);
        let mut saved = SavedModel::new(options, &settings);
        let mut suits = Ok(());
        let mut offered = None;
        let loaded = from.load(&settings, |contents| {
            offered = Some(Arc::clone(contents));
            saved.read(contents.checkpoint())?;
            suits = saved.check(&self.model);
            // A whole state holds a loader's, which knows its tokenizer.
            if suits.is_ok() && !is_whole {
                let dataset = &self.loader.datasets()[0];
                suits = fit::check_weights(contents.checkpoint(), saved.place, dataset);
            }
            suits.clone()?;
            let mut wanted = target.clone()?.wanted(contents)?;
            wanted.values.extend(is_whole.then(|| LOADER.into()));
            Ok(wanted)
        });
        suits?;
        if let Some(misfit) = offered.as_deref().and_then(Contents::misfit) {
            return Err(saved.explain(misfit));
        }
        let Some(checkpoint) = loaded? else {
            let gone =
                || format!("the checkpoints of {} are gone; start the job again", options.run_dir);
            return require(!self.expects_checkpoint, gone).map(|()| None);
        };
        if let Some(other) = saved.other_name()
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
        target?.finish()?;
        if is_whole {
            let state = serde_json::from_str(checkpoint.value(LOADER).unwrap_or_default());
            shardmill_loader::State::from_json(state.unwrap_or_default())
                .and_then(|state| self.loader.load_state(state))
                .map_err(|error| error.context(format!("cannot resume {}", options.run_dir)))?;
        }
        Ok(Some(checkpoint))
    }

    fn arrived(&mut self, wait: bool) -> Result<Vec<Measured>> {
        let finished = self.backend.queue().map_or(Ok(Vec::new()), |queue| queue.finished(wait))?;
        let complete = |computed| Some(measured(self.launched.pop_front()?, computed));
        Ok(finished.into_iter().map_while(complete).collect())
    }

    fn overlaps(&self) -> bool {
        self.backend.overlaps_saves()
    }

    fn is_finite(&mut self) -> Result<bool> {
        self.backend.is_finite()
    }

    fn may_hold_infinities(&mut self) -> Result<bool> {
        self.backend.may_hold_infinities()
    }

    fn on_step(&mut self, step: &StepReport) -> Result<()> {
        (self.observe)(Event::Stepped(step))
    }

    fn on_saved(&mut self, saved: &Saved) -> Result<()> {
        (self.observe)(Event::Saved(saved))
    }

    fn on_end(&mut self, totals: &Totals) -> Result<()> {
        (self.observe)(Event::Finished(totals))
    }
}
