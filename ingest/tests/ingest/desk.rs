//! A folder of inputs, and a tokenizer whose ids are the text's bytes.

use std::{fs, num::NonZero, path::Path};

use serde_json::{Map, Value, json};
use shardmill_ingest::{Options, Summary, ingest};
use shardmill_shards::Dataset;
use shardmill_store::{Error, as_flag};
use tempfile::TempDir;

pub const END: u32 = 256;

pub fn added(id: u32, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

pub fn byte_tokenizer() -> Value {
    // A byte-level vocabulary spells the bytes that do not print with the characters from U+100 on.
    let mut spare = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
        _ => spare.next().unwrap(),
    };
    let vocab: Map<_, _> = (0..=255).map(|byte| (spell(byte).to_string(), json!(byte))).collect();
    json!({
        "version": "1.0",
        "added_tokens": [added(END, "<|endoftext|>", true)],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

pub fn jsonl<T: AsRef<str>>(texts: &[T]) -> String {
    texts.iter().map(|text| format!("{}\n", json!({"text": text.as_ref()}))).collect()
}

pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.put("model/tokenizer.json", byte_tokenizer().to_string());
        desk
    }

    /// One whose tokenizer gives the text back.
    pub fn decoding() -> Self {
        let desk = Self::new();
        let mut file = byte_tokenizer();
        file["decoder"] = file["pre_tokenizer"].clone();
        desk.put("model/tokenizer.json", file.to_string());
        desk
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.0.path().display())
    }

    pub fn put(&self, name: &str, data: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(path, data).unwrap();
    }

    pub fn options(&self, inputs: &[&str]) -> Options {
        let inputs = inputs.iter().map(|name| self.path(name));
        Options::new(inputs, &self.path("model"), &self.path("out"))
    }

    /// Options for one new file.
    pub fn file(&self, name: &str, data: impl AsRef<[u8]>) -> Options {
        self.put(name, data);
        self.options(&[name])
    }
}

/// The summary and each document's ids. The dataset is removed again.
pub fn ids(options: &Options) -> (Summary, Vec<Vec<u32>>) {
    let summary = ingest(options, drop).unwrap();
    let (dataset, mut found) = (Dataset::open(&options.out).unwrap(), Vec::new());
    while (found.len() as u64) < summary.counts.documents {
        let documents = dataset.documents(found.len() as u64, NonZero::<u64>::MAX).unwrap();
        found.extend(documents.iter().map(|document| document.to_vec()));
    }
    fs::remove_dir_all(&options.out).unwrap();
    (summary, found)
}

/// The same as text, for [`byte_tokenizer`].
pub fn texts(options: &Options) -> (Summary, Vec<String>) {
    let (summary, documents) = ids(options);
    let text = |mut ids: Vec<u32>| {
        assert_eq!(ids.pop(), Some(END));
        String::from_utf8(ids.into_iter().map(|id| id.try_into().unwrap()).collect()).unwrap()
    };
    (summary, documents.into_iter().map(text).collect())
}

/// The error of an ingest, as the command prints it.
#[track_caller]
pub fn failure(options: &Options) -> String {
    with_flags(&ingest(options, drop).map(drop).unwrap_err())
}

pub fn with_flags(error: &Error) -> String {
    error.spelled(|name| Some(as_flag(name)))
}

/// Checks that the ingest fails with `cause` in its message, and that it leaves no file.
#[track_caller]
pub fn refused(options: &Options, cause: &str) {
    let error = failure(options);
    assert!(error.contains(cause), "{error}");
    let store = shardmill_store::open(&options.out).unwrap();
    assert_eq!(shardmill_store::block_on(store.list("data")).unwrap(), []);
}
