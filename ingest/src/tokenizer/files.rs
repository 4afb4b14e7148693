//! A tokenizer's files, from a folder, a bucket or the Hugging Face Hub.

mod hub;

use std::{collections::BTreeMap, path::Path};

use bytes::Bytes;
use serde_json::Value;
use shardmill_shards::{Dataset, TokenizerInfo};
use shardmill_store::{Error, ErrorKind, Hash, Location, Result, Store, block_on, decode_text};

use crate::{
    Options,
    input::{self, Stores, split},
    json::without_non_finite_numbers,
};

pub(super) const TOKENIZER: &str = "tokenizer.json";
/// The model's file, which may name special tokens and is not stored with the dataset.
pub(super) const CONFIG: &str = "config.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
/// The folder in which `save_pretrained` puts every chat template but the default one.
const TEMPLATES: &str = "additional_chat_templates";
const OPTIONAL: [&str; 6] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    "chat_template.json",
    CONFIG,
];
/// Eight times the largest tokenizers in use.
const MAX_BYTES: u64 = 256 << 20;

pub(crate) struct Files {
    /// The tokenizer's name or location, as the user gave it.
    pub(super) name: String,
    files: BTreeMap<String, String>,
    /// What stands in place of the files, for a dataset that was stored without any.
    pub(super) of_bare_ids: Option<TokenizerInfo>,
}

impl Files {
    /// Those of `--tokenizer`, with the file of `--chat-template` in place of its own templates.
    pub(crate) fn of(options: &Options) -> Result<Self> {
        let mut files = match options.tokenizer.is_empty() {
            true => Self::stored_in(&input::dataset::first(options)?)?,
            false => Self::fetch(&options.tokenizer, options.storage_timeout)?,
        };
        if let Some(location) = options.chat_template.as_deref().filter(|given| *given != "none") {
            let (folder, name) = split(location);
            let store = Stores::new(options.storage_timeout).get(folder)?;
            let template =
                read(&*store, name).map_err(|error| error.context("the chat template"))?;
            files.files.retain(|path, _| template_name(path).is_none());
            files.files.insert(CHAT_TEMPLATE.into(), template);
        }
        Ok(files)
    }

    /// Reads a tokenizer's own files. An ingest calls [`Files::of`], which adds its chat template.
    pub(crate) fn fetch(name: &str, timeout: Option<f64>) -> Result<Self> {
        let is_url = !Location::parse(name).is_local();
        let is_location = Location::parse(name) != Location::Path(name)
            || shardmill_store::inspect(name, timeout, |path| Ok(path.exists()))?;
        let files = if is_location {
            from_store(name, timeout)
        } else if hub::is_name(name) {
            hub::fetch(name, timeout)
        } else {
            Err(Error::new(ErrorKind::NotFound, "there is no such file or folder"))
        };
        let files = files.map_err(|error| match is_url && name.contains('@') {
            true => error.context("tokenizer"),
            false => error.context(format!("tokenizer {name}")),
        })?;
        Ok(Self { name: name.into(), files, of_bare_ids: None })
    }

    /// The files that a dataset stores.
    pub(super) fn stored_in(dataset: &Dataset) -> Result<Self> {
        let info = &dataset.manifest().tokenizer;
        let read = |name: &String| {
            Ok((name.clone(), decode_text(&dataset.tokenizer_file(name)?, name)?.into()))
        };
        let files = info.files.keys().map(read).collect::<Result<_>>()?;
        let of_bare_ids = info.files.is_empty().then(|| info.clone());
        Ok(Self { name: info.name.clone(), files, of_bare_ids })
    }

    /// A tokenizer that knows no text.
    pub(super) fn without_tokens() -> Self {
        let model = serde_json::json!({"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"});
        let file = serde_json::json!({"version": "1.0", "model": model});
        let files = [(TOKENIZER.into(), file.to_string())].into();
        Self { name: String::new(), files, of_bare_ids: None }
    }

    pub(crate) fn hash(&self) -> Hash {
        let hashes: Vec<_> =
            self.files.iter().map(|(name, data)| (name, Hash::of(data.as_bytes()))).collect();
        Hash::of(serde_json::json!(hashes).to_string().as_bytes())
    }

    /// The files that go with the dataset.
    pub(crate) fn stored(&self) -> Vec<(String, Bytes)> {
        let files = self.files.iter().filter(|(name, _)| **name != CONFIG);
        files.map(|(name, data)| (name.clone(), data.clone().into())).collect()
    }

    /// The sources of the templates in `additional_chat_templates/`, by names such as `tool_use`.
    pub(super) fn named_templates(&self) -> BTreeMap<String, String> {
        let named =
            |(path, text): (&String, &String)| Some((template_name(path)?.into(), text.clone()));
        self.files.iter().filter_map(named).collect()
    }

    pub(super) fn text(&self, file: &str) -> Option<&str> {
        self.files.get(file).map(String::as_str)
    }

    /// One of the files, parsed, or null if there is none.
    pub(super) fn json(&self, file: &str) -> Result<Value> {
        self.files.get(file).map_or(Ok(Value::Null), |data| {
            // Mamba's config.json holds an `Infinity`.
            let finite = |_| without_non_finite_numbers(data).parse();
            serde_json::from_str(data).or_else(finite).map_err(|error: serde_json::Error| {
                Error::invalid(format!("tokenizer {}: its {file} is not JSON: {error}", self.name))
            })
        })
    }
}

/// The name of the template at this path, if it is one of the named templates.
fn template_name(path: &str) -> Option<&str> {
    let name = path.strip_prefix(TEMPLATES)?.strip_prefix('/')?.strip_suffix(".jinja")?;
    let is_plain = !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\\', '\0']);
    is_plain.then_some(name)
}

fn from_store(location: &str, timeout: Option<f64>) -> Result<BTreeMap<String, String>> {
    let is_file = Path::new(location).is_file() || location.ends_with(".json");
    let (folder, main) = if is_file { split(location) } else { (location, TOKENIZER) };
    let store = Stores::new(timeout).get(folder)?;
    let mut files = BTreeMap::new();
    for (name, path) in [(TOKENIZER, main)].into_iter().chain(OPTIONAL.map(|name| (name, name))) {
        match read(&*store, path) {
            Ok(data) => files.insert(name.into(), data),
            Err(error) if error.kind() == ErrorKind::NotFound && name != TOKENIZER => None,
            Err(error) => return Err(error),
        };
    }
    for file in block_on(store.children(TEMPLATES))?.0 {
        if template_name(&file.path).is_some() {
            files.insert(file.path.clone(), read(&*store, &file.path)?);
        }
    }
    Ok(files)
}

fn read(store: &dyn Store, path: &str) -> Result<String> {
    match block_on(store.read(path, 0..MAX_BYTES + 1))? {
        data if data.len() as u64 > MAX_BYTES => {
            Err(Error::invalid(format!("{path} has over {} MiB", MAX_BYTES >> 20)))
        }
        data => Ok(decode_text(&data, store.url(path))?.into()),
    }
}
