//! The rows of one file, each with its place in it, whatever the format.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

use super::{Split, json, parquet, table};
use crate::error::{Error, Result};

pub(super) const MAX_ROW_BYTES: usize = 16 << 20;
pub(super) const MAX_COLUMNS: usize = 1024;
/// serde_json's own limit, which Parquet files are held to as well.
pub(super) const MAX_NESTING: usize = 128;
pub(super) const NOT_UTF8: &str = "the text is not UTF-8; save the file as UTF-8 (in Excel: CSV UTF-8)";

pub(super) type Row = Map<String, Value>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    JsonLines,
    Json,
    Table { usual_delimiter: u8 },
    Parquet,
}

impl Format {
    pub const NAMES: &str = ".jsonl, .json, .csv, .tsv and .parquet files";

    pub fn of(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_lowercase().as_str() {
            "jsonl" | "ndjson" => Self::JsonLines,
            "json" => Self::Json,
            "csv" => Self::Table { usual_delimiter: b',' },
            "tsv" | "txt" => Self::Table { usual_delimiter: b'\t' },
            "parquet" => Self::Parquet,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Position {
    Line(usize),
    /// Where rows are not lines. Both count from 1.
    Row(usize),
}

#[derive(Clone, Debug)]
pub(super) struct Place {
    pub file: Arc<str>,
    position: Position,
}

impl Place {
    pub fn error(&self, cause: impl Display) -> Error {
        Error::input(format!("{self}: {cause}"))
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.position {
            Position::Line(line) => write!(f, "{}, line {line}", self.file),
            Position::Row(row) => write!(f, "{}, row {row}", self.file),
        }
    }
}

pub(super) struct Rows {
    pub file: Arc<str>,
    /// Set for tables separated by semicolons, which spreadsheets write where 3,5 is three and a half.
    pub decimal_commas: bool,
    rows: Vec<(Place, Row)>,
    wanted: usize,
    bytes_since_row: Arc<AtomicUsize>,
}

impl Rows {
    /// Reads the first `wanted` rows. A table's header is recognised by the `expected` column names.
    pub fn read(path: &Path, wanted: usize, expected: &[String]) -> Result<Self> {
        let format = Format::of(path).ok_or_else(|| {
            Error::unreadable(
                path,
                format!(
                    "Cohort reads {}; export it as one, such as CSV UTF-8, or correct its extension",
                    Format::NAMES
                ),
            )
        })?;
        let file = File::open(path).map_err(|cause| Error::unreadable(path, cause))?;
        let mut rows = Self::new(&path.display().to_string(), wanted);
        match format {
            Format::JsonLines => json::read_lines(rows.text(file), &mut rows),
            Format::Json => json::read_document(rows.text(file), &mut rows),
            Format::Table { usual_delimiter } => {
                table::read(rows.text(file), usual_delimiter, expected, &mut rows)
            }
            Format::Parquet => parquet::read(file, &mut rows),
        }?;
        Ok(rows)
    }

    pub fn arithmetic(split: Split, wanted: usize) -> Result<Self> {
        let text = match split {
            Split::Train => include_str!("../../data/arithmetic-train.jsonl"),
            Split::Test => include_str!("../../data/arithmetic-test.jsonl"),
        };
        let mut rows = Self::new("builtin:arithmetic", wanted);
        json::read_lines(text.as_bytes(), &mut rows)?;
        Ok(rows)
    }

    /// Seeds for testing come after those for training.
    pub fn seeds(split: Split, wanted: usize) -> Result<Self> {
        let seeds = if split == Split::Train { 0..10_000 } else { 10_000..10_200 };
        Self::made("builtin:seeds", seeds.take(wanted).map(|seed| serde_json::json!({ "seed": seed })))
    }

    /// From objects that no file holds.
    pub fn made(name: &str, objects: impl IntoIterator<Item = Value>) -> Result<Self> {
        let mut rows = Self::new(name, usize::MAX);
        for (index, object) in objects.into_iter().enumerate() {
            rows.push(Position::Row(index + 1), object.as_object().cloned().unwrap_or_default())?;
        }
        Ok(rows)
    }

    fn new(file: &str, wanted: usize) -> Self {
        let bytes_since_row = Arc::default();
        Self { file: file.into(), decimal_commas: false, rows: Vec::new(), wanted, bytes_since_row }
    }

    /// The file as UTF-8. Reading fails once a row passes the size limit, before it is held in memory.
    fn text(&self, file: File) -> BufReader<impl Read + use<>> {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        BufReader::new(Lines {
            text,
            bytes_since_row: Arc::clone(&self.bytes_since_row),
            after_return: false,
        })
    }

    /// Adds a row, unless it is entirely empty.
    pub fn push(&mut self, position: Position, row: Row) -> Result<()> {
        self.bytes_since_row.store(0, Relaxed);
        if row.len() > MAX_COLUMNS {
            return Err(self.place(position).error(too_many_columns()));
        }
        if !row.values().all(is_blank) {
            self.rows.push((self.place(position), row));
        }
        Ok(())
    }

    pub fn place(&self, position: Position) -> Place {
        Place { file: Arc::clone(&self.file), position }
    }

    /// A fault of the file as a whole.
    pub fn error(&self, cause: impl Display) -> Error {
        Error::input(format!("{}: {cause}", self.file))
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= self.wanted
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().map(|(_, row)| row)
    }
}

impl IntoIterator for Rows {
    type Item = (Place, Row);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.rows.into_iter()
    }
}

pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

pub(super) fn too_large() -> String {
    format!("a row is larger than the limit of {} MiB", MAX_ROW_BYTES >> 20)
}

pub(super) fn too_deep() -> String {
    format!("values are nested past the limit of {MAX_NESTING} levels")
}

pub(super) fn too_many_columns() -> String {
    format!("there are more columns than the limit of {MAX_COLUMNS}")
}

/// Text whose lines all end in a line feed, and whose rows are within the size limit.
struct Lines<R> {
    text: R,
    bytes_since_row: Arc<AtomicUsize>,
    after_return: bool,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes_since_row.load(Relaxed) > MAX_ROW_BYTES {
            return Err(io::Error::other(too_large()));
        }
        let count = self.text.read(buffer)?;
        self.bytes_since_row.fetch_add(count, Relaxed);
        let mut kept = 0;
        for index in 0..count {
            let byte = buffer[index];
            if !(self.after_return && byte == b'\n') {
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += 1;
            }
            self.after_return = byte == b'\r';
        }
        // Nothing would mean the end of the file.
        if kept == 0 && count > 0 { self.read(buffer) } else { Ok(kept) }
    }
}
