//! Where each document came from: a Parquet file beside each shard, with one row a document.

use std::{
    fmt,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytes::Bytes;
use parquet::{
    basic::{Compression, Encoding, LogicalType, Repetition, Type as Physical, ZstdLevel},
    column::{
        page::{Page, PageMetadata, PageReader},
        reader::{ColumnReader, ColumnReaderImpl, get_column_reader},
    },
    data_type::{ByteArray, ByteArrayType, DataType, Int64Type},
    errors::{ParquetError, Result},
    file::{
        properties::{EnabledStatistics, WriterProperties},
        reader::{FileReader, RowGroupReader, SerializedFileReader},
        writer::{SerializedFileWriter, SerializedRowGroupWriter},
    },
    schema::{parser::parse_message_type, types::Type},
};
use serde::{Serialize, Serializer, ser};
use serde_json::value::RawValue;

const SCHEMA: &str = "message provenance {
    required binary file (STRING);
    required int64 row;
    optional binary id (STRING);
}";
/// The group of columns that follows those, if any fields are kept.
const FIELDS: &str = "fields";
const GROUP_ROWS: usize = 1 << 14;
const GROUP_BYTES: usize = 4 << 20;

/// Where a document came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Origin {
    /// The input's path or URL.
    pub file: Arc<str>,
    /// Its line or row there, from 1.
    pub row: u64,
    /// The id that the input gave it.
    pub id: Option<String>,
    /// The fields that were kept with it: each one's name, and its value as JSON. One that is
    /// missing or null is left out.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_object")]
    pub fields: Vec<(Arc<str>, String)>,
}

impl Origin {
    /// An origin without an id or fields.
    pub fn new(file: impl Into<Arc<str>>, row: u64) -> Self {
        Self { file: file.into(), row, id: None, fields: Vec::new() }
    }

    /// The JSON of a kept field.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|(kept, _)| **kept == *name).map(|(_, value)| &**value)
    }
}

fn as_object<S: Serializer>(fields: &[(Arc<str>, String)], out: S) -> Result<S::Ok, S::Error> {
    let mut object = out.serialize_map(Some(fields.len()))?;
    for (name, value) in fields {
        let value: &RawValue = serde_json::from_str(value).map_err(ser::Error::custom)?;
        ser::SerializeMap::serialize_entry(&mut object, name, value)?;
    }
    ser::SerializeMap::end(object)
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.row)
    }
}

/// Makes the file's bytes, one row group at a time.
pub(crate) struct Encoder {
    parquet: SerializedFileWriter<Vec<u8>>,
    /// The last row's file, whose bytes the next rows share.
    file: ByteArray,
    files: Vec<ByteArray>,
    rows: Vec<i64>,
    ids: Texts,
    fields: Vec<(String, Texts)>,
    /// The size of the row group's ids and fields.
    bytes: usize,
}

/// A column of optional texts.
#[derive(Default)]
struct Texts {
    values: Vec<ByteArray>,
    present: Vec<i16>,
}

impl Texts {
    /// Adds a row, and gives its size.
    fn push(&mut self, text: Option<&str>) -> usize {
        self.present.push(text.is_some().into());
        self.values.extend(text.map(ByteArray::from));
        text.map_or(0, str::len)
    }

    fn write(&mut self, group: &mut SerializedRowGroupWriter<'_, Vec<u8>>) -> Result<()> {
        write_column::<ByteArrayType>(group, &mut self.values, Some(&self.present))?;
        self.present.clear();
        Ok(())
    }
}

fn schema(fields: &[String]) -> Result<Type> {
    let origin = parse_message_type(SCHEMA)?;
    if fields.is_empty() {
        return Ok(origin);
    }
    let column = |name: &String| {
        let column = Type::primitive_type_builder(name, Physical::BYTE_ARRAY);
        column.with_logical_type(Some(LogicalType::Json)).build().map(Arc::new)
    };
    let group = Type::group_type_builder(FIELDS)
        .with_repetition(Repetition::REQUIRED)
        .with_fields(fields.iter().map(column).collect::<Result<_>>()?);
    let columns = [origin.get_fields(), &[Arc::new(group.build()?)]].concat();
    Type::group_type_builder(origin.name()).with_fields(columns).build()
}

impl Encoder {
    pub(crate) fn new(fields: &[String]) -> Result<Self> {
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_statistics_enabled(EnabledStatistics::None)
            .set_dictionary_enabled(false)
            .set_column_dictionary_enabled("file".into(), true)
            .set_column_encoding("row".into(), Encoding::DELTA_BINARY_PACKED)
            .build();
        let schema = Arc::new(schema(fields)?);
        Ok(Self {
            parquet: SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties))?,
            file: "".into(),
            files: Vec::new(),
            rows: Vec::new(),
            ids: Texts::default(),
            fields: fields.iter().map(|name| (name.clone(), Texts::default())).collect(),
            bytes: 0,
        })
    }

    /// Adds a row, and says whether the row group is full.
    pub(crate) fn push(&mut self, origin: &Origin) -> bool {
        if self.file.data() != origin.file.as_bytes() {
            self.file = (*origin.file).into();
        }
        self.files.push(self.file.clone());
        self.rows.push(origin.row as i64);
        self.bytes += self.ids.push(origin.id.as_deref());
        for (name, column) in &mut self.fields {
            self.bytes += column.push(origin.field(name));
        }
        self.rows.len() == GROUP_ROWS || self.bytes >= GROUP_BYTES
    }

    /// Ends the row group, and gives the file's next bytes.
    pub(crate) fn flush(&mut self) -> Result<Bytes> {
        self.end_group()?;
        self.parquet.flush()?;
        Ok(std::mem::take(self.parquet.inner_mut()).into())
    }

    /// The file's last bytes.
    pub(crate) fn finish(mut self) -> Result<Bytes> {
        self.end_group()?;
        Ok(self.parquet.into_inner()?.into())
    }

    fn end_group(&mut self) -> Result<()> {
        if !self.rows.is_empty() {
            let mut group = self.parquet.next_row_group()?;
            write_column::<ByteArrayType>(&mut group, &mut self.files, None)?;
            write_column::<Int64Type>(&mut group, &mut self.rows, None)?;
            self.ids.write(&mut group)?;
            self.fields.iter_mut().try_for_each(|(_, column)| column.write(&mut group))?;
            group.close()?;
            self.bytes = 0;
        }
        Ok(())
    }
}

