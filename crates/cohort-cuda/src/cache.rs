//! What is slow to find out and safe to lose: compiled kernels, and which GPUs have passed their check.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;

/// A file in the user's cache folder, named after all that its content depends on.
pub struct Entry(Option<PathBuf>);

impl Entry {
    pub fn new(kind: &str, key: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), key).hash(&mut hasher);
        Self(
            dirs::cache_dir().map(|cache| cache.join(format!("cohort/cuda/{:016x}.{kind}", hasher.finish()))),
        )
    }

    /// A damaged entry counts as none.
    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = std::fs::read(self.0.as_ref()?).ok()?;
        let (content, checksum) = bytes.split_last_chunk()?;
        (crc32fast::hash(content) == u32::from_le_bytes(*checksum)).then(|| content.to_vec())
    }

    /// Where it cannot be written, the work is done again next time.
    pub fn write(&self, content: &[u8]) {
        let Some((path, folder)) = self.0.as_ref().and_then(|path| Some((path, path.parent()?))) else {
            return;
        };
        let write = || -> io::Result<()> {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[content, &crc32fast::hash(content).to_le_bytes()].concat())?;
            Ok(file.into_temp_path().persist(path)?)
        };
        write().ok();
    }
}
