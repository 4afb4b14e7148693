//! A shuffle of the whole corpus, as a sort by a hash of each document's number.

use std::{ops::Range, sync::Arc};

use shardmill_shards::{Batch, Entry, TokenizerInfo};
use shardmill_store::{Result, Store, checksum};

use crate::{
    packed::{BATCH_BYTES, pack_head, unpack},
    spill::{SortedRun, Sorter},
};

/// One task's documents, on their way into a sorted run.
pub(crate) struct Scatter {
    seed: u64,
    sorter: Sorter,
    head: Vec<u8>,
}

impl Scatter {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, sorter: Sorter::new(), head: Vec::new() }
    }

    /// `number` counts through the whole corpus, so the order does not depend on tasks or files.
    pub(crate) fn add(&mut self, number: u64, document: Entry) -> Result<()> {
        pack_head(document, &mut self.head);
        let place = checksum(self.seed, &number.to_le_bytes());
        self.sorter.push(u128::from(place) << 64 | u128::from(number), &[&self.head, document.ids])
    }

    pub(crate) fn write(self, store: &dyn Store, path: String) -> Result<SortedRun> {
        SortedRun::write(store, path, self.sorter.finish()?, Vec::new())
    }
}

/// Writes the documents that fell into `partitions`, in their new order.
pub(crate) fn gather(
    store: &Arc<dyn Store>,
    sorted_runs: &[SortedRun],
    partitions: Range<usize>,
    tokenizer: &TokenizerInfo,
    mut write: impl FnMut(&Batch) -> Result<()>,
) -> Result<()> {
    let mut sorter = Sorter::new();
    SortedRun::read(store, sorted_runs, partitions, |_, key, value| sorter.push(key, &[value]))?;
    let mut sorted = sorter.finish()?;
    let mut batch = Batch::new(tokenizer);
    let mut bytes = 0;
    while let Some((_, value)) = sorted.next()? {
        bytes += value.len();
        unpack(value, &mut batch, &**store)?;
        if bytes >= BATCH_BYTES {
            write(&batch)?;
            (batch, bytes) = (Batch::new(tokenizer), 0);
        }
    }
    write(&batch)
}
