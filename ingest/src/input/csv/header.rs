//! Finding a CSV file's header, which also shows how the file is written.

use memchr::{memchr, memchr_iter};

use super::split::{Cell, Dialect, Split};
use crate::{
    Format,
    fault::Fault,
    fields::{self, WantedFields},
    input::Part,
    text::{ZERO_BYTES, utf8},
};

/// Titles, notes and blank lines above the header.
const MAX_LINES_ABOVE: u64 = 50;

pub(super) struct Header {
    pub dialect: Dialect,
    /// The names of the columns, without the empty ones at the end.
    pub names: Vec<String>,
    pub line: u64,
    /// Where the records start.
    pub end: usize,
    /// Whether every line end, within cells too, was turned into CRLF or CR.
    pub converted: bool,
}

impl Header {
    /// The first line of `start` that names the wanted columns, with any usual delimiter.
    pub(super) fn find(
        start: &[u8],
        part: &Part,
        wanted: &WantedFields,
        quotes: bool,
    ) -> Result<Self, Fault> {
        let (dialects, converted) = Self::dialects(start, part, quotes);
        let end = dialects[0].end;
        let rows = |dialect| Self::rows(start, dialect, converted);
        let lacks = |header: &Self| {
            wanted.required().into_iter().find(|(path, _)| header.column(path).is_none())
        };
        let mut found = None::<Self>;
        for dialect in dialects {
            let before = found.as_ref().map_or(u64::MAX, |header| header.line);
            // Under a row that is as wide, the wanted name is only a cell of that row's table.
            let mut widest = 0;
            let is_header = |row: &Self| {
                let above = widest;
                let width = row.names.len();
                widest = if width == 0 { 0 } else { above.max(width) };
                lacks(row).is_none() && above < width.max(2)
            };
            found = rows(dialect).take_while(|row| row.line < before).find(is_header).or(found);
        }
        let Some(mut header) = found else {
            if start.contains(&0) {
                return Err(ZERO_BYTES.into());
            }
            let first = dialects.into_iter().flat_map(|dialect| rows(dialect).take(5));
            let widest = first.min_by_key(|row| std::cmp::Reverse(row.names.len()));
            let (names, field) = widest.as_ref().map_or((&[][..], None), |h| (&h.names, lacks(h)));
            return Err(fields::missing("column", field.unwrap_or(wanted.required()[0]), names));
        };
        for (path, _) in wanted.required() {
            let is_shared = header.names.iter().filter(|name| *name == path).count() > 1;
            if is_shared && !header.is_all(wanted) {
                return Err(format!(
                    "line {}: two columns are named {path:?}; rename one",
                    header.line
                )
                .into());
            }
        }
        let mut above = start.split(|byte| *byte == end).take(header.line as usize - 1);
        if above
            .any(|line| !line.starts_with(b"sep=") && line.iter().any(u8::is_ascii_alphanumeric))
        {
            log::warn!(
                "{}: the header is on line {}, and all above it is left out",
                part.name,
                header.line
            );
        }
        if header.dialect.delimiter == b'\t' && quotes && header.never_quotes(&start[header.end..])
        {
            header.dialect.quotes = false;
        }
        Ok(header)
    }

