//! Writing `checkpoints/step-N`: under another name, and then renamed. docs/checkpoints.md describes the format.

use std::fs::{self, File};
use std::path::Path;

use crate::run_folder::{CHECKPOINTS, MODEL, RunFolder, Sink, unwritable};
use crate::settings::run_layout::OUTDATED;
pub use crate::settings::run_layout::checkpoint::{
    Checkpoint, latest, latest_before, latest_step, recorded_settings,
};
use crate::settings::run_layout::checkpoint::{PREFIX, SETTINGS, latest_first};
pub use crate::settings::run_layout::is_checkpoint;
use crate::settings::run_layout::manifest::seal;
use crate::support::error::Result;

/// Has `fill` write the files of a checkpoint, and then removes all but the latest `keep`.
pub fn write(
    run: &RunFolder,
    step: usize,
    keep: usize,
    fill: impl FnOnce(&Sink) -> Result<()>,
) -> Result<()> {
    let name = Path::new(CHECKPOINTS).join(format!("{PREFIX}{step}"));
    run.replace(&name, |sink| {
        fill(sink)?;
        sink.write(|new| {
            run.flush_logs()?;
            let sealed = fs::write(new.join(SETTINGS), run.config()).and_then(|()| seal(new));
            sealed.map_err(|error| unwritable(&run.path().join(&name), error))
        })
    })?;
    // The new one must be on the disk before an old one leaves it. Not every file system can promise that.
    File::open(run.path().join(CHECKPOINTS)).and_then(|folder| folder.sync_all()).ok();
    run.tidy(|run| {
        // A run's first checkpoint follows a model only in a rescue, where both are of one step.
        if latest_before(run, step).is_some() {
            mark_model_outdated(run);
        }
        latest_first(run).skip(keep).try_for_each(|old| remove(&old))
    })
}

/// The mark leaves with the model, when the run saves its next.
fn mark_model_outdated(run: &Path) {
    let text =
        "The run has trained further since it saved this model. Its latest checkpoint has later weights.\n";
    // Most runs have no model yet.
    fs::write(run.join(MODEL).join(OUTDATED), text).ok();
}

pub fn remove(path: &Path) -> Result<()> {
    fs::remove_dir_all(path).map_err(|error| unwritable(path, error))
}
