//! The files that a training run leaves.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::console::tell;
use crate::error::{Error, Result};
use crate::jsonl;
use crate::session::Session;
use crate::team::Team;

pub const CONFIG: &str = "config.yaml";
pub const PLAN: &str = "plan.json";
pub const METRICS: &str = "metrics.jsonl";
pub const ROLLOUTS: &str = "rollouts.jsonl";
pub const EVALUATIONS: &str = "evaluations.jsonl";
pub const WARNINGS: &str = "warnings.jsonl";
pub const REPORT: &str = "report.html";
pub const TENSORBOARD: &str = "tensorboard";
pub const MODEL: &str = "model";
pub const BEST: &str = "best";
pub const ADAPTER: &str = "adapter";
pub const CHECKPOINTS: &str = "checkpoints";
/// The first line of a run's `config.yaml`. Without it, `--resume` takes a folder for somebody else's.
pub const MARK: &str = "# The settings of the Cohort run in this folder.";
/// Folders whose names start so hold work in progress.
pub const SCRATCH: &str = ".unfinished-";
const LOGS: [&str; 4] = [METRICS, ROLLOUTS, EVALUATIONS, WARNINGS];

/// A new run that fails before its first result takes its files away again, and so never blocks a retry.
pub struct RunFolder {
    path: PathBuf,
    was_made: bool,
    has_started: bool,
    /// Keeps a second process out. Only the leader has it, and the others write nothing.
    lock: Option<File>,
}

impl RunFolder {
    /// Makes the leader's folder. Unless a run is resumed, it must hold nothing that a run would write.
    pub fn claim(path: &Path, resumes: bool, team: &Team) -> Result<Self> {
        let own = team.is_leader().then(|| Self::lock(path, resumes)).transpose()?;
        let path =
            team.follow(|| Ok(std::path::absolute(path).map_err(Error::input)?.into_os_string()))?.into();
        Ok(own.unwrap_or(Self { path, was_made: false, has_started: true, lock: None }))
    }

    fn lock(path: &Path, resumes: bool) -> Result<Self> {
        let refuse = |why: &str| Error::input(format!("{} {why}; choose another `output`", path.display()));
        let unusable = |error: io::Error| refuse(&format!("cannot be the run folder: {error}"));
        let was_made = !path.exists();
        fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path)).map_err(unusable)?;
        let lock = File::open(path).map_err(unusable)?;
        // Where the file system has no locks, a second new run is stopped when it finds the first one's files.
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::input(format!("{} is in use by a run that is still going", path.display())));
        }
        let has_started = resumes && is_cohorts(path);
        let mut names =
            [CONFIG, PLAN, MODEL, BEST, ADAPTER, CHECKPOINTS, REPORT, TENSORBOARD].into_iter().chain(LOGS);
        if let Some(name) = names.find(|name| !has_started && path.join(name).symlink_metadata().is_ok()) {
            return Err(refuse(&format!(
                "already holds a run ({name}), which --resume continues but nothing overwrites"
            )));
        }
        Ok(Self { path: path.to_owned(), was_made, has_started, lock: Some(lock) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Replaces a file at one stroke.
    pub fn write(&self, name: &str, content: &str) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        let (path, partial) = (self.path.join(name), self.path.join(format!("{SCRATCH}{name}")));
        let written = fs::write(&partial, content).and_then(|()| fs::rename(&partial, &path));
        written.map_err(|error| unwritable(&path, error))
    }

    /// Adds lines to a JSON Lines file.
    pub fn append(&mut self, name: &str, lines: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        self.has_started = true;
        let path = self.path.join(name);
        let file = File::options().create(true).append(true).open(&path);
        file.and_then(|file| write_lines(file, lines)).map_err(|error| unwritable(&path, error))
    }

    pub fn log_lengths(&self) -> BTreeMap<String, u64> {
        let length = |name: &str| Some((name.to_owned(), self.path.join(name).metadata().ok()?.len()));
        LOGS.into_iter().filter_map(length).collect()
    }

    /// A checkpoint says how long the logs are, so they must reach the disk before it does.
    pub fn flush_logs(&self) -> Result<()> {
        self.log_lengths().into_keys().map(|name| self.path.join(name)).try_for_each(|path| {
            File::open(&path).and_then(|file| file.sync_all()).map_err(|error| unwritable(&path, error))
        })
    }

    /// Takes away what was logged after the logs had these `lengths`, and whatever a killed process left.
    pub fn rewind(&self, lengths: &BTreeMap<String, u64>) -> Result<()> {
        for (name, found) in self.log_lengths() {
            let (path, mut length) = (self.path.join(&name), lengths.get(&name).copied().unwrap_or(0));
            if found < length {
                tell(format!("warning: {} has lost its end, which cannot be made good", path.display()));
                let lines = File::open(&path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
                let ends = lines.map_while(io::Result::ok).scan(0, |end, line| {
                    *end += line.len() as u64 + 1;
                    Some(*end)
                });
                length = ends.filter(|&end| end <= found).last().unwrap_or(0);
            }
            let cut = File::options().write(true).open(&path).and_then(|file| file.set_len(length));
            cut.map_err(|error| unwritable(&path, error))?;
        }
        for entry in self.path.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(SCRATCH) {
                fs::remove_dir_all(entry.path()).ok();
            }
        }
        Ok(())
    }

    /// Saves the model under `name`, and its adapter, if it has one, under `adapter_name`.
    pub fn save_model(&self, name: &str, adapter_name: &str, session: &mut Session) -> Result<PathBuf> {
        let (path, Session { engine, tokenizer, progress, .. }) = (self.path.join(name), session);
        if self.lock.is_none() {
            // The leader needs this rank's shard.
            engine.save(&path).and_then(|()| engine.save_adapter(&path))?;
            return Ok(path);
        }
        progress.activity(format!("saving {name}"));
        replace_folder(&self.path, &path, |new| Ok(engine.save(new).map(|()| tokenizer.save(new))??))?;
        if engine.config().adapter.is_some() {
            replace_folder(&self.path, &self.path.join(adapter_name), |new| Ok(engine.save_adapter(new)?))?;
        }
        Ok(path)
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if !self.has_started {
            [CONFIG, PLAN].iter().for_each(|name| drop(fs::remove_file(self.path.join(name))));
            fs::remove_dir_all(self.path.join(TENSORBOARD)).ok();
        }
        if self.was_made && !self.has_started {
            // This removes only an empty folder, and one that stays is harmless.
            fs::remove_dir(&self.path).ok();
        }
    }
}

pub fn is_cohorts(folder: &Path) -> bool {
    fs::read_to_string(folder.join(CONFIG)).is_ok_and(|config| config.starts_with(MARK))
}

/// Has `fill` write a folder inside `scratch_in`, and then moves it to `path`. What is at `path` is whole at
/// all times but one: between two renames.
pub fn replace_folder(scratch_in: &Path, path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let fault = |error| unwritable(path, error);
    let scratch = tempfile::TempDir::with_prefix_in(SCRATCH, scratch_in).map_err(fault)?;
    let new = scratch.path().join("new");
    fs::create_dir(&new).map_err(fault)?;
    fill(&new)?;
    if path.exists() {
        fs::rename(path, scratch.path().join("old")).map_err(fault)?;
    }
    fs::rename(new, path).map_err(fault)
}

pub fn write_lines(file: impl Write, lines: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    lines.into_iter().try_for_each(|line| jsonl::write(&mut file, &line))?;
    file.flush()
}

pub fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::failure(format!("cannot write {}: {error}", path.display()))
}