    /// The header where no column is known by name. Of the first rows, it is the one that has the
    /// most rows as wide below it. A row of one cell counts only if the file has no wider table.
    pub(super) fn guess(start: &[u8], part: &Part, quotes: bool) -> Option<Self> {
        let (dialects, converted) = Self::dialects(start, part, quotes);
        let mut candidates = Vec::new();
        for dialect in dialects {
            let rows = Self::rows(start, dialect, converted).filter(|row| !row.names.is_empty());
            let rows: Vec<_> = rows.collect();
            let widths: Vec<_> = rows.iter().map(|row| row.names.len()).collect();
            for (at, row) in rows.into_iter().enumerate().take(5) {
                // A row may leave its last cells empty.
                let fits = |width: &&usize| (widths[at].min(2)..=widths[at]).contains(width);
                let fitting = widths[at..].iter().filter(fits).count();
                let is_table = widths[at] > 1 && 4 * fitting >= 3 * (widths.len() - at);
                candidates.push(((!is_table, std::cmp::Reverse(fitting)), row));
            }
        }
        candidates.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, header)| header)
    }

    /// The ways in which the file may be written, likeliest first, and [`Self::converted`].
    fn dialects(start: &[u8], part: &Part, quotes: bool) -> ([Dialect; 4], bool) {
        // Excel for Mac ends rows in CR, and the lines within a cell in LF.
        let first_end = memchr::memchr2(b'\r', b'\n', start).unwrap_or(start.len());
        let after_returns = start[first_end..].iter().find(|byte| **byte != b'\r');
        let end = if after_returns.is_some_and(|byte| *byte != b'\n') { b'\r' } else { b'\n' };
        let converted = memchr_iter(b'\n', start).all(|at| start[..at].ends_with(b"\r"));
        let delimiters = if part.format == Format::Tsv { b"\t,;|" } else { b",;\t|" };
        let dialects =
            delimiters.map(|delimiter| Dialect { delimiter, end, quotes, spaced: false });
        (dialects, converted)
    }

    /// The first rows, each as if it were the header.
    fn rows(start: &[u8], dialect: Dialect, converted: bool) -> impl Iterator<Item = Self> {
        let mut at = 0;
        let mut line = 1;
        let next = move || {
            (at < start.len() && line <= MAX_LINES_ABOVE + 1).then(|| {
                let row = Self::read(start, at, line, dialect, converted);
                let next_line =
                    memchr(dialect.end, &start[at..]).map_or(start.len(), |n| at + n + 1);
                let end = row.as_ref().map_or(next_line, |row| row.end);
                line += memchr_iter(dialect.end, &start[at..end]).count() as u64;
                at = end;
                row
            })
        };
        std::iter::from_fn(next).flatten()
    }

    fn read(
        start: &[u8],
        at: usize,
        line: u64,
        mut dialect: Dialect,
        converted: bool,
    ) -> Option<Self> {
        let data = &start[at..];
        let mut cells = Vec::new();
        let first = &data[..memchr(dialect.end, data).unwrap_or(data.len())];
        let mut delimiters = memchr_iter(dialect.delimiter, first).peekable();
        dialect.spaced =
            delimiters.peek().is_some() && delimiters.all(|at| first.get(at + 1) == Some(&b' '));
        let Split::Record(length) = dialect.split(data, true, &mut cells) else { return None };
        if cells.len() == 1 {
            dialect.delimiter = dialect.end;
        }
        let name = |cell: &Cell| utf8(&cell.of(data)).map_or_else(|_| "?".into(), String::from);
        let mut names: Vec<String> = cells.iter().map(name).collect();
        while names.pop_if(|name| name.trim().is_empty()).is_some() {}
        Some(Self { dialect, names, line, end: at + length, converted })
    }

    /// Whether every column is wanted. They are then taken by place, and may share a name.
    pub(super) fn is_all(&self, wanted: &WantedFields) -> bool {
        wanted.values == self.names
    }

    pub(super) fn column(&self, path: &str) -> Option<usize> {
        fields::choose(self.names.iter(), path).filter(|(_, rest)| rest.is_none()).map(|(at, _)| at)
    }

    /// Many programs write tabs between cells and give quotes no meaning. Each line of such a file
    /// is a whole record, and a cell that starts with a quote seldom obeys the rules of quoting.
    fn never_quotes(&self, records: &[u8]) -> bool {
        let whole = &records[..memchr::memrchr(self.dialect.end, records).unwrap_or(records.len())];
        let lines = whole.split(|byte| *byte == self.dialect.end);
        let mut lines = lines.filter(|line| !line.trim_ascii().is_empty());
        let is_record = |line: &[u8]| memchr_iter(b'\t', line).count() + 1 == self.names.len();
        let misquoted =
            |line| matches!(self.dialect.split(line, true, &mut Vec::new()), Split::Malformed(..));
        lines.clone().all(is_record) && lines.any(misquoted)
    }
}
