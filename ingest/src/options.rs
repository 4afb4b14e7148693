//! What to ingest, and how.

use std::num::NonZero;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use shardmill_shards::{Codec, Layout};

/// The settings of an ingest, which are also the flags of `shardmill ingest`.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// Files, folders or quoted globs, local or s3://
    #[arg(value_name = "INPUT", required = true)]
    pub inputs: Vec<String>,
    /// A model's name on the Hugging Face Hub, a tokenizer.json, or a folder with one
    #[arg(long, value_name = "NAME|FILE")]
    pub tokenizer: String,
    /// Where the dataset goes: a path or an s3:// URL
    #[arg(long, value_name = "DATASET")]
    pub out: String,
    /// How to read the inputs [default: by each file's extension]
    #[arg(long)]
    pub format: Option<Format>,
    /// The field or column that holds a document's text
    #[arg(long, value_name = "NAME", default_value_t = Self::default().text_field)]
    pub text_field: String,
    /// The field or column that is kept as a document's id, where there is one
    #[arg(long, value_name = "NAME", default_value_t = Self::default().id_field)]
    pub id_field: String,
    /// What a bad record does
    #[arg(long, default_value = "fail")]
    pub on_error: OnError,
    /// The token that ends each document [default: the one that the tokenizer's files name]
    #[arg(long, value_name = "TOKEN|none")]
    pub eos: Option<String>,
    /// The token that starts each document [default: none]
    #[arg(long, value_name = "TOKEN|none")]
    pub bos: Option<String>,
    /// Turn text that spells a special token into that token
    #[arg(long)]
    pub parse_special_tokens: bool,
    /// How shards are compressed
    #[arg(long, value_name = "zstd|none", default_value = "zstd")]
    pub codec: Codec,
    /// Start a new shard after this many tokens
    #[arg(long, value_name = "N", default_value_t = Self::default().shard_tokens)]
    pub shard_tokens: NonZero<u64>,
    /// How many threads tokenize [default: one a core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

impl Options {
    /// The defaults, with the three settings that have none.
    pub fn new(inputs: impl IntoIterator<Item: Into<String>>, tokenizer: &str, out: &str) -> Self {
        let inputs = inputs.into_iter().map(Into::into).collect();
        Self { inputs, tokenizer: tokenizer.into(), out: out.into(), ..Self::default() }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            inputs: Vec::new(),
            tokenizer: String::new(),
            out: String::new(),
            format: None,
            text_field: "text".into(),
            id_field: "id".into(),
            on_error: OnError::Fail,
            eos: None,
            bos: None,
            parse_special_tokens: false,
            codec: Codec::Zstd,
            shard_tokens: NonZero::new(Layout::default().shard_tokens)
                .unwrap_or(NonZero::<u64>::MAX),
            threads: None,
        }
    }
}

/// How a file holds documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// One JSON object a line
    Jsonl,
    /// One row a document
    Parquet,
    /// The whole file is one document
    Text,
    /// Each line is one document
    Lines,
}

/// What a bad record does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    /// Stop, and name it
    Fail,
    /// Leave it out, and count it
    Skip,
}
