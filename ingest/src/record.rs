//! A chunk's bytes to records. Every core runs this.

use std::{borrow::Cow, fmt, sync::Arc};

use serde_json::Value;
use shardmill_shards::Origin;

use crate::{
    chat::Conversation,
    fault::Fault,
    fields::{RawRecord, Shape, WantedFields},
    input::{Chunk, Content, Records, Row, StoredDocument, Unit},
    json,
    text::{ZERO_BYTES, utf8},
};

/// A document before it is tokenized.
pub(crate) struct Record {
    pub body: Body,
    pub origin: Origin,
    pub unit: Unit,
    /// The values of the fields that `WantedFields::new` was given, or null for one that the record
    /// lacks. A cell of a CSV file that spells a number or a boolean is one, and an empty one null.
    pub metadata: Vec<Value>,
    /// Whether half a surrogate pair became U+FFFD.
    pub repaired: bool,
}

pub(crate) enum Body {
    Text(String),
    Chat(Conversation),
    Stored(StoredDocument),
}

impl Body {
    /// What a reader would see of it. A dataset's document must have been decoded.
    pub(crate) fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::Chat(conversation) => conversation.text().into(),
            Self::Stored(document) => document.text.as_deref().unwrap_or_default().into(),
        }
    }
}

/// A bad record. It prints as its place and its cause.
#[derive(Clone, Debug)]
pub(crate) struct Reject {
    pub file: Arc<str>,
    pub unit: Unit,
    pub row: u64,
    pub fault: Fault,
}

impl Record {
    pub(crate) fn reject(&self, fault: impl Into<Fault>) -> Reject {
        let Origin { file, row, .. } = &self.origin;
        Reject { file: Arc::clone(file), unit: self.unit, row: *row, fault: fault.into() }
    }
}

impl Reject {
    /// Its file, and its line, row or item there.
    pub(crate) fn place(&self) -> String {
        place(&self.file, self.unit, self.row)
    }
}

pub(crate) fn place(file: &str, unit: Unit, row: u64) -> String {
    match unit {
        Unit::File => file.to_string(),
        Unit::Line => format!("{file}, line {row}"),
        Unit::Row => format!("{file}, row {row}"),
        Unit::Item => format!("{file}, item {row}"),
    }
}

impl fmt::Display for Reject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place(), self.fault)
    }
}

/// Gives `take` each record of a chunk, good or bad, in order.
pub(crate) fn parse(
    chunk: Chunk,
    wanted: &WantedFields,
    mut take: impl FnMut(Result<Record, Reject>),
) {
    for Records { file, unit, row, content } in chunk.records {
        let mut add = |row, found: Result<RawRecord, Fault>| {
            let origin = Origin::new(Arc::clone(&file), row);
            let record = found.and_then(|found| assemble(found, wanted, origin, unit));
            take(record.map_err(|fault| Reject { file: Arc::clone(&file), unit, row, fault }));
        };
        match content {
            Content::Stored(stored) => {
                stored.into_documents().for_each(|document| take(Ok(of_stored(document, wanted))));
            }
            Content::Bad(fault) => add(row, Err(fault)),
            Content::Row(Row { text, id, values }) => {
                let found = |text: &str| RawRecord {
                    text: text.into(),
                    id,
                    values,
                    ..RawRecord::default()
                };
                add(row, utf8(&text).map(found).map_err(Fault::from));
            }
            Content::File { data, format_is_given } => {
                let found = whole_file(&data);
                add(
                    row,
                    found.and_then(|found| match format_is_given {
                        true => Ok(found),
                        false => unless_json_lines(found, wanted),
                    }),
                );
            }
            Content::Lines(data) => {
                lines(&data).zip(row..).for_each(|(line, row)| add(row, plain(line)));
            }
            Content::JsonLines(data) => {
                for (line, row) in lines(&data).zip(row..) {
                    if !line.trim_ascii_start().is_empty() {
                        add(
                            row,
                            utf8(line)
                                .map_err(Fault::from)
                                .and_then(|line| json::parse(line, wanted)),
                        );
                    }
                }
            }
            Content::Json(data, line) => {
                let found = utf8(&data)
                    .map_err(Fault::from)
                    .and_then(|item| json::parse_item(item, wanted));
                add(
                    row,
                    found.map_err(|fault| {
                        fault.map_cause(|cause| format!("{cause} (it starts on line {line})"))
                    }),
                );
            }
        }
    }
}

