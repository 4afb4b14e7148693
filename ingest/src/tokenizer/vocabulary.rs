//! Every token of a tokenizer with its id, added tokens included.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use shardmill_store::{Error, Result};

use super::{
    added::{self, Added},
    definition::{Definition, Entries},
    files::Files,
};

pub(super) struct Vocabulary {
    pub ids: HashMap<String, u32>,
    pub added: BTreeMap<u32, Added>,
    /// The entries of the added tokens that `tokenizer.json` does not hold at all.
    pub declared: Vec<Value>,
}

impl Vocabulary {
    /// Reads the vocabulary of `file`, and adds to `file` the tokens that other files declare.
    pub(super) fn complete(file: &mut Definition, files: &Files) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            let name = &files.name;
            Error::invalid(format!("tokenizer {name} is not a valid tokenizer.json: {cause}"))
        };
        let (ids, size) = of_model(&file.entries);
        let own: Option<Vec<Added>> = serde_json::from_value(file.rules["added_tokens"].take())
            .map_err(|error| invalid(&format_args!("added_tokens: {error}")))?;
        let own = own.unwrap_or_default();
        let declared = added::declared(files, &own)?;
        let own_tokens = own.len();

        // Like `tokenizers`, this numbers new tokens as they come, whatever ids the files give.
        let mut vocabulary = Self { ids, added: BTreeMap::new(), declared: Vec::new() };
        let mut next = size;
        let tokens = own.into_iter().chain(declared).enumerate();
        for (place, token) in tokens.filter(|(_, token)| !token.content.is_empty()) {
            let id = *vocabulary.ids.entry(token.content.clone()).or_insert_with(|| {
                if place >= own_tokens {
                    vocabulary.declared.push(json!(Added { id: next, ..token.clone() }));
                }
                next += 1;
                next - 1
            });
            vocabulary.added.insert(id, Added { id, ..token });
        }
        file.rules["added_tokens"] = json!(vocabulary.added.values().collect::<Vec<_>>());
        Ok(vocabulary)
    }

    /// The token with this id. This looks at every token, so it is for a few calls only.
    pub(super) fn token(&self, id: u64) -> Option<&str> {
        let tokens = self.ids.iter().filter(|(_, held)| u64::from(**held) == id);
        tokens.map(|(token, _)| token.as_str()).min()
    }
}

/// The model's tokens, and its number of entries, which is higher if a token is there twice.
fn of_model(entries: &Entries) -> (HashMap<String, u32>, u32) {
    match entries {
        Entries::Ids(ids) => (ids.clone(), ids.len() as u32),
        Entries::Scored(pieces) => {
            (pieces.iter().map(|(piece, _)| piece.clone()).zip(0..).collect(), pieces.len() as u32)
        }
    }
}
