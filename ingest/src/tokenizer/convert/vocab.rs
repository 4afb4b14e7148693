//! `vocab.json` with `merges.txt`: a BPE model of bytes, whose other rules are in its class.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};
use shardmill_store::{Error, Result};

use super::{
    pattern::{self, GPT2, QWEN2},
    written::{Converted, Given},
};

/// The classes of transformers that split as GPT-2 does, and those that also start a text with `<s>`.
const LIKE_GPT2: [&str; 8] =
    ["gpt2", "gptneo", "gptneox", "gptj", "gptbigcode", "codegen", "opt", "phi"];
const LIKE_ROBERTA: [&str; 4] = ["roberta", "bart", "longformer", "led"];

/// `class` is the config's `tokenizer_class`, or else the model's type.
pub(super) fn convert(
    vocab: &str,
    merges: &str,
    class: Option<&str>,
    config: &Value,
    given: Given,
) -> Result<Converted> {
    let ids: HashMap<String, u32> =
        serde_json::from_str(vocab).map_err(|error| Error::invalid(error.to_string()))?;
    let tokens: BTreeMap<u32, String> =
        ids.iter().map(|(token, id)| (*id, token.clone())).collect();
    if tokens.len() < ids.len() || tokens.keys().any(|id| *id as usize >= 2 * ids.len()) {
        return Err(Error::invalid("its vocabulary has an id twice, or one that is far too high"));
    }
    let marks_words = |token: &String| token.len() > 4 && token.ends_with("</w>");
    if !ids.contains_key("Ġ") || ids.keys().any(marks_words) {
        return Err(Error::invalid(
            "its vocabulary is not one of bytes, as GPT-2's is; load it with transformers, and give \
             the folder that save_pretrained writes",
        ));
    }
    let merges = read_merges(merges, &ids)?;
    let merged: HashSet<_> = merges.iter().map(|(left, right)| format!("{left}{right}")).collect();
    let unmerged = tokens.iter().filter(|(_, it)| it.chars().count() > 1 && !merged.contains(*it));
    let (special, others): (Vec<_>, Vec<_>) = unmerged.partition(|(_, token)| is_bracketed(token));
    // A few words may have been added by hand, but these files do not belong together.
    if others.len() > ids.len() / 100 {
        let count = others.len();
        return Err(Error::invalid(format!(
            "no merge gives {count} of its tokens, so its merges.txt is cut short or another \
             model's; fetch it again"
        )));
    }
    let added = special.into_iter().map(|(id, _)| (*id, true)).collect();

    let family = class.map(|class| class.to_ascii_lowercase().replace('_', ""));
    let family = family.as_deref().map(|it| it.split("tokenizer").next().unwrap_or(it));
    let is_qwen = matches!(family, Some("qwen2" | "qwen3" | "qwen2moe" | "qwen3moe"));
    let is_roberta = family.is_some_and(|it| LIKE_ROBERTA.contains(&it));
    let pattern = match given.split_pattern {
        Some(value) => pattern::given(value)?,
        None if is_qwen => QWEN2,
        None if (is_roberta || family.is_none_or(|it| LIKE_GPT2.contains(&it)))
            && !merged.iter().any(|token| spans_words_of_gpt2(token)) =>
        {
            GPT2
        }
        None => return Err(pattern::lacking("its files do not say how it splits a text")),
    };
    let mut rules = pattern::byte_level_rules(pattern)?;
    if is_qwen || family == Some("gptneox") {
        rules["normalizer"] = json!({"type": "NFC"});
    }
    if config["add_prefix_space"] == true && pattern == GPT2 {
        rules["pre_tokenizer"]["add_prefix_space"] = true.into();
    }
    let model = json!({"type": "BPE"});
    let converted = Converted {
        rules,
        model,
        tokens,
        merges,
        added,
        adds_bos: is_roberta,
        adds_eos: is_roberta,
        ..Default::default()
    };
    Ok(converted.with_usual_roles())
}

fn read_merges(text: &str, ids: &HashMap<String, u32>) -> Result<Vec<(String, String)>> {
    let lines = text.lines().map(str::trim_ascii).zip(1..);
    let merges = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
    let merge = |(line, number): (&str, u64)| {
        let pair = line.split_once(' ').filter(|(left, right)| {
            [left, right, &*format!("{left}{right}")].iter().all(|token| ids.contains_key(*token))
        });
        pair.map(|(left, right)| (left.into(), right.into())).ok_or_else(|| {
            Error::invalid(format!(
                "line {number} of its merges.txt is not two tokens of its vocabulary that join \
                 into a third; give the two files of one model"
            ))
        })
    };
    merges.map(merge).collect()
}

fn is_bracketed(token: &str) -> bool {
    matches!(token.as_bytes(), [b'<', _, .., b'>'] | [b'[', _, .., b']'])
}

/// Whether a token, such as `.get` or `;\n`, shows that the model has a later pattern than GPT-2's.
fn spans_words_of_gpt2(token: &str) -> bool {
    token.chars().zip(token.chars().skip(1)).any(|(left, right)| {
        left.is_ascii_punctuation() && left != '\'' && (right.is_ascii_alphabetic() || right == 'Ċ')
    })
}
