//! Snapshots, their copies on peers, and what a job that has lost nodes goes on from.

use std::{
    net::Ipv4Addr,
    ops::Range,
    sync::{Arc, Barrier},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use shardmill_ckpt::{
    Checkpointer, Dtype, Group, History, Layout, ListedPart, LoadOptions, LoadReport, Options,
    PartId, Segment, SnapshotStage, Source, State, Tier, Verify,
};
use shardmill_store::{Bytes, ErrorKind, Result, Store};
use shardmill_testkit::{
    Fault, Faulty, Op, flip_bit, folder_in_memory, peers::MemoryTier, scratch,
};
use tempfile::TempDir;

use crate::{
    ranks::{ELEMENTS, Rank, alone, files, job_of, options, steps, whole_steps},
    tier::DOWN,
};

const STATE_BYTES: u64 = 16 * ELEMENTS;

/// A store, and nodes with a memory disk each.
pub struct Cluster {
    pub store: Arc<dyn Store>,
    /// The same store, which takes claims but no tiles, and gives none.
    no_packs: Arc<dyn Store>,
    pub options: Options,
    disks: TempDir,
    _folder: TempDir,
}

impl Cluster {
    pub fn new() -> Self {
        let (folder, store) = scratch();
        let no_packs = Faulty::wrap(&store, |_, path| path.ends_with(".pack").then_some(DOWN));
        let disks = folder_in_memory();
        let options = Options { peer_copies: 1, ..options() };
        Self { store, no_packs, options, disks, _folder: folder }
    }

    fn disk(&self, node: char) -> Arc<dyn Store> {
        shardmill_store::open(self.disks.path().join(node.to_string()).to_str().unwrap()).unwrap()
    }

    fn lose(&self, node: char) {
        std::fs::remove_dir_all(self.disk(node).location()).unwrap();
    }

    /// Damages the tiles of those of a node's parts whose numbers are `chosen`.
    fn rot(&self, node: char, chosen: impl Fn(u64) -> bool) {
        for file in files(&self.disk(node), &[".tiles"]) {
            let part = file.parent().and_then(|folder| folder.file_name()?.to_str()?.parse().ok());
            if chosen(part.unwrap()) {
                flip_bit(&file, file.metadata().unwrap().len() - 5000);
            }
        }
    }

    /// Runs a job with a rank for each letter of `nodes`. Its ranks stop together.
    pub fn job_on<T: Send>(
        &self,
        store: &Arc<dyn Store>,
        options: &Options,
        nodes: &str,
        work: impl Fn(&mut Rank) -> T + Sync,
    ) -> Vec<T> {
        let open = |group: Box<dyn Group>| {
            let node = nodes.chars().nth(group.rank()).unwrap();
            let local_dir = Some(self.disk(node).location().into());
            let options = Options { local_dir, ..options.clone() };
            let mut checkpoints = Checkpointer::new(Arc::clone(store), options, group).unwrap();
            checkpoints.set_node(&node.to_string(), Ipv4Addr::LOCALHOST.into());
            checkpoints
        };
        let gate = Barrier::new(nodes.len());
        job_of(nodes.len(), open, |rank| {
            // The other ranks would wait for ever for one that has failed.
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(rank)));
            let result = result.unwrap_or_else(|_| std::process::abort());
            drop(rank.checkpoints.wait());
            rank.checkpoints.wait_replicated().unwrap();
            gate.wait();
            result
        })
    }

    pub fn job<T: Send>(&self, nodes: &str, work: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
        self.job_on(&self.store, &self.options, nodes, work)
    }

    /// A job that claims the run, and dies before any of its uploads is over.
    fn doomed<T: Send>(&self, nodes: &str, work: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
        self.job_on(&self.no_packs, &Options { timeout: 0.05, ..self.options.clone() }, nodes, work)
    }

    /// Saves step 1, and takes snapshots up to `last`.
    pub fn train(&self, nodes: &str, last: u64) {
        self.job(nodes, |rank| {
            rank.save(1).unwrap();
            rank.checkpoints.wait_replicated().unwrap();
            (2..=last).for_each(|step| replicate(rank, step));
        });
    }

    /// What a restart on `nodes` loads.
    pub fn restart(&self, nodes: &str) -> LoadReport {
        self.job(nodes, resume).remove(0)
    }
}

pub fn replicate(rank: &mut Rank, step: u64) {
    let snapshot = rank.snapshot(step, step as u32);
    assert!(snapshot.wait_replicated().unwrap(), "step {step} is {:?}", snapshot.stage());
}

pub fn resume(rank: &mut Rank) -> LoadReport {
    let version = rank.load(None).unwrap().unwrap();
    let report = rank.checkpoints.stats().loaded.unwrap();
    assert_eq!(report.step, u64::from(version));
    report
}

