//! The checksum that tells whether a file is as it was.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

/// Its CRC-32.
pub fn checksum(path: &Path) -> io::Result<u32> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hasher = crc32fast::Hasher::new();
    while let bytes @ [_, ..] = file.fill_buf()? {
        hasher.update(bytes);
        let count = bytes.len();
        file.consume(count);
    }
    Ok(hasher.finalize())
}
