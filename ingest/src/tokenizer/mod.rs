//! Text to the ids that `tokenizers` and transformers give for a tokenizer's files.

mod added;
mod boundaries;
mod bpe;
mod chat;
mod convert;
mod definition;
mod engine;
mod files;
mod mask;
mod matching;
mod merge;
mod model;
mod normalize;
mod prepare;
mod sentencepiece;
mod spaces;
mod special;
mod split;
mod stored;
mod vocabulary;
mod words;

use std::thread;

use serde_json::Value;
use shardmill_shards::TokenizerInfo;
use shardmill_store::{Error, Result, unique_id};

pub(crate) use self::files::Files;
use self::{
    definition::Definition, engine::Engine, mask::loss_mask, special::Specials, stored::Decodings,
    vocabulary::Vocabulary,
};
use crate::{
    Dedup, Options, Special,
    chat::{Added, Chat, Conversation},
    dedup::{Dialogue, WordStarts},
    fault::Fault,
    fields::Shape,
};

/// A buffer for a document's ids.
pub(crate) type Ids = Vec<u32>;

/// A record that has become a document.
pub(crate) struct Encoded {
    /// The number of its tokens, start and end tokens included.
    pub tokens: u64,
    /// The size of its text, or of its conversation as rendered, in UTF-8.
    pub text_bytes: u64,
}

pub(crate) struct Tokenizer {
    pub info: TokenizerInfo,
    pub eos: Option<Special>,
    pub bos: Option<Special>,
    /// The ids that start each document. Few tokenizers have more than one, as GLM's has.
    start: Ids,
    engine: Engine,
    chat: Option<Chat>,
    /// The id that the model gives to what it does not know.
    unknown: Option<u32>,
    /// Empty unless near duplicates are to be found.
    pub words: WordStarts,
    decodings: Decodings,
}

impl Tokenizer {
    pub(crate) fn load(files: &Files, options: &Options) -> Result<Self> {
        if let Some(info) = &files.of_bare_ids {
            return Self::of_bare_ids(info);
        }
        let mut file = Definition::read(files)?;
        let vocabulary = Vocabulary::complete(&mut file, files)?;
        let post_processor = file.rules["post_processor"].take();
        let is_chat = options.shape() != Shape::Text;
        prepare::keep_to_the_text(&mut file.rules);
        let unknown = prepare::unknown_id(&file);
        if is_chat && !options.parse_special_tokens {
            prepare::hide_control_tokens(&mut file, &unique_id(), &chat::named_tokens(files)?);
        } else if !options.parse_special_tokens {
            prepare::hide_special_tokens(&mut file, &unique_id());
        }
        let added = added_tokens(&vocabulary, &file.rules);
        // In a conversation the engine looks for special tokens, under their hidden names.
        let parse = options.parse_special_tokens || is_chat;
        thread::scope(|scope| {
            let pieces = files.sentencepiece().map(|data| &**data);
            let engine = scope.spawn(move || Engine::load(file, pieces, parse));
            let chat = is_chat.then(|| chat::load(added, files, options)).transpose()?;
            let templated = chat.as_ref().is_some_and(Chat::has_template);
            let specials = Specials::new(files, &vocabulary)?;
            // A template starts and ends a conversation itself.
            let start = match options.given_bos() {
                Some(value) => specials.given("bos", value)?.into_iter().collect(),
                None if templated => Vec::new(),
                None => specials.default_start(&post_processor)?,
            };
            let (eos, stops_at) = match options.given_eos() {
                Some(value) => (specials.given("eos", value)?, None),
                None if templated => (None, specials.default_end().ok()),
                None => (Some(specials.default_end()?), None),
            };
            let bos = start.first().map(|first| Special {
                token: start.iter().map(|special| &*special.token).collect(),
                ..first.clone()
            });
            let tokens = vocabulary.ids.iter().map(|(token, id)| (*id, &**token));
            let words =
                (options.dedup == Some(Dedup::Near)).then(|| WordStarts::of(tokens.clone()));
            let words = words.unwrap_or_default();
            let info = TokenizerInfo {
                eos: eos.as_ref().or(stops_at.as_ref()).map(|eos| eos.id),
                bos: bos.as_ref().map(|bos| bos.id),
                pad: specials.named("pad").and_then(Result::ok).map(|pad| pad.id),
                added_tokens: vocabulary.declared.clone(),
                turn_ends: chat.as_ref().map(Chat::turn_ends).unwrap_or_default(),
                ..TokenizerInfo::new(&files.name, engine::NAME, tokens)
            };
            let engine = engine.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let engine = engine.map_err(|cause| {
                let name = &files.name;
                Error::invalid(format!(
                    "tokenizer {name} is not a valid tokenizer.json for {}: {cause}; fix the file, \
                     or tokenize with another tool and use `shardmill data import`",
                    engine::NAME
                ))
            })?;
            let start = start.iter().map(|special| special.id).collect();
            Ok(Self {
                info,
                eos,
                bos,
                start,
                engine,
                chat,
                unknown,
                words,
                decodings: Decodings::default(),
            })
        })
    }

