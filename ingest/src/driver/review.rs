//! What a dataset's ingests left out. The dataset lists each document's file and row and holds none
//! of its text, which may be why it was dropped. So the text is read from the input again.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shardmill_shards::Dataset;
use shardmill_store::{Error, FileRef, Location, Result};

use super::history::{self, Inputs};
use crate::{
    Format, Options,
    fields::Shape,
    input::{self, Part, Reader, Source, Span},
    record::{self, Body, Record},
    tasks::exclusions::check,
    threads::stopped,
};

/// The input is read once for this many documents, whose texts wait in memory.
const DOCUMENTS_AT_ONCE: usize = 4096;

/// A record that an ingest left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DroppedDocument {
    /// The input that held it.
    pub file: String,
    /// Its line or row there, from 1.
    pub row: u64,
    /// The id that the input gave it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// `rejected`, `filtered`, `duplicate` or `near_duplicate`.
    pub reason: String,
    /// What the summary counts it under.
    #[serde(default)]
    pub rule: String,
    #[serde(skip_serializing)]
    check: Option<u32>,
    /// What the list says besides: its `cause`, or what it is a copy `of` and their `similarity`.
    #[serde(flatten)]
    pub details: Map<String, Value>,
    /// Its text, or a conversation's JSON. `None` for a bad record, if the input is gone, or
    /// if it cannot be told from another document of the same origin.
    pub text: Option<String>,
}

/// Gives `take` the first `limit` records that a dataset's ingests left out under a rule that starts
/// with `rule`.
pub fn dropped_documents(
    dataset: &Dataset,
    rule: &str,
    limit: u64,
    mut take: impl FnMut(DroppedDocument) -> Result<()>,
) -> Result<()> {
    let mut left = limit;
    for made in history::read(dataset) {
        let mut texts = None;
        for list in made.dropped.iter().chain(&made.rejects) {
            let is_wanted = |line: &Result<DroppedDocument>| {
                line.as_ref().map_or(true, |document| document.rule.starts_with(rule))
            };
            let mut lines = read_list(dataset, list).filter(is_wanted);
            loop {
                let count = left.min(DOCUMENTS_AT_ONCE as u64) as usize;
                let mut page = lines.by_ref().take(count).collect::<Result<Vec<_>>>()?;
                if page.is_empty() {
                    break;
                }
                left -= page.len() as u64;
                if Some(list) == made.dropped.as_ref() {
                    let open = || Texts::open(dataset, made.inputs.clone());
                    let texts = texts.get_or_insert_with(|| open().inspect_err(warn).ok());
                    if let Some(Err(error)) = texts.as_ref().map(|texts| texts.fill(&mut page)) {
                        if error.kind() == shardmill_store::ErrorKind::Interrupted {
                            return Err(error);
                        }
                        warn(&error);
                    }
                }
                page.into_iter().try_for_each(&mut take)?;
            }
        }
    }
    Ok(())
}

fn warn(error: &Error) {
    log::warn!("texts are read from the ingest's input, and are not shown: {}", error.message());
}

fn read_list(dataset: &Dataset, list: &FileRef) -> impl Iterator<Item = Result<DroppedDocument>> {
    let url = dataset.store().url(&list.path);
    let part = Part {
        name: list.path.as_str().into(),
        size: list.size,
        date: None,
        format: Format::Jsonl,
        span: Span::Whole,
        folder: 0,
    };
    let source = Source::stored(part, Arc::clone(dataset.store()));
    BufReader::new(source.range(0..list.size)).lines().map(move |line| {
        let line = line.map_err(|error| source.failed(error.to_string()))?;
        let mut document: DroppedDocument =
            serde_json::from_str(&line).map_err(|error| Error::damaged(&url, error))?;
        if document.rule.is_empty() {
            document.rule.clone_from(&document.reason);
        }
        Ok(document)
    })
}

/// The inputs of one ingest, found again.
struct Texts {
    options: Options,
    files: Vec<Part>,
    /// What stands before the names that were relative, if the ingest ran in another folder.
    prefix: String,
}

