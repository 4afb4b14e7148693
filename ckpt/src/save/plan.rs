//! Who writes what. No I/O.
//!
//! Ranks that hold the same boxes split the writing of them evenly, each reaching the same answer
//! on its own.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use rayon::prelude::*;
use shardmill_store::{Error, Hash, Hasher, Result, checksum, cpu_pool};

use super::{
    ANNOTATIONS, Replicas, State,
    census::{Census, Holders, Inventory, Label},
    snapshot::{CHUNK_BYTES, hash_part},
};
use crate::{
    Header, Layout, Options, Region,
    catalog::{Place, Tile},
    tiling,
};

/// Tiles start on cache lines.
const TILE_ALIGN: usize = 64;
const CHUNKS_TO_A_PACK: usize = 32;

/// All that a plan depends on in a state. It holds no pointers.
pub(crate) struct Signature {
    pub tensors: Vec<Held>,
    pub values: Vec<String>,
}

pub(crate) struct Held {
    pub layout: Layout,
    pub replicas: Replicas,
    pub later: bool,
}

/// A box, by its source and part, or a value.
#[derive(Clone, Copy)]
enum Item {
    Part(usize, usize),
    Value(usize),
}

impl Signature {
    pub(super) fn of(state: &State<'_>) -> Self {
        let held = state.tensors.iter().map(|source| Held {
            layout: source.layout.clone(),
            replicas: source.replicas,
            later: source.data.is_later(),
        });
        Self { tensors: held.collect(), values: state.values.keys().cloned().collect() }
    }

    pub(super) fn describes(&self, state: &State<'_>) -> bool {
        let ours = self.tensors.iter().map(|held| (&held.layout, held.replicas, held.later));
        let theirs = state.tensors.iter();
        ours.eq(theirs.map(|s| (&s.layout, s.replicas, s.data.is_later())))
            && self.values.iter().eq(state.values.keys())
    }

    /// Each with an id that is the same on all ranks, and sorted by that.
    fn items(&self) -> Vec<(u64, Item, Label)> {
        let mut items = Vec::new();
        let mut add = |item, key: &str, kind, name| {
            // A key that is one rank's own would spoil a list that the ranks could share.
            let kind = checksum(kind, &[u8::from(key.contains("/@"))]);
            let label = Label { kind, name, voucher: self.voucher(item) };
            items.push((checksum(kind, &u64::to_le_bytes(name)), item, label));
        };
        for (source, Held { layout, replicas, .. }) in self.tensors.iter().enumerate() {
            let Header { key, dtype, shape } = &layout.header;
            let name = checksum(1 + u64::from(*replicas == Replicas::First), key.as_bytes());
            let name = checksum(name, dtype.name.as_bytes());
            let shape = checksum(0, bytemuck::cast_slice(shape));
            for (number, part) in
                layout.parts.iter().enumerate().filter(|(_, p)| p.region.volume() > 0)
            {
                let sides = part.region.0.iter();
                let kind =
                    sides.fold(shape, |id, r| checksum(id, bytemuck::bytes_of(&[r.start, r.end])));
                add(Item::Part(source, number), key, kind, name);
            }
        }
        for (number, key) in self.values.iter().enumerate() {
            add(Item::Value(number), key, 0, checksum(0, key.as_bytes()));
        }
        items.sort_by_key(|(id, ..)| *id);
        items
    }

    pub(crate) fn inventory(&self) -> Result<Inventory> {
        let items = self.items();
        if let Some(pair) = items.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(Error::invalid(format!("the state holds {} twice", self.name(pair[0].1))));
        }
        let bytes = |Held { layout, .. }: &Held| {
            let elements: u64 = layout.parts.iter().map(|part| part.region.volume()).sum();
            elements * u64::from(layout.header.dtype.size)
        };
        let labels = items.into_iter().map(|(.., label)| label);
        Ok(Inventory::new(self.tensors.iter().map(bytes).sum(), labels))
    }

    fn replicas(&self, item: Item) -> Replicas {
        match item {
            Item::Part(source, _) => self.tensors[source].replicas,
            Item::Value(_) => Replicas::Compare,
        }
    }

    /// 0 if nobody does.
    fn voucher(&self, item: Item) -> u32 {
        if let Replicas::Trust(group) = self.replicas(item) { group.max(1) } else { 0 }
    }

    fn name(&self, item: Item) -> String {
        match item {
            Item::Value(number) => self.values[number].clone(),
            Item::Part(source, part) => {
                let Layout { header, parts } = &self.tensors[source].layout;
                let region = &parts[part].region;
                let whole = *region == Region::whole(&header.shape);
                if whole { header.key.clone() } else { format!("{}{region}", header.key) }
            }
        }
    }
}

