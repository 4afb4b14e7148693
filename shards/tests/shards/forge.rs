//! Shards put together as `docs/format-dataset.md` says, without the crate's writer.

use std::sync::Arc;

use shardmill_shards::{Dataset, Manifest};
use shardmill_store::{
    Result, Store, block_on, checksum,
    log::{Action, Commit, Log},
    put,
    sealed::Sealed,
};

#[derive(Clone, Default)]
pub struct Frame {
    pub documents_before: u64,
    pub tokens: u32,
    pub codec: u32,
    pub payload: Vec<u8>,
    pub starts: Vec<u16>,
    pub flips: Vec<u16>,
}

impl Frame {
    pub fn plain(documents_before: u64, ids: &[u16], starts: &[u16], flips: &[u16]) -> Self {
        let payload = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        let (tokens, starts, flips) = (ids.len() as u32, starts.into(), flips.into());
        Self { documents_before, tokens, codec: 0, payload, starts, flips }
    }

    pub fn bytes(&self, salt: u64, number: u64) -> Vec<u8> {
        let mut body = self.documents_before.to_le_bytes().to_vec();
        body.extend(self.tokens.to_le_bytes());
        body.extend((self.payload.len() as u32).to_le_bytes());
        body.extend((self.starts.len() as u16).to_le_bytes());
        body.extend((self.flips.len() as u16).to_le_bytes());
        body.extend(self.codec.to_le_bytes());
        body.extend(&self.payload);
        body.extend(self.starts.iter().chain(&self.flips).flat_map(|mark| mark.to_le_bytes()));
        [&checksum(salt + number, &body).to_le_bytes()[..], &body].concat()
    }
}

pub fn header(salt: u64) -> Vec<u8> {
    [*b"SHRDMILL", 1u64.to_le_bytes(), salt.to_le_bytes()].concat()
}

/// Both indexes, for a shard whose frames end at byte `at`.
pub fn indexes(salt: u64, at: u64, document_ends: &[u64], frame_offsets: &[u64]) -> Vec<u8> {
    let mut out = Vec::new();
    for page in document_ends.chunks(256).chain(frame_offsets.chunks(256)) {
        let entries: Vec<u8> = page.iter().flat_map(|entry| entry.to_le_bytes()).collect();
        let sum = checksum(!(salt + at + out.len() as u64), &entries);
        out.extend(entries.into_iter().chain(sum.to_le_bytes()));
    }
    out
}

/// A whole shard. `bend` may change its frame offsets.
pub fn shard(salt: u64, frames: &[Frame], ends: &[u64], bend: fn(&mut [u64])) -> Vec<u8> {
    let mut out = header(salt);
    let mut offsets = vec![out.len() as u64];
    for (frame, number) in frames.iter().zip(0..) {
        out.extend(frame.bytes(salt, number));
        offsets.push(out.len() as u64);
    }
    bend(&mut offsets);
    out.extend(indexes(salt, out.len() as u64, ends, &offsets));
    out
}

/// Commits a manifest as the next version of the dataset in `store`, and opens that.
pub fn publish(store: &Arc<dyn Store>, manifest: &Manifest) -> Result<Dataset> {
    publish_bytes(store, manifest.seal().unwrap().to_vec())
}

pub fn publish_bytes(store: &Arc<dyn Store>, manifest: Vec<u8>) -> Result<Dataset> {
    block_on(async {
        let mut log = Log::open(Arc::clone(store)).await?;
        let last = log.state().commits.last().unwrap().commit.clone();
        let (id, counter) = (format!("forged{}", last.counter), last.counter + 1);
        let root = put(&**store, &format!("data/{id}/manifest.json"), manifest.into()).await?;
        let commit = Commit { id, counter, root, files: Vec::new(), ..last };
        log.append(|_| Ok(Some(Action::Commit(Box::new(commit.clone()))))).await
    })
    .unwrap();
    Dataset::open_in(Arc::clone(store), None)
}
