//! Writing a dataset: shards under a folder of the attempt's own, and then one commit.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use shardmill_store::{
    Error, ErrorKind, Result, Store, block_on,
    log::{Action, Commit, Kind, Log, State},
    put,
    sealed::Sealed,
    unique_id,
};

use crate::{
    Batch, Codec, Dataset, Manifest, Shard, TokenizerInfo,
    dataset::RUN,
    frame,
    shard::{self, ShardWriter},
};

const REQUESTS_IN_FLIGHT: usize = 16;

/// How tokens are stored. None of this changes the content hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Of the frames.
    pub codec: Codec,
    /// A shard ends with the document that takes it to this many tokens.
    pub shard_tokens: u64,
    /// The tokens in a frame, up to 32,768.
    pub frame_tokens: u64,
}

impl Default for Layout {
    fn default() -> Self {
        Self { codec: Codec::Zstd, shard_tokens: 1 << 28, frame_tokens: 1 << 13 }
    }
}

/// Writes a new dataset in bounded memory. Nothing is visible before [`Writer::commit`], and a
/// writer that is dropped before then removes its files.
pub struct Writer {
    store: Arc<dyn Store>,
    log: Log,
    id: String,
    tokenizer: TokenizerInfo,
    tokenizer_files: Vec<(String, Bytes)>,
    layout: Layout,
    shards: Vec<Shard>,
    open: Option<ShardWriter>,
    /// The files that may exist, and that no commit can be naming.
    written: Vec<String>,
    /// After a failed write, documents are missing for good.
    failure: Option<Error>,
}

impl Writer {
    /// Starts a dataset in a store that has no commit yet. `tokenizer_files` are (name, bytes).
    pub fn create(
        store: Arc<dyn Store>,
        tokenizer: TokenizerInfo,
        tokenizer_files: Vec<(String, Bytes)>,
        layout: Layout,
    ) -> Result<Self> {
        if !(1..=frame::MAX_TOKENS).contains(&layout.frame_tokens) {
            return Err(Error::invalid(format!("a frame holds 1 to {} tokens", frame::MAX_TOKENS)));
        }
        let log = block_on(Log::open(Arc::clone(&store)))?;
        check_vacant(log.state(), store.location())?;
        Ok(Self {
            store,
            log,
            id: unique_id(),
            tokenizer,
            tokenizer_files,
            layout,
            shards: Vec::new(),
            open: None,
            written: Vec::new(),
            failure: None,
        })
    }

    /// An empty batch for this writer.
    pub fn batch(&self) -> Batch {
        Batch::new(&self.tokenizer)
    }

    /// Appends documents, waiting only while too many frames are under way.
    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        if batch.vocab_size != self.tokenizer.vocab_size {
            return Err(Error::invalid("the batch was made for another tokenizer"));
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        block_on(self.append(batch)).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Makes the dataset durable and visible, with `ingest` as the account of how it was made.
    pub fn commit(mut self, ingest: serde_json::Value) -> Result<Dataset> {
        self.failure.take().map_or(Ok(()), Err)?;
        let (manifest, commit) = block_on(self.describe(ingest))?;
        let (location, mut proposed, mut refused) = (self.store.location(), false, false);
        let result = block_on(self.log.append(|state| {
            refused = !state.commits.is_empty() && state.find(&commit.id).is_none();
            check_vacant(state, location)?;
            proposed = true;
            Ok(Some(Action::Commit(Box::new(commit.clone()))))
        }));
        // An entry whose writing failed may still have taken effect, and needs its files then.
        if proposed && !refused {
            self.written.clear();
        }
        result.map(|()| Dataset::new(Arc::clone(&self.store), commit.counter, manifest))
    }

    fn folder(&self) -> String {
        format!("data/{}", self.id)
    }

    async fn append(&mut self, batch: &Batch) -> Result<()> {
        for document in &batch.documents {
            let shard = match &mut self.open {
                Some(shard) => shard,
                None => {
                    let paths = shard::paths(&self.folder(), self.shards.len());
                    self.written.extend(paths.clone());
                    let width = self.tokenizer.width();
                    let shard = ShardWriter::open(&*self.store, &paths, width, self.layout);
                    self.open.insert(shard.await?)
                }
            };
            shard.push(document, &batch.tokens).await?;
            if shard.is_full() {
                self.end_shard().await?;
            }
        }
        Ok(())
    }

    async fn end_shard(&mut self) -> Result<()> {
        if let Some(shard) = self.open.take() {
            self.shards.push(shard.finish().await?);
        }
        Ok(())
    }

    /// Writes all that is left but the log's entry.
    async fn describe(&mut self, ingest: serde_json::Value) -> Result<(Manifest, Commit)> {
        self.end_shard().await?;
        if self.shards.is_empty() {
            return Err(Error::invalid("a dataset needs at least one document"));
        }
        let (folder, mut tokenizer) = (self.folder(), self.tokenizer.clone());
        for (name, data) in std::mem::take(&mut self.tokenizer_files) {
            let path = format!("{folder}/tokenizer/{name}");
            self.written.push(path.clone());
            tokenizer.files.insert(name, put(&*self.store, &path, data).await?);
        }
        let shards = std::mem::take(&mut self.shards);
        let manifest = Manifest::new(tokenizer, self.layout.frame_tokens, shards, ingest);
        let path = format!("{folder}/manifest.json");
        self.written.push(path.clone());
        let commit = Commit {
            id: self.id.clone(),
            kind: Kind::Dataset,
            run: RUN.into(),
            generation: 0,
            counter: 1,
            step: None,
            rewinds_to: None,
            root: put(&*self.store, &path, manifest.seal()?).await?,
            files: manifest.files().cloned().collect(),
            reused: Vec::new(),
        };
        Ok((manifest, commit))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.open = None;
        let deletes = stream::iter(&self.written).map(|path| self.store.delete(path));
        if let Err(error) = block_on(deletes.buffered(REQUESTS_IN_FLIGHT).try_collect::<()>()) {
            log::warn!("{} is left over, and can go: {error}", self.store.url(&self.folder()));
        }
    }
}

fn check_vacant(state: &State, location: &str) -> Result<()> {
    state.readable_after(0)?;
    let held = match state.commits.last().map(|record| record.commit.kind) {
        Some(Kind::Dataset) => "another dataset",
        None if state.entries == 0 => return Ok(()),
        _ => "checkpoints",
    };
    let message = format!("{location} already holds {held}; choose another place, or delete it");
    Err(Error::new(ErrorKind::Exists, message))
}
