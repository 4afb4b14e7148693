//! Writing a rank's tiles into pack files, leaving out those that the store already has.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream, try_join};
use parking_lot::Mutex;
use shardmill_store::{
    ALIGN, Bytes, Error, ErrorKind, FileRef, FileWriter, Hash, Result, Store, compute, cpu_pool,
};
use tokio::sync::mpsc;

use super::{
    plan::Plan,
    snapshot::{Leased, Pending},
};
use crate::{
    Compression,
    catalog::{Index, Place, Tile},
    codec::Codec,
    description::Attempt,
};

const PACKS_IN_FLIGHT: usize = 4;
const CHUNKS_HASHED_AT_ONCE: usize = 4;
/// Leaving out a smaller repeat, such as a step count, would move the rest of its chunk.
const MIN_REPEAT_BYTES: usize = 32 << 10;
/// Well under what a thread can code, as training needs the cores too.
const CODEC_BYTES_A_SECOND: f64 = 200e6;
const CODEC_THREADS: usize = 4;
/// The store's speed is judged on about this many of the latest bytes, and no fewer than a tenth.
const SPEED_WINDOW: f64 = 512e6;

/// Stored tiles that this job wrote or verified, by hash.
#[derive(Clone, Default)]
pub(crate) struct Known {
    pub packs: Vec<FileRef>,
    pub tiles: HashMap<Hash, Place>,
}

impl Known {
    pub(super) fn of(index: &Index) -> Self {
        let tiles = index.tensors.iter().flat_map(|(_, tiles)| tiles);
        Self {
            packs: index.packs.clone(),
            tiles: tiles.map(|tile| (tile.hash, tile.place)).collect(),
        }
    }
}

/// How fast the store takes bytes: those written, over the time in which a writer waited for it.
#[derive(Default)]
pub(super) struct Speed(Mutex<Meter>);

#[derive(Default)]
struct Meter {
    bytes: f64,
    busy: Duration,
    waiting: usize,
    since: Option<Instant>,
}

/// Counts a writer as waiting until it is dropped.
struct Waiting<'a>(&'a Speed, usize);

impl Speed {
    fn update(&self, change: impl FnOnce(&mut Meter)) {
        let mut meter = self.0.lock();
        let since = meter.since.replace(Instant::now()).filter(|_| meter.waiting > 0);
        meter.busy += since.map_or(Duration::ZERO, |since| since.elapsed());
        change(&mut meter);
        if meter.bytes > SPEED_WINDOW {
            (meter.bytes, meter.busy) = (meter.bytes / 2.0, meter.busy / 2);
        }
    }

    fn waiting(&self, bytes: usize) -> Waiting<'_> {
        self.update(|meter| meter.waiting += 1);
        Waiting(self, bytes)
    }

    fn is_below_the_codecs(&self) -> bool {
        let codec =
            CODEC_BYTES_A_SECOND * cpu_pool().current_num_threads().min(CODEC_THREADS) as f64;
        let meter = self.0.lock();
        meter.bytes > SPEED_WINDOW / 10.0 && meter.bytes < codec * meter.busy.as_secs_f64()
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.update(|meter| {
            (meter.waiting, meter.bytes) = (meter.waiting - 1, meter.bytes + self.1 as f64)
        });
    }
}

/// A chunk's bytes, and the hash of each of its tiles.
struct Copied {
    data: Leased,
    hashes: Vec<Hash>,
}

/// A copied chunk, and which of its tiles are the first of this save with their hash.
struct Arrival {
    number: usize,
    copied: Copied,
    first: Vec<bool>,
}

/// One rank's writing of one save.
pub(super) struct Packer<'a> {
    pub store: &'a dyn Store,
    pub attempt: &'a Attempt,
    pub rank: usize,
    pub plan: &'a Arc<Plan>,
    pub known: &'a Known,
    pub codec: Compression,
    pub speed: &'a Speed,
}

