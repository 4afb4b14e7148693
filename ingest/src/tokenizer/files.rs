//! A tokenizer's files, from a folder, a bucket or the Hugging Face Hub.

use std::{collections::BTreeMap, path::Path, thread};

use bytes::Bytes;
use hf_hub::{HFClientSync, HFError};
use serde_json::Value;
use shardmill_store::{Error, ErrorKind, Hash, Result, Store, block_on};

use crate::{Options, input::split, json::without_non_finite_numbers, record::utf8};

pub(super) const TOKENIZER: &str = "tokenizer.json";
/// The model's file, which may name special tokens and is not stored with the dataset.
pub(super) const CONFIG: &str = "config.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
const OPTIONAL: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    CHAT_TEMPLATE,
    "chat_template.json",
    CONFIG,
];
/// Eight times the largest tokenizers in use.
const MAX_BYTES: u64 = 256 << 20;

pub(crate) struct Files {
    /// As the user gave it.
    pub(super) name: String,
    files: BTreeMap<&'static str, Bytes>,
}

impl Files {
    /// Those of `--tokenizer`, with the file of `--chat-template` in place of its own template.
    pub(crate) fn of(options: &Options) -> Result<Self> {
        let mut files = Self::fetch(&options.tokenizer)?;
        if let Some(location) = options.chat_template.as_deref().filter(|given| *given != "none") {
            let (folder, name) = split(location);
            let store = shardmill_store::open(if folder.is_empty() { "." } else { folder })?;
            let template = read(&*store, name).map_err(|error| error.context("--chat-template"))?;
            files.files.insert(CHAT_TEMPLATE, template);
        }
        Ok(files)
    }

    /// Without `--chat-template`, so an ingest calls [`Files::of`].
    pub(crate) fn fetch(name: &str) -> Result<Self> {
        let is_location =
            name.contains("://") || shardmill_store::inspect(name, None, |path| Ok(path.exists()))?;
        let files = if is_location {
            from_store(name)
        } else if is_hub_name(name) {
            from_hub(name)
        } else {
            Err(Error::new(ErrorKind::NotFound, "there is no such file or folder"))
        };
        let files = files.map_err(|error| match name.contains("://") && name.contains('@') {
            true => error.context("tokenizer"),
            false => error.context(format!("tokenizer {name}")),
        })?;
        Ok(Self { name: name.into(), files })
    }

    pub(crate) fn hash(&self) -> Hash {
        let hashes: Vec<_> = self.files.iter().map(|(name, data)| (name, Hash::of(data))).collect();
        Hash::of(serde_json::json!(hashes).to_string().as_bytes())
    }

    /// The files that go with the dataset.
    pub(crate) fn stored(&self) -> Vec<(String, Bytes)> {
        let files = self.files.iter().filter(|(name, _)| **name != CONFIG);
        files.map(|(name, data)| ((*name).into(), data.clone())).collect()
    }

    pub(super) fn text(&self, file: &str) -> Result<Option<&str>> {
        let text = self.files.get(file).map(|data| utf8(data)).transpose();
        text.map_err(|fault| Error::invalid(format!("tokenizer {}: {file}: {fault}", self.name)))
    }

    /// One of the files, parsed, or null if there is none.
    pub(super) fn json(&self, file: &str) -> Result<Value> {
        self.files.get(file).map_or(Ok(Value::Null), |data| {
            // Mamba's config.json holds an `Infinity`.
            let finite = |_| without_non_finite_numbers(&String::from_utf8_lossy(data)).parse();
            serde_json::from_slice(data).or_else(finite).map_err(|error: serde_json::Error| {
                Error::invalid(format!("tokenizer {}: its {file} is not JSON: {error}", self.name))
            })
        })
    }
}

fn is_hub_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let word = |part: &str| part.starts_with(char::is_alphanumeric) && part.chars().all(plain);
    name.split('/').all(word) && name.matches('/').count() < 2 && !name.ends_with(".json")
}

fn from_store(location: &str) -> Result<BTreeMap<&'static str, Bytes>> {
    let is_file = Path::new(location).is_file() || location.ends_with(".json");
    let (folder, main) = if is_file { split(location) } else { (location, TOKENIZER) };
    let store = shardmill_store::open(if folder.is_empty() { "." } else { folder })?;
    let mut files = BTreeMap::new();
    for (name, path) in [(TOKENIZER, main)].into_iter().chain(OPTIONAL.map(|name| (name, name))) {
        match read(&*store, path) {
            Ok(data) => files.insert(name, data),
            Err(error) if error.kind() == ErrorKind::NotFound && name != TOKENIZER => None,
            Err(error) => return Err(error),
        };
    }
    Ok(files)
}

fn read(store: &dyn Store, path: &str) -> Result<Bytes> {
    match block_on(store.read(path, 0..MAX_BYTES + 1))? {
        data if data.len() as u64 > MAX_BYTES => {
            Err(Error::invalid(format!("{path} has over {} MiB", MAX_BYTES >> 20)))
        }
        data if data.starts_with("\u{feff}".as_bytes()) => Ok(data.slice(3..)),
        data => Ok(data),
    }
}

fn from_hub(name: &str) -> Result<BTreeMap<&'static str, Bytes>> {
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
    let (owner, model) = hf_hub::split_id(name);
    let repository = HFClientSync::new().map_err(hub_failed)?.model(owner, model);
    let download = |file: &str| match repository
        .download_file()
        .filename(file)
        .local_files_only(offline)
        .send()
    {
        Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. })
            if file != TOKENIZER =>
        {
            Ok(None)
        }
        Err(error) => Err(hub_failed(error)),
        Ok(path) => match std::fs::read(&path) {
            Ok(data) => Ok(Some(Bytes::from(data))),
            Err(error) => Err(Error::io("read", path.display(), &error)),
        },
    };
    let mut files: BTreeMap<_, _> =
        download(TOKENIZER)?.map(|d| (TOKENIZER, d)).into_iter().collect();
    thread::scope(|scope| {
        for (file, running) in OPTIONAL.map(|file| (file, scope.spawn(move || download(file)))) {
            let data = running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            files.extend(data.map(|data| (file, data)));
        }
        Ok(files)
    })
}

fn hub_failed(error: HFError) -> Error {
    let unknown = |what: &str| {
        let message = format!("it is not a file or folder, and {what}");
        Error::new(ErrorKind::NotFound, message)
    };
    match error {
        HFError::RepoNotFound { .. }
        | HFError::EntryNotFound { .. }
        | HFError::AuthRequired { .. }
        | HFError::Forbidden { .. } => unknown(
            "the Hugging Face Hub shows no model of that name with a tokenizer.json; check the \
             name, or set HF_TOKEN if the model is gated",
        ),
        HFError::LocalEntryNotFound { .. } => {
            unknown("HF_HUB_OFFLINE is set and the Hub's cache does not hold it")
        }
        error => Error::new(
            ErrorKind::Unavailable,
            format!("cannot fetch it from the Hub ({error}); try again, or give a tokenizer.json"),
        ),
    }
}
