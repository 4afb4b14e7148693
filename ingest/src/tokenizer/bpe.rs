//! The fast engine for a BPE model, put together from its parts. The engine's own reader would
//! need the file written out and parsed once more, and would add a table of words behind ours.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers_fast::{
    models::bpe::{BpeConfig, Merges, PipelineBPE, Vocab},
    pipeline::{NormalizerChain, PipelineModel, PipelinePostProcessor, PipelineTokenizer},
    vocab::bucket_added_vocabulary::{AddedToken, AddedVocabulary},
};

#[derive(Deserialize)]
struct Model {
    vocab: Value,
    merges: Merges,
    byte_level: bool,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

/// The engine lends its normalizers to nobody, so a file with one is left to its reader.
pub(super) fn suits(file: &Value) -> bool {
    file["model"]["type"] == "BPE" && file["normalizer"].is_null()
}

/// `file` is in the engine's form.
pub(super) fn assemble(mut file: Value) -> tokenizers::Result<PipelineTokenizer> {
    let added: Option<Vec<Added>> = serde_json::from_value(file["added_tokens"].take())?;
    let vocab = file["model"]["vocab"].take();
    let model = Model { vocab, ..serde_json::from_value(file["model"].take())? };
    file["model"] = json!({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"});
    let pre_tokenizer = tokenizers_fast::from_json(&file.to_string())?.get_pre_tokenizer().clone();

    let Value::Object(entries) = model.vocab else { return Err("it has no vocabulary".into()) };
    let mut vocab = Vocab::with_capacity(entries.len());
    for (token, id) in entries {
        vocab.insert(token, u32::deserialize(id)?);
    }
    let (mut added, mut added_vocabulary) = (added.unwrap_or_default(), AddedVocabulary::new());
    added.sort_by_key(|token| token.id);
    let added = added.into_iter().map(|token| {
        let Added { content, single_word, lstrip, rstrip, normalized, special, .. } = token;
        AddedToken { content, single_word, lstrip, rstrip, normalized, special }
    });
    let id = |token: &str| vocab.get(token).copied();
    added_vocabulary.add_tokens(added, vocab.len(), id, Some(&NormalizerChain(&[])))?;

    let model = PipelineBPE::from_config(BpeConfig {
        vocab,
        merges: model.merges,
        byte_level: model.byte_level,
        unk_token: model.unk_token,
        continuing_subword_prefix: model.continuing_subword_prefix,
        end_of_word_suffix: model.end_of_word_suffix,
        fuse_unk: model.fuse_unk.unwrap_or_default(),
        byte_fallback: model.byte_fallback.unwrap_or_default(),
        ignore_merges: model.ignore_merges.unwrap_or_default(),
        dropout: None,
        cache_capacity: 0,
    })?;
    Ok(PipelineTokenizer::from_parts(
        added_vocabulary,
        Vec::new(),
        pre_tokenizer,
        PipelineModel::BPE(model),
        PipelinePostProcessor::default(),
        None,
        BTreeMap::new(),
        None,
        None,
    ))
}
