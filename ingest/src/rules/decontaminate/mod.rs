//! Finding the documents that contain a passage of an evaluation set.

mod fold;
mod index;
mod read;

use std::{cell::RefCell, sync::Arc};

use shardmill_store::{Error, Hash, Hasher, Result};

use self::{
    index::{Index, Passages, SHORTEST, Source},
    read::Texts,
};
use crate::{
    Options,
    input::{self, Span, Unit},
    record,
};

/// The letters of all passages, which every process holds in memory.
const MAX_BYTES: usize = 1 << 30;
/// A thread keeps its buffer only up to this size.
const KEPT_BYTES: usize = 1 << 20;

thread_local! {
    static FOLDED: RefCell<Vec<u8>> = RefCell::default();
}

/// The passages of all evaluation sets.
pub(super) struct EvaluationSets {
    names: Vec<String>,
    /// Each file, and what its rows count.
    files: Vec<(Arc<str>, Unit)>,
    index: Index,
    pub hash: Hash,
}

/// A passage that a document contains.
pub(super) struct Hit<'a> {
    pub set: &'a str,
    /// Its file, and its line or row there.
    pub place: String,
}

impl EvaluationSets {
    pub(super) fn load(options: &Options) -> Result<Self> {
        let names = crate::options::distinct(options.decontaminate.iter());
        let mut loading = Loading {
            passages: Passages::default(),
            files: Vec::new(),
            hasher: Hasher::default(),
            texts: Texts::new(&options.decontaminate_field),
        };
        for (name, set) in names.iter().zip(0..) {
            // The options that say how the corpus is written do not hold for these files.
            let mut reading = Options::new([name], "", &options.out);
            reading.storage_timeout = options.storage_timeout;
            loading.add(&reading, set).map_err(|error| error.context("evaluation set"))?;
        }
        if let Some(field) = loading.texts.unseen_field() {
            let message = format!("no record of the evaluation sets has the field {field:?}");
            return Err(Error::invalid(message).with_hint("check {decontaminate_field}"));
        }
        let Loading { passages, files, hasher, .. } = loading;
        Ok(Self { names, files, index: Index::new(passages), hash: hasher.finish() })
    }

    /// One hit for each set that has any in these texts, in the order of the sets.
    pub(super) fn find<'t>(&self, texts: impl Iterator<Item = &'t str>) -> Vec<Hit<'_>> {
        let mut found = Vec::new();
        FOLDED.with_borrow_mut(|folded| {
            for text in texts {
                fold::fold(text, folded);
                found.extend(self.index.find(folded));
                folded.clear();
            }
            folded.shrink_to(KEPT_BYTES);
        });
        found.sort_by_key(|source| source.set);
        found.dedup_by_key(|source| source.set);
        let hit = |Source { set, file, row }| {
            let (file, unit) = &self.files[file as usize];
            Hit { set: &self.names[set as usize], place: record::place(file, *unit, row) }
        };
        found.into_iter().map(hit).collect()
    }
}

struct Loading<'a> {
    passages: Passages,
    files: Vec<(Arc<str>, Unit)>,
    hasher: Hasher,
    texts: Texts<'a>,
}

impl Loading<'_> {
    /// Adds the set that is the one input of `reading`.
    fn add(&mut self, reading: &Options, set: u32) -> Result<()> {
        let name = &reading.inputs[0];
        let (mut records, mut useful) = (0, 0);
        for part in input::find(reading)? {
            if part.is_stream() {
                let message = format!("{name} can be read only once; save it in a file");
                return Err(Error::invalid(message));
            } else if matches!(part.span, Span::Shards { .. }) {
                let message = format!("{name} is a dataset; give the files that it was made from");
                return Err(Error::invalid(message));
            }
            let file = self.files.len() as u32;
            let mut file_unit = Unit::Line;
            let hash = self.texts.read(reading, &part, &mut |unit, row, texts| {
                let added =
                    texts.iter().filter(|text| self.passages.add(text, Source { set, file, row }));
                useful += u64::from(added.count() > 0);
                records += 1;
                file_unit = unit;
                if self.passages.bytes() > MAX_BYTES {
                    let message = format!("{name} brings the passages to over 1 GiB, the limit");
                    return Err(Error::invalid(message).with_hint(
                        "give only the test splits, or fewer fields with {decontaminate_field}",
                    ));
                }
                Ok(())
            })?;
            self.hasher.update(format!("{set} {} {hash}\0", part.name).as_bytes());
            self.files.push((part.name, file_unit));
        }
        let long_enough =
            format!("text of {SHORTEST} letters or {} Chinese characters", SHORTEST.div_ceil(3));
        if useful == 0 {
            let message = format!("{name} has no {long_enough} to look for");
            return Err(
                Error::invalid(message).with_hint("check the file, and any {decontaminate_field}")
            );
        } else if useful < records {
            let short = records - useful;
            log::warn!(
                "{name}: {short} of {records} records have no {long_enough}, and are not looked for"
            );
        }
        Ok(())
    }
}