fn write_column<T: DataType>(
    group: &mut SerializedRowGroupWriter<'_, Vec<u8>>,
    values: &mut Vec<T::T>,
    present: Option<&[i16]>,
) -> Result<()> {
    let mut column = group.next_column()?.ok_or_else(|| failure("a column is missing"))?;
    column.typed::<T>().write_batch(values, present, None)?;
    values.clear();
    column.close()
}

/// Appends `rows` of a file to `origins`.
pub(crate) fn read(data: Bytes, rows: Range<u64>, origins: &mut Vec<Origin>) -> Result<()> {
    // The parquet crate meets some kinds of damage with a panic.
    let read = catch_unwind(AssertUnwindSafe(|| read_groups(data, rows, origins)));
    read.unwrap_or_else(|_| Err(failure("it cannot be decoded")))
}

fn read_groups(data: Bytes, rows: Range<u64>, origins: &mut Vec<Origin>) -> Result<()> {
    let reader = SerializedFileReader::new(data)?;
    let wanted = rows.end - rows.start;
    let mut start = 0_u64;
    let before = origins.len();
    for (number, group) in reader.metadata().row_groups().iter().enumerate() {
        let end = start.saturating_add(group.num_rows() as u64);
        let part = rows.start.saturating_sub(start)..rows.end.min(end).saturating_sub(start);
        start = end;
        if part.is_empty() {
            continue;
        }
        let group = reader.get_row_group(number)?;
        let files = read_column::<ByteArrayType>(&*group, 0, &part)?;
        let lines = read_column::<Int64Type>(&*group, 1, &part)?;
        let ids = read_column::<ByteArrayType>(&*group, 2, &part)?;
        let first = origins.len();
        for ((file, row), id) in files.iter().flatten().zip(lines.iter().flatten()).zip(ids) {
            let id = id.map(|id| id.as_utf8().map(String::from)).transpose()?;
            origins.push(Origin { id, ..Origin::new(file.as_utf8()?, *row as u64) });
        }
        for (number, column) in group.metadata().columns().iter().enumerate() {
            let [parent, name] = column.column_path().parts() else { continue };
            if parent != FIELDS {
                continue;
            }
            let name = Arc::<str>::from(&**name);
            let values = read_column::<ByteArrayType>(&*group, number, &part)?;
            for (origin, value) in origins[first..].iter_mut().zip(values) {
                if let Some(value) = value {
                    origin.fields.push((Arc::clone(&name), value.as_utf8()?.into()));
                }
            }
        }
    }
    if (origins.len() - before) as u64 != wanted {
        return Err(failure("it has fewer rows than its shard has documents"));
    }
    Ok(())
}

fn read_column<T: DataType>(
    group: &dyn RowGroupReader,
    column: usize,
    rows: &Range<u64>,
) -> Result<Vec<Option<T::T>>> {
    let missing = || failure("a column is missing or of another type");
    let mut reader: ColumnReaderImpl<T> =
        T::get_column_reader(checked_column(group, column)?).ok_or_else(missing)?;
    reader.skip_records(rows.start as usize)?;
    let mut present = Vec::new();
    let mut values = Vec::new();
    let count = (rows.end - rows.start) as usize;
    let (read, ..) = reader.read_records(count, Some(&mut present), None, &mut values)?;
    let mut values = values.into_iter();
    let value = |row| if present.get(row) == Some(&0) { None } else { values.next() };
    Ok((0..read).map(value).collect())
}

/// A reader of a Parquet column, which refuses a dictionary that claims more than it can hold.
fn checked_column(group: &dyn RowGroupReader, column: usize) -> Result<ColumnReader> {
    let found = group.metadata().columns().get(column);
    let kind = found.ok_or_else(|| failure("a column is missing"))?.column_descr_ptr();
    Ok(get_column_reader(kind, Box::new(Checked(group.get_column_page_reader(column)?))))
}

/// A column's pages. The parquet crate makes room for as many values as a dictionary claims.
struct Checked(Box<dyn PageReader>);

impl PageReader for Checked {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.0.get_next_page()? {
            Some(Page::DictionaryPage { buf, num_values, .. })
                if num_values as usize > buf.len() =>
            {
                Err(failure("a dictionary has more values than bytes"))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.0.skip_next_page()
    }
}

impl Iterator for Checked {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}

fn failure(what: &str) -> ParquetError {
    ParquetError::General(what.into())
}