/// A tile that this rank writes.
pub(crate) struct Slot {
    pub source: usize,
    pub part: usize,
    pub region: Region,
    /// In its chunk.
    pub bytes: Range<usize>,
}

/// The tiles that share one snapshot buffer.
pub(crate) struct Chunk {
    pub slots: Vec<Slot>,
    pub later: bool,
}

impl Chunk {
    pub(crate) fn len(&self) -> usize {
        self.slots.last().map_or(0, |slot| slot.bytes.end)
    }
}

/// One rank's share of a save.
pub(crate) struct Plan {
    pub signature: Signature,
    /// Those copied at once come first.
    pub chunks: Vec<Chunk>,
    pub chunks_to_a_pack: usize,
    /// For each value, whether this rank stores it.
    pub own_values: Vec<bool>,
    compared: Vec<(u64, Item, Holders)>,
}

impl Plan {
    pub(crate) fn new(
        (signature, inventory): (Signature, &Inventory),
        census: &Census,
        rank: usize,
        options: &Options,
    ) -> Self {
        let items = signature.items();
        let holders = census.holders(inventory, rank);
        let smallest = tiling::smallest_tile(census.bytes);

        let mut own_values = vec![false; signature.values.len()];
        let mut compared = Vec::new();
        let mut classes: BTreeMap<Holders, Vec<Slot>> = BTreeMap::new();
        for (&(id, item, _), (holders, vouched)) in items.iter().zip(holders) {
            let replicas = signature.replicas(item);
            let compare = match (item, replicas) {
                (Item::Value(number), _) => !signature.values[number].starts_with(ANNOTATIONS),
                (_, Replicas::First) => false,
                _ => options.check_replicas.unwrap_or(!vouched),
            };
            if compare && holders.count > 1 {
                compared.push((id, item, holders));
            }
            match item {
                Item::Value(number) => own_values[number] = holders.position == 0,
                Item::Part(..) if replicas == Replicas::First && holders.position > 0 => {}
                Item::Part(source, part) => {
                    let layout = &signature.tensors[source].layout;
                    let size = u64::from(layout.header.dtype.size);
                    let slots =
                        tiling::tiles(&layout.parts[part].region, size, smallest).into_iter();
                    let alone = Holders { set: 0, count: 1, position: 0 };
                    let class = if replicas == Replicas::First { alone } else { holders };
                    classes.entry(class).or_default().extend(slots.map(|region| {
                        let bytes = 0..(region.volume() * size) as usize;
                        Slot { source, part, region, bytes }
                    }));
                }
            }
        }
        let mut own: Vec<Slot> =
            classes.into_iter().flat_map(|(who, all)| share(who, all)).collect();
        own.sort_by_key(|slot| (signature.tensors[slot.source].later, slot.source, slot.part));
        let chunks = chunks(own, &signature);

        // A pack is held whole until it is durable, so it takes half the budget at most.
        let most = CHUNKS_TO_A_PACK.min(options.memory_budget as usize / CHUNK_BYTES / 2);
        let chunks_to_a_pack = chunks_to_a_pack(chunks.len(), most);
        Self { signature, chunks, chunks_to_a_pack, own_values, compared }
    }

    /// The plan of a save that has been copied already, as far as writing it needs one.
    pub(super) fn of_chunks(headers: Vec<Header>, chunks: Vec<Chunk>) -> Self {
        let held = |header| Held {
            layout: Layout { header, parts: Vec::new() },
            replicas: Replicas::First,
            later: false,
        };
        let tensors = headers.into_iter().map(held).collect();
        Self {
            signature: Signature { tensors, values: Vec::new() },
            chunks_to_a_pack: chunks_to_a_pack(chunks.len(), CHUNKS_TO_A_PACK),
            chunks,
            own_values: Vec::new(),
            compared: Vec::new(),
        }
    }

    /// The size of this rank's tiles.
    pub(super) fn bytes(&self) -> u64 {
        let slots = self.chunks.iter().flat_map(|chunk| &chunk.slots);
        slots.map(|slot| slot.bytes.len() as u64).sum()
    }

