//! Mistral's `tekken.json`: tiktoken's ranks, with ids that start after the special tokens.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use shardmill_store::{Error, Result};

use super::{ranks, written::Converted};

/// The special tokens of the versions up to v7, whose files need not list them.
const EARLY_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] \
    [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] \
    [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct File {
    config: Config,
    vocab: Vec<Token>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    /// The file has more tokens than the model uses.
    default_vocab_size: u32,
    default_num_special_tokens: u16,
    version: String,
}

#[derive(Deserialize)]
struct Token {
    rank: u32,
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    rank: u32,
    token_str: String,
}

pub(super) fn convert(text: &str) -> Result<Converted> {
    let invalid = |cause: String| Error::invalid(format!("it is not a valid tekken.json: {cause}"));
    let File { config, vocab, special_tokens } =
        serde_json::from_str(text).map_err(|error| invalid(error.to_string()))?;
    let first = u32::from(config.default_num_special_tokens);
    let mut special: BTreeMap<_, _> =
        (0..first).map(|id| (id, format!("<SPECIAL_{id}>"))).collect();
    match (special_tokens, config.version.trim_start_matches('v').parse()) {
        (Some(listed), _) => special.extend(listed.into_iter().map(|it| (it.rank, it.token_str))),
        (None, Ok(..=7_u32)) => {
            special.extend((0..first).zip(EARLY_SPECIAL_TOKENS.split(' ').map(String::from)));
        }
        (None, _) => return Err(invalid("it lists no special_tokens".into())),
    }
    let entry = |rank: u32| {
        let token = vocab.get(rank as usize).filter(|token| token.rank == rank);
        let bytes = token.and_then(|token| BASE64_STANDARD.decode(&token.token_bytes).ok());
        let bytes =
            bytes.ok_or_else(|| invalid(format!("it has no valid token of rank {rank}")))?;
        Ok((bytes, first + rank))
    };
    let ranks = (0..config.default_vocab_size.saturating_sub(first)).map(entry);
    ranks::convert(&ranks.collect::<Result<Vec<_>>>()?, special, &config.pattern)
}
