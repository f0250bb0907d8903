//! The files that a training run leaves: its logs and models, each `checkpoint`, its `status`, its `report`, and what `trackers` read.

pub mod checkpoint;
pub mod report;
mod state_writer;
pub mod status;
pub mod trackers;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::TempDir;

use self::status::{Stage, Status};
use crate::ranks::Team;
pub use crate::settings::run_layout::{ADAPTER, BEST, CHECKPOINTS, CONFIG, METRICS, MODEL, PLAN, is_cohorts};
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::interrupt::{self, Watch};
use crate::support::jsonl;

pub const ROLLOUTS: &str = "rollouts.jsonl";
pub const EVALUATIONS: &str = "evaluations.jsonl";
pub const WARNINGS: &str = "warnings.jsonl";
pub const REPORT: &str = "report.html";
pub const STATUS: &str = "status.json";
pub const TENSORBOARD: &str = "tensorboard";
/// Folders whose names start so hold work in progress.
const SCRATCH: &str = ".unfinished-";
const LOGS: [&str; 4] = [METRICS, ROLLOUTS, EVALUATIONS, WARNINGS];

/// The length of each log, in bytes.
pub type LogLengths = BTreeMap<String, u64>;

/// Every rank has one and makes the same calls, but only the leader's writes. It writes only while its path leads
/// to the folder that it claimed.
///
/// A new run that fails before its first result takes its files away again, and so never blocks a retry.
pub struct RunFolder {
    path: PathBuf,
    /// The text of `config.yaml`, whatever has been done to the file.
    config: String,
    was_made: bool,
    has_started: bool,
    /// The open folder, which keeps a second process out. `None` on followers.
    lock: Option<File>,
}

/// A new folder that all ranks fill together. It is null on followers.
pub struct Sink<'a>(Option<&'a Path>);

impl Sink<'_> {
    pub fn write(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.0.map_or(Ok(()), write)
    }

    pub fn folder(&self) -> Option<&Path> {
        self.0
    }
}

impl RunFolder {
    /// Makes the leader's folder. Unless a run is resumed, it must hold nothing that a run would write.
    pub fn claim(path: &Path, config: String, resumes: bool, team: &Team) -> Result<Self> {
        let own = team.is_leader().then(|| Self::lock(path, config, resumes)).transpose()?;
        let path = team.follow("the run's folder", || {
            Ok(std::path::absolute(path).map_err(Error::input)?.into_os_string())
        })?;
        Ok(own.unwrap_or_else(|| Self::null(path.into())))
    }

    fn null(path: PathBuf) -> Self {
        Self { path, config: String::new(), was_made: false, has_started: true, lock: None }
    }

    fn lock(path: &Path, config: String, resumes: bool) -> Result<Self> {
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
        // The status of a run whose other files were cleared away is worth nothing.
        let foreign_status = Status::stored_in(path).is_none().then_some(STATUS);
        let own_names = [CONFIG, PLAN, MODEL, BEST, ADAPTER, CHECKPOINTS, REPORT, TENSORBOARD];
        let mut names = own_names.into_iter().chain(LOGS).chain(foreign_status);
        if let Some(name) = names.find(|name| !has_started && path.join(name).symlink_metadata().is_ok()) {
            return Err(refuse(&match is_cohorts(path) {
                true => {
                    format!("already holds a run ({name}), which --resume continues but nothing overwrites")
                }
                false => format!("has its own {name}, which a run would overwrite"),
            }));
        }
        let folder = Self { path: path.to_owned(), config, was_made, has_started, lock: Some(lock) };
        if !has_started {
            folder.write(CONFIG, &folder.config)?;
        }
        Ok(folder)
    }

