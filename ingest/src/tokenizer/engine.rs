//! Text to ids by `tokenizers` 1.0, with each thread's table of words in front of its model.

use std::{
    cell::RefCell,
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use tokenizers::{
    Tokenizer,
    pipeline::{PreTokenizer, normalize_all},
};

use super::{
    Ids,
    added::Added,
    definition::Definition,
    matching::{Found, Matching},
    model::{self, WordModel},
    normalize::{AsciiTable, normalize},
    spaces::{self, Spaces},
    split::Splitter,
    words::Words,
};
use crate::memory::Claim;

/// The manifest records this as the library that made the ids.
pub(super) const NAME: &str = "tokenizers 1.0.1";
/// The table takes 4 MiB a thread. More gains nothing, as nearly all words that it lacks are new.
const WORD_LINES: usize = 1 << 16;
/// A longer text is tokenized only once the memory for that is known to be there.
const LARGE_TEXT_BYTES: usize = 4 << 20;
/// Where each byte is a word, its span and its id take 12 bytes, in buffers that grow by doubling.
const MEMORY_A_BYTE: usize = 16;

pub(super) struct Engine {
    /// Only its normalizers and its pre-tokenizer are used.
    rules: Tokenizer,
    ascii: Option<AsciiTable>,
    before_normalizing: Matching,
    after_normalizing: Matching,
    spaces: Spaces,
    model: WordModel,
    /// The added tokens' spellings.
    added: HashMap<u32, String>,
    /// This tells its scratch from that of the process's other tokenizers.
    number: u64,
}

/// What one thread keeps from text to text.
struct Scratch {
    words: Words,
    splitter: Splitter,
    spaced: String,
    word: String,
    model: model::Scratch,
}

impl Engine {
    pub(super) fn load(mut file: Definition, parse_special_tokens: bool) -> Result<Self, String> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        catching_panics(move || {
            let added = std::mem::replace(&mut file.rules["added_tokens"], serde_json::json!([]));
            let (rules, model) = WordModel::load(file)?;
            let (mut after, before): (Vec<Added>, Vec<Added>) =
                serde_json::from_value::<Vec<Added>>(added)?
                    .into_iter()
                    .partition(|it| it.normalized);
            for token in &mut after {
                token.content =
                    normalize_all(rules.get_normalizers(), &token.content)?.into_owned();
            }
            let keeps_spaces = rules.get_piece_normalizer().is_some_and(spaces::only_replaces)
                && matches!(rules.get_pre_tokenizer(), PreTokenizer::None)
                && model.document_boundaries().is_some_and(|it| it.takes_spaces);
            Ok(Self {
                ascii: AsciiTable::of(rules.get_normalizers()),
                added: before.iter().chain(&after).map(|it| (it.id, it.content.clone())).collect(),
                before_normalizing: Matching::new(before, parse_special_tokens)?,
                after_normalizing: Matching::new(after, parse_special_tokens)?,
                spaces: if keeps_spaces { Spaces::Kept } else { Spaces::Marked },
                number: LOADED.fetch_add(1, Relaxed),
                rules,
                model,
            })
        })
    }

    /// The token with this id, as the vocabulary spells it.
    pub(super) fn token(&self, id: u32) -> Option<String> {
        self.added.get(&id).cloned().or_else(|| self.model.token(id))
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
            word: String::new(),
            model: self.model.scratch()?,
        })
    }

    /// The library's steps, in its order: added tokens, normalizing, more added tokens, and words.
    fn run(&self, scratch: &mut Scratch, text: &str, ids: &mut Ids) -> tokenizers::Result<()> {
        self.before_normalizing.split(text, |found| match found {
            Found::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Found::Text { text, offset } => {
                let text = normalize(self.rules.get_normalizers(), self.ascii.as_ref(), text)?;
                self.encode_normalized(scratch, &text, offset == 0, ids)
            }
        })
    }

    fn encode_normalized(
        &self,
        scratch: &mut Scratch,
        text: &str,
        starts_document: bool,
        ids: &mut Ids,
    ) -> tokenizers::Result<()> {
        self.after_normalizing.split(text, |found| match found {
            Found::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Found::Text { text, offset } => {
                self.encode_words(scratch, text, starts_document && offset == 0, ids)
            }
        })
    }

    fn encode_words(
        &self,
        scratch: &mut Scratch,
        text: &str,
        starts_document: bool,
        ids: &mut Ids,
    ) -> tokenizers::Result<()> {
        let Scratch { words, splitter, spaced, word: marked, model } = scratch;
        let text = match self.rules.get_piece_normalizer() {
            Some(rule) => spaces::mark(rule, text, starts_document, self.spaces, spaced)?,
            None => text,
        };
        let boundaries = self.model.document_boundaries();
        let spans = splitter.words(self.rules.get_pre_tokenizer(), boundaries, text)?;
        words.encode(text, spans, ids, |word, ids| {
            if self.spaces == Spaces::Marked {
                return self.model.encode(word, model, ids);
            }
            marked.clear();
            spaces::mark_each(word, spaces::SPACE, marked);
            self.model.encode(marked, model, ids)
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