fn assemble(
    found: RawRecord,
    wanted: &WantedFields,
    origin: Origin,
    unit: Unit,
) -> Result<Record, Fault> {
    let RawRecord { text, id, mut values, parsed, mut repaired } = found;
    if wanted.shape != Shape::Text && values.is_empty() {
        return Err("plain text holds no conversation; give JSON, Parquet, Arrow or CSV".into());
    }
    values.resize(wanted.values.len(), None);
    for value in values.iter_mut().flatten() {
        repaired |= json::repair_surrogates(value);
    }
    let body = match wanted.shape {
        Shape::Text => Body::Text(text),
        _ => Body::Chat(Conversation::parse(&parsed, &values, wanted)?),
    };
    let value = |(json, path): (&Option<String>, &String)| {
        let value = json.as_deref().map_or(Ok(Value::Null), json::exact_value);
        value.map_err(|error| format!("its field {path:?} cannot be read: {error}"))
    };
    let metadata = values.iter().zip(&wanted.values).skip(wanted.metadata).map(value);
    let metadata = metadata.collect::<Result<_, _>>()?;
    Ok(Record { body, origin: Origin { id, ..origin }, unit, metadata, repaired })
}

/// A dataset's document, whose fields are those that were kept, and its id.
fn of_stored(document: StoredDocument, wanted: &WantedFields) -> Record {
    let origin = document.entry().origin.clone();
    let mut metadata = wanted.metadata_of(&origin.fields);
    for (value, path) in metadata.iter_mut().zip(&wanted.values[wanted.metadata..]) {
        if value.is_null() && *path == wanted.id {
            *value = origin.id.clone().into();
        }
    }
    let body = Body::Stored(document);
    Record { body, origin, unit: Unit::Row, metadata, repaired: false }
}

fn whole_file(data: &[u8]) -> Result<RawRecord, Fault> {
    if data.starts_with(b"PAR1") && data.ends_with(b"PAR1") {
        return Err(Fault::new("its name says text, but it is Parquet", "give {format=parquet}"));
    }
    let mut found = plain(data)?;
    if memchr::memchr(b'\r', data).is_some() {
        found.text = found.text.replace("\r\n", "\n");
    }
    Ok(found)
}

/// Refuses a file that is taken for text by its name alone, and that looks like JSON Lines.
fn unless_json_lines(found: RawRecord, wanted: &WantedFields) -> Result<RawRecord, Fault> {
    if found.text.starts_with('{')
        && found.text.lines().next().is_some_and(|first| json::is_record(first, wanted))
    {
        return Err(Fault::new(
            "its name says text, but it starts like JSON Lines",
            "say which with {format=jsonl} or {format=text}",
        ));
    }
    Ok(found)
}

/// The lines of `data`, without their ends.
pub(crate) fn lines(data: &[u8]) -> impl Iterator<Item = &[u8]> {
    let unended = (!data.ends_with(b"\n")).then_some(data.len());
    let mut start = 0;
    memchr::memchr_iter(b'\n', data).chain(unended).map(move |end| {
        let line = &data[std::mem::replace(&mut start, end + 1)..end];
        line.strip_suffix(b"\r").unwrap_or(line)
    })
}

fn plain(data: &[u8]) -> Result<RawRecord, Fault> {
    if memchr::memchr(0, data).is_some() {
        return Err(ZERO_BYTES.into());
    }
    Ok(RawRecord { text: utf8(data)?.into(), ..RawRecord::default() })
}
