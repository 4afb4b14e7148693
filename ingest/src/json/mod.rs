//! One JSON record to its wanted fields, without building the rest of it.

mod fast;

use std::{borrow::Cow, fmt, sync::LazyLock};

use memchr::memmem::Finder;
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use crate::{
    fault::Fault,
    fields::{self, RawRecord, Shape, WantedFields},
    text::ZERO_BYTES,
};

/// The record on a line, or what is wrong with it.
pub(crate) fn parse(line: &str, wanted: &WantedFields) -> Result<RawRecord, Fault> {
    if wanted.parsed_in_scan > 0
        && let Some((object, parsed)) =
            fast::conversation(line, &wanted.values[..wanted.parsed_in_scan])
    {
        return Ok(RawRecord { parsed, ..object.beside_body(wanted, wanted.parsed_in_scan) });
    }
    // The text is nearly all of a record, so it is unescaped in the same pass that finds its end.
    let direct = wanted.shape == Shape::Text && !wanted.values.contains(&wanted.text);
    let direct = direct.then_some(&*wanted.text);
    let fast = direct.and_then(|direct| fast::object(line, direct));
    if let Some(object) = fast.or_else(|| Object::parse(line, direct).ok()) {
        return object.found(wanted);
    }
    let line = without_non_finite_numbers(line);
    match Object::parse(&line, direct).or_else(|_| Object::parse(&line, None)) {
        Ok(object) => object.found(wanted),
        Err(error) => Err(fault(&line, &error)),
    }
}

/// What the fast path makes of a line, and what serde_json does. The first may be `None` for any
/// line, and must otherwise equal the second.
#[cfg(feature = "fuzzing")]
pub fn both_readings(line: &str) -> [Option<String>; 2] {
    let show = |Object { text, entries }| format!("{:?} {entries:?}", text.map(|it| (it.0, it.1)));
    [fast::object(line, "text"), Object::parse(line, Some("text")).ok()].map(|it| it.map(show))
}

/// The same for an item of an array, which may be a bare text.
pub(crate) fn parse_item(item: &str, wanted: &WantedFields) -> Result<RawRecord, Fault> {
    match item.starts_with('"') {
        true => {
            let (text, repaired) = text(item, "it")?;
            Ok(RawRecord { text, repaired, ..RawRecord::default() })
        }
        false if item.starts_with('{') => parse(item, wanted),
        false => Err(format!("it is {}, not an object or a text", kind(item)).into()),
    }
}

/// Whether a line is an object with the wanted fields, spelled exactly so.
pub(crate) fn is_record(line: &str, wanted: &WantedFields) -> bool {
    let line = without_non_finite_numbers(line);
    let spelled = |object: Object| object.entries.iter().any(|(name, _)| **name == wanted.text);
    (wanted.text.contains('.') || Object::parse(&line, None).is_ok_and(spelled))
        && parse(&line, wanted).is_ok()
}

/// The value at a dotted path within a value. A number in the path is a place in a list, from 0.
pub(crate) fn descend<'a>(json: &'a str, path: Option<&str>) -> Option<&'a str> {
    let Some(path) = path else { return Some(json) };
    if !json.starts_with('[') {
        return Object::parse(json, None).ok()?.get(path);
    }
    let (place, rest) = path.split_once('.').map_or((path, None), |(a, b)| (a, Some(b)));
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    descend(items.get(place.parse::<usize>().ok()?)?.get(), rest)
}

/// The string that a value is, and whether it was repaired. `what` names the value in a fault.
pub(crate) fn text(json: &str, what: impl fmt::Display) -> Result<(String, bool), String> {
    match json.starts_with('"').then(|| serde_json::from_str(json)) {
        Some(Ok(JsonString(text, repaired))) => Ok((text, repaired)),
        Some(Err(error)) => Err(format!("{what} is not a JSON string: {error}")),
        None => Err(format!("{what} is {}, not text", kind(json))),
    }
}

/// A value as a document's id.
pub(crate) fn id(json: &str) -> Option<String> {
    (json != "null").then(|| text(json, "").map_or_else(|_| json.into(), |(text, _)| text))
}

/// A value in which each integer beyond 64 bits, such as a hash, is a text and not a rounded float.
pub(crate) fn exact_value(json: &str) -> serde_json::Result<Value> {
    let bytes = json.as_bytes();
    let mut quoted = String::new();
    let (mut at, mut copied, mut is_in_text) = (0, 0, false);
    while let Some(byte) = bytes.get(at).filter(|_| !json.starts_with('"')) {
        let start = at;
        at += 1;
        match byte {
            b'\\' => at += 1,
            b'"' => is_in_text = !is_in_text,
            b'-' | b'0'..=b'9' if !is_in_text => {
                at += bytes[at..].iter().take_while(|it| b"0123456789+-.eE".contains(it)).count();
                let number = &json[start..at];
                let is_integer = bytes[start + 1..at].iter().all(u8::is_ascii_digit);
                if is_integer && number.parse::<i64>().is_err() && number.parse::<u64>().is_err() {
                    quoted.extend([&json[copied..start], "\"", number, "\""]);
                    copied = at;
                }
            }
            _ => {}
        }
    }
    match copied {
        0 => serde_json::from_str(json),
        _ => serde_json::from_str(&(quoted + &json[copied..])),
    }
}

pub(crate) fn kind(json: &str) -> &'static str {
    match json.bytes().next() {
        None | Some(b'n') => "null",
        Some(b'{') => "an object",
        Some(b'[') => "a list",
        Some(b't' | b'f') => "a boolean",
        Some(b'"') => "a text",
        Some(_) => "a number",
    }
}

