//! From the options to a loader and a model that suit each other. The quick checks come first.

use std::path::Path;

use serde_json::Map;
use shardmill_loader::{Loader, LoaderOptions, Objective, Packing, Schedule, Source, Split};
use shardmill_shards::Dataset;
use shardmill_store::{Error, Result};

use crate::{
    Architecture, Backend, Model, Options, Vocabulary, fit,
    flags::flag,
    options::require,
    ranks::{Ranks, Stop},
};

pub(crate) fn prepare(
    options: &Options,
    backend: &mut dyn Backend,
    ranks: &Ranks,
) -> Result<(Loader, Model), Stop> {
    let datasets = ranks.agree(open_datasets(options, ranks))?;
    check_same_everywhere(options, &datasets, ranks)?;
    let architecture = ranks.agree(backend.describe(options))?;
    let settings = ranks.agree(loader_options(options, &architecture, ranks))?;
    ranks.first(|| fit::check_data(options, &architecture, &settings, &datasets))?;
    let loader = ranks.agree(Loader::new(settings, datasets))?;
    let tokenizer = &loader.datasets()[0].manifest().tokenizer;
    let vocabulary =
        Vocabulary { size: loader.vocab_size(), bos: tokenizer.bos, eos: tokenizer.eos };
    let model = ranks.agree(backend.build(&vocabulary))?;
    backend.distribute().map_err(Stop::Alone)?;
    Ok((loader, model))
}

/// Finds a wrong name or batch size before a back end has spent seconds on starting.
fn open_datasets(options: &Options, ranks: &Ranks) -> Result<Vec<Dataset>> {
    options.check()?;
    let is_file = |path: &Path| Ok(path.is_file());
    require(
        !shardmill_store::inspect(&options.run_dir, options.storage_timeout, is_file)?,
        || format!("--run-dir {} is a file; give a folder", options.run_dir),
    )?;
    let (size, tp) = (ranks.size(), options.tp as usize);
    require(size.is_multiple_of(tp), || {
        format!("--tp {tp} needs a multiple of {tp} ranks, not {size}; start them with torchrun")
    })?;
    // How rows are cut depends on the model, so this loader serves only for its checks.
    let plain = LoaderOptions {
        sources: sources(options),
        seq_len: 1,
        packing: Packing::Concat,
        storage_timeout: options.storage_timeout,
        global_batch_size: options.global_batch_size.clone(),
        world_size: ranks.data_size(),
        ..LoaderOptions::default()
    };
    Ok(Loader::open(plain)?.datasets().to_vec())
}

/// Each node is given its own command line, and may keep its own copy of the data and the model.
/// Any other difference would hang the job or spoil it in silence.
fn check_same_everywhere(
    options: &Options,
    datasets: &[Dataset],
    ranks: &Ranks,
) -> Result<(), Stop> {
    let data = datasets.iter().map(|dataset| dataset.manifest().content_hash.to_string()).collect();
    // Whether a node has a local disk must agree, but not where.
    let local_dir = options.local_dir.as_ref().map(|_| String::new());
    let shared = Options {
        data,
        local_dir,
        model: String::new(),
        run_dir: String::new(),
        ..options.clone()
    };
    let shared = Options { cache_dir: None, cache_size: 0, ..shared };
    let all = ranks.gather(shared.to_json().map(|keys| keys.to_string()))?;
    let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
    let [first, other] =
        [0, rank].map(|rank| serde_json::from_str::<Map<_, _>>(&all[rank]).unwrap_or_default());
    let differing = first.iter().filter(|(key, value)| other.get(*key) != Some(value));
    let flags: Vec<_> = differing.map(|(key, _)| flag(key)).collect();
    Err(Stop::Together(Error::invalid(format!(
        "ranks 0 and {rank} differ in {}; give every node the same flags and the same data",
        flags.join(", ")
    ))))
}

fn sources(options: &Options) -> Vec<Source> {
    let weights = options.weights.iter().cloned().chain([Schedule::Fixed(1.0)]);
    options.data.iter().zip(weights).map(|(data, weight)| Source::new(data, weight)).collect()
}

fn loader_options(
    options: &Options,
    &Architecture { encoder_decoder, .. }: &Architecture,
    ranks: &Ranks,
) -> Result<LoaderOptions> {
    let usual = if encoder_decoder { Objective::SpanCorruption } else { Objective::Causal };
    let objective = options.objective.unwrap_or(usual);
    require(!encoder_decoder || objective == usual || objective == Objective::Ul2, || {
        format!("{} is an encoder-decoder; use --objective span_corruption or ul2", options.model)
    })?;
    Ok(LoaderOptions {
        sources: sources(options),
        seq_len: options.seq_len,
        global_batch_size: options.global_batch_size.clone(),
        seed: options.seed,
        split: if options.validate_every.is_some() { Split::Train } else { Split::All },
        validation_fraction: options.validation_fraction,
        rank: ranks.data_rank(),
        world_size: ranks.data_size(),
        packing: options.packing,
        objective,
        document_masks: options.document_masks,
        encoder_decoder,
        noise_density: options.noise_density,
        mean_span_length: options.mean_span_length,
        // The run's folder is on the shared store, where only plans are worth keeping.
        cache_dir: Some(options.cache_dir.clone().unwrap_or_else(|| options.in_run("cache"))),
        cache_size: if options.cache_dir.is_some() { options.cache_size } else { 0 },
        ..LoaderOptions::default()
    })
}

/// The rows of a step.
pub(crate) fn batch_size_at(options: &Options, step: u64) -> u64 {
    match &options.global_batch_size {
        Schedule::Fixed(size) => *size,
        Schedule::Steps(sizes) => {
            sizes.iter().filter(|(from, _)| *from <= step).max().map_or(1, |(_, size)| *size)
        }
    }
}
