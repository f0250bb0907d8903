//! `checkpoints/step-N`: written under another name and then renamed, and checked when it is read.
//! docs/checkpoints.md describes the format.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::console::tell;
use crate::error::{Error, Result};
use crate::run_folder::{CHECKPOINTS, replace_folder, unwritable};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const PREFIX: &str = "step-";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// The CRC-32 of every other file.
    #[serde(default)]
    files: BTreeMap<String, u32>,
}

/// Has `fill` write the files of a checkpoint, and then removes all but the latest `keep`.
pub fn write(run: &Path, step: usize, keep: usize, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = run.join(CHECKPOINTS);
    let path = folder.join(format!("{PREFIX}{step}"));
    fs::create_dir_all(&folder).map_err(|error| unwritable(&folder, error))?;
    replace_folder(run, &path, |new| {
        fill(new).and_then(|()| seal(new).map_err(|error| unwritable(&path, error)))
    })?;
    // The new one must be on the disk before an old one leaves it. Not every file system can promise that.
    File::open(&folder).and_then(|folder| folder.sync_all()).ok();
    latest_first(run).into_iter().skip(keep).try_for_each(|old| remove(&old))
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

pub fn is_checkpoint(path: &Path) -> bool {
    path.join(MANIFEST).exists()
}

pub fn refuse_as_model(path: &Path) -> Result<()> {
    if is_checkpoint(path) && !path.join("config.json").exists() {
        let fix = format!("`cohort export {} FOLDER` makes a model of it", path.display());
        return Err(Error::input(format!("{} is a checkpoint; {fix}", path.display())));
    }
    Ok(())
}

/// What is wrong with a checkpoint. One in a later format is not damaged, but an error.
pub fn damage(path: &Path) -> Result<Option<String>> {
    let manifest = fs::read(path.join(MANIFEST)).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    let Manifest { format, files } = match manifest {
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

pub fn checksum(path: &Path) -> io::Result<u32> {
    let (mut file, mut hasher) =
        (BufReader::with_capacity(1 << 20, File::open(path)?), crc32fast::Hasher::new());
    while let bytes @ [_, ..] = file.fill_buf()? {
        hasher.update(bytes);
        let count = bytes.len();
        file.consume(count);
    }
    Ok(hasher.finalize())
}

fn latest_first(run: &Path) -> Vec<PathBuf> {
    let entries = run.join(CHECKPOINTS).read_dir().into_iter().flatten().flatten();
    let step = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?, entry.path()))
    };
    entries.filter_map(step).collect::<BTreeMap<usize, _>>().into_values().rev().collect()
}
