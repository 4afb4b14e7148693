//! What to ingest, and how.

mod condition;
mod rules;
mod stream;

use std::{
    collections::{BTreeMap, HashSet},
    num::NonZero,
    sync::Arc,
    thread,
};

use clap::{Args, ValueEnum};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use shardmill_shards::{Codec, Layout};
use shardmill_store::{Error, Result, Store, open_with_timeout};

pub use self::{
    condition::Condition,
    rules::{Language, Quality},
};
pub(crate) use self::{
    condition::{Clause, List, Test},
    rules::CODES,
    stream::Stream,
};
use crate::{
    TemplateVariables,
    dropped::Dropped,
    fields::{FieldNames, Shape, WantedFields},
};

/// The settings of an ingest. They are also the flags of `shardmill ingest` and the keywords of
/// `shardmill.ingest`.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// Files, folders, quoted globs or datasets, local, in a bucket or at hf://datasets/OWNER/NAME, or - for standard input
    #[arg(value_name = "INPUT", required = true)]
    pub inputs: Vec<String>,
    /// A model's name on the Hugging Face Hub, a folder, or a tokenizer.json, tiktoken file, SentencePiece model, tekken.json or vocab.json [default: that of the input datasets]
    #[arg(long, value_name = "NAME|FILE", default_value = "", hide_default_value = true)]
    pub tokenizer: String,
    /// The files of a tokenizer object in Python, by name and in Base64. `tokenizer` only names it.
    #[arg(skip)]
    pub(crate) tokenizer_files: Option<Arc<BTreeMap<String, String>>>,
    /// Where the dataset goes: a path or a bucket URL (s3://, gs://, az://)
    #[arg(long, value_name = "DATASET")]
    pub out: String,
    /// How to read the inputs [default: by each file's extension]
    #[arg(long)]
    pub format: Option<Format>,
    /// The field or column that holds a document's text; a dotted path finds a nested one
    #[arg(long, value_name = "NAME", default_value_t = Self::default().text_field)]
    pub text_field: String,
    /// The field or column that is kept as a document's id, where there is one
    #[arg(long, value_name = "NAME", default_value_t = Self::default().id_field)]
    pub id_field: String,
    /// Read conversations from this field, and put the loss on the assistant's messages
    #[arg(long, value_name = "NAME")]
    pub messages_field: Option<String>,
    /// Read pairs, with the prompt in this field [with --completion-field: prompt]
    #[arg(long, value_name = "NAME")]
    pub prompt_field: Option<String>,
    /// Read pairs, with the completion in this field [with --prompt-field: completion]
    #[arg(long, value_name = "NAME")]
    pub completion_field: Option<String>,
    /// A Jinja file that renders conversations, or none to only join pairs [default: the tokenizer's]
    #[arg(long, value_name = "FILE|none")]
    pub chat_template: Option<String>,
    /// Variables for the chat template, as in '{"enable_thinking": false}'; a record's own count first
    #[arg(long, value_name = "JSON")]
    pub chat_template_kwargs: Option<TemplateVariables>,
    /// Take quotes in CSV and TSV files as ordinary text
    #[arg(long)]
    pub no_quotes: bool,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) stream: Option<Stream>,
    /// What a bad record does
    #[arg(long, default_value = "fail")]
    pub on_error: OnError,
    /// Fail if more than this share of the records is skipped [default: 0.1, or 100 records]
    #[arg(long, value_name = "SHARE")]
    pub max_rejected: Option<f64>,
    /// The token that ends each document [default: the one that the tokenizer's files name]
    #[arg(long, value_name = "TOKEN|ID|auto|none")]
    pub eos: Option<String>,
    /// The token that starts each document [default: what the tokenizer puts before a text]
    #[arg(long, value_name = "TOKEN|ID|auto|none")]
    pub bos: Option<String>,
    /// Turn text that spells a special token into that token
    #[arg(long)]
    pub parse_special_tokens: bool,
    /// How a tiktoken file or a vocab.json splits text: a regular expression, or gpt2, cl100k_base, o200k_base, llama3 or qwen2
    #[arg(long, value_name = "REGEX|NAME")]
    pub split_pattern: Option<String>,
    /// A special token of a tiktoken file, as in '<|endoftext|>=50256'; may be repeated
    #[arg(long, value_name = "TOKEN=ID")]
    pub special_tokens: Vec<String>,
    /// How shards are compressed
    #[arg(long, value_name = "lz|zstd|none", default_value = "lz")]
    pub codec: Codec,
    /// Start a new shard after this many tokens
    #[arg(long, value_name = "N", default_value_t = Self::default().shard_tokens)]
    pub shard_tokens: NonZero<u64>,
    /// How many threads tokenize [default: one a core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Fail when one call to storage makes no progress for this long [default: 300]
    #[arg(long, value_name = "SECONDS")]
    pub storage_timeout: Option<f64>,
    /// Add the documents to the dataset that is there, as its next version
    #[arg(long)]
    pub append: bool,
    /// Leave out copies of earlier documents
    #[arg(long, help_heading = "Curation")]
    pub dedup: Option<Dedup>,
    /// Leave out exact copies of what these datasets hold, and near ones too with --dedup near
    #[arg(long, value_name = "DATASET", num_args = 1.., help_heading = "Curation")]
    pub dedup_against: Vec<String>,
    /// Leave out the document with this origin (FILE:ROW) or id, or those that @LIST has a line for; * stands for any text; may be repeated
    #[arg(long, value_name = "NAME|@LIST", help_heading = "Curation")]
    pub exclude: Vec<String>,
    /// Keep only records that meet this, as in 'score >= 0.5', 'lang in [en, zh] or url == *.edu/*' or 'host not in @FILE'; may be repeated
    #[arg(long, value_name = "CONDITION", help_heading = "Curation")]
    pub filter: Vec<Condition>,
    /// Store this field, or detected_language, beside each document's origin; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "Curation")]
    pub keep_field: Vec<String>,
    /// Also make a dataset OUT/VALUE for each value of this field, or of detected_language, up to 256
    #[arg(long, value_name = "NAME", help_heading = "Curation")]
    pub split_by: Option<String>,
    /// Keep only documents in these languages, as in en,zh
    #[arg(long, value_name = "CODE", value_delimiter = ',', help_heading = "Curation")]
    pub language: Vec<Language>,
    /// Leave out documents that fail these rules for English web pages; other scripts pass
    #[arg(long, value_name = "RULES", help_heading = "Curation")]
    pub quality: Option<Quality>,
    /// Leave out documents that contain a passage of these evaluation sets, each a file, folder or
    /// quoted glob
    #[arg(long, value_name = "EVAL", num_args = 1.., help_heading = "Curation")]
    pub decontaminate: Vec<String>,
    /// Take passages only from this field; may be repeated [default: every text in a record]
    #[arg(long, value_name = "NAME", help_heading = "Curation")]
    pub decontaminate_field: Vec<String>,
    /// Leave out documents of fewer tokens, start and end tokens included
    #[arg(long, value_name = "N", help_heading = "Curation")]
    pub min_tokens: Option<u64>,
    /// Leave out documents of more tokens
    #[arg(long, value_name = "N", help_heading = "Curation")]
    pub max_tokens: Option<u64>,
    /// Shuffle the documents across all inputs
    #[arg(long, help_heading = "Curation")]
    pub shuffle: bool,
    /// Decides the order of --shuffle
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Curation")]
    pub seed: u64,
    /// Write nothing: try a sample of the input, and estimate the size and the time of the whole
    #[arg(long, help_heading = "Curation")]
    pub dry_run: bool,
    /// What runs the tasks
    #[arg(long, default_value = "local", help_heading = "Many machines")]
    pub executor: Executor,
    /// Commit what the elements of a job array have tokenized, or name those that are missing
    #[arg(long, help_heading = "Many machines")]
    pub finish: bool,
    /// The input that one task reads, such as 500MB [default: a 64th, from 32 MiB to 1 GiB]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Many machines")]
    #[serde(deserialize_with = "number_or_size")]
    pub task_bytes: Option<NonZero<u64>>,
}

