//! Snapshots and their copies on peers, within a job and at its end.

use std::{
    sync::{Arc, Barrier},
    time::{Duration, Instant},
};

use shardmill_ckpt::{
    Checkpointer, Dtype, Group, Layout, LoadOptions, Options, SnapshotStage, Source, State,
};
use shardmill_store::ErrorKind;
use shardmill_testkit::{Fault, Faulty, Op, flip_bit, scratch};

use crate::{
    cluster::{Cluster, STATE_BYTES, replicate, resume},
    ranks::{alone, files, job_of, options, steps, whole_steps},
};

#[test]
fn a_job_rewinds_to_its_own_snapshot_or_drops_it() {
    let cluster = Cluster::new();
    let back = |step| LoadOptions { step: Some(step), rewind: true, ..LoadOptions::default() };
    cluster.job("abc", |rank| {
        rank.save(1).unwrap();
        rank.checkpoints.wait_replicated().unwrap();
        (2..=5).for_each(|step| replicate(rank, step));
        assert_eq!(rank.checkpoints.snapshots().unwrap(), [4, 5]);
        assert_eq!(rank.load(None), Ok(Some(5)));
        assert_eq!(rank.load_with(&back(4)), Ok(Some(4)));
        assert_eq!(rank.checkpoints.snapshots().unwrap(), [4]);
        replicate(rank, 6);
        rank.checkpoints.drop_snapshots(5).unwrap();
    });
    assert_eq!(cluster.restart("abc").step, 4);

    cluster.job("abc", |rank| {
        resume(rank);
        (7..=8).for_each(|step| replicate(rank, step));
        assert_eq!(rank.load_with(&back(4)), Ok(Some(4)));
        rank.checkpoints.close().unwrap();
    });
    assert_eq!((cluster.restart("abc").step, steps(&cluster.store)), (4, vec![1, 4]));
}

#[test]
fn a_snapshot_that_is_not_finite_is_never_used() {
    let cluster = Cluster::new();
    cluster.job("ab", |rank| {
        for (step, last) in [(1, 1.0), (2, f32::NAN)] {
            let (weights, mask) =
                ([0.5, if rank.index == 1 { last } else { 2.0 }], [f32::INFINITY; 2]);
            let source = |key: &str, data| {
                let key = format!("{key}/{}", rank.index);
                Source::new(
                    Layout::whole(&key, Dtype::new("float32", 4), &[2]),
                    bytemuck::cast_slice(data),
                )
            };
            let tensors = vec![source("model", &weights), source("mask", &mask)];
            let state = State { tensors, finite: vec!["model".into()], ..State::default() };
            let snapshot = rank.checkpoints.snapshot(step, state).unwrap();
            assert_eq!(snapshot.wait_replicated(), Ok(step == 1 || rank.index == 0));
        }
        assert_eq!(rank.checkpoints.stats().snapshots_lost, rank.index as u64);
        rank.checkpoints.close().unwrap();
    });
    assert_eq!(steps(&cluster.store), [1]);
}

#[test]
fn a_close_makes_the_newest_snapshot_durable_unless_it_is_alone() {
    let cluster = Cluster::new();
    cluster.job("aab", |rank| {
        (1..=2).for_each(|step| replicate(rank, step));
        rank.checkpoints.close_alone().unwrap();
        assert!(steps(&cluster.store).is_empty());
        rank.snapshot(3, 3);
        rank.checkpoints.close().unwrap();
        rank.checkpoints.close().unwrap();
    });
    assert_eq!(whole_steps(&cluster.store), [3]);
}

#[test]
fn a_stop_sends_a_snapshot_or_a_recovered_one_to_a_mirror_if_the_store_takes_no_tiles() {
    for last in [3, 4] {
        let (cluster, (_folder, mirror)) = (Cluster::new(), scratch());
        cluster.train("abc", 3);
        cluster.lose('a');
        let mirrors = vec![mirror.location().into()];
        let options = Options { mirrors, timeout: 4.0, ..cluster.options.clone() };
        cluster.job_on(&cluster.no_packs, &options, "bc", |rank| {
            assert_eq!(resume(rank).step, 3);
            rank.checkpoints.wait_replicated().unwrap();
            (4..=last).for_each(|step| replicate(rank, step));
            rank.checkpoints.close().unwrap();
        });
        assert_eq!(whole_steps(&mirror).last(), Some(&last));
    }
}

