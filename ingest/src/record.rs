//! A job's bytes to records. Every core runs this.

use std::{fmt, sync::Arc};

use serde_json::Value;
use shardmill_shards::Origin;

use crate::{
    chat::Conversation,
    fields::{Shape, Wanted},
    input::{Content, Job, Piece, Row, Unit},
    json,
};

/// A document before it is tokenized.
pub(crate) struct Record {
    pub body: Body,
    pub origin: Origin,
    pub unit: Unit,
    /// The values of the fields that `Wanted::new` was given, or null for one that the record
    /// lacks. A cell of a CSV file that spells a number or a boolean is one, and an empty one null.
    pub metadata: Vec<Value>,
    /// Whether half a surrogate pair became U+FFFD.
    pub repaired: bool,
}

pub(crate) enum Body {
    Text(String),
    Chat(Conversation),
}

/// A bad record. It prints as its place and its cause.
#[derive(Clone, Debug)]
pub(crate) struct Reject {
    pub file: Arc<str>,
    pub unit: Unit,
    pub row: u64,
    pub cause: String,
}

/// What a record holds of the wanted fields.
#[derive(Default)]
pub(crate) struct Found {
    pub text: String,
    pub id: Option<String>,
    /// As JSON, in the order of `Wanted::values`. Those that it lacks at the end may be left off.
    pub values: Vec<Option<String>>,
    pub repaired: bool,
}

impl Record {
    pub(crate) fn reject(&self, cause: impl Into<String>) -> Reject {
        let Origin { file, row, .. } = &self.origin;
        Reject { file: Arc::clone(file), unit: self.unit, row: *row, cause: cause.into() }
    }
}

impl fmt::Display for Reject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, unit, row, cause } = self;
        match unit {
            Unit::File => write!(f, "{file}: {cause}"),
            Unit::Line => write!(f, "{file}, line {row}: {cause}"),
            Unit::Row => write!(f, "{file}, row {row}: {cause}"),
            Unit::Item => write!(f, "{file}, item {row}: {cause}"),
        }
    }
}

/// Gives `take` each record of a job, good or bad, in order.
pub(crate) fn parse(job: Job, wanted: &Wanted, mut take: impl FnMut(Result<Record, Reject>)) {
    for Piece { file, unit, row, content } in job.pieces {
        let mut add = |row, found: Result<Found, String>| {
            let origin = Origin { file: Arc::clone(&file), row, id: None };
            let record = found.and_then(|found| assemble(found, wanted, origin, unit));
            take(record.map_err(|cause| Reject { file: Arc::clone(&file), unit, row, cause }));
        };
        match content {
            Content::Bad(fault) => add(row, Err(fault)),
            Content::Row(Row { text, id, values }) => {
                let found = |text: &str| Found { text: text.into(), id, values, repaired: false };
                add(row, utf8(&text).map(found));
            }
            Content::File(data) => add(row, whole_file(&data, wanted)),
            Content::Lines(data) => {
                lines(&data).zip(row..).for_each(|(line, row)| add(row, plain(line)));
            }
            Content::JsonLines(data) => {
                for (line, row) in lines(&data).zip(row..) {
                    if !line.trim_ascii_start().is_empty() {
                        add(row, utf8(line).and_then(|line| json::parse(line, wanted)));
                    }
                }
            }
            Content::Json(data, line) => {
                let found = utf8(&data).and_then(|item| json::parse_item(item, wanted));
                add(row, found.map_err(|cause| format!("{cause} (it starts on line {line})")));
            }
        }
    }
}

fn assemble(found: Found, wanted: &Wanted, origin: Origin, unit: Unit) -> Result<Record, String> {
    let Found { text, id, mut values, mut repaired } = found;
    if wanted.shape != Shape::Text && values.is_empty() {
        return Err("plain text holds no conversation; give JSON, Parquet, Arrow or CSV".into());
    }
    values.resize(wanted.values.len(), None);
    for value in values.iter_mut().flatten() {
        repaired |= json::mend_surrogates(value);
    }
    let body = match wanted.shape {
        Shape::Text => Body::Text(text),
        _ => Body::Chat(Conversation::parse(&values, wanted)?),
    };
    let value = |(json, path): (&Option<String>, &String)| {
        let value = json.as_deref().map_or(Ok(Value::Null), serde_json::from_str);
        value.map_err(|error| format!("its field {path:?} cannot be read: {error}"))
    };
    let metadata = values.iter().zip(&wanted.values).skip(wanted.metadata).map(value);
    let metadata = metadata.collect::<Result<_, _>>()?;
    Ok(Record { body, origin: Origin { id, ..origin }, unit, metadata, repaired })
}

fn whole_file(data: &[u8], wanted: &Wanted) -> Result<Found, String> {
    if data.starts_with(b"PAR1") && data.ends_with(b"PAR1") {
        return Err("its name says text, but it is Parquet; give --format parquet".into());
    }
    let mut found = plain(data)?;
    if wanted.format.is_none()
        && found.text.starts_with('{')
        && found.text.lines().next().is_some_and(|first| json::is_record(first, wanted))
    {
        return Err("its name says text, but it starts like JSON Lines; say which with \
                    --format jsonl or --format text"
            .into());
    }
    if memchr::memchr(b'\r', data).is_some() {
        found.text = found.text.replace("\r\n", "\n");
    }
    Ok(found)
}

/// Without their ends, and without the byte-order mark that joining files leaves at a line's start.
fn lines(data: &[u8]) -> impl Iterator<Item = &[u8]> {
    let unended = (!data.ends_with(b"\n")).then_some(data.len());
    let mut start = 0;
    memchr::memchr_iter(b'\n', data).chain(unended).map(move |end| {
        let line = &data[std::mem::replace(&mut start, end + 1)..end];
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)
    })
}

pub(crate) const ZERO_BYTES: &str =
    "it holds zero bytes, so it is binary, or UTF-16 without a byte-order mark; save it as UTF-8";

fn plain(data: &[u8]) -> Result<Found, String> {
    if memchr::memchr(0, data).is_some() {
        return Err(ZERO_BYTES.into());
    }
    Ok(Found { text: utf8(data)?.into(), ..Found::default() })
}

pub(crate) fn utf8(data: &[u8]) -> Result<&str, String> {
    simdutf8::compat::from_utf8(data).map_err(|error| {
        let at = error.valid_up_to();
        format!("byte {} (0x{:02X}) is not UTF-8; save the file as UTF-8", at + 1, data[at])
    })
}
