//! Which ranks hold each box and each value. No I/O.
//!
//! If every rank named all that it holds, a large job would gather gigabytes on each rank. But a
//! model repeats a few kinds of box under many names, and many ranks have the same list of names.
//! So a rank offers only its kinds, each with a hash of its list, and the ranks that have a list
//! then spell out a part of it each.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use shardmill_store::checksum;

/// A hash. As a number, postcard would give it ten bytes.
type Id = [u8; 8];
/// Sorted names, each with the group that vouches for its replicas, or 0.
type Names = Vec<(Id, u32)>;

/// A box or a value. Ranks hold the same one if its kind and its name are equal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Label {
    pub kind: u64,
    pub name: u64,
    pub voucher: u32,
}

/// What one rank holds.
pub(crate) struct Inventory {
    bytes: u64,
    kinds: BTreeMap<Id, Kind>,
}

struct Kind {
    list: Id,
    names: Names,
    /// The place of each name among the labels.
    places: Vec<usize>,
}

/// A rank's first message: the size of its boxes, and each kind with its list.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer(u64, Vec<(Id, Id)>);

/// Its second: parts of lists.
#[derive(Serialize, Deserialize)]
pub(crate) struct Spelling(Vec<(Id, Names)>);

/// The ranks that hold an item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Holders {
    /// Equal for equal sets of ranks.
    pub set: u64,
    pub count: u64,
    /// This rank's place among them.
    pub position: u64,
}

impl Holders {
    fn one(other: usize, rank: usize) -> Self {
        let set = checksum(0, &(other as u64).to_le_bytes());
        Self { set, count: 1, position: u64::from(other < rank) }
    }

    fn add(&mut self, more: Self) {
        self.set ^= more.set;
        self.count += more.count;
        self.position += more.position;
    }
}

impl Inventory {
    pub(super) fn new(bytes: u64, labels: impl Iterator<Item = Label>) -> Self {
        let mut kinds: BTreeMap<Id, Vec<_>> = BTreeMap::new();
        for (place, Label { kind, name, voucher }) in labels.enumerate() {
            let entry = ((name.to_le_bytes(), voucher), place);
            kinds.entry(kind.to_le_bytes()).or_default().push(entry);
        }
        let kind = |(id, mut entries): (Id, Vec<_>)| {
            entries.sort_unstable();
            let (names, places): (Names, _) = entries.into_iter().unzip();
            let list = names.iter().fold(0, |list, (name, voucher)| {
                checksum(checksum(list, name), &voucher.to_le_bytes())
            });
            (id, Kind { list: list.to_le_bytes(), names, places })
        };
        Self { bytes, kinds: kinds.into_iter().map(kind).collect() }
    }

    pub(crate) fn offer(&self) -> Offer {
        Offer(self.bytes, self.kinds.iter().map(|(id, kind)| (*id, kind.list)).collect())
    }
}

/// What all ranks hold. It is the same on each of them.
#[derive(Default)]
pub(crate) struct Census {
    /// The size of all their boxes.
    pub(super) bytes: u64,
    /// The ranks that have each kind, with their lists for it.
    kinds: HashMap<Id, Vec<(usize, Id)>>,
    /// The ranks that have each list, in order, and its names once they are spelt out.
    lists: HashMap<Id, (Vec<usize>, Names)>,
}

impl Census {
    pub(crate) fn new(offers: Vec<Offer>) -> Self {
        let mut census = Self::default();
        for (rank, Offer(bytes, kinds)) in offers.into_iter().enumerate() {
            census.bytes = census.bytes.saturating_add(bytes);
            for (kind, list) in kinds {
                census.kinds.entry(kind).or_default().push((rank, list));
                let (ranks, _) = census.lists.entry(list).or_default();
                ranks.extend((ranks.last() != Some(&rank)).then_some(rank));
            }
        }
        census
    }

    /// Of a rank that writes all that it holds.
    pub(super) fn alone(own: &Inventory) -> Self {
        let mut census = Self::new(vec![own.offer()]);
        census.learn(vec![census.spelling(own, 0)]);
        census
    }