impl Packer<'_> {
    /// Writes the chunks as they are copied, and gives the index of all tiles.
    pub(super) async fn write(&self, pending: Vec<Pending>) -> Result<Index> {
        let packs = pending.len().div_ceil(self.plan.chunks_to_a_pack);
        let (senders, receivers): (Vec<_>, Vec<_>) =
            (0..packs).map(|_| mpsc::unbounded_channel()).unzip();
        let writes: Vec<_> = receivers
            .into_iter()
            .enumerate()
            .map(|(n, chunks)| self.write_pack(n, chunks))
            .collect();
        let writes = stream::iter(writes).buffer_unordered(PACKS_IN_FLIGHT).try_collect::<Vec<_>>();
        let (hashes, written) = try_join!(self.distribute(pending, senders), writes)?;

        // Number the packs in use from 0, in the order of their first tile.
        let mut files: HashMap<u32, FileRef> =
            (0..).zip(self.known.packs.iter().cloned()).collect();
        let mut places = HashMap::new();
        for (file, tiles) in written {
            files.extend(file);
            places.extend(tiles);
        }
        let headers =
            self.plan.signature.tensors.iter().map(|held| (held.layout.header.clone(), Vec::new()));
        let mut index = Index { tensors: headers.collect(), ..Index::default() };
        let mut numbers = HashMap::new();
        for (slot, hash) in self.plan.chunks.iter().flat_map(|chunk| &chunk.slots).zip(hashes) {
            let mut place = places[&hash];
            place.pack = *numbers.entry(place.pack).or_insert_with(|| {
                index.packs.push(files[&place.pack].clone());
                index.packs.len() as u32 - 1
            });
            index.tensors[slot.source].1.push(Tile { region: slot.region.clone(), hash, place });
        }
        Ok(index)
    }

    /// Hands each chunk to its pack, in order, and gives the hashes of all tiles.
    async fn distribute(
        &self,
        pending: Vec<Pending>,
        packs: Vec<mpsc::UnboundedSender<Arrival>>,
    ) -> Result<Vec<Hash>> {
        let (mut all, mut seen) = (Vec::new(), HashSet::new());
        let hashing: Vec<_> =
            (0..).zip(pending).map(|(n, chunk)| hash(Arc::clone(self.plan), n, chunk)).collect();
        let mut hashed = stream::iter(hashing).buffered(CHUNKS_HASHED_AT_ONCE);
        for pack in packs {
            let mut own = hashed.by_ref().take(self.plan.chunks_to_a_pack);
            while let Some((number, copied)) = own.try_next().await? {
                let tiles = self.plan.chunks[number].slots.iter().zip(&copied.hashes);
                let first = tiles
                    .map(|(slot, hash)| seen.insert(*hash) || slot.bytes.len() < MIN_REPEAT_BYTES)
                    .collect();
                all.extend(&copied.hashes);
                // A pack that no longer listens has failed, and says why itself.
                drop(pack.send(Arrival { number, copied, first }));
            }
        }
        Ok(all)
    }

    /// Gives the new file with its number, if any tile needed one, and the places of the tiles.
    async fn write_pack(
        &self,
        number: usize,
        mut arrivals: mpsc::UnboundedReceiver<Arrival>,
    ) -> Result<(Option<(u32, FileRef)>, Vec<(Hash, Place)>)> {
        let mut pack = Pack {
            path: self.attempt.path(&format!("rank-{:05}-{number:04}.pack", self.rank)),
            number: (self.known.packs.len() + number) as u32,
            writer: None,
            places: Vec::new(),
        };
        // Whether an old pack is worth keeping alive shows only once all chunks have been seen.
        let mut held = Vec::new();
        while let Some(arrival) = arrivals.recv().await {
            if arrival.copied.hashes.iter().any(|hash| self.known.tiles.contains_key(hash)) {
                held.push(arrival);
            } else {
                self.append(&mut pack, arrival).await?;
            }
        }
        let reusable = self.reusable(&held).await;
        for mut arrival in held {
            for (hash, first) in arrival.copied.hashes.iter().zip(&mut arrival.first) {
                if let Some(place) =
                    self.known.tiles.get(hash).filter(|p| *first && reusable.contains(&p.pack))
                {
                    pack.places.push((*hash, *place));
                    *first = false;
                }
            }
            self.append(&mut pack, arrival).await?;
        }
        let Some(writer) = pack.writer else { return Ok((None, pack.places)) };
        let _waiting = self.speed.waiting(0);
        Ok((Some((pack.number, writer.finish().await?)), pack.places))
    }

    /// The known packs that `arrivals` keep at least half live, and that are still there.
    async fn reusable(&self, arrivals: &[Arrival]) -> HashSet<u32> {
        let mut live: HashMap<u32, u64> = HashMap::new();
        let hashes: HashSet<_> =
            arrivals.iter().flat_map(|arrival| &arrival.copied.hashes).collect();
        for place in hashes.into_iter().filter_map(|hash| self.known.tiles.get(hash)) {
            *live.entry(place.pack).or_default() += u64::from(place.len);
        }
        let mut reusable = HashSet::new();
        for (number, live) in live {
            let pack = &self.known.packs[number as usize];
            if 2 * live >= pack.size && self.store.size(&pack.path).await == Ok(pack.size) {
                reusable.insert(number);
            }
        }
        reusable
    }

    /// Appends the tiles marked `first`. A chunk that is wanted whole and raw is not copied.
    async fn append(&self, pack: &mut Pack, arrival: Arrival) -> Result<()> {
        if !arrival.first.contains(&true) {
            return Ok(());
        }
        let number = arrival.number;
        let compress = match self.codec {
            Compression::Auto => self.speed.is_below_the_codecs(),
            codec => codec == Compression::Float,
        };
        let (data, places) = if compress || arrival.first.contains(&false) {
            let plan = Arc::clone(self.plan);
            compute(move || repack(&plan, arrival, compress)).await
        } else {
            let slots = self.plan.chunks[number].slots.iter();
            let places = slots.map(|slot| raw_place(slot.bytes.start, slot.bytes.len()));
            let data = arrival.copied.data.freeze(self.plan.chunks[number].len());
            (data, arrival.copied.hashes.into_iter().zip(places).collect())
        };
        let writer = match &mut pack.writer {
            Some(writer) => writer,
            None => {
                let all = self
                    .plan
                    .chunks
                    .chunks(self.plan.chunks_to_a_pack)
                    .nth(number / self.plan.chunks_to_a_pack);
                let most: usize = all
                    .into_iter()
                    .flatten()
                    .map(|chunk| chunk.len().next_multiple_of(ALIGN))
                    .sum();
                pack.writer.insert(FileWriter::open(self.store, &pack.path, most as u64).await?)
            }
        };
        let (file, start) = (pack.number, writer.size());
        let moved = |place: Place| Place { pack: file, offset: start + place.offset, ..place };
        pack.places.extend(places.into_iter().map(|(hash, place)| (hash, moved(place))));
        let _waiting = self.speed.waiting(data.len());
        writer.append(data).await
    }
}

