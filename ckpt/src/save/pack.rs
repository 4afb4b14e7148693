//! Writing a rank's tiles into pack files, leaving out those that the store already has.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, future::try_join_all, stream, try_join};
use shardmill_store::{ALIGN, Bytes, Error, FileRef, FileWriter, Hash, Pool, Result, Store};
use tokio::sync::{mpsc, oneshot};

use super::{
    chunk::{Copied, Cut, Incoming, Piece},
    patience::{Patience, Tries},
    plan::Plan,
    speed::Speed,
};
use crate::{
    Compression,
    catalog::{Index, Place},
    description::Attempt,
};

const PACKS_IN_FLIGHT: usize = 4;
const CHUNKS_HASHED_AT_ONCE: usize = 4;
/// Leaving out a smaller repeat, such as a step count, would move the rest of its chunk.
const MIN_REPEAT_BYTES: usize = 32 << 10;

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

/// A copied chunk, and which of its tiles are the first of this save with their hash.
struct Arrival {
    number: usize,
    copied: Copied,
    first: Vec<bool>,
}

/// A pack that is being written.
#[derive(Default)]
struct Pack {
    path: String,
    number: u32,
    /// Its size if no tile is left out or coded.
    most: u64,
    writer: Option<FileWriter>,
    size: u64,
    pieces: Vec<Piece>,
    places: Vec<(Hash, Place)>,
    tries: Tries,
}

/// A pack's new file with its number, if any tile needed one, and the places of its tiles.
type Contents = (Option<(u32, FileRef)>, Vec<(Hash, Place)>);

/// One rank's writing of one save.
pub(super) struct Packer<'a> {
    pub store: &'a dyn Store,
    pub attempt: &'a Attempt,
    pub rank: usize,
    pub plan: &'a Arc<Plan>,
    /// The size of the plan's tiles.
    pub bytes: u64,
    pub known: &'a Known,
    pub codec: Compression,
    pub speed: &'a Speed,
    pub patience: &'a Patience,
    /// For chunks that come back from the local disk. The snapshot's buffers are the next save's.
    pub pool: Pool,
}

