//! The likeliest pieces of a text.
//!
//! SentencePiece adds the scores in 32 bits over the whole text, and its rounding decides between
//! paths such as those of `...`. So a word's ids depend on the text before it, and are not cached.

use super::{
    proto::{Kind, Model},
    trie::Trie,
};

const UNKNOWN_PENALTY: f32 = 10.0;
/// A sum beyond this is moved back to zero, as it is since SentencePiece 0.2.2.
const LARGEST_SUM: f32 = 1e5;

pub(super) struct Unigram {
    pieces: Trie,
    /// By id.
    scores: Vec<f32>,
    unknown: u32,
}

/// The best path to one place in a text. No path has reached it while `length` is 0.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    score: f32,
    /// The bytes of the path's last piece, and its id.
    length: u32,
    id: u32,
}

impl Unigram {
    pub(super) fn new(model: &Model, pieces: Trie) -> Self {
        let normal = model.pieces.iter().filter(|piece| piece.kind == Kind::Normal);
        let lowest = normal.map(|piece| piece.score).fold(f32::MAX, f32::min);
        let scores = model.pieces.iter().map(|piece| match piece.kind {
            Kind::UserDefined => (0.1 * (piece.text.len() - 1) as f64) as f32,
            Kind::Unknown => lowest - UNKNOWN_PENALTY,
            _ => piece.score,
        });
        Self { pieces, scores: scores.collect(), unknown: model.unknown as u32 }
    }

    /// Gives `take` each piece and its id, from the last to the first.
    pub(super) fn split_backwards(
        &self,
        text: &str,
        steps: &mut Vec<Step>,
        mut take: impl FnMut(&str, u32),
    ) {
        steps.clear();
        steps.resize(text.len() + 1, Step::default());
        let mut reached = 0;
        for (start, character) in text.char_indices() {
            let sum = steps[start].score;
            if sum.abs() > LARGEST_SUM {
                steps[start..=reached].iter_mut().for_each(|step| step.score -= sum);
            }
            let sum = steps[start].score;
            let mut offer = |length: usize, id: u32| {
                let score = sum + self.scores[id as usize];
                let best = &mut steps[start + length];
                if best.length == 0 || score > best.score {
                    *best = Step { score, length: length as u32, id };
                }
                reached = reached.max(start + length);
            };
            let mut is_known = false;
            for (length, id) in self.pieces.prefixes(&text.as_bytes()[start..]) {
                is_known |= length == character.len_utf8();
                offer(length, id);
            }
            if !is_known {
                offer(character.len_utf8(), self.unknown);
            }
        }
        let mut end = text.len();
        while end > 0 {
            let Step { length, id, .. } = steps[end];
            take(&text[end - length as usize..end], id);
            end -= length as usize;
        }
    }
}
