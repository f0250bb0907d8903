//! The parts of a run folder that settings need, since a run can be named in place of a recipe.

use std::path::Path;

use crate::support::error::{Error, Result};

pub const CONFIG: &str = "config.yaml";
/// The first line of a run's [`CONFIG`]. It tells `--resume` that the folder is not somebody else's.
pub const MARK: &str = "# The settings of the Cohort run in this folder.";
pub const MODEL: &str = "model";
pub const ADAPTER: &str = "adapter";
/// The file that makes a folder a checkpoint.
pub const MANIFEST: &str = "manifest.json";

pub fn is_checkpoint(path: &Path) -> bool {
    path.join(MANIFEST).exists()
}

/// For a `path` that was given as a model or a recipe.
pub fn refuse_checkpoint(path: &Path) -> Result<()> {
    if is_checkpoint(path) && !path.join("config.json").exists() {
        let fix = format!("`cohort export {} FOLDER` makes a model of it", path.display());
        return Err(Error::input(format!("{} is a checkpoint; {fix}", path.display())));
    }
    Ok(())
}