fn size(text: &str) -> Result<NonZero<u64>, String> {
    let bytes = shardmill_store::parse_bytes(text).map_err(|error| error.to_string())?;
    NonZero::new(bytes).ok_or_else(|| "it must be above 0".into())
}

/// Reads a size as a number, or as the text that its flag takes.
fn number_or_size<'de, D: Deserializer<'de>>(given: D) -> Result<Option<NonZero<u64>>, D::Error> {
    match Value::deserialize(given)? {
        Value::String(text) => size(&text).map(Some).map_err(de::Error::custom),
        other => serde_json::from_value(other).map_err(de::Error::custom),
    }
}

impl Options {
    /// The defaults, with the three settings that have none.
    pub fn new(inputs: impl IntoIterator<Item: Into<String>>, tokenizer: &str, out: &str) -> Self {
        let inputs = inputs.into_iter().map(Into::into).collect();
        Self { inputs, tokenizer: tokenizer.into(), out: out.into(), ..Self::default() }
    }

    /// The same options, in which the input `-` stands for `stream` and not for standard input.
    #[must_use]
    pub fn with_stream(self, stream: impl std::io::Read + Send + 'static) -> Self {
        Self { stream: Some(Stream::new(stream)), ..self }
    }

    /// Fails if a value is out of range, or if options contradict each other.
    pub(crate) fn check(&self) -> Result<()> {
        let is_text = self.shape() == Shape::Text;
        let has_pair = self.prompt_field.is_some() || self.completion_field.is_some();
        let needs_conversations = |option| {
            Error::option(option, "has no effect on plain text")
                .with_hint("give {messages_field}, or {prompt_field} and {completion_field}")
        };
        Err(if self.max_rejected.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
            Error::option("max_rejected", "is a share from 0 to 1, such as 0.05")
        } else if self.min_tokens.zip(self.max_tokens).is_some_and(|(min, max)| min > max) {
            Error::option("min_tokens", "is above the upper limit, so no document could be kept")
                .with_hint("lower it, or raise {max_tokens}")
        } else if self.seed != 0 && !self.shuffle {
            Error::option("seed", "has no effect without a shuffle").with_hint("add {shuffle}")
        } else if self.messages_field.is_some() && has_pair {
            Error::invalid("a record is read either as messages or as a pair").with_hint(
                "give {messages_field}, or {prompt_field} and {completion_field}, but not both",
            )
        } else if !is_text && self.quality.is_some() {
            Error::option("quality", "has rules for web pages, and cannot judge conversations")
        } else if self.decontaminate.is_empty() && !self.decontaminate_field.is_empty() {
            Error::option("decontaminate_field", "has no effect without an evaluation set")
                .with_hint("add {decontaminate}")
        } else if is_text && self.chat_template.is_some() {
            needs_conversations("chat_template")
        } else if is_text && self.chat_template_kwargs.is_some() {
            needs_conversations("chat_template_kwargs")
        } else {
            return Ok(());
        })
    }

    fn field_names(&self) -> FieldNames<'_> {
        FieldNames {
            text: &self.text_field,
            id: &self.id_field,
            messages: self.messages_field.as_deref(),
            prompt: self.prompt_field.as_deref(),
            completion: self.completion_field.as_deref(),
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        self.field_names().shape()
    }

    /// The fields that are stored beside the origins, each once.
    pub(crate) fn kept_fields(&self) -> Vec<String> {
        distinct(self.keep_field.iter().chain(&self.split_by))
    }

    /// The fields that are kept or tested, in the order of a record's metadata.
    pub(crate) fn metadata_fields(&self) -> Vec<String> {
        let tested = self.filter.iter().flat_map(|it| &it.clauses).map(|clause| &clause.field);
        distinct(tested.chain(&self.kept_fields()))
    }

    /// The fields to read from each record.
    pub(crate) fn wanted_fields(&self) -> WantedFields {
        WantedFields::new(self.field_names(), self.metadata_fields())
    }

    /// Which copies are looked for, among the inputs or in other datasets.
    pub(crate) fn copies_sought(&self) -> Option<Dedup> {
        self.dedup.or((!self.dedup_against.is_empty()).then_some(Dedup::Exact))
    }

    /// The start token that was given, unless the default was asked for.
    pub(crate) fn given_bos(&self) -> Option<&str> {
        self.bos.as_deref().filter(|value| *value != "auto")
    }

    /// The end token that was given, unless the default was asked for.
    pub(crate) fn given_eos(&self) -> Option<&str> {
        self.eos.as_deref().filter(|value| *value != "auto")
    }

    pub(crate) fn thread_count(&self) -> usize {
        let cores = || thread::available_parallelism().map_or(1, NonZero::get);
        self.threads.map_or_else(cores, usize::from).max(1)
    }

    /// The locations that are read, and so must not change during an ingest.
    pub(crate) fn locations_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let lists =
            [&mut self.inputs, &mut self.dedup_against, &mut self.exclude, &mut self.decontaminate];
        lists.into_iter().flatten().chain([&mut self.tokenizer]).chain(&mut self.chat_template)
    }

    pub(crate) fn open_output(&self) -> Result<Arc<dyn Store>> {
        open_with_timeout(&self.out, self.storage_timeout)
    }

    /// Why a document of this many tokens is left out, if it is. The dataset stores this text.
    pub(crate) fn wrong_length(&self, tokens: u64) -> Option<Dropped> {
        let short = self.min_tokens.filter(|least| tokens < *least);
        let long = self.max_tokens.filter(|most| tokens > *most);
        let limit = short.map(|n| ("min", n)).or(long.map(|n| ("max", n)));
        limit.map(|(side, limit)| Dropped {
            rule: format!("{side}_tokens"),
            cause: format!("--{side}-tokens {limit} fails: it has {tokens}"),
        })
    }
}

