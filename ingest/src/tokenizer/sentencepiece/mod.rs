//! Text to the ids that SentencePiece gives for a model's file.
//!
//! No `tokenizer.json` gives the same for every text: `tokenizers` normalizes by graphemes, breaks
//! ties between merges in another way, and adds scores in 64 bits.

mod normalizer;
mod proto;
mod trie;
mod unigram;

use std::collections::{HashMap, HashSet};

pub(super) use self::proto::{Kind, Model};
use self::{normalizer::Normalizer, trie::Trie, unigram::Unigram};
use super::{Ids, merge::Merger, spaces::SPACE};

pub(super) struct SentencePiece {
    normalizer: Normalizer,
    /// `None` for a BPE model.
    unigram: Option<Unigram>,
    /// The pieces that merges may give, with a space for each `▁`.
    merged: HashMap<Box<[u8]>, Merged>,
    /// The pieces that never merge with their neighbours, spelled in the same way.
    user_defined: Option<Trie>,
    unknown: u32,
    /// The id of each byte, if the model spells unknown characters with those.
    bytes: Option<Vec<u32>>,
}

struct Merged {
    id: u32,
    /// Pieces of equal scores have the same.
    rank: u32,
    is_unused: bool,
}

/// What one thread keeps from text to text.
#[derive(Default)]
pub(super) struct Scratch {
    merger: Merger,
    steps: Vec<unigram::Step>,
}

impl SentencePiece {
    /// No text becomes one of the `special` ids.
    pub(super) fn new(model: &Model, special: &HashSet<u32>) -> Result<Self, String> {
        let spelled = Vec::from_iter(model.pieces.iter().map(|it| it.text.replace(SPACE, " ")));
        let ids_of = |kinds: &'static [Kind]| {
            let pieces = model.pieces.iter().zip(0_u32..);
            let wanted =
                pieces.filter(|(it, id)| kinds.contains(&it.kind) && !special.contains(id));
            wanted.map(|(piece, id)| (&*piece.text, id))
        };
        // A normalized text has no space but those that stand for `▁`.
        let normalized = |kinds| {
            let reachable = ids_of(kinds).filter(|(text, _)| !text.contains(' '));
            reachable.map(|(_, id)| (&*spelled[id as usize], id))
        };
        let mut scores = Vec::from_iter(model.pieces.iter().map(|piece| piece.score));
        scores.sort_unstable_by(|a, b| b.total_cmp(a));
        let merged = normalized(&[Kind::Normal, Kind::Unused]).filter(|_| model.is_bpe);
        let merged = merged.map(|(text, id)| {
            let piece = &model.pieces[id as usize];
            let rank = scores.partition_point(|score| score.total_cmp(&piece.score).is_gt()) as u32;
            (text.as_bytes().into(), Merged { id, rank, is_unused: piece.kind == Kind::Unused })
        });
        let unigram = (!model.is_bpe).then(|| -> Result<_, String> {
            let pieces = Trie::new(normalized(&[Kind::Normal, Kind::UserDefined]))?;
            Ok(Unigram::new(model, pieces.ok_or("it has no pieces")?))
        });
        let bytes = model.byte_fallback.then(|| {
            let pieces = model.pieces.iter().zip(0..).filter(|(it, _)| it.kind == Kind::Byte);
            let ids: HashMap<_, u32> = pieces.map(|(piece, id)| (&*piece.text, id)).collect();
            let ids = (0..=u8::MAX).map(|byte| ids.get(&*format!("<0x{byte:02X}>")).copied());
            ids.collect::<Option<_>>().ok_or("it lacks the piece of a byte")
        });
        Ok(Self {
            normalizer: Normalizer::new(model, Trie::new(ids_of(&[Kind::UserDefined]))?)?,
            unigram: unigram.transpose()?,
            merged: merged.collect(),
            user_defined: Trie::new(normalized(&[Kind::UserDefined]))?,
            unknown: model.unknown as u32,
            bytes: bytes.transpose()?,
        })
    }

    pub(super) fn normalize(&self, text: &str, out: &mut String) {
        self.normalizer.apply(text, out);
    }

    /// Whether a text may be cut wherever no piece spans the cut, and its words encoded apart.
    pub(super) fn is_bpe(&self) -> bool {
        self.unigram.is_none()
    }

    /// Appends the ids of normalized text. [`Self::fuse_unknown`] follows once all are there.
    pub(super) fn encode(&self, text: &str, scratch: &mut Scratch, ids: &mut Ids) {
        if let Some(unigram) = &self.unigram {
            let first = ids.len();
            unigram.split_backwards(text, &mut scratch.steps, |piece, id| {
                let start = ids.len();
                self.push(piece, id, ids);
                ids[start..].reverse();
            });
            return ids[first..].reverse();
        }
        let mut merged_to = 0;
        if let Some(user_defined) = &self.user_defined {
            for (at, _) in text.char_indices() {
                if at >= merged_to
                    && let Some((length, id)) = user_defined.prefixes(&text.as_bytes()[at..]).last()
                {
                    self.merge(&text[merged_to..at], &mut scratch.merger, ids);
                    ids.push(id);
                    merged_to = at + length;
                }
            }
        }
        self.merge(&text[merged_to..], &mut scratch.merger, ids);
    }

    /// Leaves one id of each run of unknown characters in `ids[first..]`.
    pub(super) fn fuse_unknown(&self, ids: &mut Ids, first: usize) {
        if self.bytes.is_none() && ids[first..].contains(&self.unknown) {
            let mut own = ids.split_off(first);
            own.dedup_by(|a, b| a == b && *a == self.unknown);
            ids.extend(own);
        }
    }

    fn merge(&self, word: &str, merger: &mut Merger, ids: &mut Ids) {
        let starts = word.char_indices().map(|(at, _)| at);
        for part in merger.parts(word.as_bytes(), starts, |part| self.rank(part)) {
            self.push_merged(&word[part], ids);
        }
    }

    fn rank(&self, piece: &[u8]) -> Option<u32> {
        self.merged.get(piece).map(|merged| merged.rank)
    }

    /// The two pieces that merge into `piece`, which is normalized, and the rank of that merge.
    pub(super) fn last_merge<'a>(
        &self,
        piece: &'a str,
        merger: &mut Merger,
    ) -> Option<(u32, (&'a str, &'a str))> {
        let rank = self.rank(piece.as_bytes())?;
        let starts = piece.char_indices().map(|(at, _)| at);
        let at = merger.last_merge(piece.as_bytes(), starts, |part| self.rank(part))?;
        Some((rank, piece.split_at(at)))
    }

    /// An unused piece is taken apart again.
    fn push_merged<'a>(&self, mut piece: &'a str, ids: &mut Ids) {
        let mut later = Vec::<&'a str>::new();
        loop {
            let merged = self.merged.get(piece.as_bytes());
            if merged.is_some_and(|merged| merged.is_unused)
                && let Some((_, (left, right))) = self.last_merge(piece, &mut Merger::default())
            {
                later.push(right);
                piece = left;
                continue;
            }
            self.push(piece, merged.map_or(self.unknown, |merged| merged.id), ids);
            let Some(next) = later.pop() else { return };
            piece = next;
        }
    }

    fn push(&self, piece: &str, id: u32, ids: &mut Ids) {
        match self.bytes.as_ref().filter(|_| id == self.unknown) {
            Some(bytes) => {
                let piece = if piece == " " { "▁" } else { piece };
                ids.extend(piece.bytes().map(|byte| bytes[usize::from(byte)]));
            }
            None => ids.push(id),
        }
    }
}
