//! How a run's folder is read, since a run or a checkpoint can be named in place of a recipe or a model.

pub mod checkpoint;
pub mod manifest;

use std::fs;
use std::path::{Path, PathBuf};

use cohort_engine::{ADAPTER_CONFIG, CHECKPOINT_WEIGHTS};

use crate::support::console::shell_word;
use crate::support::error::{Error, Result};
use crate::support::jsonl::log_lines;

pub const CONFIG: &str = "config.yaml";
/// The first line of a run's [`CONFIG`]. It tells `--resume` that the folder is not somebody else's.
pub const MARK: &str = "# The settings of the Cohort run in this folder.";
pub const MODEL: &str = "model";
pub const ADAPTER: &str = "adapter";
pub const BEST: &str = "best";
pub const PLAN: &str = "plan.json";
pub const METRICS: &str = "metrics.jsonl";
pub const CHECKPOINTS: &str = "checkpoints";
/// A file in [`MODEL`] while a checkpoint has later weights. Unlike a file's time, it survives copying.
pub const OUTDATED: &str = "outdated.txt";
/// The file that makes a folder a checkpoint.
pub const MANIFEST: &str = "manifest.json";

/// A folder that has trained weights in Cohort's own layout.
pub enum Saved<'a> {
    Run(&'a Path),
    /// It may be damaged, or its run may have removed it.
    Checkpoint(&'a Path),
}

impl<'a> Saved<'a> {
    pub fn at(name: &'a (impl AsRef<Path> + ?Sized)) -> Option<Self> {
        let path = name.as_ref();
        let has = |name| path.join(name).is_file();
        if has("config.json") || has(ADAPTER_CONFIG) {
            return None;
        }
        let is_gone = !path.exists() && checkpoint::run_of(path).is_some();
        if is_checkpoint(path) || has(CHECKPOINT_WEIGHTS) || is_gone {
            return Some(Self::Checkpoint(path));
        }
        is_run(path).then_some(Self::Run(path))
    }

    /// The run's settings as they are now. A checkpoint that has left its run has its own copy.
    pub fn config(&self) -> Result<PathBuf> {
        match *self {
            Self::Run(run) => Ok(run.join(CONFIG)),
            Self::Checkpoint(path) => checkpoint::present_settings(path),
        }
    }

    /// The same as Cohort last wrote them, if that is known.
    pub fn recorded_config(&self) -> Result<PathBuf> {
        let run = match *self {
            Self::Run(run) => Some(run.to_owned()),
            Self::Checkpoint(path) => checkpoint::run_of(path),
        };
        run.map_or_else(|| self.config(), |run| Ok(checkpoint::recorded_settings(&run)))
    }
}

pub fn is_run(path: &Path) -> bool {
    path.join(CONFIG).is_file()
}

/// A tool that edits YAML drops the [`MARK`], so a run is also known by its other files.
pub fn is_cohorts(folder: &Path) -> bool {
    let has_own_files = [CONFIG, PLAN, METRICS, CHECKPOINTS].iter().all(|name| folder.join(name).exists());
    has_own_files || fs::read_to_string(folder.join(CONFIG)).is_ok_and(|config| config.starts_with(MARK))
}

pub fn is_checkpoint(path: &Path) -> bool {
    path.join(MANIFEST).exists()
}

/// The run's [`MODEL`] or [`ADAPTER`], unless it has none or has trained further since.
pub fn current(run: &Path, name: &str) -> Option<PathBuf> {
    Some(run.join(name)).filter(|folder| folder.is_dir() && !run.join(MODEL).join(OUTDATED).exists())
}

/// The steps that the [`current`] model was trained for. `None` where the log has gone beyond the latest checkpoint:
/// the model may then be of either step.
pub fn steps_of_model(run: &Path) -> Option<usize> {
    let logged = log_lines(&run.join(METRICS)).last()?["step"].as_u64()? as usize;
    checkpoint::latest_step(run).is_none_or(|step| step == logged).then_some(logged)
}

pub fn nothing_saved(run: &Path) -> Error {
    Error::input(format!(
        "{} has no {MODEL}/ and no checkpoint yet; wait for one, or finish the run with --resume",
        run.display()
    ))
}

/// The run whose model, best model or adapter `folder` is.
pub fn run_that_saved(folder: &Path) -> Option<&Path> {
    let folder = folder.parent().filter(|parent| parent.ends_with(BEST)).unwrap_or(folder);
    let is_saved = [MODEL, ADAPTER, BEST].iter().any(|name| folder.ends_with(name));
    folder.parent().filter(|run| is_saved && is_run(run))
}

/// For a `path` that was given as a recipe to train with.
pub fn refuse_checkpoint(path: &Path) -> Result<()> {
    let Some(Saved::Checkpoint(_)) = Saved::at(path) else { return Ok(()) };
    let word = shell_word(&path.display().to_string());
    Err(Error::input(format!(
        "{word} is a checkpoint. Branch off it with --from {word}, or take only its weights with model={word}"
    )))
}
