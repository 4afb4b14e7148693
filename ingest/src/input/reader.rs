//! Parts to chunks.

use std::{collections::VecDeque, sync::Arc};

use shardmill_shards::Dataset;
use shardmill_store::{Hash, Hasher, Result};

use super::{
    CHUNK_BYTES, Chunk, Content, Emit, Part, Records, Span, Stores, Unit, arrow, csv, dataset,
    lines, parquet, source::Source, unpack, wet,
};
use crate::{Format, Options, fields::WantedFields, options::Stream};

/// What a record costs besides its bytes, so that a chunk of empty records fills up too.
const RECORD_BYTES: usize = 128;
/// Reads of the next files start early, up to this many files and bytes. Readers that run at once
/// share the files, since each may hold a connection, and a process often has only 1,024 of those.
const FILES_AHEAD: usize = 128;
const BYTES_AHEAD: u64 = 8 << 20;

/// Reads on the calling thread. Several may run at once, each on its own parts.
pub(crate) struct Reader {
    wanted: WantedFields,
    /// The format that the user has given for all files, if any.
    format: Option<Format>,
    quotes: bool,
    stream: Option<Stream>,
    stores: Stores,
    files_ahead: usize,
    /// Where the last range of lines ended: the file, the byte, and the number of the next line.
    last: Option<(Arc<str>, u64, u64)>,
    /// The dataset that was read last, with its name and identity.
    dataset: Option<(Arc<str>, Hash, Arc<Dataset>)>,
}

/// What reading some parts has shown.
pub(crate) struct Read {
    /// The hash of all records, as they were read.
    pub hash: Hash,
    /// If the last part was a range of lines, the `row` of the range that follows it.
    pub next_row: Option<u64>,
}

