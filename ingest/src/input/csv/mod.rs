//! CSV and TSV, as spreadsheets, libraries and people write them.

mod header;
mod split;

use std::sync::Arc;

use memchr::{memchr, memchr_iter, memmem};
use shardmill_store::Result;

use self::{
    header::Header,
    split::{Cell, Dialect, Split},
};
use super::{
    CHUNK_BYTES, Content, Emit, MAX_RECORD_BYTES, Row, Unit,
    source::Source,
    too_large,
    unpack::{self, TextReader},
};
use crate::{
    fault::Fault,
    fields::{Shape, WantedFields},
    text::utf8,
};

/// What is looked at to learn how a file is written.
const SAMPLE_BYTES: usize = 4 << 20;
/// A bad record's later lines are read again. Past a chunk's size, a file may be reread this often.
const MAX_REREADS: usize = 16;

pub(super) fn read(
    source: &Arc<Source>,
    wanted: &WantedFields,
    quotes: bool,
    emit: Emit,
) -> Result<()> {
    let mut text = unpack::text(source)?;
    let mut data = Vec::new();
    let mut ended = text.append(&mut data, SAMPLE_BYTES)?;
    if ended && data.trim_ascii().is_empty() {
        return Ok(());
    }
    let header = Header::find(&data, &source.part, wanted, quotes).map_err(|f| source.failed(f))?;
    let dialect = header.dialect;
    let columns = CsvColumns::new(&header, wanted);
    let lines = |data: &[u8]| memchr_iter(dialect.end, data).count() as u64;
    let mut at = header.end;
    let mut line = 1 + lines(&data[..header.end]);
    let mut cells = Vec::new();
    let mut drained = 0;
    let mut reread = 0;
    while at < data.len() || !ended {
        let rest = &data[at..];
        let first_line = || memchr(dialect.end, rest).map_or(rest.len(), |end| end + 1);
        let (length, content) = match dialect.split(rest, ended, &mut cells) {
            Split::Record(length) => (length, columns.content(rest, &cells)),
            // Where the record should have ended is not known, so the next line starts another.
            Split::Malformed(fault, seen) if ended || memchr(dialect.end, rest).is_some() => {
                let remedy = "fix it, or give {no_quotes} if quotes mean nothing in this file";
                reread += seen;
                if reread > CHUNK_BYTES + MAX_REREADS * (drained + data.len()) {
                    let fault = "so many quotes are wrong that its records cannot be found";
                    return Err(source.failed(Fault::new(format!("line {line}: {fault}"), remedy)));
                }
                (first_line(), Some(Content::Bad(Fault::new(fault, remedy))))
            }
            _ if rest.len() > MAX_RECORD_BYTES => {
                drained += at;
                data.drain(..std::mem::take(&mut at));
                let Some(passed) = pass_record(dialect, &mut text, &mut data, &mut ended)? else {
                    return Err(source.failed(format!(
                        "line {line}: a quote is never closed, or not within the {} MiB that a \
                         record may have; fix the file",
                        MAX_RECORD_BYTES >> 20
                    )));
                };
                emit(Unit::Line, line, too_large("split this one"))?;
                line += passed;
                continue;
            }
            _ => {
                drained += at;
                data.drain(..std::mem::take(&mut at));
                // Doubling keeps the rereading of a long record linear.
                let more = data.len().min(MAX_RECORD_BYTES + 1 - data.len()).max(CHUNK_BYTES);
                ended = text.append(&mut data, more)?;
                continue;
            }
        };
        content.map_or(Ok(()), |content| emit(Unit::Line, line, content))?;
        line += lines(&rest[..length]);
        at += length;
    }
    Ok(())
}

pub(super) fn columns(source: &Arc<Source>, quotes: bool) -> Result<Vec<String>> {
    let mut start = Vec::new();
    unpack::text(source)?.append(&mut start, SAMPLE_BYTES)?;
    Ok(Header::guess(&start, &source.part, quotes).map(|header| header.names).unwrap_or_default())
}

/// Removes the oversized record that `data` starts with, and reads the rest of it without keeping
/// it. Gives the number of its line ends, or `None` if its quotes do not show where it ends.
fn pass_record(
    dialect: Dialect,
    text: &mut TextReader,
    data: &mut Vec<u8>,
    ended: &mut bool,
) -> Result<Option<u64>> {
    let count = |data: &[u8]| memchr_iter(dialect.end, data).count() as u64;
    let mut lines = 0;
    let mut cells = Vec::new();
    loop {
        match dialect.split(data, *ended, &mut cells) {
            Split::Malformed(..) => return Ok(None),
            Split::Record(length) => {
                lines += count(&data[..length]);
                data.drain(..length);
                return Ok(Some(lines));
            }
            Split::Unfinished(cell) => {
                lines += count(data);
                *data = dialect.abridge(&data[cell..]).into();
                *ended = text.append(data, CHUNK_BYTES)?;
            }
        }
    }
}

