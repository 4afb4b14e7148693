//! Reading any range of tokens: fetch, which is I/O, and then decode, which is computation.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use shardmill_store::{Error, ErrorKind, Result, compute, read_exact};

use crate::{
    Dataset, Shard, Tokens,
    frame::{self, Frame},
    index::Geometry,
};

/// A wrong checksum may be the fault of the read and not of the file.
const READS: usize = 3;
/// Decoding more would hold up the runtime's thread, and outweighs a hand-over anyway.
const QUICK_TOKENS: u64 = 1 << 17;
const SHARDS_IN_FLIGHT: usize = 8;

/// The stored frames that hold a range of tokens, not yet checked.
pub struct Fetched {
    dataset: Dataset,
    pieces: Vec<Piece>,
}

struct Piece {
    shard: usize,
    /// Within the shard.
    tokens: Range<u64>,
    frames: Bytes,
}

/// Runs `read` again while it finds damage, up to a limit.
pub(crate) async fn reread<T, F>(mut read: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut result = read().await;
    for _ in 1..READS {
        match &result {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                result = shardmill_store::reread(error, read()).await;
            }
            _ => break,
        }
    }
    result
}

impl Dataset {
    /// Fetches tokens and decodes them, on the compute threads if they are many, and does so again
    /// if they fail their checksum.
    pub async fn read(&self, tokens: Range<u64>) -> Result<Tokens> {
        self.read_into(tokens, Vec::new()).await
    }

    /// [`Self::read`], into the memory of ids that are no longer needed.
    #[doc(hidden)]
    pub async fn read_into(&self, tokens: Range<u64>, mut spare: Vec<u8>) -> Result<Tokens> {
        reread(|| {
            let (fetch, spare) = (self.fetch(tokens.clone()), std::mem::take(&mut spare));
            async move {
                let fetched = fetch.await?;
                if fetched.tokens() <= QUICK_TOKENS {
                    // No thread has to wake, and the frames are in this core's cache.
                    return fetched.decode_into(spare);
                }
                compute(move || fetched.decode_into(spare)).await
            }
        })
        .await
    }

    /// Fetches the frames that hold `tokens`: one read for each shard, after one of its index
    /// unless that page is cached.
    pub async fn fetch(&self, tokens: Range<u64>) -> Result<Fetched> {
        let parts = self.split("token", &self.0.token_starts, tokens)?;
        let pieces = stream::iter(parts).map(|(shard, tokens)| self.fetch_piece(shard, tokens));
        let pieces = pieces.buffered(SHARDS_IN_FLIGHT).try_collect().await?;
        Ok(Fetched { dataset: self.clone(), pieces })
    }

    /// Fetches frames that are to be held for a while, and does so again until they pass their
    /// checksums, as [`Self::read`] does.
    #[doc(hidden)]
    pub async fn fetch_checked(&self, tokens: Range<u64>) -> Result<Fetched> {
        reread(|| async {
            let mut fetched = self.fetch(tokens.clone()).await?;
            compute(move || fetched.check().map(|()| fetched)).await
        })
        .await
    }

    /// The full name of the shard that holds a token, for messages.
    #[doc(hidden)]
    pub fn url_of(&self, token: u64) -> Option<String> {
        let number = self.0.token_starts.partition_point(|&start| start <= token) - 1;
        self.manifest().shards.get(number).map(|shard| self.store().url(&shard.file.path))
    }

    async fn fetch_piece(&self, number: usize, tokens: Range<u64>) -> Result<Piece> {
        let (store, manifest) = (&**self.store(), self.manifest());
        let (shard, size) = (&manifest.shards[number], manifest.frame_tokens);
        let (first, end) = (tokens.start / size, tokens.end.div_ceil(size));
        let array = Geometry::of(shard, size).frame_offsets;
        let offsets = self.0.pages.entries(store, (number, shard), array, first..end + 1).await?;
        let least = (end - first) * frame::HEADER_BYTES as u64;
        let most = (end - first) * frame::max_bytes(size, manifest.token_width);
        let length = offsets[offsets.len() - 1].checked_sub(offsets[0]);
        let Some(length) = length.filter(|n| (least..=most).contains(n)) else {
            return Err(Error::damaged(store.url(&shard.file.path), "its frames are out of order"));
        };
        let frames = read_exact(store, &shard.file.path, offsets[0], length).await?;
        self.0.fetched[0].fetch_add(1, Relaxed);
        self.0.fetched[1].fetch_add(length, Relaxed);
        Ok(Piece { shard: number, tokens, frames })
    }

    /// The requests for tokens that it and its clones have made, and the bytes that came back.
    pub fn fetched(&self) -> (u64, u64) {
        (self.0.fetched[0].load(Relaxed), self.0.fetched[1].load(Relaxed))
    }
}

impl Fetched {
    /// How many stored bytes it holds.
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.frames.len() as u64).sum()
    }

    fn tokens(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.tokens.end - piece.tokens.start).sum()
    }

    fn check(&mut self) -> Result<()> {
        let manifest = self.dataset.manifest();
        for Piece { shard, tokens, frames } in &mut self.pieces {
            // A store's reply may be part of a far larger buffer.
            *frames = Bytes::copy_from_slice(frames);
            let (shard, size, mut data) =
                (&manifest.shards[*shard], manifest.frame_tokens, &frames[..]);
            for index in tokens.start / size..tokens.end.div_ceil(size) {
                Frame::parse(&mut data, shard.salt, index)
                    .map_err(|what| damaged_frame(&self.dataset, shard, index, &what))?;
            }
        }
        Ok(())
    }

    /// Checks and decodes the frames. After [`ErrorKind::Damaged`], a new fetch may do better.
    pub fn decode(&self) -> Result<Tokens> {
        self.decode_into(Vec::new())
    }

    fn decode_into(&self, mut ids: Vec<u8>) -> Result<Tokens> {
        let manifest = self.dataset.manifest();
        let (width, size) = (manifest.token_width, manifest.frame_tokens);
        ids.clear();
        ids.reserve_exact(self.tokens() as usize * width);
        let mut out = Tokens { ids, ..Tokens::new(width) };
        for Piece { shard: number, tokens, frames } in &self.pieces {
            let (shard, mut data) = (&manifest.shards[*number], &frames[..]);
            for index in tokens.start / size..tokens.end.div_ceil(size) {
                let damaged = |what: String| damaged_frame(&self.dataset, shard, index, &what);
                let frame = Frame::parse(&mut data, shard.salt, index).map_err(damaged)?;
                let start = index * size;
                let part = tokens.start.saturating_sub(start) as usize
                    ..(tokens.end - start).min(size) as usize;
                let started = frame.starts.partition_point(|&offset| offset <= part.start);
                let started = frame.documents_before.saturating_add(started as u64);
                if frame.tokens as u64 != size.min(shard.tokens - start)
                    || !(1..=shard.documents).contains(&started)
                {
                    return Err(damaged("its counts are not the manifest's".into()));
                }
                let at = out.len();
                if at == 0 {
                    out.first_document = self.dataset.0.document_starts[*number] + started - 1;
                }
                frame.append_ids(width, part.clone(), &mut out.ids).map_err(damaged)?;
                out.extend_marks(at, &frame.starts, &frame.flips, part);
            }
        }
        Ok(out)
    }
}

fn damaged_frame(dataset: &Dataset, shard: &Shard, index: u64, what: &str) -> Error {
    Error::damaged(dataset.store().url(&shard.file.path), format!("frame {index}: {what}"))
}
