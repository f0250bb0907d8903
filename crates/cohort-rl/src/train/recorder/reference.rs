//! The reference of a KL term, where that is not the starting model. Every checkpoint then holds it too.

use std::fs;
use std::path::{Path, PathBuf};

use cohort_engine::Engine;

use super::Recorder;
use crate::run_folder::{scratch_folder, unwritable};
use crate::support::error::Result;

const FILE: &str = "reference.safetensors";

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

    pub(super) fn copy_reference_to(&self, checkpoint: &Path) -> Result<()> {
        self.reference
            .as_ref()
            .map_or(Ok(()), |folder| link(&folder.path().join(FILE), &checkpoint.join(FILE)))
    }

    /// `None` where no checkpoint will want it.
    fn new_reference_file(&mut self) -> Result<Option<PathBuf>> {
        if !self.team.is_leader() || !self.settings.save.writes_checkpoints() {
            return Ok(None);
        }
        let run = self.folder.path();
        let folder = scratch_folder(run).map_err(|error| unwritable(run, error))?;
        Ok(Some(self.reference.insert(folder).path().join(FILE)))
    }
}

/// The file never changes, so all checkpoints share its bytes where the file system allows.
fn link(from: &Path, to: &Path) -> Result<()> {
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop)).map_err(|error| unwritable(to, error))
}