#[test]
fn a_node_holds_two_generations_of_its_own_and_two_of_a_peer_in_the_same_files() {
    use std::os::unix::fs::MetadataExt;
    let (cluster, gate) = (Cluster::new(), Barrier::new(2));
    cluster.job("ab", |rank| {
        let disk = cluster.disk(['a', 'b'][rank.index]);
        let mut inodes = std::collections::HashSet::new();
        for step in 1..=30 {
            replicate(rank, step);
            gate.wait();
            let held = Vec::from_iter(files(&disk, &[]).iter().map(|it| it.metadata().unwrap()));
            assert!(held.iter().map(|it| it.len()).sum::<u64>() < STATE_BYTES / 2 * 41 / 10);
            inodes.extend(held.iter().filter(|it| it.len() > 100_000).map(|it| it.ino()));
            gate.wait();
        }
        assert!(inodes.len() == 4 || !disk.location().starts_with("/dev/shm"));
        assert_eq!(rank.checkpoints.stats().snapshot_step, Some(29));
    });
}

#[test]
fn the_memory_that_an_upload_has_held_is_given_back() {
    let cluster = Cluster::new();
    let capped = Options { upload_limit: Some(10_000), ..cluster.options.clone() };
    cluster.job_on(&cluster.store, &capped, "a", |rank| {
        let shares = || {
            let files = files(&cluster.disk('a'), &[]);
            files.iter().flat_map(|it| it.metadata()).map(|it| it.len()).sum::<u64>() / STATE_BYTES
        };
        rank.start(1, 1).unwrap();
        rank.checkpoints.wait_replicated().unwrap();
        (2..=5).for_each(|step| replicate(rank, step));
        assert_eq!(shares(), 3);
        rank.checkpoints.close_alone().unwrap();
        (6..=9).for_each(|step| replicate(rank, step));
        assert_eq!(shares(), 2);
    });
}

#[test]
fn all_ranks_skip_snapshots_while_a_capped_copy_is_on_its_way() {
    let cluster = Cluster::new();
    let capped = Options { peer_limit: Some(STATE_BYTES / 4), ..cluster.options.clone() };
    cluster.job_on(&cluster.store, &capped, "ab", |rank| {
        let start = Instant::now();
        let [first, second] = [1, 2].map(|step| rank.snapshot(step, step as u32));
        assert_eq!((second.stage(), second.wait_replicated()), (SnapshotStage::Skipped, Ok(false)));
        assert_eq!(first.wait_replicated(), Ok(true));
        assert!(start.elapsed() > Duration::from_secs(1));
        assert_eq!(rank.checkpoints.stats().snapshots_skipped, 1);
    });
}

#[test]
fn a_disk_that_takes_nothing_costs_snapshots_and_not_the_job() {
    let cluster = Cluster::new();
    std::fs::write(cluster.disk('b').location(), "").unwrap();
    cluster.job("ab", |rank| {
        for step in 1..=4 {
            let snapshot = rank.snapshot(step, step as u32);
            assert_eq!(snapshot.wait_replicated(), Ok(false));
            assert_eq!(snapshot.stage(), [SnapshotStage::Local, SnapshotStage::Lost][rank.index]);
        }
        rank.start(5, 5).unwrap();
        rank.snapshot(6, 6);
        rank.checkpoints.close().unwrap();
    });
    assert_eq!(whole_steps(&cluster.store), [5]);
}

#[test]
fn nodes_without_peers_recover_together() {
    let cluster = Cluster::new();
    let options = Options { peer_copies: 0, ..options() };
    cluster.job_on(&cluster.store, &options, "abc", |rank| {
        (1..=2).for_each(|step| replicate(rank, step))
    });
    let report = cluster.job_on(&cluster.store, &options, "cbaa", |rank| {
        let report = resume(rank);
        (3..=4).for_each(|step| replicate(rank, step));
        report
    });
    assert_eq!((report[0].step, report[0].durable, report[0].store_bytes), (2, false, 0));
    assert_eq!(whole_steps(&cluster.store), [2]);

    // The only copy of a part is damaged, which its upload finds too.
    cluster.rot('b', |part| part == 4);
    assert_eq!(cluster.job_on(&cluster.store, &options, "abc", resume)[0].step, 3);
}

