//! The records of a table. The parser lets a stray quote swallow rows, so its work is checked against the text.

use std::io::{self, Read, Seek, SeekFrom};

use csv::{ByteRecord, Reader, ReaderBuilder};
use regex::bytes::Regex;

use super::Reading;
use super::remarks::Remark;
use super::rows::{MAX_ROW_BYTES, Position, Rows};
use crate::error::Result;

/// How much may be read again because of stray quotes, each of which may reach to the end of the file.
const MAX_REREAD_BYTES: usize = 16 * MAX_ROW_BYTES;

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub delimiter: u8,
    is_quoted: bool,
}

pub(super) struct Record {
    pub position: Position,
    pub cells: ByteRecord,
    pub remark: Option<Remark>,
}

pub(super) struct Records<R> {
    parser: Reader<Window<R>>,
    dialect: Dialect,
    /// A record each of whose cells is enclosed in quotes, or does not begin with one.
    well_quoted: Regex,
    /// One cell of a line with its delimiter: either enclosed in quotes, or as it stands.
    cell: Regex,
    reread_bytes: usize,
}

impl Dialect {
    /// TSV comes with and without quoting. Words after a closing quote show that `top` has none.
    pub fn new(delimiter: u8, top: &[u8]) -> Self {
        let quotation = Regex::new(r#"(?m)(^|\t)"[^"\t\n]+" ?[^"\s]"#).expect("a valid pattern");
        Self { delimiter, is_quoted: delimiter != b'\t' || !quotation.is_match(top) }
    }

    pub fn parser<R: Read>(self, text: R) -> Reader<R> {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(self.delimiter).has_headers(false).flexible(true).quoting(self.is_quoted);
        builder.from_reader(text)
    }
}

impl<R: Read> Records<R> {
    pub fn new(text: R, dialect: Dialect) -> Self {
        let delimiter = format!(r"\x{:02x}", dialect.delimiter);
        let whole = format!(r#"(?:"(?:[^"]|"")*"[ \t]*|[^"{delimiter}\n][^{delimiter}\n]*)?"#);
        let pattern = |source: String| Regex::new(&format!("(?-u){source}")).expect("a valid pattern");
        Self {
            parser: dialect.parser(Window { text, held: Vec::new(), start: 0, next: 0 }),
            dialect,
            well_quoted: pattern(format!(r"^{whole}(?:{delimiter}{whole})*\n?$")),
            cell: pattern(format!(r#"(?:"((?:[^"]|"")*)" *|([^{delimiter}]*)){delimiter}"#)),
            reread_bytes: 0,
        }
    }

    pub fn next(&mut self, rows: &Rows) -> Result<Option<Record>> {
        let start = self.parser.position().clone();
        let error = |cause: String| rows.location(Position::Line(start.line() as usize)).error(cause);
        self.parser.get_mut().forget_before(start.byte());
        let mut cells = ByteRecord::new();
        if !self.parser.read_byte_record(&mut cells).map_err(|cause| error(cause.to_string()))? {
            return Ok(None);
        }
        let text = self.parser.get_ref().between(start.byte(), self.parser.position().byte());
        // The parser passes over empty lines.
        let empty_lines = text.iter().take_while(|&&byte| byte == b'\n').count();
        let text = &text[empty_lines..];
        let line = start.line() + empty_lines as u64;
        let position = Position::Line(line as usize);
        if rows.reading == Reading::First || !self.dialect.is_quoted || !text.contains(&b'"') {
            return Ok(Some(Record { position, cells, remark: None }));
        }
        if self.well_quoted.is_match(text) {
            let remark = self.looks_like_rows(text, cells.len()).then_some(Remark::RowsInOneCell);
            return Ok(Some(Record { position, cells, remark }));
        }

        self.reread_bytes += text.len();
        if self.reread_bytes > MAX_REREAD_BYTES {
            return Err(error("too many double quotes open a cell and are never closed".to_owned()));
        }
        let first_line = text.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        let cells = self.split(first_line);
        let mut next_line = start.clone();
        next_line.set_byte(start.byte() + (empty_lines + first_line.len()) as u64).set_line(line + 1);
        self.parser.seek(next_line).map_err(|cause| error(cause.to_string()))?;
        Ok(Some(Record { position, cells, remark: Some(Remark::StrayQuote) }))
    }

    /// The cells of one line, in which a quote that does not enclose its cell is text.
    fn split(&self, line: &[u8]) -> ByteRecord {
        let line = [line.strip_suffix(b"\n").unwrap_or(line), &[self.dialect.delimiter]].concat();
        let text = |cell: regex::bytes::Captures| match cell
            .get(1)
            .map(|quoted| str::from_utf8(quoted.as_bytes()))
        {
            Some(Ok(quoted)) => quoted.replace("\"\"", "\"").into_bytes(),
            _ => cell[0][..cell[0].len() - 1].to_vec(),
        };
        self.cell.captures_iter(&line).map(text).collect()
    }

    /// Two stray quotes can pair up, as with an inch mark. Then each line is a row, with no space after a comma.
    fn looks_like_rows(&self, record: &[u8], cells: usize) -> bool {
        let lines = || record.trim_ascii_end().split(|&byte| byte == b'\n');
        let is_row = |line: &[u8]| {
            let parts = || line.split(|&byte| byte == self.dialect.delimiter);
            parts().count() == cells && parts().all(|part| part.first().is_some_and(|&byte| byte != b' '))
        };
        cells > 1 && lines().count() > 1 && lines().all(is_row)
    }
}

/// A stream that holds on to its latest bytes, so that they can be looked at and read again.
struct Window<R> {
    text: R,
    held: Vec<u8>,
    /// Where in the stream `held` begins.
    start: u64,
    /// Where in `held` reading goes on.
    next: usize,
}

impl<R> Window<R> {
    fn between(&self, from: u64, to: u64) -> &[u8] {
        &self.held[(from - self.start) as usize..(to - self.start) as usize]
    }

    fn forget_before(&mut self, byte: u64) {
        let count = (byte - self.start) as usize;
        // Waiting for half keeps the copying linear.
        if 2 * count > self.held.len() {
            self.held.drain(..count);
            self.start = byte;
            self.next -= count;
        }
    }
}

impl<R: Read> Read for Window<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.next == self.held.len() {
            self.text.by_ref().take(buffer.len() as u64).read_to_end(&mut self.held)?;
        }
        let count = (&self.held[self.next..]).read(buffer)?;
        self.next += count;
        Ok(count)
    }
}

impl<R> Seek for Window<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(byte) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.next = (byte - self.start) as usize;
        Ok(byte)
    }
}
