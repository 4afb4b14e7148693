//! Jobs that run beside each other, and prunes that go wrong.

use std::{
    mem::replace,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use shardmill_ckpt::{History, Options, Retention};
use shardmill_store::{ErrorKind, Result, Store, block_on, put};
use shardmill_testkit::{Disk, Fault, Faulty, Op, Process};

use crate::{
    ranks::{SMALL, job},
    subject::{CHECKPOINTS, DATASET, Kind, Subject, TWO_RANKS},
    sweep::each,
};

const KEEP_ALL: Subject = Subject { keep_last: None, ..CHECKPOINTS };

fn prune(store: &Arc<dyn Store>) -> Result<u64> {
    let last = Retention { keep_last: Some(1), keep_every: None };
    History::new(store.clone()).prune("main", last, false).map(|pruned| pruned.files)
}

/// Each operation starts up to 2 ms late.
fn jittery(store: &Arc<dyn Store>, seed: u64) -> Arc<dyn Store> {
    let mut random = Rng::with_seed(seed);
    Faulty::wrap(store, move |_, _| Some(Fault::Delay(Duration::from_millis(random.u64(..3)))))
}

#[test]
fn case_5_of_two_committers_one_wins_and_the_other_is_told() {
    for subject in [Subject { keep_last: None, ..TWO_RANKS }, DATASET] {
        let someone_lost = AtomicBool::new(false);
        each(8, subject, |seed| {
            let earlier = seed as u32 % 2;
            let store = subject.disk(earlier).store();
            let write =
                |version| subject.write(&jittery(&store, seed << 2 | version), version as u32);
            let outcomes = thread::scope(|scope| {
                [2, 3].map(|version| scope.spawn(move || write(version))).map(|t| t.join().unwrap())
            });
            let shown = subject.shown(&store);
            for (version, outcome) in (2..).zip(&outcomes) {
                assert_eq!(shown.contains(&version), outcome.is_ok(), "{outcome:?}");
                if let Err(error) = outcome {
                    assert!(
                        matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Exists),
                        "{error}"
                    );
                    someone_lost.store(true, SeqCst);
                }
            }
            assert!(shown.len() > earlier as usize, "both lost: {outcomes:?}");
            seed < 40
        });
        assert!(someone_lost.into_inner());
    }
}

#[test]
fn case_5_a_rank_of_an_earlier_attempt_never_counts() {
    let store = CHECKPOINTS.disk(1).store();
    let options = Options { timeout: 0.3, ..KEEP_ALL.options() };
    // Each of two attempts at one step loses another rank, so that together they look whole.
    for (lost, version) in [("rank-00001", 2), ("rank-00002", 3)] {
        let lossy = Faulty::wrap(&store, move |op, path| {
            (path.contains(lost) && matches!(op, Op::Write | Op::Create) || *op == Op::Delete)
                .then_some(Fault::Fail(ErrorKind::Refused))
        });
        let outcomes = job(&vec![lossy; 3], &options, SMALL, |rank| rank.save(2, version)?.wait());
        assert!(outcomes.iter().all(Result::is_err));
    }
    assert_eq!(CHECKPOINTS.shown(&store), [1]);
}

