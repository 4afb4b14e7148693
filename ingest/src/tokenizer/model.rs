//! One word to its ids, by the library's model.

use std::thread;

use serde_json::Value;
use tokenizers::{
    Token, Tokenizer,
    pipeline::{Model, ModelScratch, Span, Tokenize},
};

use super::{
    Ids,
    boundaries::Boundaries,
    bpe,
    definition::{Definition, Entries},
    words::Words,
};

/// BPE and Unigram take 40 to 100 bytes of memory for each byte of the word that they work on.
const MAX_WORD_BYTES: usize = 8 << 20;
/// A shorter word is merged sooner than its pieces are looked up.
const SHORTEST_TO_CUT: usize = 12;
const PIECE_LINES: usize = 1 << 14;

pub(super) struct WordModel {
    /// Only its model is used.
    vocabulary: Tokenizer,
    boundaries: Option<Boundaries>,
    is_of_bytes: bool,
}

/// What one thread keeps from word to word.
pub(super) struct Scratch {
    /// The ids of the pieces that long words were cut into.
    cache: Words,
    pieces: Vec<Span>,
    guarded: String,
    model: ModelScratch,
    tokens: Vec<Token>,
}

impl WordModel {
    /// Also gives a tokenizer that has the file's normalizers and its pre-tokenizer.
    pub(super) fn load(mut file: Definition) -> tokenizers::Result<(Tokenizer, Self)> {
        if let Entries::Ids(ids) = &file.entries
            && splits_digits_last(&file.rules)
        {
            file.rules["model"]["vocab"] = serde_json::to_value(ids)?;
        }
        tk_convert::canonicalize_value(&mut file.rules)?;
        let model = file.rules["model"].clone();
        let is_of_bytes = model["byte_level"] == true;
        match file.entries {
            Entries::Ids(ids) if model["type"] == "BPE" => thread::scope(|scope| {
                let copy = ids.clone();
                let boundaries = scope.spawn(move || Boundaries::of(&model, &copy));
                let (rules, vocabulary) = bpe::assemble(file.rules, ids, file.merges)?;
                let boundaries =
                    boundaries.join().unwrap_or_else(|it| std::panic::resume_unwind(it));
                Ok((rules, Self { vocabulary, boundaries, is_of_bytes }))
            }),
            _ => {
                let whole = tokenizers::from_json(&file.into_json()?)?;
                Ok((whole.clone(), Self { vocabulary: whole, boundaries: None, is_of_bytes }))
            }
        }
    }

    /// The boundaries for a model whose words may be whole documents.
    pub(super) fn document_boundaries(&self) -> Option<&Boundaries> {
        self.boundaries.as_ref().filter(|it| !self.is_of_bytes && it.guard.is_none())
    }

    pub(super) fn token(&self, id: u32) -> Option<String> {
        self.vocabulary.id_to_token(id)
    }

    pub(super) fn scratch(&self) -> shardmill_store::Result<Scratch> {
        Ok(Scratch {
            cache: Words::new(PIECE_LINES)?,
            pieces: Vec::new(),
            guarded: String::new(),
            model: self.vocabulary.get_model().init_scratch(),
            tokens: Vec::new(),
        })
    }

    /// Appends the ids of `word`.
    pub(super) fn encode(
        &self,
        word: &str,
        scratch: &mut Scratch,
        ids: &mut Ids,
    ) -> tokenizers::Result<()> {
        let Scratch { cache, pieces, guarded, model: model_scratch, tokens } = scratch;
        let model = self.vocabulary.get_model();
        if matches!(model, Model::BPE(_) | Model::Unigram(_)) {
            check_length(word)?;
        }
        let mut tokenize = |word: &str, ids: &mut Ids| {
            tokens.clear();
            model.tokenize(word, model_scratch, tokens)?;
            ids.extend(tokens.iter().map(|token| token.id()));
            Ok(())
        };
        let Some(boundaries) = self.boundaries.as_ref().filter(|_| word.len() >= SHORTEST_TO_CUT)
        else {
            return tokenize(word, ids);
        };
        pieces.clear();
        boundaries.cut(word, pieces);
        if pieces.len() == 1 {
            return tokenize(word, ids);
        }
        cache.encode(word, pieces, ids, |piece, ids| {
            let Some(guard) = boundaries.guard else { return tokenize(piece, ids) };
            guarded.clear();
            guarded.push_str(piece);
            guarded.push(guard);
            tokenize(guarded, ids)?;
            ids.pop();
            Ok(())
        })
    }
}

pub(super) fn check_length(word: &str) -> tokenizers::Result<()> {
    if word.len() <= MAX_WORD_BYTES {
        return Ok(());
    }
    Err(format!(
        "it has {} bytes in a row that the tokenizer takes as one word, and the limit is {} MiB; \
         break them up with spaces or line ends",
        word.len(),
        MAX_WORD_BYTES >> 20
    )
    .into())
}

/// The engine takes `Digits` after `ByteLevel`, as in Falcon's, only once it has seen the
/// vocabulary.
fn splits_digits_last(rules: &Value) -> bool {
    let steps = rules["pre_tokenizer"]["pretokenizers"].as_array().into_iter().flatten();
    steps.skip_while(|step| step["type"] != "ByteLevel").any(|step| step["type"] == "Digits")
}
