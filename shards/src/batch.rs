//! Documents on their way to a writer.

use std::ops::Range;

use shardmill_store::{Error, Hash, Result};

use crate::{Origin, TokenizerInfo, Tokens, content, vectorized};

/// Documents, narrowed and hashed. Many threads can each fill their own.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) vocab_size: u64,
    pub(crate) tokens: Tokens,
    pub(crate) documents: Vec<Document>,
}

#[derive(Clone, Debug)]
pub(crate) struct Document {
    /// Its tokens' offsets within the batch.
    pub tokens: Range<usize>,
    pub loss_tokens: u64,
    pub hash: Hash,
    pub origin: Origin,
}

/// A document in a batch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry<'a> {
    /// Little-endian ids, back to back.
    pub ids: &'a [u8],
    /// The bytes of an id.
    pub width: usize,
    /// The hash of its ids and its loss mask.
    pub hash: Hash,
    /// Where it came from.
    pub origin: &'a Origin,
    tokens: (usize, usize),
    flips: &'a [usize],
}

impl Entry<'_> {
    /// The offsets at which its loss mask flips, rising. Tokens before the first one have loss.
    pub fn flips(&self) -> Vec<usize> {
        let mut marks = Tokens::new(self.width);
        marks.extend_marks(0, &[], self.flips, self.tokens.0..self.tokens.1);
        marks.flips
    }
}

impl Batch {
    /// An empty batch for a dataset with this tokenizer.
    pub fn new(tokenizer: &TokenizerInfo) -> Self {
        let tokens = Tokens::new(tokenizer.width());
        Self { vocab_size: tokenizer.vocab_size, tokens, documents: Vec::new() }
    }

    /// Adds a document, end token included. `mask` says of each token whether it has loss.
    pub fn push(&mut self, ids: &[u32], mask: Option<&[bool]>, origin: Origin) -> Result<()> {
        let invalid = |what: String| Err(Error::invalid(format!("{origin}: {what}")));
        let Some(highest) = vectorized(|| ids.iter().copied().reduce(u32::max)) else {
            return invalid("a document cannot be empty".into());
        };
        if u64::from(highest) >= self.vocab_size {
            return invalid(format!("id {highest} is outside a vocabulary of {}", self.vocab_size));
        }
        if let Some(mask) = mask.filter(|mask| mask.len() != ids.len()) {
            return invalid(format!("{} tokens have a loss mask of {}", ids.len(), mask.len()));
        }
        let start = self.tokens.len();
        let byte = self.tokens.ids.len();
        match self.tokens.width {
            2 => narrow::<2>(ids, &mut self.tokens.ids),
            3 => narrow::<3>(ids, &mut self.tokens.ids),
            _ => narrow::<4>(ids, &mut self.tokens.ids),
        }
        self.tokens.starts.push(start);
        let mut loss_tokens = ids.len() as u64;
        let mut offset = start;
        for (loss, length) in runs(mask.unwrap_or(&[true])) {
            self.tokens.set_loss(offset, loss);
            loss_tokens -= if loss { 0 } else { length as u64 };
            offset += length;
        }
        let hash = content::of_document(&self.tokens.ids[byte..], mask);
        let tokens = start..start + ids.len();
        self.documents.push(Document { tokens, loss_tokens, hash, origin });
        Ok(())
    }

    /// Adds a document from the [`Entry::ids`] and [`Entry::flips`] of another batch's.
    #[doc(hidden)]
    pub fn push_stored(&mut self, ids: &[u8], flips: &[usize], origin: Origin) -> Result<()> {
        let start = self.tokens.len();
        let length = ids.len() / self.tokens.width;
        if ids.len() != length.max(1) * self.tokens.width
            || !flips.is_sorted_by(|a, b| a < b)
            || flips.last() >= Some(&length)
        {
            return Err(Error::invalid(format!("{origin}: these are not a document's ids")));
        }
        self.tokens.ids.extend_from_slice(ids);
        self.tokens.extend_marks(start, &[0], flips, 0..length);
        self.documents.push(Document::within(&self.tokens, start..start + length, origin));
        Ok(())
    }