    /// Puts a conversation's ids in `ids`, and in `mask` whether each has loss.
    pub(crate) fn encode_chat(
        &self,
        conversation: &Conversation,
        ids: &mut Ids,
        mask: &mut Vec<bool>,
    ) -> Result<Option<Encoded>, Fault> {
        let chat = self.chat.as_ref().ok_or("the tokenizer was not loaded for conversations")?;
        let Some(spelled) = chat.render(conversation)? else { return Ok(None) };
        ids.clear();
        self.engine.encode(&spelled.text, ids)?;
        *mask = loss_mask(&self.engine, self.unknown, Some(chat), &spelled, ids)?;
        if chat.has_template() && !mask.contains(&true) {
            return Err(Fault::new(
                "each token of its answers also holds text of another message",
                "give {chat_template} one that sets the messages apart",
            ));
        }
        // A template may have written the start token already.
        if !(chat.has_template() && ids.starts_with(&self.start)) {
            ids.splice(..0, self.start.iter().copied());
            mask.splice(..0, self.start.iter().map(|_| false));
        }
        if let Some(eos) = &self.eos {
            ids.push(eos.id);
            mask.push(!chat.has_template());
        }
        let encoded = Encoded { tokens: ids.len() as u64, text_bytes: spelled.bytes as u64 };
        Ok((!ids.is_empty()).then_some(encoded))
    }

    /// What near duplicates of a conversation are found by.
    pub(crate) fn dialogue(&self, conversation: &Conversation) -> Dialogue {
        let ([start, ending], setting) = conversation.dialogue();
        let mut ids = Ids::new();
        let ending = self.engine.encode(&start, &mut ids).and_then(|()| {
            let before = ids.len();
            self.engine.encode(&ending, &mut ids).map(|()| before)
        });
        // Without ids it is compared with no other conversation, and so it is kept.
        if ending.is_err() {
            ids.clear();
        }
        Dialogue { ids, ending: ending.unwrap_or(0), setting }
    }

    /// Puts a document's ids in `ids`, with its start and end tokens. `None` if it gives no token.
    pub(crate) fn encode(&self, text: &str, ids: &mut Ids) -> Result<Option<Encoded>, String> {
        ids.clone_from(&self.start);
        self.engine.encode(text, ids)?;
        if ids.len() == self.start.len() {
            return Ok(None);
        }
        ids.extend(self.info.eos);
        Ok(Some(Encoded { tokens: ids.len() as u64, text_bytes: text.len() as u64 }))
    }
}

/// Each added token, with the name that it has in `file` once special tokens are hidden.
fn added_tokens(vocabulary: &Vocabulary, file: &Value) -> Vec<Added> {
    let entries = file["added_tokens"].as_array().into_iter().flatten();
    let tokens = vocabulary.added.values().zip(entries).map(|(token, entry)| Added {
        spelling: token.content.clone(),
        name: entry["content"].as_str().unwrap_or_default().into(),
        id: token.id,
    });
    tokens.collect()
}
