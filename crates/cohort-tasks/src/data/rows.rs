//! The rows of one file, each with its location in it, whatever the format.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

use super::media::{MediaCheck, has_lone_placeholder};
use super::remarks::{Remark, Remarks, refuse_mostly_broken};
use super::{Columns, DataOptions, Reading, Split, arrow, json, literal, parquet, table};
use crate::episode::{column, same_name};
use crate::error::{Error, Result};

pub(super) const MAX_ROW_BYTES: usize = 16 << 20;
/// Where only the parser can find the end of a row, one that is too large is followed this far, to be skipped.
const READING_LIMIT: u64 = 4 * MAX_ROW_BYTES as u64;
/// Once this many rows are broken, and they are most of those so far, the rest is not read.
const PATIENCE: usize = 1000;
pub(super) const MAX_COLUMNS: usize = 1024;
/// serde_json's own limit, which Parquet and Arrow files are held to as well.
pub(super) const MAX_NESTING: usize = 128;
pub(super) const NOT_UTF8: &str = "the text is not UTF-8; save the file as UTF-8 (in Excel: CSV UTF-8)";

pub(super) type Row = Map<String, Value>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    JsonLines,
    Json,
    Table { usual_delimiter: u8 },
    Parquet,
    Arrow,
}

impl Format {
    pub const NAMES: &str = ".jsonl, .json, .csv, .tsv, .parquet and .arrow files";