impl Packer<'_> {
    /// Writes the chunks as they are copied. The index of all tiles goes to `list` as soon as it is
    /// known, which is before the packs are durable.
    pub(super) async fn write(
        &self,
        pending: Vec<Incoming>,
        list: oneshot::Sender<Index>,
    ) -> Result<()> {
        let (mut senders, mut contents, mut writes) = (Vec::new(), Vec::new(), Vec::new());
        for number in 0..pending.len().div_ceil(self.plan.chunks_to_a_pack) {
            let ((sender, arrivals), (tell, told)) =
                (mpsc::unbounded_channel(), oneshot::channel());
            senders.push(sender);
            contents.push(told);
            writes.push(self.write_pack(number, arrivals, tell));
        }
        let writes = stream::iter(writes).buffer_unordered(PACKS_IN_FLIGHT).try_collect::<()>();
        let index = async {
            let hashes = self.distribute(pending, senders).await?;
            // A pack that tells nothing has failed, and says why itself.
            if let Ok(contents) = try_join_all(contents).await {
                drop(list.send(self.index(hashes, contents)));
            }
            Ok(())
        };
        try_join!(index, writes).map(drop)
    }

    fn index(&self, hashes: Vec<Hash>, written: Vec<Contents>) -> Index {
        // Number the packs in use from 0, in the order of their first tile.
        let mut files: HashMap<u32, FileRef> =
            (0..).zip(self.known.packs.iter().cloned()).collect();
        let mut places = HashMap::new();
        for (file, tiles) in written {
            files.extend(file);
            places.extend(tiles);
        }
        let (mut packs, mut numbers) = (Vec::new(), HashMap::new());
        let tensors = self.plan.listed(hashes.into_iter().map(|hash| {
            let place: Place = places[&hash];
            let pack = *numbers.entry(place.pack).or_insert_with(|| {
                packs.push(files[&place.pack].clone());
                packs.len() as u32 - 1
            });
            (hash, Place { pack, ..place })
        }));
        Index { packs, tensors, values: Vec::new() }
    }

    /// Hands each chunk to its pack, in order, and gives the hashes of all tiles.
    async fn distribute(
        &self,
        pending: Vec<Incoming>,
        packs: Vec<mpsc::UnboundedSender<Arrival>>,
    ) -> Result<Vec<Hash>> {
        let (mut all, mut seen) = (Vec::new(), HashSet::new());
        let mut hashed = stream::iter(pending).buffered(CHUNKS_HASHED_AT_ONCE).enumerate();
        for pack in packs {
            let mut own = hashed.by_ref().take(self.plan.chunks_to_a_pack);
            while let Some((number, copied)) = own.next().await {
                let copied = copied?;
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

    async fn write_pack(
        &self,
        number: usize,
        mut arrivals: mpsc::UnboundedReceiver<Arrival>,
        tell: oneshot::Sender<Contents>,
    ) -> Result<()> {
        let chunks = self.plan.chunks.chunks(self.plan.chunks_to_a_pack).nth(number);
        let padded = chunks.into_iter().flatten().map(|chunk| chunk.len().next_multiple_of(ALIGN));
        let mut pack = Pack {
            path: self.attempt.path(&format!("rank-{:05}-{number:04}.pack", self.rank)),
            number: (self.known.packs.len() + number) as u32,
            most: padded.sum::<usize>() as u64,
            ..Pack::default()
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
        let mut untold = Some((tell, std::mem::take(&mut pack.places)));
        let mut tell = |file| untold.take().map(|(tell, places)| tell.send((file, places)));
        while let Some(writer) = pack.writer.take() {
            let _waiting = self.speed.waiting(0);
            let (durable, file) = writer.finishing();
            let told = async { file.await.map(|file| drop(tell(Some((pack.number, file))))) };
            match try_join!(durable, told) {
                Ok(_) => self.speed.finished(pack.size),
                Err(error) => self.start_over(&mut pack, error).await?,
            }
        }
        tell(None);
        Ok(())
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

    /// Appends the tiles marked `first`.
    async fn append(&self, pack: &mut Pack, arrival: Arrival) -> Result<()> {
        let Arrival { number, copied: Copied { body, hashes }, first } = arrival;
        if !first.contains(&true) {
            return Ok(());
        }
        let compress = match self.codec {
            Compression::Auto => self.speed.is_below_the_codecs(self.bytes),
            codec => codec == Compression::Float,
        };
        let cut = Cut { plan: Arc::clone(self.plan), number, hashes, first, compress };
        let open = async {
            match pack.writer.take() {
                Some(writer) => Ok(writer),
                // Only the first try, so that a long stall cannot use up the others.
                None => FileWriter::open_impatient(self.store, &pack.path, pack.most).await,
            }
        };
        let (writer, (piece, data, places)) = try_join!(open, cut.of(body, &self.pool))?;
        let (file, start) = (pack.number, pack.size);
        let moved = |place: Place| Place { pack: file, offset: start + place.offset, ..place };
        pack.places.extend(places.into_iter().map(|(hash, place)| (hash, moved(place))));
        pack.pieces.push(piece);
        pack.size += data.len() as u64;
        match self.send(pack.writer.insert(writer), data).await {
            Err(error) => self.start_over(pack, error).await,
            Ok(()) => Ok(()),
        }
    }

    async fn send(&self, writer: &mut FileWriter, data: Bytes) -> Result<()> {
        let _waiting = self.speed.waiting(data.len());
        writer.append(data).await
    }

    /// After a passing `error`, writes all of the pack so far into a new file, since only a new one
    /// can be trusted. It gets the same bytes, so the old one does no harm if it appears late.
    async fn start_over(&self, pack: &mut Pack, mut error: Error) -> Result<()> {
        pack.writer = None;
        'again: loop {
            self.patience.pause(&mut pack.tries, error).await?;
            let mut writer = FileWriter::open(self.store, &pack.path, pack.most).await?;
            for piece in &pack.pieces {
                if let Err(next) = self.send(&mut writer, piece.again(&self.pool).await?).await {
                    error = next;
                    continue 'again;
                }
            }
            pack.writer = Some(writer);
            return Ok(());
        }
    }
}
