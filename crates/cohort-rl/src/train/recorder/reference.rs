//! The reference of a KL term, where that is not the starting model. Every checkpoint then holds it too.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};

use cohort_engine::Engine;
use tempfile::TempDir;

use super::Recorder;
use crate::run_folder::checkpoint::Checksums;
use crate::run_folder::{scratch_folder, unwritable};
use crate::support::checksum::checksum;
use crate::support::error::Result;

const FILE: &str = "reference.safetensors";

/// Holds the file for each checkpoint to take.
pub struct StoredReference {
    folder: TempDir,
    checksum: OnceCell<u32>,
}

impl Recorder<'_> {
    /// Makes the present weights the reference, if the algorithm has one.
    pub fn adopt_reference(&mut self, engine: &mut Engine) -> Result<()> {
        if !self.settings.algorithm.needs_reference() {
            return Ok(());
        }
        let file = self.new_reference_file()?;
        Ok(engine.adopt_reference(file.as_deref())?)
    }

    /// Takes the reference of `checkpoint`, and says whether it had one.
    pub fn restore_reference(&mut self, engine: &mut Engine, checkpoint: &Path) -> Result<bool> {
        let stored = checkpoint.join(FILE);
        if !stored.exists() {
            return Ok(false);
        }
        engine.restore_reference(&stored)?;
        self.new_reference_file()?.map_or(Ok(()), |file| link(&stored, &file))?;
        Ok(true)
    }

    /// Gives its checksum, for which only the first call reads it.
    pub(super) fn copy_reference_to(&self, checkpoint: &Path) -> Result<Checksums> {
        let Some(reference) = &self.reference else { return Ok(Checksums::new()) };
        let file = reference.folder.path().join(FILE);
        link(&file, &checkpoint.join(FILE))?;
        let sum = reference.checksum.get().map_or_else(|| checksum(&file), |&known| Ok(known));
        let sum = sum.map_err(|error| unwritable(checkpoint, error))?;
        Ok([(FILE.to_owned(), *reference.checksum.get_or_init(|| sum))].into())
    }

    /// `None` where no checkpoint will want it.
    fn new_reference_file(&mut self) -> Result<Option<PathBuf>> {
        if !self.team.is_leader() || !self.settings.save.writes_checkpoints() {
            return Ok(None);
        }
        let run = self.folder.path();
        let folder = scratch_folder(run).map_err(|error| unwritable(run, error))?;
        let reference = self.reference.insert(StoredReference { folder, checksum: OnceCell::new() });
        Ok(Some(reference.folder.path().join(FILE)))
    }
}

/// The file never changes, so all checkpoints share its bytes where the file system allows.
fn link(from: &Path, to: &Path) -> Result<()> {
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop)).map_err(|error| unwritable(to, error))
}