#[test]
fn a_job_that_loses_a_node_goes_on_from_its_last_snapshot_in_any_layout() {
    for nodes in ["aecd", "dca", "ccaadd"] {
        let cluster = Cluster::new();
        cluster.train("abcd", 4);
        assert_eq!(steps(&cluster.store), [1]);
        cluster.lose('b');
        let report = cluster.restart(nodes);
        assert_eq!((report.step, report.durable, report.store_bytes), (4, false, 0), "{nodes}");
        assert!(report.peer_bytes > 0 && report.local_bytes + report.peer_bytes >= STATE_BYTES);
        assert_eq!(whole_steps(&cluster.store), [1, 4]);
        let line = History::new(Arc::clone(&cluster.store)).lineage("main", None).unwrap();
        assert_eq!(
            Vec::from_iter(line.iter().map(|it| (it.step, it.world_size))),
            [(4, 4), (1, 4)]
        );
    }
}

#[test]
fn a_save_is_as_safe_as_a_snapshot_whether_or_not_it_is_durable() {
    let cluster = Cluster::new();
    cluster.doomed("abc", |rank| rank.save(1).unwrap_err());
    cluster.lose('a');
    let report = cluster.job("dbc", |rank| (resume(rank), rank.save(2).unwrap()).0).remove(0);
    assert_eq!((report.step, report.durable), (1, false));
    cluster.lose('b');
    let report = cluster.doomed("dc", resume).remove(0);
    assert_eq!((report.step, report.durable, report.store_bytes), (2, true, 0));
}

#[test]
fn restarts_that_die_and_lose_more_nodes_still_go_on_from_the_snapshot() {
    let cluster = Cluster::new();
    cluster.train("abcd", 3);
    for (lost, nodes) in [('b', "aecd"), ('c', "aed"), ('a', "fed"), ('d', "fe")] {
        cluster.lose(lost);
        cluster.doomed(nodes, |rank| {
            assert_eq!(resume(rank).step, 3, "{nodes}");
            rank.checkpoints.claim().unwrap();
        });
    }
    assert_eq!(steps(&cluster.store), [1]);
    cluster.doomed("fe", |rank| {
        resume(rank);
        rank.checkpoints.wait_replicated().unwrap();
        replicate(rank, 4);
    });
    cluster.lose('f');
    assert_eq!(cluster.restart("e").step, 4);
    let line = History::new(Arc::clone(&cluster.store)).lineage("main", None).unwrap();
    assert_eq!(Vec::from_iter(line.iter().map(|it| it.step)), [4, 1]);
}

#[test]
fn a_restart_copies_a_snapshot_to_its_peers_before_it_releases_one_that_they_have() {
    let cluster = Cluster::new();
    cluster.train("ab", 3);
    for tiles in "ab".chars().flat_map(|node| files(&cluster.disk(node), &[".tiles"])) {
        let part = tiles.parent().unwrap();
        if part.ends_with(((1u64 << 48) + 2).to_string()) {
            drop(std::fs::remove_dir_all(part));
        }
    }
    let capped =
        Options { peer_limit: Some(STATE_BYTES), timeout: 0.05, ..cluster.options.clone() };
    cluster.job_on(&cluster.no_packs, &capped, "ab", |rank| {
        assert_eq!(resume(rank).step, 3);
        // Node c gets the disk of a as it is when the first load returns.
        drop(std::fs::rename(cluster.disk('a').location(), cluster.disk('c').location()));
    });
    assert_eq!(cluster.restart("c").step, 3);
}

#[test]
fn a_load_does_not_wait_for_its_upload_and_no_other_job_takes_that_away() {
    let cluster = Cluster::new();
    cluster.train("a", 2);
    let is_down = Arc::new(std::sync::atomic::AtomicBool::new(true));
    let switch = Arc::clone(&is_down);
    let slow = Faulty::wrap(&cluster.store, move |op, path| {
        let is_down = switch.load(std::sync::atomic::Ordering::Relaxed);
        (is_down && *op == Op::Write && path.ends_with(".pack")).then_some(DOWN)
    });
    cluster.job_on(&slow, &cluster.options, "a", |rank| {
        assert_eq!(resume(rank).step, 2);
        rank.checkpoints.claim().unwrap();
        assert_eq!(rank.checkpoints.stats().durable_step, Some(1));
        assert_eq!(cluster.restart("a").step, 1);
        is_down.store(false, std::sync::atomic::Ordering::Relaxed);
        rank.checkpoints.close().unwrap();
        assert_eq!(rank.checkpoints.recovered().unwrap().wait().unwrap().step, 2);
    });
    assert_eq!(whole_steps(&cluster.store), [1, 2]);
}

