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
    sentencepiece::{self, SentencePiece},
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
    /// If there is one, it takes the place of the rules and the model.
    sentencepiece: Option<SentencePiece>,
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
    pieces: sentencepiece::Scratch,
}

impl Engine {
    pub(super) fn load(
        mut file: Definition,
        sentencepiece: Option<&[u8]>,
        parse_special_tokens: bool,
    ) -> Result<Self, String> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        catching_panics(move || {
            let added = std::mem::replace(&mut file.rules["added_tokens"], serde_json::json!([]));
            let (rules, model) = WordModel::load(file)?;
            let mut added: Vec<Added> = serde_json::from_value(added)?;
            let sentencepiece = sentencepiece.map(|it| load_pieces(it, &mut added)).transpose()?;
            let (mut after, before): (Vec<_>, Vec<_>) =
                added.into_iter().partition(|it| it.normalized && sentencepiece.is_none());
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
                sentencepiece,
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
                    (scratch.splitter, scratch.spaced, scratch.pieces) = Default::default();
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
            pieces: sentencepiece::Scratch::default(),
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
                if let Some(model) = &self.sentencepiece {
                    return self.encode_pieces(model, scratch, text, ids);
                }
                let text = normalize(self.rules.get_normalizers(), self.ascii.as_ref(), text)?;
                self.encode_normalized(scratch, &text, offset == 0, ids)
            }
        })
    }

    fn encode_pieces(
        &self,
        model: &SentencePiece,
        scratch: &mut Scratch,
        text: &str,
        ids: &mut Ids,
    ) -> tokenizers::Result<()> {
        let Scratch { words, splitter, spaced, pieces, .. } = scratch;
        let first = ids.len();
        model.normalize(text, spaced);
        if !model.is_bpe() {
            model.encode(spaced, pieces, ids);
        } else if !spaced.is_empty() {
            let boundaries = self.model.document_boundaries();
            let spans = splitter.words(&PreTokenizer::None, boundaries, spaced)?;
            words.encode(spaced, spans, ids, |word, ids| {
                model::check_length(word).map(|()| model.encode(word, pieces, ids))
            })?;
        }
        model.fuse_unknown(ids, first);
        Ok(())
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
        let Scratch { words, splitter, spaced, word: marked, model, .. } = scratch;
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

/// Leaves in `added` the tokens that the model does not find by itself.
fn load_pieces(data: &[u8], added: &mut Vec<Added>) -> Result<SentencePiece, String> {
    let model = sentencepiece::Model::parse(data)?;
    added.retain(|token| {
        let piece = model.pieces.get(token.id as usize);
        token.special || piece.is_none_or(|piece| piece.text != token.content)
    });
    // A single character stands for ordinary text, even if it is called special.
    let special = added.iter().filter(|token| token.content.chars().count() > 1);
    SentencePiece::new(&model, &special.map(|token| token.id).collect())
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
