//! Finding the inputs, and cutting them into jobs of whole records.

mod find;
mod parquet;
mod source;
mod text;

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use shardmill_store::{Hash, Hasher, Result, Store};

pub(crate) use self::find::{find, split};
use self::source::Source;
use crate::{Format, Options};

/// Large enough to hide the cost of handing a job over, and small enough for a core's cache.
pub(crate) const JOB_BYTES: usize = 1 << 19;
/// What a record costs besides its bytes, so that a job of empty records fills up too.
const RECORD_BYTES: usize = 128;
/// The longest record. The longest novels take about a sixth of it.
const MAX_RECORD_BYTES: usize = 64 << 20;
/// Reads of the next files start early, up to this many files and bytes.
const FILES_AHEAD: usize = 32;
const BYTES_AHEAD: u64 = 8 << 20;
const FIELDS_SHOWN: usize = 40;

/// A file to read.
pub(crate) struct Input {
    /// As the user would write it.
    pub name: Arc<str>,
    pub size: u64,
    format: Format,
    store: Arc<dyn Store>,
    path: String,
}

/// Records for one thread to tokenize.
#[derive(Default)]
pub(crate) struct Job {
    pub pieces: Vec<Piece>,
    pub bytes: usize,
}

/// Consecutive records of one file.
pub(crate) struct Piece {
    pub file: Arc<str>,
    pub format: Format,
    /// Of the first, from 1.
    pub row: u64,
    pub content: Content,
}

pub(crate) enum Content {
    /// Whole lines.
    Lines(Vec<u8>),
    /// All of a text file.
    File(Vec<u8>),
    /// The text and the id of a table's row.
    Cell(Bytes, Option<String>),
    /// What is wrong with a record.
    Bad(String),
}

/// Takes a file's next records and the row of the first.
type Emit<'a> = &'a mut dyn FnMut(u64, Content) -> Result<()>;

/// Gives `submit` each job and the bytes of input up to its end. Returns the hash of all records.
pub(crate) fn read(
    inputs: Vec<Input>,
    options: &Options,
    submit: &mut dyn FnMut(Job, u64) -> Result<()>,
) -> Result<Hash> {
    let (mut job, mut hasher, mut behind) = (Job::default(), Hasher::default(), 0);
    let (mut inputs, mut opened) = (inputs.into_iter(), VecDeque::<Arc<Source>>::new());
    loop {
        while opened.len() < FILES_AHEAD
            && opened.iter().skip(1).map(|source| source.input.size).sum::<u64>() < BYTES_AHEAD
            && let Some(input) = inputs.next()
        {
            opened.push_back(Source::open(input));
        }
        let Some(source) = opened.pop_front() else { break };
        let Input { name, format, size, .. } = &source.input;
        let emit: Emit = &mut |row, content| {
            let (data, id): (&[u8], _) = match &content {
                Content::Lines(data) | Content::File(data) => (data, &None),
                Content::Cell(data, id) => (data, id),
                Content::Bad(_) => (&[], &None),
            };
            let id = id.as_deref().unwrap_or_default().as_bytes();
            hasher.update(&(data.len() as u64).to_le_bytes());
            hasher.update(data);
            hasher.update(id);
            let lines = match content {
                Content::Lines(_) => memchr::memchr_iter(b'\n', data).count(),
                _ => 0,
            };
            job.bytes += data.len() + id.len() + RECORD_BYTES * lines.max(1);
            job.pieces.push(Piece { file: Arc::clone(name), format: *format, row, content });
            // A piece of lines is a little short of a job, as its last line is left to the next.
            if job.bytes >= JOB_BYTES * 3 / 4 {
                submit(std::mem::take(&mut job), behind + source.position())?;
            }
            Ok(())
        };
        let result = match format {
            Format::Jsonl | Format::Lines => text::read_lines(&source, emit),
            Format::Text => text::read_whole(&source, emit),
            Format::Parquet => parquet::read(&source, options, emit),
        };
        if let Err(error) = result {
            // A bad record before this point is the first fault, and so the one to report.
            submit(job, behind)?;
            return Err(error);
        }
        behind += size;
    }
    submit(job, behind)?;
    Ok(hasher.finish())
}

/// The fault of a record that is over the limit.
fn too_large(remedy: &str) -> Content {
    Content::Bad(format!("a record may have up to {} MiB; {remedy}", MAX_RECORD_BYTES >> 20))
}

/// Says that the text's field or column is missing, and which ones there are.
pub(crate) fn no_such_field<'a>(
    noun: &str,
    wanted: &str,
    found: impl ExactSizeIterator<Item = &'a str>,
) -> String {
    let more = if found.len() > FIELDS_SHOWN { " and more" } else { "" };
    let quote = |name: &str| format!("{:?}", name.chars().take(80).collect::<String>());
    match found.take(FIELDS_SHOWN).map(quote).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => format!("it has no {noun} {wanted:?}, nor any other"),
        names => {
            format!("it has no {noun} {wanted:?}, only {names}{more}; choose one with --text-field")
        }
    }
}
