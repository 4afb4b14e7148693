//! The readers of records and of tokenizers without a dataset, for the fuzzer. This may change
//! with any release.

use shardmill_store::{Error, Result};

pub use crate::json::both_readings;
use crate::{
    Options,
    input::{self, Reader},
    record::{self, Body},
    tokenizer::{Files, Tokenizer},
};

/// The text of each record that an ingest would find, or why it would reject the record.
pub fn texts(options: &Options) -> Result<Vec<Result<String, String>>> {
    let wanted = options.wanted_fields();
    let mut texts = Vec::new();
    Reader::new(options).read(&input::find(options)?, &mut |chunk, _| {
        record::parse(chunk, &wanted, |record| match record.map(|record| record.body) {
            Ok(Body::Text(text)) => texts.push(Ok(text)),
            Ok(Body::Chat(_) | Body::Stored(_)) => {}
            Err(reject) => texts.push(Err(reject.fault.to_string())),
        });
        Ok(())
    })?;
    Ok(texts)
}

/// The ids that an ingest would give a text.
pub fn ids(options: &Options, text: &str) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    let tokenizer = Tokenizer::load(&Files::of(options)?, options)?;
    tokenizer.encode(text, &mut ids).map_err(Error::invalid)?;
    Ok(ids)
}
