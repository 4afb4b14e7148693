//! The text and id columns of a Parquet file, a page at a time.

use std::{
    io::Read,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytes::Bytes;
use parquet::{
    basic::{ConvertedType, Type},
    column::reader::{ColumnReader, ColumnReaderImpl},
    data_type::{ByteArray, DataType},
    errors::{ParquetError, Result as Parsed},
    file::reader::{ChunkReader, FileReader, Length, SerializedFileReader},
    schema::types::SchemaDescriptor,
};
use shardmill_store::{Error, Result};

use super::{
    Content, Emit, MAX_RECORD_BYTES, no_such_field,
    source::{Reader, Source},
    too_large,
};
use crate::Options;

/// Few, since each may be a book.
const ROWS_AT_ONCE: usize = 16;

struct File(Arc<Source>);

impl Length for File {
    fn len(&self) -> u64 {
        self.0.input.size
    }
}

impl ChunkReader for File {
    type T = Reader;

    fn get_read(&self, start: u64) -> Parsed<Reader> {
        Ok(self.0.reader(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Parsed<Bytes> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("a page lies past the file's end".into()));
        }
        let mut data = vec![0; length];
        self.0.reader(start).read_exact(&mut data)?;
        Ok(data.into())
    }
}

pub(super) fn read(source: &Arc<Source>, options: &Options, emit: Emit) -> Result<()> {
    // The parquet crate meets some kinds of damage with a panic.
    catch_unwind(AssertUnwindSafe(|| read_rows(source, options, emit)))
        .unwrap_or_else(|_| Err(unreadable(source, "a page cannot be decoded")))
}

fn unreadable(source: &Source, cause: impl std::fmt::Display) -> Error {
    source.failed(format!("it is not a whole Parquet file ({cause}); fetch it again"))
}

fn read_rows(source: &Arc<Source>, options: &Options, emit: Emit) -> Result<()> {
    let failed = |error: ParquetError| unreadable(source, error);
    let file = SerializedFileReader::new(File(Arc::clone(source))).map_err(failed)?;
    let (schema, field) = (file.metadata().file_metadata().schema_descr(), &options.text_field);
    let mut names = schema.root_schema().get_fields().iter().map(|field| field.name());
    let is_text = |column: &usize| {
        let column = schema.column(*column);
        column.physical_type() == Type::BYTE_ARRAY
            && column.converted_type() != ConvertedType::DECIMAL
    };
    let Some(text_column) = flat_column(schema, field).filter(is_text) else {
        let missing = no_such_field("column", field, names.clone());
        return Err(source.failed(match names.any(|name| name == field) {
            true => format!("its column {field:?} is not text; choose one with --text-field"),
            false => missing,
        }));
    };
    let id_column = flat_column(schema, &options.id_field);
    let mut row = 0;
    for number in 0..file.num_row_groups() {
        let group = file.get_row_group(number).map_err(failed)?;
        let ColumnReader::ByteArrayColumnReader(mut texts) =
            group.get_column_reader(text_column).map_err(failed)?
        else {
            return Err(unreadable(source, "its columns are not those of its schema"));
        };
        let ids = id_column.map(|column| group.get_column_reader(column)).transpose();
        let mut ids = ids.map_err(failed)?;
        let mut left = group.metadata().num_rows() as usize;
        while left > 0 {
            let rows = left.min(ROWS_AT_ONCE);
            let mut ids = next_ids(&mut ids, rows).map_err(failed)?.into_iter();
            for text in next(&mut texts, rows, |text| text).map_err(failed)? {
                let id = ids.next().flatten();
                row += 1;
                let content = match text {
                    None => Content::Bad(format!("its column {field:?} is null, not text")),
                    Some(text) if text.len() > MAX_RECORD_BYTES => too_large("split this one"),
                    Some(text) => Content::Cell(Bytes::from_owner(Owned(text)), id),
                };
                emit(row, content)?;
            }
            left -= rows;
        }
    }
    Ok(())
}

struct Owned(ByteArray);

impl AsRef<[u8]> for Owned {
    fn as_ref(&self) -> &[u8] {
        self.0.data()
    }
}

/// The top-level column of this name, if it has one value a row.
fn flat_column(schema: &SchemaDescriptor, name: &str) -> Option<usize> {
    schema.columns().iter().position(|c| c.path().parts() == [name] && c.max_rep_level() == 0)
}

fn next_ids(column: &mut Option<ColumnReader>, rows: usize) -> Parsed<Vec<Option<String>>> {
    match column {
        Some(ColumnReader::ByteArrayColumnReader(ids)) => {
            next(ids, rows, |id| String::from_utf8_lossy(id.data()).into())
        }
        Some(ColumnReader::Int32ColumnReader(ids)) => next(ids, rows, |id| id.to_string()),
        Some(ColumnReader::Int64ColumnReader(ids)) => next(ids, rows, |id| id.to_string()),
        _ => Ok(Vec::new()),
    }
}

fn next<T: DataType, V>(
    column: &mut ColumnReaderImpl<T>,
    rows: usize,
    convert: impl Fn(T::T) -> V,
) -> Parsed<Vec<Option<V>>> {
    let (mut present, mut values) = (Vec::new(), Vec::new());
    if column.read_records(rows, Some(&mut present), None, &mut values)?.0 != rows {
        return Err(ParquetError::EOF("a column has fewer rows than its row group".into()));
    }
    let mut values = values.into_iter().map(convert);
    let value = |row| if present.get(row) == Some(&0) { None } else { values.next() };
    Ok((0..rows).map(value).collect())
}
