//! Writing one shard, as a stream: its header, its frames and then its indexes.

use std::collections::VecDeque;

use futures::{FutureExt, future::BoxFuture};
use parquet::errors::ParquetError;
use shardmill_store::{
    Error, FileWriter, Hash, Result, Store, checksum, compute_on_all_cores, cpu_pool, unique_id,
};

use super::Layout;
use crate::{
    Shard, Tokens,
    batch::Document,
    content, frame, provenance,
    shard::{HEADER_BYTES, encode_index, header},
};

/// The document index waits in memory for the shard's end, so this bounds it to 16 MiB.
const MAX_DOCUMENTS: usize = 1 << 21;
/// A reader holds a provenance file whole, and kept fields may be large.
const MAX_PROVENANCE_BYTES: u64 = 128 << 20;
/// Frames are compressed and written in groups of about this many tokens.
const GROUP_TOKENS: u64 = 1 << 18;

/// The paths of a shard and of its provenance.
pub(crate) fn paths(folder: &str, number: usize) -> [String; 2] {
    ["shard", "parquet"].map(|extension| format!("{folder}/{number:06}.{extension}"))
}

/// Encoded frames, and where each ends.
type FrameGroup = (Vec<u8>, Vec<u64>);

pub(crate) struct ShardWriter {
    layout: Layout,
    salt: u64,
    file: FileWriter,
    provenance_file: FileWriter,
    provenance: provenance::Encoder,
    /// The tokens that are in no group yet.
    pending: Tokens,
    /// The number of tokens that are in groups.
    grouped_tokens: u64,
    /// The number of documents that start among those tokens.
    grouped_documents: u64,
    groups: VecDeque<BoxFuture<'static, FrameGroup>>,
    document_ends: Vec<u64>,
    frame_offsets: Vec<u64>,
    loss_tokens: u64,
    content: Hash,
}

impl ShardWriter {
    pub(crate) async fn open(
        store: &dyn Store,
        [path, provenance_path]: &[String; 2],
        width: usize,
        layout: Layout,
        fields: &[String],
    ) -> Result<Self> {
        // 53 bits, which every reader of JSON keeps exactly.
        let salt = checksum(0, unique_id().as_bytes()) >> 11;
        let mut file = FileWriter::open(store, path, 0).await?;
        file.append(header(salt).into()).await?;
        Ok(Self {
            layout,
            salt,
            file,
            provenance_file: FileWriter::open(store, provenance_path, 0).await?,
            provenance: provenance::Encoder::new(fields).map_err(unencodable)?,
            pending: Tokens::new(width),
            grouped_tokens: 0,
            grouped_documents: 0,
            groups: VecDeque::new(),
            document_ends: Vec::new(),
            frame_offsets: vec![HEADER_BYTES],
            loss_tokens: 0,
            content: Hash::default(),
        })
    }

    fn tokens(&self) -> u64 {
        self.document_ends.last().copied().unwrap_or(0)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.tokens() >= self.layout.shard_tokens
            || self.document_ends.len() >= MAX_DOCUMENTS
            || self.provenance_file.size() >= MAX_PROVENANCE_BYTES
    }

    /// Adds a document whose tokens are among `tokens`.
    pub(crate) async fn push(&mut self, document: &Document, tokens: &Tokens) -> Result<()> {
        self.document_ends.push(self.tokens() + document.tokens.len() as u64);
        self.loss_tokens += document.loss_tokens;
        self.content = content::join(self.content, document.hash, 1);
        if self.provenance.push(&document.origin) {
            self.provenance_file.append(self.provenance.flush().map_err(unencodable)?).await?;
        }
        let group = GROUP_TOKENS.next_multiple_of(self.layout.frame_tokens) as usize;
        let mut rest = document.tokens.clone();
        while !rest.is_empty() {
            let end = rest.end.min(rest.start + group - self.pending.len());
            self.pending.extend(tokens, rest.start..end);
            rest.start = end;
            if self.pending.len() == group {
                self.start_group();
                self.drain(2 * cpu_pool().current_num_threads()).await?;
            }
        }
        Ok(())
    }

    fn start_group(&mut self) {
        let mut next = Tokens::new(self.pending.width);
        next.ids.reserve(self.pending.ids.len());
        let tokens = std::mem::replace(&mut self.pending, next);
        let salt = self.salt;
        let Layout { codec, frame_tokens, .. } = self.layout;
        let first = self.grouped_tokens / frame_tokens;
        let mut documents = self.grouped_documents;
        self.grouped_tokens += tokens.len() as u64;
        self.grouped_documents += tokens.starts.len() as u64;
        let encode = move || {
            let mut data = Vec::with_capacity(tokens.ids.len());
            let mut ends = Vec::new();
            let size = frame_tokens as usize;
            for (start, number) in (0..tokens.len()).step_by(size).zip(first..) {
                let mut part = Tokens::new(tokens.width);
                part.extend(&tokens, start..tokens.len().min(start + size));
                frame::encode(&part, documents, salt, number, codec, &mut data);
                documents += part.starts.len() as u64;
                ends.push(data.len() as u64);
            }
            (data, ends)
        };
        self.groups.push_back(compute_on_all_cores(encode).boxed());
    }

    /// Writes the oldest groups: those that are done, and more until at most `keep` are under way.
    async fn drain(&mut self, keep: usize) -> Result<()> {
        while let (under_way, Some(group)) = (self.groups.len(), self.groups.front_mut()) {
            let done = if under_way > keep { Some(group.await) } else { group.now_or_never() };
            let Some((data, ends)) = done else { break };
            self.groups.pop_front();
            let start = self.file.size();
            self.frame_offsets.extend(ends.iter().map(|end| start + end));
            self.file.append(data.into()).await?;
        }
        Ok(())
    }

    /// Makes both files durable.
    pub(crate) async fn finish(mut self) -> Result<Shard> {
        if !self.pending.is_empty() {
            self.start_group();
        }
        self.drain(0).await?;
        for array in [&self.document_ends, &self.frame_offsets] {
            self.file.append(encode_index(array, self.salt, self.file.size()).into()).await?;
        }
        let (documents, tokens) = (self.document_ends.len() as u64, self.tokens());
        self.provenance_file.append(self.provenance.finish().map_err(unencodable)?).await?;
        // Both run to their end, so that neither appears after a failed attempt is cleared away.
        let (file, provenance) = futures::join!(self.file.finish(), self.provenance_file.finish());
        let file = file?;
        let provenance = provenance?;
        let Self { loss_tokens, salt, content, .. } = self;
        Ok(Shard { file, provenance, documents, tokens, loss_tokens, salt, content })
    }
}

fn unencodable(error: ParquetError) -> Error {
    Error::invalid(format!("cannot encode the documents' provenance: {error}"))
}
