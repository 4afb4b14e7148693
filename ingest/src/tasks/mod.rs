//! Tasks: independent, repeatable, and plain data, so that any machine can run one.
//!
//! A task writes its files into a new folder and then leaves a receipt under its name. Every run of
//! a task makes the same documents, so it does not matter whose receipt stays, and nothing is
//! deleted before the commit.

pub(crate) mod appended;
mod concurrent;
pub(crate) mod notes;
mod output;
mod rework;
pub(crate) mod stages;
pub(crate) mod tokenize;
pub(crate) mod work;

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use shardmill_shards::{Codec, Layout, Shard, TokenizerInfo};
use shardmill_store::{FileRef, Hash, Result, Store, sealed::Sealed};

pub(crate) use self::rework::{Stage, Task, Work};
use crate::{
    Counts, Options,
    fields::Wanted,
    input::{Part, Reader},
    pipeline::Mark,
    spill::Pile,
};

/// What all tasks of an ingest share.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Context {
    pub options: Options,
    /// Of all that a task's output depends on, besides its records.
    pub settings: Hash,
    /// Of the tokenizer's files.
    pub tokenizer_files: Hash,
    pub tokenizer: TokenizerInfo,
    /// The version that is being made.
    pub version: u64,
    pub frame_tokens: u64,
    /// `None` if all input is one task, which cannot be resumed.
    pub task_bytes: Option<u64>,
    /// The documents of the version before.
    pub earlier: u64,
}

impl Context {
    /// Whether later tasks write the tokenized documents again.
    pub(crate) fn reworks(&self) -> bool {
        self.options.dedup.is_some() || self.options.shuffle
    }

    fn layout(&self) -> Layout {
        let Options { codec, shard_tokens, .. } = self.options;
        Layout { codec, shard_tokens: shard_tokens.get(), frame_tokens: self.frame_tokens }
    }

    /// Compressing is most of the cost of writing, so it is left to the last task that writes.
    fn first_layout(&self) -> Layout {
        match self.reworks() {
            true => Layout { codec: Codec::None, ..Layout::default() },
            false => self.layout(),
        }
    }
}

/// An ingest's context, with its output open.
#[derive(Clone)]
pub(crate) struct Site {
    pub context: Arc<Context>,
    pub store: Arc<dyn Store>,
}

pub(crate) fn wanted(options: &Options) -> Result<Wanted> {
    let fields: Vec<_> = options.filter.iter().map(|condition| condition.field.clone()).collect();
    Wanted::new(options, &fields)
}

pub(crate) fn reader(options: &Options) -> Result<Reader> {
    Ok(Reader::new(options, &wanted(options)?))
}

/// What a task's files looked like before it read them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    sizes: Hash,
    /// `None` unless each file has one.
    dates: Option<Hash>,
}

impl Stamp {
    fn of(task: &[Part]) -> Self {
        let sizes: Vec<_> = task.iter().map(|part| part.size).collect();
        let dates: Option<Vec<_>> = task.iter().map(|part| part.date).collect();
        Self { sizes: hash_of(&sizes), dates: dates.as_ref().map(hash_of) }
    }
}

/// What a task has made. All its files are durable.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// Whether it was found in the store, from an earlier run.
    pub resumed: bool,
    pub stamp: Stamp,
    /// Of the records that it read.
    pub input_hash: Hash,
    /// If it read a range of lines, their numbers.
    pub rows: Option<Range<u64>>,
    /// What it tokenized, or what it dropped as duplicates.
    pub counts: Counts,
    pub shards: Vec<Shard>,
    pub pile: Option<Pile>,
    pub rejects: Option<FileRef>,
    pub dropped: Option<FileRef>,
    pub first_rejected: Option<String>,
    pub first_filtered: Option<String>,
    pub has_ids: bool,
    /// A task over a large file that cannot be divided works in pieces. These came before this one.
    pub before: Vec<Receipt>,
    /// Where this piece ends, if that is not the task's end.
    pub mark: Option<Mark>,
}

impl Sealed for Receipt {
    const FORMAT: &'static str = "shardmill-ingest-task";
    const VERSION: u32 = 1;
}

impl Receipt {
    pub(crate) fn pieces(&self) -> impl Iterator<Item = &Self> {
        self.before.iter().chain([self])
    }

    pub(crate) fn into_pieces(mut self) -> Vec<Self> {
        let mut pieces = std::mem::take(&mut self.before);
        pieces.push(self);
        pieces
    }

    pub(crate) fn tokens(&self) -> u64 {
        self.pieces().map(|piece| piece.counts.tokens).sum()
    }

    /// Whether the pieces count as tokenized just what their shards hold.
    fn counts_its_shards(&self) -> bool {
        self.pieces().all(|Self { counts, shards, .. }| {
            let total = |of: fn(&Shard) -> u64| shards.iter().map(of).fold(0, u64::saturating_add);
            (counts.documents, counts.tokens) == (total(|it| it.documents), total(|it| it.tokens))
        })
    }

    /// The path and the size of each of this piece's files.
    fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        let shards = self.shards.iter().flat_map(|shard| [&shard.file, &shard.provenance]);
        let files = shards.chain(&self.rejects).chain(&self.dropped);
        let pile = self.pile.iter().map(|pile| (&*pile.path, pile.footer.end));
        files.map(|file| (&*file.path, file.size)).chain(pile)
    }
}

/// The name of the receipt for a task's pieces so far. It is not the task's own, so that a slow run
/// cannot undo a finished one.
fn unfinished(task: Hash) -> Hash {
    Hash(!task.0)
}

/// glibc keeps what a thread has freed for that thread's heap, so without this the peaks of
/// successive tasks add up.
pub(crate) fn give_back_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's locks, and touches only free pages.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The hash of plain data.
pub(crate) fn hash_of(value: &impl Serialize) -> Hash {
    Hash::of(&serde_json::to_vec(value).unwrap_or_default())
}
