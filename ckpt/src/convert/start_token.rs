//! The token that a `tokenizer.json` puts before each text.

use std::collections::BTreeMap;

use serde_json::{Value, json, value::RawValue};
use shardmill_store::{Error, Result};

use super::{assets::Assets, config};

const TOKENIZER: &str = "tokenizer.json";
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
        Ok(Some(file))
    }

    fn part(&self, name: &str) -> Value {
        let part = self.parts.get(name);
        part.and_then(|text| serde_json::from_str(text.get()).ok()).unwrap_or_default()
    }

    pub(super) fn is_added(&self, id: u32) -> bool {
        self.added.contains_key(&id.into())
    }

    /// How the token with this id is spelled.
    pub(super) fn token(&self, id: u32) -> Option<String> {
        self.added.get(&id.into()).cloned().or_else(|| match &self.part("model")["vocab"] {
            Value::Object(ids) => Some(ids.iter().find(|(_, own)| **own == id)?.0.clone()),
            scored => scored[id as usize][0].as_str().map(Into::into),
        })
    }

    /// The steps of its post-processor, with BERT's and RoBERTa's as the templates that they equal.
    fn processors(&self) -> Vec<Value> {
        let steps = match self.part(POST_PROCESSOR) {
            Value::Null => Vec::new(),
            step => step["processors"].as_array().cloned().unwrap_or_else(|| vec![step]),
        };
        let as_template = |step: Value| {
            let (cls, sep) = (&step["cls"], &step["sep"]);
            let (Some(first), Some(last)) = (cls[0].as_str(), sep[0].as_str()) else { return step };
            let single = vec![special(first, 0), sequence("A", 0), special(last, 0)];
            let second = match step["type"] == "RobertaProcessing" {
                true => vec![special(last, 0), sequence("B", 0), special(last, 0)],
                false => vec![sequence("B", 1), special(last, 1)],
            };
            let tokens = json!({first: defined(first, &cls[1]), last: defined(last, &sep[1])});
            template(&single, &second, &tokens)
        };
        steps.into_iter().map(as_template).collect()
    }

    /// The first id that it puts before a text.
    pub(super) fn start(&self) -> Option<u32> {
        self.processors().iter().rev().find_map(|step| {
            let name = step["single"][0]["SpecialToken"]["id"].as_str()?;
            step["special_tokens"][name]["ids"][0].as_u64()?.try_into().ok()
        })
    }

    /// Writes it into `assets`, so that it puts `start` and nothing else before a text.
    pub(super) fn set_start(&self, start: Option<u32>, assets: &mut Assets) -> Result<()> {
        let unknown = |id| {
            Error::invalid(format!(
                "the training data starts with id {id}, which {TOKENIZER} lacks; use the \
                 tokenizer of that data"
            ))
        };
        let token = start.map(|id| self.token(id).ok_or_else(|| unknown(id))).transpose()?;
        let is_template = |step: &Value| step["special_tokens"].is_object();
        let mut steps = self.processors();
        if !steps.iter().any(is_template) {
            steps.push(template(&[sequence("A", 0)], &[sequence("B", 1)], &json!({})));
        }
        let mut first = token.as_deref();
        for step in steps.iter_mut().rev().filter(|step| is_template(step)) {
            for form in ["single", "pair"] {
                let pieces = step[form].as_array().into_iter().flatten();
                let kept = pieces.skip_while(|piece| piece["SpecialToken"].is_object()).cloned();
                step[form] = first.map(|token| special(token, 0)).into_iter().chain(kept).collect();
            }
            if let Some(token) = first.take() {
                step["special_tokens"][token] = defined(token, &json!(start));
            }
        }
        let processor = match &steps[..] {
            [only] => only.to_string(),
            _ => json!({"type": "Sequence", "processors": steps}).to_string(),
        };
        let others = self.parts.iter().filter(|(name, _)| *name != POST_PROCESSOR);
        let parts = others.map(|(name, text)| format!("  {}: {text},\n", json!(name)));
        let text =
            format!("{{\n{}  \"{POST_PROCESSOR}\": {processor}\n}}\n", String::from_iter(parts));
        assets.insert(TOKENIZER.into(), text.into());
        // Some readers go by these two settings instead.
        config::edit(assets, "tokenizer_config.json", |settings| {
            settings["add_bos_token"] = token.is_some().into();
            if token.is_some() && settings["bos_token"].is_null() {
                settings["bos_token"] = json!(token);
            }
        })
    }
}

fn special(token: &str, type_id: u8) -> Value {
    json!({"SpecialToken": {"id": token, "type_id": type_id}})
}

fn sequence(name: &str, type_id: u8) -> Value {
    json!({"Sequence": {"id": name, "type_id": type_id}})
}

fn defined(token: &str, id: &Value) -> Value {
    json!({"id": token, "ids": [id], "tokens": [token]})
}

/// `second` is what follows the pieces of a `single` text in a pair.
fn template(single: &[Value], second: &[Value], tokens: &Value) -> Value {
    let pair = [single, second].concat();
    json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens})
}
