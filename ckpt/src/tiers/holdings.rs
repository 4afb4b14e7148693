//! What a job's nodes hold between them at a load, and which of it the run may go on from.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use shardmill_store::{Error, Result, block_on, log::State as LogState};

use super::{
    FoundPart, Label, PartId, PartRecord, StoredPart, Tier, TierHealth, find_parts, part::Kind,
    peer::Peer, peers::Peers,
};
use crate::{
    format::{Claim, JobId},
    group::Group,
};

/// A save or a snapshot, by its job and its counter.
pub(crate) type SaveId = (JobId, u64);
/// The records of a save's parts, by the ranks that saved them.
pub(crate) type Records = BTreeMap<usize, Arc<PartRecord>>;

/// What a rank tells the others of a part that it can see.
#[derive(Serialize, Deserialize)]
struct Listing {
    label: Label,
    id: PartId,
    /// Whether it is a dead job's and uncommitted, or one of this job's snapshots.
    is_free: bool,
}

/// One save's parts, by the ranks that saved them. Each has the ranks that can see a copy.
type Parts = BTreeMap<usize, Vec<(usize, Listing)>>;

/// All ranks have the same, but for their `own`.
#[derive(Default)]
pub(crate) struct Holdings {
    /// The whole parts in this rank's tier, oldest first.
    pub own: Vec<FoundPart>,
    saves: BTreeMap<SaveId, Parts>,
    pub rank: usize,
    ranks: usize,
    peers: Option<Arc<Peers>>,
}

/// A step that is newer than what can be loaded.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LostStep {
    pub step: u64,
    /// The ranks whose parts no node has. It is empty if the step has proved damaged.
    pub missing: Vec<usize>,
}

/// One copy of a part, as this rank can read it.
#[derive(Clone)]
pub(crate) struct Copy {
    pub part: StoredPart,
    /// The rank that serves it, unless it is in this rank's own tier.
    pub peer: Option<usize>,
}

impl Holdings {
    /// Lists each rank's tier. `job` is the one that asks.
    pub fn gather(
        group: &dyn Group,
        tier: &Arc<dyn Tier>,
        peers: Option<Arc<Peers>>,
        job: &JobId,
    ) -> Result<Self> {
        let (rank, ranks) = (group.rank(), group.size());
        let warn = |error: &Error| log::warn!("rank {rank}: local_dir is passed over: {error}");
        let own = block_on(async { Ok(find_parts(tier, warn).await) });
        let list = |FoundPart { part, record, stranded }: &FoundPart| {
            let label = record.label.clone();
            let is_free = *stranded || label.job == *job && label.kind == Kind::Snapshot;
            Listing { label, id: part.id.clone(), is_free }
        };
        let listings = own.as_ref().map(|own| Vec::from_iter(own.iter().map(list)));
        let listings = group.vote("load: local", listings.map_err(Error::clone))?;
        let mut saves: BTreeMap<SaveId, Parts> = BTreeMap::new();
        let others = listings.iter().flatten().filter(|it| it.label.job != *job && !it.is_free);
        let alive = BTreeSet::from_iter(others.map(|listing| listing.label.job.clone()));
        for (viewer, listings) in listings.into_iter().enumerate() {
            for mut listing in listings.into_iter().filter(|it| it.label.kind != Kind::Heir) {
                // A job that is alive may still be uploading what it has taken over.
                listing.is_free &= !alive.iter().any(|heir| heir.inherits(&listing.label.job, 0));
                let parts = saves.entry(listing.label.save()).or_default();
                parts.entry(listing.label.rank).or_default().push((viewer, listing));
            }
        }
        Ok(Self { own: own?, saves, rank, ranks, peers })
    }

    fn free(&self) -> impl Iterator<Item = (&Label, &Parts)> {
        let is_free = |parts: &&Parts| parts.values().flatten().any(|(_, it)| it.is_free);
        let saves = self.saves.values().filter(is_free);
        saves.filter_map(|parts| Some((&parts.values().flatten().next()?.1.label, parts)))
    }

    /// Whether any of it may be newer than the store's latest checkpoint.
    pub fn has_free_parts(&self) -> bool {
        self.free().next().is_some()
    }

    /// Rank 0's labels of the saves that are whole and that the log has neither fenced nor
    /// rewound, oldest first. They are those of the last job, and of any that it went on from.
    pub fn usable(&self, state: &LogState, run: &str, given_up: &[SaveId]) -> Vec<&Label> {
        let usable = self.free().filter(|(first, parts)| {
            // Parts that disagree would wait for each other until the deadline.
            let agrees = |part: &Label| (part.step, part.ranks) == (first.step, first.ranks);
            parts.keys().copied().eq(0..first.ranks)
                && parts.values().all(|copies| copies.iter().any(|(_, it)| it.is_free))
                && parts.values().flatten().all(|(_, it)| agrees(&it.label))
                && first.may_commit(state, run)
                && !given_up.contains(&first.save())
        });
        let mut usable = Vec::from_iter(usable.map(|(first, _)| first));
        // A job that has yet to claim the run began after the one that has, whatever the clocks say.
        let claim = Claim::last(state, run).job;
        let order = |label: &&&Label| {
            let is_inherited = claim.inherits(&label.job, label.counter);
            (!is_inherited, !claim.continues(&label.job), label.time, label.counter)
        };
        let Some(last) = usable.iter().max_by_key(order).map(|label| label.job.clone()) else {
            return usable;
        };
        usable.retain(|label| label.job == last || last.inherits(&label.job, label.counter));
        usable.sort_by_key(|label| label.counter);
        usable
    }