/// Where the wanted cells are.
struct CsvColumns<'a> {
    header: &'a Header,
    text: Option<usize>,
    id: Option<usize>,
    /// The column of each wanted value, and whether it is metadata.
    values: Vec<(Option<usize>, bool)>,
}

impl<'a> CsvColumns<'a> {
    fn new(header: &'a Header, wanted: &WantedFields) -> Self {
        let text = header.column(&wanted.text).filter(|_| wanted.shape == Shape::Text);
        let values = wanted.values.iter().enumerate();
        let wants_all = header.is_all(wanted);
        let column = |at, path: &str| if wants_all { Some(at) } else { header.column(path) };
        let values = values.map(|(at, path)| (column(at, path), at >= wanted.metadata));
        Self { header, text, id: header.column(&wanted.id), values: values.collect() }
    }

    /// `None` for an empty row, and for a header that joining files has repeated.
    fn content(&self, record: &[u8], cells: &[Cell]) -> Option<Content> {
        let names = &self.header.names;
        let is_blank = |cell: &Cell| cell.is_empty() || cell.of(record).trim_ascii().is_empty();
        let is_name = |(name, cell): (&String, &Cell)| *cell.of(record) == *name.as_bytes();
        // A joined file may bring signs of its own before its first name.
        let is_first_name =
            || word(&String::from_utf8_lossy(&cells[0].of(record))) == word(&names[0]);
        let is_header = || {
            names.len() > 1
                && cells.len() >= names.len()
                && names.iter().zip(cells).skip(1).all(is_name)
                && is_first_name()
        };
        let is_one_text = names.len() == 1 && !cells[0].is_empty();
        if !is_one_text && (cells.iter().all(is_blank) || is_header()) {
            return None;
        }
        if cells.len() < names.len() || !cells[names.len()..].iter().all(is_blank) {
            let delimiter = char::from(self.header.dialect.delimiter);
            return Some(Content::Bad(format!(
                "it has {} cells where the header has {}; a cell that holds {delimiter:?} or a line \
                 end needs quotes around it",
                cells.len(),
                names.len()).into()));
        }
        Some(self.row(record, cells).map_or_else(Content::Bad, |row| row.checked(false)))
    }

    fn row(&self, record: &[u8], cells: &[Cell]) -> Result<Row, Fault> {
        let bytes =
            |column: usize| self.with_plain_line_ends(cells[column].of(record).into_owned());
        let value = |&(column, is_metadata): &(Option<usize>, bool)| {
            column.map(|column| Ok(as_json(utf8(&bytes(column))?, is_metadata))).transpose()
        };
        let id = self.id.map(bytes).filter(|id| !id.is_empty());
        Ok(Row {
            text: self.text.map(bytes).unwrap_or_default().into(),
            id: id.map(|id| String::from_utf8_lossy(&id).into()),
            values: self.values.iter().map(value).collect::<Result<_, String>>()?,
        })
    }

    fn with_plain_line_ends(&self, mut cell: Vec<u8>) -> Vec<u8> {
        if self.header.dialect.end == b'\r' && self.header.converted {
            cell.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        } else if self.header.converted && memchr(b'\r', &cell).is_some() {
            let mut plain = Vec::with_capacity(cell.len());
            let mut from = 0;
            for at in memmem::find_iter(&cell, b"\r\n") {
                plain.extend_from_slice(&cell[std::mem::replace(&mut from, at + 1)..at]);
            }
            plain.extend_from_slice(&cell[from..]);
            return plain;
        }
        cell
    }
}

/// A name without the signs around it.
fn word(name: &str) -> &str {
    name.trim_matches(|c: char| !c.is_alphanumeric())
}

fn as_json(cell: &str, is_metadata: bool) -> String {
    let word = cell.trim();
    match word {
        _ if !is_metadata => {}
        "" => return "null".into(),
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => return word.to_lowercase(),
        // Programs write an exponent with a sign or after a point, and 1234e56 is a hash or a code.
        _ if word.contains(['e', 'E']) && !word.contains(['.', '+', '-']) => {}
        _ if word.parse::<serde_json::Number>().is_ok() => return word.into(),
        _ => {}
    }
    serde_json::to_string(cell).unwrap_or_default()
}
