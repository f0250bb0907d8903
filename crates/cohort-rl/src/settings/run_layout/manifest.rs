//! The list of a checkpoint's files, which tells whether they are as they were written.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::MANIFEST;
use crate::support::checksum::checksum;
use crate::support::error::{Error, Result};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// The CRC-32 of every other file.
    #[serde(default)]
    files: BTreeMap<String, u32>,
}

/// Flushes the files in `folder` to the disk, and lists them. It reads only those that are not among the known `files`.
pub fn seal(folder: &Path, mut files: BTreeMap<String, u32>) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        File::open(entry.path())?.sync_all()?;
        if let Entry::Vacant(unknown) = files.entry(entry.file_name().to_string_lossy().into_owned()) {
            unknown.insert(checksum(&entry.path())?);
        }
    }
    let manifest = File::create(folder.join(MANIFEST))?;
    serde_json::to_writer_pretty(&manifest, &Manifest { format: FORMAT, files })?;
    manifest.sync_all()
}

/// Whether the checkpoint has the file `name` as it was written. Its other files are not read.
pub fn has_whole(checkpoint: &Path, name: &str) -> bool {
    let manifest = read_manifest(checkpoint).ok().filter(|manifest| manifest.format <= FORMAT);
    let listed = manifest.and_then(|manifest| manifest.files.get(name).copied());
    listed.is_some() && listed == checksum(&checkpoint.join(name)).ok()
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
