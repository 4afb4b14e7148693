//! What near duplicates are found by, for a text and for a conversation.
//!
//! Conversations may share a system prompt, tools and the template's text that are far longer than
//! what is said in them. So new ones are compared by what is said. A stored conversation shows only
//! its ids and its loss mask, so it is compared by its answers, and by the number of runs in which
//! the rest differs, to which shared text adds nothing.

use shardmill_shards::Entry;

use super::{
    sketch::{self, BANDS, LEAST_FOR_TOKENS, LEAST_FOR_WORDS, Signature, Sketch},
    words::WordStarts,
};

/// Different answers to one long question are no copies, and neither are different questions after
/// one long instruction. This is low, since one changed word changes much of a short text.
const LEAST_SIMILARITY_OF_PARTS: u8 = 30;
/// The prompts of a stored conversation may differ in one run for this many tokens of its answers.
const TOKENS_PER_DIFFERENCE: u32 = 4;

/// What is said in a conversation, without its system prompt, its tools and the template's text.
pub(crate) struct Dialogue {
    pub ids: Vec<u32>,
    /// Where the last line of the last question starts in `ids`.
    pub ending: usize,
    /// A hash of what is left out. Conversations are only compared if it is the same.
    pub setting: u64,
}

pub(super) struct NearKeys {
    /// Documents are compared if they share one of these.
    pub bands: [u64; BANDS],
    pub signatures: Signatures,
}

#[derive(Clone, Copy)]
pub(super) enum Signatures {
    Text(Signature),
    Dialogue {
        said: Signature,
        answers: Signature,
        ending: Signature,
    },
    Stored {
        answers: Signature,
        prompts: Signature,
        answer_tokens: u32,
        /// Whether the conversation also has a `Dialogue`, which two such are compared by.
        has_dialogue: bool,
    },
}

impl NearKeys {
    /// The keys that follow from ids and a loss mask alone.
    pub(super) fn of(document: Entry, words: &WordStarts, has_dialogue: bool) -> Self {
        let flips = document.flips();
        let width = document.width;
        if flips.is_empty() || flips == [0] {
            let sketch = Sketch::of_ids(&words.hashes(document.ids, width));
            return Self {
                bands: sketch.bands(0),
                signatures: Signatures::Text(sketch.signature()),
            };
        }
        let answers = ids_with(document, &flips, true);
        let prompts = ids_with(document, &flips, false);
        let sketch = Sketch::of(&answers, width);
        let signatures = Signatures::Stored {
            answers: sketch.signature(),
            prompts: sketch::counts(&prompts, width),
            answer_tokens: (answers.len() / width) as u32,
            has_dialogue,
        };
        Self { bands: sketch.bands((flips.len() as u64) << 32), signatures }
    }

    /// The keys of a conversation, from what is said in it, or `None` if that is nothing.
    pub(super) fn of_dialogue(document: Entry, dialogue: &Dialogue) -> Option<Self> {
        let answers = ids_with(document, &document.flips(), true);
        let answers = if answers.is_empty() { document.ids } else { &answers };
        let answers = Sketch::of(answers, document.width).signature();
        let ids: Vec<_> = dialogue.ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        let sketch = (!ids.is_empty()).then(|| Sketch::of(&ids, size_of::<u32>()))?;
        let ending = match &ids[dialogue.ending * size_of::<u32>()..] {
            ending if ending.is_empty() || dialogue.ending == 0 => sketch.signature(),
            ending => Sketch::of(ending, size_of::<u32>()).signature(),
        };
        let signatures = Signatures::Dialogue { said: sketch.signature(), answers, ending };
        Some(Self { bands: sketch.bands(dialogue.setting), signatures })
    }
}

/// The bytes of the ids that have loss, or of those that have none.
fn ids_with(document: Entry, flips: &[usize], loss: bool) -> Vec<u8> {
    let mut ids = Vec::with_capacity(document.ids.len());
    let mut from = 0;
    let ends = flips.iter().map(|flip| flip * document.width).chain([document.ids.len()]);
    for (run, end) in ends.enumerate() {
        let start = std::mem::replace(&mut from, end);
        if (run % 2 == 0) == loss {
            ids.extend_from_slice(&document.ids[start..end]);
        }
    }
    ids
}

impl Signatures {
    /// Its bytes, whose number tells the kinds apart.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Text(text) => out.extend(text),
            Self::Dialogue { said, answers, ending } => {
                out.extend([said, answers, ending].into_iter().flatten())
            }
            Self::Stored { answers, prompts, answer_tokens, has_dialogue } => {
                out.extend([answers, prompts].into_iter().flatten());
                out.extend(answer_tokens.to_le_bytes());
                out.push((*has_dialogue).into());
            }
        }
    }

    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        match bytes.as_chunks() {
            (&[text], []) => Some(Self::Text(text)),
            (&[said, answers, ending], []) => Some(Self::Dialogue { said, answers, ending }),
            (&[answers, prompts], [tokens @ .., has_dialogue]) => {
                let answer_tokens = u32::from_le_bytes(tokens.try_into().ok()?);
                Some(Self::Stored {
                    answers,
                    prompts,
                    answer_tokens,
                    has_dialogue: *has_dialogue != 0,
                })
            }
            _ => None,
        }
    }

    /// The similarity in percent, if it makes the two near duplicates.
    pub(super) fn similarity(&self, other: &Self) -> Option<u8> {
        match (self, other) {
            (Self::Text(a), Self::Text(b)) => sketch::similarity(a, b, LEAST_FOR_WORDS),
            (
                Self::Dialogue { said: a, answers: ours, ending: our_ending },
                Self::Dialogue { said: b, answers: theirs, ending: their_ending },
            ) => {
                let least =
                    sketch::percent(ours, theirs).min(sketch::percent(our_ending, their_ending));
                let related = least >= LEAST_SIMILARITY_OF_PARTS;
                sketch::similarity(a, b, LEAST_FOR_TOKENS).filter(|_| related)
            }
            (Self::Stored { has_dialogue: true, .. }, Self::Stored { has_dialogue: true, .. }) => {
                None
            }
            (
                Self::Stored { answers: a, prompts: ours, answer_tokens, .. },
                Self::Stored { answers: b, prompts: theirs, .. },
            ) => {
                let close =
                    sketch::differences(ours, theirs) <= answer_tokens / TOKENS_PER_DIFFERENCE;
                sketch::similarity(a, b, LEAST_FOR_TOKENS).filter(|_| close)
            }
            _ => None,
        }
    }
}
