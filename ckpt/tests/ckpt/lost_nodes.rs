//! What a job that has lost nodes goes on from.

use std::{net::Ipv4Addr, ops::Range, sync::Arc};

use async_trait::async_trait;
use shardmill_ckpt::{
    Checkpointer, Group, History, ListedPart, LoadOptions, Options, PartId, Segment, SnapshotStage,
    Tier, Verify,
};
use shardmill_store::{Bytes, Result};
use shardmill_testkit::{Faulty, Op, peers::MemoryTier};

use crate::{
    cluster::{Cluster, STATE_BYTES, replicate, resume},
    ranks::{files, job_of, steps, whole_steps},
    tier::DOWN,
};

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
