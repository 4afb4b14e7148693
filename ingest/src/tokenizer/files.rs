//! A tokenizer's files, from a folder, a bucket or the Hugging Face Hub.

mod hub;

use std::{collections::BTreeMap, path::Path};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::Value;
use shardmill_shards::{Dataset, TokenizerInfo};
use shardmill_store::{
    Error, ErrorKind, Hash, Location, Optional, Result, Store, block_on, decode_text,
};

use super::convert::{
    self, Given, Kind, MAIN_FILES, MERGES, SENTENCEPIECE, TOKENIZER_CONFIG, VOCAB,
};
pub(super) use super::convert::{CONFIG, TOKENIZER};
use crate::{
    Options,
    input::{self, Stores, split},
    json::without_non_finite_numbers,
};

pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
/// The folder in which `save_pretrained` puts every chat template but the default one.
const TEMPLATES: &str = "additional_chat_templates";
const OPTIONAL: [&str; 6] = [
    TOKENIZER_CONFIG,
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
    /// All but a SentencePiece model are UTF-8.
    files: BTreeMap<String, Bytes>,
    /// What stands in place of the files, for a dataset that was stored without any.
    pub(super) of_bare_ids: Option<TokenizerInfo>,
}

/// A tokenizer's files as they were found.
struct Found {
    /// The name and the bytes of the one that holds the vocabulary.
    main: (String, Bytes),
    /// Those beside it, as UTF-8.
    others: BTreeMap<String, Bytes>,
}

impl Files {
    /// Those of `--tokenizer`, with the file of `--chat-template` in place of its own templates.
    pub(crate) fn of(options: &Options) -> Result<Self> {
        let given = Given {
            split_pattern: options.split_pattern.as_deref(),
            special_tokens: &options.special_tokens,
        };
        let name = &options.tokenizer;
        let mut files = match &options.tokenizer_files {
            Some(files) => Self::new(name, from_object(files), given)?,
            None if name.is_empty() => Self::stored_in(&input::dataset::first(options)?)?,
            None => Self::new(name, find(name, options.storage_timeout), given)?,
        };
        if let Some(location) = options.chat_template.as_deref().filter(|given| *given != "none") {
            let (folder, name) = split(location);
            let store = Stores::new(options.storage_timeout).get(folder)?;
            let template =
                read_text(&*store, name).map_err(|error| error.context("the chat template"))?;
            files.files.retain(|path, _| template_name(path).is_none());
            files.files.insert(CHAT_TEMPLATE.into(), template);
        }
        Ok(files)
    }

    /// Reads a tokenizer's own files. An ingest calls [`Files::of`], which adds its chat template.
    pub(crate) fn fetch(name: &str, timeout: Option<f64>) -> Result<Self> {
        Self::new(name, find(name, timeout), Given::default())
    }

    fn new(name: &str, found: Result<Found>, given: Given) -> Result<Self> {
        let files = found.and_then(|Found { main: (file, data), mut others }| {
            let kind = Kind::of(&file, &data)?;
            let data = if kind == Kind::SentencePiece { data } else { as_text(&data, &file)? };
            convert::complete(kind, data, &mut others, given).map(|()| others)
        });
        let is_url = !Location::parse(name).is_local();
        let files = files.map_err(|error| match is_url && name.contains('@') {
            true => error.context("tokenizer"),
            false => error.context(format!("tokenizer {name}")),
        })?;
        Ok(Self { name: name.into(), files, of_bare_ids: None })
    }

    /// The files that a dataset stores.
    pub(super) fn stored_in(dataset: &Dataset) -> Result<Self> {
        let info = &dataset.manifest().tokenizer;
        let read = |name: &String| Ok((name.clone(), dataset.tokenizer_file(name)?));
        let files = info.files.keys().map(read).collect::<Result<_>>()?;
        let of_bare_ids = info.files.is_empty().then(|| info.clone());
        Ok(Self { name: info.name.clone(), files, of_bare_ids })
    }

    /// A tokenizer that knows no text.
    pub(super) fn without_tokens() -> Self {
        let model = serde_json::json!({"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"});
        let file = serde_json::json!({"version": "1.0", "model": model});
        let files = [(TOKENIZER.into(), file.to_string().into())].into();
        Self { name: String::new(), files, of_bare_ids: None }
    }

    pub(crate) fn hash(&self) -> Hash {
        let hashes: Vec<_> = self.files.iter().map(|(name, data)| (name, Hash::of(data))).collect();
        Hash::of(serde_json::json!(hashes).to_string().as_bytes())
    }

    /// The files that go with the dataset.
    pub(crate) fn stored(&self) -> Vec<(String, Bytes)> {
        let files = self.files.iter().filter(|(name, _)| **name != CONFIG);
        files.map(|(name, data)| (name.clone(), data.clone())).collect()
    }