    /// The newest step that would be usable if all its parts were there and intact.
    pub fn lost(&self, state: &LogState, run: &str, given_up: &[SaveId]) -> Option<LostStep> {
        let valid = self.free().filter(|(label, _)| label.may_commit(state, run));
        let lost = valid.filter_map(|(label, parts)| {
            let missing = Vec::from_iter((0..label.ranks).filter(|it| !parts.contains_key(it)));
            let is_lost = !missing.is_empty() || given_up.contains(&label.save());
            is_lost.then_some(LostStep { step: label.step, missing })
        });
        lost.max_by_key(|lost| lost.step)
    }

    /// The newest save of `step` that has a part on any node.
    pub fn of_step(&self, step: u64) -> Option<SaveId> {
        let labels = self.saves.values().filter_map(|parts| parts.values().flatten().next());
        let labels = labels.map(|(_, listing)| &listing.label).filter(|label| label.step == step);
        labels.max_by_key(|label| (label.time, label.counter)).map(Label::save)
    }

    pub fn has_peers(&self) -> bool {
        self.peers.is_some()
    }

    /// Whether an earlier save would survive the loss of more nodes than `save` would.
    pub fn has_safer_than(&self, save: &SaveId) -> bool {
        let Some(peers) = &self.peers else { return false };
        let nodes = |copies: &Vec<(usize, Listing)>| {
            BTreeSet::from_iter(copies.iter().map(|(viewer, _)| peers.node(*viewer))).len()
        };
        let fewest = |parts: &Parts| parts.values().map(nodes).min();
        let own = fewest(&self.saves[save]);
        self.free().any(|(label, parts)| parts.len() == label.ranks && fewest(parts) > own)
    }

    /// Whether every rank can read every part of a save.
    pub fn is_in_reach(&self, save: &SaveId) -> bool {
        let is_seen_by_all = |copies: &Vec<(usize, Listing)>| {
            copies.chunk_by(|first, next| first.0 == next.0).count() == self.ranks
        };
        self.has_peers() || self.saves[save].values().all(is_seen_by_all)
    }

    /// For each part of a save, the rank that answers for it and the copy that it uses. The work
    /// is spread evenly.
    pub fn keepers(&self, save: &SaveId) -> BTreeMap<usize, (usize, &PartId)> {
        let mut loads = vec![0; self.ranks];
        let mut parts = Vec::from_iter(&self.saves[save]);
        parts.sort_by_key(|(_, copies)| copies.len());
        let keeper = |(&number, copies): (&usize, &'_ Vec<_>)| -> Option<(usize, usize)> {
            let cost = |at: &usize| {
                let (viewer, _): &(usize, Listing) = &copies[*at];
                (loads[*viewer], *viewer != number)
            };
            let at = (0..copies.len()).min_by_key(cost)?;
            loads[copies[at].0] += 1;
            Some((number, at))
        };
        let chosen = parts.into_iter().filter_map(keeper).map(|(number, at)| {
            let (viewer, listing) = &self.saves[save][&number][at];
            (number, (*viewer, &listing.id))
        });
        chosen.collect()
    }

    /// The ranks that can see a copy of a part.
    pub fn viewers(&self, save: &SaveId, part: usize) -> impl Iterator<Item = usize> {
        self.saves[save][&part].iter().map(|(viewer, _)| *viewer)
    }

    /// Gives every rank the records of all parts that a save has left.
    pub fn records(&self, group: &dyn Group, save: &SaveId) -> Result<Records> {
        let keepers = self.keepers(save);
        let is_ours = |found: &&FoundPart| {
            keepers.get(&found.record.label.rank) == Some(&(self.rank, &found.part.id))
        };
        let own = self.own.iter().filter(is_ours).map(|found| Arc::clone(&found.record));
        let all = group.exchange("load: records", &Vec::from_iter(own))?;
        Ok(all.into_iter().flatten().map(|record| (record.label.rank, record)).collect())
    }

    /// For each part of a save, the copies that this rank can read: first those in its own tier,
    /// and then one on each other node. Ranks begin with different peers.
    pub fn copies(&self, save: &SaveId) -> BTreeMap<usize, Vec<Copy>> {
        let mut handles: HashMap<usize, (Arc<dyn Tier>, TierHealth)> = HashMap::new();
        let mut copies_of = |listings: &[(usize, Listing)]| {
            let is_listed = |found: &&FoundPart| listings.iter().any(|it| it.1.id == found.part.id);
            let own = self.own.iter().filter(is_listed);
            let mut copies =
                Vec::from_iter(own.map(|it| Copy { part: it.part.clone(), peer: None }));
            let Some(peers) = &self.peers else { return copies };
            let mut seen = Vec::from_iter(copies.iter().map(|copy| copy.part.id.clone()));
            let (earlier, later) = listings.split_at(self.rank % listings.len());
            for (viewer, Listing { id, .. }) in later.iter().chain(earlier) {
                if !seen.contains(id) {
                    seen.push(id.clone());
                    let new = || (peers.tier(*viewer), TierHealth::default());
                    let (tier, health) = handles.entry(*viewer).or_insert_with(new).clone();
                    let part = StoredPart { tier, id: Peer::part_id(id), health };
                    copies.push(Copy { part, peer: Some(*viewer) });
                }
            }
            copies
        };
        self.saves[save].iter().map(|(number, listings)| (*number, copies_of(listings))).collect()
    }
}
