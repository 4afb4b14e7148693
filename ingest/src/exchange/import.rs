//! Another tool's tokens, made into a dataset as they are.

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use serde_json::json;
use shardmill_shards::{Batch, Codec, Layout, Origin, TokenizerInfo, Writer};
use shardmill_store::{Bytes, Error, Hash, Result};

use super::{
    TokenFormat,
    array::Array,
    files::{self, TokenFile},
    flat, megatron, parquet,
};
use crate::{
    Counts, Options,
    tokenizer::{Files, Tokenizer},
};

pub(super) const IDS_AT_ONCE: u64 = 1 << 16;
const BATCH_TOKENS: u64 = 1 << 18;
/// Ten times the longest novels. A longer run of ids goes on as the next document.
const MAX_DOCUMENT_TOKENS: usize = 1 << 25;
/// Far above any tokenizer's, so a higher id means that the file is being read wrongly.
const MAX_UNSTATED_VOCABULARY: u64 = 1 << 24;

/// The settings of an import, which are also the flags of `shardmill data import`.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ImportOptions {
    /// A file, a folder, a quoted glob or Megatron's prefix: a path or a URL
    #[arg(value_name = "SRC")]
    pub source: String,
    /// Where the dataset goes
    #[arg(value_name = "DST")]
    pub out: String,
    /// What to read
    #[arg(long)]
    pub format: TokenFormat,
    /// The tokenizer that made the ids, as for ingest. Without it they cannot be shown as text
    #[arg(long, value_name = "NAME|FILE")]
    pub tokenizer: Option<String>,
    /// Without a tokenizer, how many ids there are [default: found by reading all twice]
    #[arg(long, value_name = "N", conflicts_with = "tokenizer")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 32))]
    pub vocab_size: Option<u64>,
    /// The token that ends each document, or its id if there is no tokenizer [default: the tokenizer's]
    #[arg(long, value_name = "TOKEN|ID|none")]
    pub eos: Option<String>,
    /// The ids of a file with no header or index [default: uint16, or uint32 if the vocabulary needs it]
    #[arg(long)]
    pub dtype: Option<IdType>,
    /// The Parquet column that holds the ids [default: input_ids]
    #[arg(long, value_name = "NAME")]
    pub ids_field: Option<String>,
    /// How shards are compressed
    #[arg(long, value_name = "lz|zstd|none", default_value = "lz")]
    pub codec: Codec,
}

impl ImportOptions {
    /// The defaults, with the settings that have none.
    pub fn new(source: &str, out: &str, format: TokenFormat) -> Self {
        let source = source.into();
        let out = out.into();
        let codec = Codec::default();
        let (tokenizer, vocab_size, eos, dtype, ids_field) = Default::default();
        Self { source, out, format, tokenizer, vocab_size, eos, dtype, ids_field, codec }
    }
}

/// The type of little-endian ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum IdType {
    /// Two bytes
    Uint16,
    /// Four bytes
    #[value(alias = "int32")]
    Uint32,
    /// Eight bytes
    Int64,
}

/// What an import made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Imported {
    /// Its location.
    pub dataset: String,
    /// The hash of its documents and its vocabulary.
    pub content_hash: Hash,
    /// The highest id that it may hold, plus one.
    pub vocab_size: u64,
    /// The id that ends each document.
    pub eos: Option<u32>,
    /// The number of files that were read.
    pub files: u64,
    /// The number of documents.
    pub documents: u64,
    /// The documents without tokens, which were left out.
    pub empty: u64,
    /// The number of tokens.
    pub tokens: u64,
}

