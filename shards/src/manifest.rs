//! The file that describes one version of a dataset.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardmill_store::{FileRef, Hash, Hasher, check_path, sealed::Sealed};

use crate::{
    content, frame,
    shard::{self, Geometry},
};

/// A dataset's versions are the commits of this run in the log.
pub(crate) const RUN: &str = "main";
/// Keeps every sum and product of counts far from overflow.
const MAX_TOKENS: u64 = 1 << 56;

/// One version of a dataset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The hash of the documents in order, their loss masks and the vocabulary. It does not depend
    /// on how they are stored.
    pub content_hash: Hash,
    /// The number of documents in all shards.
    pub documents: u64,
    /// The number of tokens in all shards.
    pub tokens: u64,
    /// The tokens that no loss mask excludes.
    pub loss_tokens: u64,
    /// The bytes of a stored id: 2, 3 or 4.
    pub token_width: usize,
    /// The tokens in each frame but a shard's last.
    pub frame_tokens: u64,
    /// What made the ids.
    pub tokenizer: TokenizerInfo,
    /// The shards, in the order of their documents.
    pub shards: Vec<Shard>,
    /// The names of the fields that are kept beside the origins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<String>,
    /// The writer's own record of its settings and counts.
    pub ingest: serde_json::Value,
    /// The version of the format that a reader needs for all shards. The seal stores it.
    #[serde(skip)]
    pub reader_version: u32,
}

impl Sealed for Manifest {
    const FORMAT: &'static str = "shardmill-dataset";
    const VERSION: u32 = 2;

    fn version(&self) -> u32 {
        self.reader_version
    }

    fn set_version(&mut self, version: u32) {
        self.reader_version = version;
    }
}

/// A file of whole documents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// Its frames and indexes.
    pub file: FileRef,
    /// The Parquet file that says where each document came from.
    pub provenance: FileRef,
    /// The number of its documents, which is at least one.
    pub documents: u64,
    /// The number of its tokens, of which each document has at least one.
    pub tokens: u64,
    /// The tokens that no loss mask excludes.
    pub loss_tokens: u64,
    /// Seeds its checksums, so that bytes of another shard never pass for its own.
    pub salt: u64,
    /// Its part of the content hash.
    pub content: Hash,
}

impl Shard {
    pub(crate) fn geometry(&self, frame_tokens: u64) -> Geometry {
        Geometry::new(self.file.size, self.documents, self.tokens.div_ceil(frame_tokens))
    }
}

/// The tokenizer of a dataset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenizerInfo {
    /// Its name or location, as the user gave it.
    pub name: String,
    /// The hash of the vocabulary, which is equal for files that differ only in form.
    pub hash: Hash,
    /// The library and version that made the ids.
    pub engine: String,
    /// The highest id, plus one.
    pub vocab_size: u64,
    /// The id that ends each document.
    pub eos: Option<u32>,
    /// The id that starts each document.
    pub bos: Option<u32>,
    /// The id that the tokenizer pads with.
    pub pad: Option<u32>,
    /// The ids with which the chat template ends an assistant's turn, so that a model that is
    /// trained on these conversations stops at them. Empty for any other dataset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turn_ends: Vec<u32>,
    /// The tokens that only the files beside `tokenizer.json` declare, as that file would list
    /// them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub added_tokens: Vec<serde_json::Value>,
    /// Its files by name, such as `tokenizer.json`.
    pub files: BTreeMap<String, FileRef>,
}

impl TokenizerInfo {
    /// Describes a vocabulary of (id, token), added tokens included, in any order.
    pub fn new<'a>(
        name: &str,
        engine: &str,
        vocabulary: impl IntoIterator<Item = (u32, &'a str)>,
    ) -> Self {
        let mut vocabulary: Vec<_> = vocabulary.into_iter().collect();
        vocabulary.sort_unstable();
        vocabulary.dedup();
        let mut hasher = Hasher::default();
        for (id, token) in &vocabulary {
            hasher.update(&id.to_le_bytes());
            hasher.update(&(token.len() as u32).to_le_bytes());
            hasher.update(token.as_bytes());
        }
        Self {
            name: name.into(),
            hash: hasher.finish(),
            engine: engine.into(),
            vocab_size: vocabulary.last().map_or(0, |(id, _)| u64::from(*id) + 1),
            eos: None,
            bos: None,
            pad: None,
            turn_ends: Vec::new(),
            added_tokens: Vec::new(),
            files: BTreeMap::new(),
        }
    }

