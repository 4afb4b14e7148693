//! Files of text, plain or compressed: in pieces of whole lines, or all at once.

use std::{
    io::{self, BufRead, Read},
    sync::Arc,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::GzDecoder;
use shardmill_store::{Error, Result};

use super::{
    Content, Emit, JOB_BYTES, MAX_RECORD_BYTES,
    find::is_archive,
    source::{Reader, Source},
    too_large,
};

/// What `zstd --long=31` needs. Only a file that was made so takes that much memory.
const MAX_WINDOW_LOG: u32 = 31;

/// The file's text, as UTF-8 if it has a byte-order mark and otherwise as it is.
fn open(source: &Arc<Source>) -> io::Result<impl Read + use<>> {
    let mut stored = source.reader(0);
    let plain: Box<dyn Read> = match stored.fill_buf()? {
        [0x1F, 0x8B, ..] => Box::new(Members(GzDecoder::new(stored))),
        // The second is a skippable frame, which pzstd puts first.
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            let mut zstd = zstd::Decoder::with_buffer(stored)?;
            zstd.window_log_max(MAX_WINDOW_LOG)?;
            Box::new(zstd)
        }
        start if start.len() < 4 && is_archive(&source.input.name) => {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        _ => Box::new(stored),
    };
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain))
}

/// The members of a gzip file. Zeros may follow the last, as block devices and `dd` leave them.
struct Members(GzDecoder<Reader>);

impl Read for Members {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.0.read(out)?;
            if read > 0 || out.is_empty() {
                return Ok(read);
            }
            let rest = self.0.get_ref();
            if rest.clone().bytes().all(|byte| matches!(byte, Ok(0))) {
                return Ok(0);
            }
            self.0 = GzDecoder::new(rest.clone());
        }
    }
}

fn unreadable(source: &Source, error: &io::Error) -> Error {
    source.failed(format!("the archive is cut short or damaged ({error}); fetch it again"))
}

/// In a whole file without one line feed, carriage returns end the lines, as old Macs save them.
fn mend_line_ends(file: &mut [u8]) {
    if memchr::memchr(b'\n', file).is_none() {
        file.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
}

pub(super) fn read_whole(source: &Arc<Source>, emit: Emit) -> Result<()> {
    let mut data = Vec::with_capacity(MAX_RECORD_BYTES.min(source.input.size as usize));
    open(source)
        .and_then(|text| text.take(MAX_RECORD_BYTES as u64 + 1).read_to_end(&mut data))
        .map_err(|error| unreadable(source, &error))?;
    if data.len() > MAX_RECORD_BYTES {
        return emit(1, too_large("split this file, or give --format lines or --format jsonl"));
    }
    mend_line_ends(&mut data);
    emit(1, Content::File(data))
}

pub(super) fn read_lines(source: &Arc<Source>, emit: Emit) -> Result<()> {
    let mut text = open(source).map_err(|error| unreadable(source, &error))?;
    // `data` starts with the part of line `row` that is read, unless that line is being dropped.
    let (mut data, mut row, mut dropping) = (Vec::new(), 1, false);
    loop {
        let mut old = data.len();
        data.reserve(JOB_BYTES);
        let read = (&mut text).take(JOB_BYTES as u64).read_to_end(&mut data);
        let ended = read.map_err(|error| unreadable(source, &error))? < JOB_BYTES;
        let first_end = memchr::memchr(b'\n', &data[old..]).map(|at| old + at);
        if !dropping && first_end.unwrap_or(data.len()) > MAX_RECORD_BYTES {
            emit(row, too_large("each line must hold one document, and end in LF or CRLF"))?;
            dropping = true;
        }
        if dropping {
            data = first_end.map_or_else(Vec::new, |end| data[end + 1..].to_vec());
            (old, dropping) = (0, first_end.is_none());
            row += u64::from(!dropping);
        }
        if ended {
            if row == 1 {
                mend_line_ends(&mut data);
            }
            data.shrink_to_fit();
            return if data.is_empty() { Ok(()) } else { emit(row, Content::Lines(data)) };
        }
        if let Some(last_end) = memchr::memrchr(b'\n', &data[old..]) {
            let next = data.split_off(old + last_end + 1);
            let lines = memchr::memchr_iter(b'\n', &data[old..]).count() as u64;
            emit(row, Content::Lines(std::mem::replace(&mut data, next)))?;
            row += lines;
        }
    }
}