/// Stops `work` before each of its operations in turn, for as long as `meddle` takes.
fn paused_at_every_operation<T: Send>(
    subject: Subject,
    work: impl Fn(&Arc<dyn Store>) -> T + Sync,
    meddle: impl Fn(&Arc<dyn Store>) + Sync,
    check: impl Fn(&Arc<dyn Store>, T) + Sync,
) {
    let saved = subject.disk(2);
    let pauses = each(4, subject, |pause| {
        let (store, mut count) = (saved.fork().store(), 0);
        let ((stop, stopped), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
        let done = stop.clone();
        let paused = Faulty::wrap(&store, move |_, _| {
            count += 1;
            if count == pause + 1 && stop.send(true).is_ok() {
                tokio::task::block_in_place(|| resumed.recv().unwrap_or_default());
            }
            None
        });
        thread::scope(|scope| {
            let (work, paused) = (&work, &paused);
            let worker = scope.spawn(move || (work(paused), done.send(false)).0);
            let reached = stopped.recv_timeout(Duration::from_secs(120)).unwrap();
            if reached {
                meddle(&store);
            }
            drop(resume);
            check(&store, worker.join().unwrap());
            reached
        })
    });
    assert!(pauses > 4);
}

#[test]
fn case_6_a_read_beside_a_newer_version_and_its_prune_ends_whole() {
    for subject in [CHECKPOINTS, DATASET] {
        paused_at_every_operation(
            subject,
            |store| subject.read(store, None),
            |store| subject.write(store, 9).unwrap(),
            |_, read| assert!(matches!(read, Ok(Some(2 | 9))), "{read:?}"),
        );
    }
}

#[test]
fn case_6_a_write_that_reuses_files_beside_a_prune_ends_whole_or_fails_cleanly() {
    for subject in [KEEP_ALL, DATASET] {
        let meddle = |store: &Arc<dyn Store>| {
            if subject.kind == Kind::Dataset {
                return subject.write(store, 9).unwrap();
            }
            // It has loaded nothing, so it shares no pack, and its prune deletes them all.
            let save = |rank: &mut crate::ranks::Rank| rank.save(9, 9)?.wait();
            job(std::slice::from_ref(store), &CHECKPOINTS.options(), SMALL, save)
                .remove(0)
                .unwrap();
        };
        paused_at_every_operation(
            subject,
            |store| subject.write(store, 3),
            meddle,
            |store, written| {
                let shown = subject.shown(store);
                let pruned = subject.kind != Kind::Dataset && shown == [9];
                assert!(shown.contains(&3) == written.is_ok() || pruned, "{written:?} {shown:?}");
                assert!(shown.contains(&9) || written.is_ok());
            },
        );
    }
}

#[test]
fn case_7_two_prunes_at_once_delete_nothing_live() {
    paused_at_every_operation(
        KEEP_ALL,
        prune,
        |store| assert!(prune(store).is_ok()),
        |store, pruned| assert_eq!((pruned.map(drop), KEEP_ALL.shown(store)), (Ok(()), vec![2])),
    );
}

#[test]
fn case_7_a_prune_that_is_killed_is_finished_by_the_next_whatever_the_power_does() {
    let saved = KEEP_ALL.disk(3);
    each(4, "steps before the kill, times 4", |number| {
        let (disk, first) = (saved.fork(), Process::new(number as i64 / 4, || ()));
        drop(prune(&disk.attach(&first)));
        // The second finds a drop that the first had no time to sync.
        prune(&disk.store()).unwrap();
        disk.cut_power(&mut Rng::with_seed(number));
        assert_eq!(KEEP_ALL.shown(&disk.store()), [3]);
        first.is_dead()
    });
}

#[test]
fn case_7_no_clock_listing_or_unreadable_record_makes_a_prune_delete_what_is_live() {
    for subject in [KEEP_ALL, DATASET] {
        let (saved, deleted) = (subject.disk(3), AtomicBool::new(false));
        each(16, subject, |seed| {
            let (disk, mut random) = (saved.fork(), Rng::with_seed(seed));
            let (store, year) = (disk.store(), Duration::from_secs(365 * 86_400));
            disk.redate(|| SystemTime::now() - year + year.mul_f64(2.0 * random.f64()));
            let files = block_on(store.list("")).unwrap();
            let record = &files[random.usize(..files.len())];
            let (unreadable, whole) =
                (seed % 2 == 0, block_on(store.read(&record.path, 0..record.size)));
            if unreadable {
                block_on(put(&*store, &record.path, "{".into())).unwrap();
            }
            let faults = [None, Some(Fault::Short), Some(Fault::Fail(ErrorKind::Unavailable))];
            let listings = Faulty::wrap(&store, move |op, _| {
                faults[random.usize(..3)].filter(|_| *op == Op::List)
            });
            deleted.fetch_or(prune(&listings).is_ok_and(|files| files > 0), SeqCst);
            if unreadable && block_on(store.size(&record.path)).is_ok() {
                block_on(put(&*store, &record.path, whole.unwrap())).unwrap();
            }
            subject.check(&store, Some(3));
            seed < 100
        });
        assert_eq!(deleted.into_inner(), subject.kind != Kind::Dataset);
    }
}

#[test]
fn case_7_a_dataset_writer_that_cleans_up_deletes_nothing_live() {
    each(4, "the operation that loses its reply", |number| {
        let (store, mut count) = (Disk::new([]).store(), 0);
        let lossy = Faulty::wrap(&store, move |_, _| {
            count += 1;
            (count == number + 1).then_some(Fault::LoseReply)
        });
        let written = DATASET.write(&lossy, 1);
        DATASET.check(&store, written.as_ref().ok().map(|()| 1));
        written.is_err()
    });
}

/// A read that wrongly finds no log entry makes a job with a mirror suspect that its store is gone.
#[test]
fn a_rank_that_wrongly_finds_its_index_gone_spoils_no_commit() {
    // The late answer comes after rank 0 has committed, and has deleted the index.
    let late = Fault::Delay(Duration::from_millis(300));
    let absent = Fault::Fail(ErrorKind::NotFound);
    for answer in [late, absent, Fault::Fail(ErrorKind::Refused)] {
        let (store, mirror) = (KEEP_ALL.disk(1).store(), Disk::new([]).store());
        let is_index = |path: &str| path.ends_with(".index");
        // Rank 0 sees the index once rank 1 waits for the late answer, or has acted on a wrong one.
        let release = Arc::new(AtomicBool::new(false));
        let released = release.clone();
        let first = Faulty::wrap(&store, move |_, path| {
            (is_index(path) && !released.load(SeqCst)).then_some(absent)
        });
        let (mut calls, mut rounds, mut misread) = (0, 0, false);
        let second = Faulty::wrap(&store, move |op, path| {
            calls += u32::from(is_index(path));
            let asks = *op == Op::Size && is_index(path);
            let is_late = asks && matches!(answer, Fault::Delay(_));
            release.fetch_or(is_late || calls > 2 && !is_index(path), SeqCst);
            rounds += u32::from(path.ends_with("/failed"));
            let misreads = rounds == 1 && path.starts_with("log/") && !replace(&mut misread, true);
            asks.then_some(answer).or(misreads.then_some(absent))
        });
        let options = Options { timeout: 10.0, ..KEEP_ALL.options() };
        let outcomes = job(&[first, second], &options, SMALL, |rank| {
            rank.checkpoints.add_mirror(mirror.clone())?;
            rank.save(2, 2)?.wait().map(drop)
        });
        assert_eq!(KEEP_ALL.shown(&store), [1, 2], "{answer:?}");
        assert_eq!(outcomes, [Ok(()), Ok(())], "{answer:?}");
    }
}
