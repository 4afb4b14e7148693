//! Shards written one after another. Several series may be written apart and committed together.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use shardmill_store::{Error, Result, Store, block_on};

use super::{
    Layout,
    shard::{self, ShardWriter},
};
use crate::{Batch, Shard, TokenizerInfo, frame};

const REQUESTS_IN_FLIGHT: usize = 16;

/// Writes shards in bounded memory. One that is dropped before [`Series::finish`] removes its
/// files.
pub struct Series {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) folder: String,
    vocab_size: u64,
    width: usize,
    layout: Layout,
    fields: Vec<String>,
    shards: Vec<Shard>,
    open: Option<ShardWriter>,
    /// The files that may exist, and that no commit can be naming.
    pub(crate) written: Vec<String>,
    /// After a failed write, documents are missing for good.
    failure: Option<Error>,
}

impl Series {
    /// Starts a series in a folder that nobody else writes to. No storage is touched yet.
    pub fn new(
        store: Arc<dyn Store>,
        folder: String,
        tokenizer: &TokenizerInfo,
        layout: Layout,
    ) -> Result<Self> {
        if !(1..=frame::MAX_TOKENS).contains(&layout.frame_tokens) {
            return Err(Error::invalid(format!("a frame holds 1 to {} tokens", frame::MAX_TOKENS)));
        }
        Ok(Self {
            store,
            folder,
            vocab_size: tokenizer.vocab_size,
            width: tokenizer.width(),
            layout,
            fields: Vec::new(),
            shards: Vec::new(),
            open: None,
            written: Vec::new(),
            failure: None,
        })
    }

    /// The same series, which stores these of each origin's fields.
    #[must_use]
    pub fn with_fields(mut self, names: &[String]) -> Self {
        self.fields = names.to_vec();
        self
    }

    /// Appends documents, waiting only while too many frames are under way.
    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        self.write_some(batch, |_| true)
    }

    /// Appends the documents whose places in the batch are `wanted`.
    pub fn write_some(&mut self, batch: &Batch, wanted: impl Fn(usize) -> bool) -> Result<()> {
        if batch.vocab_size != self.vocab_size {
            return Err(Error::invalid("the batch was made for another tokenizer"));
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        block_on(self.append(batch, wanted)).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Makes the shards durable. Their files are the caller's from now on.
    pub fn finish(mut self) -> Result<Vec<Shard>> {
        let shards = self.take_shards()?;
        self.written.clear();
        Ok(shards)
    }

    pub(crate) fn take_shards(&mut self) -> Result<Vec<Shard>> {
        self.failure.take().map_or(Ok(()), Err)?;
        block_on(self.end_shard())?;
        Ok(std::mem::take(&mut self.shards))
    }

    async fn append(&mut self, batch: &Batch, wanted: impl Fn(usize) -> bool) -> Result<()> {
        for (_, document) in batch.documents.iter().enumerate().filter(|(place, _)| wanted(*place))
        {
            let shard = match &mut self.open {
                Some(shard) => shard,
                None => {
                    let paths = shard::paths(&self.folder, self.shards.len());
                    self.written.extend(paths.clone());
                    let shard = ShardWriter::open(
                        &*self.store,
                        &paths,
                        self.width,
                        self.layout,
                        &self.fields,
                    );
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
}

impl Drop for Series {
    fn drop(&mut self) {
        self.open = None;
        let deletes = stream::iter(&self.written).map(|path| self.store.delete(path));
        if let Err(error) = block_on(deletes.buffered(REQUESTS_IN_FLIGHT).try_collect::<()>()) {
            log::warn!("{} is left over, and can go: {error}", self.store.url(&self.folder));
        }
    }
}