#[test]
fn with_both_copies_of_a_part_gone_the_job_goes_on_from_the_store_and_says_so() {
    let cluster = Cluster::new();
    cluster.train("abcd", 5);
    "abc".chars().for_each(|node| cluster.lose(node));
    let report = cluster.restart("defg");
    assert_eq!((report.step, report.durable, report.lost_step), (1, true, Some(5)));
    assert_eq!(report.missing_ranks.len(), 2);
    assert!(report.store_bytes > 0);
}

#[test]
fn a_wrong_copy_is_passed_over_by_the_load_and_by_its_upload() {
    let cluster = Cluster::new();
    cluster.train("abc", 3);
    cluster.rot('a', |_| true);
    cluster.job("abc", |rank| {
        assert_eq!(resume(rank).step, 3);
        rank.checkpoints.close().unwrap();
    });
    assert_eq!(whole_steps(&cluster.store), [1, 3]);
}

#[test]
fn a_snapshot_with_no_intact_copy_of_a_part_gives_way_to_the_one_before() {
    let cluster = Cluster::new();
    cluster.train("abc", 3);
    // A node numbers its peers' copies from 2^48, and has had three.
    "abc".chars().for_each(|node| cluster.rot(node, |part| [3, (1 << 48) + 2].contains(&part)));
    let report = cluster.restart("abc");
    assert_eq!((report.step, report.lost_step), (2, Some(3)));
}

/// A tier that serves its own rank, and if it `is_hung` never answers a peer.
struct Hanging {
    tier: MemoryTier,
    is_hung: bool,
}

#[async_trait]
impl Tier for Hanging {
    fn location(&self) -> &str {
        self.tier.location()
    }

    async fn begin(&self, counter: u64, bytes: u64) -> Result<PartId> {
        if self.is_hung && counter >= 1 << 48 {
            std::future::pending::<()>().await;
        }
        self.tier.begin(counter, bytes).await
    }

    async fn put(&self, part: &PartId, segment: Segment, blocks: Vec<Bytes>) -> Result<()> {
        self.tier.put(part, segment, blocks).await
    }

    async fn list(&self) -> Result<Vec<ListedPart>> {
        self.tier.list().await
    }

    async fn read(
        &self,
        part: &PartId,
        segment: Segment,
        range: Range<u64>,
        verify: Verify<'_>,
    ) -> Result<Bytes> {
        self.tier.read(part, segment, range, verify).await
    }

    async fn release(&self, part: &PartId) -> Result<()> {
        self.tier.release(part).await
    }

    fn close(&self) {}
}

#[test]
fn a_hung_peer_holds_up_no_call_and_is_passed_over_after_its_timeout() {
    let cluster = Cluster::new();
    let open = |group: Box<dyn Group>| {
        let (rank, store) = (group.rank(), Arc::clone(&cluster.store));
        let tier = Arc::new(Hanging { tier: MemoryTier::default(), is_hung: rank == 1 });
        let mut checkpoints =
            Checkpointer::with_tier(store, tier, cluster.options.clone(), group).unwrap();
        checkpoints.set_node(&rank.to_string(), Ipv4Addr::LOCALHOST.into());
        checkpoints
    };
    job_of(2, open, |rank| {
        let [first, second] = [1, 2].map(|step| rank.snapshot(step, step as u32));
        assert_eq!(second.stage(), SnapshotStage::Skipped);
        assert_eq!(first.wait_replicated(), Ok(rank.index == 1));
        for step in 3..=5 {
            let snapshot = rank.snapshot(step, step as u32);
            snapshot.wait_replicated().unwrap();
            assert_eq!(
                snapshot.stage(),
                [SnapshotStage::Local, SnapshotStage::Replicated][rank.index]
            );
        }
        rank.checkpoints.close().unwrap();
    });
    assert_eq!(whole_steps(&cluster.store), [5]);
}

#[test]
fn a_node_that_comes_back_cannot_revive_an_abandoned_timeline() {
    // Either of two nodes has all parts of a snapshot.
    let cluster = Cluster::new();
    cluster.train("ab", 9);
    cluster.job("cd", |rank| {
        assert_eq!(resume(rank).step, 1);
        rank.checkpoints.claim().unwrap();
    });
    assert_eq!(cluster.restart("ac").step, 1);

    // The store has no later checkpoint to mark as rewound.
    let cluster = Cluster::new();
    cluster.train("ab", 9);
    let back = LoadOptions { step: Some(1), rewind: true, ..LoadOptions::default() };
    cluster.job("ac", |rank| rank.load_with(&back).unwrap());
    assert_eq!(cluster.restart("b").step, 1);

    let cluster = Cluster::new();
    cluster.train("ab", 9);
    let back = LoadOptions { step: Some(8), ..back };
    cluster.doomed("ac", |rank| assert_eq!(rank.load_with(&back), Ok(Some(8))));
    assert_eq!(cluster.restart("b").step, 8);
}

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
