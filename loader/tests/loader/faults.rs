//! Storage that fails, and options that cannot work.

use std::{
    collections::HashSet,
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use shardmill_loader::{Loader, LoaderOptions, Objective, Packing, Schedule, Split};
use shardmill_shards::Dataset;
use shardmill_store::{ErrorKind, Retrying};
use shardmill_testkit::{Fault, Faulty, Op, flip_bit};

use crate::support::{Data, open, refusal, take};

/// A loader whose reads of shards fail as `plan` says.
fn faulty(
    data: &Data,
    options: &LoaderOptions,
    mut plan: impl FnMut(String) -> Option<Fault> + Send + 'static,
) -> Loader {
    let store = Faulty::wrap(data.store(), move |op, path| match op {
        Op::Read(range) if path.ends_with(".shard") => plan(format!("{path} {range:?}")),
        _ => None,
    });
    let dataset = Dataset::open_in(Arc::new(Retrying::new(store)), None).unwrap();
    Loader::new(options.clone(), vec![dataset]).unwrap()
}

#[test]
fn reads_that_come_back_corrupt_or_short_or_fail_in_passing_are_made_again() {
    let data = Data::new(1..3000, 50);
    let failures = [ErrorKind::NotFound, ErrorKind::Unavailable].map(Fault::Fail);
    for fault in [Fault::Corrupt, Fault::Short].into_iter().chain(failures) {
        for packing in [Packing::Concat, Packing::BestFit] {
            let options = LoaderOptions { packing, ..data.options(16, 8) };
            let mut tried = HashSet::new();
            let mut loader = faulty(&data, &options, move |it| tried.insert(it).then_some(fault));
            assert_eq!(take(&mut loader, 30), take(&mut open(&options), 30), "{fault:?}");
        }
    }
}

#[test]
fn a_file_that_is_missing_for_a_moment_is_waited_for() {
    let data = Data::new(1..300, 50);
    let (options, mut misses) = (data.options(16, 1), 0..6);
    let missing = move |_| misses.next().map(|_| Fault::Fail(ErrorKind::NotFound));
    assert_eq!(take(&mut faulty(&data, &options, missing), 3), take(&mut open(&options), 3));
}

#[test]
fn after_an_error_the_loader_stands_where_it_stood() {
    let data = Data::new(1..3000, 50);
    let (options, broken) = (data.options(16, 8), Arc::new(AtomicBool::new(true)));
    let is_broken = Arc::clone(&broken);
    let refuse = move |_| is_broken.load(Relaxed).then_some(Fault::Fail(ErrorKind::Refused));
    let mut loader = faulty(&data, &options, refuse);
    assert_eq!(loader.next().unwrap().unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(loader.step(), 0);
    broken.store(false, Relaxed);
    assert_eq!(take(&mut loader, 5), take(&mut open(&options), 5));
}

#[test]
fn a_damaged_shard_is_named() {
    let data = Data::new(1..3000, 50);
    let shard = &data.dataset.manifest().shards[1].file.path;
    flip_bit(data.folder.path().join(shard), 200);
    let error = open(&data.options(16, 8)).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert!(error.to_string().contains(shard), "{error}");
}

#[test]
fn a_plan_is_kept_and_a_damaged_one_is_made_again() {
    let (data, cache) = (Data::new(1..30_000, 20), tempfile::tempdir().unwrap());
    let plain = LoaderOptions { packing: Packing::BestFit, ..data.options(16, 8) };
    let cache_dir = Some(cache.path().to_string_lossy().into());
    let cached = LoaderOptions { cache_dir, ..plain.clone() };
    let expected = take(&mut open(&plain), 5);
    assert_eq!(take(&mut open(&cached), 5), expected);
    // With the plan at hand, opening reads no shard.
    let unreadable = || faulty(&data, &cached, |_| Some(Fault::Fail(ErrorKind::Refused)));
    assert_eq!(unreadable().summary(None), open(&plain).summary(None));

    let plan = fs::read_dir(cache.path().join("plans")).unwrap().next().unwrap().unwrap();
    flip_bit(plan.path(), plan.metadata().unwrap().len() - 6);
    assert_eq!(take(&mut open(&cached), 5), expected);
    unreadable();
}

#[test]
fn options_that_cannot_work_are_refused_with_a_remedy() {
    let data = Data::new(1..300, 50);
    type Change = fn(&mut LoaderOptions);
    let cases: [(Change, &str); 15] = [
        (|it| it.world_size = 3, "does not divide among 3 ranks; use 6 or 9"),
        (|it| it.rank = 1, "rank 1 is not below world_size 1"),
        (|it| it.seq_len = 0, "seq_len must be 1 to"),
        (|it| it.seq_len = 299, "too few for one row of 299"),
        (|it| it.global_batch_size = 0.into(), "global_batch_size must be 1 to"),
        (|it| it.global_batch_size = Schedule::Steps(vec![(2, 8)]), "must start at step 1"),
        (|it| it.context_size = 3, "use 18"),
        (|it| it.epochs = Some(0), "epochs must be at least 1"),
        (|it| it.sources.clear(), "needs 1 to"),
        (|it| it.sources.push(it.sources[0].clone()), "hold the same documents"),
        (|it| it.sources[0].weight = f64::NAN.into(), "must be finite and not negative"),
        (|it| it.sources[0].weight = 0.0.into(), "no source has a positive weight at step 1"),
        (|it| it.sources[0].location.push('x'), "there is no dataset at"),
        (|it| (it.split, it.validation_fraction) = (Split::Train, 1.0), "between 0 and 1"),
        (|it| (it.objective, it.seq_len) = (Objective::Ul2, 2), "leaves no room to hide a span"),
    ];
    for (change, expected) in cases {
        let mut options = data.options(16, 8);
        change(&mut options);
        let message = refusal(Loader::open(options));
        assert!(message.contains(expected), "{message}");
    }
}
