//! Batches that were sampled before their step. They wait on disk, so memory does not grow with staleness.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use cohort_engine::Routes;
use tempfile::TempDir;

use super::batch::Batch;
use crate::run_folder::{scratch_folder, unwritable};
use crate::settings::Sync;
use crate::support::error::{Error, Result};
use crate::support::jsonl;

pub struct Queue {
    run_folder: PathBuf,
    /// `None` on-policy, where no batch waits. It is removed with the queue.
    folder: Option<TempDir>,
}

impl Queue {
    /// Makes its folder at once, so that it can never turn up in a later run of the same name.
    pub fn new(run_folder: &Path, sync: &Sync) -> Result<Self> {
        let folder = sync.samples_ahead().then(|| scratch_folder(run_folder)).transpose();
        let folder = folder.map_err(|error| unwritable(run_folder, error))?;
        Ok(Self { run_folder: run_folder.to_owned(), folder })
    }

    pub fn put(&self, batch: &Batch) -> Result<()> {
        let file = self.path(batch.step).and_then(File::create);
        file.and_then(|mut file| jsonl::write(&mut file, batch)).map_err(|error| self.fault(error))
    }

    /// The batch of `step`, which was put here. It stays, for a checkpoint to hold, until it is removed.
    pub fn get(&self, step: usize) -> Result<Batch> {
        let batch =
            self.path(step).and_then(|path| Ok(serde_json::from_reader(BufReader::new(File::open(path)?))?));
        batch.map_err(|error| self.fault(error))
    }

    /// This rank's routes of the batch of `step`. They are too large for checkpoints.
    pub fn put_routes(&self, step: usize, routes: &Routes) -> Result<()> {
        let file = self.routes_path(step).and_then(File::create);
        file.and_then(|mut file| routes.write(&mut file)).map_err(|error| self.fault(error))
    }

    /// A batch that came from a checkpoint has none.
    pub fn routes(&self, step: usize) -> Result<Routes> {
        match self.routes_path(step).and_then(File::open) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Routes::default()),
            file => file.and_then(|mut file| Routes::read(&mut file)).map_err(|error| self.fault(error)),
        }
    }

    pub fn remove(&self, step: usize) {
        self.path(step).and_then(fs::remove_file).ok();
        self.routes_path(step).and_then(fs::remove_file).ok();
    }

    pub fn copy_to(&self, checkpoint: &Path, mut steps: RangeInclusive<usize>) -> Result<()> {
        let copied =
            steps.try_for_each(|step| fs::copy(self.path(step)?, checkpoint.join(file_name(step))).map(drop));
        copied.map_err(|error| self.fault(error))
    }

    pub fn copy_from(&self, checkpoint: &Path, mut steps: RangeInclusive<usize>) -> Result<()> {
        let copied =
            steps.try_for_each(|step| fs::copy(checkpoint.join(file_name(step)), self.path(step)?).map(drop));
        copied.map_err(|error| self.fault(error))
    }

    fn path(&self, step: usize) -> io::Result<PathBuf> {
        let folder = self.folder.as_ref().ok_or_else(|| io::Error::other("the run is on-policy"))?;
        Ok(folder.path().join(file_name(step)))
    }

    fn routes_path(&self, step: usize) -> io::Result<PathBuf> {
        Ok(self.path(step)?.with_extension("routes"))
    }

    fn fault(&self, error: io::Error) -> Error {
        let is_gone = self.folder.as_ref().is_some_and(|folder| !folder.path().exists());
        let cause = if is_gone { "its folder was moved or removed".to_owned() } else { error.to_string() };
        Error::failure(format!("cannot use the queue of rollouts in {}: {cause}", self.run_folder.display()))
    }
}

fn file_name(step: usize) -> String {
    format!("batch-{step}.json")
}
