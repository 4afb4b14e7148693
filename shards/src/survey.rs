//! What a dataset holds: its tokens by source, and the lengths of its documents.

use std::{collections::BTreeMap, ops::Range};

use serde::Serialize;
use shardmill_store::{Result, block_on};

use crate::Dataset;

/// A survey that need not be exact reads about this many documents' entries, or shards.
const SAMPLE_DOCUMENTS: u64 = 1 << 23;
const SAMPLE_SHARDS: u64 = 64;
const DOCUMENTS_AT_ONCE: u64 = 1 << 16;
const SOURCES_SHOWN: usize = 20;
/// Beyond this many files, the count goes on by folder.
const SOURCES_HELD: usize = 1 << 16;

/// Counts over a dataset, or over evenly spaced shards of it and then scaled to the whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// How many shards were read.
    pub shards_read: usize,
    /// Input files, or their folders if there are many. The largest come first, and the smallest
    /// may be joined in a last one that has no name.
    pub sources: Vec<Group<Option<String>>>,
    /// Each is named by its least length, a power of two, and ends before twice that.
    pub lengths: Vec<Group<u64>>,
}

/// Some of a dataset's documents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Group<K> {
    /// What they have in common.
    pub key: K,
    /// How many they are.
    pub documents: u64,
    /// In all of them.
    pub tokens: u64,
}

/// Documents and tokens.
type Tally = [u64; 2];

impl Dataset {
    /// Reads the document index and the provenance of each shard, or, unless `exact`, of only
    /// some shards of a large dataset.
    pub fn survey(&self, exact: bool) -> Result<Survey> {
        let manifest = self.manifest();
        let shards = manifest.shards.len() as u64;
        let wanted =
            (SAMPLE_DOCUMENTS * shards / manifest.documents.max(1)).clamp(1, SAMPLE_SHARDS);
        let read = if exact { shards } else { wanted.min(shards) };
        let (mut sources, mut lengths) = (BTreeMap::new(), [Tally::default(); 64]);
        for shard in (0..read).map(|n| ((2 * n + 1) * shards / (2 * read)) as usize) {
            let (starts, mut at) = (&self.0.document_starts, self.0.token_starts[shard]);
            for documents in chunks(starts[shard]..starts[shard + 1]) {
                let ends = block_on(self.document_ends(documents.clone()))?;
                for (end, origin) in ends.into_iter().zip(self.provenance(documents)?) {
                    let length = end.saturating_sub(std::mem::replace(&mut at, end));
                    add(&mut lengths[length.max(1).ilog2() as usize], [1, length]);
                    add(sources.entry(origin.file.to_string()).or_default(), [1, length]);
                }
                while sources.len() > SOURCES_HELD {
                    sources = by_folder(&sources);
                }
            }
        }
        let mut seen = Tally::default();
        lengths.iter().for_each(|tally| add(&mut seen, *tally));
        let scale = |[documents, tokens]: Tally| {
            let of = |part, seen: u64, all| u128::from(part) * u128::from(all) / u128::from(seen);
            [
                of(documents, seen[0].max(1), manifest.documents) as u64,
                of(tokens, seen[1].max(1), manifest.tokens) as u64,
            ]
        };
        let lengths = (0..).zip(lengths).filter(|(_, tally)| tally[0] > 0);
        Ok(Survey {
            shards_read: read as usize,
            sources: largest(sources).map(|(name, tally)| Group::new(name, scale(tally))).collect(),
            lengths: lengths.map(|(bits, tally)| Group::new(1 << bits, scale(tally))).collect(),
        })
    }
}

impl<K> Group<K> {
    fn new(key: K, [documents, tokens]: Tally) -> Self {
        Self { key, documents, tokens }
    }
}

fn chunks(all: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let starts = all.clone().step_by(DOCUMENTS_AT_ONCE as usize);
    starts.map(move |start| start..all.end.min(start + DOCUMENTS_AT_ONCE))
}

fn add(sum: &mut Tally, more: Tally) {
    *sum = [sum[0] + more[0], sum[1] + more[1]];
}

/// Joins the deepest names into their folders.
fn by_folder(sources: &BTreeMap<String, Tally>) -> BTreeMap<String, Tally> {
    let depth = |name: &str| name.trim_end_matches('/').matches('/').count();
    let deepest = sources.keys().map(|name| depth(name)).max();
    let mut folders = BTreeMap::new();
    for (name, tally) in sources {
        let folder = match name.trim_end_matches('/').rfind('/') {
            _ if Some(depth(name)) != deepest => name,
            Some(slash) => &name[..=slash],
            None => ".",
        };
        add(folders.entry(folder.into()).or_default(), *tally);
    }
    folders
}

fn largest(mut sources: BTreeMap<String, Tally>) -> impl Iterator<Item = (Option<String>, Tally)> {
    while sources.len() > SOURCES_SHOWN {
        match by_folder(&sources) {
            folders if folders.len() > 1 => sources = folders,
            _ => break,
        }
    }
    let mut sources: Vec<_> = sources.into_iter().map(|(name, sum)| (Some(name), sum)).collect();
    sources.sort_by_key(|(_, [_, tokens])| std::cmp::Reverse(*tokens));
    if sources.len() > SOURCES_SHOWN {
        let mut rest = Tally::default();
        sources.drain(SOURCES_SHOWN - 1..).for_each(|(_, tally)| add(&mut rest, tally));
        sources.push((None, rest));
    }
    sources.into_iter()
}
