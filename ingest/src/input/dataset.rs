//! Datasets as inputs. Each counts as one file, which is divided at its shards.

use std::{num::NonZero, sync::Arc};

use shardmill_shards::{Batch, Dataset, Entry, Manifest, Origin, Shard};
use shardmill_store::{Error, ErrorKind, Hash, Hasher, Result, literal};

use super::{
    Content, Emit, Part, Source, Span, Stores, Unit,
    companions::warn,
    find::{find, resolve},
};
use crate::{Format, Options};

/// The file by which a dataset's folder is known.
const FIRST_COMMIT: &str = "log/000000000001.json";

/// Consecutive documents of a dataset.
pub(crate) struct StoredBatch {
    pub dataset: Arc<Dataset>,
    pub batch: Batch,
    /// Stands for the documents in the hash of a task's records.
    pub identity: Hash,
}

/// One document of a dataset.
pub(crate) struct StoredDocument {
    pub dataset: Arc<Dataset>,
    stored: Arc<StoredBatch>,
    /// Its place in that batch.
    place: usize,
    /// The offsets at which its loss mask flips.
    pub flips: Vec<usize>,
    /// Whether it is a conversation or a pair, which may have loss on every token.
    pub is_conversation: bool,
    /// Its text, once a stage has needed that.
    pub text: Option<String>,
    /// Whether a stage has changed that text, so that the ids no longer hold.
    pub is_edited: bool,
}

impl StoredBatch {
    pub(crate) fn into_documents(self) -> impl Iterator<Item = StoredDocument> {
        let has_no_texts = has_only_conversations(self.dataset.manifest());
        let stored = Arc::new(self);
        (0..stored.batch.documents() as usize).map(move |place| {
            let flips = stored.batch.entry(place).flips();
            StoredDocument {
                dataset: Arc::clone(&stored.dataset),
                stored: Arc::clone(&stored),
                place,
                is_conversation: has_no_texts || !flips.is_empty(),
                flips,
                text: None,
                is_edited: false,
            }
        })
    }
}

/// Whether a dataset is known to hold no texts. The manifest has only its latest ingest's settings.
fn has_only_conversations(Manifest { ingest, .. }: &Manifest) -> bool {
    let fields = ["messages_field", "prompt_field", "completion_field"];
    fields.iter().any(|field| ingest["settings"][field].is_string())
        && ingest["history"][1].is_null()
        && ingest["reads_datasets"].is_null()
}

impl StoredDocument {
    /// Its ids, start and end tokens included, and its origin.
    pub(crate) fn entry(&self) -> Entry<'_> {
        self.stored.batch.entry(self.place)
    }

    /// Adds it as it is to a batch of the same vocabulary, and gives the number of its tokens.
    pub(crate) fn copy_to(&self, batch: &mut Batch, origin: Origin) -> u64 {
        // A buffer that grows by doubling would be copied once more, into pages not yet touched.
        if batch.documents() == 0 {
            batch.reserve(self.stored.batch.tokens());
        }
        batch.push_copy(&self.stored.batch, self.place, origin);
        let Entry { ids, width, .. } = self.entry();
        (ids.len() / width) as u64
    }
}

/// The latest version at `location`. The part names that version, so a later append changes nothing
/// for the tasks that read it.
pub(crate) fn pin(location: &str, stores: &mut Stores) -> Result<Part> {
    let name = location.trim_end_matches('/');
    let dataset = Dataset::open_in(stores.get(name)?, None)?;
    let manifest = dataset.manifest();
    let identity = identity(manifest);
    let bytes = manifest.shards.iter().map(stored_bytes).sum();
    let shards = 0..manifest.shards.len();
    Ok(Part {
        name: name.into(),
        size: bytes,
        // This changes whenever the documents do, which is all that a date is used for.
        date: NonZero::new(identity.0 as u64),
        format: Format::Parquet,
        span: Span::Shards { version: dataset.version(), identity, shards, bytes },
        folder: name.len(),
    })
}

/// A hash of the documents, their origins and fields, and of what their ids mean.
fn identity(Manifest { content_hash, tokenizer, shards, .. }: &Manifest) -> Hash {
    let mut hasher = Hasher::default();
    hasher.update(format!("{content_hash} {:?} {:?}", tokenizer.bos, tokenizer.eos).as_bytes());
    let files = tokenizer.files.values().chain(shards.iter().map(|shard| &shard.provenance));
    files.for_each(|file| hasher.update(&file.hash.0.to_le_bytes()));
    hasher.finish()
}

fn stored_bytes(shard: &Shard) -> u64 {
    shard.file.size + shard.provenance.size
}