    /// The tensors of this rank's index, given the hash and the place of each of its tiles. One whose
    /// boxes all fall to its replicas is left to their indexes.
    pub(crate) fn listed(
        &self,
        stored: impl Iterator<Item = (Hash, Place)>,
    ) -> Vec<(Header, Vec<Tile>)> {
        let mut tiles = vec![Vec::new(); self.signature.tensors.len()];
        for (slot, (hash, place)) in self.chunks.iter().flat_map(|chunk| &chunk.slots).zip(stored) {
            tiles[slot.source].push(Tile { region: slot.region.clone(), hash, place });
        }
        let list = |(Held { layout, .. }, tiles): (&Held, Vec<Tile>)| {
            let has_boxes = layout.parts.iter().any(|part| part.region.volume() > 0);
            (!tiles.is_empty() || !has_boxes).then(|| (layout.header.clone(), tiles))
        };
        self.signature.tensors.iter().zip(tiles).filter_map(list).collect()
    }

    /// The hash of each item that must equal its replicas, by id.
    pub(super) fn hashes(&self, state: &State<'_>) -> Result<Vec<(u64, Hash)>> {
        let values: Vec<&String> = state.values.values().collect();
        let hash = |&(id, item, _): &(u64, Item, Holders)| {
            let mut hasher = Hasher::default();
            hasher.update(&id.to_le_bytes());
            match item {
                Item::Value(number) => hasher.update(values[number].as_bytes()),
                Item::Part(source, part) => hash_part(&state.tensors[source], part, &mut hasher)?,
            }
            Ok((id, hasher.finish()))
        };
        cpu_pool().install(|| self.compared.par_iter().map(hash).collect())
    }

    /// This rank's term of a sum over ranks that is zero if all replicas agree: each holder adds
    /// an item's hash, and the first takes it away once for every holder.
    pub(super) fn digest(&self, state: &State<'_>) -> Result<u128> {
        let terms =
            self.hashes(state)?.into_iter().zip(&self.compared).map(|((_, hash), (.., who))| {
                let all = if who.position == 0 { hash.0.wrapping_mul(who.count.into()) } else { 0 };
                hash.0.wrapping_sub(all)
            });
        Ok(terms.fold(0, u128::wrapping_add))
    }

    /// The error for the items on which another rank differs from this one.
    pub(super) fn difference(&self, hashes: &[Vec<(u64, Hash)>], rank: usize) -> Option<Error> {
        let items = self.compared.iter().map(|(_, item, _)| *item);
        let ours: HashMap<_, _> =
            hashes[rank].iter().zip(items).map(|((id, h), item)| (id, (h, item))).collect();
        hashes.iter().enumerate().find_map(|(other, theirs)| {
            let differing =
                theirs.iter().filter_map(|(id, hash)| ours.get(id).filter(|(h, _)| *h != hash));
            let mut names: Vec<_> = differing.map(|(_, item)| self.signature.name(*item)).collect();
            names.sort();
            (!names.is_empty()).then(|| {
                Error::invalid(format!(
                    "ranks {rank} and {other} hold different values under {}; if that is intended, \
                     give each its own name, or declare it as PerRank or as a Shard, and if tensors differ only by \
                     rounding, pass check_replicas=False",
                    crate::load::listing(&names)
                ))
            })
        })
    }
}

/// So that the packs are about as large as each other.
fn chunks_to_a_pack(chunks: usize, most: usize) -> usize {
    chunks.div_ceil(chunks.div_ceil(most).max(1)).max(1)
}

/// This rank's run of the tiles that all of `holders` have. The runs are rotated by the set, so
/// that the lone tiles of many small sets do not all fall to the same rank.
fn share(holders: Holders, slots: Vec<Slot>) -> impl Iterator<Item = Slot> {
    let total: u128 = slots.iter().map(|slot| slot.bytes.len() as u128).sum();
    let ours = (holders.position + holders.set % holders.count) % holders.count;
    let mut before = 0;
    slots.into_iter().filter(move |slot| {
        let run = before * u128::from(holders.count) / total;
        before += slot.bytes.len() as u128;
        run == ours.into()
    })
}

fn chunks(slots: Vec<Slot>, signature: &Signature) -> Vec<Chunk> {
    let mut chunks: Vec<Chunk> = Vec::new();
    for mut slot in slots {
        let (later, len) = (signature.tensors[slot.source].later, slot.bytes.len());
        let start = |chunk: &Chunk| chunk.len().next_multiple_of(TILE_ALIGN);
        match chunks.last_mut().filter(|c| c.later == later && start(c) + len <= CHUNK_BYTES) {
            Some(chunk) => {
                slot.bytes = start(chunk)..start(chunk) + len;
                chunk.slots.push(slot);
            }
            None => chunks.push(Chunk { slots: vec![slot], later }),
        }
    }
    chunks
}
