//! Changes to a `tokenizer.json` before the engine loads it. The dataset stores it unchanged.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

/// Takes out all that would cut, pad, frame or randomize a document.
pub(super) fn keep_to_the_text(file: &mut Value) {
    if let Some(root) = file.as_object_mut() {
        for part in ["truncation", "padding", "post_processor", "decoder"] {
            root.remove(part);
        }
    }
    if let Some(steps) = file.pointer_mut("/pre_tokenizer/pretokenizers") {
        *steps = flattened(steps.take()).into();
    }
    if let Some(dropout) = file.pointer_mut("/model/dropout") {
        *dropout = Value::Null;
    }
}

/// The engine takes no sequence of pre-tokenizers within another.
fn flattened(steps: Value) -> Vec<Value> {
    let Value::Array(steps) = steps else { return Vec::new() };
    let inner = |mut step: Value| match step.get_mut("pretokenizers") {
        Some(steps) => flattened(steps.take()),
        None => vec![step],
    };
    steps.into_iter().flat_map(inner).collect()
}

/// Puts `prefix`, which no text holds, before each special token that the model itself knows.
///
/// An engine can be told not to look for special tokens, but a model that has one in its own
/// vocabulary still finds it: T5 would turn the text `</s>` into its end token.
pub(super) fn hide_special_tokens(file: &mut Value, prefix: &str) {
    let Some(model) = file.get("model").and_then(Value::as_object) else { return };
    let unknown = model.get("unk_token").cloned();
    hide(file, prefix, |token| {
        token["special"] == true && Some(&token["content"]) != unknown.as_ref()
    });
}

/// The same for an engine that is to look for special tokens, and so must not see any by its own
/// name. A token that `named` gives a role is one too, as it is for transformers.
pub(super) fn hide_control_tokens(
    file: &mut Value,
    prefix: &str,
    named: &BTreeMap<String, String>,
) {
    let is_named = |token: &Value| named.values().any(|named| token["content"] == **named);
    hide(file, prefix, |token| token["special"] == true || is_named(token));
}

pub(super) fn unknown_id(file: &Value) -> Option<u32> {
    let model = &file["model"];
    let named = || model["vocab"][model["unk_token"].as_str()?].as_u64();
    model["unk_id"].as_u64().or_else(named)?.try_into().ok()
}

fn hide(file: &mut Value, prefix: &str, is_special: impl Fn(&Value) -> bool) {
    // These stand for ordinary text.
    let needed = |token: &str| token.chars().count() < 2 || token.starts_with("<0x");
    let added = file["added_tokens"].as_array().into_iter().flatten();
    let special = added.filter(|token| is_special(token));
    let special = special.filter_map(|token| token["content"].as_str());
    let special: HashSet<String> = special.filter(|t| !needed(t)).map(String::from).collect();

    let hide = |token: Option<&mut Value>| {
        if let Some(Value::String(token)) = token
            && special.contains(token)
        {
            token.insert_str(0, prefix);
        }
    };
    if let Some(Value::Array(added)) = file.get_mut("added_tokens") {
        added.iter_mut().for_each(|token| hide(token.get_mut("content")));
    }
    hide(file.pointer_mut("/model/unk_token"));
    match file.pointer_mut("/model/vocab") {
        Some(Value::Array(pieces)) => pieces.iter_mut().for_each(|piece| hide(piece.get_mut(0))),
        Some(Value::Object(vocab)) => {
            for token in &special {
                vocab.remove(token).map(|id| vocab.insert(format!("{prefix}{token}"), id));
            }
        }
        _ => {}
    }
    if let Some(Value::Array(merges)) = file.pointer_mut("/model/merges") {
        let (mut joined, shortest) = (String::new(), special.iter().map(String::len).min());
        merges.retain(|merge| {
            let pair = merge
                .as_str()
                .map_or(merge[0].as_str().zip(merge[1].as_str()), |merge| merge.split_once(' '));
            let is_long = |(a, b): &(&str, &str)| shortest.is_some_and(|n| a.len() + b.len() >= n);
            pair.filter(is_long).is_none_or(|(left, right)| {
                joined.clear();
                joined.extend([left, right]);
                ![left, right, &joined].iter().any(|token| special.contains(*token))
            })
        });
    }
}
