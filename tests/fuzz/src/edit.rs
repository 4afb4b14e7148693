//! An input as edits. They name places and not contents, so an input means the same in every run,
//! whatever random ids its seed was written with.

use serde_json::Value;

use crate::Sample;

/// The most values that one edit copies, so that a document cannot double with each.
const MOST_COPIED: usize = 200;

const NAMES: [&str; 16] = [
    "",
    "..",
    "../outside",
    "/outside",
    "a//b",
    "log",
    "log/000000000001.json",
    "main",
    "é\0",
    "0",
    "float32",
    "bfloat16",
    "F4",
    "ul2",
    "none",
    "rewound",
];

const TOKENS: [&[u8]; 24] = [
    b"\"",
    b"\"\"",
    b"\\",
    b"\\u",
    b"\\ud83d",
    b"\\ude00",
    b"\\n",
    b",",
    b"\",\"",
    b";",
    b"\t",
    b"\r",
    b"\n",
    b"\r\n",
    b" ",
    b"\"text\":",
    b"{",
    b"}",
    b"[",
    b"]",
    b"NaN",
    b"\xef\xbb\xbf",
    b"\xc3\xa9",
    b"18446744073709551615",
];

/// The rest of an input. It goes on with zeros.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn bytes(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count.min(self.0.len())).unwrap_or_default()
    }

    fn integer(&mut self, width: usize) -> u64 {
        self.bytes(width).iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
    }

    fn below(&mut self, end: usize) -> usize {
        self.integer(if end > 256 { 2 } else { 1 }) as usize % end.max(1)
    }

    /// A power of two or a neighbour of one, as limits and overflows are.
    fn edge(&mut self) -> u64 {
        match self.below(256) {
            small @ ..16 => small as u64,
            large @ 211.. => u64::MAX - large as u64 % 2,
            other => ((1_u128 << ((other - 16) / 3)) + other as u128 % 3 - 1) as u64,
        }
    }

    fn name(&mut self) -> String {
        match self.below(NAMES.len() + 8).checked_sub(8) {
            Some(known) => NAMES[known].into(),
            None => {
                let len = self.below(12);
                String::from_utf8_lossy(self.bytes(len)).into()
            }
        }
    }
}

pub(crate) fn apply(sample: &mut Sample, edits: &[u8]) {
    let Sample { documents, blobs, .. } = sample;
    let input = &mut Input(edits);
    while !input.0.is_empty() {
        match input.below(documents.len() + blobs.len()) {
            at if at < documents.len() => edit_document(&mut documents[at], input),
            at => edit_blob(&mut blobs[at - documents.len()], input),
        }
    }
}

/// Calls `visit` on a value and all within it, until that says to stop.
pub(crate) fn walk(value: &mut Value, visit: &mut dyn FnMut(&mut Value) -> bool) -> bool {
    visit(value)
        && match value {
            Value::Array(items) => items.iter_mut().all(|item| walk(item, visit)),
            Value::Object(fields) => fields.values_mut().all(|field| walk(field, visit)),
            _ => true,
        }
}

fn count(value: &mut Value) -> usize {
    let mut count = 0;
    walk(value, &mut |_| {
        count += 1;
        true
    });
    count
}

fn at(document: &mut Value, mut place: usize, mut change: impl FnMut(&mut Value)) {
    walk(document, &mut |value| {
        let Some(next) = place.checked_sub(1) else {
            change(value);
            return false;
        };
        place = next;
        true
    });
}

fn edit_document(document: &mut Value, input: &mut Input) {
    let values = count(document);
    let (place, kind, mut other) = (input.below(values), input.below(16), Value::Null);
    match kind {
        0 => {
            at(document, input.below(values), |value| other = value.clone());
            if count(&mut other) <= MOST_COPIED {
                at(document, place, |value| *value = other.clone());
            }
        }
        // All equal numbers at once, so that what had to agree still does.
        1..=3 => {
            at(document, place, |value| other = value.clone());
            let new = input.edge();
            walk(document, &mut |value| {
                if other.is_u64() && *value == other {
                    *value = new.into();
                }
                true
            });
        }
        _ => at(document, place, |value| edit_value(value, kind, input)),
    }
}

fn edit_value(value: &mut Value, kind: usize, input: &mut Input) {
    match value {
        Value::Null => *value = input.edge().into(),
        _ if kind == 4 => *value = Value::Null,
        Value::Bool(flag) => *flag = !*flag,
        Value::String(text) => *text = input.name(),
        Value::Number(number) => {
            *value = match (number.as_u64(), kind) {
                (None, _) => f64::from(f32::from_bits((input.integer(2) as u32) << 16)).into(),
                (_, 5) => input.integer(8).into(),
                (Some(old), 6..=9) => {
                    old.wrapping_add(input.below(17) as u64).wrapping_sub(8).into()
                }
                _ => input.edge().into(),
            }
        }
        Value::Array(items) if items.is_empty() => items.push(input.edge().into()),
        Value::Array(items) => {
            let (from, to) = (input.below(items.len()), input.below(items.len()));
            match kind {
                5 => items.clear(),
                6..=8 => drop(items.remove(from)),
                9..=12 if count(&mut items[from]) <= MOST_COPIED => {
                    items.insert(to, items[from].clone())
                }
                _ => items.swap(from, to),
            }
        }
        Value::Object(fields) => {
            let key = fields.keys().nth(input.below(fields.len())).cloned().unwrap_or_default();
            if let Some(field) = fields.remove(&key).filter(|_| kind > 9) {
                fields.insert(input.name(), field);
            }
        }
    }
}

fn edit_blob(blob: &mut Vec<u8>, input: &mut Input) {
    let (place, kind) = (input.below(blob.len() + 1), input.below(16));
    let len = 1 + input.below(12);
    // How many bytes go, and what comes in their place.
    let (old, new): (usize, Vec<u8>) = match kind {
        0..=2 => (1, input.bytes(1).into()),
        3 => (1, vec![blob.get(place).unwrap_or(&0) ^ 1 << (len % 8)]),
        4 => (len, input.bytes(len).into()),
        5..=7 => (1 << (len % 4), input.edge().to_le_bytes()[..1 << (len % 4)].into()),
        8 => (1, postcard::to_stdvec(&input.edge()).unwrap()),
        9 => (0, input.bytes(len).into()),
        10..=12 => (len % 2, TOKENS[input.below(TOKENS.len())].into()),
        13 => (if len == 1 { blob.len() } else { len - 1 }, Vec::new()),
        _ => {
            let part =
                Vec::from_iter(blob.iter().skip(input.below(blob.len())).take(2 * len).copied());
            (if kind == 14 { part.len() } else { 0 }, part)
        }
    };
    blob.splice(place..blob.len().min(place + old), new);
}