/// The compute threads take work in order, so this holds up no copy that training waits for.
async fn hash(plan: Arc<Plan>, number: usize, chunk: Pending) -> Result<(usize, Copied)> {
    let stopped = |_| Error::new(ErrorKind::Interrupted, "the snapshot was stopped");
    let data = chunk.await.map_err(stopped)??;
    let hash_tiles = move || {
        let tiles = plan.chunks[number].slots.iter().map(|slot| &data.buffer[slot.bytes.clone()]);
        Copied { hashes: tiles.map(Hash::of).collect(), data }
    };
    Ok((number, compute(hash_tiles).await))
}

struct Pack {
    path: String,
    number: u32,
    writer: Option<FileWriter>,
    places: Vec<(Hash, Place)>,
}

fn raw_place(offset: usize, len: usize) -> Place {
    Place { pack: 0, offset: offset as u64, len: len as u32, codec: Codec::Raw }
}

/// Moves the tiles marked `first` to the front of their own buffer, coding them on the way. No tile
/// grows, so none overtakes the next, and a save needs no memory beyond its snapshot.
fn repack(plan: &Plan, arrival: Arrival, compress: bool) -> (Bytes, Vec<(Hash, Place)>) {
    let Arrival { number, copied: Copied { mut data, hashes }, first } = arrival;
    let tiles = plan.chunks[number].slots.iter().zip(hashes).zip(first);
    let (mut places, mut end) = (Vec::new(), 0);
    for ((slot, hash), _) in tiles.filter(|(_, first)| *first) {
        let dtype = &plan.signature.tensors[slot.source].layout.header.dtype;
        let codec = if compress { Codec::of(dtype) } else { Codec::Raw };
        let (codec, len) = codec.encode(&mut data.buffer[end..slot.bytes.end], slot.bytes.len());
        places.push((hash, Place { codec, ..raw_place(end, len) }));
        end += len;
    }
    (data.freeze(end), places)
}
