//! Finding duplicates by sorting. Each document gives a few keys. Sorted, equal keys lie side by
//! side in the order of the input, so every document but the first of its kind is marked as a
//! duplicate, wherever the tasks were cut.

use std::{collections::HashMap, ops::Range, sync::Arc};

use bytes::Buf;
use shardmill_shards::Entry;
use shardmill_store::{Result, Store};

use super::{
    near::{Dialogue, NearKeys, Signatures},
    words::WordStarts,
};
use crate::{
    Dedup,
    spill::{Sorted, SortedRun, Sorter, malformed, partition_of},
};

/// A key ends in a document's number, after one bit that says whether it is of a band.
pub(crate) const NUMBER_BITS: u32 = 40;
const NEAR: u128 = 1 << NUMBER_BITS;
/// A document is compared with this many unlike ones of its band, so that a band of boilerplate
/// cannot take quadratic time.
const MAX_COMPARED: usize = 256;
/// What the value of a key, and of a duplicate, takes at least.
const KEY_BYTES: usize = 16;
const DUPLICATE_BYTES: usize = 13;

/// What one document gives. The threads that tokenize make it, while its ids are in their cache.
pub(crate) struct Fingerprint {
    hash: u128,
    near: Option<NearKeys>,
    /// For a conversation that is appended, what stored conversations are compared by.
    stored: Option<Box<NearKeys>>,
    text_bytes: u32,
}

impl Fingerprint {
    /// The fingerprint of a text, or of any stored document.
    pub(crate) fn of(document: Entry, text_bytes: u64, dedup: Dedup, words: &WordStarts) -> Self {
        let near = (dedup == Dedup::Near).then(|| NearKeys::of(document, words, false));
        Self { hash: document.hash.0, near, stored: None, text_bytes: text_bytes as u32 }
    }

    /// The fingerprint of a conversation, for near duplicates. It has `words` if it is to be
    /// compared with stored documents too.
    pub(crate) fn of_dialogue(
        document: Entry,
        text_bytes: u64,
        dialogue: &Dialogue,
        words: Option<&WordStarts>,
    ) -> Self {
        let near = NearKeys::of_dialogue(document, dialogue);
        let stored = words.map(|words| Box::new(NearKeys::of(document, words, true)));
        Self { hash: document.hash.0, near, stored, text_bytes: text_bytes as u32 }
    }
}

/// The keys of a task's documents, which it numbers from 0.
pub(crate) struct Keys {
    sorter: Sorter,
    documents: u64,
    files: HashMap<Arc<str>, u32>,
    /// A buffer that is reused.
    signatures: Vec<u8>,
}

impl Keys {
    pub(crate) fn new() -> Self {
        Self { sorter: Sorter::new(), documents: 0, files: HashMap::new(), signatures: Vec::new() }
    }

    pub(crate) fn add(&mut self, document: Entry, fingerprint: &Fingerprint) -> Result<()> {
        let next = self.files.len() as u32;
        let file = *self.files.entry(Arc::clone(&document.origin.file)).or_insert(next);
        let text_bytes = fingerprint.text_bytes.to_le_bytes();
        let row = document.origin.row.to_le_bytes();
        let file = file.to_le_bytes();
        let number = u128::from(self.documents);
        self.documents += 1;
        self.sorter
            .push(fingerprint.hash & !(2 * NEAR - 1) | number, &[&text_bytes, &row, &file])?;
        for NearKeys { bands, signatures } in
            fingerprint.near.iter().chain(fingerprint.stored.as_deref())
        {
            self.signatures.clear();
            signatures.write(&mut self.signatures);
            for &band in bands {
                let key = u128::from(band) << 64 | NEAR | number;
                self.sorter.push(key, &[&text_bytes, &row, &file, &self.signatures])?;
            }
        }
        Ok(())
    }

    pub(crate) fn write(self, store: &dyn Store, path: String) -> Result<SortedRun> {
        let mut files: Vec<_> = self.files.into_iter().collect();
        files.sort_unstable_by_key(|(_, number)| *number);
        let names = files.into_iter().map(|(name, _)| name).collect();
        SortedRun::write(store, path, self.sorter.finish()?, names)
    }
}

/// How the documents of all tasks are numbered.
pub(crate) struct Numbering<'a> {
    /// The first of each sorted run of keys.
    pub firsts: &'a [u64],
    /// Those below this are in an earlier version or in another dataset, and stay.
    pub earlier: u64,
    /// Whether the others are compared with each other too.
    pub compares_new: bool,
    pub documents: u64,
}

impl Numbering<'_> {
    /// A duplicate's key starts with its document's number, spread over all partitions.
    fn shift(&self) -> u32 {
        64 + self.documents.leading_zeros()
    }
}

/// A document that is the first of its kind under some key.
struct Original {
    number: u64,
    row: u64,
    file: u32,
    signatures: Option<Signatures>,
}

