//! Picking a run up again: its settings, and the checkpoint that it goes on from.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::State;
use crate::run_folder::{BEST, CHECKPOINTS, MODEL, RunFolder, checkpoint, is_cohorts};
use crate::settings::{Arguments, Purpose, Resolved, Settings};
use crate::support::console::tell;
use crate::support::error::{Error, Result};

/// The settings of `run`, under `arguments`. Its `config.yaml` may have been edited, so they are held against a
/// checkpoint's copy of it.
pub fn resolve_resuming(arguments: &Arguments, run: &Path, purpose: Purpose) -> Result<Resolved> {
    if checkpoint::is_checkpoint(run) {
        return Err(Error::input("--resume takes the run's folder, and goes on from its latest checkpoint"));
    }
    let recorded = || checkpoint::recorded_settings(run);
    arguments.resolve_resuming(run, is_cohorts(run).then(recorded).as_deref(), purpose)
}

/// The checkpoint that a run goes on from.
#[derive(Serialize, Deserialize)]
pub struct Resumed {
    /// Its name among the run's checkpoints. The leader's own path to it may be relative.
    name: PathBuf,
    pub state: State,
    /// Later ones, which are in the way once the run has begun.
    damaged: Vec<PathBuf>,
}

impl Resumed {
    /// `None` if the run starts from its beginning.
    pub fn latest(folder: &RunFolder, settings: &Settings) -> Result<Option<Self>> {
        let run = folder.path();
        let (Some(path), damaged) = checkpoint::latest(run)? else {
            if run.join(MODEL).exists() {
                return Err(Error::input(format!(
                    "{0} has a trained model but no checkpoint, so it cannot go on; start a new run with model={0}/{MODEL}",
                    run.display()
                )));
            }
            if folder.has_started() {
                tell("there is no checkpoint yet, so the run starts again");
            }
            return Ok(None);
        };
        let mut state = State::read(&path)?;
        // A rescued run has left its best model behind, so the next one that it evaluates takes that place.
        state.evaluations.best.take_if(|_| !run.join(BEST).exists());
        let done = state.counted_steps(settings);
        if let Some(steps) = settings.steps.filter(|&steps| steps < done) {
            let cause = format!("the run has taken {done} steps already, which is more than steps={steps}");
            return Err(Error::input(cause));
        }
        Ok(Some(Self { name: path.file_name().unwrap_or_default().into(), state, damaged }))
    }

    pub fn path_in(&self, folder: &RunFolder) -> PathBuf {
        folder.path().join(CHECKPOINTS).join(&self.name)
    }

    pub fn remove_damaged(&self, folder: &RunFolder) -> Result<()> {
        folder.tidy(|_| self.damaged.iter().try_for_each(|path| checkpoint::remove(path)))
    }
}
