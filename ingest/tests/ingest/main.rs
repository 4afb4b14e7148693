//! Ingest through its public interface, with tokenizers small enough to write down.
#![expect(clippy::unwrap_used, reason = "a test should stop where its set-up fails")]

mod corpus;
mod curating;
mod datasets;
mod desk;
mod finding;
mod formats;
mod metadata;
mod records;
mod resuming;
mod rules;
mod tokenizing;