    pub fn of(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_lowercase().as_str() {
            "jsonl" | "ndjson" => Self::JsonLines,
            "json" => Self::Json,
            "csv" => Self::Table { usual_delimiter: b',' },
            "tsv" | "txt" => Self::Table { usual_delimiter: b'\t' },
            "parquet" => Self::Parquet,
            "arrow" => Self::Arrow,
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
pub(super) struct Location {
    pub file: Arc<str>,
    position: Position,
}

impl Location {
    pub fn error(&self, cause: impl Display) -> Error {
        Error::input(format!("{self}: {cause}"))
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.position {
            Position::Line(line) => write!(f, "{}, line {line}", self.file),
            Position::Row(row) => write!(f, "{}, row {row}", self.file),
        }
    }
}

pub(super) struct Rows {
    pub file: Arc<str>,
    pub reading: Reading,
    /// Whether they are read for supervised steps.
    pub are_examples: bool,
    /// The names of the columns that will be looked for.
    pub expected: Vec<String>,
    /// Every column, in the order first seen.
    pub columns: Vec<String>,
    /// Those with text that spells a list or a map in Python, but not in JSON.
    pub python_columns: BTreeSet<String>,
    map_columns: BTreeSet<String>,
    /// Set for tables separated by semicolons, which spreadsheets write where 3,5 is three and a half.
    pub decimal_commas: bool,
    pub remarks: Remarks,
    /// `None` for rows that Cohort makes, and for a reading that takes media for text.
    media_check: Option<MediaCheck>,
    /// A broken row has its cause in place of columns, and so keeps its number.
    rows: Vec<(Position, Result<Columns>)>,
    broken: usize,
    wanted: usize,
    /// How many more bytes may be read before the next row has to end.
    allowance: Arc<AtomicU64>,
    reading_limit: u64,
}

impl Rows {
    /// Reads the first `wanted` rows.
    pub fn read(path: &Path, wanted: usize, expected: &[String], options: &DataOptions) -> Result<Self> {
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
        let mut rows = Self {
            reading: options.reading,
            are_examples: options.examples.is_some(),
            expected: expected.to_vec(),
            media_check: (options.reading >= Reading::Third).then(|| MediaCheck {
                text_columns: expected.to_vec(),
                allows_file_names: options.prompt_is_optional,
            }),
            ..Self::new(&path.display().to_string(), wanted)
        };
        match format {
            Format::JsonLines => json::read_lines(rows.text(file), &mut rows),
            Format::Json => json::read_document(rows.text(file), &mut rows),
            Format::Table { usual_delimiter } => table::read(rows.text(file), usual_delimiter, &mut rows),
            Format::Parquet => parquet::read(file, &mut rows),
            Format::Arrow => arrow::read(file, &mut rows),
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
        Self {
            file: file.into(),
            reading: Reading::LATEST,
            are_examples: false,
            expected: Vec::new(),
            columns: Vec::new(),
            python_columns: BTreeSet::new(),
            map_columns: BTreeSet::new(),
            decimal_commas: false,
            remarks: Remarks::default(),
            media_check: None,
            rows: Vec::new(),
            broken: 0,
            wanted,
            allowance: Arc::new(READING_LIMIT.into()),
            reading_limit: READING_LIMIT,
        }
    }

    /// The file as UTF-8. Reading fails once a row passes the reading limit, before it is held in memory.
    fn text(&self, file: File) -> BufReader<impl Read + use<>> {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        BufReader::new(Lines { text, allowance: Arc::clone(&self.allowance), after_return: false })
    }

    /// For a reader that can pass over a row without holding it.
    pub fn lift_reading_limit(&mut self) {
        self.reading_limit = u64::MAX;
        self.allowance.store(u64::MAX, Relaxed);
    }

    /// Adds a row, unless it is entirely empty.
    pub fn push(&mut self, position: Position, mut row: Row) -> Result<()> {
        self.allowance.store(self.reading_limit, Relaxed);
        if row.len() > MAX_COLUMNS {
            return self.push_broken(position, too_many_columns());
        }
        if row.values().any(|value| depth(value) + 1 >= MAX_NESTING) {
            return self.push_broken(position, too_deep());
        }
        if row.values().all(is_blank) {
            return Ok(());
        }
        self.check_for_media(position, &row)?;
        let mut has_map_in_text = false;
        for (at, (name, value)) in row.iter_mut().enumerate() {
            // Most rows have the columns of the first.
            if self.columns.get(at) != Some(name)
                && self.columns.len() <= MAX_COLUMNS
                && !self.columns.contains(name)
            {
                self.columns.push(name.clone());
            }
            if self.reading > Reading::First {
                has_map_in_text |= self.look_into_text(name, value);
            }
            if value.is_object() && !self.map_columns.contains(name) {
                self.map_columns.insert(name.clone());
            }
        }
        if has_map_in_text {
            self.remarks.add(Remark::MapInText, &self.location(position));
        }
        let columns = Columns::from(row);
        if columns.bytes() > MAX_ROW_BYTES {
            return self.push_broken(position, too_large());
        }
        self.rows.push((position, Ok(columns)));
        Ok(())
    }

    /// One row refuses the file: to skip those with images would quietly train on other data than was meant.
    fn check_for_media(&mut self, position: Position, row: &Row) -> Result<()> {
        let Some(check) = &self.media_check else { return Ok(()) };
        check.refuse(row).map_err(|cause| self.location(position).error(cause))?;
        if has_lone_placeholder(row) {
            self.remarks.add(Remark::LonePlaceholder, &self.location(position));
        }
        Ok(())
    }

    /// Makes a map of text that spells one, where its fields will be looked for: by Cohort, or by verl's rewards.
    /// Returns whether it did.
    fn look_into_text(&mut self, name: &str, value: &mut Value) -> bool {
        let Some((text, parsed)) = value.as_str().and_then(|text| Some((text, literal::parse(text)?))) else {
            return false;
        };
        let is_python = text.contains('\'') && serde_json::from_str::<Value>(text).is_err();
        let has_wanted_field =
            self.expected.iter().filter_map(|path| path.split_once('.')).any(|(outer, inner)| {
                same_name(outer, name) && parsed.as_object().is_some_and(|map| column(map, inner).is_some())
            });
        if has_wanted_field || is_python && parsed.is_object() && name == "extra_info" {
            *value = parsed;
            return true;
        }
        if is_python {
            self.python_columns.insert(name.to_owned());
        }
        false
    }

    pub fn push_broken(&mut self, position: Position, cause: impl Display) -> Result<()> {
        self.allowance.store(self.reading_limit, Relaxed);
        self.rows.push((position, Err(Error::input(cause))));
        self.broken += 1;
        if self.broken.is_multiple_of(PATIENCE) { self.refuse_if_mostly_broken() } else { Ok(()) }
    }

    pub fn refuse_if_mostly_broken(&self) -> Result<()> {
        let first = self
            .rows
            .iter()
            .find_map(|(position, row)| Some(self.location(*position).error(row.as_ref().err()?)));
        first.map_or(Ok(()), |first| refuse_mostly_broken(&first, self.broken, self.len()))
    }

    pub fn location(&self, position: Position) -> Location {
        Location { file: Arc::clone(&self.file), position }
    }

    /// A fault of the file as a whole.
    pub fn error(&self, cause: impl Display) -> Error {
        Error::input(format!("{}: {cause}", self.file))
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= self.wanted
    }

    /// Broken rows count.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// `a.b` names a field of a nested column.
    pub fn has_column(&self, name: &str) -> bool {
        let is_map = |outer| self.map_columns.iter().any(|found| same_name(found, outer));
        self.columns.iter().any(|found| same_name(found, name))
            || name.split_once('.').is_some_and(|(outer, _)| is_map(outer))
                && self.iter().any(|row| column(&row, name).is_some())
    }

    /// The rows that are not broken.
    pub fn iter(&self) -> impl Iterator<Item = Row> {
        self.rows.iter().filter_map(|(_, row)| row.as_ref().ok()).map(Columns::to_map)
    }

    pub fn take(&mut self) -> Vec<(Position, Result<Columns>)> {
        std::mem::take(&mut self.rows)
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Widened as a number, an answer of 0.1 would become 0.10000000149.
pub(crate) fn shortest_float(number: f32) -> Value {
    number.to_string().parse::<f64>().map_or(Value::Null, Value::from)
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

/// Text whose lines all end in a line feed, and whose rows are within the reading limit.
struct Lines<R> {
    text: R,
    allowance: Arc<AtomicU64>,
    after_return: bool,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowance = self.allowance.load(Relaxed);
        if allowance == 0 {
            return Err(io::Error::other(too_large()));
        }
        let count = self.text.read(buffer)?;
        self.allowance.store(allowance.saturating_sub(count as u64), Relaxed);
        if !self.after_return && !buffer[..count].contains(&b'\r') {
            return Ok(count);
        }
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
