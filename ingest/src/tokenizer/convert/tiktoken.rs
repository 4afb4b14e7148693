//! tiktoken's files: a token in Base64 and its rank on each line. They lack the split pattern and
//! the special tokens, which are in the model's code.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use sha2::{Digest, Sha256};
use shardmill_store::{Error, Result};

use super::{
    pattern::{self, CL100K, GPT2, LLAMA3, O200K},
    ranks,
    written::{Converted, Given},
};

/// A published file, with what its makers' code adds to it.
struct Known {
    /// The first bytes of the SHA-256 of its lines.
    hash: u128,
    pattern: &'static str,
    /// Runs of special tokens, each with its first id. The ids between them are reserved.
    special: &'static [(u32, &'static str)],
}

const KNOWN: [Known; 6] = [
    // r50k_base, p50k_base, cl100k_base and o200k_base.
    Known {
        hash: 0x306cd27f03c1a714eca7108e03d66b7d,
        pattern: GPT2,
        special: &[(50256, "endoftext")],
    },
    Known {
        hash: 0x94b5ca7dff4d00767bc256fdd1b27e5b,
        pattern: GPT2,
        special: &[(50256, "endoftext")],
    },
    Known {
        hash: 0x223921b76ee99bde995b7ff738513eef,
        pattern: CL100K,
        special: &[(100257, "endoftext fim_prefix fim_middle fim_suffix"), (100276, "endofprompt")],
    },
    Known {
        hash: 0x446a9538cb6c348e3516120d7c08b09f,
        pattern: O200K,
        special: &[(199999, "endoftext"), (200018, "endofprompt")],
    },
    // Llama 3 and Llama 4.
    Known {
        hash: 0x82e9d31979e92ab929cd544440f129d9,
        pattern: LLAMA3,
        special: &[
            (128000, "begin_of_text end_of_text"),
            (128004, "finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id"),
            (128010, "python_tag image"),
            (128255, "reserved_128255"),
        ],
    },
    Known {
        hash: 0xd0bdbaf59b0762c8c807617e2d8ea514,
        pattern: O200K,
        special: &[
            (200000, "begin_of_text end_of_text fim_prefix fim_middle fim_suffix"),
            (200005, "header_start header_end eom eot step"),
            (200016, "python_start python_end finetune_right_pad"),
            (200080, "image_start image_end"),
            (200084, "tile_x_separator tile_y_separator"),
            (200090, "image"),
            (200092, "patch"),
            (201142, "reasoning_thinking_start reasoning_thinking_end"),
            (202047, "reserved_202047"),
        ],
    },
];

/// The token and the rank on a line.
pub(super) fn entry(line: &str) -> Option<(Vec<u8>, u32)> {
    let (token, rank) = line.trim().split_once([' ', '\t'])?;
    Some((BASE64_STANDARD.decode(token).ok()?, rank.trim_start().parse().ok()?))
}

pub(super) fn convert(text: &str, config: &Value, given: Given) -> Result<Converted> {
    let mut ranks = Vec::new();
    let mut hasher = Sha256::new();
    for (line, number) in text.lines().map(str::trim).zip(1..).filter(|it| !it.0.is_empty()) {
        ranks.push(entry(line).ok_or_else(|| {
            Error::invalid(format!("line {number} is not a token in Base64 and its rank"))
        })?);
        hasher.update(line);
        hasher.update("\n");
    }
    let hash = hasher.finalize();
    let known = KNOWN.iter().find(|known| hash.starts_with(&known.hash.to_be_bytes()));
    let pattern = given.split_pattern.map(pattern::given).transpose()?;
    let pattern = pattern.or(known.map(|known| known.pattern));
    let pattern = pattern.ok_or_else(|| {
        pattern::lacking("a tiktoken file has no split pattern and no special tokens")
            .with_hint("give each special token as in {special_tokens='<|endoftext|>=50256'}")
    })?;

    let mut special = BTreeMap::<u32, String>::new();
    let mut add = |id, token: &str| {
        special.retain(|_, other| other != token);
        special.insert(id, token.into());
    };
    for (first, names) in known.iter().flat_map(|known| known.special) {
        names.split(' ').zip(*first..).for_each(|(name, id)| add(id, &format!("<|{name}|>")));
    }
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let Some((id, token)) = id.parse().ok().zip(token["content"].as_str()) {
            add(id, token);
        }
    }
    for pair in given.special_tokens {
        let parsed = pair.rsplit_once('=').and_then(|(token, id)| Some((token, id.parse().ok()?)));
        let (token, id) = parsed.ok_or_else(|| {
            Error::option("special_tokens", format!("has {pair:?}, which is not TOKEN=ID"))
        })?;
        add(id, token);
    }
    ranks::convert(&ranks, special, pattern)
}