    /// Adds a document of a batch with the same vocabulary, which spares hashing it again.
    #[doc(hidden)]
    pub fn push_copy(&mut self, from: &Self, place: usize, origin: Origin) {
        let Document { ref tokens, loss_tokens, hash, .. } = from.documents[place];
        let start = self.tokens.len();
        self.tokens.extend(&from.tokens, tokens.clone());
        let tokens = start..start + tokens.len();
        self.documents.push(Document { tokens, loss_tokens, hash, origin });
    }

    /// Makes room for so many more tokens.
    #[doc(hidden)]
    pub fn reserve(&mut self, tokens: u64) {
        self.tokens.ids.reserve(tokens as usize * self.tokens.width);
    }

    /// The document at a place, which must be below [`Self::documents`].
    #[doc(hidden)]
    pub fn entry(&self, place: usize) -> Entry<'_> {
        self.documents[place].entry(&self.tokens)
    }

    /// The whole documents of `tokens`, each with the next of `origins`.
    pub(crate) fn of_tokens(
        vocab_size: u64,
        tokens: Tokens,
        origins: impl Iterator<Item = Origin>,
    ) -> Self {
        let ends = tokens.starts.iter().skip(1).copied().chain([tokens.len()]);
        let documents = tokens.starts.iter().zip(ends).zip(origins);
        let documents =
            documents.map(|((&start, end), origin)| Document::within(&tokens, start..end, origin));
        Self { vocab_size, documents: documents.collect(), tokens }
    }

    /// Its documents, in order.
    #[doc(hidden)]
    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.documents.iter().map(|document| document.entry(&self.tokens))
    }

    /// Leaves out the documents that `keep` refuses. It sees each once, in order.
    #[doc(hidden)]
    pub fn retain(&mut self, mut keep: impl FnMut(Entry) -> bool) {
        self.documents.retain(|document| keep(document.entry(&self.tokens)));
    }

    /// How many documents it holds.
    pub fn documents(&self) -> u64 {
        self.documents.len() as u64
    }

    /// How many tokens it holds.
    pub fn tokens(&self) -> u64 {
        self.documents.iter().map(|document| document.tokens.len() as u64).sum()
    }
}

impl Document {
    fn within(all: &Tokens, tokens: Range<usize>, origin: Origin) -> Self {
        let mut marks = Tokens::new(all.width);
        marks.extend_marks(0, &[], &all.flips, tokens.clone());
        let ids = &all.ids[tokens.start * all.width..tokens.end * all.width];
        let mask = (!marks.flips.is_empty()).then(|| Tokens { ids: ids.into(), ..marks }.mask());
        let masked = mask.iter().flatten().filter(|loss| !**loss).count();
        let hash = content::of_document(ids, mask.as_deref());
        Self { loss_tokens: (tokens.len() - masked) as u64, tokens, hash, origin }
    }

    fn entry<'a>(&'a self, all: &'a Tokens) -> Entry<'a> {
        let (Range { start, end }, width) = (self.tokens.clone(), all.width);
        let ids = &all.ids[start * width..end * width];
        let flips = &all.flips;
        Entry { ids, width, hash: self.hash, origin: &self.origin, tokens: (start, end), flips }
    }
}

/// The value and the length of each run of equal values in a loss mask.
fn runs(mut mask: &[bool]) -> impl Iterator<Item = (bool, usize)> {
    std::iter::from_fn(move || {
        let loss = *mask.first()?;
        // Runs are hundreds of tokens long, so most of each is passed over in whole words.
        let words = mask.as_chunks::<16>().0.iter().take_while(|word| **word == [loss; 16]);
        let passed = 16 * words.count();
        let length = passed + mask[passed..].iter().take_while(|next| **next == loss).count();
        mask = &mask[length..];
        Some((loss, length))
    })
}

fn narrow<const W: usize>(ids: &[u32], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + ids.len() * W, 0);
    vectorized(
        #[inline(always)]
        || {
            for (id, out) in ids.iter().zip(out[start..].as_chunks_mut::<W>().0) {
                out.copy_from_slice(&id.to_le_bytes()[..W]);
            }
        },
    );
}
