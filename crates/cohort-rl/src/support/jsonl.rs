//! Input and output of the JSON Lines commands: one result line for each input line, in order.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::support::error::{Error, Result};

const LINE_LIMIT_MB: usize = 64;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The lines of a log that can be read. A run that is still going may have written half of one.
pub fn log_lines(path: &Path) -> impl Iterator<Item = Value> + use<> {
    let lines = File::open(path)
        .into_iter()
        .flat_map(|file| BufReader::new(file).split(b'\n').map_while(|line| line.ok()));
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}

/// Prints `answer(record)` for every record of `input`, or of standard input.
pub fn map<I: DeserializeOwned, O: Serialize>(
    input: Option<&Path>,
    mut answer: impl FnMut(I) -> Result<O>,
) -> Result<()> {
    let mut reader = Reader::open(input)?;
    while let Some(record) = reader.read()? {
        print(&answer(record).map_err(|error| reader.locate(error))?)?;
    }
    Ok(())
}

/// Prints one line of JSON on standard output.
pub fn print(value: &impl Serialize) -> Result<()> {
    write(&mut io::stdout().lock(), value).map_err(Error::stdout)
}

/// Appends one line of JSON with a single write.
pub fn write(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    out.write_all(&line)
}

/// Reads one JSON object a line. Blank lines are skipped, and fields that the record lacks are ignored.
pub struct Reader {
    source: Box<dyn BufRead>,
    name: String,
    line: usize,
}

impl Reader {
    /// Opens `input`, or standard input when there is none or it is `-`.
    pub fn open(input: Option<&Path>) -> Result<Self> {
        let Some(path) = input.filter(|path| *path != Path::new("-")) else {
            return Ok(Self { source: Box::new(io::stdin().lock()), name: "standard input".into(), line: 0 });
        };
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| Error::input(format!("cannot open {name}: {error}")))?;
        Ok(Self { source: Box::new(BufReader::new(file)), name, line: 0 })
    }

    /// The next record, or `None` at the end of the input.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let limit = LINE_LIMIT_MB << 20;
        loop {
            let mut bytes = Vec::new();
            let read = (&mut self.source).take(limit as u64 + 1).read_until(b'\n', &mut bytes);
            if read.map_err(|error| Error::input(format!("cannot read {}: {error}", self.name)))? == 0 {
                return Ok(None);
            }
            self.line += 1;
            if bytes.len() > limit {
                return Err(self.fault(format!("the line is longer than the limit of {LINE_LIMIT_MB} MB")));
            }
            let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).trim_ascii_end();
            if !bytes.is_empty() {
                return self.parse(bytes).map(Some);
            }
        }
    }

    /// All records, each as `check` returns it.
    pub fn read_all<I: DeserializeOwned, T>(mut self, check: impl Fn(I) -> Result<T>) -> Result<Records<T>> {
        let mut by_line = Vec::new();
        while let Some(record) = self.read()? {
            by_line.push((self.line, check(record).map_err(|error| self.locate(error))?));
        }
        Ok(Records { reader: self, by_line })
    }

    /// An input error that points at the line read last.
    pub fn fault(&self, cause: impl Display) -> Error {
        Error::input(format!("{}, line {}: {cause}", self.name, self.line))
    }

    /// Points an input error at the line read last. Other errors are not the line's fault.
    pub fn locate(&self, error: Error) -> Error {
        match error {
            Error::Input(cause) => self.fault(cause),
            other => other,
        }
    }

    fn parse<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        let text = str::from_utf8(bytes).map_err(|_| self.fault("not UTF-8 text; save the file as UTF-8"))?;
        // serde would also fill a record from an array, by position.
        if !text.trim_start().starts_with('{') {
            return Err(self.fault("expected one JSON object on each line"));
        }
        serde_json::from_str(text).map_err(|error| {
            let cause = error.to_string().replace("at line 1 column", "at column");
            let hint = if error.is_eof() { "; each object must be on one line" } else { "" };
            self.fault(format!("{cause}{hint}"))
        })
    }
}

/// Records that still know their lines, for checks that have to wait.
pub struct Records<T> {
    reader: Reader,
    by_line: Vec<(usize, T)>,
}

impl<T> Records<T> {
    /// Each as `check` returns it.
    pub fn checked<U>(self, check: impl Fn(T) -> Result<U>) -> Result<Vec<U>> {
        let Self { mut reader, by_line } = self;
        let located = |(line, record)| {
            reader.line = line;
            check(record).map_err(|error| reader.locate(error))
        };
        by_line.into_iter().map(located).collect()
    }
}
