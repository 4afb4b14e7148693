//! The wanted columns of a Parquet file.
//!
//! A text or an id with one value a row is read a page at a time, without a copy, and so that a
//! byte that is not UTF-8 costs one row. All else goes through Arrow.

mod blocks;
mod header;
mod pages;
mod strings;

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader},
        parquet_to_arrow_field_levels,
    },
    basic::{ConvertedType, Type},
    column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader},
    data_type::{ByteArray, DataType},
    errors::{ParquetError, Result as Parsed},
    file::reader::{ChunkReader, FileReader, Length, SerializedFileReader},
    schema::types::SchemaDescriptor,
};
use shardmill_store::{Error, Result};

use self::pages::{Group, Seen};
use super::{
    Content, Emit, Row, Span, Unit,
    cells::{self, Columns},
    oversized,
    source::{Cursor, Source},
};
use crate::{
    fault::Fault,
    fields::{self, Shape, WantedFields},
};

/// Few, since each may be a book.
const ROWS_AT_ONCE: usize = 16;
/// Rows that are larger than this on average are read one by one, as any may be near the limit.
const LARGE_ROW_BYTES: i64 = 16 << 10;

pub(crate) struct File(pub Arc<Source>);

impl Length for File {
    fn len(&self) -> u64 {
        self.0.part.size
    }
}

impl ChunkReader for File {
    type T = Cursor;

    fn get_read(&self, start: u64) -> Parsed<Cursor> {
        Ok(self.0.range(start..u64::MAX))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Parsed<Bytes> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("a page lies past the file's end".into()));
        }
        Ok(self.0.range(start..u64::MAX).bytes(length)?)
    }
}

fn unreadable(source: &Source, cause: impl std::fmt::Display) -> Error {
    source.failed(format!("it is not a whole Parquet file ({cause}); fetch it again"))
}

fn open(source: &Arc<Source>) -> Result<SerializedFileReader<File>> {
    if source.part.is_stream() {
        return Err(source.failed("Parquet is read from its end, so save it in a file first"));
    }
    SerializedFileReader::new(File(Arc::clone(source))).map_err(|error| unreadable(source, error))
}

pub(super) fn columns(source: &Arc<Source>) -> Result<Vec<String>> {
    let file = cells::guarded(|| open(source), |cause| unreadable(source, cause))?;
    let columns = file.metadata().file_metadata().schema().get_fields();
    Ok(columns.iter().map(|column| column.name().into()).collect())
}

/// Runs of row groups of about `bytes`.
pub(super) fn divide(source: &Arc<Source>, bytes: u64) -> Result<Vec<Span>> {
    let file = cells::guarded(|| open(source), |cause| unreadable(source, cause))?;
    let groups = file.metadata().row_groups();
    let mut spans = Vec::new();
    let mut first = 0;
    let mut held = 0;
    let mut left = source.part.size;
    for (group, end) in groups.iter().zip(1..) {
        held = left.min(held + group.compressed_size().max(0) as u64);
        if held >= bytes || end == groups.len() {
            let bytes = if end == groups.len() { left } else { held };
            spans.push(Span::Groups { groups: first..end, bytes });
            (first, held, left) = (end, 0, left - bytes);
        }
    }
    Ok(spans)
}

pub(super) fn read(source: &Arc<Source>, wanted: &WantedFields, emit: Emit) -> Result<()> {
    cells::guarded(|| read_rows(source, wanted, emit), |cause| unreadable(source, cause))
}

