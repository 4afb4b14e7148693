//! A loader's state, and what it keeps in its `cache_dir`.

use serde_json::{Value, json};
use shardmill_loader::{Loader, LoaderOptions, Objective, Packing, Source, State};
use shardmill_shards::Dataset;
use shardmill_store::{DiskCache, Result, block_on};

use crate::{
    Sample, Target,
    files::{Files, Scratch},
    memory::Memory,
};

/// A state may rightly ask for batches of gigabytes. Those of more tokens than this are not made.
const MOST_TOKENS: u64 = 1 << 14;

fn datasets() -> Vec<Dataset> {
    let open = |name| Dataset::open_in(Memory::holding(Files::golden(name)), None).unwrap();
    ["text", "answers"].map(open).into()
}

fn options(packing: Packing, seq_len: usize, rows: u64) -> LoaderOptions {
    let sources = vec![Source::new("text", rows as f64), Source::new("answers", 1.0)];
    LoaderOptions {
        sources,
        packing,
        seq_len,
        global_batch_size: rows.into(),
        ..LoaderOptions::default()
    }
}

/// A state with a history of everything: other lengths, sizes and weights, a skip, a mask, a seek.
fn eventful(last: &LoaderOptions, datasets: &[Dataset]) -> Result<State> {
    let mut state = None;
    for (seq_len, rows) in [(12, 2), (12, 300), (last.seq_len, 4)] {
        let (sources, global_batch_size) =
            (options(last.packing, seq_len, rows).sources, rows.into());
        let options = LoaderOptions { sources, seq_len, global_batch_size, ..last.clone() };
        let mut loader = Loader::new(options, datasets.into())?;
        state.map_or(Ok(()), |state| loader.load_state(state))?;
        if rows == 4 {
            loader.skip_steps(7, 8)?;
            loader.mask_documents(Some("text"), &[2], None)?;
        }
        loader.seek(loader.step() + 3)?;
        state = Some(loader.state());
    }
    Ok(state.unwrap())
}

/// Whether the state calls only for small batches.
fn is_cheap(state: &Value) -> bool {
    let most = |list: &str, field: &str| {
        state[list]
            .as_array()
            .into_iter()
            .flatten()
            .map(|entry| entry[field].as_u64().unwrap_or(u64::MAX))
            .max()
    };
    let (rows, seq_len) =
        (most("batch_sizes", "size").unwrap_or(0), most("shapes", "seq_len").unwrap_or(0));
    rows.saturating_mul(seq_len) <= MOST_TOKENS
}

pub(crate) fn state() -> Target {
    let (datasets, concat) = (datasets(), options(Packing::Concat, 16, 4));
    let all = [
        options(Packing::BestFit, 16, 4),
        options(Packing::None, 16, 4),
        LoaderOptions { shuffle: false, epochs: Some(30), ..concat.clone() },
        LoaderOptions { objective: Objective::SpanCorruption, ..concat.clone() },
        concat,
    ];
    let seed = |options| {
        let state = json!(eventful(options, &datasets).unwrap());
        Sample::of_documents(vec![state])
    };
    let mut seeds = Vec::from_iter(all.iter().map(seed));
    let sought = &mut seeds[4].documents[0];
    sought["resumed_at"] = json!({"step": sought["step"], "samples": sought["samples"]});
    (sought["step"], sought["samples"]) = (json!(1), json!(2));
    Target::new(seeds, move |sample, how, errors| {
        let mut loader = Loader::new(all[sample.seed].clone(), datasets.clone()).unwrap();
        let state = State::from_json(sample.documents[0].clone());
        if errors.note(state.and_then(|state| loader.load_state(state))).is_none() {
            return;
        }
        let state = json!(loader.state());
        errors.note(State::from_json(state.clone()).and_then(|state| loader.load_state(state)));
        loader.summary(None);
        if is_cheap(&state) {
            let step = [1, 2, 5, 6, 7, 9, 100, loader.step() + 1][usize::from(how % 8)];
            errors.note(loader.documents_at(step));
            errors.note(loader.batch_at(step));
            if how >= 192 {
                errors.note(loader.next().transpose());
            }
        }
    })
}

pub(crate) fn plan() -> Target {
    let (scratch, datasets) = (Scratch::new(), datasets());
    let cache_dir = Some(scratch.path("cache"));
    let options = LoaderOptions { cache_dir, cache_size: 0, ..options(Packing::BestFit, 2, 4) };
    let state = eventful(&options, &datasets).unwrap();
    let files = Files::read(&scratch.path("cache"));
    let paths = files.paths("plans/");
    Target::new(vec![Sample::of_documents(files.bodies(&paths))], move |sample, how, errors| {
        scratch.fill("cache", &files.with_bodies(&paths, &sample.documents));
        let read = || {
            let mut loader = Loader::new(options.clone(), datasets.clone())?;
            loader.load_state(state.clone())?;
            loader.summary(None);
            loader.batch_at(5 + u64::from(how))
        };
        errors.note(read());
    })
}

/// Its checksums are its only defence, so they are left as they are.
pub(crate) fn cache() -> Target {
    let (scratch, dataset) = (Scratch::new(), datasets().remove(0));
    let (folder, tokens) = (scratch.path("cache"), dataset.manifest().tokens);
    let truth = block_on(dataset.read(0..tokens)).unwrap();
    let read = move |slots: u8| {
        let cache = DiskCache::new(&folder, u64::from(slots) << 12)?;
        block_on(async { dataset.cached(&cache).await.read(0..tokens).await })
    };
    read(4).unwrap();
    let files = Files::read(&scratch.path("cache"));
    let seed = Sample::of_blobs(files.0.values().map(|data| data.to_vec()).collect());
    Target::new(vec![seed], move |sample, how, _| {
        let edited = sample.blobs.iter().map(|data| data.clone().into());
        scratch.fill("cache", &Files(files.0.keys().cloned().zip(edited).collect()));
        assert_eq!(read(how % 6).unwrap(), truth);
    })
}
