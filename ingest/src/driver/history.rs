//! What the manifest keeps of how each version was made, so that the same ingest is recognised.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardmill_shards::Dataset;
use shardmill_store::{FileRef, Hash, Hasher, Location};

use crate::{Counts, Options, Special, Summary, input::Part, split::Values, tasks::hash_of};

/// The options that are always among the settings. Any other is there only if it is used, so that
/// a new option leaves the fingerprints of stored datasets as they are.
const ALWAYS: [&str; 10] = [
    "inputs",
    "format",
    "text_field",
    "id_field",
    "on_error",
    "eos",
    "bos",
    "parse_special_tokens",
    "codec",
    "shard_tokens",
];
/// The options that say where and how the work is done, and not what it makes.
const NEVER: [&str; 11] = [
    "tokenizer",
    "tokenizer_files",
    "out",
    "threads",
    "storage_timeout",
    "append",
    "max_rejected",
    "task_bytes",
    "executor",
    "finish",
    "dry_run",
];

/// The ingest that made one version.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct IngestRecord {
    /// The hash of the settings, the tokenizer's files, and the inputs' names and sizes.
    pub fingerprint: Hash,
    /// The hash of the records as they were read, in tasks of `task_bytes` or else in one.
    pub input_hash: Hash,
    pub task_bytes: Option<u64>,
    #[serde(default)]
    pub tasks: u64,
    pub eos: Option<Special>,
    pub bos: Option<Special>,
    pub counts: Counts,
    pub rejects: Option<FileRef>,
    pub dropped: Option<FileRef>,
    /// How the dropped documents can be read again, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<Inputs>,
    /// The values of `split_by` that it met.
    #[serde(default, skip_serializing_if = "Values::is_empty")]
    pub values: Values,
    /// Whether a dataset was among its inputs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reads_datasets: bool,
}

/// Where and how an ingest read its records.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Inputs {
    pub settings: Value,
    /// The working directory, if an input's path is relative.
    pub folder: Option<String>,
    pub stamp: Hash,
}

impl Inputs {
    pub(super) fn of(options: &Options, files: &[Part]) -> Self {
        let folder = working_folder().filter(|_| options.inputs.iter().any(|it| is_relative(it)));
        Self { settings: settings(options), folder, stamp: stamp(files) }
    }
}

/// The hash of the files' sizes and dates.
pub(super) fn stamp(files: &[Part]) -> Hash {
    hash_of(&files.iter().map(|file| (file.size, file.date)).collect::<Vec<_>>())
}

pub(super) fn working_folder() -> Option<String> {
    std::env::current_dir().ok()?.into_os_string().into_string().ok()
}

pub(super) fn is_relative(input: &str) -> bool {
    input != "-" && Location::parse(input).local_path().is_some_and(|path| !path.starts_with('/'))
}

pub(super) fn settings(options: &Options) -> Value {
    let mut settings = json!(options);
    let defaults = json!(Options::default());
    settings["bos"] = options.given_bos().into();
    settings["eos"] = options.given_eos().into();
    if let Some(settings) = settings.as_object_mut() {
        settings.retain(|name, value| {
            ALWAYS.contains(&&**name) || (!NEVER.contains(&&**name) && *value != defaults[name])
        });
    }
    settings
}

pub(super) fn fingerprint(options: &Options, tokenizer_files: Hash, files: &[Part]) -> Hash {
    let mut hasher = Hasher::default();
    hasher.update(format!("{} {tokenizer_files}", settings(options)).as_bytes());
    for Part { name, size, .. } in files {
        hasher.update(format!("{name}\0{size}\0").as_bytes());
    }
    hasher.finish()
}

/// Combines the hashes of the tasks' records.
pub(super) fn input_hash(tasks: Vec<Hash>) -> Hash {
    match tasks[..] {
        [only] => only,
        _ => Hash::of(
            tasks.iter().map(|hash| hash.0.to_le_bytes()).collect::<Vec<_>>().as_flattened(),
        ),
    }
}

/// The ingests that made a dataset, oldest first.
pub(super) fn read(dataset: &Dataset) -> Vec<IngestRecord> {
    let entry = &dataset.manifest().ingest;
    let only = |_| IngestRecord::deserialize(entry).into_iter().collect();
    Vec::deserialize(&entry["history"]).unwrap_or_else(only)
}

impl IngestRecord {
    /// The manifest's `ingest`: this ingest, with counts that go on from those of `base`.
    pub(super) fn manifest_entry(&self, options: &Options, base: Option<&Dataset>) -> Value {
        let mut counts = self.counts.clone();
        if let Some(manifest) = base.map(Dataset::manifest) {
            let (documents, tokens) = (manifest.documents, manifest.tokens);
            let earlier = Counts::deserialize(&manifest.ingest["counts"]).unwrap_or_default();
            let records = earlier.records.max(documents);
            counts.add(&Counts { records, documents, tokens, ..earlier });
        }
        let mut entry = json!(Self { counts, ..self.clone() });
        entry["settings"] = settings(options);
        entry["history"] = json!([base.map(read).unwrap_or_default(), vec![self.clone()]].concat());
        entry
    }

    /// `dataset` is its version or a later one.
    pub(super) fn summary(self, dataset: &Dataset, already_done: bool) -> Summary {
        let manifest = dataset.manifest();
        let store = dataset.store();
        Summary {
            dataset: store.location().into(),
            version: dataset.version(),
            already_done,
            content_hash: manifest.content_hash,
            shards: manifest.shards.len() as u64,
            stored_bytes: manifest.stored_bytes(),
            engine: manifest.tokenizer.engine.clone(),
            eos: self.eos,
            bos: self.bos,
            loss_share: (manifest.loss_tokens < manifest.tokens)
                .then(|| manifest.loss_tokens as f64 / manifest.tokens as f64),
            tasks: self.tasks,
            resumed_tasks: 0,
            rejects_file: self.rejects.map(|file| store.url(&file.path)),
            dropped_file: self.dropped.map(|file| store.url(&file.path)),
            splits: Vec::new(),
            estimate: None,
            counts: self.counts,
        }
    }
}
