//! Other libraries' tokenizers as a `tokenizer.json` with its config, which is what a dataset
//! stores, and what decoding and the export of a model use.

mod pattern;
mod pieces;
mod ranks;
mod tekken;
mod tiktoken;
mod vocab;
mod written;

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use shardmill_store::{Error, Result, decode_text};

pub(super) use self::written::Given;

pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The model's file, which may name special tokens and is not stored with the dataset.
pub(super) const CONFIG: &str = "config.json";
/// Under this name a dataset keeps a SentencePiece model, which then makes the ids.
pub(super) const SENTENCEPIECE: &str = "tokenizer.model";
pub(super) const VOCAB: &str = "vocab.json";
pub(super) const MERGES: &str = "merges.txt";
/// A folder's tokenizer is the first of these that it has.
pub(super) const MAIN_FILES: [&str; 6] =
    [TOKENIZER, "tekken.json", SENTENCEPIECE, "spiece.model", "tiktoken.model", VOCAB];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Tokenizers,
    Tiktoken,
    SentencePiece,
    Tekken,
    Vocab,
}

impl Kind {
    /// Going by the content, as `tokenizer.model` is SentencePiece's in Llama 2 and tiktoken's in
    /// Llama 3. JSON of no known kind is left to the reader of `tokenizer.json`, which says why.
    pub(super) fn of(name: &str, data: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Parts<'a> {
            #[serde(borrow)]
            model: Option<&'a RawValue>,
            vocab: Option<&'a RawValue>,
        }

        if name == TOKENIZER {
            return Ok(Self::Tokenizers);
        }
        let text = decode_text(data, name).unwrap_or_default();
        let text = text.trim_start();
        let opens =
            |part: Option<&RawValue>, with| part.is_some_and(|it| it.get().starts_with(with));
        if text.starts_with('{') || name.ends_with(".json") {
            return Ok(match serde_json::from_str::<Parts>(text) {
                Ok(parts) if opens(parts.model, '{') => Self::Tokenizers,
                Ok(parts) if opens(parts.vocab, '[') => Self::Tekken,
                _ if serde_json::from_str::<HashMap<String, u32>>(text)
                    .is_ok_and(|ids| ids.len() > 1) =>
                {
                    Self::Vocab
                }
                _ => Self::Tokenizers,
            });
        }
        if text.lines().next().and_then(tiktoken::entry).is_some() {
            Ok(Self::Tiktoken)
        } else if matches!(data, [b'\n', _, b'\n', ..]) {
            Ok(Self::SentencePiece)
        } else if text.starts_with("version https://git-lfs") {
            Err(Error::invalid(format!("{name} is only a pointer of Git LFS"))
                .with_hint("run `git lfs pull` there"))
        } else {
            Err(Error::invalid(format!(
                "{name} is not a tokenizer.json, a tiktoken file, a SentencePiece model, a \
                 tekken.json or a vocab.json"
            )))
        }
    }
}

/// Adds to `files`, those beside `main`, the `tokenizer.json` for it and a config that suits that.
pub(super) fn complete(
    kind: Kind,
    main: Bytes,
    files: &mut BTreeMap<String, Bytes>,
    given: Given,
) -> Result<()> {
    if given.split_pattern.is_some() && !matches!(kind, Kind::Tiktoken | Kind::Vocab) {
        return Err(Error::option("split_pattern", "is only for a tiktoken file or a vocab.json"));
    } else if !given.special_tokens.is_empty() && kind != Kind::Tiktoken {
        return Err(Error::option("special_tokens", "is only for a tiktoken file"));
    }
    let json = |files: &BTreeMap<String, Bytes>, name: &str| match files.get(name) {
        None => Ok(Value::Null),
        Some(data) => serde_json::from_slice(data)
            .map_err(|error| Error::invalid(format!("its {name} is not JSON: {error}"))),
    };
    if kind == Kind::Tokenizers {
        files.insert(TOKENIZER.into(), main);
        return Ok(());
    }
    let config = json(files, TOKENIZER_CONFIG)?;
    let text = || decode_text(&main, "it");
    let converted = match kind {
        Kind::Tiktoken => tiktoken::convert(&text()?, &config, given)?,
        Kind::Tekken => tekken::convert(&text()?)?,
        Kind::Vocab => {
            let merges = files.remove(MERGES).ok_or_else(|| {
                Error::invalid("its vocabulary has no merges; put its merges.txt beside it")
            })?;
            let model = json(files, CONFIG).unwrap_or_default();
            let class = config["tokenizer_class"].as_str().or(model["model_type"].as_str());
            vocab::convert(&text()?, &decode_text(&merges, MERGES)?, class, &config, given)?
        }
        Kind::SentencePiece | Kind::Tokenizers => {
            files.insert(SENTENCEPIECE.into(), main.clone());
            pieces::convert(&main, &config).map_err(|cause| {
                Error::invalid(format!("its SentencePiece model cannot be used: {cause}"))
            })?
        }
    };
    let (tokenizer, config) = converted.write(config)?;
    files.extend([(TOKENIZER.into(), tokenizer.into()), (TOKENIZER_CONFIG.into(), config.into())]);
    Ok(())
}