    /// The fewest bytes that hold each of its ids.
    pub(crate) fn width(&self) -> usize {
        match self.vocab_size {
            ..=0x1_0000 => 2,
            0x1_0001..=0x100_0000 => 3,
            _ => 4,
        }
    }
}

impl Manifest {
    pub(crate) fn new(
        tokenizer: TokenizerInfo,
        frame_tokens: u64,
        shards: Vec<Shard>,
        ingest: serde_json::Value,
    ) -> Self {
        let total = |of: fn(&Shard) -> u64| shards.iter().map(of).fold(0, u64::saturating_add);
        let mut manifest = Self {
            content_hash: Hash::default(),
            documents: total(|shard| shard.documents),
            tokens: total(|shard| shard.tokens),
            loss_tokens: total(|shard| shard.loss_tokens),
            token_width: tokenizer.width(),
            frame_tokens,
            tokenizer,
            shards,
            fields: Vec::new(),
            ingest,
            reader_version: Self::VERSION,
        };
        manifest.content_hash = manifest.hash_of_parts();
        manifest
    }

    /// The content hash that the shards' parts add up to.
    pub(crate) fn hash_of_parts(&self) -> Hash {
        let join = |all, shard: &Shard| content::join(all, shard.content, shard.documents);
        let all = self.shards.iter().fold(Hash::default(), join);
        content::of_dataset(all, self.tokenizer.hash, self.documents, self.tokens)
    }

    /// Every file that it names.
    pub fn files(&self) -> impl Iterator<Item = &FileRef> {
        let shards = self.shards.iter().flat_map(|shard| [&shard.file, &shard.provenance]);
        self.tokenizer.files.values().chain(shards)
    }

    /// The size of all those files.
    pub fn stored_bytes(&self) -> u64 {
        self.files().fold(0, |sum, file| file.size.saturating_add(sum))
    }

    /// Checks all that readers rely on when they compute positions.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.token_width != self.tokenizer.width() || self.tokenizer.vocab_size > 1 << 32 {
            return Err(format!("ids of {} bytes do not suit its vocabulary", self.token_width));
        }
        self.tokenizer
            .files
            .keys()
            .try_for_each(|name| check_path(name).map_err(|e| e.to_string()))?;
        if !(1..=frame::MAX_TOKENS).contains(&self.frame_tokens) {
            return Err(format!("a frame cannot hold {} tokens", self.frame_tokens));
        }
        let total = |of: fn(&Shard) -> u64| {
            self.shards.iter().try_fold(0, |sum, shard| of(shard).checked_add(sum))
        };
        if self.tokens > MAX_TOKENS
            || total(|shard| shard.tokens) != Some(self.tokens)
            || total(|shard| shard.documents) != Some(self.documents)
            || total(|shard| shard.loss_tokens) != Some(self.loss_tokens)
        {
            return Err("its shards do not add up to its counts".into());
        }
        // So whoever has read a page of a shard's index knows that its counts are not made up.
        let impossible = |shard: &&Shard| {
            let headers = shard.tokens.div_ceil(self.frame_tokens) * frame::HEADER_BYTES as u64;
            let least = shard::HEADER_BYTES + headers;
            let most = least + frame::max_bytes(shard.tokens, self.token_width);
            !(1..=shard.tokens).contains(&shard.documents)
                || shard.loss_tokens > shard.tokens
                || !(least..=most).contains(&shard.geometry(self.frame_tokens).frames_end)
        };
        match self.shards.iter().find(impossible) {
            Some(shard) => Err(format!("the counts of {} do not fit its size", shard.file.path)),
            None => Ok(()),
        }
    }
}
