//! The tokens that a `tokenizer.json` puts around each text.

use std::collections::BTreeMap;

use serde_json::{Value, json, value::RawValue};
use shardmill_store::{Error, Result};

use crate::{assets::Assets, config};

const TOKENIZER: &str = "tokenizer.json";
pub(super) const SETTINGS: &str = "tokenizer_config.json";
const POST_PROCESSOR: &str = "post_processor";

/// A `tokenizer.json`. Its large vocabulary stays text unless it is needed.
pub(super) struct TokenizerFile {
    parts: BTreeMap<String, Box<RawValue>>,
    added: BTreeMap<u64, String>,
}

impl TokenizerFile {
    pub(super) fn read(assets: &Assets) -> Result<Option<Self>> {
        let Some(data) = assets.get(TOKENIZER) else { return Ok(None) };
        let parts = serde_json::from_slice(data).map_err(|e| config::unreadable(TOKENIZER, &e))?;
        let mut file = Self { parts, added: BTreeMap::new() };
        for token in file.part("added_tokens").as_array().into_iter().flatten() {
            file.added.extend(token["id"].as_u64().zip(token["content"].as_str().map(Into::into)));
        }
        let settings = config::read(assets, SETTINGS)?;
        for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
            if let Some((id, content)) = id.parse().ok().zip(token["content"].as_str()) {
                file.added.entry(id).or_insert_with(|| content.into());
            }
        }
        Ok(Some(file))
    }

    fn part(&self, name: &str) -> Value {
        let part = self.parts.get(name);
        part.and_then(|text| serde_json::from_str(text.get()).ok()).unwrap_or_default()
    }

    /// Whether this id is an ordinary part of the vocabulary, and not an added token.
    pub(super) fn is_word(&self, id: u32) -> bool {
        !self.added.contains_key(&id.into()) && self.token(id).is_some()
    }

    /// How the token with this id is spelled.
    pub(super) fn token(&self, id: u32) -> Option<String> {
        self.added.get(&id.into()).cloned().or_else(|| match &self.part("model")["vocab"] {
            Value::Object(ids) => Some(ids.iter().find(|(_, own)| **own == id)?.0.clone()),
            scored => scored[id as usize][0].as_str().map(Into::into),
        })
    }

    /// The steps of its post-processor. Those that add tokens are templates, or BERT's and
    /// RoBERTa's, which have a `cls` and a `sep`.
    fn processors(&self) -> Vec<Value> {
        match self.part(POST_PROCESSOR) {
            Value::Null => Vec::new(),
            step => step["processors"].as_array().cloned().unwrap_or_else(|| vec![step]),
        }
    }

    /// The first id that it puts before a text.
    pub(super) fn start(&self) -> Option<u32> {
        self.processors().iter().rev().find_map(|step| {
            let name = step["single"][0]["SpecialToken"]["id"].as_str();
            let id = name.map_or(&step["cls"][1], |name| &step["special_tokens"][name]["ids"][0]);
            id.as_u64()?.try_into().ok()
        })
    }

    /// Whether it puts a token after a text, which would end a prompt before the model goes on.
    pub(super) fn ends_texts(&self) -> bool {
        self.processors().iter().any(|step| {
            let last = step["single"].as_array().and_then(|pieces| pieces.last());
            step["sep"].is_array() || last.is_some_and(|piece| piece["SpecialToken"].is_object())
        })
    }

    /// Writes it into `assets`, so that it puts `start` before a text, and no other token around it.
    /// `end` is the token that ends a document.
    pub(super) fn set_start(
        &self,
        start: Option<u32>,
        end: Option<u32>,
        assets: &mut Assets,
    ) -> Result<()> {
        let unknown = |id| {
            Error::invalid(format!(
                "the training data starts with id {id}, which {TOKENIZER} lacks; use the \
                 tokenizer of that data"
            ))
        };
        let token = start.map(|id| self.token(id).ok_or_else(|| unknown(id))).transpose()?;
        let mut steps = self.processors();
        steps.retain(|step| step["single"].is_null() && step["cls"].is_null());
        steps.push(template(token.as_deref().zip(start)));
        let processor = match &steps[..] {
            [only] => only.to_string(),
            _ => json!({"type": "Sequence", "processors": steps}).to_string(),
        };
        let others = self.parts.iter().filter(|(name, _)| *name != POST_PROCESSOR);
        let parts = others.map(|(name, text)| format!("  {}: {text},\n", json!(name)));
        let text =
            format!("{{\n{}  \"{POST_PROCESSOR}\": {processor}\n}}\n", String::from_iter(parts));
        assets.insert(TOKENIZER.into(), text.into());
        self.make_it_count(start, end, assets)
    }

    /// Sets up `tokenizer_config.json` so that its readers keep to the file and its post-processor.
    pub(super) fn make_it_count(
        &self,
        start: Option<u32>,
        end: Option<u32>,
        assets: &mut Assets,
    ) -> Result<()> {
        let added = |id: Option<u32>| self.added.get(&id?.into());
        let roles = config::read(assets, "special_tokens_map.json")?;
        assets.entry(SETTINGS.into()).or_insert("{}".into());
        config::edit(assets, SETTINGS, |settings| {
            // Classes such as GPT-NeoX's and BERT's replace the file's post-processor with their own.
            if settings["auto_map"].is_null() {
                settings["tokenizer_class"] = "PreTrainedTokenizerFast".into();
            }
            // The general class has no default for these.
            for (role, token) in [("bos_token", added(start)), ("eos_token", added(end))] {
                if token.is_some() && settings[role].is_null() && roles[role].is_null() {
                    settings[role] = json!(token);
                }
            }
            settings["add_bos_token"] = start.is_some().into();
            settings["add_eos_token"] = false.into();
        })
    }
}

/// A post-processor that adds this token and id before a text, or adds nothing.
fn template(start: Option<(&str, u32)>) -> Value {
    let (mut single, mut tokens) = (Vec::new(), json!({}));
    if let Some((token, id)) = start {
        single.push(json!({"SpecialToken": {"id": token, "type_id": 0}}));
        tokens[token] = json!({"id": token, "ids": [id], "tokens": [token]});
    }
    single.push(json!({"Sequence": {"id": "A", "type_id": 0}}));
    let pair = [&single[..], &[json!({"Sequence": {"id": "B", "type_id": 1}})]].concat();
    json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens})
}
