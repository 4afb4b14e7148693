//! Documents to tokens to shards. `docs/ingest.md` and `docs/corpus.md` are the manual.
//!
//! ```
//! use shardmill_ingest::{Options, ingest};
//! use shardmill_shards::Dataset;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # std::env::set_current_dir(&folder).unwrap();
//! # let vocab = serde_json::json!({"<|endoftext|>": 0, "hello": 1, "world": 2});
//! # let tokenizer = serde_json::json!({
//! #     "version": "1.0",
//! #     "pre_tokenizer": {"type": "WhitespaceSplit"},
//! #     "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<|endoftext|>"},
//! # });
//! # std::fs::write("tokenizer.json", tokenizer.to_string()).unwrap();
//! std::fs::write("notes.jsonl", r#"{"text": "hello world"}"#).unwrap();
//!
//! // The tokenizer may also be a folder, or a name on the Hugging Face Hub.
//! let options = Options::new(["*.jsonl"], "tokenizer.json", "data/notes");
//! let summary = ingest(&options, |progress| eprintln!("{} tokens", progress.tokens))?;
//! assert_eq!(summary.counts.documents, 1);
//! assert_eq!(Dataset::open("data/notes")?.document(0)?.to_vec(), [1, 2, 0]);
//! # Ok::<(), shardmill_store::Error>(())
//! ```
//!
//! The inputs are cut into tasks (`plan.rs`), which `driver/` runs step by step and ends with one
//! commit. Several tasks run at once (`tasks/concurrent.rs`). In each, one thread reads (`input/`),
//! every core parses and tokenizes (`record.rs`, `encode.rs`), and one thread writes the results in
//! order.

mod chat;
mod dedup;
mod driver;
mod dropped;
mod encode;
mod exchange;
mod fault;
mod fields;
mod filter;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod input;
mod json;
mod memory;
mod options;
mod packed;
mod pipeline;
mod plan;
mod record;
mod rules;
mod select;
mod shuffle;
mod spill;
mod split;
mod summary;
mod tasks;
mod text;
mod threads;
mod tokenizer;

pub use crate::{
    chat::TemplateVariables,
    driver::{
        Cluster, DroppedDocument, Element, Share, dropped_documents, ingest, ingest_on,
        ingest_share, run_task,
    },
    exchange::{
        ExportOptions, Exported, IdType, ImportOptions, Imported, TokenFormat, export, import,
    },
    options::{Condition, Dedup, Executor, Format, Language, OnError, Options, Quality},
    summary::{Counts, Estimate, Progress, Special, Split, Step, Summary},
};