/// Makes a dataset, which becomes visible whole or not at all. `progress` hears of the bytes read,
/// roughly, and of all.
pub fn import(options: &ImportOptions, mut progress: impl FnMut(u64, u64)) -> Result<Imported> {
    let store = shardmill_store::open(&options.out)?;
    let files = files::find(options)?;
    let (tokenizer, tokenizer_files) = match &options.tokenizer {
        Some(name) => named_tokenizer(name, options)?,
        None => (unknown_tokenizer(&files, options, &mut progress)?, Vec::new()),
    };
    let layout = Layout { codec: options.codec, ..Layout::default() };
    let mut writer = Writer::create(store, tokenizer.clone(), tokenizer_files, layout)?;
    let mut sink = Sink::new(&tokenizer, Some(&mut writer), &mut progress);
    sink.read(&files, options)?;
    let Sink { counts, cut, unended, .. } = sink;
    if cut > 0 {
        log::warn!(
            "{cut} times, {MAX_DOCUMENT_TOKENS} tokens passed without a document's end, so a new \
             one was begun; check the end token"
        );
    }
    if let Some(eos) = tokenizer.eos.filter(|_| unended > counts.files + cut) {
        log::warn!("{unended} documents do not end with id {eos}; they are kept as they are");
    }
    if counts.documents == 0 {
        return Err(Error::invalid(format!("there are no tokens in {}", options.source)));
    }
    let dataset = writer.commit(json!({ "imported": options, "counts": counts }))?;
    Ok(Imported {
        dataset: dataset.store().location().into(),
        content_hash: dataset.manifest().content_hash,
        vocab_size: tokenizer.vocab_size,
        eos: tokenizer.eos,
        files: counts.files,
        documents: counts.documents,
        empty: counts.empty,
        tokens: counts.tokens,
    })
}

fn named_tokenizer(
    name: &str,
    options: &ImportOptions,
) -> Result<(TokenizerInfo, Vec<(String, Bytes)>)> {
    let files = Files::fetch(name, None)?;
    let settings =
        Options { eos: options.eos.clone(), bos: Some("none".into()), ..Options::default() };
    let info = Tokenizer::load(&files, &settings)?.info;
    Ok((TokenizerInfo { engine: "another tool".into(), ..info }, files.stored()))
}

/// All that is known of it is its size, so only datasets of the same size can be mixed.
fn unknown_tokenizer(
    files: &[TokenFile],
    options: &ImportOptions,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<TokenizerInfo> {
    let eos = options.eos.as_deref().filter(|eos| *eos != "none").map(str::parse).transpose();
    let eos = eos.map_err(|_| {
        Error::invalid("the end token cannot be looked up")
            .with_hint("without {tokenizer}, give {eos} as an id")
    })?;
    let up_to = |highest: u32| {
        let name = format!("of {} unnamed ids", u64::from(highest) + 1);
        TokenizerInfo { eos, ..TokenizerInfo::new(&name, "another tool", [(highest, "")]) }
    };
    let highest = match options.vocab_size {
        Some(size) => u32::try_from(size.wrapping_sub(1)).ok().filter(|top| eos <= Some(*top)),
        None => {
            let mut sink = Sink::new(&up_to(MAX_UNSTATED_VOCABULARY as u32 - 1), None, progress);
            sink.read(files, options)?;
            eos.max(Some(sink.highest))
        }
    };
    highest.map(up_to).ok_or_else(|| {
        Error::invalid("the end token is outside the vocabulary")
            .with_hint("{vocab_size} must be above {eos}")
    })
}

/// Takes the ids of one document after another. Without a writer, it only finds the highest.
pub(super) struct Sink<'a> {
    writer: Option<&'a mut Writer>,
    progress: &'a mut dyn FnMut(u64, u64),
    tokenizer: TokenizerInfo,
    batch: Batch,
    /// The origin of the document under way.
    origin: Origin,
    ids: Vec<u32>,
    loss: Vec<bool>,
    counts: Counts,
    /// The bytes behind, for progress.
    done: u64,
    highest: u32,
    cut: u64,
    unended: u64,
}

impl<'a> Sink<'a> {
    fn new(
        tokenizer: &TokenizerInfo,
        writer: Option<&'a mut Writer>,
        progress: &'a mut dyn FnMut(u64, u64),
    ) -> Self {
        let batch = Batch::new(tokenizer);
        let tokenizer = tokenizer.clone();
        let (origin, ids, loss, counts, done, highest, cut, unended) = Default::default();
        Self {
            writer,
            progress,
            tokenizer,
            batch,
            origin,
            ids,
            loss,
            counts,
            done,
            highest,
            cut,
            unended,
        }
    }

