//! Which tokens start and end a document.

use std::collections::HashMap;

use serde_json::Value;
use shardmill_store::{Error, Result};

use super::files::{CONFIG, Files};
use crate::Special;

/// The files that may name a token, in the order in which they count.
const NAMING: [&str; 3] = ["tokenizer_config.json", "special_tokens_map.json", CONFIG];
/// For GPT-2 and BERT, whose files may name nothing.
const USUAL_ENDS: [&str; 2] = ["<|endoftext|>", "[SEP]"];

pub(super) struct Specials<'a> {
    name: &'a str,
    vocabulary: &'a HashMap<&'a str, u32>,
    configs: Vec<(&'static str, Value)>,
}

impl<'a> Specials<'a> {
    pub(super) fn new(files: &'a Files, vocabulary: &'a HashMap<&'a str, u32>) -> Result<Self> {
        let configs = NAMING.iter().map(|file| Ok((*file, files.json(file)?)));
        Ok(Self { name: &files.name, vocabulary, configs: configs.collect::<Result<_>>()? })
    }

    /// The token that a flag gives, if it gives one.
    pub(super) fn given(&self, flag: &str, token: Option<&str>) -> Result<Option<Special>> {
        token.filter(|token| *token != "none").map(|token| self.spelled(token, flag)).transpose()
    }

    pub(super) fn eos(&self, given: Option<&str>) -> Result<Option<Special>> {
        if given.is_some() {
            return self.given("--eos", given);
        }
        let usual = || {
            let token = USUAL_ENDS.iter().find(|token| self.vocabulary.contains_key(*token))?;
            Some(self.spelled(token, "the vocabulary"))
        };
        let remedy = "give one with --eos TOKEN, or --eos none";
        match self.named("eos").or_else(|| self.named("sep")).or_else(usual) {
            Some(Ok(special)) => Ok(Some(special)),
            Some(Err(error)) => Err(Error::invalid(format!("{error}; {remedy}"))),
            None => {
                Err(Error::invalid(format!("tokenizer {} names no end token; {remedy}", self.name)))
            }
        }
    }

    /// The token that the files name for a role such as `pad`.
    pub(super) fn named(&self, role: &str) -> Option<Result<Special>> {
        self.configs.iter().find_map(|(file, config)| {
            let (token, id) =
                (&config[format!("{role}_token")], &config[format!("{role}_token_id")]);
            if let Some(token) = token.as_str().or_else(|| token["content"].as_str()) {
                return Some(self.spelled(token, file));
            }
            let id = id.as_u64().or_else(|| id[0].as_u64())?;
            let token = self.vocabulary.iter().filter(|(_, held)| u64::from(**held) == id).min();
            Some(match token {
                Some((token, _)) => self.spelled(token, file),
                None => Err(self.unknown(&format!("with id {id}"), file)),
            })
        })
    }

    fn spelled(&self, token: &str, source: &str) -> Result<Special> {
        let id = self.vocabulary.get(token);
        let id = *id.ok_or_else(|| self.unknown(&format!("{token:?}"), source))?;
        Ok(Special { token: token.into(), id, source: source.into() })
    }

    fn unknown(&self, token: &str, source: &str) -> Error {
        Error::invalid(format!(
            "tokenizer {} has no token {token}, which {source} names",
            self.name
        ))
    }
}
