//! Finding duplicates by sorting. Each document gives a few keys. Sorted, equal keys lie side by
//! side in the order of the input, so every document but the first of its kind gets a verdict,
//! wherever the tasks were cut.

use std::{collections::HashMap, ops::Range, sync::Arc};

use bytes::Buf;
use shardmill_shards::Entry;
use shardmill_store::{Result, Store};

use super::{
    Dedup,
    near::{Likeness, Near, Said},
};
use crate::spill::{Pile, Sorted, Sorter, malformed, partition_of};

/// A key ends in a document's number, after one bit that says whether it is of a band.
pub(crate) const NUMBER_BITS: u32 = 40;
const NEAR: u128 = 1 << NUMBER_BITS;
/// A document is compared with this many unlike ones of its band, so that a band of boilerplate
/// cannot take quadratic time.
const MAX_COMPARED: usize = 256;
/// What the value of a key, and of a verdict, takes at least.
const KEY_BYTES: usize = 16;
const VERDICT_BYTES: usize = 13;

/// What one document gives. The threads that tokenize make it, while its ids are in their cache.
pub(crate) struct Print {
    hash: u128,
    near: Option<Near>,
    /// For a conversation that is appended, what stored conversations are compared by.
    stored: Option<Box<Near>>,
    text_bytes: u32,
}

impl Print {
    /// Of a text, or of any document of an earlier version.
    pub(crate) fn of(document: Entry, text_bytes: u64, dedup: Dedup) -> Self {
        let near = (dedup == Dedup::Near).then(|| Near::of(document));
        Self { hash: document.hash.0, near, stored: None, text_bytes: text_bytes as u32 }
    }

    /// Of a conversation, to find near duplicates. `is_appended` says that it is to be compared
    /// with those of earlier versions too.
    pub(crate) fn of_said(
        document: Entry,
        text_bytes: u64,
        said: &Said,
        is_appended: bool,
    ) -> Self {
        let near = Near::of_said(document, said);
        let stored = is_appended.then(|| Box::new(Near::of(document)));
        Self { near, stored, ..Self::of(document, text_bytes, Dedup::Exact) }
    }
}

/// The keys of a task's documents, which it numbers from 0.
pub(crate) struct Keys {
    sorter: Sorter,
    documents: u64,
    files: HashMap<Arc<str>, u32>,
    /// A buffer that is reused.
    likeness: Vec<u8>,
}

impl Keys {
    pub(crate) fn new() -> Self {
        Self { sorter: Sorter::new(), documents: 0, files: HashMap::new(), likeness: Vec::new() }
    }

    pub(crate) fn add(&mut self, document: Entry, print: &Print) -> Result<()> {
        let next = self.files.len() as u32;
        let file = *self.files.entry(Arc::clone(&document.origin.file)).or_insert(next);
        let (text_bytes, row) = (print.text_bytes.to_le_bytes(), document.origin.row.to_le_bytes());
        let (file, number) = (file.to_le_bytes(), u128::from(self.documents));
        self.documents += 1;
        self.sorter.push(print.hash & !(2 * NEAR - 1) | number, &[&text_bytes, &row, &file])?;
        for Near { bands, likeness } in print.near.iter().chain(print.stored.as_deref()) {
            self.likeness.clear();
            likeness.write(&mut self.likeness);
            for &band in bands {
                let key = u128::from(band) << 64 | NEAR | number;
                self.sorter.push(key, &[&text_bytes, &row, &file, &self.likeness])?;
            }
        }
        Ok(())
    }

    pub(crate) fn write(self, store: &dyn Store, path: String) -> Result<Pile> {
        let mut files: Vec<_> = self.files.into_iter().collect();
        files.sort_unstable_by_key(|(_, number)| *number);
        let names = files.into_iter().map(|(name, _)| name).collect();
        Pile::write(store, path, self.sorter.finish()?, names)
    }
}

/// How the documents of all tasks are numbered.
pub(crate) struct Numbering<'a> {
    /// The first of each pile of keys.
    pub firsts: &'a [u64],
    /// Those below this are in an earlier version, and stay.
    pub earlier: u64,
    pub documents: u64,
}

impl Numbering<'_> {
    /// A verdict's key starts with its document's number, spread over all partitions.
    fn shift(&self) -> u32 {
        64 + self.documents.leading_zeros()
    }
}

/// A document that is the first of its kind under some key.
struct Original {
    number: u64,
    row: u64,
    file: u32,
    likeness: Option<Likeness>,
}