#[derive(Default)]
struct Object<'a> {
    /// The field that was to be read directly.
    text: Option<JsonString>,
    entries: Vec<(Cow<'a, str>, &'a str)>,
}

impl<'a> Object<'a> {
    fn parse(json: &'a str, direct: Option<&str>) -> serde_json::Result<Self> {
        let mut parser = serde_json::Deserializer::from_str(json);
        let object = parser.deserialize_map(Entries(direct))?;
        parser.end().map(|()| object)
    }

    fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.entries.iter().map(|(name, _)| &**name)
    }

    fn get(&self, path: &str) -> Option<&'a str> {
        let (at, rest) = fields::choose(self.names(), path)?;
        descend(self.entries[at].1, rest)
    }

    fn found(mut self, wanted: &WantedFields) -> Result<RawRecord, Fault> {
        let (text, repaired) = match self.text.take() {
            Some(JsonString(text, repaired)) => (text, repaired),
            None => {
                let mut first = "";
                for field in wanted.required().into_iter().rev() {
                    first = self.get(field.0).ok_or_else(|| self.lacks(field))?;
                }
                match wanted.shape {
                    Shape::Text => text(first, format_args!("its field {:?}", wanted.text))?,
                    _ => Default::default(),
                }
            }
        };
        Ok(RawRecord { text, repaired, ..self.beside_body(wanted, 0) })
    }

    /// The id and the wanted values, but for the first `skipped` of those.
    fn beside_body(&self, wanted: &WantedFields, skipped: usize) -> RawRecord {
        let mut values = vec![None; skipped];
        values.extend(wanted.values[skipped..].iter().map(|path| self.get(path).map(String::from)));
        RawRecord { id: self.get(&wanted.id).and_then(id), values, ..RawRecord::default() }
    }

    fn lacks(&self, field: (&str, &str)) -> Fault {
        if let [(name, value)] = &*self.entries
            && value.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'))
            && serde_json::from_str::<Vec<&RawValue>>(value)
                .is_ok_and(|items| descend(items[0].get(), Some(field.0)).is_some())
        {
            return format!(
                "it is an object around a list of records; `jq -c '.[{name:?}][]'` takes them out"
            )
            .into();
        }
        // Those one level down are shown too, as that is where a missing field often is.
        let inner = self.entries.iter().filter_map(|(name, value)| {
            let object = Object::parse(value, None).ok()?;
            Some(object.names().map(|inner| format!("{name}.{inner}")).collect::<Vec<_>>())
        });
        fields::missing("field", field, self.names().map(String::from).chain(inner.flatten()))
    }
}

struct Entries<'a>(Option<&'a str>);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = Object<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut object = Object::default();
        while let Some(key) = map.next_key::<&RawValue>()? {
            let name = match key.get() {
                key if key.contains('\\') => {
                    text(key, "a name").map_err(de::Error::custom)?.0.into()
                }
                key => Cow::from(&key[1..key.len() - 1]),
            };
            if self.0 == Some(&*name) {
                object.text = Some(map.next_value()?);
            } else {
                object.entries.push((name, map.next_value::<&RawValue>()?.get()));
            }
        }
        Ok(object)
    }
}

/// A string, and whether half a surrogate pair in it became U+FFFD.
#[derive(Default)]
struct JsonString(String, bool);

impl<'de> Deserialize<'de> for JsonString {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Asked for bytes, serde_json gives a lone surrogate as three bytes and does not fail.
        deserializer.deserialize_bytes(Self::default())
    }
}

impl Visitor<'_> for JsonString {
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
    let mut out = String::with_capacity(line.len());
    let mut rest = line;
    let mut quoted = false;
    let mut escaped = false;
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

/// Turns each escape of half a surrogate pair into that of U+FFFD, and says whether there was one.
pub(crate) fn repair_surrogates(json: &mut String) -> bool {
    let unit = |json: &str, at: usize| {
        u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok()
    };
    // Most values have none, and a search for the pair is quicker than a stop at each escape.
    static ESCAPE: LazyLock<Finder> = LazyLock::new(|| Finder::new(br"\u"));
    if ESCAPE.find(json.as_bytes()).is_none() {
        return false;
    }
    let mut at = 0;
    let mut repaired = false;
    while let Some(next) = json.as_bytes().get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += next;
        at += match (unit(json, at), unit(json, at + 6)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => 12,
            (Some(0xD800..=0xDFFF), _) => {
                json.replace_range(at..at + 6, "\\uFFFD");
                repaired = true;
                6
            }
            _ => 2,
        };
    }
    repaired
}

fn fault(line: &str, error: &serde_json::Error) -> Fault {
    let trimmed = line.trim();
    if line.contains('\0') {
        ZERO_BYTES.into()
    } else if trimmed.starts_with('[') {
        Fault::new(
            "this is a JSON array, where JSON Lines has one object a line",
            "{format=json} reads a file that is all one array",
        )
    } else if trimmed == "{" {
        Fault::new(
            "this object goes on over several lines, where JSON Lines has one a line",
            "{format=json} reads a file of such objects, and {format=text} takes it as text",
        )
    } else if trimmed.contains("}\r{") {
        Fault::new("its lines end in a bare carriage return", "save the file with LF or CRLF")
    } else if !trimmed.starts_with('{') {
        let start: String = line.chars().take(40).collect();
        format!("it is not a JSON object, but starts with {start:?}").into()
    } else {
        // serde_json counts from the start of the record, and not from that of the file.
        format!("it is not one whole JSON object: {error} of the record").into()
    }
}
