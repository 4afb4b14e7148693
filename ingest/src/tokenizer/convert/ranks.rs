//! Ranked tokens of bytes, as tiktoken has them, to a BPE model with the same ids.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::json;
use shardmill_store::{Error, Result};

use super::{pattern, written::Converted};
use crate::tokenizer::merge::Merger;

/// Each id below the highest gets a token, so a false id must not cost gigabytes.
const MAX_UNUSED_IDS: usize = 1 << 13;

/// A token's id is also its rank.
pub(super) fn convert(
    ranks: &[(Vec<u8>, u32)],
    mut special: BTreeMap<u32, String>,
    mut split_pattern: &str,
) -> Result<Converted> {
    let by_bytes: HashMap<&[u8], u32> = ranks.iter().map(|(token, id)| (&**token, *id)).collect();
    let mut tokens: BTreeMap<_, _> = ranks.iter().map(|(token, id)| (*id, spell(token))).collect();
    if by_bytes.len() < ranks.len() || tokens.len() < ranks.len() {
        return Err(Error::invalid("it has a token or a rank twice; fix the file"));
    }
    if let Some(byte) = (0..=u8::MAX).find(|byte| !by_bytes.contains_key(&[*byte][..])) {
        return Err(Error::invalid(format!("it has no token for the byte {byte}; fix the file")));
    }
    let highest = tokens.keys().chain(special.keys()).max().copied().unwrap_or(0);
    if highest as usize >= tokens.len() + special.len() + MAX_UNUSED_IDS {
        let message =
            format!("over {MAX_UNUSED_IDS} ids below its highest, {highest}, have no token");
        return Err(Error::invalid(message));
    }
    for id in (0..highest).filter(|id| !tokens.contains_key(id)) {
        special.entry(id).or_insert_with(|| format!("<|reserved_{id}|>"));
    }
    let mut spellings: HashSet<_> = tokens.values().collect();
    let clashes = |(id, token): &(&u32, &String)| tokens.contains_key(id) || token.is_empty();
    if let Some((id, token)) = special.iter().find(|it| clashes(it) || !spellings.insert(it.1)) {
        let message = format!("another token has the id or the text of {token:?}, with id {id}");
        return Err(Error::invalid(message).with_hint("check {special_tokens}"));
    }
    let added = special.keys().map(|id| (*id, true)).collect();
    tokens.append(&mut special);

    let mut by_rank = Vec::from_iter(ranks);
    by_rank.sort_unstable_by_key(|(_, id)| id);
    let mut merger = Merger::default();
    let merges = by_rank.iter().filter_map(|(token, _)| {
        let at = merger.last_merge(token, 0..token.len(), |part| by_bytes.get(part).copied())?;
        Some((spell(&token[..at]), spell(&token[at..])))
    });
    // The two differ only in a cut after the last line end, which matters only within a token.
    let goes_past_line_end = |(token, _): &(Vec<u8>, u32)| {
        memchr::memrchr2(b'\r', b'\n', token).is_some_and(|at| at + 1 < token.len())
    };
    if split_pattern == pattern::CL100K && !ranks.iter().any(goes_past_line_end) {
        split_pattern = pattern::LLAMA3;
    }
    let converted = Converted {
        rules: pattern::byte_level_rules(split_pattern)?,
        // A word that is a token is not merged.
        model: json!({"type": "BPE", "ignore_merges": true}),
        tokens,
        merges: merges.collect(),
        added,
        adds_bos: true,
        ..Converted::default()
    };
    Ok(converted.with_usual_roles())
}

/// A byte-level vocabulary spells the bytes that do not print with the characters from U+100 on.
fn spell(token: &[u8]) -> String {
    let code = |byte: &u8| match u32::from(*byte) {
        byte @ 0..=0x20 => 0x100 + byte,
        byte @ 0x7F..=0xA0 => 0x121 + byte - 0x7F,
        0xAD => 0x143,
        byte => byte,
    };
    token.iter().map(code).filter_map(char::from_u32).collect()
}
