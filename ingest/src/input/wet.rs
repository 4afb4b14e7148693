//! Common Crawl's WET files: WARC files (ISO 28500) whose `conversion` records hold pages' text.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use serde_json::Value;
use shardmill_store::{Result, text_reader};

use super::{Content, Emit, Row, Unit, oversized, source::Source, too_large, unpack};
use crate::{
    fault::Fault,
    fields::{Shape, WantedFields, choose},
};

/// The most that one record's headers may take. A URL is the only long one.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const LANGUAGES: &str = "WARC-Identified-Content-Language";
/// The short names of fields, each with its header. Any header can also be named in full.
const FIELDS: [(&str, &str); 5] = [
    ("id", "WARC-Record-ID"),
    ("url", "WARC-Target-URI"),
    ("date", "WARC-Date"),
    ("language", LANGUAGES),
    ("languages", LANGUAGES),
];

/// Whether these bytes start with the first line of a record.
pub(super) fn starts_record(data: &[u8]) -> bool {
    matches!(data.strip_prefix(b"WARC/1."), Some([b'0'..=b'9', b'\r' | b'\n', ..]))
}

pub(super) fn read(source: &Arc<Source>, wanted: &WantedFields, emit: Emit) -> Result<()> {
    if wanted.shape != Shape::Text {
        return Err(source.failed("a WET file holds no conversations"));
    }
    if !matches!(choose(["text"].iter(), &wanted.text), Some((_, None))) {
        let others = FIELDS.map(|(name, _)| name).join(", ");
        let cause = format!("a WET record has its text in \"text\", and may also have {others}");
        return Err(source.failed(Fault::new(cause, "leave out {text_field}")));
    }
    let mut file = BufReader::with_capacity(BUFFER_BYTES, text_reader(unpack::bytes(source)?));
    let mut documents = 0;
    loop {
        match next_document(&mut file, wanted) {
            Ok(None) => return Ok(()),
            Ok(Some(content)) => {
                documents += 1;
                emit(Unit::Item, documents, content)?;
            }
            Err(Failure::Io(error)) => return Err(unpack::unreadable(source, &error)),
            Err(Failure::Invalid(fault)) if documents == 0 => return Err(source.failed(fault)),
            Err(Failure::Invalid(fault)) => {
                let placed = |cause| format!("after item {documents}: {cause}");
                return Err(source.failed(fault.map_cause(placed)));
            }
        }
    }
}

/// Why the rest of a file cannot be read.
enum Failure {
    Io(io::Error),
    Invalid(Fault),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

fn invalid(cause: &str, hint: &str) -> Failure {
    Failure::Invalid(Fault::new(cause, hint))
}

fn cut_short() -> Failure {
    invalid("it is cut short within a record", "fetch it again")
}

fn next_document(
    file: &mut impl BufRead,
    wanted: &WantedFields,
) -> Result<Option<Content>, Failure> {
    while let Some(headers) = Headers::read(file)? {
        let length = headers.get("Content-Length").and_then(|length| length.parse::<u64>().ok());
        let length = length
            .ok_or_else(|| invalid("a record has no valid Content-Length", "fix the file"))?;
        let use_wet = "give the crawl's WET files, or extract the pages' text first";
        let is_document = match headers.get("WARC-Type") {
            Some("conversion") => true,
            Some("warcinfo") => false,
            Some("metadata") => {
                return Err(invalid("it is a WAT file, which holds metadata and no text", use_wet));
            }
            Some(_) => {
                return Err(invalid("it is a WARC file of raw HTTP traffic, not text", use_wet));
            }
            None => return Err(invalid("a record has no WARC-Type", "fix the file")),
        };
        let is_kept = is_document && !oversized::is_oversized(length);
        let mut text = Vec::new();
        let mut block = file.take(length);
        if is_kept {
            // The length is only the file's word, so it does not decide how much memory is taken.
            text.reserve_exact(BUFFER_BYTES.min(length as usize));
            block.read_to_end(&mut text)?;
        } else {
            io::copy(&mut block, &mut io::sink())?;
        }
        if block.limit() > 0 {
            return Err(cut_short());
        }
        if is_kept {
            return Ok(Some(Content::Row(headers.row(text, wanted))));
        } else if is_document {
            return Ok(Some(too_large("leave it out with {on_error=skip}")));
        }
    }
    Ok(None)
}

/// The names and values of a record's headers.
struct Headers(Vec<(String, String)>);

impl Headers {
    /// Reads past blank lines, and then up to the record's content. `None` at the end of the file.
    fn read(file: &mut impl BufRead) -> Result<Option<Self>, Failure> {
        let mut line = Vec::new();
        while line.trim_ascii().is_empty() {
            line.clear();
            if file.take(MAX_HEADER_BYTES).read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
        }
        if !starts_record(&line) {
            return Err(invalid(
                "no WARC record starts where one should, so it is no WET file, or a \
                 Content-Length is wrong, as it is once line ends have been converted",
                "fetch it again, or give another {format}",
            ));
        }
        let mut headers = Vec::<(String, String)>::new();
        let mut file = file.take(MAX_HEADER_BYTES);
        loop {
            line.clear();
            file.read_until(b'\n', &mut line)?;
            if !line.ends_with(b"\n") {
                return Err(match file.limit() {
                    0 => invalid("a record's headers take over 1 MiB", "fix the file"),
                    _ => cut_short(),
                });
            }
            let line = String::from_utf8_lossy(&line);
            match (line.split_once(':'), headers.last_mut()) {
                _ if line.trim_ascii().is_empty() => return Ok(Some(Self(headers))),
                // A line that starts with white space continues the header before it.
                (_, Some((_, value))) if line.starts_with([' ', '\t']) => {
                    value.extend([" ", line.trim_ascii()]);
                }
                (Some((name, value)), _) => {
                    headers.push((name.trim_ascii().into(), value.trim_ascii().into()));
                }
                (None, _) => return Err(invalid("a record's header has no colon", "fix the file")),
            }
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        let header = self.0.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        header.map(|(_, value)| value.trim_ascii_start())
    }

    fn field(&self, path: &str) -> Option<Value> {
        let Some((place, rest)) = choose(FIELDS.iter().map(|(name, _)| name), path) else {
            return self.get(path).map(Value::from);
        };
        let (name, header) = FIELDS[place];
        let value = self.get(header)?;
        // The crawl lists up to three languages, with the main one first.
        let mut languages = value.split(',').map(str::trim_ascii);
        match (name, rest) {
            ("language", None) => languages.next().map(Value::from),
            ("languages", None) => Some(languages.collect()),
            ("languages", Some(index)) => languages.nth(index.parse().ok()?).map(Value::from),
            (_, None) => Some(value.into()),
            (_, Some(_)) => None,
        }
    }

    fn row(&self, text: Vec<u8>, wanted: &WantedFields) -> Row {
        let json = |path: &String| match path == "text" {
            true => Some(Value::from(String::from_utf8_lossy(&text)).to_string()),
            false => self.field(path).map(|value| value.to_string()),
        };
        let values = wanted.values.iter().map(json).collect();
        let id = self.field(&wanted.id).and_then(|id| id.as_str().map(String::from));
        Row { text: text.into(), id, values }
    }
}
