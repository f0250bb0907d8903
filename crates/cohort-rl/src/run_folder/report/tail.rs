//! Reads each line of a growing log once.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use crate::run_folder::LogLengths;
use crate::support::error::{Error, Result};

const BUFFER_BYTES: usize = 1 << 18;

pub struct Tail {
    name: &'static str,
    offset: u64,
}

impl Tail {
    pub fn new(name: &'static str) -> Self {
        Self { name, offset: 0 }
    }

    pub fn is_behind(&self, lengths: &LogLengths) -> bool {
        self.offset < self.end(lengths)
    }

    /// Hands each new line to `take`, as far as the log's entry in `lengths`.
    pub fn read(&mut self, folder: &Path, lengths: &LogLengths, take: impl FnMut(&str)) -> Result<()> {
        if !self.is_behind(lengths) {
            return Ok(());
        }
        let path = folder.join(self.name);
        self.read_file(&path, self.end(lengths), take)
            .map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))
    }

    fn end(&self, lengths: &LogLengths) -> u64 {
        lengths.get(self.name).copied().unwrap_or(0)
    }

    fn read_file(&mut self, path: &Path, end: u64, mut take: impl FnMut(&str)) -> io::Result<()> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file.take(end - self.offset));
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0 {
            self.offset += line.len() as u64;
            take(str::from_utf8(&line).unwrap_or_default());
            line.clear();
        }
        Ok(())
    }
}