/// The duplicates that the keys in `partitions` lead to, sorted by document.
pub(crate) fn find(
    store: &Arc<dyn Store>,
    sorted_runs: &[SortedRun],
    partitions: Range<usize>,
    numbering: &Numbering,
) -> Result<Sorted> {
    let mut keys = Sorter::new();
    let mut duplicates = Sorter::new();
    let names = SortedRun::read(store, sorted_runs, partitions, |sorted_run, key, value| {
        let first = numbering.firsts[sorted_run];
        let next = numbering.firsts.get(sorted_run + 1);
        let documents = next.unwrap_or(&numbering.documents) - first;
        match key.checked_add(first.into()) {
            Some(numbered) if key % NEAR < documents.into() && value.len() >= KEY_BYTES => {
                keys.push(numbered, &[value])
            }
            _ => Err(malformed(&**store)),
        }
    })?;
    let mut keys = keys.finish()?;
    let mut group = None;
    let mut originals = Vec::<Original>::new();
    while let Some((key, mut value)) = keys.next()? {
        if group.replace(key >> NUMBER_BITS) != Some(key >> NUMBER_BITS) {
            originals.clear();
        }
        let text_bytes = value.get_u32_le();
        let row = value.get_u64_le();
        let file = value.get_u32_le();
        let number = (key % NEAR) as u64;
        let signatures = Signatures::read(value);
        let is_compared = number < numbering.earlier || numbering.compares_new;
        let similarity =
            |original: &Original| match original.signatures.as_ref().zip(signatures.as_ref()) {
                Some((a, b)) => a.similarity(b),
                None => Some(100),
            };
        match originals.iter().find_map(|original| Some((original, similarity(original)?))) {
            Some((original, similarity)) if number >= numbering.earlier => {
                let sorted_run =
                    numbering.firsts.partition_point(|first| *first <= original.number) - 1;
                let file =
                    names.get(sorted_run).and_then(|names| names.get(original.file as usize));
                let file = file.ok_or_else(|| malformed(&**store))?.as_bytes();
                // So a document's first match is exact if any is, and names the earliest.
                let key = u128::from(number) << numbering.shift() | key & NEAR;
                let text_bytes = text_bytes.to_le_bytes();
                let row = original.row.to_le_bytes();
                let value: [&[u8]; _] = [&text_bytes, &row, &[similarity], file];
                duplicates.push(key | u128::from(original.number), &value)?;
            }
            None if is_compared && originals.len() < MAX_COMPARED => {
                originals.push(Original { number, row, file, signatures });
            }
            _ => {}
        }
    }
    duplicates.finish()
}

/// Why a document is dropped.
pub(crate) struct Duplicate {
    number: u64,
    pub text_bytes: u64,
    /// The similarity in percent, or `None` for an exact duplicate.
    pub similarity: Option<u8>,
    /// The number and the origin of the earlier document.
    pub original: u64,
    pub file: String,
    pub row: u64,
}

/// The duplicates among a range of documents.
pub(crate) struct Duplicates {
    sorted: Sorted,
    shift: u32,
    next: Option<Duplicate>,
}

impl Duplicates {
    pub(crate) fn read(
        store: &Arc<dyn Store>,
        sorted_runs: &[SortedRun],
        documents: Range<u64>,
        numbering: &Numbering,
    ) -> Result<Self> {
        let mut sorter = Sorter::new();
        let shift = numbering.shift();
        let keys = u128::from(documents.start) << shift..u128::from(documents.end) << shift;
        let partitions = partition_of(keys.start)..partition_of(keys.end - 1) + 1;
        SortedRun::read(store, sorted_runs, partitions, |_, key, value| {
            match keys.contains(&key) {
                true if value.len() < DUPLICATE_BYTES => Err(malformed(&**store)),
                true => sorter.push(key, &[value]),
                false => Ok(()),
            }
        })?;
        let mut duplicates = Self { sorted: sorter.finish()?, shift, next: None };
        duplicates.advance()?;
        Ok(duplicates)
    }

    /// What this document repeats, if anything. It must be called for each document in turn.
    pub(crate) fn on(&mut self, number: u64) -> Result<Option<Duplicate>> {
        match self.next.as_ref().is_some_and(|next| next.number == number) {
            true => self.advance(),
            false => Ok(None),
        }
    }

    /// Moves on to the first match of another document, and gives the one before.
    fn advance(&mut self) -> Result<Option<Duplicate>> {
        let last = self.next.take();
        while let Some((key, mut value)) = self.sorted.next()? {
            let number = (key >> self.shift) as u64;
            if last.as_ref().is_none_or(|last| last.number != number) {
                let text_bytes = value.get_u32_le().into();
                let row = value.get_u64_le();
                let similarity = Some(value.get_u8()).filter(|_| key & NEAR != 0);
                let file = String::from_utf8_lossy(value).into();
                let original = (key % NEAR) as u64;
                self.next = Some(Duplicate { number, text_bytes, similarity, original, file, row });
                break;
            }
        }
        Ok(last)
    }
}
