//! A run's checkpoints: what they hold, and which of them are durable.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Map, Value};
use shardmill_ckpt::{Checkpointer, DatasetRef, LoadOptions, Saved, Saving, Stage, State};
use shardmill_loader::{DatasetId, Loader};
use shardmill_store::{Bytes, Error, Result};

use crate::{Backend, Model, Options, resume::Earlier};

/// The key of the loader's state, beside the back end's `model` and `optimizer`.
const LOADER: &str = "loader";
/// Where an optimizer's settings are stored. A resume takes them from the options instead.
const HYPERPARAMETERS: &str = "optimizer/groups";
/// The key of the options in a checkpoint's metadata.
pub(crate) const OPTIONS: &str = "train";
pub(crate) const CONFIG: &str = "config.json";
/// A weight and AdamW's two moments, in float32.
const BYTES_A_PARAMETER: u64 = 12;

pub(crate) struct Saves {
    checkpointer: Checkpointer,
    first_rank: bool,
    /// About how many bytes this rank saves.
    share: u64,
    /// The model's config and the tokenizer, which make a checkpoint enough for an export.
    files: BTreeMap<String, Bytes>,
    metadata: Map<String, Value>,
    /// Oldest first.
    pending: VecDeque<Saving>,
    durable: Option<u64>,
}

impl Saves {
    pub fn open(
        options: &Options,
        backend: &dyn Backend,
        loader: &Loader,
        model: &Model,
    ) -> Result<Self> {
        let (group, dataset) = (backend.group()?, &loader.datasets()[0]);
        let mut files = BTreeMap::new();
        let first_rank = group.rank() == 0;
        if first_rank {
            for name in dataset.manifest().tokenizer.files.keys() {
                files.insert(name.clone(), dataset.tokenizer_file(name)?);
            }
            files.insert(CONFIG.into(), model.config.clone().into());
        }
        let store = shardmill_store::open(&options.in_run("checkpoints"))?;
        // Tensor-parallel peers compute their copies of a weight apart, and may round otherwise.
        let (keep_last, check_replicas) = (options.keep_last, Some(false));
        let mirror = |run: &String| format!("{}/checkpoints", run.trim_end_matches('/'));
        let mirrors = options.mirrors.iter().map(mirror).collect();
        let settings = shardmill_ckpt::Options {
            storage_timeout: options.storage_timeout,
            local_dir: options.local_dir.clone(),
            upload_limit: options.upload_limit,
            keep_last,
            check_replicas,
            mirrors,
            ..<_>::default()
        };
        Ok(Self {
            share: BYTES_A_PARAMETER * model.parameters / group.size() as u64,
            checkpointer: Checkpointer::new(store, settings, group)?,
            first_rank,
            files,
            metadata: Map::from_iter([(OPTIONS.into(), options.to_json()?)]),
            pending: VecDeque::new(),
            durable: None,
        })
    }

    /// The newest step that is known to be durable.
    pub fn durable(&self) -> Option<u64> {
        self.durable
    }

    /// Loads the latest whole checkpoint, and gives its step, or 0 if the run has none.
    pub fn resume(
        &mut self,
        options: &Options,
        backend: &mut dyn Backend,
        loader: &mut Loader,
        model: &Model,
    ) -> Result<u64> {
        // A rank that cannot receive still takes part in the load, which then fails on all.
        let receiver = backend.receive();
        let receiver = receiver.as_ref().map_err(Error::clone);
        let (mut earlier, mut suits) = (Earlier::default(), Ok(()));
        let settings = LoadOptions { exclude: vec![HYPERPARAMETERS.into()], ..<_>::default() };
        let loaded = self.checkpointer.load(&settings, |contents| {
            earlier = Earlier::read(contents.checkpoint())?;
            suits = earlier.check(options, model);
            suits.clone()?;
            let mut wanted = receiver.clone()?.wanted(contents)?;
            wanted.values.push(LOADER.into());
            Ok(wanted)
        });
        suits?;
        let loaded = loaded.map_err(|error| earlier.explain(error, options));
        let loaded = loaded?;
        if loaded.as_ref().is_none_or(|checkpoint| checkpoint.description().step < options.steps) {
            self.checkpointer.reserve(self.share);
        }
        let Some(checkpoint) = loaded else { return Ok(0) };
        if let Some(other) = earlier.other_name(options).filter(|_| self.first_rank) {
            log::warn!(
                "{} was saved with --model {other}; it goes on from its own weights, and not from \
                 those of {}",
                options.run_dir,
                options.model
            );
        }
        receiver?.finish()?;
        let state = serde_json::from_str(checkpoint.value(LOADER).unwrap_or_default());
        shardmill_loader::State::from_json(state.unwrap_or_default())
            .and_then(|state| loader.load_state(state))
            .map_err(|error| error.context(format!("cannot resume {}", options.run_dir)))?;
        self.durable = Some(checkpoint.description().step);
        Ok(checkpoint.description().step)
    }

    /// Starts a save, and returns once training may go on.
    pub fn start(&mut self, step: u64, backend: &mut dyn Backend, loader: &Loader) -> Result<()> {
        let position = serde_json::to_string(&loader.state());
        let position = position.map_err(|error| Error::invalid(error.to_string()));
        let lent = backend.lend().and_then(|loan| Ok((loan, position?)));
        let (loan, position) = lent.map_err(|error| self.checkpointer.fail_save(error))?;
        let reference = |DatasetId { location, content_hash, .. }| DatasetRef {
            location,
            content_hash: content_hash.to_string(),
        };
        let mut state = State {
            datasets: loader.dataset_ids().into_iter().map(reference).collect(),
            metadata: self.metadata.clone(),
            files: self.files.clone(),
            ..loan.state()
        };
        state.values.insert(LOADER.into(), position);
        let saving = self.checkpointer.save(step, state)?;
        saving.wait_copied()?;
        self.pending.push_back(saving);
        Ok(())
    }

    /// The oldest save that has become durable since the last call. It never waits.
    pub fn poll(&mut self) -> Result<Option<Saved>> {
        while let Some(saving) = self.pending.pop_front_if(|saving| saving.is_done()) {
            if saving.stage() != Stage::Superseded {
                let saved = saving.wait()?;
                self.durable = Some(saved.step);
                return Ok(Some(saved));
            }
        }
        Ok(None)
    }

    /// Waits until every save has ended, and the pruning and mirroring after it.
    pub fn settle(&mut self) -> Result<()> {
        self.checkpointer.close()
    }
}
