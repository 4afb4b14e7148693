//! The settings that every task of an ingest is given.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use shardmill_shards::{Codec, Layout, TokenizerInfo};
use shardmill_store::{Error, Hash, Result};

use crate::{Options, input::Part, select::Selection};

/// What all tasks of an ingest share.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Context {
    pub options: Options,
    /// The hash of all that a task's output depends on, besides its records.
    pub settings: Hash,
    /// The hash of the tokenizer's files.
    pub tokenizer_files: Hash,
    pub tokenizer: TokenizerInfo,
    /// The hash of the files that the selection has read.
    pub selection_files: Option<Hash>,
    /// Empty on a cluster's worker, until a task needs it.
    #[serde(skip)]
    pub selection: OnceLock<Arc<Selection>>,
    /// The fields that are stored beside the origins.
    pub fields: Vec<String>,
    /// The version that is being made.
    pub version: u64,
    pub frame_tokens: u64,
    /// `None` if all input is one task, which cannot be resumed.
    pub task_bytes: Option<u64>,
    /// The documents of the other datasets, and then those of the version before.
    pub earlier: u64,
    /// The shards of the datasets whose documents are left out.
    pub other_shards: Vec<OtherShard>,
    /// Whether any stored document is compared with the new ones.
    pub meets_stored: bool,
    /// Whether a dataset is among the inputs.
    pub reads_datasets: bool,
}

/// A shard of a dataset that `dedup_against` names.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OtherShard {
    pub part: Part,
    /// The numbers of its documents, counted through all those datasets.
    pub documents: Range<u64>,
}

impl Context {
    /// A worker's process runs many tasks, and reads the selection's files once.
    pub(super) fn selection(&self) -> Result<Arc<Selection>> {
        static LOADED: Mutex<Option<(Hash, Arc<Selection>)>> = Mutex::new(None);
        if let Some(selection) = self.selection.get() {
            return Ok(Arc::clone(selection));
        }
        let mut loaded = LOADED.lock();
        if let Some((_, selection)) = loaded.as_ref().filter(|(of, _)| *of == self.settings) {
            return Ok(Arc::clone(selection));
        }
        let selection = Arc::new(Selection::load(&self.options)?);
        if selection.hash() != self.selection_files {
            return Err(Error::invalid(
                "a worker finds other contents in the lists or evaluation sets; put them where all \
                 machines see the same",
            ));
        }
        *loaded = Some((self.settings, Arc::clone(&selection)));
        Ok(selection)
    }

    /// The number of documents in the other datasets.
    pub(crate) fn other_documents(&self) -> u64 {
        self.other_shards.last().map_or(0, |shard| shard.documents.end)
    }

    /// Whether later tasks write the tokenized documents again.
    pub(crate) fn rewrites(&self) -> bool {
        self.options.copies_sought().is_some() || self.options.shuffle
    }

    pub(super) fn layout(&self) -> Layout {
        let Options { codec, shard_tokens, .. } = self.options;
        Layout { codec, shard_tokens: shard_tokens.get(), frame_tokens: self.frame_tokens }
    }

    /// Compressing is most of the cost of writing, so it is left to the last task that writes.
    pub(super) fn first_layout(&self) -> Layout {
        match self.rewrites() {
            true => Layout { codec: Codec::None, ..Layout::default() },
            false => self.layout(),
        }
    }
}
