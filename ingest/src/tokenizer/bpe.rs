//! The engine for a BPE model, put together from its parts. The library's own reader would need
//! the file written out and parsed once more, and would add a table of words behind ours.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{
    Tokenizer,
    models::bpe::{BPE, BpeConfig, Merges, Vocab},
    pipeline::{Model, PostProcessor, PreTokenizer},
    vocab::AddedVocabulary,
};

#[derive(Deserialize)]
struct Settings {
    byte_level: bool,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

/// Gives one tokenizer with the rules of `file`, which is in the engine's form, and another with
/// its model. The library lends the rules to nobody, so they stay apart.
pub(super) fn assemble(
    mut file: Value,
    vocab: Vocab,
    merges: Merges,
) -> tokenizers::Result<(Tokenizer, Tokenizer)> {
    let settings: Settings = serde_json::from_value(file["model"].take())?;
    file["model"] = json!({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"});
    let rules = tokenizers::from_json(&file.to_string())?;

    let mut config = BpeConfig::default();
    config.vocab = vocab;
    config.merges = merges;
    config.byte_level = settings.byte_level;
    config.unk_token = settings.unk_token;
    config.continuing_subword_prefix = settings.continuing_subword_prefix;
    config.end_of_word_suffix = settings.end_of_word_suffix;
    config.fuse_unk = settings.fuse_unk.unwrap_or_default();
    config.byte_fallback = settings.byte_fallback.unwrap_or_default();
    config.ignore_merges = settings.ignore_merges.unwrap_or_default();
    config.cache_capacity = 0;
    let vocabulary = Tokenizer::from_parts(
        AddedVocabulary::new(),
        Vec::new(),
        None,
        PreTokenizer::None,
        Model::BPE(BPE::from_config(config)?),
        PostProcessor::default(),
        None,
        BTreeMap::new(),
        None,
        None,
    );
    Ok((rules, vocabulary))
}
