//! What is asked for, and whether the output holds it already.

use std::{path::Path, sync::Arc};

use shardmill_shards::{Codec, Dataset, TokenizerInfo};
use shardmill_store::{Error, ErrorKind, Hash, Optional, Result, Store};

use super::{
    datasets::Datasets,
    history::{self, IngestRecord},
};
use crate::{
    Options, Progress, Step, Summary,
    input::{self, Part, Pins, Reader},
    plan,
    select::Selection,
    summary::Report,
    tasks::{hash_of, tokenize, work_folder},
    tokenizer::{Files, Tokenizer},
};

/// What the manifests of the first release name as their engine. The changelog lists its faults.
const FAULTY_ENGINES: [&str; 2] = ["tokenizers 1.0.0-rc", "tokenizers 0.23"];

/// Who reads the input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Readers {
    ThisProcess,
    ManyProcesses,
}

pub(super) struct Request<'a> {
    pub options: &'a Options,
    pub pins: Pins,
    pub store: Arc<dyn Store>,
    pub files: Vec<Part>,
    pub datasets: Datasets,
    pub tokenizer: Files,
    pub selection: Arc<Selection>,
    pub fingerprint: Hash,
    /// The fingerprint that the same command has stored in a dataset from when zstd was the
    /// default.
    zstd_fingerprint: Option<Hash>,
    /// The latest version at the output.
    pub base: Option<Dataset>,
}

impl<'a> Request<'a> {
    pub(super) fn open(options: &'a Options, readers: Readers) -> Result<Self> {
        options.check()?;
        let store = options.open_output()?;
        if shardmill_store::inspect(store.location(), options.storage_timeout, |path: &Path| {
            Ok(path.is_file())
        })? {
            let message = format!("{} is a file", options.out);
            return Err(Error::invalid(message).with_hint("give {out} a folder for the dataset"));
        }
        let base = latest(&store)?;
        let folder = work_folder(base.as_ref().map_or(0, Dataset::version) + 1);
        let pins = Pins::find(options, &*store, &folder)?;
        let pinned = pins.held(options);
        let files = input::find(&pinned)?;
        if let Some(Part { name, .. }) =
            files.iter().find(|file| readers == Readers::ManyProcesses && file.is_stream())
        {
            return Err(Error::invalid(format!(
                "{name} can be read only once, by one process; save it in a file to share the work"
            )));
        }
        let tokenizer = Files::of(&pinned)?;
        let selection = Arc::new(Selection::load(&pinned)?);
        let read = selection.hash().map_or(tokenizer.hash(), |it| hash_of(&(tokenizer.hash(), it)));
        let datasets = Datasets::open(&pinned, &files)?;
        let others = &datasets.other_shards;
        let read = if others.is_empty() { read } else { hash_of(&(read, others)) };
        let fingerprint = history::fingerprint(options, read, &files);
        let zstd_fingerprint = (base.is_some() && options.codec == Codec::default()).then(|| {
            let options = Options { codec: Codec::Zstd, ..options.clone() };
            history::fingerprint(&options, read, &files)
        });
        Ok(Self {
            options,
            pins,
            store,
            files,
            datasets,
            tokenizer,
            selection,
            fingerprint,
            zstd_fingerprint,
            base,
        })
    }

    /// Looks at the output again, and says whether it has gained a version.
    pub(super) fn refresh(&mut self) -> Result<bool> {
        let before = self.version();
        self.base = latest(&self.store)?;
        Ok(self.version() > before)
    }

    /// The version that it would make.
    pub(super) fn version(&self) -> u64 {
        self.base.as_ref().map_or(0, Dataset::version) + 1
    }

    /// Whether the input can be read only once.
    pub(super) fn is_stream(&self) -> bool {
        self.files.iter().any(Part::is_stream)
    }

    pub(super) fn reporter<P: FnMut(Progress)>(
        &self,
        mut progress: P,
    ) -> impl FnMut(Step, u64, u64) + use<P> {
        let bytes = tokenize::bytes(&self.files);
        let is_stream = self.is_stream();
        let later = Vec::from_iter(Step::later(self.options, self.base.is_some()));
        move |step, done, tokens| {
            let (stage, total) = match later.iter().position(|later| *later == step) {
                Some(place) => (place + 2, Step::WHOLE),
                None => (1, if is_stream { 0 } else { bytes }),
            };
            progress(Progress { step, stage, stages: later.len() + 1, done, total, tokens });
        }
    }

    /// The earlier ingests with the same settings, and inputs of the same names and sizes.
    pub(super) fn similar_ingests(&self) -> impl Iterator<Item = IngestRecord> {
        let history = self.base.iter().flat_map(history::read);
        history.rev().filter(|made| {
            made.fingerprint == self.fingerprint || Some(made.fingerprint) == self.zstd_fingerprint
        })
    }

