//! A copy is whole or invisible, whatever fails or is pruned meanwhile.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use shardmill_ckpt::{Dtype, History, Layout, LoadOptions, Retention, Source, State};
use shardmill_store::{
    ErrorKind, Result, Store, block_on,
    copy::{self, Copied, Only, Progress},
};
use shardmill_testkit::{Fault, Faulty, Op, flip_bit, scratch};

use crate::ranks::{alone, files, options, steps, whole_steps};

fn copy_step(from: &Arc<dyn Store>, to: &Arc<dyn Store>, step: Option<u64>) -> Result<Copied> {
    let only = step.map(|step| Only { run: "main".into(), step: Some(step) });
    block_on(copy::copy(from, to, only.as_ref(), &<_>::default(), &Progress::default()))
}

fn copy(from: &Arc<dyn Store>, to: &Arc<dyn Store>) -> Result<Copied> {
    copy_step(from, to, None)
}

/// A job that resumes, and so reuses stored tiles.
fn train(store: &Arc<dyn Store>, steps: &[u64]) {
    let mut rank = alone(store, &options());
    rank.load(None).unwrap();
    steps.iter().for_each(|step| drop(rank.save(*step).unwrap()));
    rank.checkpoints.wait().unwrap();
}

fn prune(store: &Arc<dyn Store>) {
    let retention = Retention { keep_last: Some(1), keep_every: None };
    History::new(Arc::clone(store)).prune("main", retention, false).unwrap();
}

/// Runs `event` on another thread, just before the store's `n`th operation.
fn before(
    store: &Arc<dyn Store>,
    mut n: usize,
    event: impl Fn() + Send + Sync + 'static,
) -> (Arc<dyn Store>, Arc<AtomicBool>) {
    let happened = Arc::new(AtomicBool::new(false));
    let noted = Arc::clone(&happened);
    let plan = move |_: &Op, _: &str| {
        if n == 0 {
            std::thread::scope(|scope| drop(scope.spawn(&event)));
            noted.store(true, SeqCst);
        }
        n = n.wrapping_sub(1);
        None
    };
    (Faulty::wrap(store, plan), happened)
}

#[test]
fn a_copy_keeps_ids_and_pins_and_moves_each_file_once() {
    let ((_a, source), (_b, target)) = (scratch(), scratch());
    train(&source, &[1, 2]);
    History::new(source.clone()).pin("main", Some(1), true).unwrap();
    let first = copy(&source, &target).unwrap();
    train(&source, &[3]);
    let second = copy(&source, &target).unwrap();
    assert_eq!((first.added.len(), second.added.len(), second.present.len()), (2, 1, 2));
    let written = first.counts.files_written + second.counts.files_written;
    assert_eq!(written, files(&source, &["step-"]).len() as u64);
    let listed = |store: &Arc<dyn Store>| {
        let all = History::new(store.clone()).list().unwrap().into_iter();
        Vec::from_iter(all.map(|s| (s.id, s.pinned, s.bytes_written, s.bytes_shared)))
    };
    assert_eq!(listed(&source), listed(&target));
    assert_eq!(copy(&source, &target).unwrap().counts.files_written, 0);
    assert_eq!(whole_steps(&target), [1, 2, 3]);
}

