//! Reading documents back in order, in the form that a writer takes.

use std::{ops::Range, sync::Arc};

use futures::{StreamExt, stream};
use shardmill_store::{Error, ErrorKind, Result, Store, block_on, spawn};

use crate::{Batch, Dataset, Manifest, Shard, TokenizerInfo};

/// A row group of the provenance file.
const WINDOW_DOCUMENTS: u64 = 1 << 14;
/// Small enough to stay in a core's cache from the read to the caller's last look.
const BATCH_TOKENS: u64 = 1 << 18;
const READS_IN_FLIGHT: usize = 8;

impl Dataset {
    /// Durable shards as a dataset of version 0, whether or not a commit names them.
    #[doc(hidden)]
    pub fn of_shards(
        store: Arc<dyn Store>,
        tokenizer: TokenizerInfo,
        frame_tokens: u64,
        shards: Vec<Shard>,
    ) -> Result<Self> {
        let manifest = Manifest::new(tokenizer, frame_tokens, shards, ().into());
        manifest.check().map_err(|what| Error::damaged(store.location(), what))?;
        Ok(Self::new(store, 0, manifest))
    }

    /// Gives `take` every document, with its mask and its origin, in order and in bounded memory.
    #[doc(hidden)]
    pub fn scan(&self, mut take: impl FnMut(Batch) -> Result<()>) -> Result<()> {
        let mut start = 0;
        for shard in self.0.document_starts.windows(2) {
            for first in (shard[0]..shard[1]).step_by(WINDOW_DOCUMENTS as usize) {
                let documents = first..shard[1].min(first + WINDOW_DOCUMENTS);
                start = self.scan_window(documents, start, &mut take)?;
            }
        }
        Ok(())
    }

    /// `documents` begin at token `start`. Returns the token at which they end.
    fn scan_window(
        &self,
        documents: Range<u64>,
        mut start: u64,
        take: &mut dyn FnMut(Batch) -> Result<()>,
    ) -> Result<u64> {
        let mut origins = self.provenance(documents.clone())?.into_iter();
        let (ends, mut ranges) = (block_on(self.document_ends(documents))?, Vec::new());
        let mut rest = &ends[..];
        while !rest.is_empty() {
            let count = rest.partition_point(|end| *end <= start + BATCH_TOKENS).max(1);
            ranges.push((start..rest[count - 1], count));
            (start, rest) = (rest[count - 1], &rest[count..]);
        }
        let read = |(tokens, count)| {
            let dataset = self.clone();
            spawn(async move { dataset.read(tokens).await.map(|tokens| (tokens, count)) })
        };
        let mut reads = stream::iter(ranges).map(read).buffered(READS_IN_FLIGHT);
        while let Some(read) = block_on(async { Ok(reads.next().await) })? {
            let (tokens, count) =
                read.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))??;
            if tokens.starts.len() != count || tokens.starts[0] != 0 {
                let what = "its frames and its index disagree on its documents";
                return Err(Error::damaged(self.store().location(), what));
            }
            take(Batch::of_tokens(self.manifest().tokenizer.vocab_size, tokens, &mut origins))?;
        }
        Ok(start)
    }
}
