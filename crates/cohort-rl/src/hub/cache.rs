//! A repository's folder in the cache, laid out as `huggingface_hub` does it:
//!
//! ```text
//! blobs/ETAG               a file's content
//! snapshots/COMMIT/NAME    a link to it
//! refs/main                the commit to use offline
//! .cohort/COMMIT.json      our addition: every file of the commit, cached or not
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::fault::Fault;
use super::transfer::Transfer;
use crate::support::console::tell;

pub const BRANCH: &str = "main";

/// One commit, so that an upload during our download cannot mix two versions.
pub struct Listing {
    pub commit: String,
    /// The size of each file, by its path in the repository.
    pub files: BTreeMap<String, u64>,
}

pub struct Cache {
    home: PathBuf,
    locks: PathBuf,
}

impl Cache {
    /// `name` is like `models--OWNER--NAME`.
    pub fn new(root: &Path, name: &str) -> Self {
        Self { home: root.join(name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.home.join("snapshots").join(commit)
    }

    /// The listing that `remember` saved tells a split that is cached in part from a small one. A cache that
    /// only Python has filled has none, and is taken as it is.
    pub fn recall(&self) -> Option<Listing> {
        let commit = fs::read_to_string(self.ref_path()).ok()?.trim().to_owned();
        let mut files = BTreeMap::new();
        match fs::read(self.listing_path(&commit)) {
            Ok(saved) => files = serde_json::from_slice(&saved).ok()?,
            Err(_) => list_folder(&self.snapshot(&commit), "", &mut files).ok()?,
        }
        Some(Listing { commit, files })
    }

    /// Makes this commit the one that is used offline, here and by Python.
    pub fn remember(&self, listing: &Listing) -> io::Result<()> {
        replace(&self.listing_path(&listing.commit), &Value::from_iter(listing.files.clone()).to_string())?;
        replace(&self.ref_path(), &listing.commit)
    }

    /// Puts the file `name` into a snapshot. Content that another commit has brought is not downloaded again.
    pub fn store(&self, commit: &str, name: &str, transfer: &Transfer) -> Result<(), Fault> {
        let etag = transfer.etag()?;
        let _lock = self.lock(&etag, &transfer.title);
        let link = self.snapshot(commit).join(name);
        if has_size(&link, transfer.size) {
            return Ok(());
        }
        let blob = self.home.join("blobs").join(&etag);
        if !has_size(&blob, transfer.size) {
            // Python's drafts may have holes, so ours have another name.
            let draft = blob.with_file_name(format!("{etag}.cohort.incomplete"));
            create_parent(&draft)?;
            transfer.complete(&draft)?;
            fs::rename(draft, &blob)
                .or_else(|error| has_size(&blob, transfer.size).then_some(()).ok_or(error))?;
        }
        create_parent(&link)?;
        fs::remove_file(&link).ok();
        let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
        match symlink(target, &link) {
            // Some file systems have no links.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Ok(fs::rename(blob, link)?),
            _ => Ok(()),
        }
    }

    /// The lock that Python takes too. It only saves downloading twice, so we can do without it.
    fn lock(&self, etag: &str, title: &str) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let file = File::create(self.locks.join(format!("{etag}.lock"))).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            tell(format!("Waiting for another program, which is downloading {title}"));
            file.lock().ok()?;
        }
        Some(file)
    }

    fn ref_path(&self) -> PathBuf {
        self.home.join("refs").join(BRANCH)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.home.join(".cohort").join(format!("{commit}.json"))
    }
}

pub fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|file| file.len() == size)
}

/// Names from the server become paths in the cache.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn list_folder(folder: &Path, prefix: &str, files: &mut BTreeMap<String, u64>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.file_type()?.is_dir() {
            list_folder(&entry.path(), &format!("{name}/"), files)?;
        } else {
            files.insert(name, fs::metadata(entry.path()).map_or(0, |file| file.len()));
        }
    }
    Ok(())
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Writes a small file in one step, since other programs read the cache.
fn replace(path: &Path, content: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    create_parent(path)?;
    let draft = path.with_extension(std::process::id().to_string());
    fs::write(&draft, content)?;
    fs::rename(draft, path)
}