fn read_rows(source: &Arc<Source>, wanted: &WantedFields, emit: Emit) -> Result<()> {
    let file = open(source)?;
    let schema = file.metadata().file_metadata().schema_descr();
    let Leaves { text, id, others } = Leaves::of(schema, wanted).map_err(|f| source.failed(f))?;
    source.expect_cursors(others.len() + 2);
    let groups = match &source.part.span {
        Span::Groups { groups, .. } => groups.clone(),
        _ => 0..file.num_row_groups(),
    };
    if groups.end > file.num_row_groups() {
        return Err(source.failed("it has changed since the ingest began"));
    }
    let levels = (!others.is_empty()).then(|| {
        // Only the writer's Arrow schema makes the reader mark a field as JSON.
        let has_json = others.iter().any(|leaf| is_json(schema, *leaf));
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(!has_json);
        let arrow = ArrowReaderMetadata::try_new(Arc::new(file.metadata().clone()), options)?;
        let mask = ProjectionMask::leaves(schema, others.iter().copied());
        parquet_to_arrow_field_levels(schema, mask, has_json.then(|| arrow.schema().fields()))
    });
    let levels = levels.transpose().map_err(|error| unreadable(source, error))?;
    let seen = Arc::new(Seen::default());
    let failed_at = |row: u64, error: &dyn std::fmt::Display| match seen.out_of_memory.load(Relaxed)
    {
        true => oversized::out_of_memory(source, row, "page"),
        false => unreadable(source, error),
    };
    let before = file.metadata().row_groups()[..groups.start].iter();
    let mut number: u64 = before.map(|group| group.num_rows() as u64).sum();
    for at in groups {
        let failed = |error: ParquetError| unreadable(source, error);
        let group = Group {
            source,
            file: file.metadata(),
            group: file.metadata().row_group(at),
            seen: &seen,
        };
        let column = |leaf| {
            let column = schema.column(leaf);
            let defined = column.max_def_level();
            Ok((get_column_reader(column, group.pages(leaf)?), defined))
        };
        let mut texts = text.map(column).transpose().map_err(failed)?;
        let mut ids = id.map(column).transpose().map_err(failed)?;
        let leaves = text.iter().chain(&others).map(|leaf| group.group.column(*leaf));
        let bytes = leaves.fold(0, |sum, leaf| leaf.uncompressed_size().saturating_add(sum));
        let is_large = bytes / group.group.num_rows().max(1) > LARGE_ROW_BYTES;
        let at_once = if is_large { 1 } else { ROWS_AT_ONCE };
        let batches = levels.as_ref().map(|levels| {
            ParquetRecordBatchReader::try_new_with_row_groups(levels, &group, at_once, None)
        });
        let mut batches = batches.transpose().map_err(failed)?;
        let mut left = group.group.num_rows() as usize;
        while left > 0 {
            let rows = left.min(at_once);
            let first = number + 1;
            let failed = |error: ParquetError| failed_at(first, &error);
            let columns = match batches.as_mut().map(Iterator::next) {
                None => Columns::default(),
                Some(Some(Ok(batch))) if batch.num_rows() == rows => Columns::of(&batch, wanted),
                Some(Some(Err(error))) => return Err(failed_at(first, &error)),
                Some(_) => return Err(unreadable(source, "its columns differ in length")),
            };
            let ids = ids.as_mut().map(|(ids, defined)| next_ids(ids, *defined, rows));
            let mut ids = ids.transpose().map_err(failed)?.map(Vec::into_iter);
            let mut texts = match &mut texts {
                Some((ColumnReader::ByteArrayColumnReader(texts), defined)) => {
                    let own = |text| Bytes::from_owner(Owned(text));
                    Some(next(texts, *defined, rows, own).map_err(failed)?.into_iter())
                }
                Some(_) => {
                    return Err(unreadable(source, "its columns are not those of its schema"));
                }
                None => None,
            };
            for row in 0..rows {
                let text = match &mut texts {
                    Some(texts) => texts.next().flatten().ok_or_else(|| cells::null(&wanted.text)),
                    None => columns.text(row, wanted),
                };
                let id = ids.as_mut().map_or_else(|| columns.id(row), |ids| ids.next().flatten());
                let row = text.map(|text| Row { text, id, values: columns.values(row) });
                number += 1;
                let checked = |row: Row| row.checked(seen.large_page.load(Relaxed));
                emit(Unit::Row, number, row.map_or_else(Content::Bad, checked))?;
            }
            left -= rows;
        }
    }
    Ok(())
}

/// The batches of some columns of one row group, with the same care for large pages as an ingest.
pub(crate) fn batches(
    source: &Arc<Source>,
    file: &ArrowReaderMetadata,
    (group, columns): (usize, ProjectionMask),
    rows: usize,
) -> Parsed<ParquetRecordBatchReader> {
    let hint = Some(file.schema().fields());
    let levels = parquet_to_arrow_field_levels(file.parquet_schema(), columns, hint)?;
    let file = file.metadata();
    let seen = &Arc::default();
    let group = Group { source, file, group: file.row_group(group), seen };
    ParquetRecordBatchReader::try_new_with_row_groups(&levels, &group, rows, None)
}