impl Reader {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            wanted: options.wanted_fields(),
            format: options.format,
            quotes: !options.no_quotes,
            stream: options.stream.clone(),
            stores: Stores::new(options.storage_timeout),
            files_ahead: FILES_AHEAD,
            last: None,
            dataset: None,
        }
    }

    /// Limits its reads ahead to its share among this many `readers`.
    pub(crate) fn among(self, readers: usize) -> Self {
        Self { files_ahead: FILES_AHEAD.div_ceil(readers), ..self }
    }

    /// Reads other fields than the options name.
    pub(crate) fn wanting(self, wanted: WantedFields) -> Self {
        Self { wanted, ..self }
    }

    /// The names of a table's columns. A file that is no table, or is empty, has none.
    pub(crate) fn columns(&mut self, file: &Part) -> Result<Vec<String>> {
        match file.format {
            Format::Csv | Format::Tsv => csv::columns(&self.open(file)?, self.quotes),
            Format::Parquet => parquet::columns(&self.open(file)?),
            Format::Arrow => arrow::columns(&self.open(file)?),
            _ => Ok(Vec::new()),
        }
    }

    /// Cuts a file of more than `bytes` into parts of about that size, where its format allows.
    /// That takes one or two reads of such a file, and none of any other.
    pub(crate) fn divide(&mut self, file: &Part, bytes: u64) -> Result<Vec<Part>> {
        if let Some(dataset) = self.dataset(file)? {
            return Ok(dataset::divide(file, &dataset));
        }
        let spans = match file.format {
            _ if file.span != Span::Whole || file.size <= bytes => Vec::new(),
            Format::Parquet => parquet::divide(&self.open(file)?, bytes)?,
            Format::Json | Format::Jsonl | Format::Lines => {
                lines::divide(&self.open(file)?, bytes)?
            }
            _ => Vec::new(),
        };
        Ok(match spans.len() {
            0 | 1 => vec![file.clone()],
            _ => spans.into_iter().map(|span| Part { span, ..file.clone() }).collect(),
        })
    }

    /// Gives each range of lines its `row`, at the cost of reading those files once.
    pub(crate) fn number(&mut self, parts: &mut [Part]) -> Result<()> {
        for part in parts {
            if let Span::Lines { bytes, row: None } = part.span.clone() {
                let source = self.open(part)?;
                let row = Some(self.row_at(&source, lines::start_from(&source, bytes.start)?)?);
                part.span = Span::Lines { bytes, row };
            }
        }
        Ok(())
    }

    /// Gives `submit` each chunk, and the stored bytes of `parts` up to its end. The last chunk
    /// ends with the last part, and may be empty.
    pub(crate) fn read(
        &mut self,
        parts: &[Part],
        submit: &mut dyn FnMut(Chunk, u64) -> Result<()>,
    ) -> Result<Read> {
        let mut chunk = Chunk::default();
        let mut hasher = Hasher::default();
        let mut behind = 0;
        let mut parts = parts.iter();
        let mut opened = VecDeque::<Arc<Source>>::new();
        let mut ahead = 0;
        let mut next_row = None;
        loop {
            while opened.len() < self.files_ahead
                && (opened.len() < 2 || ahead < BYTES_AHEAD)
                && let Some(part) = parts.next()
            {
                let source = self.open(part)?;
                source.prefetch();
                opened.push_back(source);
                ahead += part.bytes();
            }
            let Some(source) = opened.pop_front() else { break };
            let part = &source.part;
            ahead -= part.bytes();
            let ours = part.is_stream() && self.stream.is_some();
            let emit: Emit = &mut |unit, row, content| {
                let unit = if ours && part.format == Format::Jsonl { Unit::Item } else { unit };
                chunk.bytes += weigh(&content, &mut hasher);
                chunk.records.push(Records { file: Arc::clone(&part.name), unit, row, content });
                // A block of lines is a little short of a chunk, as its last line is left to the
                // next.
                if chunk.bytes >= CHUNK_BYTES * 3 / 4 {
                    chunk.hash = hasher.finish();
                    submit(std::mem::take(&mut chunk), behind + source.progress())?;
                }
                Ok(())
            };
            match self.read_part(&source, emit) {
                Ok(row) => next_row = row,
                Err(error) => {
                    // A bad record before this point is the first fault, and so the one to report.
                    submit(chunk, behind)?;
                    return Err(error);
                }
            }
            behind += part.bytes();
        }
        submit(chunk, behind)?;
        Ok(Read { hash: hasher.finish(), next_row })
    }

    fn open(&mut self, part: &Part) -> Result<Arc<Source>> {
        Ok(match part.is_stream() {
            true => Source::stream(part.clone(), self.stream.clone()),
            false => Source::stored(part.clone(), self.stores.get(part.folder())?),
        })
    }

    /// `None` if `part` is of a file.
    fn dataset(&mut self, part: &Part) -> Result<Option<Arc<Dataset>>> {
        let Span::Shards { identity, .. } = part.span else { return Ok(None) };
        if self.dataset.as_ref().is_none_or(|last| (&last.0, last.1) != (&part.name, identity)) {
            let dataset = dataset::open(part, &mut self.stores)?;
            self.dataset = dataset.map(|it| (Arc::clone(&part.name), identity, Arc::new(it)));
        }
        Ok(self.dataset.as_ref().map(|(.., dataset)| Arc::clone(dataset)))
    }

    fn read_part(&mut self, source: &Arc<Source>, emit: Emit) -> Result<Option<u64>> {
        if let Some(dataset) = self.dataset(&source.part)? {
            return dataset::read(source, &dataset, emit).map(|()| None);
        }
        if let Span::Lines { bytes, row } = &source.part.span {
            let start = lines::start_from(source, bytes.start)?;
            let end = lines::start_from(source, bytes.end)?;
            let row = row.map_or_else(|| self.row_at(source, start), Ok)?;
            let next = lines::read_range(source, start..end, row, emit)?;
            self.last = Some((Arc::clone(&source.part.name), end, next));
            return Ok(Some(next));
        }
        let _room = unpack::wait_for_room(source)?;
        match source.part.format {
            Format::Json | Format::Jsonl | Format::Lines => lines::read(source, emit),
            Format::Text => lines::read_whole(source, self.format, emit),
            Format::Csv | Format::Tsv => csv::read(source, &self.wanted, self.quotes, emit),
            Format::Parquet => parquet::read(source, &self.wanted, emit),
            Format::Wet => wet::read(source, &self.wanted, emit),
            Format::Arrow => arrow::read(source, &self.wanted, emit),
        }?;
        Ok(None)
    }

    /// The number of the line that starts at `byte`.
    fn row_at(&mut self, source: &Arc<Source>, byte: u64) -> Result<u64> {
        let name = &source.part.name;
        let known = self.last.take().filter(|(file, at, _)| file == name && *at <= byte);
        let (from, row) = known.map_or((0, 1), |(_, at, row)| (at, row));
        let row = row + lines::count(source, from..byte)?;
        self.last = Some((Arc::clone(name), byte, row));
        Ok(row)
    }
}

/// Hashes some records, and says how much of a chunk they fill.
fn weigh(content: &Content, hasher: &mut Hasher) -> usize {
    let (data, records): (&[u8], _) = match content {
        Content::Lines(data) | Content::JsonLines(data) => {
            (data, memchr::memchr_iter(b'\n', data).count())
        }
        Content::File { data, .. } | Content::Json(data, _) => (data, 1),
        Content::Row(row) => (&row.text, 1),
        Content::Bad(_) => (&[], 1),
        Content::Stored(stored) => {
            hasher.update(&stored.identity.0.to_le_bytes());
            let batch = &stored.batch;
            let ids = batch.tokens() as usize * stored.dataset.manifest().token_width;
            let fields = batch.iter().flat_map(|document| &document.origin.fields);
            let fields: usize = fields.map(|(_, value)| value.len()).sum();
            return ids + fields + RECORD_BYTES * batch.documents() as usize;
        }
    };
    hasher.update(&(data.len() as u64).to_le_bytes());
    hasher.update(data);
    let mut bytes = data.len() + RECORD_BYTES * records.max(1);
    if let Content::Row(row) = content {
        let id = row.id.as_deref().unwrap_or_default();
        hasher.update(id.as_bytes());
        bytes += id.len();
        for value in &row.values {
            let value = value.as_deref().unwrap_or_default();
            hasher.update(&[0]);
            hasher.update(value.as_bytes());
            bytes += value.len();
        }
    }
    bytes
}