/// The verdicts that the keys in `partitions` lead to, sorted by document.
pub(crate) fn find(
    store: &Arc<dyn Store>,
    piles: &[Pile],
    partitions: Range<usize>,
    numbering: &Numbering,
) -> Result<Sorted> {
    let (mut keys, mut verdicts) = (Sorter::new(), Sorter::new());
    let names = Pile::read(store, piles, partitions, |pile, key, value| {
        let (first, next) = (numbering.firsts[pile], numbering.firsts.get(pile + 1));
        let documents = next.unwrap_or(&numbering.documents) - first;
        match key.checked_add(first.into()) {
            Some(numbered) if key % NEAR < documents.into() && value.len() >= KEY_BYTES => {
                keys.push(numbered, &[value])
            }
            _ => Err(malformed(&**store)),
        }
    })?;
    let (mut keys, mut group, mut originals) = (keys.finish()?, None, Vec::<Original>::new());
    while let Some((key, mut value)) = keys.next()? {
        if group.replace(key >> NUMBER_BITS) != Some(key >> NUMBER_BITS) {
            originals.clear();
        }
        let (text_bytes, row, file) = (value.get_u32_le(), value.get_u64_le(), value.get_u32_le());
        let (number, likeness) = ((key % NEAR) as u64, Likeness::read(value));
        // New conversations are compared with each other by what is said in them.
        let is_compared =
            number < numbering.earlier || !matches!(likeness, Some(Likeness::Stored { .. }));
        let similarity =
            |original: &Original| match original.likeness.as_ref().zip(likeness.as_ref()) {
                Some((a, b)) => a.similarity(b),
                None => Some(100),
            };
        match originals.iter().find_map(|original| Some((original, similarity(original)?))) {
            Some((original, similarity)) if number >= numbering.earlier => {
                let pile = numbering.firsts.partition_point(|first| *first <= original.number) - 1;
                let file = names.get(pile).and_then(|names| names.get(original.file as usize));
                let file = file.ok_or_else(|| malformed(&**store))?.as_bytes();
                // So a document's first verdict is exact if any is, and names the earliest.
                let key = u128::from(number) << numbering.shift() | key & NEAR;
                let (text_bytes, row) = (text_bytes.to_le_bytes(), original.row.to_le_bytes());
                let value: [&[u8]; _] = [&text_bytes, &row, &[similarity], file];
                verdicts.push(key | u128::from(original.number), &value)?;
            }
            None if is_compared && originals.len() < MAX_COMPARED => {
                originals.push(Original { number, row, file, likeness });
            }
            _ => {}
        }
    }
    verdicts.finish()
}

/// Why a document is dropped.
pub(crate) struct Verdict {
    number: u64,
    pub text_bytes: u64,
    /// In percent, for a near duplicate.
    pub similarity: Option<u8>,
    /// The origin of the earlier document.
    pub file: String,
    pub row: u64,
}

/// The verdicts on a range of documents.
pub(crate) struct Verdicts {
    sorted: Sorted,
    shift: u32,
    next: Option<Verdict>,
}

impl Verdicts {
    pub(crate) fn read(
        store: &Arc<dyn Store>,
        piles: &[Pile],
        documents: Range<u64>,
        numbering: &Numbering,
    ) -> Result<Self> {
        let (mut sorter, shift) = (Sorter::new(), numbering.shift());
        let keys = u128::from(documents.start) << shift..u128::from(documents.end) << shift;
        let partitions = partition_of(keys.start)..partition_of(keys.end - 1) + 1;
        Pile::read(store, piles, partitions, |_, key, value| match keys.contains(&key) {
            true if value.len() < VERDICT_BYTES => Err(malformed(&**store)),
            true => sorter.push(key, &[value]),
            false => Ok(()),
        })?;
        let mut verdicts = Self { sorted: sorter.finish()?, shift, next: None };
        verdicts.advance()?;
        Ok(verdicts)
    }

    /// Must be asked of each document in turn.
    pub(crate) fn on(&mut self, number: u64) -> Result<Option<Verdict>> {
        match self.next.as_ref().is_some_and(|next| next.number == number) {
            true => self.advance(),
            false => Ok(None),
        }
    }

    /// Moves on to the first verdict on another document, and gives the one before.
    fn advance(&mut self) -> Result<Option<Verdict>> {
        let last = self.next.take();
        while let Some((key, mut value)) = self.sorted.next()? {
            let number = (key >> self.shift) as u64;
            if last.as_ref().is_none_or(|last| last.number != number) {
                let (text_bytes, row) = (value.get_u32_le().into(), value.get_u64_le());
                let similarity = Some(value.get_u8()).filter(|_| key & NEAR != 0);
                let file = String::from_utf8_lossy(value).into();
                self.next = Some(Verdict { number, text_bytes, similarity, file, row });
                break;
            }
        }
        Ok(last)
    }
}
