//! Arrow IPC, as a file or as a stream, which is what Hugging Face `datasets` saves.

use std::{
    fmt::Display,
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader};
use shardmill_store::{Error, Result};

use super::{
    Content, Emit, Row, Unit,
    cells::{self, Columns},
    source::Source,
    unpack,
};
use crate::fields::Wanted;

/// What a file starts and ends with. A stream has no signature.
const SIGNATURE: &[u8] = b"ARROW1";

pub(super) fn read(source: &Arc<Source>, wanted: &Wanted, emit: Emit) -> Result<()> {
    let mut table = Table { source, wanted, emit, rows: 0 };
    let read = || {
        if !source.part.is_stream()
            && source.all().bytes(SIGNATURE.len()).is_ok_and(|b| b == SIGNATURE)
        {
            let file = FileReader::try_new(source.all(), None);
            return table.batches(file.map_err(|error| unreadable(source, error))?);
        }
        table.streams(BufReader::new(unpack::bytes(source)?))
    };
    cells::guarded(read, |cause| unreadable(source, cause))
}

fn unreadable(source: &Source, cause: impl Display) -> Error {
    source.failed(format!("it is not a whole Arrow file ({cause}); fetch it again"))
}

struct Table<'a> {
    source: &'a Source,
    wanted: &'a Wanted,
    emit: Emit<'a>,
    rows: u64,
}

impl Table<'_> {
    /// One stream after another, or the one within a file that can only be read from its start.
    fn streams(&mut self, mut data: impl BufRead) -> Result<()> {
        let source = self.source;
        let failed = |error: io::Error| unreadable(source, error);
        let start = data.fill_buf().map_err(failed)?;
        let is_file = start.starts_with(SIGNATURE);
        if is_file {
            let padding = start[SIGNATURE.len()..].iter().take_while(|byte| **byte == 0).count();
            data.consume(SIGNATURE.len() + padding);
        }
        loop {
            let stream = StreamReader::try_new(Unended(&mut data), None);
            self.batches(stream.map_err(|error| unreadable(source, error))?)?;
            if is_file {
                return io::copy(&mut data, &mut io::sink()).map(drop).map_err(failed);
            }
            if data.fill_buf().map_err(failed)?.is_empty() {
                return Ok(());
            }
        }
    }

    fn batches(&mut self, batches: impl RecordBatchReader) -> Result<()> {
        let Self { source, wanted, emit, rows } = self;
        cells::check(batches.schema().fields(), wanted).map_err(|fault| source.failed(fault))?;
        for batch in batches {
            let batch = batch.map_err(|error| unreadable(source, error))?;
            let columns = Columns::of(&batch, wanted);
            for at in 0..batch.num_rows() {
                let row = |text| Row { text, id: columns.id(at), values: columns.values(at) };
                let row = columns.text(at, wanted).map(row);
                *rows += 1;
                emit(Unit::Row, *rows, row.map_or_else(Content::Bad, Row::checked))?;
            }
        }
        Ok(())
    }
}

/// Fails at its end. Arrow's reader takes a stream that is cut between two batches for a whole
/// one, where only its end marker proves that.
struct Unended<R>(R);

impl<R: Read> Read for Unended<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match self.0.read(out) {
            Ok(0) if !out.is_empty() => Err(io::Error::other("it is cut short")),
            Err(error) => Err(io::Error::other(error)),
            read => read,
        }
    }
}
