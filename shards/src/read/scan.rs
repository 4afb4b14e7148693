//! Reading documents back in order, in the form that a writer takes.

use std::{ops::Range, sync::Arc};

use futures::{StreamExt, stream};
use shardmill_store::{Error, ErrorKind, Result, block_on, spawn};

use super::Reader;
use crate::Batch;

/// A row group of the provenance file.
const WINDOW_DOCUMENTS: u64 = 1 << 14;
/// Kept fields may be large, so a window has fewer documents if their stored origins exceed this.
const WINDOW_BYTES: u64 = 2 << 20;
/// Small enough to stay in a core's cache from the read to the caller's last look.
const BATCH_TOKENS: u64 = 1 << 18;
const READS_IN_FLIGHT: usize = 8;

/// Gives `take` every document, with its mask and its origin, in order and in bounded memory.
pub(crate) fn documents(
    reader: &Arc<Reader>,
    take: &mut dyn FnMut(Batch) -> Result<()>,
) -> Result<()> {
    let mut start = 0;
    for (shard, bounds) in reader.manifest.shards.iter().zip(reader.document_starts.windows(2)) {
        let windows = shard.provenance.size.div_ceil(WINDOW_BYTES).max(1);
        let window = shard.documents.div_ceil(windows).clamp(1, WINDOW_DOCUMENTS);
        for first in (bounds[0]..bounds[1]).step_by(window as usize) {
            let documents = first..bounds[1].min(first + window);
            start = scan_window(reader, documents, start, take)?;
        }
    }
    Ok(())
}

/// `documents` begin at token `start`. Returns the token at which they end.
fn scan_window(
    reader: &Arc<Reader>,
    documents: Range<u64>,
    mut start: u64,
    take: &mut dyn FnMut(Batch) -> Result<()>,
) -> Result<u64> {
    let mut origins = reader.provenance(documents.clone())?.into_iter();
    let ends = block_on(reader.document_ends(documents))?;
    let mut ranges = Vec::new();
    let mut rest = &ends[..];
    while !rest.is_empty() {
        let count = rest.partition_point(|end| *end <= start + BATCH_TOKENS).max(1);
        ranges.push((start..rest[count - 1], count));
        (start, rest) = (rest[count - 1], &rest[count..]);
    }
    let read = |(tokens, count)| {
        let reader = Arc::clone(reader);
        spawn(async move { reader.read(tokens, Vec::new()).await.map(|tokens| (tokens, count)) })
    };
    let mut reads = stream::iter(ranges).map(read).buffered(READS_IN_FLIGHT);
    while let Some(read) = block_on(async { Ok(reads.next().await) })? {
        let (tokens, count) =
            read.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))??;
        if tokens.starts.len() != count || tokens.starts[0] != 0 {
            let what = "its frames and its index disagree on its documents";
            return Err(Error::damaged(reader.store.location(), what));
        }
        take(Batch::of_tokens(reader.manifest.tokenizer.vocab_size, tokens, &mut origins))?;
    }
    Ok(start)
}