    /// This rank's part of each of its lists.
    pub(crate) fn spelling(&self, own: &Inventory, rank: usize) -> Spelling {
        let lists: BTreeMap<_, _> = own.kinds.values().map(|it| (it.list, &it.names)).collect();
        let part = |(list, names): (Id, &Names)| {
            let (ranks, _) = self.lists.get(&list)?;
            let place = ranks.binary_search(&rank).ok()?;
            let [start, end] = [place, place + 1].map(|place| place * names.len() / ranks.len());
            (start < end).then(|| (list, names[start..end].to_vec()))
        };
        Spelling(lists.into_iter().filter_map(part).collect())
    }

    /// Takes in every rank's, in order.
    pub(crate) fn learn(&mut self, spellings: Vec<Spelling>) {
        for (list, part) in spellings.into_iter().flat_map(|spelling| spelling.0) {
            self.lists.entry(list).or_default().1.extend(part);
        }
    }

    /// For each of the rank's labels, its holders, and whether one group vouches for them all.
    pub(super) fn holders(&self, own: &Inventory, rank: usize) -> Vec<(Holders, bool)> {
        let labels = own.kinds.values().map(|kind| kind.places.len()).sum();
        let mut all = vec![(Holders::default(), true); labels];
        for (id, Kind { names, places, .. }) in &own.kinds {
            let mut by_list: BTreeMap<Id, Holders> = BTreeMap::new();
            for (other, list) in self.kinds.get(id).into_iter().flatten() {
                by_list.entry(*list).or_default().add(Holders::one(*other, rank));
            }
            for (list, ranks) in by_list {
                for (name, voucher) in &self.lists[&list].1 {
                    if let Ok(at) = names.binary_search_by_key(name, |(name, _)| *name) {
                        let (holders, vouched) = &mut all[places[at]];
                        holders.add(ranks);
                        *vouched &= *voucher > 0 && *voucher == names[at].1;
                    }
                }
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's inventory, their census, and the longest message of each round.
    fn count(ranks: &[Vec<Label>]) -> (Vec<Inventory>, Census, [usize; 2]) {
        fn longest(all: &[impl Serialize]) -> usize {
            all.iter().map(|it| postcard::to_stdvec(it).unwrap().len()).max().unwrap()
        }
        let own = Vec::from_iter(ranks.iter().map(|all| Inventory::new(0, all.iter().copied())));
        let offers = Vec::from_iter(own.iter().map(Inventory::offer));
        let (first, mut census) = (longest(&offers), Census::new(offers));
        let parts = Vec::from_iter(own.iter().zip(0..).map(|(it, rank)| census.spelling(it, rank)));
        let second = longest(&parts);
        census.learn(parts);
        (own, census, [first, second])
    }

    #[test]
    fn it_finds_the_holders_that_a_search_of_all_ranks_does() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let (lists, names) = (random.u64(1..5), random.u64(1..12));
            let mut labels = |kind| {
                let mut list = fastrand::Rng::with_seed(random.u64(..lists));
                let label =
                    |name| list.bool().then(|| Label { kind, name, voucher: list.u32(..3) });
                Vec::from_iter((0..names).filter_map(label))
            };
            let ranks =
                Vec::from_iter((0..7).map(|_| Vec::from_iter((0..3).flat_map(&mut labels))));
            let (own, census, _) = count(&ranks);
            for (rank, labels) in ranks.iter().enumerate() {
                let search = |ours: &Label| {
                    let (mut holders, mut vouched) = (Holders::default(), ours.voucher > 0);
                    for (other, theirs) in ranks.iter().enumerate() {
                        let same = |it: &&Label| (it.kind, it.name) == (ours.kind, ours.name);
                        if let Some(theirs) = theirs.iter().find(same) {
                            holders.add(Holders::one(other, rank));
                            vouched &= theirs == ours;
                        }
                    }
                    (holders, vouched)
                };
                let expected = Vec::from_iter(labels.iter().map(search));
                assert_eq!(census.holders(&own[rank], rank), expected);
            }
        }
    }

    #[test]
    fn a_list_of_names_is_sent_once_however_many_ranks_have_it() {
        let shard = |kind| Vec::from_iter((0..1000).map(|name| Label { kind, name, voucher: 0 }));
        let (.., [first, second]) = count(&Vec::from_iter((0..100).map(shard)));
        assert!(first < 20 && 100 * second < 11_000, "{first} and {second} bytes");
    }
}
