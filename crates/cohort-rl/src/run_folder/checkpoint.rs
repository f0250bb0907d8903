//! `checkpoints/step-N`: written under another name and then renamed, and checked when it is read.
//! docs/checkpoints.md describes the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::run_folder::{CHECKPOINTS, RunFolder, Sink, unwritable};
use crate::settings::run_layout::MANIFEST;
pub use crate::settings::run_layout::is_checkpoint;
use crate::support::checksum::checksum;
use crate::support::console::tell;
use crate::support::error::{Error, Result};

const FORMAT: u32 = 1;
const SETTINGS: &str = "settings.yaml";
const PREFIX: &str = "step-";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// The CRC-32 of every other file.
    #[serde(default)]
    files: BTreeMap<String, u32>,
}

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
    run.tidy(|run| latest_first(run).skip(keep).try_for_each(|old| remove(&old)))
}

/// The step of the latest checkpoint, whose files are not read.
pub fn latest_step(run: &Path) -> Option<usize> {
    by_step(run).into_keys().next_back()
}

/// The latest checkpoint from before `step`, whose files are not read.
pub fn latest_before(run: &Path, step: usize) -> Option<PathBuf> {
    by_step(run).range(..step).next_back().map(|(_, path)| path.clone())
}

/// The run's `config.yaml` as Cohort last wrote it, if a checkpoint has a whole copy, or else as it is now. The first
/// release made no copies.
pub fn recorded_settings(run: &Path) -> PathBuf {
    let latest_copy = latest_first(run).find_map(|checkpoint| {
        let manifest = read_manifest(&checkpoint).ok().filter(|manifest| manifest.format <= FORMAT)?;
        let copy = checkpoint.join(SETTINGS);
        (*manifest.files.get(SETTINGS)? == checksum(&copy).ok()?).then_some(copy)
    });
    latest_copy.unwrap_or_else(|| run.join(super::CONFIG))
}

/// The latest checkpoint that is whole, and the damaged ones after it.
pub fn latest(run: &Path) -> Result<(Option<PathBuf>, Vec<PathBuf>)> {
    let mut damaged = Vec::new();
    for path in latest_first(run) {
        match damage(&path)? {
            None => return Ok((Some(path), damaged)),
            Some(cause) => tell(format!("warning: {} is damaged, and is given up: {cause}", path.display())),
        }
        damaged.push(path);
    }
    if damaged.is_empty() {
        return Ok((None, damaged));
    }
    Err(Error::input(format!(
        "every checkpoint in {} is damaged; restore one from a copy, or remove that folder to start again",
        run.join(CHECKPOINTS).display()
    )))
}

/// What is wrong with a checkpoint. One in a later format is not damaged, but an error.
pub fn damage(path: &Path) -> Result<Option<String>> {
    let Manifest { format, files } = match read_manifest(path) {
        Ok(manifest) => manifest,
        Err(cause) => return lost(&path.join(MANIFEST), cause),
    };
    if format > FORMAT {
        return Err(Error::input(format!(
            "{} has format {format}, and this version of Cohort reads up to {FORMAT}; upgrade Cohort",
            path.display()
        )));
    }
    for (name, &sum) in &files {
        match checksum(&path.join(name)) {
            Ok(found) if found == sum => {}
            Ok(_) => return Ok(Some(format!("{name} is not as it was written"))),
            Err(cause) => return lost(&path.join(name), cause),
        }
    }
    Ok(files.is_empty().then(|| format!("{MANIFEST} lists no file")))
}

fn read_manifest(checkpoint: &Path) -> io::Result<Manifest> {
    Ok(serde_json::from_slice(&fs::read(checkpoint.join(MANIFEST))?)?)
}

/// A file that is gone or garbled is damage. One that cannot be read just now may be whole.
fn lost(file: &Path, cause: io::Error) -> Result<Option<String>> {
    use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    let message = format!("cannot read {}: {cause}", file.display());
    if matches!(cause.kind(), NotFound | InvalidData | UnexpectedEof) {
        Ok(Some(message))
    } else {
        Err(Error::failure(message))
    }
}

pub fn remove(path: &Path) -> Result<()> {
    fs::remove_dir_all(path).map_err(|error| unwritable(path, error))
}

fn seal(folder: &Path) -> io::Result<()> {
    let mut files = BTreeMap::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        File::open(entry.path())?.sync_all()?;
        files.insert(entry.file_name().to_string_lossy().into_owned(), checksum(&entry.path())?);
    }
    let manifest = File::create(folder.join(MANIFEST))?;
    serde_json::to_writer_pretty(&manifest, &Manifest { format: FORMAT, files })?;
    manifest.sync_all()
}

fn latest_first(run: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    by_step(run).into_values().rev()
}

fn by_step(run: &Path) -> BTreeMap<usize, PathBuf> {
    let entries = run.join(CHECKPOINTS).read_dir().into_iter().flatten().flatten();
    let step = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?, entry.path()))
    };
    entries.filter_map(step).collect()
}
