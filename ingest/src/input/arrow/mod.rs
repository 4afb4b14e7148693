//! Arrow IPC, as a file or as a stream, which is what Hugging Face `datasets` saves.

mod body;
mod messages;

use std::{
    fmt::Display,
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use arrow_ipc::reader::read_footer_length;
use shardmill_store::{Error, Result};

use self::messages::Decoder;
use super::{
    Content, Emit, Row, Unit,
    cells::{self, Columns},
    oversized::{self, WHOLE_BYTES, damaged},
    source::Source,
    unpack,
};
use crate::fields::WantedFields;

/// What a file starts and ends with. A stream has no signature.
const SIGNATURE: &[u8] = b"ARROW1";
/// The footer's length and the signature.
const TRAILER_BYTES: u64 = 10;

pub(super) fn read(source: &Arc<Source>, wanted: &WantedFields, emit: Emit) -> Result<()> {
    let mut table = BatchReader { source, wanted, emit, rows: 0 };
    let read = || {
        if !source.part.is_stream()
            && source.all().bytes(SIGNATURE.len()).is_ok_and(|b| b == SIGNATURE)
        {
            return table.file();
        }
        table.streams(BufReader::new(unpack::bytes(source)?))
    };
    cells::guarded(read, |cause| unreadable(source, cause))
}

/// A file starts with the same schema as a stream, after its signature.
pub(super) fn columns(source: &Arc<Source>) -> Result<Vec<String>> {
    let read = || {
        let mut data = BufReader::new(unpack::bytes(source)?);
        let decoder = pass_signature(&mut data).and_then(|_| Decoder::of_stream(&mut data));
        let decoder = decoder.map_err(|error| unreadable(source, error))?;
        Ok(decoder.schema.fields().iter().map(|column| column.name().clone()).collect())
    };
    cells::guarded(read, |cause| unreadable(source, cause))
}

/// Says whether there was one.
fn pass_signature(data: &mut impl BufRead) -> io::Result<bool> {
    let Some(rest) = data.fill_buf()?.strip_prefix(SIGNATURE) else { return Ok(false) };
    let padding = rest.iter().take_while(|byte| **byte == 0).count();
    data.consume(SIGNATURE.len() + padding);
    Ok(true)
}

fn unreadable(source: &Source, cause: impl Display) -> Error {
    source.failed(format!("it is not a whole Arrow file ({cause}); fetch it again"))
}

/// The decoder for a file, and where its dictionaries and batches start.
fn footer(source: &Arc<Source>) -> io::Result<(Decoder, Vec<u64>)> {
    let wrong = || damaged("its footer cannot be decoded");
    let end = source.part.size.saturating_sub(TRAILER_BYTES);
    let trailer = oversized::next_bytes(&mut source.range(end..u64::MAX))?;
    let bytes = read_footer_length(trailer).map_err(io::Error::other)?;
    let start = end.checked_sub(bytes as u64).filter(|_| bytes as u64 <= WHOLE_BYTES);
    let footer = source.range(start.ok_or_else(wrong)?..end).bytes(bytes)?;
    let footer = arrow_ipc::root_as_footer(&footer).map_err(|_| wrong())?;
    let batches = footer.recordBatches().ok_or_else(wrong)?;
    let blocks = footer.dictionaries().into_iter().flatten().chain(batches);
    Ok((Decoder::new(footer.schema())?, blocks.map(|block| block.offset() as u64).collect()))
}

struct BatchReader<'a> {
    source: &'a Arc<Source>,
    wanted: &'a WantedFields,
    emit: Emit<'a>,
    rows: u64,
}

impl BatchReader<'_> {
    fn file(&mut self) -> Result<()> {
        let (mut decoder, starts) = footer(self.source).map_err(|error| self.failed(&error))?;
        self.check(&decoder)?;
        for start in starts {
            if !self.message(&mut decoder, &mut self.source.range(start..u64::MAX))? {
                return Err(unreadable(self.source, "a batch is missing"));
            }
        }
        Ok(())
    }

    /// One stream after another, or the one within a file that can only be read from its start.
    fn streams(&mut self, mut data: impl BufRead) -> Result<()> {
        let is_file = pass_signature(&mut data).map_err(|error| self.failed(&error))?;
        loop {
            let mut decoder = Decoder::of_stream(&mut data).map_err(|error| self.failed(&error))?;
            self.check(&decoder)?;
            while self.message(&mut decoder, &mut data)? {}
            if is_file {
                io::copy(&mut data, &mut io::sink()).map_err(|error| self.failed(&error))?;
            }
            if data.fill_buf().map_err(|error| self.failed(&error))?.is_empty() {
                return Ok(());
            }
        }
    }

    fn check(&self, decoder: &Decoder) -> Result<()> {
        cells::check(decoder.schema.fields(), self.wanted).map_err(|f| self.source.failed(f))
    }

    /// Emits the rows of the next message, and says whether there was one.
    fn message(&mut self, decoder: &mut Decoder, data: &mut impl Read) -> Result<bool> {
        let Some(message) = messages::next(data).map_err(|error| self.failed(&error))? else {
            return Ok(false);
        };
        if let Some(batch) = decoder.decode(message, data).map_err(|error| self.failed(&error))? {
            let columns = Columns::of(&batch, self.wanted);
            for at in 0..batch.num_rows() {
                let row = |text| Row { text, id: columns.id(at), values: columns.values(at) };
                let row = columns.text(at, self.wanted).map(row);
                let content =
                    row.map_or_else(Content::Bad, |row| row.checked(decoder.has_streamed));
                self.rows += 1;
                (self.emit)(Unit::Row, self.rows, content)?;
            }
        }
        Ok(true)
    }

    fn failed(&self, error: &io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::OutOfMemory => {
                oversized::out_of_memory(self.source, self.rows + 1, "batch")
            }
            io::ErrorKind::UnexpectedEof => unreadable(self.source, "it is cut short"),
            _ => unreadable(self.source, error),
        }
    }
}
