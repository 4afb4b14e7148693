//! Documents on their way to a writer.

use std::ops::Range;

use shardmill_store::{Error, Hash, Result};

use crate::{Origin, TokenizerInfo, Tokens, content};

/// Documents, narrowed and hashed. Many threads can each fill their own.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) vocab_size: u64,
    pub(crate) tokens: Tokens,
    pub(crate) documents: Vec<Document>,
}

#[derive(Clone, Debug)]
pub(crate) struct Document {
    /// Within the batch.
    pub tokens: Range<usize>,
    pub loss_tokens: u64,
    pub hash: Hash,
    pub origin: Origin,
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
        let Some(highest) = ids.iter().copied().reduce(u32::max) else {
            return invalid("a document cannot be empty".into());
        };
        if u64::from(highest) >= self.vocab_size {
            return invalid(format!("id {highest} is outside a vocabulary of {}", self.vocab_size));
        }
        if let Some(mask) = mask.filter(|mask| mask.len() != ids.len()) {
            return invalid(format!("{} tokens have a loss mask of {}", ids.len(), mask.len()));
        }
        let (start, byte) = (self.tokens.len(), self.tokens.ids.len());
        match self.tokens.width {
            2 => narrow::<2>(ids, &mut self.tokens.ids),
            3 => narrow::<3>(ids, &mut self.tokens.ids),
            _ => narrow::<4>(ids, &mut self.tokens.ids),
        }
        self.tokens.starts.push(start);
        let mut loss_tokens = ids.len() as u64;
        for (offset, &loss) in mask.unwrap_or(&[true]).iter().enumerate() {
            self.tokens.set_loss(start + offset, loss);
            loss_tokens -= u64::from(!loss);
        }
        let hash = content::of_document(&self.tokens.ids[byte..], mask);
        let tokens = start..start + ids.len();
        self.documents.push(Document { tokens, loss_tokens, hash, origin });
        Ok(())
    }

    /// How many documents it holds.
    pub fn documents(&self) -> u64 {
        self.documents.len() as u64
    }

    /// How many tokens it holds.
    pub fn tokens(&self) -> u64 {
        self.tokens.len() as u64
    }
}

fn narrow<const W: usize>(ids: &[u32], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + ids.len() * W, 0);
    for (id, out) in ids.iter().zip(out[start..].as_chunks_mut::<W>().0) {
        out.copy_from_slice(&id.to_le_bytes()[..W]);
    }
}