    fn read(&mut self, files: &[TokenFile], options: &ImportOptions) -> Result<()> {
        self.counts.files = files.len() as u64;
        self.counts.input_bytes = files.iter().map(|file| file.size).sum();
        // Only a vocabulary that the user has stated says how wide the ids must be.
        let stated = options.tokenizer.is_some() || options.vocab_size.is_some();
        let wide = stated && self.tokenizer.vocab_size > 1 << 16;
        for file in files {
            let end = self.done + file.size;
            self.origin = Origin::new(file.name.clone(), 1);
            match options.format {
                TokenFormat::Megatron => megatron::read(file, self),
                TokenFormat::Bin => flat::read(file, options.dtype, wide, self),
                TokenFormat::Parquet => parquet::read(file, options.ids_field.as_deref(), self),
            }?;
            self.done = end;
        }
        self.flush()
    }

    pub(super) fn eos(&self) -> Option<u32> {
        self.tokenizer.eos
    }

    /// The error for a fault of the document under way.
    pub(super) fn fault(&self, what: String) -> Error {
        Error::invalid(format!("{}, document {}: {what}", self.origin.file, self.origin.row))
    }

    /// Records that more of the file has been read.
    pub(super) fn advance(&mut self, bytes: u64) {
        self.done += bytes;
    }

    /// Adds the next `count` of `ids` to the document, and as many of `loss`.
    pub(super) fn copy(
        &mut self,
        ids: &mut Array,
        count: u64,
        mut loss: Option<&mut Array>,
    ) -> Result<()> {
        for at in (0..count).step_by(IDS_AT_ONCE as usize) {
            let count = IDS_AT_ONCE.min(count - at);
            let loss = loss.as_mut().map(|loss| loss.raw(count)).transpose()?;
            let loss: Option<Vec<_>> = loss.map(|loss| loss.iter().map(|on| *on != 0).collect());
            self.advance(count * ids.int.bytes);
            self.extend(ids.take(count)?, loss.as_deref())?;
        }
        Ok(())
    }

    pub(super) fn extend(&mut self, ids: &[i64], loss: Option<&[bool]>) -> Result<()> {
        let size = self.tokenizer.vocab_size;
        let highest = ids.iter().map(|id| id.cast_unsigned()).max().unwrap_or(0);
        if highest >= size {
            return Err(self
                .fault(format!("id {} is outside a vocabulary of {size}", highest.cast_signed()))
                .with_hint("check {tokenizer} or {vocab_size}, and {dtype}"));
        }
        self.highest = self.highest.max(highest as u32);
        if self.ids.len() >= MAX_DOCUMENT_TOKENS {
            self.cut += 1;
            self.push(None)?;
        }
        self.ids.extend(ids.iter().map(|id| *id as u32));
        self.loss.extend(loss.unwrap_or_default());
        Ok(())
    }

    /// Ends the document, which the file calls `id`.
    pub(super) fn end(&mut self, id: Option<String>) -> Result<()> {
        self.push(id)?;
        self.origin.row += 1;
        Ok(())
    }

    pub(super) fn end_if_begun(&mut self) -> Result<()> {
        if self.ids.is_empty() { Ok(()) } else { self.end(None) }
    }

    fn push(&mut self, id: Option<String>) -> Result<()> {
        self.counts.records += 1;
        if self.ids.is_empty() {
            self.counts.empty += 1;
            return Ok(());
        }
        self.counts.documents += 1;
        self.counts.tokens += self.ids.len() as u64;
        self.unended += u64::from(self.ids.last() != self.tokenizer.eos.as_ref());
        let loss = self.loss.contains(&false).then_some(&self.loss[..]);
        self.batch.push(&self.ids, loss, Origin { id, ..self.origin.clone() })?;
        self.ids.clear();
        self.loss.clear();
        if self.batch.tokens() >= BATCH_TOKENS { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let batch = std::mem::replace(&mut self.batch, Batch::new(&self.tokenizer));
        (self.progress)(self.done, self.counts.input_bytes);
        self.writer.as_mut().map_or(Ok(()), |writer| writer.write(&batch))
    }
}
