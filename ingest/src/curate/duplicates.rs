//! Finding duplicates by sorting. Each document gives a few keys. Sorted, equal keys lie side by
//! side in the order of the input, so every document but the first of its kind gets a verdict,
//! wherever the tasks were cut.

use std::{collections::HashMap, ops::Range, sync::Arc};

use bytes::Buf;
use shardmill_shards::Entry;
use shardmill_store::{Result, Store};

use super::{
    Dedup,
    sketch::{self, Signature, Sketch},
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
    near: Option<([u64; sketch::BANDS], Signature)>,
    text_bytes: u32,
}

impl Print {
    pub(crate) fn of(document: Entry, text_bytes: u64, dedup: Dedup) -> Self {
        let sketch = (dedup == Dedup::Near).then(|| Sketch::of(document.ids, document.width));
        let near = sketch.map(|sketch| (sketch.bands(), sketch.signature()));
        Self { hash: document.hash.0, near, text_bytes: text_bytes as u32 }
    }
}

/// The keys of a task's documents, which it numbers from 0.
pub(crate) struct Keys {
    sorter: Sorter,
    documents: u64,
    files: HashMap<Arc<str>, u32>,
}

impl Keys {
    pub(crate) fn new() -> Self {
        Self { sorter: Sorter::new(), documents: 0, files: HashMap::new() }
    }

    pub(crate) fn add(&mut self, document: Entry, print: &Print) -> Result<()> {
        let next = self.files.len() as u32;
        let file = *self.files.entry(Arc::clone(&document.origin.file)).or_insert(next);
        let (text_bytes, row) = (print.text_bytes.to_le_bytes(), document.origin.row.to_le_bytes());
        let (file, number) = (file.to_le_bytes(), u128::from(self.documents));
        self.documents += 1;
        self.sorter.push(print.hash & !(2 * NEAR - 1) | number, &[&text_bytes, &row, &file])?;
        let Some((bands, signature)) = &print.near else { return Ok(()) };
        bands.iter().try_for_each(|&band| {
            let key = u128::from(band) << 64 | NEAR | number;
            self.sorter.push(key, &[&text_bytes, &row, &file, signature])
        })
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
    signature: Option<Signature>,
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
        let (number, signature) = ((key % NEAR) as u64, Signature::try_from(value).ok());
        let similarity = |original: &Original| match original.signature.zip(signature) {
            Some((a, b)) => sketch::similarity(&a, &b),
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
            None if originals.len() < MAX_COMPARED => {
                originals.push(Original { number, row, file, signature });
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