/// The columns to read, by their numbers.
struct Leaves {
    text: Option<usize>,
    id: Option<usize>,
    others: Vec<usize>,
}

impl Leaves {
    fn of(schema: &SchemaDescriptor, wanted: &WantedFields) -> Result<Self, Fault> {
        for field in wanted.required() {
            if below(schema, field.0).is_none() {
                let mut names: Vec<_> = schema
                    .columns()
                    .iter()
                    .map(|leaf| {
                        let parts = leaf.path().parts();
                        if leaf.max_rep_level() == 0 { parts.join(".") } else { parts[0].clone() }
                    })
                    .collect();
                names.dedup();
                return Err(fields::missing("column", field, names));
            }
        }
        let mut others = Vec::new();
        let mut flat = |path: &str| {
            let (leaves, is_flat) = below(schema, path)?;
            others.extend(leaves.clone().filter(|_| !is_flat));
            is_flat.then_some(leaves.start)
        };
        let text = (wanted.shape == Shape::Text).then(|| flat(&wanted.text)).flatten();
        let id = flat(&wanted.id);
        if let Some(text) = text.map(|leaf| schema.column(leaf))
            && (text.physical_type() != Type::BYTE_ARRAY
                || text.converted_type() == ConvertedType::DECIMAL)
        {
            return Err(cells::not_text(&wanted.text));
        }
        others
            .extend(wanted.values.iter().filter_map(|path| below(schema, path)).flat_map(|b| b.0));
        Ok(Self { text, id, others })
    }
}

/// The columns that hold what is at `path`, and whether that is one column with one value a row.
fn below(schema: &SchemaDescriptor, path: &str) -> Option<(Range<usize>, bool)> {
    let mut node = schema.root_schema();
    let mut rest = Some(path);
    let mut names = Vec::new();
    let is_struct = |node: &parquet::schema::types::Type| {
        node.is_group() && node.get_basic_info().converted_type() == ConvertedType::NONE
    };
    while let Some(path) = rest.filter(|_| is_struct(node)) {
        let (at, tail) = fields::choose(node.get_fields().iter().map(|field| field.name()), path)?;
        (node, rest) = (&node.get_fields()[at], tail);
        names.push(node.name().to_string());
    }
    let within = |leaf: &usize| schema.column(*leaf).path().parts().starts_with(&names);
    let first = (0..schema.num_columns()).find(within)?;
    let count = (first..schema.num_columns()).take_while(within).count();
    let is_flat = node.is_primitive() && schema.column(first).max_rep_level() == 0;
    let found = !is_flat || rest.is_none() || is_json(schema, first);
    found.then_some((first..first + count, is_flat && rest.is_none()))
}

fn is_json(schema: &SchemaDescriptor, leaf: usize) -> bool {
    schema.column(leaf).converted_type() == ConvertedType::JSON
}

struct Owned(ByteArray);

impl AsRef<[u8]> for Owned {
    fn as_ref(&self) -> &[u8] {
        self.0.data()
    }
}

fn next_ids(column: &mut ColumnReader, defined: i16, rows: usize) -> Parsed<Vec<Option<String>>> {
    match column {
        ColumnReader::ByteArrayColumnReader(ids) => {
            next(ids, defined, rows, |id| String::from_utf8_lossy(id.data()).into())
        }
        ColumnReader::Int32ColumnReader(ids) => next(ids, defined, rows, |id| id.to_string()),
        ColumnReader::Int64ColumnReader(ids) => next(ids, defined, rows, |id| id.to_string()),
        _ => Ok(Vec::new()),
    }
}

fn next<T: DataType, V>(
    column: &mut ColumnReaderImpl<T>,
    defined: i16,
    rows: usize,
    convert: impl Fn(T::T) -> V,
) -> Parsed<Vec<Option<V>>> {
    let mut present = Vec::new();
    let mut values = Vec::new();
    if column.read_records(rows, Some(&mut present), None, &mut values)?.0 != rows {
        return Err(ParquetError::EOF("a column has fewer rows than its row group".into()));
    }
    let mut values = values.into_iter().map(convert);
    let is_null = |row| present.get(row).is_some_and(|level| *level < defined);
    let value = |row| if is_null(row) { None } else { values.next() };
    Ok((0..rows).map(value).collect())
}
