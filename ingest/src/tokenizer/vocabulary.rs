//! Every token of a tokenizer with its id, added tokens included.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use shardmill_store::{Error, Result};

use super::{
    added::{self, Added},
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
    pub(super) fn complete(file: &mut Value, files: &Files) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            let name = &files.name;
            Error::invalid(format!("tokenizer {name} is not a valid tokenizer.json: {cause}"))
        };
        let (ids, size) = of_model(&file["model"]["vocab"])
            .ok_or_else(|| invalid(&"its model has no vocabulary of tokens and ids"))?;
        let own: Option<Vec<Added>> = serde_json::from_value(file["added_tokens"].take())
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
        file["added_tokens"] = json!(vocabulary.added.values().collect::<Vec<_>>());
        Ok(vocabulary)
    }

    /// The token with this id. This looks at every token, so it is for a few calls only.
    pub(super) fn token(&self, id: u64) -> Option<&str> {
        let tokens = self.ids.iter().filter(|(_, held)| u64::from(**held) == id);
        tokens.map(|(token, _)| token.as_str()).min()
    }
}

/// The model's tokens, and its number of entries, which is higher if a token is there twice.
fn of_model(vocab: &Value) -> Option<(HashMap<String, u32>, u32)> {
    let entries: Vec<(String, u32)> = match vocab {
        Value::Object(ids) => ids
            .iter()
            .map(|(token, id)| Some((token.clone(), id.as_u64()?.try_into().ok()?)))
            .collect::<Option<_>>()?,
        Value::Array(pieces) => pieces
            .iter()
            .zip(0..)
            .map(|(piece, id)| Some((piece[0].as_str()?.into(), id)))
            .collect::<Option<_>>()?,
        _ => return None,
    };
    let size = entries.len().try_into().ok()?;
    Some((entries.into_iter().collect(), size))
}
