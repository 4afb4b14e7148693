//! A list of values and patterns, such as a blocklist of millions of hosts.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use shardmill_store::{Error, Hash, Hasher, Result, block_on, decode_text};

use crate::input::{Stores, split};

const MAX_FILE_BYTES: u64 = 256 << 20;
/// Up to here, a float stands for only one integer.
const EXACT_FLOATS: f64 = (1_u64 << 53) as f64;

pub(super) struct ValueSet {
    /// The hashes of the items without a wildcard.
    texts: HashSet<u128>,
    /// The bits of those that are numbers, so that 3 is found as 3.0.
    numbers: HashSet<u64>,
    /// Each pattern, as the texts between its wildcards.
    patterns: Vec<Vec<String>>,
    /// Finds each pattern's longest text, so that a value is tried against only a few patterns.
    candidates: AhoCorasick,
    pub hash: Hash,
}

impl ValueSet {
    /// In an item, `*` stands for any text and `\*` for a star.
    pub(super) fn of<'a>(items: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut texts = HashSet::new();
        let mut numbers = HashSet::new();
        let mut patterns = Vec::new();
        let mut hasher = Hasher::default();
        for item in items {
            hasher.update(&Hash::of(item.as_bytes()).0.to_le_bytes());
            match &pieces(item)[..] {
                [text] => {
                    texts.insert(Hash::of(text.as_bytes()).0);
                    let number = text.parse::<f64>().ok().filter(|it| it.abs() < EXACT_FLOATS);
                    numbers.extend(number.map(f64::to_bits));
                }
                pattern => patterns.push(pattern.to_vec()),
            }
        }
        let longest = patterns.iter().filter_map(|it| it.iter().max_by_key(|piece| piece.len()));
        let candidates = AhoCorasick::new(longest)
            .map_err(|error| Error::invalid(format!("a filter has too many patterns: {error}")))?;
        Ok(Self { texts, numbers, patterns, candidates, hash: hasher.finish() })
    }

    /// The lines of a file, but for blank ones and comments.
    pub(super) fn read(location: &str, timeout: Option<f64>) -> Result<Self> {
        let (folder, name) = split(location);
        let data = Stores::new(timeout).get(folder).and_then(|store| {
            let size = block_on(store.size(name))?;
            if size > MAX_FILE_BYTES {
                let limit = MAX_FILE_BYTES >> 20;
                return Err(Error::invalid(format!("{location} is larger than {limit} MiB")));
            }
            block_on(store.read(name, 0..size))
        });
        let data = data.map_err(|error| error.context("a filter's list cannot be read"))?;
        let text = decode_text(&data, location)?;
        let lines = text.split(['\n', '\r']).map(str::trim);
        let mut items = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).peekable();
        if items.peek().is_none() || text.contains('\0') {
            let message = format!("{location} is not a list for a filter");
            return Err(Error::invalid(message).with_hint("write one value a line, as plain text"));
        }
        Self::of(items)
    }

    /// The number of items without a wildcard.
    pub(super) fn plain_items(&self) -> usize {
        self.texts.len()
    }

    /// `None` for null, a list or an object.
    pub(super) fn contains(&self, value: &Value) -> Option<bool> {
        match value {
            Value::String(text) => Some(self.has_text(text)),
            Value::Bool(value) => Some(self.has_text(&value.to_string())),
            Value::Number(number) => Some(
                self.numbers.contains(&number.as_f64()?.to_bits())
                    || self.has_text(&number.to_string()),
            ),
            _ => None,
        }
    }

    fn has_text(&self, text: &str) -> bool {
        if self.texts.contains(&Hash::of(text.as_bytes()).0) {
            return true;
        }
        // Each pattern is tried once, however often its text occurs.
        let mut tried = HashSet::new();
        !self.patterns.is_empty()
            && self.candidates.find_overlapping_iter(text).any(|found| {
                tried.insert(found.pattern()) && matches(&self.patterns[found.pattern()], text)
            })
    }
}

fn pieces(item: &str) -> Vec<String> {
    let mut pieces = Vec::<String>::new();
    for piece in item.split('*') {
        match pieces.last_mut().filter(|last| last.ends_with('\\')) {
            Some(last) => last.replace_range(last.len() - 1.., &format!("*{piece}")),
            None => pieces.push(piece.into()),
        }
    }
    pieces
}

fn matches(pattern: &[String], text: &str) -> bool {
    let [first, middle @ .., last] = pattern else { return false };
    let inner = text.strip_prefix(&**first).and_then(|rest| rest.strip_suffix(&**last));
    let after = |rest, piece: &String| Some(str::split_once(rest, &**piece)?.1);
    inner.and_then(|inner| middle.iter().try_fold(inner, after)).is_some()
}
