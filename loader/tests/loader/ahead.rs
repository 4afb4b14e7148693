//! Reading ahead, and the disk cache.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use shardmill_loader::{Batch, Loader, LoaderOptions, Packing, Source};
use shardmill_shards::{Dataset, Layout};
use shardmill_store::{ErrorKind, interruptible};
use shardmill_testkit::{Fault, Faulty, Op, scratch, write_dataset};
use tempfile::TempDir;

use crate::support::{open, take};

const REFUSED: Fault = Fault::Fail(ErrorKind::Refused);

/// A thousand steps of tokens that zstd shrinks, in four shards, and far too many for the budget.
struct Text {
    folder: TempDir,
    dataset: Dataset,
    options: LoaderOptions,
}

impl Text {
    fn new() -> Self {
        let ((folder, store), mut rng) = (scratch(), fastrand::Rng::with_seed(0));
        let document = |_| (0..1024).map(|_| rng.u32(1..5)).collect();
        let documents: Vec<Vec<u32>> = (0..1001).map(document).collect();
        let layout = Layout { shard_tokens: 256_000, frame_tokens: 256, ..Layout::default() };
        let options = LoaderOptions {
            sources: vec![Source::new(store.location(), 1.0)],
            seq_len: 1024,
            global_batch_size: 1.into(),
            memory_budget: 600_000,
            ..LoaderOptions::default()
        };
        Self { dataset: write_dataset(&store, 5, &documents, layout), folder, options }
    }

    /// A loader with no retries or hedges below it, whose reads of shards meet `plan`.
    fn open(
        &self,
        options: &LoaderOptions,
        mut plan: impl FnMut(&str, u64) -> Option<Fault> + Send + 'static,
    ) -> Loader {
        let store = Faulty::wrap(self.dataset.store(), move |op, path| match op {
            Op::Read(range) if path.ends_with(".shard") => plan(path, range.start),
            _ => None,
        });
        Loader::new(options.clone(), vec![Dataset::open_in(store, None).unwrap()]).unwrap()
    }

    fn cached(&self, cache_size: u64) -> LoaderOptions {
        let cache_dir = Some(self.folder.path().join("cache").to_string_lossy().into());
        LoaderOptions { cache_dir, cache_size, ..self.options.clone() }
    }

    fn stored_bytes(&self) -> u64 {
        self.dataset.manifest().shards.iter().map(|shard| shard.file.size).sum()
    }
}

/// Takes steps of at least 50 ms.
fn train(loader: &mut Loader, steps: usize) -> Vec<Batch> {
    let step = |batch: Result<Batch, _>| {
        sleep(Duration::from_millis(50));
        batch.unwrap()
    };
    loader.take(steps).map(step).collect()
}

fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        sleep(Duration::from_millis(10));
    }
}

#[test]
fn it_fills_its_budget_with_compressed_tokens_and_rides_out_an_outage_on_them() {
    let text = Text::new();
    for packing in [Packing::Concat, Packing::BestFit] {
        let options = LoaderOptions { packing, read_ahead: f64::INFINITY, ..text.options.clone() };
        let (out, mut tried) = (Arc::new(AtomicBool::new(false)), HashSet::new());
        let is_out = Arc::clone(&out);
        // Damage must be found on arrival, while the store can still be asked again.
        let mut loader = text.open(&options, move |path, at| match is_out.load(Relaxed) {
            true => Some(REFUSED),
            false => tried.insert((path.to_owned(), at)).then_some(Fault::Corrupt),
        });
        let mut batches = train(&mut loader, 5);
        // As narrow ids, 300 steps would be over the budget.
        wait_until(|| loader.stats().buffered_steps >= 300);
        let stats = loader.stats();
        assert!(stats.buffered_seconds >= 0.05 * stats.buffered_steps as f64);
        out.store(true, Relaxed);
        batches.extend(take(&mut loader, 300));
        assert!(batches == take(&mut open(&options), 305));
        let error = loader.find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::Refused);
        assert!(loader.step() < 600, "{}", loader.step());
    }
}

#[test]
fn it_reads_no_further_than_its_seconds() {
    let text = Text::new();
    let mut loader = open(&LoaderOptions { read_ahead: 5.0, ..text.options.clone() });
    train(&mut loader, 6);
    wait_until(|| loader.stats().buffered_seconds >= 5.0);
    sleep(Duration::from_millis(100));
    assert!(loader.stats().buffered_steps <= 101, "{:?}", loader.stats());
}

#[test]
fn a_failure_ahead_waits_for_its_step_and_is_forgotten_if_it_passes() {
    let text = Text::new();
    let options = LoaderOptions { shuffle: false, ..text.options.clone() };
    for passes in [false, true] {
        let (failures, broken) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(true)));
        let (count, is_broken) = (Arc::clone(&failures), Arc::clone(&broken));
        let mut loader = text.open(&options, move |path, _| {
            (path.ends_with("1.shard") && is_broken.load(Relaxed)).then(|| {
                count.fetch_add(1, Relaxed);
                REFUSED
            })
        });
        // The last target of step 250 is the first token of that shard.
        take(&mut loader, 249);
        wait_until(|| failures.load(Relaxed) > 0);
        sleep(Duration::from_millis(20));
        broken.store(!passes, Relaxed);
        assert_eq!(loader.next().unwrap().is_ok(), passes);
    }
}

#[test]
fn a_read_that_hangs_holds_up_none_behind_it() {
    let text = Text::new();
    let mut hang = Some(Fault::Delay(Duration::from_secs(3600)));
    let mut loader = text.open(&text.options, move |_, _| hang.take());
    drop(interruptible(|| true, || loader.next()));
    wait_until(|| loader.stats().reads >= 30);
}

#[test]
fn ranks_that_share_a_cache_fetch_each_byte_about_once_and_then_need_no_store() {
    let text = Text::new();
    let options = LoaderOptions { global_batch_size: 8.into(), ..text.cached(1 << 30) };
    let of = |rank| LoaderOptions { rank, world_size: 4, epochs: Some(1), ..options.clone() };
    let run = |rank| {
        let mut loader = open(&of(rank));
        (take(&mut loader, 200), loader.stats().cache.unwrap().fetched_bytes)
    };
    let ranks = scope(|scope| {
        [0, 1, 2, 3].map(|rank| scope.spawn(move || run(rank))).map(|rank| rank.join().unwrap())
    });
    let fetched: u64 = ranks.iter().map(|(_, fetched)| fetched).sum();
    assert!(fetched <= text.stored_bytes() * 5 / 4, "{fetched} of {}", text.stored_bytes());
    let plain = LoaderOptions { cache_dir: None, ..of(2) };
    assert!(ranks[2].0 == take(&mut open(&plain), 200));
    assert!(ranks[2].0 == take(&mut text.open(&of(2), |_, _| Some(REFUSED)), 200));
}

#[test]
fn a_corrupt_read_does_not_stay_in_the_cache_and_a_tiny_cache_does_no_harm() {
    let text = Text::new();
    let expected = take(&mut open(&text.options), 100);
    for size in [1 << 30, text.stored_bytes() / 50] {
        let mut tried = HashSet::new();
        let corrupt =
            move |path: &str, at| tried.insert((path.to_owned(), at)).then_some(Fault::Corrupt);
        assert!(take(&mut text.open(&text.cached(size), corrupt), 100) == expected);
    }
}
