//! One line of JSON Lines to its text and id, without building the rest of the record.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::{Options, encode::Record, input::no_such_field};

/// The record on a line, or what is wrong with it.
pub(crate) fn parse(line: &str, options: &Options) -> Result<Record<'static>, String> {
    if let Ok(Some(record)) = fields(line, options) {
        return Ok(record);
    }
    let line = without_non_finite_numbers(line);
    fields(&line, options).ok().flatten().ok_or_else(|| fault(&line, &options.text_field))
}

fn fields(line: &str, options: &Options) -> serde_json::Result<Option<Record<'static>>> {
    let mut parser = serde_json::Deserializer::from_str(line);
    let record = parser.deserialize_map(Fields(options))?;
    parser.end().map(|()| record)
}

struct Fields<'a>(&'a Options);

impl<'de> Visitor<'de> for Fields<'_> {
    type Value = Option<Record<'static>>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut text, mut id) = (None::<Text>, None);
        while let Some(Text(key, _)) = map.next_key()? {
            if key == self.0.text_field {
                text = Some(map.next_value()?);
            } else if key == self.0.id_field {
                id = match map.next_value::<&RawValue>()?.get() {
                    "null" => None,
                    raw if raw.starts_with('"') => {
                        Some(serde_json::from_str::<Text>(raw).map_err(de::Error::custom)?.0)
                    }
                    raw => Some(raw.into()),
                };
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(text.map(|Text(text, repaired)| Record { text: text.into(), id, repaired }))
    }
}

/// A string, and whether half a surrogate pair in it became U+FFFD.
#[derive(Default)]
struct Text(String, bool);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Asked for bytes, serde_json gives a lone surrogate as three bytes and does not fail.
        deserializer.deserialize_bytes(Self::default())
    }
}

impl Visitor<'_> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self, E> {
        if let Ok(text) = simdutf8::basic::from_utf8(bytes) {
            return Ok(Self(text.into(), false));
        }
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            if chunk.invalid() == [0xED] {
                text.push(char::REPLACEMENT_CHARACTER);
            }
        }
        Ok(Self(text, true))
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. Here they become null.
pub(crate) fn without_non_finite_numbers(line: &str) -> String {
    let (mut out, mut rest) = (String::with_capacity(line.len()), line);
    let (mut quoted, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        let words = ["NaN", "Infinity", "-Infinity"];
        if !quoted && let Some(word) = words.iter().find(|word| rest.starts_with(**word)) {
            out.push_str("null");
            rest = &rest[word.len()..];
            continue;
        }
        quoted ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        out.push(next);
        rest = &rest[next.len_utf8()..];
    }
    out
}

fn fault(line: &str, field: &str) -> String {
    let fields: BTreeMap<String, &RawValue> = match serde_json::from_str(line) {
        Ok(fields) => fields,
        Err(_) if line.contains('\0') => {
            return "it holds zero bytes, so it is binary, or UTF-16 without a byte-order mark; \
                    save the file as UTF-8"
                .into();
        }
        Err(_) if line.trim_start().starts_with('[') => {
            return "this is a JSON array, and JSON Lines has one object a line; `jq -c '.[]'` \
                    converts a file"
                .into();
        }
        Err(_) if line.trim() == "{" => {
            return "this object goes on over several lines, and JSON Lines has one a line; \
                    `jq -c .` converts a file, and --format text takes it as text"
                .into();
        }
        Err(_) if line.trim().contains("}\r{") => {
            return "its lines end in a bare carriage return; save the file with LF or CRLF".into();
        }
        Err(_) if !line.trim_start().starts_with('{') => {
            let start: String = line.chars().take(40).collect();
            return format!("it is not a JSON object, but starts with {start:?}");
        }
        Err(error) => {
            let cause = error.to_string().replace(" at line 1 column ", " at byte ");
            return format!("it is not one whole JSON object: {cause}");
        }
    };
    let kind = match fields.get(field).and_then(|value| value.get().bytes().next()) {
        None => return no_such_field("field", field, fields.keys().map(String::as_str)),
        Some(b'n') => "null",
        Some(b'{') => "an object",
        Some(b'[') => "a list",
        Some(b't' | b'f') => "a boolean",
        Some(b'"') => return format!("its field {field:?} is there twice, once not as text"),
        Some(_) => "a number",
    };
    format!("its field {field:?} is {kind}, not text")
}
