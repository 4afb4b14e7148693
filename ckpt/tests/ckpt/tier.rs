//! With a local disk, training does not wait for the store, and nothing acknowledged is lost.

use std::{
    path::Path,
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use shardmill_ckpt::{History, Options, Stage};
use shardmill_store::{ErrorKind, Store, interruptible};
use shardmill_testkit::{Fault, Faulty, Op, flip_bit, scratch};
use tempfile::TempDir;

use crate::ranks::{Rank, alone, files, job, options, steps, whole_steps};

pub const DOWN: Fault = Fault::Fail(ErrorKind::Unavailable);

/// A store and a local disk, with a switch that takes the store down.
pub struct Site {
    pub store: Arc<dyn Store>,
    pub flaky: Arc<dyn Store>,
    pub disk: Arc<dyn Store>,
    pub options: Options,
    down: Arc<AtomicBool>,
    _folders: [TempDir; 2],
}

impl Site {
    pub fn new() -> Self {
        let ((first, store), (second, disk)) = (scratch(), scratch());
        let down = Arc::new(AtomicBool::new(false));
        let switch = Arc::clone(&down);
        let flaky = Faulty::wrap(&store, move |_, _| switch.load(Relaxed).then_some(DOWN));
        let options = Options { local_dir: Some(disk.location().into()), ..options() };
        Self { store, flaky, disk, options, down, _folders: [first, second] }
    }

    pub fn set_down(&self, down: bool) {
        self.down.store(down, Relaxed);
    }

    /// How many saves' parts the disk holds.
    pub fn parts(&self) -> usize {
        files(&self.disk, &["part-"]).len()
    }
}

pub fn spool(rank: &mut Rank, step: u64) -> shardmill_ckpt::Saving {
    let saving = rank.start(step, step as u32).unwrap();
    saving.wait_local().unwrap();
    saving
}

#[test]
fn an_outage_holds_up_no_save_and_the_newest_commits_after_it() {
    let (site, gate) = (Site::new(), Barrier::new(3));
    site.set_down(true);
    let options = Options { keep_last: Some(9), keep_every: Some(4), ..site.options.clone() };
    job(&site.flaky, &options, 3, |rank| {
        let savings = Vec::from_iter((1..=7).map(|step| spool(rank, step)));
        let (local, gone) = (Stage::Local, Stage::Superseded);
        let stages = Vec::from_iter(savings.iter().map(|saving| saving.stage()));
        assert_eq!(stages, [local, gone, gone, local, gone, gone, local]);
        let stats = rank.checkpoints.stats();
        assert_eq!((stats.backlog, stats.superseded, stats.durable_step), (3, 4, None));
        if gate.wait().is_leader() {
            // The first, the milestone, the newest, and the two before it at most.
            assert!(site.parts() <= 3 * 5);
            site.set_down(false);
        }
        let durable = Vec::from_iter(savings.iter().map(|saving| saving.wait().unwrap().step));
        assert_eq!(durable, [1, 4, 4, 4, 7, 7, 7]);
        let stats = rank.checkpoints.stats();
        assert_eq!((stats.saves, stats.durable, stats.backlog), (7, 3, 0));
        assert_eq!((stats.durable_step, stats.local_step), (Some(7), Some(7)));
    });
    assert_eq!(whole_steps(&site.store), [1, 4, 7]);
    assert_eq!(site.parts(), 3);
}

#[test]
fn ranks_of_uneven_speed_supersede_the_same_saves() {
    let site = Site::new();
    let mut random = fastrand::Rng::with_seed(5);
    let uneven = Faulty::wrap(&site.store, move |_, _| {
        Some(Fault::Delay(Duration::from_millis(random.u64(..8))))
    });
    let stages = job(&uneven, &site.options, 3, |rank| {
        let savings = Vec::from_iter((1..=30).map(|step| rank.start(step, step as u32).unwrap()));
        rank.checkpoints.wait().unwrap();
        Vec::from_iter(savings.iter().map(|saving| saving.stage()))
    });
    assert!(stages.iter().all(|own| *own == stages[0]));
    let durable = (1..).zip(&stages[0]).filter(|(_, stage)| **stage == Stage::Durable);
    assert_eq!(whole_steps(&site.store), Vec::from_iter(durable.map(|(step, _)| step)));
    assert_eq!(steps(&site.store).last(), Some(&30));
}

#[test]
fn a_rank_may_wait_for_a_queued_save_while_the_others_are_in_the_next() {
    let (site, gate) = (Site::new(), Barrier::new(2));
    site.set_down(true);
    job(&site.flaky, &site.options, 2, |rank| {
        let [_, queued] = [1, 2].map(|step| spool(rank, step));
        gate.wait();
        if rank.index == 1 {
            std::thread::sleep(Duration::from_millis(50));
            site.set_down(false);
            assert_eq!(queued.wait().unwrap().step, 2);
        }
        rank.save(3).unwrap();
    });
    assert_eq!(steps(&site.store), [1, 2, 3]);
}

#[test]
fn frozen_tiles_are_stored_once_across_superseded_saves() {
    let site = Site::new();
    let mut rank = alone(&site.flaky, &site.options);
    site.set_down(true);
    let savings = [1, 2, 3].map(|step| spool(&mut rank, step));
    site.set_down(false);
    let (first, last) = (savings[0].wait().unwrap(), savings[2].wait().unwrap());
    assert!(last.bytes_written < first.bytes_written / 3);
    assert_eq!(whole_steps(&site.store), [1, 3]);
}

#[test]
fn a_stop_uploads_only_the_newest_save_and_milestones_and_lifts_the_cap() {
    let site = Site::new();
    // A save would take a minute and a half at this rate.
    let options = Options {
        upload_limit: Some(10_000),
        keep_last: Some(9),
        keep_every: Some(2),
        ..site.options.clone()
    };
    job(&site.store, &options, 2, |rank| {
        let [first, ..] = [1, 2, 3].map(|step| spool(rank, step));
        rank.checkpoints.close().unwrap();
        assert_eq!((first.stage(), first.wait().unwrap().step), (Stage::Superseded, 2));
    });
    assert_eq!(whole_steps(&site.store), [2, 3]);
    assert!(files(&site.store, &["step-00000001"]).is_empty());
}

#[test]
fn a_stop_sends_the_newest_save_to_a_mirror_if_the_store_is_down() {
    let (site, (_folder, mirror), gate) = (Site::new(), scratch(), Barrier::new(2));
    let mirrors = vec![mirror.location().into()];
    let options = Options { mirrors, timeout: 4.0, ..site.options.clone() };
    job(&site.flaky, &options, 2, |rank| {
        rank.load(None).unwrap();
        gate.wait();
        site.set_down(true);
        let savings = [1, 2, 3].map(|step| spool(rank, step));
        rank.checkpoints.close().unwrap();
        assert_eq!(savings.map(|saving| saving.wait().unwrap().step), [3; 3]);
        assert_eq!(rank.checkpoints.stats().durable_step, Some(3));
    });
    assert_eq!((steps(&site.store), whole_steps(&mirror)), (vec![], vec![3]));

    let mut restart = alone(&site.store, &Options { local_dir: None, ..options });
    assert_eq!(restart.load(None), Ok(Some(3)));
    restart.save(4).unwrap();
    restart.checkpoints.close().unwrap();
    assert_eq!((whole_steps(&site.store), whole_steps(&mirror)), (vec![4], vec![3, 4]));
}

#[test]
fn a_stop_that_is_interrupted_and_repeated_keeps_what_it_sent_to_a_mirror() {
    static SENT: AtomicBool = AtomicBool::new(false);
    let (site, (_folder, mirror)) = (Site::new(), scratch());
    let watched = Faulty::wrap(&mirror, |_, path| {
        SENT.fetch_or(path.ends_with("catalog"), Relaxed);
        None
    });
    let mut rank = alone(&site.flaky, &Options { timeout: 4.0, ..site.options.clone() });
    rank.checkpoints.add_mirror(watched).unwrap();
    site.set_down(true);
    let saving = spool(&mut rank, 1);
    drop(interruptible(|| SENT.load(Relaxed), || rank.checkpoints.close()));
    rank.checkpoints.close().unwrap();
    assert_eq!((saving.wait().unwrap().step, whole_steps(&mirror)), (1, vec![1]));
}

#[test]
fn a_stop_fails_if_no_store_takes_a_milestone() {
    let (site, (_folder, mirror)) = (Site::new(), scratch());
    let picky = Faulty::wrap(&mirror, |_, path| path.contains("step-00000002").then_some(DOWN));
    let options = Options { timeout: 1.0, keep_every: Some(2), ..site.options.clone() };
    let mut rank = alone(&site.flaky, &options);
    rank.checkpoints.add_mirror(picky).unwrap();
    site.set_down(true);
    let [milestone, _] = [2, 3].map(|step| spool(&mut rank, step));
    assert!(rank.checkpoints.close().is_err() && milestone.wait().is_err());
    assert_eq!(whole_steps(&mirror), [3]);
}

#[test]
fn a_second_failover_goes_on_from_the_first() {
    let (site, (_folder, mirror)) = (Site::new(), scratch());
    let mut rank = alone(&site.flaky, &Options { timeout: 1.0, ..site.options.clone() });
    rank.checkpoints.add_mirror(Arc::clone(&mirror)).unwrap();
    site.set_down(true);
    for step in [1, 2] {
        spool(&mut rank, step);
        rank.checkpoints.close().unwrap();
    }
    let line = History::new(mirror).lineage("main", None).unwrap();
    assert_eq!(Vec::from_iter(line.iter().map(|description| description.step)), [2, 1]);
}

#[test]
fn a_rank_that_stops_first_does_not_fail_the_upload_of_another() {
    let (site, gate) = (Site::new(), Barrier::new(2));
    let slow = Faulty::wrap(&site.store, |op, path| {
        let late = path.contains("step-00000001") && path.contains("rank-00001");
        (late && *op == Op::Finish).then_some(Fault::Delay(Duration::from_millis(500)))
    });
    job(&slow, &site.options, 2, |rank| {
        let [first, _] = [1, 2].map(|step| spool(rank, step));
        gate.wait();
        if rank.index == 1 {
            first.wait().unwrap();
        }
        rank.checkpoints.close().unwrap();
    });
    assert_eq!(whole_steps(&site.store).last(), Some(&2));
}

#[test]
fn a_local_dir_that_is_emptied_is_used_again() {
    let site = Site::new();
    let mut rank = alone(&site.store, &site.options);
    rank.save(1).unwrap();
    rank.checkpoints.wait().unwrap();
    std::fs::remove_dir_all(site.disk.location()).unwrap();
    rank.save(2).unwrap();
    rank.checkpoints.wait().unwrap();
    assert_eq!((rank.checkpoints.stats().direct, site.parts()), (0, 1));
}

#[test]
fn a_passing_failure_at_any_operation_loses_no_spooled_save() {
    for fault in [DOWN, Fault::LoseReply] {
        // Each operation fails the first time that it is asked of a path.
        let (site, mut asked) = (Site::new(), std::collections::HashSet::new());
        let flaky = Faulty::wrap(&site.store, move |op, path| {
            asked.insert(format!("{op:?} {path}")).then_some(fault)
        });
        job(&flaky, &site.options, 2, |rank| {
            rank.save(1).unwrap();
            assert!(rank.checkpoints.stats().retries > 0);
        });
        assert_eq!(whole_steps(&site.store), [1]);
    }
}

#[test]
fn a_pack_that_fails_halfway_is_written_again_from_memory() {
    let ((_folder, store), mut asked) = (scratch(), std::collections::HashSet::new());
    let torn = Faulty::wrap(&store, move |op, path| {
        let streamed = matches!(op, Op::Append | Op::Finish);
        (streamed && asked.insert(format!("{op:?} {path}"))).then_some(DOWN)
    });
    job(&torn, &options(), 2, |rank| [1, 2].map(|step| rank.save(step).unwrap()));
    assert_eq!(whole_steps(&store), [1, 2]);
}

#[test]
fn a_store_that_never_comes_back_fails_every_rank_at_the_deadline() {
    let site = Site::new();
    site.set_down(true);
    job(&site.flaky, &Options { timeout: 0.3, ..site.options.clone() }, 3, |rank| {
        let error = rank.save(1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("past the timeout of 300ms"), "{error}");
        assert_eq!(rank.checkpoints.stats().failed, 1);
    });
}

#[test]
fn a_local_disk_that_fails_means_direct_saves() {
    let site = Site::new();
    let mut rank = alone(&site.store, &site.options);
    rank.save(1).unwrap();
    rank.checkpoints.wait().unwrap();
    // A folder stands where the next save's tiles should go, which shows only once they are written.
    let owner = files(&site.disk, &["lock"])[0].parent().unwrap().to_owned();
    std::fs::create_dir_all(owner.join("2/00000.tiles/x")).unwrap();
    let saving = rank.start(2, 2).unwrap();
    saving.wait_local().unwrap();
    assert_eq!(saving.stage(), Stage::Durable);
    assert_eq!(rank.checkpoints.stats().direct, 1);

    let file = Path::new(site.disk.location()).join("file");
    std::fs::write(&file, "").unwrap();
    let options = Options { local_dir: Some(file.to_str().unwrap().into()), ..options() };
    job(&site.store, &options, 2, |rank| {
        assert_eq!(rank.load(None), Ok(Some(2)));
        rank.save(3).unwrap();
        assert_eq!(rank.checkpoints.stats().direct, 1);
    });
    assert_eq!(whole_steps(&site.store), [1, 2, 3]);
}

#[test]
fn a_save_that_rots_on_the_local_disk_is_never_committed() {
    let site = Site::new();
    let mut rank = alone(&site.flaky, &site.options);
    site.set_down(true);
    let [_, rotten] = [1, 2].map(|step| spool(&mut rank, step));
    flip_bit(&files(&site.disk, &["/2/", ".tiles"])[0], 1_900_000);
    site.set_down(false);
    assert_eq!(rotten.wait().unwrap_err().kind(), ErrorKind::Damaged);
    rank.save(3).unwrap();
    assert_eq!((whole_steps(&site.store), rank.checkpoints.stats().direct), (vec![1, 3], 1));
}

#[test]
fn a_load_takes_verified_local_tiles_and_the_rest_from_the_store() {
    let site = Site::new();
    job(&site.store, &site.options, 2, |rank| rank.save(1).unwrap());
    let no_packs = Faulty::wrap(&site.store, |_, path| path.ends_with(".pack").then_some(DOWN));
    job(&no_packs, &site.options, 3, |rank| {
        assert_eq!(rank.load(None), Ok(Some(1)));
        let stats = rank.checkpoints.stats();
        assert_eq!(stats.durable_step, Some(1));
        assert!(stats.durable_age_seconds.is_some());
    });

    let tiles = files(&site.disk, &[".tiles"]);
    flip_bit(&tiles[0], 100_000);
    assert!(alone(&no_packs, &site.options).load(None).is_err());
    assert_eq!(alone(&site.store, &site.options).load(None), Ok(Some(1)));
    std::fs::remove_file(&tiles[1]).unwrap();
    assert_eq!(alone(&site.store, &site.options).load(None), Ok(Some(1)));
}
