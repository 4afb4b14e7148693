//! Running the real planners on a job too large to run, with metadata and no tensors.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use serde::Serialize;
use shardmill_store::{FileRef, Hash, Result, Store, block_on, put, sealed::Sealed};

use crate::{
    Checkpoint, Description, Layout, Options, Replicas,
    catalog::{Index, Merger, Place, Tile, unencodable},
    codec::Codec,
    load::{Reader, pack_reads},
    save::plan::{Held, Offer, Plan, Signature},
};

/// What one save and one load cost, each time being the slowest rank's.
#[derive(Debug, Default, Serialize)]
pub struct Costs {
    /// A rank's planning of its first save, with decoding the others' offers.
    pub save_plan_seconds: f64,
    /// The committer's merging and checking of all indexes.
    pub merge_seconds: f64,
    /// The size of the tensors.
    pub bytes: u64,
    /// The pack files of all ranks.
    pub packs: usize,
    /// The size of the catalog.
    pub catalog_bytes: u64,
    /// A rank's opening of the checkpoint and finding of its tiles.
    pub load_plan_seconds: f64,
    /// The most files that a loading rank opens.
    pub files_opened: usize,
    /// The most bytes that a loading rank reads for each that it wants.
    pub read_ratio: f64,
}

/// Saves the layouts of `savers` ranks, writing only the catalog, and plans the loads of `loaders`.
pub fn simulate(
    store: Arc<dyn Store>,
    savers: usize,
    saved: impl Fn(usize) -> Vec<Layout>,
    loaders: &[Vec<Layout>],
) -> Result<Costs> {
    let signature = |rank| {
        let held = saved(rank).into_iter().map(|layout| Held {
            layout,
            replicas: Replicas::Trust(0),
            later: false,
        });
        Signature { tensors: held.collect(), values: Vec::new() }
    };
    let offer = |rank| postcard::to_stdvec(&signature(rank).offer()?).map_err(unencodable);
    let messages: Vec<_> = (0..savers).map(offer).collect::<Result<_>>()?;
    let start = Instant::now();
    offer(0)?;
    let offers = messages.iter().map(|message| postcard::from_bytes(message).map_err(unencodable));
    let offers: Vec<Offer> = offers.collect::<Result<_>>()?;
    let exchange = start.elapsed().as_secs_f64();

    let (mut costs, mut merger) = (Costs::default(), Merger::default());
    for rank in 0..savers {
        let (signature, start) = (signature(rank), Instant::now());
        let plan = Plan::new(signature, &offers, rank, &Options::default());
        costs.save_plan_seconds =
            costs.save_plan_seconds.max(exchange + start.elapsed().as_secs_f64());
        let (index, start) = (index(&plan, rank), Instant::now());
        merger.add(rank, index)?;
        costs.merge_seconds += start.elapsed().as_secs_f64();
    }
    let start = Instant::now();
    let catalog = merger.finish()?;
    costs.merge_seconds += start.elapsed().as_secs_f64();
    costs.bytes = catalog.directory.tensors.iter().map(|tensor| tensor.header.bytes()).sum();
    (costs.packs, costs.catalog_bytes) = (catalog.packs.len(), catalog.file.len() as u64);
    let description = Description {
        packs: catalog.packs,
        catalog: block_on(put(&*store, "catalog", catalog.file.into()))?,
        directory_offset: catalog.directory_offset,
        directory_hash: catalog.directory_hash,
        ..Description::default()
    };
    let root = block_on(put(&*store, "description", description.seal()?))?;

    for layouts in loaders {
        let start = Instant::now();
        let checkpoint = block_on(Checkpoint::open(Arc::clone(&store), &root))?;
        let boxes = layouts.iter().filter_map(|layout| {
            Some((
                checkpoint.directory.find(&layout.header.key)?,
                layout.parts.iter().map(|p| &p.region).collect(),
            ))
        });
        let mut tiles = Reader::new(&checkpoint).find(&boxes.collect())?;
        let mut read: BTreeMap<u32, u64> = BTreeMap::new();
        for (range, tiles) in pack_reads(&mut tiles) {
            *read.entry(tiles[0].1.place.pack).or_default() += range.end - range.start;
        }
        costs.load_plan_seconds = costs.load_plan_seconds.max(start.elapsed().as_secs_f64());
        let bytes = |l: &Layout| {
            l.parts.iter().map(|p| p.region.volume()).sum::<u64>() * u64::from(l.header.dtype.size)
        };
        let wanted: u64 = layouts.iter().map(bytes).sum();
        costs.read_ratio = costs.read_ratio.max(read.values().sum::<u64>() as f64 / wanted as f64);
        // The description and the catalog are opened too.
        costs.files_opened = costs.files_opened.max(read.len() + 2);
    }
    Ok(costs)
}

/// The index that writing a plan raw would give.
fn index(plan: &Plan, rank: usize) -> Index {
    let headers =
        plan.signature.tensors.iter().map(|held| (held.layout.header.clone(), Vec::new()));
    let mut index = Index { tensors: headers.collect(), ..Index::default() };
    for (pack, chunks) in (0..).zip(plan.chunks.chunks(plan.chunks_to_a_pack)) {
        let mut size = 0;
        for chunk in chunks {
            for slot in &chunk.slots {
                let place = Place {
                    pack,
                    offset: size + slot.bytes.start as u64,
                    len: slot.bytes.len() as u32,
                    codec: Codec::Raw,
                };
                index.tensors[slot.source].1.push(Tile {
                    region: slot.region.clone(),
                    hash: Hash(0),
                    place,
                });
            }
            size += chunk.len() as u64;
        }
        index.packs.push(FileRef {
            path: format!("rank-{rank:05}-{pack:04}.pack"),
            size,
            hash: Hash(0),
        });
    }
    index
}