    /// A new folder in `parent` with the same settings, for the work that this one cannot take. It stays only if
    /// it is told to [`Self::keep`].
    pub fn substitute_in(&self, parent: &Path) -> Result<Self> {
        if self.lock.is_none() {
            return Ok(Self::null(self.path.clone()));
        }
        let name = self.path.file_name().unwrap_or("run".as_ref()).display();
        let made = TempDir::with_prefix_in(format!("{name}-rescued-"), parent);
        let mut made = made.map_err(|error| unwritable(parent, error))?;
        let mut substitute = Self::lock(made.path(), self.config.clone(), false)?;
        made.disable_cleanup(true);
        substitute.was_made = true;
        Ok(substitute)
    }

    pub fn keep(&mut self) {
        self.has_started = true;
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn config(&self) -> &str {
        &self.config
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Fails unless the folder is where it was, still holds the run, and takes new files.
    pub fn check(&self) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        self.check_is_own()?;
        if !self.path.join(CONFIG).exists() {
            return Err(self.lost(&format!("has lost its {CONFIG}")));
        }
        tempfile::tempfile_in(&self.path).map(drop).map_err(|error| unwritable(&self.path, error))
    }

    /// Has a step stop as soon as the folder fails its [`Self::check`].
    pub fn watch(&self) -> Option<Watch> {
        let view = self.view().ok()??;
        Some(interrupt::watch(move || view.check()))
    }

    /// The same folder, for another thread. `None` on followers.
    fn view(&self) -> io::Result<Option<Self>> {
        let Some(lock) = &self.lock else { return Ok(None) };
        let mut view = Self::null(self.path.clone());
        view.lock = Some(lock.try_clone()?);
        Ok(Some(view))
    }

    /// No other folder can get the inode of one that is held open.
    fn check_is_own(&self) -> Result<()> {
        let Some(lock) = &self.lock else { return Ok(()) };
        let identity = |folder: fs::Metadata| (folder.dev(), folder.ino());
        match self.path.metadata().map(identity) {
            Ok(found) if lock.metadata().map(identity).ok() == Some(found) => Ok(()),
            Ok(_) => Err(self.lost("was replaced by another")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.lost("was moved or removed")),
            Err(error) => Err(unwritable(&self.path, error)),
        }
    }

    fn lost(&self, how: &str) -> Error {
        Error::failure(format!("the run's folder {} {how} while the run was going", self.path.display()))
    }

    /// Replaces a file at one stroke.
    pub fn write(&self, name: &str, content: &str) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        let path = self.path.join(name);
        self.check_is_own()?;
        let scratch = scratch_folder(&self.path).map_err(|error| unwritable(&path, error))?;
        self.check_is_own()?;
        let partial = scratch.path().join(name);
        let written = fs::write(&partial, content).and_then(|()| fs::rename(&partial, &path));
        written.map_err(|error| unwritable(&path, error))
    }

    fn write_status(&self, status: &Status) -> Result<()> {
        self.write(STATUS, &(serde_json::to_string(status).map_err(Error::failure)? + "\n"))
    }

    /// Replaces the folder `name` with the one that `fill` writes.
    pub fn replace(&self, name: impl AsRef<Path>, fill: impl FnOnce(&Sink) -> Result<()>) -> Result<()> {
        if self.lock.is_none() {
            return fill(&Sink(None));
        }
        self.check()?;
        replace_folder(&self.path, &self.path.join(name), |new| {
            // Filling takes long enough for the run's folder to be exchanged meanwhile.
            fill(&Sink(Some(new))).and_then(|()| self.check_is_own())
        })
    }

    /// Has the leader `tidy` the folder.
    pub fn tidy(&self, tidy: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        self.check().and_then(|()| tidy(&self.path))
    }

    /// Adds lines to a JSON Lines file.
    pub fn append(&mut self, name: &str, lines: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        if self.lock.is_none() {
            return Ok(());
        }
        self.keep();
        let path = self.path.join(name);
        self.check()?;
        let file = File::options().create(true).append(true).open(&path);
        // Now the file is known to be the run's own, wherever it goes.
        self.check_is_own()?;
        file.and_then(|file| write_lines(file, lines)).map_err(|error| unwritable(&path, error))
    }

