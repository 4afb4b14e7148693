//! The texts in the records of an evaluation set, whatever their fields are called.

use std::{borrow::Cow, fmt, sync::Arc};

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use shardmill_store::{Error, Hash, Result};

use super::index::SHORTEST;
use crate::{
    Format, Options,
    fault::Fault,
    fields::{self, WantedFields},
    input::{Chunk, Content, Part, Reader, Records, Row, Unit},
    json,
    record::{self, Reject},
    text::utf8,
};

/// Takes a record's place and its texts.
type Take<'a> = &'a mut dyn FnMut(Unit, u64, &[Cow<str>]) -> Result<()>;

pub(super) struct Texts<'a> {
    /// The dotted paths to read, each with whether a record has had it. None means all fields.
    fields: Vec<(&'a str, bool)>,
}

impl<'a> Texts<'a> {
    pub(super) fn new(fields: &'a [String]) -> Self {
        Self { fields: fields.iter().map(|field| (&**field, false)).collect() }
    }

    pub(super) fn unseen_field(&self) -> Option<&str> {
        self.fields.iter().find(|(_, seen)| !seen).map(|(field, _)| *field)
    }

    /// Gives the hash of the file's records. In plain text, each line is a record.
    pub(super) fn read(&mut self, options: &Options, part: &Part, take: Take) -> Result<Hash> {
        let is_plain = part.format == Format::Text;
        let format = if is_plain { Format::Lines } else { part.format };
        let part = Part { format, ..part.clone() };
        let mut reader = Reader::new(options);
        let columns = reader.columns(&part)?;
        if matches!(format, Format::Csv | Format::Tsv) {
            columns.first().map_or(Ok(()), |cell| check_start(&part.name, cell))?;
            // Some sets have no header, so that their first row is a record too.
            let first: Vec<_> =
                columns.iter().filter(|name| name.len() >= SHORTEST).map(Cow::from).collect();
            if self.fields.is_empty() && !first.is_empty() {
                take(Unit::Line, 1, &first)?;
            }
        }
        let mut unchecked = is_plain.then(|| Arc::clone(&part.name));
        let take: Take = &mut |unit, row, texts| {
            if let Some((name, line)) = unchecked.take().zip(texts.first()) {
                check_start(&name, line)?;
            }
            take(unit, row, texts)
        };
        let wanted = match columns.is_empty() {
            true => options.wanted_fields(),
            false => WantedFields::columns(columns.clone()),
        };
        let read = reader.wanting(wanted.clone()).read(&[part], &mut |chunk, _| {
            chunk.records.into_iter().try_for_each(|records| self.records(records, &wanted, take))
        })?;
        Ok(Hash::of(format!("{} {columns:?}", read.hash).as_bytes()))
    }

    fn records(&mut self, records: Records, wanted: &WantedFields, take: Take) -> Result<()> {
        let (file, unit) = (Arc::clone(&records.file), records.unit);
        let mut give = |row, texts: Result<Vec<Cow<str>>, Fault>| {
            // The remedies for a corpus name options that do not hold for these files.
            let failed = |fault: Fault| fault.without_hint().at(record::place(&file, unit, row));
            take(unit, row, &texts.map_err(failed)?)
        };
        match &records.content {
            Content::JsonLines(data) => {
                let lines = record::lines(data).zip(records.row..);
                let mut lines = lines.filter(|(line, _)| !line.trim_ascii_start().is_empty());
                lines.try_for_each(|(line, row)| give(row, self.of_json(line)))
            }
            Content::Json(data, _) => give(records.row, self.of_json(data)),
            Content::Row(row) if !wanted.values.is_empty() => {
                give(records.row, self.of_row(row, &wanted.values))
            }
            _ => {
                let mut result = Ok(());
                let chunk = Chunk { records: vec![records], ..Chunk::default() };
                record::parse(chunk, wanted, |record| match record {
                    _ if result.is_err() => {}
                    Ok(record) if record.body.text().trim().is_empty() => {}
                    Ok(record) => result = give(record.origin.row, Ok(vec![record.body.text()])),
                    Err(Reject { row, fault, .. }) => result = give(row, Err(fault)),
                });
                result
            }
        }
    }

