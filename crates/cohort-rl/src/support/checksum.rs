//! The checksum that tells whether a file is as it was.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

/// Takes the CRC-32 of what it is given.
#[derive(Default)]
pub struct ChecksumWriter(pub crc32fast::Hasher);

impl Write for ChecksumWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Its CRC-32.
pub fn checksum(path: &Path) -> io::Result<u32> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut sum = ChecksumWriter::default();
    io::copy(&mut file, &mut sum)?;
    Ok(sum.0.finalize())
}
