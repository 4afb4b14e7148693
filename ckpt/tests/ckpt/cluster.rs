//! Nodes with a memory disk each, on which jobs take snapshots and restart.

use std::{
    net::Ipv4Addr,
    sync::{Arc, Barrier},
};

use shardmill_ckpt::{Checkpointer, Group, LoadReport, Options};
use shardmill_store::Store;
use shardmill_testkit::{Faulty, flip_bit, folder_in_memory, scratch};
use tempfile::TempDir;

use crate::{
    ranks::{ELEMENTS, Rank, files, job_of, options},
    tier::DOWN,
};

pub const STATE_BYTES: u64 = 16 * ELEMENTS;

/// A store, and nodes with a memory disk each.
pub struct Cluster {
    pub store: Arc<dyn Store>,
    /// The same store, which takes claims but no tiles, and gives none.
    pub no_packs: Arc<dyn Store>,
    pub options: Options,
    pub disks: TempDir,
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

    pub fn disk(&self, node: char) -> Arc<dyn Store> {
        shardmill_store::open(self.disks.path().join(node.to_string()).to_str().unwrap()).unwrap()
    }

    pub fn lose(&self, node: char) {
        std::fs::remove_dir_all(self.disk(node).location()).unwrap();
    }

    /// Damages the tiles of those of a node's parts whose numbers are `chosen`.
    pub fn rot(&self, node: char, chosen: impl Fn(u64) -> bool) {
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
    pub fn doomed<T: Send>(&self, nodes: &str, work: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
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