#[test]
fn one_step_brings_the_packs_that_it_shares_and_older_ones_cannot_follow() {
    let ((_a, source), (_b, target)) = (scratch(), scratch());
    train(&source, &[1, 2]);
    copy_step(&source, &target, Some(2)).unwrap();
    prune(&target);
    assert_eq!(whole_steps(&target), [2]);
    assert_eq!(copy(&source, &target).unwrap().skipped[0].step, 1);
    assert!(copy_step(&source, &target, Some(1)).unwrap_err().to_string().contains("new place"));
    assert_eq!(copy_step(&source, &target, Some(7)).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_copy_that_dies_halfway_shows_nothing_partial_and_goes_on() {
    let (_a, source) = scratch();
    train(&source, &[1, 2]);
    let all = files(&source, &["step-"]).len() as u64;
    for n in (0..).step_by(7) {
        let ((_b, target), mut left) = (scratch(), n);
        let dying = Faulty::wrap(&target, move |_, _| {
            left -= 1;
            (left < 0).then_some(Fault::Fail(ErrorKind::Refused))
        });
        let outcome = copy(&source, &dying);
        assert!([1, 2].starts_with(&whole_steps(&target)), "{n}");
        let there = files(&target, &["step-"]).into_iter();
        let there = there.filter(|path| path.extension() != Some("tmp".as_ref())).count() as u64;
        // A file whose end was under way can still appear.
        assert!(copy(&source, &target).unwrap().counts.files_written <= all - there, "{n}");
        assert_eq!(whole_steps(&target), [1, 2]);
        if outcome.is_ok() {
            break;
        }
    }
}

#[test]
fn copying_again_repairs_any_file() {
    let ((_a, source), (_b, target)) = (scratch(), scratch());
    train(&source, &[1, 2]);
    copy(&source, &target).unwrap();
    let victims = files(&target, &["step-"]);
    for (n, path) in victims.iter().enumerate() {
        match n % 3 {
            0 => flip_bit(path, 10),
            1 => fs::write(path, "short").unwrap(),
            _ => fs::remove_file(path).unwrap(),
        }
    }
    assert_eq!(copy(&source, &target).unwrap().counts.repaired.len(), victims.len());
    flip_bit(files(&target, &["log/"]).last().unwrap(), 100);
    assert_eq!(copy(&source, &target).unwrap().added.len(), 1);
    fs::remove_dir_all(target.url("log")).unwrap();
    assert_eq!(copy(&source, &target).unwrap().counts.files_written, 0);
    assert_eq!(whole_steps(&target), [1, 2]);
}

#[test]
fn damage_in_the_source_is_left_out_and_one_bad_transfer_is_not() {
    let ((_a, source), (_b, target)) = (scratch(), scratch());
    train(&source, &[1, 2, 3]);
    let pack = &files(&source, &["step-00000002", ".pack"])[0];
    flip_bit(pack, 10);
    let mut seen = std::collections::HashSet::new();
    let flaky = Faulty::wrap(&source, move |op, path| {
        (matches!(op, Op::Read(_)) && seen.insert(path.to_owned())).then_some(Fault::Corrupt)
    });
    let copied = copy(&flaky, &target).unwrap();
    assert!(copied.damaged[0].contains(pack.to_str().unwrap()), "{copied:?}");
    assert_eq!(whole_steps(&target), [1, 3]);
}

#[test]
fn a_prune_of_either_side_during_a_copy_loses_nothing() {
    for of_the_source in [true, false] {
        for n in (0..).step_by(5) {
            let ((_a, source), (_b, target)) = (scratch(), scratch());
            let mut rank = alone(&source, &options());
            let weights = [0; 4];
            let layout = Layout::whole("other", Dtype::new("uint8", 1), &[4]);
            let tensors = vec![Source::new(layout, &weights)];
            rank.checkpoints
                .save(1, State { tensors, ..State::default() })
                .unwrap()
                .wait()
                .unwrap();
            copy(&source, &target).unwrap();
            // Step 3 shares a pack of step 2, whose job the target is about to fence.
            rank.save(2).unwrap();
            train(&source, &[3]);
            let pruned = Arc::clone(if of_the_source { &source } else { &target });
            let (watched, happened) = before(&pruned.clone(), n, move || prune(&pruned));
            if of_the_source {
                copy(&watched, &target).unwrap();
            } else {
                copy_step(&source, &watched, Some(3)).unwrap();
            }
            prune(&target);
            assert_eq!(whole_steps(&target), [3], "{n}");
            if !happened.load(SeqCst) {
                break;
            }
        }
    }
}

#[test]
fn a_rewind_is_copied_and_a_stale_source_undoes_none() {
    let ((_a, source), (_b, target), (_c, stale)) = (scratch(), scratch(), scratch());
    train(&source, &[1, 2]);
    copy(&source, &target).unwrap();
    copy(&source, &stale).unwrap();
    let back = LoadOptions { step: Some(1), rewind: true, ..LoadOptions::default() };
    alone(&source, &options()).load_with(&back).unwrap();
    copy(&source, &target).unwrap();
    copy(&stale, &target).unwrap();
    assert_eq!(alone(&target, &options()).load(None), Ok(Some(1)));
}

#[test]
fn a_destination_that_is_unrelated_or_has_gone_its_own_way_is_refused() {
    let ((_a, source), (_b, fork), (_c, other), (used, folder)) =
        (scratch(), scratch(), scratch(), scratch());
    train(&source, &[1]);
    copy(&source, &fork).unwrap();
    train(&fork, &[2]);
    assert_eq!(copy(&source, &fork).unwrap().present.len(), 1);
    train(&source, &[3]);
    train(&source, &[4]);
    train(&other, &[9]);
    fs::write(used.path().join("thesis.tex"), "mine").unwrap();
    for (target, words) in [(&fork, "alone"), (&other, "another run"), (&folder, "thesis.tex")] {
        let before = files(target, &[]);
        let error = copy(&source, target).unwrap_err().to_string();
        assert!(error.contains(words) && error.contains("new place"), "{error}");
        assert_eq!(files(target, &[]), before);
    }
}

#[test]
fn what_the_source_has_pruned_stays_in_the_copy() {
    let ((_a, source), (_b, target)) = (scratch(), scratch());
    train(&source, &[1]);
    copy(&source, &target).unwrap();
    train(&source, &[2, 3]);
    prune(&source);
    copy(&source, &target).unwrap();
    assert_eq!((steps(&source), whole_steps(&target)), (vec![3], vec![1, 3]));
}

#[test]
fn the_checkpoint_of_a_torn_last_entry_is_copied_and_the_source_is_not_written() {
    for only in [None, Some(Only { run: "main".into(), step: None })] {
        let [(_a, source), (_b, destination), (_c, other)] = [scratch(), scratch(), scratch()];
        train(&source, &[1, 2]);
        let last = source.url("log/000000000003.json");
        fs::write(&last, "").unwrap();
        let (options, progress) = Default::default();
        let copying =
            shardmill_ckpt::copy(&source, &destination, only.as_ref(), &options, &progress);
        assert_eq!(block_on(copying).unwrap().damaged, [""; 0]);
        assert_eq!(whole_steps(&destination).last(), Some(&2));
        assert_eq!(fs::read(&last).unwrap(), b"");
        // The store's own copy cannot find that checkpoint, and says so.
        assert_eq!(
            (copy(&source, &other).unwrap().damaged.len(), whole_steps(&other)),
            (1, vec![1])
        );
    }
}
