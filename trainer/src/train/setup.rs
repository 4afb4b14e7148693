//! From the options to a loader and a model that suit each other. The quick checks come first.

use std::path::Path;

use serde_json::{Map, Value, json};
use shardmill_ckpt::{Group, GroupError, History};
use shardmill_loader::{Loader, LoaderOptions, Objective, Packing, Schedule, Source, Split};
use shardmill_shards::Dataset;
use shardmill_store::{Error, Result, log::Status, open_with_timeout};

use super::{
    backend::{Architecture, Backend, Model, Vocabulary},
    fit,
    options::Options,
};
use crate::{
    check::require_option,
    ledger::{MAIN, checkpoints_of},
};

/// A store that is slower than this is not asked ahead whether the run has a checkpoint.
const LOOK_SECONDS: f64 = 10.0;

pub(super) struct Prepared {
    pub loader: Loader,
    pub model: Model,
    /// Whether the model may lack its pretrained weights.
    pub expects_checkpoint: bool,
}

pub(super) fn prepare(
    options: &Options,
    may_resume: bool,
    backend: &mut dyn Backend,
    group: &dyn Group,
) -> Result<Prepared, GroupError> {
    let datasets = group.agree("datasets", open_datasets(options, group))?;
    check_same_everywhere(options, &datasets, group)?;
    let architecture = group.agree("architecture", backend.describe(options))?;
    let settings = group.agree("objective", loader_options(options, &architecture, group))?;
    group.broadcast("fit", || fit::check_data(options, &architecture, &settings, &datasets))?;
    let loader = group.agree("loader", Loader::new(settings, datasets))?;
    let tokenizer = &loader.datasets()[0].manifest().tokenizer;
    let vocabulary =
        Vocabulary { size: loader.vocab_size(), bos: tokenizer.bos, eos: tokenizer.eos };
    let expects_checkpoint = may_resume
        && architecture.pretrained
        && group.broadcast("has checkpoint", || Ok(has_checkpoint(options)))?;
    let told = if expects_checkpoint { backend.expect_checkpoint() } else { Ok(()) };
    let model = group.agree("model", told.and_then(|()| backend.build(&vocabulary)))?;
    backend.distribute().map_err(GroupError::Alone)?;
    Ok(Prepared { loader, model, expects_checkpoint })
}

/// Whether the run's own store has a checkpoint. What is wrong with it is left for the load to tell.
fn has_checkpoint(options: &Options) -> bool {
    let list = || {
        let timeout =
            options.checkpoints.storage_timeout.map_or(LOOK_SECONDS, |it| it.min(LOOK_SECONDS));
        History::new(open_with_timeout(&checkpoints_of(&options.run_dir), Some(timeout))?).list()
    };
    list().is_ok_and(|all| all.iter().any(|it| it.run == MAIN && it.status == Status::Live))
}

/// Finds a wrong name or batch size before a back end has spent seconds on starting.
fn open_datasets(options: &Options, group: &dyn Group) -> Result<Vec<Dataset>> {
    options.check()?;
    let Options { run_dir, checkpoints, parallel, .. } = options;
    let is_file = |path: &Path| Ok(path.is_file());
    let is_file = shardmill_store::inspect(run_dir, checkpoints.storage_timeout, is_file)?;
    require_option(!is_file, "run_dir", format_args!("{run_dir} is a file; give a folder"))?;
    let (size, tp) = (group.size(), parallel.tp as usize);
    let rule =
        format_args!("{tp} needs a multiple of {tp} ranks, not {size}; start them with torchrun");
    require_option(size.is_multiple_of(tp), "tp", rule)?;
    // How rows are cut depends on the model, so this loader serves only for its checks.
    let plain = LoaderOptions {
        sources: sources(options),
        seq_len: 1,
        packing: Packing::Concat,
        storage_timeout: options.checkpoints.storage_timeout,
        global_batch_size: options.loader.global_batch_size.clone(),
        world_size: size / tp,
        ..LoaderOptions::default()
    };
    Ok(Loader::open(plain)?.datasets().to_vec())
}

/// Each node is given its own command line, and may keep its own copy of the data and the model.
/// Any other difference would hang the job or spoil it in silence.
fn check_same_everywhere(
    options: &Options,
    datasets: &[Dataset],
    group: &dyn Group,
) -> Result<(), GroupError> {
    let mut shared = options.to_map();
    shared.retain(|key, _| !["model", "run_dir", "cache_dir", "cache_size"].contains(&&**key));
    shared["data"] = datasets.iter().map(|it| it.manifest().content_hash.to_string()).collect();
    // Whether a node has a local disk must agree, but not where.
    shared["local_dir"] = options.checkpoints.local_dir.is_some().into();
    let all = group.vote("options", Ok(json!(shared).to_string()))?;
    let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
    let [first, other]: [Map<String, Value>; 2] =
        [0, rank].map(|rank| serde_json::from_str(&all[rank]).unwrap_or_default());
    let differing = first.iter().filter(|(key, value)| other.get(*key) != Some(value));
    let names = Vec::from_iter(differing.map(|(key, _)| format!("{{{key}}}"))).join(", ");
    let error = Error::invalid(format!("ranks 0 and {rank} differ in their options or their data"));
    Err(GroupError::Together(error.with_hint(format!("give every node the same {names}"))))
}

fn sources(options: &Options) -> Vec<Source> {
    let weights = options.weights.iter().cloned().chain([Schedule::Fixed(1.0)]);
    options.data.iter().zip(weights).map(|(data, weight)| Source::new(data, weight)).collect()
}

fn loader_options(
    options: &Options,
    &Architecture { encoder_decoder, .. }: &Architecture,
    group: &dyn Group,
) -> Result<LoaderOptions> {
    let usual = if encoder_decoder { Objective::SpanCorruption } else { Objective::Causal };
    let objective = options.objective.unwrap_or(usual);
    if encoder_decoder && objective != usual && objective != Objective::Ul2 {
        let error = Error::invalid(format!("{} is an encoder-decoder", options.model));
        return Err(error.with_hint("use {objective=span_corruption} or ul2"));
    }
    let (given, tp) = (&options.loader, options.parallel.tp as usize);
    let plans = || format!("{}/cache", options.run_dir.trim_end_matches('/'));
    Ok(LoaderOptions {
        sources: sources(options),
        seed: options.seed,
        split: if options.validate_every.is_some() { Split::Train } else { Split::All },
        rank: group.rank() / tp,
        world_size: group.size() / tp,
        objective,
        encoder_decoder,
        // The run's folder is on the shared store, where only plans are worth keeping.
        cache_dir: Some(given.cache_dir.clone().unwrap_or_else(plans)),
        cache_size: if given.cache_dir.is_some() { given.cache_size } else { 0 },
        ..given.clone()
    })
}
