//! The keys of stored documents, with which new ones are compared.

use std::sync::Arc;

use shardmill_shards::Batch;
use shardmill_store::{Result, Store};

use crate::{
    Dedup, OnError, Options,
    dedup::{Fingerprint, Keys},
    encode::Encoder,
    input::{Part, Stores, dataset},
    spill::SortedRun,
    threads::stopped,
    tokenizer::Tokenizer,
};

pub(super) struct Index<'a> {
    options: &'a Options,
    tokenizer: &'a Tokenizer,
    keys: Keys,
}

impl<'a> Index<'a> {
    pub(super) fn new(options: &'a Options, tokenizer: Option<&'a Tokenizer>) -> Result<Self> {
        Ok(Self { options, tokenizer: tokenizer.ok_or_else(|| stopped(()))?, keys: Keys::new() })
    }

    /// Adds documents that have this ingest's ids.
    pub(super) fn add(&mut self, batch: &Batch) -> Result<()> {
        let dedup = self.options.dedup.unwrap_or(Dedup::Exact);
        batch.iter().try_for_each(|document| {
            self.keys.add(document, &Fingerprint::of(document, 0, dedup, &self.tokenizer.words))
        })
    }

    /// Adds shards of any dataset, with the ids that its documents would get as inputs.
    pub(super) fn add_other(&mut self, part: &Part) -> Result<()> {
        let other = dataset::open(part, &mut Stores::new(self.options.storage_timeout))?;
        let other = Arc::new(other.ok_or_else(|| stopped(()))?);
        let mut encoder = Encoder::new(self.tokenizer);
        dataset::scan(&other, part, |stored, _| {
            let mut batch = Batch::new(&self.tokenizer.info);
            for document in stored.into_documents() {
                let entry = document.entry();
                if let Err(fault) =
                    encoder.encode_stored(&document, entry.origin.clone(), &mut batch)
                    && self.options.on_error == OnError::Fail
                {
                    return Err(fault.at(entry.origin).with_hint("{on_error=skip} passes it over"));
                }
            }
            self.add(&batch)
        })
    }

    pub(super) fn write(self, store: &dyn Store, path: String) -> Result<SortedRun> {
        self.keys.write(store, path)
    }
}