    fn of_json<'t>(&mut self, record: &'t [u8]) -> Result<Vec<Cow<'t, str>>, Fault> {
        let record = utf8(record)?;
        let mut texts = Vec::new();
        strings(record, &mut texts)?;
        if !self.fields.is_empty() {
            texts.clear();
            for (path, seen) in &mut self.fields {
                if let Some(value) = json::descend(record.trim(), Some(path)) {
                    *seen = true;
                    strings(value, &mut texts)?;
                }
            }
        }
        Ok(texts)
    }

    fn of_row<'t>(&mut self, row: &'t Row, columns: &[String]) -> Result<Vec<Cow<'t, str>>, Fault> {
        let mut texts = Vec::new();
        if self.fields.is_empty() {
            row.values.iter().flatten().try_for_each(|value| strings(value, &mut texts))?;
        }
        for (path, seen) in &mut self.fields {
            if let Some((column, rest)) = fields::choose(columns.iter(), path)
                && let Some(value) = row.values[column].as_deref()
                && let Some(value) = json::descend(value, rest)
            {
                *seen = true;
                strings(value, &mut texts)?;
            }
        }
        Ok(texts)
    }
}

/// Any text passes for lines or for a table. A file that is something else would be searched for
/// in vain, and the corpus would seem clean.
fn check_start(file: &str, start: &str) -> Result<()> {
    let start = start.trim().to_ascii_lowercase();
    let opens = |marks: &[&str]| marks.iter().any(|mark| start.starts_with(mark));
    let (what, hint) = if opens(&["version https://git-lfs"]) {
        ("only a pointer of Git LFS", "run `git lfs pull` there")
    } else if opens(&["<!doctype html", "<html"]) {
        ("a web page", "download the raw file")
    } else if opens(&["{\"", "[{"]) || matches!(&*start, "{" | "[") {
        ("JSON, though its name does not say so", "end its name in .json")
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("{file} is {what}")).with_hint(hint))
}

/// Adds every string in a JSON value, at any depth, but for the names of fields.
fn strings<'t>(json: &'t str, texts: &mut Vec<Cow<'t, str>>) -> Result<(), Fault> {
    fn scan<'t>(json: &'t str, texts: &mut Vec<Cow<'t, str>>) -> serde_json::Result<()> {
        let mut parser = serde_json::Deserializer::from_str(json);
        Strings(texts).deserialize(&mut parser)?;
        parser.end()
    }
    if scan(json, texts).is_ok() {
        return Ok(());
    }
    // Python writes NaN and halves of surrogate pairs, which a corpus may have too.
    let mut repaired = json::without_non_finite_numbers(json);
    json::repair_surrogates(&mut repaired);
    let mut found = Vec::new();
    scan(&repaired, &mut found).map_err(|error| {
        let message = error.to_string();
        format!("it is not JSON: {}", message.split(" at line ").next().unwrap_or_default())
    })?;
    texts.extend(found.into_iter().map(|text| Cow::from(text.into_owned())));
    Ok(())
}

struct Strings<'a, 't>(&'a mut Vec<Cow<'t, str>>);

impl<'t> DeserializeSeed<'t> for Strings<'_, 't> {
    type Value = ();

    fn deserialize<D: Deserializer<'t>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

macro_rules! ignore {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'t> Visitor<'t> for Strings<'_, 't> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    ignore!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_borrowed_str<E>(self, text: &'t str) -> Result<(), E> {
        self.0.push(text.into());
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0.push(text.to_owned().into());
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'t>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Strings(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'t>>(self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_key::<IgnoredAny>()?.is_some() {
            fields.next_value_seed(Strings(self.0))?;
        }
        Ok(())
    }
}