impl Texts {
    fn open(dataset: &Dataset, inputs: Option<Inputs>) -> Result<Self> {
        let latest = &dataset.manifest().ingest["settings"];
        let settings = inputs.as_ref().map_or(latest, |inputs| &inputs.settings);
        let mut options = Options::deserialize(settings)
            .map_err(|error| Error::invalid(format!("its settings cannot be read: {error}")))?;
        let folder = inputs.as_ref().and_then(|inputs| inputs.folder.as_ref());
        let folder = folder.filter(|it| Some(*it) != history::working_folder().as_ref());
        // A corpus may have moved along with its dataset.
        let folder = folder.filter(|folder| std::path::Path::new(folder).is_dir());
        let prefix = folder.map(|folder| format!("{folder}/")).unwrap_or_default();
        for input in options.inputs.iter_mut().filter(|input| history::is_relative(input)) {
            let path = Location::parse(input).local_path().unwrap_or(input);
            *input = format!("{prefix}{path}");
        }
        options.out = dataset.store().location().into();
        // A conversation is shown as its record has it.
        let required = options.wanted_fields().required().iter().map(|it| it.0.into()).collect();
        options.keep_field = if options.shape() == Shape::Text { Vec::new() } else { required };
        options.filter.clear();
        let files = input::find(&options)?;
        if files.iter().any(Part::is_stream) {
            return Err(Error::invalid("that was a stream, which can be read only once"));
        }
        if inputs.is_some_and(|inputs| inputs.stamp != history::stamp(&files)) {
            log::warn!("the input files have changed since the ingest, so texts may differ");
        }
        Ok(Self { options, files, prefix })
    }

    /// Gives each document its text.
    fn fill(&self, documents: &mut [DroppedDocument]) -> Result<()> {
        let mut wanted = HashMap::<String, HashMap<u64, Vec<Sought>>>::new();
        for document in documents {
            let rows = wanted.entry(document.file.clone()).or_default();
            rows.entry(document.row).or_default().push(Sought { document, is_met: false });
        }
        let fields = self.options.wanted_fields();
        let mut reader = Reader::new(&self.options);
        for file in &self.files {
            let name = file.name.strip_prefix(&self.prefix).filter(|it| wanted.contains_key(*it));
            // A dataset's documents have the names of the files that they first came from.
            let name = (!file.is_dataset()).then_some(name.unwrap_or(&file.name));
            let is_found = |wanted: &HashMap<String, _>| {
                name.map_or(wanted.is_empty(), |name| !wanted.contains_key(name))
            };
            let mut is_done = is_found(&wanted);
            if is_done {
                continue;
            }
            let read = reader.read(std::slice::from_ref(file), &mut |chunk, _| {
                record::parse(chunk, &fields, |record| {
                    let Ok(record) = record else { return };
                    let name = name.unwrap_or(&record.origin.file);
                    let Some(rows) = wanted.get_mut(name) else { return };
                    let Some(sought) = rows.get_mut(&record.origin.row) else { return };
                    sought.retain_mut(|it| !it.meet(&record));
                    if sought.is_empty() {
                        rows.remove(&record.origin.row);
                    }
                    if rows.is_empty() {
                        wanted.remove(name);
                    }
                });
                is_done = is_found(&wanted);
                if is_done { Err(stopped(())) } else { Ok(()) }
            });
            if !is_done {
                read?;
            }
        }
        Ok(())
    }
}

/// A document whose text is looked for.
struct Sought<'a> {
    document: &'a mut DroppedDocument,
    /// Whether a record may have been it.
    is_met: bool,
}

impl Sought<'_> {
    /// Takes a record of the same file and row, and says whether that surely is the document. A
    /// duplicate that had been given new ids is known only by being the one record of its origin.
    fn meet(&mut self, record: &Record) -> bool {
        let found = match &record.body {
            Body::Stored(stored) => Some(check(stored.entry())),
            _ => None,
        };
        let is_sure = found == self.document.check;
        let is_duplicate = self.document.details.contains_key("of");
        if self.document.id != record.origin.id || !(is_sure || is_duplicate) {
            return false;
        }
        let is_first = !std::mem::replace(&mut self.is_met, true);
        let text = text_of(record);
        let is_known = is_sure || is_first || text == self.document.text;
        self.document.text = text.filter(|_| is_known);
        is_sure
    }
}

fn text_of(record: &Record) -> Option<String> {
    match &record.body {
        Body::Text(text) => Some(text.clone()),
        Body::Chat(_) => Some(record.metadata.iter().map(|json| format!("{json}\n")).collect()),
        Body::Stored(document) => document.dataset.decode(&document.tokens().to_vec()).ok(),
    }
}