    pub fn log_lengths(&self) -> LogLengths {
        log_lengths(&self.path)
    }

    /// A checkpoint says how long the logs are, so they must reach the disk before it does.
    pub fn flush_logs(&self) -> Result<()> {
        self.log_lengths().into_keys().map(|name| self.path.join(name)).try_for_each(|path| {
            File::open(&path).and_then(|file| file.sync_all()).map_err(|error| unwritable(&path, error))
        })
    }

    /// Takes away what was logged after `step`, when the logs had these `lengths`, and whatever a killed process left.
    pub fn rewind(&self, step: usize, lengths: &LogLengths) -> Result<()> {
        self.tidy(|folder| {
            // How the run ended before no longer holds. A lasting fault is told when the status is next written.
            fs::remove_file(folder.join(STATUS)).ok();
            if self.has_started {
                self.write_status(&Status::new(Stage::Running, step, None)).ok();
            }
            for (name, found) in self.log_lengths() {
                cut_log(&folder.join(&name), found, lengths.get(&name).copied().unwrap_or(0))?;
            }
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                if entry.file_name().to_string_lossy().starts_with(SCRATCH) {
                    fs::remove_dir_all(entry.path()).ok();
                }
            }
            Ok(())
        })
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if self.has_started || self.check_is_own().is_err() {
            return;
        }
        [CONFIG, PLAN].iter().for_each(|name| drop(fs::remove_file(self.path.join(name))));
        fs::remove_dir_all(self.path.join(TENSORBOARD)).ok();
        if self.was_made {
            // This removes only an empty folder, and one that stays is harmless.
            fs::remove_dir(&self.path).ok();
        }
    }
}

fn log_lengths(folder: &Path) -> LogLengths {
    let length = |name: &str| Some((name.to_owned(), folder.join(name).metadata().ok()?.len()));
    LOGS.into_iter().filter_map(length).collect()
}

/// Cuts a log of `found` bytes to `length`, or to its last whole line if it is shorter.
fn cut_log(path: &Path, found: u64, mut length: u64) -> Result<()> {
    if found < length {
        tell(format!("warning: {} has lost its end, which cannot be made good", path.display()));
        let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
        let ends = lines.map_while(io::Result::ok).scan(0, |end, line| {
            *end += line.len() as u64 + 1;
            Some(*end)
        });
        length = ends.filter(|&end| end <= found).last().unwrap_or(0);
    }
    let cut = File::options().write(true).open(path).and_then(|file| file.set_len(length));
    cut.map_err(|error| unwritable(path, error))
}

/// A hidden folder that is removed when it is dropped, or else when the run is resumed.
pub fn scratch_folder(parent: &Path) -> io::Result<TempDir> {
    TempDir::with_prefix_in(SCRATCH, parent)
}

/// Has `fill` write a folder inside `scratch_in`, and then moves it to `path`. What is at `path` is whole at
/// all times but one: between two renames.
pub fn replace_folder(scratch_in: &Path, path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let staged = Staged::new(scratch_in).map_err(|error| unwritable(path, error))?;
    fill(&staged.folder())?;
    staged.move_to(path)
}

/// A folder that is being filled out of sight. Dropping it removes that.
struct Staged(TempDir);

impl Staged {
    fn new(scratch_in: &Path) -> io::Result<Self> {
        let staged = Self(scratch_folder(scratch_in)?);
        fs::create_dir(staged.folder())?;
        Ok(staged)
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("new")
    }

    fn move_to(self, path: &Path) -> Result<()> {
        let fault = |error| unwritable(path, error);
        if path.exists() {
            fs::rename(path, self.0.path().join("old")).map_err(fault)?;
        }
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::rename(self.folder(), path))
            .map_err(fault)
    }
}

pub fn write_lines(file: impl Write, lines: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    lines.into_iter().try_for_each(|line| jsonl::write(&mut file, &line))?;
    file.flush()
}

pub fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::failure(format!("cannot write {}: {error}", path.display()))
}