    /// The sources of the templates in `additional_chat_templates/`, by names such as `tool_use`.
    pub(super) fn named_templates(&self) -> BTreeMap<String, String> {
        let named = |path: &String| Some((template_name(path)?.into(), self.text(path)?.into()));
        self.files.keys().filter_map(named).collect()
    }

    pub(super) fn text(&self, file: &str) -> Option<&str> {
        simdutf8::basic::from_utf8(self.files.get(file)?).ok()
    }

    /// The SentencePiece model that makes the ids, if there is one.
    pub(super) fn sentencepiece(&self) -> Option<&Bytes> {
        self.files.get(SENTENCEPIECE)
    }

    /// One of the files, parsed, or null if there is none.
    pub(super) fn json(&self, file: &str) -> Result<Value> {
        self.text(file).map_or(Ok(Value::Null), |data| {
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

/// Whether a name that is not on this machine is a file's, and not a folder's or a model's.
fn is_file_name(name: &str) -> bool {
    let name = split(name).1;
    [".json", ".model", ".tiktoken", MERGES].iter().any(|end| name.ends_with(end))
        || name.contains(".model.v")
}

fn find(name: &str, timeout: Option<f64>) -> Result<Found> {
    let is_location = Location::parse(name) != Location::Path(name)
        || shardmill_store::inspect(name, timeout, |path| Ok(path.exists()))?;
    if is_location {
        from_store(name, timeout)
    } else if hub::is_name(name) && !is_file_name(name) {
        hub::fetch(name, timeout)
    } else {
        Err(Error::new(ErrorKind::NotFound, "there is no such file or folder"))
    }
}

fn from_store(location: &str, timeout: Option<f64>) -> Result<Found> {
    let is_file = match Location::parse(location).local_path() {
        Some(path) if Path::new(path).exists() => Path::new(path).is_file(),
        _ => is_file_name(location),
    };
    let (folder, file) = if is_file { split(location) } else { (location, "") };
    let store = &*Stores::new(timeout).get(folder)?;
    let main = if is_file {
        // Either of the two files stands for both.
        let file = file.strip_suffix(MERGES).map_or(file.into(), |start| format!("{start}{VOCAB}"));
        let data = read(store, &file)?;
        (file, data)
    } else {
        let mut found = MAIN_FILES.iter().filter_map(|file| {
            Some(read(store, file).optional().transpose()?.map(|data| ((*file).into(), data)))
        });
        found.next().unwrap_or_else(|| {
            let message = format!("it holds none of {}", MAIN_FILES.join(", "));
            Err(Error::new(ErrorKind::NotFound, message).with_hint("give the tokenizer's file"))
        })?
    };
    // The trainers of `tokenizers` and OpenAI each have their own names for the pair.
    let merges = match &*main.0 {
        "encoder.json" => Some("vocab.bpe".into()),
        file => file.strip_suffix(VOCAB).map(|start| format!("{start}{MERGES}")),
    };
    let paths = OPTIONAL.map(|name| (name, name)).into_iter();
    let mut others = BTreeMap::new();
    for (name, path) in paths.chain(merges.as_deref().map(|path| (MERGES, path))) {
        others.extend(read_text(store, path).optional()?.map(|text| (name.into(), text)));
    }
    for file in block_on(store.children(TEMPLATES))?.0 {
        if template_name(&file.path).is_some() {
            others.insert(file.path.clone(), read_text(store, &file.path)?);
        }
    }
    Ok(Found { main, others })
}

/// The files that Python has made of a tokenizer object, in Base64.
fn from_object(files: &BTreeMap<String, String>) -> Result<Found> {
    let bytes = |data: &String| {
        BASE64_STANDARD.decode(data).map(Bytes::from).map_err(|it| Error::invalid(it.to_string()))
    };
    let main = MAIN_FILES.iter().find_map(|file| files.get_key_value(*file));
    let (file, data) = main.ok_or_else(|| Error::invalid("it has saved no vocabulary"))?;
    let is_wanted = |name: &str| OPTIONAL.contains(&name) || template_name(name).is_some();
    let others = files.iter().filter(|(name, _)| is_wanted(name));
    let others = others.map(|(name, data)| Ok((name.clone(), as_text(&bytes(data)?, name)?)));
    Ok(Found { main: (file.clone(), bytes(data)?), others: others.collect::<Result<_>>()? })
}

fn read(store: &dyn Store, path: &str) -> Result<Bytes> {
    match block_on(store.read(path, 0..MAX_BYTES + 1))? {
        data if data.len() as u64 > MAX_BYTES => {
            Err(Error::invalid(format!("{path} has over {} MiB", MAX_BYTES >> 20)))
        }
        data => Ok(data),
    }
}

fn read_text(store: &dyn Store, path: &str) -> Result<Bytes> {
    as_text(&read(store, path)?, &store.url(path))
}

/// As UTF-8 without a byte-order mark.
fn as_text(data: &[u8], name: &str) -> Result<Bytes> {
    Ok(decode_text(data, name)?.into_owned().into())
}
