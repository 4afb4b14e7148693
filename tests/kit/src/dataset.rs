//! Datasets made from plain ids.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use shardmill_shards::{Dataset, Layout, Origin, TokenizerInfo, Writer};
use shardmill_store::{Result, Store};

/// A writer whose tokenizer has `vocab_size` words: `<eos>` with id 0, then `w1`, `w2` and so on.
pub fn dataset_writer(store: &Arc<dyn Store>, vocab_size: u32, layout: Layout) -> Result<Writer> {
    let word = |id| if id == 0 { "<eos>".into() } else { format!("w{id}") };
    let words: Vec<String> = (0..vocab_size).map(word).collect();
    let vocabulary = (0..).zip(words.iter().map(String::as_str));
    let vocab: Map<_, _> = vocabulary.clone().map(|(id, word)| (word.into(), id.into())).collect();
    let file = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<eos>"},
    });
    let tokenizer =
        TokenizerInfo { eos: Some(0), ..TokenizerInfo::new("words", "ids", vocabulary) };
    let files = vec![("tokenizer.json".into(), file.to_string().into())];
    Writer::create(Arc::clone(store), tokenizer, files, layout)
}

/// Stores `documents` as they are, with no end token added and the tokenizer of [`dataset_writer`].
pub fn write_dataset(
    store: &Arc<dyn Store>,
    vocab_size: u32,
    documents: &[Vec<u32>],
    layout: Layout,
) -> Dataset {
    let write = || {
        let mut writer = dataset_writer(store, vocab_size, layout)?;
        let mut batch = writer.batch();
        for (ids, row) in documents.iter().zip(1..) {
            batch.push(ids, None, Origin::new("made-up.jsonl", row))?;
        }
        writer.write(&batch)?;
        writer.commit(Value::Null)
    };
    write().expect("a dataset")
}