/// Each name once, in the order in which they first come.
pub(crate) fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = HashSet::new();
    names.filter(|name| seen.insert(*name)).cloned().collect()
}

impl Default for Options {
    fn default() -> Self {
        Self {
            inputs: Vec::new(),
            tokenizer: String::new(),
            tokenizer_files: None,
            out: String::new(),
            format: None,
            text_field: "text".into(),
            id_field: "id".into(),
            messages_field: None,
            prompt_field: None,
            completion_field: None,
            chat_template: None,
            chat_template_kwargs: None,
            no_quotes: false,
            stream: None,
            on_error: OnError::Fail,
            eos: None,
            bos: None,
            parse_special_tokens: false,
            split_pattern: None,
            special_tokens: Vec::new(),
            codec: Codec::default(),
            shard_tokens: NonZero::new(Layout::default().shard_tokens)
                .unwrap_or(NonZero::<u64>::MAX),
            threads: None,
            storage_timeout: None,
            max_rejected: None,
            append: false,
            dedup: None,
            dedup_against: Vec::new(),
            exclude: Vec::new(),
            filter: Vec::new(),
            keep_field: Vec::new(),
            split_by: None,
            language: Vec::new(),
            quality: None,
            decontaminate: Vec::new(),
            decontaminate_field: Vec::new(),
            min_tokens: None,
            max_tokens: None,
            shuffle: false,
            seed: 0,
            dry_run: false,
            executor: Executor::Local,
            finish: false,
            task_bytes: None,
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
    /// An array of objects or of texts, or objects one after another, or JSON Lines
    Json,
    /// Arrow IPC, as a file or a stream
    Arrow,
    /// One row a document, under a header
    Csv,
    /// The same, with tabs as the likeliest delimiter
    Tsv,
    /// Common Crawl's extracted text: one record a document
    Wet,
}

/// What a bad record does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    /// Stop, and name it
    Fail,
    /// Leave it out, and list it in a rejects file
    Skip,
}

/// Which documents count as copies of an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dedup {
    /// Those with the same tokens
    Exact,
    /// Those too that share most of their runs of five words
    Near,
}

/// What runs an ingest's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Executor {
    /// This process
    Local,
    /// The Ray cluster at RAY_ADDRESS, or else a local one
    Ray,
}