    /// The summary, if this very ingest has been done. Otherwise the output must have room for it.
    pub(super) fn already_done(&self, report: Report) -> Result<Option<Summary>> {
        let Some(dataset) = &self.base else { return Ok(None) };
        warn_if_faulty(dataset);
        // A stream that is to be appended is compared once it is tokenized.
        if !(self.is_stream() && self.options.append) {
            let mut found = None;
            for made in self.similar_ingests() {
                // Neither a size nor a date proves that a file is unchanged, so the inputs are
                // read.
                if found.is_none_or(|(task_bytes, _)| task_bytes != made.task_bytes) {
                    found = Some((made.task_bytes, self.input_hash(made.task_bytes, report)?));
                }
                if found == Some((made.task_bytes, made.input_hash)) {
                    return Ok(Some(made.summary(dataset, true)));
                }
            }
        }
        if self.options.append {
            return Ok(None);
        }
        let message = format!(
            "{} already holds another dataset, made from other inputs or settings",
            self.options.out
        );
        Err(Error::new(ErrorKind::Exists, message)
            .with_hint("give another {out}, delete that one, or add to it with {append}"))
    }

    fn input_hash(&self, task_bytes: Option<u64>, report: Report) -> Result<Hash> {
        let tasks = plan::cut(&mut Reader::new(self.options), &self.files, task_bytes)?;
        let sizes: Vec<_> = tasks.iter().map(|task| tokenize::bytes(task)).collect();
        let mut hashes = vec![Hash::default(); tasks.len()];
        let mut behind = 0;
        tokenize::hash_inputs(self.options, tasks, |place, digest| {
            (hashes[place], behind) = (digest.hash, behind + sizes[place]);
            report(Step::Checking, behind, 0);
        })?;
        Ok(history::input_hash(hashes))
    }

    /// The tokenizer, and the options with which other machines load the same. Without `--bos`, an
    /// append starts its documents as the dataset does. Without a tokenizer, they start and end as
    /// those of the input datasets do.
    pub(super) fn load_tokenizer(&self) -> Result<(Tokenizer, Options)> {
        let mut options = self.pins.held(self.options);
        let model = self.datasets.model(&options);
        let as_option = |id: Option<u32>| Some(id.map_or("none".into(), |id| id.to_string()));
        let inherited = model.filter(|_| options.given_eos().is_none());
        if let Some(theirs) = inherited {
            options.eos = as_option(theirs.eos);
        }
        let copier = self.datasets.copier(self.options)?.filter(|_| !self.selection.reads_text());
        if let Some(copier) = &copier {
            options.bos = as_option(copier.info.bos);
        }
        let mut tokenizer =
            copier.map_or_else(|| Tokenizer::load(&self.tokenizer, &options), Ok)?;
        if let Some(theirs) = self.base.as_ref().map(|base| &base.manifest().tokenizer).or(model)
            && options.given_bos().is_none()
            && theirs.hash == tokenizer.info.hash
            && theirs.bos != tokenizer.info.bos
        {
            options.bos = as_option(theirs.bos);
            tokenizer = Tokenizer::load(&self.tokenizer, &options)?;
            if let Some(bos) = &mut tokenizer.bos {
                bos.source = "the dataset".into();
            }
        }
        if let Some(eos) = tokenizer.eos.as_mut().filter(|_| inherited.is_some()) {
            eos.source = "the dataset".into();
        }
        self.check_tokenizer(&tokenizer.info)?;
        self.datasets.check(&tokenizer, self.options, self.selection.reads_text())?;
        self.datasets.describe(&mut tokenizer.info);
        self.datasets.inputs.iter().for_each(warn_if_faulty);
        Ok((tokenizer, options))
    }

    /// Fails unless documents made with `ours` can follow those that are there.
    fn check_tokenizer(&self, ours: &TokenizerInfo) -> Result<()> {
        let Some(base) = &self.base else { return Ok(()) };
        let theirs = &base.manifest().tokenizer;
        let id = |id: Option<u32>| id.map_or("none".into(), |id| format!("id {id}"));
        let (option, then, now) = match () {
            () if theirs.hash != ours.hash => (
                "tokenizer",
                theirs.name.clone(),
                format!("{}, whose vocabulary differs", ours.name),
            ),
            () if theirs.eos != ours.eos => ("eos", id(theirs.eos), id(ours.eos)),
            () if theirs.bos != ours.bos => ("bos", id(theirs.bos), id(ours.bos)),
            () => return Ok(()),
        };
        Err(Error::invalid(format!(
            "{} was made with {option} {then}, and this append has {now}",
            self.options.out
        ))
        .with_hint(format!("give the same {{{option}}}, or another {{out}}")))
    }
}

fn warn_if_faulty(dataset: &Dataset) {
    let engine = &dataset.manifest().tokenizer.engine;
    if FAULTY_ENGINES.iter().any(|faulty| engine.contains(faulty)) {
        log::warn!(
            "{} was tokenized by {engine}, in a release that stored wrong ids or loss masks for \
             some inputs, and its documents stay as they are; to make them again, ingest the \
             original files into another place",
            dataset.store().location()
        );
    }
}

fn latest(store: &Arc<dyn Store>) -> Result<Option<Dataset>> {
    Dataset::open_in(Arc::clone(store), None).optional()
}