#[test]
fn snapshots_and_peers_need_a_local_dir() {
    let (_folder, store) = scratch();
    let error = alone(&store, &options()).checkpoints.snapshot(1, State::default()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    let error = Options { peer_copies: 1, ..options() }.check().unwrap_err();
    assert!(error.to_string().contains("give local_dir"), "{error}");
}

#[test]
fn a_run_whose_only_snapshot_is_damaged_starts_from_an_untouched_state() {
    for peer_copies in [0, 1] {
        let cluster = Cluster::new();
        let options = Options { peer_copies, ..options() };
        cluster.job_on(&cluster.store, &options, "ab", |rank| replicate(rank, 1));
        // Rank 1's part is damaged wherever it is, and rank 0 could load all of its own.
        let copy = files(&cluster.disk('a'), &["/28147", ".tiles"]);
        for file in files(&cluster.disk('b'), &["/1/", ".tiles"]).into_iter().chain(copy) {
            flip_bit(&file, file.metadata().unwrap().len() - 5000);
        }
        let loaded = cluster.job_on(&cluster.store, &options, "ab", |rank| rank.load(None));
        assert_eq!(loaded, [Ok(None), Ok(None)]);
    }
}

#[test]
fn the_first_snapshot_does_not_outlive_its_store() {
    let cluster = Cluster::new();
    let late = Fault::Delay(Duration::from_millis(500));
    let slow = Faulty::wrap(&cluster.store, move |op, path| {
        (*op == Op::Create && path.starts_with("log/")).then_some(late)
    });
    cluster.job_on(&slow, &cluster.options, "ab", |rank| {
        replicate(rank, 1);
        rank.checkpoints.claim().unwrap();
    });
    std::fs::remove_dir_all(cluster.store.location()).unwrap();
    assert_eq!(cluster.job("ab", |rank| rank.load(None)), [Ok(None), Ok(None)]);
}

#[test]
fn a_rewind_from_a_machine_without_a_local_dir_ends_the_snapshots_too() {
    let cluster = Cluster::new();
    cluster.train("ab", 3);
    let back = LoadOptions { step: Some(1), rewind: true, ..LoadOptions::default() };
    assert_eq!(alone(&cluster.store, &options()).load_with(&back), Ok(Some(1)));
    assert_eq!(cluster.restart("ab").step, 1);
}

#[test]
fn a_snapshot_does_not_hide_that_the_last_save_is_lost() {
    let cluster = Cluster::new();
    let gone = Fault::Fail(ErrorKind::NotFound);
    let store =
        Faulty::wrap(&cluster.store, move |_, path| path.ends_with(".pack").then_some(gone));
    let options = Options { timeout: 0.05, ..options() };
    let waited = cluster.job_on(&store, &options, "a", |rank| {
        let saving = rank.start(1, 1).unwrap();
        while !saving.is_done() {
            std::thread::sleep(Duration::from_millis(5));
        }
        rank.checkpoints.wait_replicated().unwrap();
        replicate(rank, 2);
        rank.checkpoints.wait().map_err(|error| error.kind())
    });
    assert_eq!(waited, [Err(ErrorKind::NotFound)]);
}

#[test]
fn a_restart_takes_its_snapshots_into_the_files_that_the_dead_job_has_left() {
    use std::os::unix::fs::MetadataExt;
    let cluster = Cluster::new();
    cluster.train("ab", 4);
    let disk = cluster.disk('a');
    let inodes = || {
        let tiles = files(&disk, &[".tiles"]);
        std::collections::HashSet::<_>::from_iter(
            tiles.iter().flat_map(|it| it.metadata()).map(|it| it.ino()),
        )
    };
    let left = inodes();
    cluster.job("ab", |rank| {
        resume(rank);
        rank.checkpoints.wait().unwrap();
        (5..=6).for_each(|step| replicate(rank, step));
    });
    assert!(inodes() == left || !disk.location().starts_with("/dev/shm"));
    cluster.lose('b');
    assert_eq!(cluster.restart("a").step, 6);
}

#[test]
fn a_late_check_of_the_store_holds_up_no_call_and_comes_before_the_commit() {
    let is_race = |op: &Op, path: &str| *op == Op::Create && path.starts_with(".shardmill-check");
    let (cluster, (_folder, other)) = (Cluster::new(), scratch());
    let slow = Faulty::wrap(&cluster.store, move |op, path| {
        is_race(op, path).then_some(Fault::Delay(Duration::from_secs(1)))
    });
    cluster.job_on(&slow, &cluster.options, "ab", |rank| {
        rank.checkpoints.check_store_later().unwrap();
        let start = Instant::now();
        let saving = rank.start(1, 1).unwrap();
        assert!(files(&cluster.store, &[".shardmill-check"]).is_empty());
        saving.wait().unwrap();
        assert!(start.elapsed() > Duration::from_secs(2));
    });
    assert_eq!(whole_steps(&cluster.store), [1]);
    assert!(files(&cluster.store, &[".shardmill-check"]).is_empty());

    // Ranks that see different stores hear of it at a later snapshot.
    let open = |group: Box<dyn Group>| {
        let store = Arc::clone([&cluster.store, &other][group.rank()]);
        let local_dir = Some(cluster.disk('c').location().into());
        Checkpointer::new(store, Options { local_dir, ..options() }, group).unwrap()
    };
    job_of(2, open, |rank| {
        rank.checkpoints.check_store_later().unwrap();
        let refusal =
            (2..).find_map(|step| rank.checkpoints.snapshot(step, State::default()).err());
        assert!(refusal.unwrap().to_string().contains("ranks 0 and 1 have both created"));
    });
}
