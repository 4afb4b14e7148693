//! The regular expressions that split a text into words, as a `tokenizer.json` needs them.
//!
//! The engine splits by the named ones, spelled exactly so, many times as fast as by any other.

use serde_json::{Value, json};
use shardmill_store::{Error, Result};

pub(super) const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(super) const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub(super) const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub(super) const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// tiktoken's spelling of [`GPT2`].
const R50K: &str =
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s";
/// This splits as [`LLAMA3`] does, but takes all white space at the end of a text as one word.
pub(super) const CL100K: &str = concat!(
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+",
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
);
const NAMED: [(&str, &str); 8] = [
    ("gpt2", GPT2),
    ("r50k_base", GPT2),
    ("p50k_base", GPT2),
    ("cl100k_base", CL100K),
    ("o200k_base", O200K),
    ("llama3", LLAMA3),
    ("llama4", O200K),
    ("qwen2", QWEN2),
];
/// What `\w` means to tiktoken. Oniguruma, which reads a `tokenizer.json`, also takes `²` and `½`.
const WORD: &str = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}";

/// The error for a file that does not say how its text is split.
pub(super) fn lacking(cause: &str) -> Error {
    Error::invalid(cause).with_hint(format!(
        "give {{split_pattern}} the regular expression from the model's code, or one of {}",
        names()
    ))
}

fn names() -> String {
    NAMED.map(|(name, _)| name).join(", ")
}

/// The pattern that the option names or is.
pub(super) fn given(value: &str) -> Result<&str> {
    let is_name = value.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c));
    match NAMED.iter().find(|(name, _)| *name == value) {
        Some((_, pattern)) => Ok(pattern),
        None if is_name => Err(Error::option(
            "split_pattern",
            format!("is {value:?}, which is no regular expression and none of {}", names()),
        )),
        None => Ok(value),
    }
}

/// The pre-tokenizer and the decoder for tokens of bytes. As in tiktoken, whose syntax `pattern`
/// has, text that it does not match is left out.
pub(super) fn byte_level_rules(pattern: &str) -> Result<Value> {
    let bytes = |use_regex| {
        json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true,
            "use_regex": use_regex,
        })
    };
    let pre_tokenizer = match pattern {
        GPT2 | R50K => bytes(true),
        _ => {
            let split = json!({
                "type": "Split", "pattern": {"Regex": for_oniguruma(pattern)?},
                "behavior": "Removed", "invert": true,
            });
            json!({"type": "Sequence", "pretokenizers": [split, bytes(false)]})
        }
    };
    Ok(json!({"normalizer": null, "pre_tokenizer": pre_tokenizer, "decoder": bytes(true)}))
}

/// Respells what the two syntaxes read differently, or refuses it.
fn for_oniguruma(pattern: &str) -> Result<String> {
    let refuse = |what: &str| {
        Err(Error::invalid(format!("its split pattern has {what}, which is not supported")))
    };
    let mut out = String::new();
    let mut classes = 0_usize;
    let mut rest = pattern;
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '\\' if rest[1..].starts_with(['p', 'P', 'x']) && rest[2..].starts_with('{') => {
                rest.find('}').map_or(rest.len(), |end| end + 1)
            }
            '\\' => 1 + rest[1..].chars().next().map_or(0, char::len_utf8),
            _ => first.len_utf8(),
        };
        let (part, after) = rest.split_at(length);
        rest = after;
        let flags = || after.strip_prefix('?').unwrap_or_default().chars();
        match (part, classes) {
            (r"\w", _) => out.extend(["[", WORD, "]"]),
            (r"\W", _) => out.extend(["[^", WORD, "]"]),
            ("^", 0) => out.push_str(r"\A"),
            ("$", 0) => out.push_str(r"\z"),
            (r"\b" | r"\B", 0) => return refuse("a word boundary"),
            ("(", 0) if flags().take_while(char::is_ascii_lowercase).any(|flag| flag != 'i') => {
                return refuse("a flag other than i");
            }
            // Oniguruma would repeat the count. At the end of a branch nothing could backtrack.
            ("}", 0) if after.starts_with("+|") && is_at_top(&out) => {
                out.push('}');
                rest = &after[1..];
            }
            ("}", 0) if after.starts_with('+') => return refuse("a possessive count"),
            _ => out.push_str(part),
        }
        classes = (classes + usize::from(part == "[")).saturating_sub(usize::from(part == "]"));
    }
    Ok(out)
}

/// Whether every group of this start of a pattern is closed.
fn is_at_top(start: &str) -> bool {
    start.matches('(').count() == start.matches(')').count()
}