/// The files that `argument` has found in `folder`, or else the datasets that they belong to. Those
/// under `out` are left out, and so are those within another.
pub(super) fn in_place_of(
    mut files: Vec<Part>,
    (argument, folder): (&str, &str),
    out: &str,
    stores: &mut Stores,
) -> Result<Vec<Part>> {
    let root = |file: &Part| {
        file.name.strip_suffix(FIRST_COMMIT).filter(|root| root.ends_with('/')).map(String::from)
    };
    let all: Vec<_> = files.iter().filter_map(root).collect();
    if all.is_empty() {
        return Ok(files);
    }
    let out = Some(resolve(out)).filter(|out| out.starts_with(&resolve(folder)));
    let is_input = |root: &&String| out.as_ref().is_none_or(|out| !resolve(root).starts_with(out));
    // A dataset within another was most likely made of it, and a split's always was.
    let is_outermost = |root: &&String| !all.iter().any(|it| it != *root && root.starts_with(it));
    let (roots, inner): (Vec<_>, Vec<_>) = all.iter().filter(is_input).partition(is_outermost);
    let is_split = |root: &String| {
        let shards = format!("{root}data/split-");
        files.iter().any(|file| file.name.starts_with(&shards))
    };
    let inner = inner.into_iter().filter(|root| !is_split(root));
    warn("left out, as each is a dataset within another; name it to read it", inner);
    files.retain(|file| !all.iter().any(|root| file.name.starts_with(root)));
    match (roots.first(), files.first()) {
        (None, _) => Ok(files),
        (Some(_), None) => roots.iter().map(|root| pin(root, stores)).collect(),
        // The dataset is probably made of those files, and so would repeat them.
        (Some(root), Some(file)) => Err(Error::invalid(format!(
            "{argument} holds both the dataset {root} and other files, such as {}",
            file.name
        ))
        .with_hint(format!(
            "name each input, or give a glob such as '{}*.jsonl'",
            literal(folder)
        ))),
    }
}

/// The first dataset among the inputs, whose tokenizer serves where none is given.
pub(crate) fn first(options: &Options) -> Result<Dataset> {
    let stores = &mut Stores::new(options.storage_timeout);
    for input in &options.inputs {
        let found = find(&Options { inputs: vec![input.clone()], ..options.clone() })?;
        if let Some(dataset) = found.first().map(|it| open(it, stores)).transpose()?.flatten() {
            return Ok(dataset);
        }
    }
    Err(Error::option("tokenizer", "is needed, unless an input is a dataset"))
}

/// The version of the dataset that `part` names, or `None` if it is no dataset.
pub(crate) fn open(part: &Part, stores: &mut Stores) -> Result<Option<Dataset>> {
    let Span::Shards { version, identity: pinned, .. } = part.span else { return Ok(None) };
    let dataset = Dataset::open_in(stores.get(&part.name)?, Some(version))?;
    if identity(dataset.manifest()) != pinned {
        let message = format!("{} was replaced while it was read; try again", part.name);
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(Some(dataset))
}

/// A part for each shard of `dataset`, which `whole` names.
pub(crate) fn divide(whole: &Part, dataset: &Dataset) -> Vec<Part> {
    let version = dataset.version();
    let identity = identity(dataset.manifest());
    let part = |(place, shard)| {
        let bytes = stored_bytes(shard);
        let span = Span::Shards { version, identity, shards: place..place + 1, bytes };
        Part { span, ..whole.clone() }
    };
    dataset.manifest().shards.iter().enumerate().map(part).collect()
}

/// Gives `take` the documents of the shards that `part` names, and their share of the stored bytes.
pub(crate) fn scan(
    dataset: &Arc<Dataset>,
    part: &Part,
    mut take: impl FnMut(StoredBatch, u64) -> Result<()>,
) -> Result<()> {
    let Span::Shards { identity, ref shards, .. } = part.span else { return Ok(()) };
    let Manifest { tokenizer, frame_tokens, shards: all, .. } = dataset.manifest();
    for shard in all.iter().take(shards.end).skip(shards.start) {
        let store = Arc::clone(dataset.store());
        let bytes_a_token = stored_bytes(shard) as f64 / shard.tokens as f64;
        let one = Dataset::of_shards(store, tokenizer.clone(), *frame_tokens, vec![shard.clone()])?;
        one.scan(|batch| {
            let bytes = (batch.tokens() as f64 * bytes_a_token) as u64;
            take(StoredBatch { dataset: Arc::clone(dataset), batch, identity }, bytes)
        })?;
    }
    Ok(())
}

pub(super) fn read(source: &Source, dataset: &Arc<Dataset>, emit: Emit) -> Result<()> {
    scan(dataset, &source.part, |stored, bytes| {
        source.advance(bytes);
        emit(Unit::Row, 1, Content::Stored(Box::new(stored)))
    })
}
