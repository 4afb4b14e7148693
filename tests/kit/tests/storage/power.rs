//! Power cuts under the real `Local` store, whose every change and sync the mount records.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    sync::Mutex,
    time::Duration,
};

use shardmill_ckpt::Options;
use shardmill_store::{
    block_on,
    log::{Action, Log, State},
};
use shardmill_testkit::{
    Call, Disk, Effect, Fault, Faults, Faulty, Journal, Mount, Op, Process, Rule, Unsynced,
};

use crate::{
    ranks::{Rank, SMALL, job},
    subject::{CHECKPOINTS, DATASET, Subject, TWO_RANKS, folder},
    sweep::{each, have_fuse},
};

/// The store lies below folders that its first write makes.
const STORE: &str = "new/folder/";

fn image(journal: &Journal, moment: usize, unsynced: Unsynced) -> BTreeMap<String, Vec<u8>> {
    let files = journal.cut(moment, unsynced).into_iter();
    files.map(|(path, data)| (path.strip_prefix(STORE).unwrap().into(), data)).collect()
}

/// Writes versions 1 and 2, and gives the moment at which each rank was told of each.
fn record(subject: Subject, mount: &Mount) -> Vec<(usize, u32)> {
    let (journal, told) = (mount.record(), Mutex::new(Vec::new()));
    for version in 1..=2 {
        let store = folder(&mount.path().join(STORE), 60.0);
        let acknowledge = || told.lock().unwrap().push((journal.now(), version));
        subject.write_and(&store, version, acknowledge).unwrap();
    }
    told.into_inner().unwrap()
}

fn cut_at_every_operation(subject: Subject, faults: Faults) {
    let Some(mount) = Mount::scratch(faults) else { return };
    let (told, journal, seen) =
        (record(subject, &mount), mount.record(), Mutex::new(HashSet::new()));
    assert!(journal.now() > 50);
    each(2, subject, |moment| {
        let at = journal.now().min(moment as usize);
        let acknowledged = told.iter().filter(|(when, _)| *when <= at).map(|(_, v)| *v).max();
        let torn = (0..4).map(|seed| Unsynced::Torn(moment * 4 + seed));
        for unsynced in [Unsynced::Dropped, Unsynced::NamesKept].into_iter().chain(torn) {
            let mut files = image(journal, at, unsynced);
            let store = Disk::new(files.clone()).store();
            files.retain(|path, _| !path.ends_with(".tmp"));
            if !seen.lock().unwrap().insert((files, acknowledged)) {
                continue;
            }
            assert!(
                subject.read(&store, None).unwrap() >= acknowledged,
                "{acknowledged:?} is lost"
            );
            subject.check(&store, acknowledged);
            subject.write(&store, 3).unwrap();
        }
        at < journal.now()
    });
}

#[test]
fn case_2_a_power_cut_at_any_operation_loses_nothing() {
    cut_at_every_operation(CHECKPOINTS, Faults::default());
    cut_at_every_operation(TWO_RANKS, Faults::default());
    cut_at_every_operation(DATASET, Faults::default());
}

#[test]
fn case_2_a_power_cut_without_hard_links_loses_nothing() {
    cut_at_every_operation(CHECKPOINTS, Faults { hard_links: false, ..Faults::default() });
    cut_at_every_operation(DATASET, Faults { hard_links: false, ..Faults::default() });
}

#[test]
fn case_2_a_rank_syncs_a_commit_that_rank_0_may_have_died_before_syncing() {
    let options = Options { timeout: 0.2, ..TWO_RANKS.options() };
    each(16, "rank 0's steps", |steps| {
        let (disk, first) = (Disk::new([]), Process::new(steps as i64, || ()));
        // Rank 0 finds the other's index at its first look, so that its steps are always the same.
        let late = Faulty::wrap(&disk.attach(&first), |op, path| {
            (matches!(op, Op::Read(_)) && path.ends_with(".index"))
                .then_some(Fault::Delay(Duration::from_millis(30)))
        });
        let save = |rank: &mut Rank| rank.save(1, 1).and_then(|saving| saving.wait()).is_ok();
        let told = job(&[late, disk.store()], &options, SMALL, save);
        (0..8).for_each(|seed| {
            let left = disk.fork();
            left.cut_power(&mut fastrand::Rng::with_seed(seed));
            TWO_RANKS.check(&left.store(), told.contains(&true).then_some(1));
        });
        first.is_dead()
    });
}

#[test]
fn case_2_a_file_that_another_wrote_can_be_made_durable() {
    let Some(mount) = Mount::scratch(Faults::default()) else { return };
    let (journal, root) = (mount.record(), mount.path().join(STORE));
    fs::create_dir_all(root.join("log")).unwrap();
    fs::write(root.join("log/entry"), "whole").unwrap();
    block_on(folder(&root, 60.0).sync("log/entry")).unwrap();
    assert_eq!(image(journal, journal.now(), Unsynced::Dropped)["log/entry"], b"whole");
}

#[test]
fn case_3_what_is_acknowledged_after_a_failed_sync_or_close_is_in_a_new_file() {
    for subject in [CHECKPOINTS, DATASET].into_iter().filter(|_| have_fuse()) {
        let failed = each(8, subject, |skip| {
            let rule = Rule::new(Effect::Eio, &[Call::Sync, Call::Close]);
            let mount =
                Mount::scratch(Faults::only(Rule { skip, times: Some(1), ..rule })).unwrap();
            let (journal, store) = (mount.record(), folder(&mount.path().join(STORE), 60.0));
            // A shard is a stream that its writer cannot repeat, so the user does.
            subject.write(&store, 1).or_else(|_| subject.write(&store, 1)).unwrap();
            let left = image(journal, journal.now(), Unsynced::Dropped);
            subject.check(&Disk::new(left).store(), Some(1));
            mount.link().counters().faults > 0
        });
        assert!(failed > 15);
    }
}

#[test]
fn an_entry_that_a_retry_finds_already_there_survives_a_power_cut() {
    let claim = |state: &State| {
        let claim = Action::Claim { run: "main".into(), job: "job".into(), generation: 1 };
        Ok(Some(claim).filter(|_| state.entries == 0))
    };
    let append = |store| block_on(async { Log::open(store).await?.append(claim).await });
    for steps in 0.. {
        let disk = Disk::new([]);
        let first_try = append(disk.attach(&Process::new(steps, || ())));
        append(disk.store()).unwrap();
        for seed in 0..8 {
            let disk = disk.fork();
            disk.cut_power(&mut fastrand::Rng::with_seed(seed));
            assert_eq!(block_on(Log::open(disk.store())).unwrap().state().entries, 1, "{steps}");
        }
        if first_try.is_ok() {
            break;
        }
    }
}
