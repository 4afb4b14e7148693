//! Records to token ids. Every core runs this.

use shardmill_shards::{Batch, Origin};

use crate::{
    fault::Fault,
    input::StoredDocument,
    record::{Body, Record, Reject},
    tokenizer::{Encoded, Ids, Tokenizer},
};

/// Tokenizes one record after another, into buffers that it reuses.
pub(crate) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    ids: Ids,
    mask: Vec<bool>,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, ids: Ids::new(), mask: Vec::new() }
    }

    /// Adds a record to `batch` as its next document, or nothing if it gives no token.
    pub(crate) fn encode(
        &mut self,
        record: &Record,
        batch: &mut Batch,
    ) -> Result<Option<Encoded>, Reject> {
        let Self { tokenizer, ids, mask } = self;
        let encoded = match &record.body {
            Body::Stored(document) => {
                let encoded = self.encode_stored(document, record.origin.clone(), batch);
                return encoded.map_err(|fault| record.reject(fault));
            }
            Body::Text(text) => tokenizer.encode(text, ids).map_err(Fault::from),
            Body::Chat(conversation) => tokenizer.encode_chat(conversation, ids, mask),
        };
        let Some(encoded) = encoded.map_err(|fault| record.reject(fault))? else { return Ok(None) };
        let mask = matches!(record.body, Body::Chat(_)).then_some(&**mask);
        let pushed = batch.push(ids, mask, record.origin.clone());
        pushed.map_err(|error| record.reject(error.to_string()))?;
        Ok(Some(encoded))
    }

    /// The same for a dataset's document.
    pub(crate) fn encode_stored(
        &mut self,
        document: &StoredDocument,
        origin: Origin,
        batch: &mut Batch,
    ) -> Result<Option<Encoded>, Fault> {
        let Self { tokenizer, ids, mask } = self;
        let dataset = &document.dataset;
        if tokenizer.keeps_ids(document) {
            let tokens = document.copy_to(batch, origin);
            return Ok(Some(Encoded { tokens, text_bytes: 0 }));
        }
        let encoded = tokenizer.encode_stored(document, ids, mask).map_err(|fault| {
            fault.map_cause(|cause| format!("as {} stores it, {cause}", dataset.store().location()))
        })?;
        if encoded.is_some() {
            let mask = (!mask.is_empty()).then_some(&**mask);
            batch.push(ids, mask, origin).map_err(|error| error.to_string())?;
        }
        Ok(encoded)
    }
}
