//! A chunk on its way from the snapshot to a pack: in memory, or on the local disk.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use shardmill_store::{
    ALIGN, Bytes, Error, ErrorKind, Hash, Pool, Result, Store, compute, read_exact, twice,
};

use super::{
    plan::Plan,
    snapshot::{CHUNK_BYTES, Frozen, Leased, Pending},
};
use crate::{catalog::Place, codec::Codec};

/// A chunk that will be ready.
pub(super) type Incoming = BoxFuture<'static, Result<Copied>>;

/// A chunk's bytes, and the hash of each of its tiles.
pub(super) struct Copied {
    pub body: Body,
    pub hashes: Vec<Hash>,
}

pub(super) enum Body {
    /// In its snapshot buffer, which nothing else uses.
    Fresh(Leased),
    /// In its snapshot buffer, which an abandoned write to the local disk may still be reading.
    Shared(Frozen),
    Spooled(Spot),
}

/// Where a chunk starts on the local disk.
#[derive(Clone)]
pub(super) struct Spot {
    pub disk: Arc<dyn Store>,
    pub path: String,
    pub offset: u64,
}

/// What a pack takes of a chunk.
#[derive(Clone)]
pub(super) struct Cut {
    pub plan: Arc<Plan>,
    pub number: usize,
    pub hashes: Vec<Hash>,
    /// For each tile, whether it is stored from here.
    pub first: Vec<bool>,
    pub compress: bool,
}

/// A stretch of a pack, which can be had again, byte for byte, until the pack is durable.
pub(super) enum Piece {
    Held(Frozen),
    Spooled(Spot, Cut),
}

/// The tiles of a piece, placed from its start.
type Places = Vec<(Hash, Place)>;

/// The compute threads take work in order, so hashing holds up no copy that training waits for.
/// The first chunk does not queue there, so that its pack can be opened during the snapshot.
pub(super) fn hashed(plan: &Arc<Plan>, chunks: Vec<Pending>) -> Vec<Incoming> {
    let hash = |(number, chunk): (usize, Pending)| {
        let plan = Arc::clone(plan);
        async move {
            let data = chunk.await.map_err(|_| stopped())??;
            let hash_tiles = move || {
                let slots = plan.chunks[number].slots.iter();
                let hashes = slots.map(|slot| Hash::of(&data.buffer[slot.bytes.clone()])).collect();
                Copied { hashes, body: Body::Fresh(data) }
            };
            Ok(if number == 0 { hash_tiles() } else { compute(hash_tiles).await })
        }
        .boxed()
    };
    chunks.into_iter().enumerate().map(hash).collect()
}

pub(super) fn stopped() -> Error {
    Error::new(ErrorKind::Interrupted, "the snapshot was stopped")
}

impl Cut {
    /// The bytes to append. A chunk in memory that is wanted whole and raw is not copied.
    pub(super) async fn of(self, body: Body, pool: &Pool) -> Result<(Piece, Bytes, Places)> {
        let whole = !self.compress && !self.first.contains(&false);
        let (frozen, places) = match body {
            Body::Spooled(spot) => {
                let (data, places) = self.read(&spot, pool).await?;
                return Ok((Piece::Spooled(spot, self), data, places));
            }
            Body::Fresh(leased) if whole => (leased.freeze(self.len()), self.in_place()),
            Body::Shared(frozen) if whole => (frozen, self.in_place()),
            Body::Fresh(mut leased) => {
                let repack = move || {
                    let (len, places) = self.repack(&mut leased.buffer);
                    (leased.freeze(len), places)
                };
                compute(repack).await
            }
            Body::Shared(mut frozen) => {
                let (data, pool) = (frozen.data.clone(), pool.clone());
                let places;
                (frozen.data, places) = compute(move || self.copy(&data, &pool)).await?;
                (frozen, places)
            }
        };
        let data = frozen.data.clone();
        Ok((Piece::Held(frozen), data, places))
    }

    fn len(&self) -> usize {
        self.plan.chunks[self.number].len()
    }

    fn in_place(&self) -> Places {
        let slots = self.plan.chunks[self.number].slots.iter();
        let places = slots.map(|slot| raw_place(slot.bytes.start, slot.bytes.len()));
        self.hashes.iter().copied().zip(places).collect()
    }

    /// Reads the chunk back, and checks it: the local disk is trusted no more than any other.
    async fn read(&self, spot: &Spot, pool: &Pool) -> Result<(Bytes, Places)> {
        let attempt = || async {
            let data = read_exact(&*spot.disk, &spot.path, spot.offset, self.len() as u64).await?;
            let (cut, pool, url) = (self.clone(), pool.clone(), spot.disk.url(&spot.path));
            compute(move || {
                let slots = cut.plan.chunks[cut.number].slots.iter();
                let mut wanted = slots.zip(&cut.hashes).zip(&cut.first).filter(|(_, own)| **own);
                if wanted.any(|((slot, hash), _)| Hash::of(&data[slot.bytes.clone()]) != *hash) {
                    return Err(Error::new(ErrorKind::Damaged, format!("{url} fails a checksum")));
                }
                cut.copy(&data, &pool)
            })
            .await
        };
        // Whatever the cause, waiting for the remote store will not mend it.
        let lost = |error| Error::new(ErrorKind::Damaged, format!("local_dir lost it: {error}"));
        twice(attempt).await.map_err(lost)
    }

    fn copy(&self, data: &[u8], pool: &Pool) -> Result<(Bytes, Places)> {
        let mut buffer = pool.take(CHUNK_BYTES)?;
        buffer[..self.len()].copy_from_slice(&data[..self.len()]);
        let (len, places) = self.repack(&mut buffer);
        let padded = len.next_multiple_of(ALIGN);
        buffer[len..padded].fill(0);
        Ok((buffer.freeze().slice(..padded), places))
    }

    /// Moves the tiles marked `first` to the front of their own buffer, coding them on the way. No
    /// tile grows, so none overtakes the next, and a save needs no memory beyond its snapshot.
    fn repack(&self, buffer: &mut [u8]) -> (usize, Places) {
        let tiles = self.plan.chunks[self.number].slots.iter().zip(&self.hashes).zip(&self.first);
        let (mut places, mut end) = (Vec::new(), 0);
        for ((slot, hash), _) in tiles.filter(|(_, first)| **first) {
            let dtype = &self.plan.signature.tensors[slot.source].layout.header.dtype;
            let codec = if self.compress { Codec::of(dtype) } else { Codec::Raw };
            let (codec, len) = codec.encode(&mut buffer[end..slot.bytes.end], slot.bytes.len());
            places.push((*hash, Place { codec, ..raw_place(end, len) }));
            end += len;
        }
        (end, places)
    }
}

impl Piece {
    pub(super) async fn again(&self, pool: &Pool) -> Result<Bytes> {
        match self {
            Self::Held(frozen) => Ok(frozen.data.clone()),
            Self::Spooled(spot, cut) => Ok(cut.read(spot, pool).await?.0),
        }
    }
}

pub(super) fn raw_place(offset: usize, len: usize) -> Place {
    Place { pack: 0, offset: offset as u64, len: len as u32, codec: Codec::Raw }
}
