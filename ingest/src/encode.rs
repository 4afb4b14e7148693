//! A job's records to token ids. Every core runs this.

use std::{borrow::Cow, sync::Arc};

use shardmill_shards::{Batch, Origin};

use crate::{
    Counts, Format, Options,
    input::{Content, Job, Piece},
    json,
    tokenizer::{Ids, Tokenizer},
};

pub(crate) struct Encoder {
    pub tokenizer: Tokenizer,
    pub options: Options,
}

/// What became of a job.
pub(crate) struct Encoded {
    pub batch: Batch,
    pub counts: Counts,
    /// The place and the fault of each bad record.
    pub rejected: Vec<String>,
    /// Whether any document has an id.
    pub has_ids: bool,
}

/// A record's text, and what else it gave.
#[derive(Default)]
pub(crate) struct Record<'a> {
    pub text: Cow<'a, str>,
    pub id: Option<String>,
    pub repaired: bool,
}

impl Encoder {
    pub(crate) fn encode(&self, job: Job) -> Encoded {
        let batch = Batch::new(&self.tokenizer.info);
        let mut out =
            Encoded { batch, counts: Counts::default(), rejected: Vec::new(), has_ids: false };
        let mut ids = Ids::new();
        for Piece { file, format, row, content } in job.pieces {
            let mut add = |row, record: Result<Record, String>| {
                out.counts.records += 1;
                let origin = Origin { file: Arc::clone(&file), row, id: None };
                if let Err(fault) = record.and_then(|r| self.add(r, origin, &mut ids, &mut out)) {
                    out.counts.rejected += 1;
                    out.rejected.push(match format {
                        Format::Jsonl | Format::Lines => format!("{file}, line {row}: {fault}"),
                        Format::Parquet => format!("{file}, row {row}: {fault}"),
                        Format::Text => format!("{file}: {fault}"),
                    });
                }
            };
            match content {
                Content::Bad(fault) => add(row, Err(fault)),
                Content::Cell(data, id) => {
                    add(
                        row,
                        utf8(&data).map(|text| Record { text: text.into(), id, repaired: false }),
                    );
                }
                Content::File(data) => add(row, self.whole_file(&data)),
                Content::Lines(data) => {
                    for (line, row) in lines(&data).zip(row..) {
                        if format == Format::Lines {
                            add(row, plain(line));
                        } else if !line.trim_ascii_start().is_empty() {
                            add(row, utf8(line).and_then(|line| json::parse(line, &self.options)));
                        }
                    }
                }
            }
        }
        out
    }

    fn add(
        &self,
        record: Record,
        origin: Origin,
        ids: &mut Ids,
        out: &mut Encoded,
    ) -> Result<(), String> {
        let Some((ids, slow)) = self.tokenizer.encode(&record.text, ids)? else {
            out.counts.empty += 1;
            return Ok(());
        };
        out.has_ids |= record.id.is_some();
        out.batch.push(ids, None, Origin { id: record.id, ..origin }).map_err(|e| e.to_string())?;
        out.counts.documents += 1;
        out.counts.repaired += u64::from(record.repaired);
        out.counts.slow_documents += u64::from(slow);
        out.counts.text_bytes += record.text.len() as u64;
        out.counts.tokens += ids.len() as u64;
        Ok(())
    }

    fn whole_file<'a>(&self, data: &'a [u8]) -> Result<Record<'a>, String> {
        if data.starts_with(b"PAR1") && data.ends_with(b"PAR1") {
            return Err("its name says text, but it is Parquet; give --format parquet".into());
        }
        let mut record = plain(data)?;
        let first = record.text.lines().next().unwrap_or_default();
        if self.options.format.is_none()
            && first.starts_with('{')
            && json::parse(first, &self.options).is_ok()
        {
            return Err("its name says text, but it starts like JSON Lines; say which with \
                        --format jsonl or --format text"
                .into());
        }
        if memchr::memchr(b'\r', data).is_some() {
            record.text = record.text.replace("\r\n", "\n").into();
        }
        Ok(record)
    }
}

/// Without their ends, and without the byte-order mark that joining files leaves at a line's start.
fn lines(data: &[u8]) -> impl Iterator<Item = &[u8]> {
    let unended = (!data.ends_with(b"\n")).then_some(data.len());
    let mut start = 0;
    memchr::memchr_iter(b'\n', data).chain(unended).map(move |end| {
        let line = &data[std::mem::replace(&mut start, end + 1)..end];
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)
    })
}

fn plain(data: &[u8]) -> Result<Record<'_>, String> {
    if memchr::memchr(0, data).is_some() {
        return Err("it holds zero bytes, so it is binary, or UTF-16 without a byte-order mark; \
                    save it as UTF-8"
            .into());
    }
    Ok(Record { text: utf8(data)?.into(), ..Record::default() })
}

fn utf8(data: &[u8]) -> Result<&str, String> {
    simdutf8::compat::from_utf8(data).map_err(|error| {
        let at = error.valid_up_to();
        format!("byte {} (0x{:02X}) is not UTF-8; save the file as UTF-8", at + 1, data[at])
    })
}
