//! Making an export start and stop as its training data did.

mod start_token;
mod templates;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardmill_ckpt::Checkpoint;
use shardmill_store::{Bytes, Error, Result};

use self::start_token::{SETTINGS, TokenizerFile};
use crate::{
    assets::{Assets, CONFIG, GENERATION_CONFIG},
    config,
};

/// Marks a generation config that transformers has made up from the model's config.
const DERIVED: &str = "_from_model_config";
const BOS: &str = "bos_token_id";
const EOS: &str = "eos_token_id";

/// How the documents that a model is trained on start and end. A save attaches it as a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Framing {
    /// The first id of a document that no chat template has written, if there are such documents.
    pub text_start: Option<u32>,
    /// Whether the ingest put that id before each of them.
    pub adds_text_start: bool,
    /// The id that the ingest put before each conversation that its template did not start so.
    pub chat_start: Option<u32>,
    /// The variables that the ingest gave the chat template, as the text of a JSON object.
    pub chat_variables: Option<String>,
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

    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        if !checkpoint.description().files.contains_key(Self::FILE) {
            return Ok(None);
        }
        serde_json::from_slice(&checkpoint.file(Self::FILE)?).map_err(|error| {
            Error::invalid(format!("{} of {}: {error}", Self::FILE, checkpoint.name()))
        })
    }

    /// Changes the tokenizer and the generation config of a decoder, where they differ from the data.
    pub(crate) fn apply(&self, assets: &mut Assets) -> Result<()> {
        let model = config::read(assets, CONFIG)?;
        // An encoder-decoder's objective frames its rows, and not the documents.
        if model["is_encoder_decoder"] == true {
            return Ok(());
        }
        let generates = assets.contains_key(GENERATION_CONFIG);
        let tokenizer = TokenizerFile::read(assets)?;
        let text_start = self.text_start.filter(|_| self.adds_text_start);
        if let Some((tokenizer, first)) = tokenizer.as_ref().zip(self.text_start) {
            let own = tokenizer.start();
            let wanted = text_start.or(own.filter(|own| *own == first));
            if own != wanted || (generates && tokenizer.ends_texts()) {
                tokenizer.set_start(wanted, self.stops.first().copied(), assets)?;
            } else if generates && !assets.contains_key(SETTINGS) {
                // Without a class, transformers 5.0 builds the model type's usual tokenizer instead.
                tokenizer.make_it_count(own, self.stops.first().copied(), assets)?;
            }
        }

        let inherited = |key: &str| {
            model.get(key).or(model["text_config"].get(key)).cloned().unwrap_or_default()
        };
        if model.is_object() && !assets.contains_key(GENERATION_CONFIG) {
            let ids = [BOS, EOS, "pad_token_id"];
            let mut derived = Value::from_iter(ids.map(|key| (key, inherited(key))));
            derived[DERIVED] = true.into();
            assets.insert(GENERATION_CONFIG.into(), config::to_bytes(&derived));
        }
        // A config that was written for another vocabulary may name one of this one's words.
        let is_stray = |key: &str, id: u32| {
            ids(&inherited(key)).contains(&id)
                && !self.stops.contains(&id)
                && tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.is_word(id))
        };
        config::edit(assets, GENERATION_CONFIG, |generation| {
            let (before, old) = (generation.clone(), ids(&generation[EOS]));
            let kept = old.iter().filter(|id| !is_stray(EOS, **id));
            let added = self.stops.iter().filter(|id| !old.contains(id));
            let stops = Vec::from_iter(kept.chain(added).copied());
            if stops != old {
                generation[EOS] = if stops.is_empty() { Value::Null } else { json!(stops) };
            }
            if let Some(start) = self.chat_start.or(text_start) {
                generation[BOS] = start.into();
            } else if ids(&generation[BOS]).iter().any(|id| is_stray(BOS, *id)) {
                // Without a start token, a document starts after the end of another.
                generation[BOS] = json!(self.stops.first());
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
