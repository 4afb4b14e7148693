//! One version of a dataset, open for reading.

use std::{
    num::NonZero,
    ops::Range,
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardmill_store::{
    DiskCache, Error, ErrorKind, Result, Store, block_on, get,
    log::{Kind, Log},
    sealed::{MAX_BYTES, Sealed},
};

use crate::{
    Manifest, Origin, Shard, Tokens,
    index::{Geometry, Pages},
    provenance,
    read::reread,
    text::Decoder,
};

/// A dataset's versions are the commits of this run.
pub(crate) const RUN: &str = "main";
/// What [`Dataset::documents`] reads at once.
const READ_DOCUMENTS: u64 = 4096;
const READ_TOKENS: u64 = 1 << 20;

/// One version of a dataset. Clones share its caches.
#[derive(Clone)]
pub struct Dataset(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    store: Arc<dyn Store>,
    version: u64,
    manifest: Manifest,
    /// The tokens before each shard, and then all of them.
    pub token_starts: Vec<u64>,
    /// The documents before each shard, and then all of them.
    pub document_starts: Vec<u64>,
    pub pages: Pages,
    /// The requests for frames so far, and the bytes that they returned.
    pub fetched: [AtomicU64; 2],
    /// The provenance file read last, and its shard.
    provenance: Mutex<Option<(usize, Bytes)>>,
    tokenizer: OnceLock<Decoder>,
}

impl Dataset {
    /// Opens the latest version at a path or URL. No shard is touched.
    pub fn open(location: &str) -> Result<Self> {
        Self::open_in(shardmill_store::open(location)?, None)
    }

    /// Opens a version, or the latest, in a store.
    pub fn open_in(store: Arc<dyn Store>, version: Option<u64>) -> Result<Self> {
        block_on(Self::load(store, version))
    }

    /// [`Self::open_in`], for opening many datasets at once.
    pub async fn load(store: Arc<dyn Store>, version: Option<u64>) -> Result<Self> {
        let location = store.location();
        let is_the_file = |error: &Error| {
            error.to_string().ends_with(&format!(": {location} is a file, not a folder"))
        };
        let log = Log::open(Arc::clone(&store)).await.map_err(|error| match error.kind() {
            ErrorKind::Invalid if is_the_file(&error) => Error::invalid(format!(
                "{location} is a file, and a dataset is a folder; `shardmill ingest` makes one"
            )),
            _ => error,
        })?;
        let state = log.state();
        let mut versions = state.live(RUN).filter(|record| record.commit.kind == Kind::Dataset);
        let found = versions.rfind(|record| version.is_none_or(|v| v == record.commit.counter));
        if version.is_none() || found.is_none() {
            state.readable_after(found.map_or(0, |record| record.number))?;
        }
        let Some(commit) = found.map(|record| &record.commit) else {
            let checkpoints = state.commits.iter().any(|r| r.commit.kind == Kind::Checkpoint);
            let message = match version {
                _ if checkpoints => format!("{location} holds checkpoints, not a dataset"),
                Some(version) => {
                    format!("there is no version {version} of a dataset at {location}")
                }
                None => format!("there is no dataset at {location}; `shardmill ingest` makes one"),
            };
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let url = store.url(&commit.root.path);
        if commit.root.size > MAX_BYTES {
            return Err(Error::damaged(url, "it is too large for a manifest"));
        }
        let manifest = Manifest::unseal(&reread(|| get(&*store, &commit.root)).await?, &url)?;
        manifest.check().map_err(|what| Error::damaged(&url, what))?;
        if manifest.shards.is_empty() {
            return Err(Error::damaged(url, "it has no documents"));
        }
        Ok(Self::new(store, commit.counter, manifest))
    }

    pub(crate) fn new(store: Arc<dyn Store>, version: u64, manifest: Manifest) -> Self {
        let starts = |of: fn(&Shard) -> u64| {
            let mut starts = vec![0];
            manifest.shards.iter().for_each(|s| starts.push(starts[starts.len() - 1] + of(s)));
            starts
        };
        Self(Arc::new(Inner {
            token_starts: starts(|shard| shard.tokens),
            document_starts: starts(|shard| shard.documents),
            store,
            version,
            manifest,
            pages: Pages::default(),
            fetched: <_>::default(),
            provenance: Mutex::default(),
            tokenizer: OnceLock::new(),
        }))
    }

    /// The same dataset, whose shards are read through a disk cache.
    pub async fn cached(&self, cache: &DiskCache) -> Self {
        let files: Vec<_> = self.manifest().shards.iter().map(|shard| &shard.file).collect();
        let store = cache.wrap(Arc::clone(self.store()), &files).await;
        Self::new(store, self.version(), self.manifest().clone())
    }

    /// Where it is stored.
    pub fn store(&self) -> &Arc<dyn Store> {
        &self.0.store
    }

    /// Its version, from 1.
    pub fn version(&self) -> u64 {
        self.0.version
    }

    /// Its counts, its tokenizer and its shards.
    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    /// Cuts a range of tokens or documents into one range within each shard that it meets.
    pub(crate) fn split(
        &self,
        unit: &str,
        starts: &[u64],
        range: Range<u64>,
    ) -> Result<Vec<(usize, Range<u64>)>> {
        let total = starts[starts.len() - 1];
        if range.end > total || range.start > total {
            let (location, asked) = (self.store().location(), range.start.max(total));
            return Err(Error::invalid(format!(
                "there is no {unit} {asked} in {location}, which has {total}, numbered from 0"
            )));
        }
        let first = starts.partition_point(|&start| start <= range.start) - 1;
        let within = |shard: usize| {
            let (start, end) = (starts[shard], starts[shard + 1]);
            (shard, range.start.max(start) - start..range.end.clamp(start, end) - start)
        };
        Ok((first..starts.len() - 1).map(within).take_while(|(_, part)| !part.is_empty()).collect())
    }

    /// For each of `documents`, the number of the dataset's tokens up to its end.
    pub async fn document_ends(&self, documents: Range<u64>) -> Result<Vec<u64>> {
        let (store, mut ends) = (&**self.store(), Vec::new());
        for (number, part) in self.split("document", &self.0.document_starts, documents)? {
            let shard = &self.manifest().shards[number];
            let array = Geometry::of(shard, self.manifest().frame_tokens).document_ends;
            let read = || self.0.pages.entries(store, (number, shard), array, part.clone());
            let found = reread(read).await?;
            // Each document has a token, and the last one ends with the shard.
            let (last, later) = (found[found.len() - 1], shard.documents - part.end);
            let inside = found[0] > part.start
                && last <= shard.tokens - later
                && (later > 0 || last == shard.tokens);
            if !inside || !found.is_sorted_by(|a, b| a < b) {
                let url = store.url(&shard.file.path);
                return Err(Error::damaged(url, "its documents are out of order"));
            }
            ends.extend(found.iter().map(|end| self.0.token_starts[number] + end));
        }
        Ok(ends)
    }

    /// The tokens of a document, end token included.
    pub fn document(&self, number: u64) -> Result<Tokens> {
        Ok(self.documents(number, NonZero::<u64>::MIN)?.swap_remove(0))
    }

    /// Documents from `first` on, as many as suit one read: at least one, and at most `limit`.
    pub fn documents(&self, first: u64, limit: NonZero<u64>) -> Result<Vec<Tokens>> {
        self.split("document", &self.0.document_starts, first..first.saturating_add(1))?;
        let end = self.manifest().documents.min(first + limit.get().min(READ_DOCUMENTS));
        block_on(async {
            let mut ends = self.document_ends(first.saturating_sub(1)..end).await?;
            let start = if first == 0 { 0 } else { ends.remove(0) };
            ends.truncate(ends.partition_point(|end| end - start <= READ_TOKENS).max(1));
            let all = self.read(start..ends[ends.len() - 1]).await?;
            let mut at = 0;
            let cut = |(end, number): (&u64, u64)| {
                let mut document = Tokens { first_document: number, ..Tokens::new(all.width) };
                let end = (end - start) as usize;
                document.extend(&all, std::mem::replace(&mut at, end)..end);
                document
            };
            Ok(ends.iter().zip(first..).map(cut).collect())
        })
    }

    /// Where each of `documents` came from.
    pub fn provenance(&self, documents: Range<u64>) -> Result<Vec<Origin>> {
        let mut origins = Vec::new();
        for (number, part) in self.split("document", &self.0.document_starts, documents)? {
            let file = &self.manifest().shards[number].provenance;
            let held = self.0.provenance.lock().clone().filter(|(shard, _)| *shard == number);
            // Parquet has no checksums of its own, so the whole file is read for its hash.
            let data = match held {
                Some((_, data)) => data,
                None => block_on(reread(|| get(&**self.store(), file)))?,
            };
            *self.0.provenance.lock() = Some((number, data.clone()));
            provenance::read(data, part, &mut origins)
                .map_err(|error| Error::damaged(self.store().url(&file.path), error))?;
        }
        Ok(origins)
    }

    /// One of the tokenizer's files, such as `tokenizer.json`.
    pub fn tokenizer_file(&self, name: &str) -> Result<Bytes> {
        let Some(file) = self.manifest().tokenizer.files.get(name) else {
            let message = format!("{} was stored without a {name}", self.store().location());
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        block_on(reread(|| get(&**self.store(), file)))
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer()?.decode(ids).map_err(|error| self.tokenizer_failed(&error))
    }

    fn tokenizer(&self) -> Result<&Decoder> {
        if let Some(tokenizer) = self.0.tokenizer.get() {
            return Ok(tokenizer);
        }
        let declared = &self.manifest().tokenizer.added_tokens;
        let tokenizer = Decoder::load(&self.tokenizer_file("tokenizer.json")?, declared);
        let tokenizer = tokenizer.map_err(|error| self.tokenizer_failed(&error))?;
        Ok(self.0.tokenizer.get_or_init(|| tokenizer))
    }

    fn tokenizer_failed(&self, error: &tokenizers::Error) -> Error {
        Error::invalid(format!("the tokenizer of {} failed: {error}", self.store().location()))
    }
}
