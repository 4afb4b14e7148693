//! Files of text: in blocks of whole lines, or all at once.

use std::{io::BufRead, ops::Range, sync::Arc};

use shardmill_store::Result;

use super::{
    CHUNK_BYTES, Content, Emit, MAX_RECORD_BYTES, Span, Unit, json_items,
    source::Source,
    too_large,
    unpack::{self, TextReader},
    wet,
};
use crate::{Format, fault::Fault};

/// Read at once in search of a line's end.
const PEEK_BYTES: u64 = 64 << 10;

/// In a whole file without one line feed, carriage returns end the lines, as old Macs save them.
fn convert_bare_returns(file: &mut [u8]) {
    if memchr::memchr(b'\n', file).is_none() {
        file.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
}

pub(super) fn read_whole(source: &Arc<Source>, given: Option<Format>, emit: Emit) -> Result<()> {
    let mut data = Vec::with_capacity(MAX_RECORD_BYTES.min(source.part.size as usize));
    let ended = unpack::text(source)?.append(&mut data, MAX_RECORD_BYTES + 1)?;
    if given.is_none() && wet::starts_record(&data) {
        let cause = "its name says text, but it starts like a WET or WARC file";
        return Err(
            source.failed(Fault::new(cause, "say which with {format=wet} or {format=text}"))
        );
    } else if !ended {
        let remedy = "split this file, or give {format=lines} or {format=jsonl}";
        return emit(Unit::File, 1, too_large(remedy));
    }
    convert_bare_returns(&mut data);
    emit(Unit::File, 1, Content::File { data, format_is_given: given.is_some() })
}

pub(super) fn read(source: &Arc<Source>, emit: Emit) -> Result<()> {
    let mut text = unpack::text(source)?;
    let mut data = Vec::with_capacity(CHUNK_BYTES.min(source.part.size as usize));
    let ended = text.append(&mut data, CHUNK_BYTES)?;
    match source.part.format == Format::Json && json_items::are_not_lines(&data) {
        true => json_items::read(text, data, ended, emit),
        false => cut(text, data, ended, 1, emit).map(drop),
    }
}

/// Reads whole lines of a plain file, the first of which is `row`. Returns the next one's number.
pub(super) fn read_range(
    source: &Arc<Source>,
    bytes: Range<u64>,
    row: u64,
    emit: Emit,
) -> Result<u64> {
    cut(unpack::text_range(source, bytes), Vec::new(), false, row, emit)
}

/// `data` is what has been read of `text`.
fn cut(
    mut text: TextReader,
    mut data: Vec<u8>,
    mut ended: bool,
    mut row: u64,
    emit: Emit,
) -> Result<u64> {
    let is_json = text.source.part.format != Format::Lines;
    let content = if is_json { Content::JsonLines } else { Content::Lines };
    // `data` starts with line `row`, unless that is being dropped. Before `old` it has no line end.
    let mut old = 0;
    let mut dropping = false;
    loop {
        let first_end = memchr::memchr(b'\n', &data[old..]).map(|at| old + at);
        if !dropping && first_end.unwrap_or(data.len()) > MAX_RECORD_BYTES {
            let remedy = "each line must hold one document, and end in LF or CRLF";
            emit(Unit::Line, row, too_large(remedy))?;
            dropping = true;
        }
        if dropping {
            data = first_end.map_or_else(Vec::new, |end| data[end + 1..].to_vec());
            (old, dropping) = (0, first_end.is_none());
            row += u64::from(!dropping);
        }
        let lines = memchr::memchr_iter(b'\n', &data[old..]).count() as u64;
        if ended {
            if row == 1 {
                convert_bare_returns(&mut data);
            }
            data.shrink_to_fit();
            if !data.is_empty() {
                emit(Unit::Line, row, content(data))?;
            }
            return Ok(row + lines);
        }
        if let Some(last_end) = memchr::memrchr(b'\n', &data[old..]) {
            let next = data.split_off(old + last_end + 1);
            emit(Unit::Line, row, content(std::mem::replace(&mut data, next)))?;
            row += lines;
        }
        old = data.len();
        data.reserve(CHUNK_BYTES);
        ended = text.append(&mut data, CHUNK_BYTES)?;
    }
}

/// Equal ranges of up to `bytes`, or none if the file can only be read from its start.
pub(super) fn divide(source: &Arc<Source>, bytes: u64) -> Result<Vec<Span>> {
    let (size, start) = (source.part.size, source.peek(0..CHUNK_BYTES as u64)?);
    let Some(text) = unpack::stored_as_is(&start) else { return Ok(Vec::new()) };
    let may_be_macs = text.contains(&b'\r') && !text.contains(&b'\n');
    let is_array = source.part.format == Format::Json && json_items::are_not_lines(text);
    if may_be_macs || is_array {
        return Ok(Vec::new());
    }
    let step = size.div_ceil(size.div_ceil(bytes.max(1)));
    let span = |at| Span::Lines { bytes: at..size.min(at + step), row: (at == 0).then_some(1) };
    Ok((0..size).step_by(step as usize).map(span).collect())
}

/// Where the first line starts that does not start before `byte`.
pub(super) fn start_from(source: &Source, byte: u64) -> Result<u64> {
    let size = source.part.size;
    if byte == 0 || byte >= size {
        return Ok(byte.min(size));
    }
    for at in (byte - 1..size).step_by(PEEK_BYTES as usize) {
        if let Some(end) = memchr::memchr(b'\n', &source.peek(at..at + PEEK_BYTES)?) {
            return Ok(at + end as u64 + 1);
        }
    }
    Ok(size)
}

/// The line ends within `bytes`.
pub(super) fn count(source: &Arc<Source>, bytes: Range<u64>) -> Result<u64> {
    let mut cursor = source.range(bytes);
    let mut ends = 0;
    loop {
        let data = cursor.fill_buf().map_err(|error| source.failed(error.to_string()))?;
        let length = data.len();
        if length == 0 {
            return Ok(ends);
        }
        ends += memchr::memchr_iter(b'\n', data).count() as u64;
        cursor.consume(length);
    }
}
