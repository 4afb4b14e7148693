//! The one commit that makes durable shards a version of a dataset.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use futures::future::join_all;
use shardmill_store::{
    Error, ErrorKind, FileRef, Result, Store, block_on, check_writable,
    log::{Action, Commit, Kind, Log, State},
    put,
    sealed::Sealed,
    unique_id,
};

use crate::{Codec, Dataset, Manifest, Shard, TokenizerInfo, manifest::RUN};

/// A version that is not committed yet.
#[non_exhaustive]
pub struct Draft {
    /// The documents that it adds.
    pub shards: Vec<Shard>,
    /// The codec that those shards were written with.
    pub codec: Codec,
    /// The names of the fields that its shards keep, the earlier ones included.
    pub fields: Vec<String>,
    /// Durable files that are kept with it and that no reader needs.
    pub attached: Vec<FileRef>,
    /// The record of how it was made.
    pub ingest: serde_json::Value,
    number: u64,
    tokenizer: TokenizerInfo,
    tokenizer_files: Vec<(String, Bytes)>,
    frame_tokens: u64,
    earlier: Vec<Shard>,
    earlier_reader_version: u32,
}

impl Draft {
    /// Version 1. `tokenizer_files` are (name, bytes).
    pub fn first(
        tokenizer: TokenizerInfo,
        tokenizer_files: Vec<(String, Bytes)>,
        frame_tokens: u64,
    ) -> Self {
        Self {
            shards: Vec::new(),
            codec: Codec::default(),
            fields: Vec::new(),
            attached: Vec::new(),
            ingest: serde_json::Value::Null,
            number: 1,
            tokenizer,
            tokenizer_files,
            frame_tokens,
            earlier: Vec::new(),
            earlier_reader_version: 1,
        }
    }

    /// The version after `base`, which starts with its documents. New shards must have been
    /// written with its tokenizer and its size of frame.
    pub fn after(base: &Dataset) -> Self {
        let Manifest { tokenizer, frame_tokens, shards, reader_version, .. } = base.manifest();
        let first = Self::first(tokenizer.clone(), Vec::new(), *frame_tokens);
        Self {
            number: base.version() + 1,
            fields: base.manifest().fields.clone(),
            earlier: shards.clone(),
            earlier_reader_version: *reader_version,
            ..first
        }
    }

    /// Adds the ids that end a turn in the new documents to those of the earlier ones.
    pub fn add_turn_ends(&mut self, ids: &[u32]) {
        for id in ids {
            if !self.tokenizer.turn_ends.contains(id) {
                self.tokenizer.turn_ends.push(*id);
            }
        }
    }

    /// Fails unless `store` is safe to write, and version `number` is the next that it can take.
    pub fn check_next(store: &Arc<dyn Store>, number: u64) -> Result<()> {
        check_next(block_on(Log::open(Arc::clone(store)))?.state(), number, store.location())?;
        block_on(check_writable(&**store))
    }

    /// Writes the manifest into `folder` and makes the version visible, unless another came first.
    pub fn commit(self, store: Arc<dyn Store>, folder: &str) -> Result<Dataset> {
        self.publish(store, unique_id(), folder, &mut Vec::new())
    }

    /// `written` gets the files that it writes, and is emptied once a commit may be naming them.
    pub(crate) fn publish(
        self,
        store: Arc<dyn Store>,
        id: String,
        folder: &str,
        written: &mut Vec<String>,
    ) -> Result<Dataset> {
        let (manifest, commit) = block_on(self.describe(&*store, id, folder, written))?;
        let mut log = block_on(Log::open(Arc::clone(&store)))?;
        let location = store.location();
        let mut proposed = false;
        let mut refused = false;
        let result = block_on(log.append(|state| {
            refused = state.writers(RUN).counter >= commit.counter;
            refused &= state.find(&commit.id).is_none();
            check_next(state, commit.counter, location)?;
            proposed = true;
            Ok(Some(Action::Commit(Box::new(commit.clone()))))
        }));
        // An entry whose writing failed may still have taken effect, and needs its files then.
        if proposed && !refused {
            written.clear();
        }
        result.map(|()| Dataset::new(store, commit.counter, manifest))
    }

    /// Writes all that is left but the log's entry.
    async fn describe(
        mut self,
        store: &dyn Store,
        id: String,
        folder: &str,
        written: &mut Vec<String>,
    ) -> Result<(Manifest, Commit)> {
        let earlier = self.earlier.iter().flat_map(|shard| [&shard.file, &shard.provenance]);
        let earlier = earlier.chain(self.tokenizer.files.values().filter(|_| self.number > 1));
        let held: HashSet<_> = earlier.map(|file| file.path.clone()).collect();
        self.earlier.append(&mut self.shards);
        if self.earlier.is_empty() {
            return Err(Error::invalid("a dataset needs at least one document"));
        }
        let puts = self.tokenizer_files.into_iter().map(|(name, data)| {
            let path = format!("{folder}/tokenizer/{name}");
            written.push(path.clone());
            async move { (name, put(store, &path, data).await) }
        });
        // All run to their end, so that none appears after a failed attempt is cleared away.
        for (name, file) in join_all(puts).await {
            self.tokenizer.files.insert(name, file?);
        }
        let manifest = Manifest {
            fields: self.fields,
            reader_version: self.codec.reader_version().max(self.earlier_reader_version),
            ..Manifest::new(self.tokenizer, self.frame_tokens, self.earlier, self.ingest)
        };
        manifest.check().map_err(|what| {
            Error::invalid(format!("the new version could not be opened: {what}"))
        })?;
        let all = manifest.files().cloned().chain(self.attached);
        let (reused, files) = all.partition(|file| held.contains(&file.path));
        let path = format!("{folder}/manifest.json");
        written.push(path.clone());
        let commit = Commit {
            id,
            kind: Kind::Dataset,
            run: RUN.into(),
            generation: 0,
            counter: self.number,
            step: None,
            rewinds_to: None,
            root: put(store, &path, manifest.seal()?).await?,
            files,
            reused,
        };
        Ok((manifest, commit))
    }
}

fn check_next(state: &State, number: u64, location: &str) -> Result<()> {
    state.readable_after(0)?;
    let last = state.commits.last().map(|record| (record.commit.kind, record.commit.counter));
    let held = match last {
        None if state.runs.is_empty() && number == 1 => return Ok(()),
        Some((Kind::Dataset, last)) if last + 1 == number => return Ok(()),
        _ if number > 1 => {
            let message = format!("{location} changed while this append ran");
            return Err(Error::new(ErrorKind::Conflict, message).with_hint("run it again"));
        }
        Some((Kind::Dataset, _)) => "another dataset",
        _ => "checkpoints",
    };
    let message = format!("{location} already holds {held}");
    Err(Error::new(ErrorKind::Exists, message).with_hint("choose another place, or delete it"))
}
