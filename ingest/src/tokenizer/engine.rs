//! Text to ids by `tokenizers` 1.0, with each thread's table of words in front of its model.

use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde_json::Value;
use tokenizers::{
    Token, Tokenizer,
    pipeline::{Model, ModelScratch, Tokenize, normalize_all},
};

use super::{
    Ids, boundaries::Boundaries, bpe, matching::Matching, spaces, split::Splitter, words::Words,
};
use crate::memory::Claim;

/// The manifest records this as the library that made the ids.
pub(super) const NAME: &str = "tokenizers 1.0.1";
/// The table takes 4 MiB a thread. More gains nothing, as nearly all words that it lacks are new.
const WORD_LINES: usize = 1 << 16;
/// BPE and Unigram take 40 to 100 bytes of memory for each byte of the word that they work on.
const MAX_WORD_BYTES: usize = 8 << 20;
/// A longer text is tokenized only once the memory for that is known to be there.
const LARGE_TEXT_BYTES: usize = 4 << 20;
/// Where each byte is a word, its span and its id take 12 bytes, in buffers that grow by doubling.
const MEMORY_A_BYTE: usize = 16;

pub(super) struct Engine {
    /// Only its normalizers and its pre-tokenizer are used.
    rules: Tokenizer,
    /// Only its model and its added tokens are used.
    vocabulary: Tokenizer,
    boundaries: Option<Boundaries>,
    matching: Matching,
    /// This tells its scratch from that of the process's other tokenizers.
    number: u64,
}

/// What one thread keeps from text to text.
struct Scratch {
    words: Words,
    splitter: Splitter,
    spaced: String,
    model: ModelScratch,
    tokens: Vec<Token>,
}

impl Engine {
    pub(super) fn load(mut file: Value, parse_special_tokens: bool) -> Result<Self, String> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        catching_panics(move || {
            let matching = Matching::take(&mut file, parse_special_tokens);
            tk_convert::canonicalize_value(&mut file)?;
            let boundaries = Boundaries::of(&file["model"]);
            let (rules, vocabulary) = if file["model"]["type"] == "BPE" {
                bpe::assemble(file)?
            } else {
                let text = serde_json::to_string(&file)?;
                drop(file);
                let whole = tokenizers::from_json(&text)?;
                (whole.clone(), whole)
            };
            let number = LOADED.fetch_add(1, Relaxed);
            Ok(Self { rules, vocabulary, boundaries, matching, number })
        })
    }

    /// The token with this id, as the vocabulary spells it.
    pub(super) fn token(&self, id: u32) -> Option<String> {
        self.vocabulary.id_to_token(id)
    }

    /// Appends the ids of `text`.
    pub(super) fn encode(&self, text: &str, ids: &mut Ids) -> Result<(), String> {
        thread_local!(static SCRATCH: RefCell<Option<(u64, Scratch)>> = const { RefCell::new(None) });
        let claim = (text.len() > LARGE_TEXT_BYTES).then(|| claim_memory(text)).transpose()?;
        SCRATCH.with_borrow_mut(|held| {
            catching_panics(|| {
                let scratch = match held {
                    Some((number, scratch)) if *number == self.number => scratch,
                    _ => &mut held.insert((self.number, self.scratch()?)).1,
                };
                let result = self.run(scratch, text, ids);
                if claim.is_some() {
                    (scratch.splitter, scratch.spaced) = Default::default();
                }
                result
            })
        })
    }

    fn scratch(&self) -> shardmill_store::Result<Scratch> {
        Ok(Scratch {
            words: Words::new(WORD_LINES)?,
            splitter: Splitter::default(),
            spaced: String::new(),
            model: self.vocabulary.get_model().init_scratch(),
            tokens: Vec::new(),
        })
    }

    /// The library's steps, in its order: added tokens, normalizing, more added tokens, and words.
    fn run(&self, scratch: &mut Scratch, text: &str, ids: &mut Ids) -> tokenizers::Result<()> {
        let added = self.vocabulary.get_added_vocabulary();
        self.matching.split(added, text, false, ids, |text, outer_offset, ids| {
            let text = normalize_all(self.rules.get_normalizers(), text)?;
            self.matching.split(added, &text, true, ids, |text, offset, ids| {
                self.encode_words(scratch, text, outer_offset + offset == 0, ids)
            })
        })
    }

    fn encode_words(
        &self,
        scratch: &mut Scratch,
        text: &str,
        starts_document: bool,
        ids: &mut Ids,
    ) -> tokenizers::Result<()> {
        let Scratch { words, splitter, spaced, model: model_scratch, tokens } = scratch;
        let text = match self.rules.get_piece_normalizer() {
            Some(rule) => spaces::mark(rule, text, starts_document, spaced)?,
            None => text,
        };
        let spans =
            splitter.words(self.rules.get_pre_tokenizer(), self.boundaries.as_ref(), text)?;
        let model = self.vocabulary.get_model();
        words.encode(text, spans, ids, |word, ids| {
            if word.len() > MAX_WORD_BYTES && matches!(model, Model::BPE(_) | Model::Unigram(_)) {
                return Err(format!(
                    "it has {} bytes in a row that the tokenizer takes as one word, and the limit \
                     is {} MiB; break them up with spaces or line ends",
                    word.len(),
                    MAX_WORD_BYTES >> 20
                )
                .into());
            }
            tokens.clear();
            model.tokenize(word, model_scratch, tokens)?;
            ids.extend(tokens.iter().map(|token| token.id()));
            Ok(())
        })
    }
}

/// The library meets some odd files and texts with a panic.
fn catching_panics<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err(format!("{NAME} panicked on it")),
    }
}

fn claim_memory(text: &str) -> Result<Claim, String> {
    let bytes = MEMORY_A_BYTE * text.len();
    Claim::new(bytes).map_err(|_| {
        format!(
            "tokenizing its {} bytes may take {} MiB, which this process cannot allocate; split \
             it, or allow more memory",
            text.len(),
            bytes >> 20
        )
    })
}
