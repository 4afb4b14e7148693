//! Making an export start and stop as its training data did.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardmill_store::{Bytes, Error, Result};

use super::{
    assets::{Assets, CONFIG, GENERATION_CONFIG},
    config,
    start_token::TokenizerFile,
};
use crate::Checkpoint;

/// Marks a generation config that transformers has made up from the model's config.
const DERIVED: &str = "_from_model_config";

/// How the documents that a model is trained on start and end. A save attaches it as a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Framing {
    /// The first id of a document that no chat template has written, if there are such documents.
    pub text_start: Option<u32>,
    /// Whether the ingest put that id before each of them.
    pub adds_text_start: bool,
    /// The id that the ingest put before what the chat template wrote.
    pub chat_start: Option<u32>,
    /// The ids that end a document or an assistant's turn.
    pub stops: Vec<u32>,
}

impl Framing {
    /// The name of its file.
    pub const FILE: &str = "framing.json";

    /// The contents of its file.
    pub fn to_bytes(&self) -> Bytes {
        config::to_bytes(&json!(self))
    }

    pub(super) fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        if !checkpoint.description().files.contains_key(Self::FILE) {
            return Ok(None);
        }
        serde_json::from_slice(&checkpoint.file(Self::FILE)?).map_err(|error| {
            Error::invalid(format!("{} of {}: {error}", Self::FILE, checkpoint.name()))
        })
    }

    /// Makes the chat templates write what the ingest put before them.
    pub(super) fn start_templates(&self, assets: &mut Assets) -> Result<()> {
        let Some(id) = self.chat_start else { return Ok(()) };
        let tokenizer = TokenizerFile::read(assets)?;
        let Some(token) = tokenizer.and_then(|tokenizer| tokenizer.token(id)) else {
            return Ok(());
        };
        // Jinja drops the line break after a comment, so the template still begins on a new line.
        let start = format!("{{{{ {} }}}}{{# Each conversation starts so. #}}\n", json!(token));
        for (_, template) in assets.iter_mut().filter(|(name, _)| name.ends_with(".jinja")) {
            *template = [start.as_bytes(), template].concat().into();
        }
        let prepend = |template: Option<&mut Value>| {
            if let Some(Value::String(template)) = template {
                template.insert_str(0, &start);
            }
        };
        for name in ["tokenizer_config.json", "chat_template.json"] {
            config::edit(assets, name, |file| match file.get_mut("chat_template") {
                Some(Value::Array(named)) => {
                    named.iter_mut().for_each(|one| prepend(one.get_mut("template")));
                }
                template => prepend(template),
            })?;
        }
        Ok(())
    }

    /// Changes the tokenizer and the generation config of a decoder, where they differ from the data.
    pub(super) fn apply(&self, assets: &mut Assets) -> Result<()> {
        let model = config::read(assets, CONFIG)?;
        // An encoder-decoder's objective frames its rows, and not the documents.
        if model["is_encoder_decoder"] == true {
            return Ok(());
        }
        let tokenizer = TokenizerFile::read(assets)?;
        let text_start = self.text_start.filter(|_| self.adds_text_start);
        if let Some((tokenizer, first)) = tokenizer.as_ref().zip(self.text_start) {
            let own = tokenizer.start();
            if own != Some(first) && own != text_start {
                tokenizer.set_start(text_start, assets)?;
            }
        }

        let inherited = |key: &str| {
            model.get(key).or(model["text_config"].get(key)).cloned().unwrap_or_default()
        };
        if model.is_object() && !assets.contains_key(GENERATION_CONFIG) {
            let ids = ["bos_token_id", "eos_token_id", "pad_token_id"];
            let mut derived = Value::from_iter(ids.map(|key| (key, inherited(key))));
            derived[DERIVED] = true.into();
            assets.insert(GENERATION_CONFIG.into(), config::to_bytes(&derived));
        }
        config::edit(assets, GENERATION_CONFIG, |generation| {
            let (before, old) = (generation.clone(), ids(&generation["eos_token_id"]));
            let mut stops = old.clone();
            // A config that was written for another vocabulary may name one of this one's words.
            if let Some(tokenizer) = &tokenizer
                && generation[DERIVED] == true
                && old == ids(&inherited("eos_token_id"))
            {
                stops.retain(|id| tokenizer.is_added(*id) || self.stops.contains(id));
            }
            stops.extend(self.stops.iter().filter(|id| !old.contains(id)));
            if stops != old {
                generation["eos_token_id"] = json!(stops);
            }
            if let Some(start) = self.chat_start.or(text_start) {
                generation["bos_token_id"] = start.into();
            }
            if *generation != before
                && let Some(settings) = generation.as_object_mut()
            {
                settings.remove(DERIVED);
            }
        })
    }
}

/// The ids in a setting that holds one or a list.
fn ids(setting: &Value) -> Vec<u32> {
    let all = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
    all.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
