//! A SentencePiece model as the nearest `tokenizer.json`. An ingest takes its ids from the model.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::written::Converted;
use crate::tokenizer::{
    merge::Merger,
    sentencepiece::{Kind, Model, SentencePiece},
    spaces::SPACE,
};

pub(super) fn convert(data: &[u8], config: &Value) -> Result<Converted, String> {
    let model = Model::parse(data)?;
    let encoder = SentencePiece::new(&model, &HashSet::new())?;
    let pieces = || (0_u32..).zip(&model.pieces);
    let added = pieces().filter_map(|(id, piece)| match piece.kind {
        Kind::Unknown | Kind::Control => Some((id, true)),
        Kind::UserDefined => Some((id, false)),
        _ => None,
    });
    let roles = model.roles.iter().filter_map(|(role, text)| {
        let found = pieces().find(|(_, piece)| piece.kind == Kind::Control && piece.text == *text);
        Some((*role, found?.0))
    });
    let mut converted = Converted {
        rules: json!({"normalizer": normalizer(&model), "decoder": decoder(&model)}),
        tokens: pieces().map(|(id, piece)| (id, piece.text.clone())).collect(),
        added: added.collect(),
        roles: roles.chain([("unk", model.unknown as u32)]).collect(),
        adds_bos: true,
        adds_eos: config["tokenizer_class"] == "T5Tokenizer",
        ..Converted::default()
    };
    // T5's sentinels follow the pieces, and count down.
    let sentinels = config["extra_ids"].as_u64().filter(|count| *count < 1 << 16).unwrap_or(0);
    let known: HashSet<_> = model.pieces.iter().map(|piece| &piece.text).collect();
    let sentinels = (0..sentinels).rev().map(|number| format!("<extra_id_{number}>"));
    let sentinels: BTreeMap<_, _> =
        (model.pieces.len() as u32..).zip(sentinels.filter(|it| !known.contains(it))).collect();
    converted.added.extend(sentinels.keys().map(|id| (*id, true)));
    converted.tokens.extend(sentinels);

    let byte_fallback = model.byte_fallback;
    if model.is_bpe {
        converted.merges = merges(&model, &encoder, &known);
        converted.model = json!({
            "type": "BPE", "unk_token": model.pieces[model.unknown].text, "fuse_unk": true,
            "byte_fallback": byte_fallback,
        });
    } else {
        let scores = model.pieces.iter().map(|piece| piece.score).chain(std::iter::repeat(0.0));
        converted.scores = Some(scores.take(converted.tokens.len()).collect());
        converted.model =
            json!({"type": "Unigram", "unk_id": model.unknown, "byte_fallback": byte_fallback});
    }
    Ok(converted)
}

fn merges(
    model: &Model,
    encoder: &SentencePiece,
    known: &HashSet<&String>,
) -> Vec<(String, String)> {
    let mut merger = Merger::default();
    let mut merges = Vec::new();
    for piece in model.pieces.iter().filter(|piece| piece.kind == Kind::Normal) {
        let normalized = piece.text.replace(SPACE, " ");
        if let Some((rank, (left, right))) = encoder.last_merge(&normalized, &mut merger) {
            let pair = (left.replace(' ', "▁"), right.replace(' ', "▁"));
            if known.contains(&pair.0) && known.contains(&pair.1) && !piece.text.contains(' ') {
                merges.push((rank, pair));
            }
        }
    }
    // Runs of spaces often have one score. The leftmost merge is then that of the longest run.
    merges.sort_by_key(|(rank, (left, _))| (*rank, Reverse(left.len())));
    merges.into_iter().map(|(_, pair)| pair).collect()
}

fn replace(kind: &str, pattern: &str, content: &str) -> Value {
    json!({"type": "Replace", "pattern": {kind: pattern}, "content": content})
}

fn normalizer(model: &Model) -> Value {
    let mut steps = Vec::new();
    if !model.charsmap.is_empty() {
        let charsmap = BASE64_STANDARD.encode(&model.charsmap);
        steps.push(json!({"type": "Precompiled", "precompiled_charsmap": charsmap}));
    }
    if model.remove_extra_whitespaces {
        steps.extend([replace("Regex", " {2,}", " "), replace("Regex", r"\A | \z", "")]);
    }
    if model.add_dummy_prefix {
        steps.push(match model.whitespace_as_suffix {
            true => replace("Regex", r"\z", "▁"),
            false => json!({"type": "Prepend", "prepend": "▁"}),
        });
    }
    steps.push(replace("String", " ", "▁"));
    json!({"type": "Sequence", "normalizers": steps})
}

fn decoder(model: &Model) -> Value {
    let mut steps = vec![replace("String", "▁", " ")];
    steps.extend(model.byte_fallback.then(|| json!({"type": "ByteFallback"})));
    steps.push(json!({"type": "Fuse"}));
    if model.add_dummy_prefix {
        let stop = u8::from(model.whitespace_as_suffix);
        steps.push(json!({"type": "Strip", "content": " ", "start": 1 - stop, "stop": stop}));
    }
    json!({"type": "Sequence", "decoders": steps})
}
