//! An ingest that is ready to run: its workspace, its tokenizer, and its inputs cut into tasks.

use std::sync::Arc;

use serde_json::json;
use shardmill_shards::{Dataset, Draft, Layout, Shard};
use shardmill_store::{Hash, Result, unique_id};

use super::{history, request::Request, splits};
use crate::{
    dedup::KEYS_VERSION,
    input::{Part, Reader},
    options::distinct,
    plan,
    tasks::{Context, Receipt, Schedule, Workspace, hash_of, tokenize},
    tokenizer::Tokenizer,
};

/// The size of the later tasks, where the input is not divided.
const STREAM_TASK_BYTES: u64 = 1 << 30;

pub(super) struct Job {
    pub workspace: Workspace,
    pub tokenizer: Arc<Tokenizer>,
    /// The parts that each task tokenizes.
    pub tasks: Vec<Vec<Part>>,
    pub names: Vec<Hash>,
    earlier: Vec<Shard>,
}

impl Job {
    pub(super) fn new(request: &Request) -> Result<Self> {
        let &Request { options, ref store, ref files, .. } = request;
        let datasets = &request.datasets;
        let version = request.version();
        Draft::check_next(store, version)?;
        splits::check_append(options, request.base.as_ref())?;
        let mut reader = Reader::new(options);
        let (tokenizer, options) = request.load_tokenizer()?;
        let task_bytes = options.task_bytes.map_or_else(|| plan::task_bytes(files), u64::from);
        let task_bytes = (!request.is_stream()).then_some(task_bytes);
        let tasks = plan::cut(&mut reader, files, task_bytes)?;
        request.pins.save(&**store)?;

        // Other inputs, or skipping bad records, change nothing in a task that has none.
        let mut settings = history::settings(&options);
        (settings["inputs"], settings["on_error"]) = Default::default();
        let tokenizer_files = request.tokenizer.hash();
        let base = request.base.as_ref();
        let once = request.is_stream().then(unique_id);
        let base = base.map(Dataset::manifest);
        // Work that another release or engine has left unfinished is done again.
        let made_by = (env!("CARGO_PKG_VERSION"), &tokenizer.info.engine);
        let selection_files = request.selection.hash();
        let stored = base.into_iter().chain(datasets.inputs.iter().map(Dataset::manifest));
        let fields =
            distinct(stored.flat_map(|manifest| &manifest.fields).chain(&options.kept_fields()));
        let other_shards = datasets.other_shards.clone();
        let others = other_shards.last().map_or(0, |shard| shard.documents.end);
        let reads_datasets = !datasets.inputs.is_empty();
        let meets_stored = options.append || others > 0 || reads_datasets;
        if options.copies_sought().is_some() {
            settings["keys"] = json!((KEYS_VERSION, meets_stored, hash_of(&other_shards)));
        }
        settings["columns"] = json!(fields);
        // Without a tokenizer of its own, the first dataset says how documents start and end.
        settings["vocabulary"] =
            json!((tokenizer.info.hash, tokenizer.info.bos, tokenizer.info.eos));
        let context = Context {
            options,
            settings: hash_of(&(settings, tokenizer_files, selection_files, made_by, once)),
            tokenizer_files,
            tokenizer: tokenizer.info.clone(),
            selection_files,
            selection: Arc::clone(&request.selection).into(),
            fields,
            version,
            frame_tokens: base.map_or(Layout::default().frame_tokens, |base| base.frame_tokens),
            task_bytes,
            earlier: others + base.map_or(0, |base| base.documents),
            other_shards,
            meets_stored,
            reads_datasets,
        };
        let workspace = Workspace { context: Arc::new(context), store: Arc::clone(store) };
        let names = tasks.iter().map(|task| tokenize::name(&workspace, task)).collect();
        let earlier = base.map(|base| base.shards.clone()).unwrap_or_default();
        Ok(Self { workspace, tokenizer: Arc::new(tokenizer), tasks, names, earlier })
    }

    pub(super) fn schedule(&self, tokenized: Vec<Receipt>) -> Schedule {
        let task_bytes = self.workspace.context.task_bytes.unwrap_or(STREAM_TASK_BYTES);
        Schedule::new(&self.names, tokenized, self.earlier.clone(), task_bytes)
    }
}
