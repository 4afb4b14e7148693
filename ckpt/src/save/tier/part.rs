//! The record that makes a rank's part of a save whole on the local disk. No I/O.
//!
//! It is in postcard's wire format, so a change to these fields needs a new [`PART`] name.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use shardmill_store::{ALIGN, Bytes, Error, Hash, Result, Store, check_path};

use crate::{
    DatasetRef, Header, Parent, Region,
    description::Attempt,
    save::{
        chunk::{Body, Copied, Incoming, Spot},
        notes::decode_note,
        plan::{Chunk, Plan, Slot},
        snapshot::CHUNK_BYTES,
        writer::Job,
    },
    tiling::MAX_TILE_BYTES,
};

pub(super) const PART: &str = "part-v1";
/// The upload can start on a file once it is finished, so they are small.
pub(super) const CHUNKS_TO_A_FILE: usize = 4;

/// What the ranks of a restart tell each other of a part.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Label {
    pub job: String,
    pub counter: u64,
    pub step: u64,
    pub rank: usize,
    pub ranks: usize,
    pub milestone: bool,
    /// Of the call of `save`, in seconds since 1970.
    pub time: u64,
    /// The job that had made the run's last claim. Only rank 0 knows.
    pub last_claim: String,
    /// The checkpoint that the job had loaded, if it had committed none since.
    pub loaded: Option<Parent>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub label: Label,
    headers: Vec<Header>,
    chunks: Vec<Vec<Tile>>,
    values: Vec<(String, String)>,
    datasets: Vec<DatasetRef>,
    /// JSON text.
    metadata: String,
    files: BTreeMap<String, Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct Tile {
    header: usize,
    region: Region,
    /// In its chunk.
    bytes: Range<usize>,
    hash: Hash,
}

pub(super) fn file_of(folder: &str, chunk: usize) -> String {
    format!("{folder}/{:05}.tiles", chunk / CHUNKS_TO_A_FILE)
}

impl Part {
    /// `hashes` are those of each chunk's tiles.
    pub(super) fn new(label: Label, job: &Job, hashes: Vec<Vec<Hash>>) -> Self {
        let tiles = |(chunk, hashes): (&Chunk, Vec<Hash>)| {
            let tile = |(slot, hash): (&Slot, Hash)| Tile {
                header: slot.source,
                region: slot.region.clone(),
                bytes: slot.bytes.clone(),
                hash,
            };
            chunk.slots.iter().zip(hashes).map(tile).collect()
        };
        let files = job.files.iter().filter(|_| label.rank == 0);
        Self {
            headers: job.plan.signature.tensors.iter().map(|t| t.layout.header.clone()).collect(),
            chunks: job.plan.chunks.iter().zip(hashes).map(tiles).collect(),
            values: job.values.clone(),
            datasets: job.datasets.clone(),
            metadata: serde_json::Value::from(job.metadata.clone()).to_string(),
            files: files.map(|(name, data)| (name.clone(), data.to_vec())).collect(),
            label,
        }
    }

    pub(super) fn parse(data: &[u8], url: &str) -> Result<Self> {
        let damaged = || Error::damaged(url, "it fails its checksum, or is out of bounds");
        decode_note(data).filter(Self::is_sound).ok_or_else(damaged)
    }

    fn is_sound(&self) -> bool {
        let sound = |Tile { header, region, bytes, .. }: &Tile| {
            self.headers.get(*header).is_some_and(|header| {
                region.fits(&header.shape)
                    && region.volume() * u64::from(header.dtype.size) == bytes.len() as u64
                    && (1..=MAX_TILE_BYTES).contains(&(bytes.len() as u64))
                    && bytes.end <= CHUNK_BYTES
            })
        };
        let in_order = |tiles: &Vec<Tile>| tiles.is_sorted_by(|a, b| a.bytes.end <= b.bytes.start);
        self.label.rank < self.label.ranks
            && self.label.job.chars().all(|c| c.is_ascii_alphanumeric())
            && self.files.keys().all(|name| check_path(name).is_ok())
            && self.headers.iter().all(|header| header.check().is_ok())
            && self.chunks.iter().all(|tiles| tiles.iter().all(sound) && in_order(tiles))
    }

    /// Each chunk's number, its start in its file, and its tiles.
    fn placed(&self) -> impl Iterator<Item = (usize, usize, &Vec<Tile>)> {
        let mut end = 0;
        self.chunks.iter().enumerate().map(move |(number, tiles)| {
            let start = if number.is_multiple_of(CHUNKS_TO_A_FILE) { 0 } else { end };
            end = start + tiles.last().map_or(0, |tile| tile.bytes.end.next_multiple_of(ALIGN));
            (number, start, tiles)
        })
    }

    /// Each tile's hash, its chunk's number, and its bytes in that chunk's file.
    pub(super) fn tiles(&self) -> impl Iterator<Item = (Hash, usize, Range<usize>)> {
        self.placed().flat_map(|(number, at, tiles)| {
            tiles.iter().map(move |t| (t.hash, number, at + t.bytes.start..at + t.bytes.end))
        })
    }

    /// The part in `folder`, as a save of `attempt` that has been copied already.
    pub(super) fn job(
        &self,
        attempt: Attempt,
        disk: &Arc<dyn Store>,
        folder: &str,
    ) -> (Job, Vec<Incoming>) {
        let slot = |Tile { header, region, bytes, .. }: &Tile| Slot {
            source: *header,
            part: 0,
            region: region.clone(),
            bytes: bytes.clone(),
        };
        let chunk =
            |tiles: &Vec<Tile>| Chunk { slots: tiles.iter().map(slot).collect(), later: false };
        let plan = Plan::of_chunks(self.headers.clone(), self.chunks.iter().map(chunk).collect());
        let incoming = self.placed().map(|(number, offset, tiles)| {
            let (disk, path) = (Arc::clone(disk), file_of(folder, number));
            let body = Body::Spooled(Spot { disk, path, offset: offset as u64 });
            let hashes = tiles.iter().map(|tile| tile.hash).collect();
            std::future::ready(Ok(Copied { body, hashes })).boxed()
        });
        let files = self.files.iter();
        let job = Job {
            attempt,
            plan: Arc::new(plan),
            values: self.values.clone(),
            datasets: self.datasets.clone(),
            metadata: serde_json::from_str(&self.metadata).unwrap_or_default(),
            files: files.map(|(name, data)| (name.clone(), Bytes::copy_from_slice(data))).collect(),
            time: Some(self.label.time),
            follows: None,
        };
        (job, incoming.collect())
    }
}
