//! Text to the ids of `tokenizers` 0.23, by the far faster 1.0 wherever that gives the same.

mod bpe;
mod chat;
mod disputed;
mod fast;
mod files;
mod pieces;
mod prepare;
mod special;
mod split;
mod words;

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use shardmill_shards::TokenizerInfo;
use shardmill_store::{Error, Result, unique_id};
use tokenizers::Tokenizer as Reference;
use tokenizers_fast::pipeline::PipelineToken;

pub(crate) use self::files::Files;
use self::{fast::Fast, special::Specials};
use crate::{Options, Special, chat::Chat, encode::Encoded, fields::Shape};

const FAST: &str = "tokenizers 1.0.0-rc.3";
const REFERENCE: &str = "tokenizers 0.23";

/// A buffer for a document's ids.
pub(crate) type Ids = Vec<PipelineToken>;

pub(crate) struct Tokenizer {
    pub info: TokenizerInfo,
    pub eos: Option<Special>,
    pub bos: Option<Special>,
    engines: Engines,
    chat: Option<Chat>,
    /// The id that the model gives to what it does not know.
    unknown: Option<u32>,
}

impl Tokenizer {
    pub(crate) fn load(files: &Files, options: &Options) -> Result<Self> {
        let (mut file, hidden) = (files.json(files::TOKENIZER)?, unique_id());
        let is_chat = Shape::of(options) != Shape::Text;
        prepare::keep_to_the_text(&mut file);
        let unknown = prepare::unknown_id(&file);
        if is_chat && !options.parse_special_tokens {
            prepare::hide_control_tokens(&mut file, &hidden, &chat::named_tokens(files)?);
        } else if !options.parse_special_tokens {
            prepare::hide_special_tokens(&mut file, &hidden);
        }
        // In a conversation the engines look for special tokens, under their hidden names.
        let parse = options.parse_special_tokens || is_chat;
        let invalid = |error| {
            let name = &files.name;
            Error::invalid(format!("tokenizer {name} is not a valid tokenizer.json: {error}"))
        };
        let cuttable = !file["pre_tokenizer"].to_string().contains("FixedLength");
        let text = serde_json::to_string(&file).map_err(|error| invalid(error.to_string()))?;
        // The fast engine takes as long to load as all the rest.
        thread::scope(|scope| {
            let fast = scope.spawn(|| guarded(|| Fast::load(file, parse)));
            let mut reference = guarded(move || text.parse::<Reference>()).map_err(invalid)?;
            reference.set_encode_special_tokens(!parse);
            let chat =
                is_chat.then(|| chat::load(&reference, &hidden, files, options)).transpose()?;
            let templated = chat.as_ref().is_some_and(Chat::has_template);
            let (mut info, eos, bos) = describe(&reference, &hidden, files, options, templated)?;
            let fast = fast.join().unwrap_or_else(|_| Err("its thread failed".into()));
            let fast = fast.map_err(|cause| format!("the fast one refuses it ({cause})"));
            let fast = fast.and_then(|fast| fast.checked(&reference)).inspect_err(|cause| {
                log::warn!(
                    "tokenizer {} runs on the slow engine, {REFERENCE}: {cause}",
                    files.name
                );
                info.engine = REFERENCE.into();
            });
            let engines = Engines { reference, fast: fast.ok(), cuttable };
            Ok(Self { info, eos, bos, engines, chat, unknown })
        })
    }

    /// Puts a document's ids in `ids`, with its start and end tokens. `None` if it gives no token.
    pub(crate) fn encode(&self, text: &str, ids: &mut Ids) -> Result<Option<Encoded>, String> {
        ids.clear();
        ids.extend(self.info.bos.map(PipelineToken::from));
        let start = ids.len();
        let slow = !text.is_empty() && self.engines.encode(text, ids)?;
        if ids.len() == start {
            return Ok(None);
        }
        ids.extend(self.info.eos.map(PipelineToken::from));
        Ok(Some(Encoded { tokens: ids.len() as u64, text_bytes: text.len() as u64, slow }))
    }

    pub(crate) fn plain(ids: &Ids) -> &[u32] {
        PipelineToken::cast_slice(ids)
    }
}

/// What the manifest says of a tokenizer, and the tokens that end and start a document.
fn describe(
    reference: &Reference,
    hidden: &str,
    files: &Files,
    options: &Options,
    templated: bool,
) -> Result<(TokenizerInfo, Option<Special>, Option<Special>)> {
    let vocabulary = reference.get_vocab(true);
    let vocabulary: HashMap<&str, u32> = vocabulary
        .iter()
        .map(|(token, id)| (token.strip_prefix(hidden).unwrap_or(token), *id))
        .collect();
    let specials = Specials::new(files, &vocabulary)?;
    // A template ends a conversation itself. Its end token is still what the model stops at.
    let (eos, stops_at) = match specials.eos(options.eos.as_deref()) {
        named if templated && options.eos.is_none() => (None, named.ok().flatten()),
        eos => (eos?, None),
    };
    let bos = specials.given("--bos", options.bos.as_deref())?;
    let info = TokenizerInfo {
        eos: eos.as_ref().or(stops_at.as_ref()).map(|eos| eos.id),
        bos: bos.as_ref().map(|bos| bos.id),
        pad: specials.named("pad").and_then(Result::ok).map(|pad| pad.id),
        ..TokenizerInfo::new(&files.name, FAST, vocabulary.iter().map(|(token, id)| (*id, *token)))
    };
    Ok((info, eos, bos))
}

struct Engines {
    reference: Reference,
    fast: Option<Fast>,
    /// False if the tokenizer counts off characters from a text's start.
    cuttable: bool,
}

impl Engines {
    /// Appends the ids of `text`, and says whether the reference engine had a part in them.
    fn encode(&self, text: &str, ids: &mut Ids) -> Result<bool, String> {
        if self.encode_fast(text, ids) {
            return Ok(false);
        }
        let mut rest = text;
        while !rest.is_empty() {
            let piece = match self.cuttable {
                true => pieces::next(&mut rest, |text| self.encode_slowly(text).ok()),
                false => std::mem::take(&mut rest),
            };
            if piece.len() == text.len() || !self.encode_fast(piece, ids) {
                ids.extend(self.encode_slowly(piece)?.into_iter().map(PipelineToken::from));
            }
        }
        Ok(true)
    }

    /// Appends the ids of `text`, if the fast engine can be trusted with it.
    fn encode_fast(&self, text: &str, ids: &mut Ids) -> bool {
        self.fast.as_ref().is_some_and(|fast| !disputed::within(text) && fast.encode(text, ids))
    }

    fn encode_slowly(&self, text: &str) -> Result<Vec<u32>, String> {
        let encoded = guarded(|| self.reference.encode_fast(text, false));
        Ok(encoded.map_err(|error| format!("the tokenizer fails on it: {error}"))?.get_ids().into())
    }
}

/// Both libraries meet some odd files and texts with a panic.
fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err("the library panicked".into()),
    }
}
