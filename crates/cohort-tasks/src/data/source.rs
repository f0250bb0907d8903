//! Which files a data setting means.

use std::fmt;
use std::path::{Path, PathBuf};

use super::rows::Format;
use super::{Games, saved};
use crate::countdown::puzzles;
use crate::error::{Error, Result, listing};

/// Files that the `datasets` library leaves beside the rows.
const METADATA: &[&str] = &["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev", "eval"];
const FOLDER_DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Test,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Compiled in.
    Arithmetic(Split),
    Orders(Split),
    /// Puzzles of this many numbers.
    Countdown(usize, Split),
    /// Rows that hold only a `seed`, for environments that make up their own tasks.
    Seeds(Split),
    Games(Games),
    /// Shards, in order.
    Files(Vec<PathBuf>),
}

impl Source {
    /// `None` when `spec` names nothing on this machine, but could name a data set on the hub.
    pub fn local(spec: &str, split: Split) -> Result<Option<Self>> {
        let path = Path::new(spec);
        let source = match spec.strip_prefix("builtin:") {
            Some(name) => builtin(name, split).ok_or_else(|| {
                let known = listing([
                    "builtin:arithmetic",
                    "builtin:orders",
                    "builtin:countdown3",
                    "builtin:countdown4",
                    "builtin:countdown5",
                    "builtin:countdown6",
                    "builtin:seeds",
                    "builtin:alfworld",
                ]);
                Error::input(format!("there is no `{spec}`; the built-in data sets are {known}"))
            })?,
            None if path.is_dir() => match Games::in_folder(path, split) {
                Some(games) => Self::Games(games),
                None => Self::Files(shards(path, split)?),
            },
            None if path.exists() => Self::Files(vec![path.to_owned()]),
            None if could_be_hub_id(spec) => return Ok(None),
            None => {
                let hint =
                    if spec.contains([',', '*']) { "; write several as [a.jsonl,b.jsonl]" } else { "" };
                return Err(Error::input(format!("there is no data file or folder `{spec}`{hint}")));
            }
        };
        Ok(Some(source))
    }
}

/// `NAME`, or `NAME:SPLIT`.
fn builtin(spec: &str, split: Split) -> Option<Source> {
    let (name, part) = spec.split_once(':').map_or((spec, None), |(name, part)| (name, Some(part)));
    let named_split = match part {
        None => Some(split),
        Some("train") => Some(Split::Train),
        Some("test") => Some(Split::Test),
        Some(_) => None,
    };
    match name {
        "arithmetic" => named_split.map(Source::Arithmetic),
        "orders" => named_split.map(Source::Orders),
        "seeds" => named_split.map(Source::Seeds),
        "alfworld" => Some(Source::Games(Games::downloaded(part, split))),
        _ => {
            let size = puzzles::SIZES.into_iter().find(|size| name == format!("countdown{size}"))?;
            named_split.map(|split| Source::Countdown(size, split))
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Arithmetic(_) => f.write_str("builtin:arithmetic"),
            Self::Orders(_) => f.write_str("builtin:orders"),
            Self::Countdown(size, _) => write!(f, "builtin:countdown{size}"),
            Self::Seeds(_) => f.write_str("builtin:seeds"),
            Self::Games(games) => games.folder.display().fmt(f),
            Self::Files(paths) => match paths.as_slice() {
                [one] => one.display().fmt(f),
                several => f.write_str(&listing(several.iter().map(|path| path.display()))),
            },
        }
    }
}

fn could_be_hub_id(spec: &str) -> bool {
    let id = spec.split(':').next().unwrap_or(spec);
    id.starts_with(char::is_alphanumeric)
        && !id.ends_with('/')
        && id.matches('/').count() <= 1
        && Format::of(Path::new(id)).is_none()
}

/// The split's files that lie nearest the top of `folder`, in the order of their names.
fn shards(folder: &Path, split: Split) -> Result<Vec<PathBuf>> {
    let refuse = |problem: &str, files: &[PathBuf]| {
        let files = listing(files.iter().map(|file| file.display()));
        Error::input(format!("{} {problem}: {files}. Name the file or folder to use", folder.display()))
    };
    let mut found = saved::shards(folder)?;
    if found.is_empty() {
        find_data_files(folder, Path::new(""), &mut found)?;
    }
    if found.is_empty() {
        found = saved::shards_below(folder);
    }
    if found.is_empty() {
        let formats = Format::NAMES;
        return Err(Error::input(format!(
            "{} holds no data files; Cohort reads {formats}. In a folder, .arrow files count only if `save_to_disk` \
             wrote them",
            folder.display()
        )));
    }
    found.sort();

    let mut files = of_split(&found, split);
    let depth = |file: &PathBuf| file.components().count();
    let Some(nearest) = files.iter().map(depth).min() else {
        let name = if split == Split::Train { "training" } else { "test" };
        return Err(refuse(&format!("has no {name} split among"), &found));
    };
    files.retain(|file| depth(file) == nearest);
    if files.iter().any(|file| file.parent() != files[0].parent()) {
        return Err(refuse("holds several subsets", &files));
    }
    if files.iter().any(|file| Format::of(file) != Format::of(&files[0])) {
        return Err(refuse("holds several formats", &files));
    }
    Ok(files.iter().map(|file| folder.join(file)).collect())
}

/// The files whose path names the split; all of them when no path names any split.
fn of_split(files: &[PathBuf], split: Split) -> Vec<PathBuf> {
    let named = |words: &[&str]| -> Vec<PathBuf> {
        let has_word = |file: &&PathBuf| {
            let path = file.to_string_lossy().to_lowercase();
            path.split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
        };
        files.iter().filter(has_word).cloned().collect()
    };
    let train = named(&["train", "training"]);
    let test = named(&["test"]);
    let validation = named(VALIDATION);
    match split {
        _ if train.is_empty() && test.is_empty() && validation.is_empty() => files.to_vec(),
        Split::Train => train,
        Split::Test if test.is_empty() => validation,
        Split::Test => test,
    }
}

/// Collects paths relative to `root`.
fn find_data_files(root: &Path, inside: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    let folder = root.join(inside);
    for entry in folder.read_dir().map_err(|cause| Error::unreadable(&folder, cause))? {
        let name = entry.map_err(|cause| Error::unreadable(&folder, cause))?.file_name();
        let path = inside.join(&name);
        let name = name.to_string_lossy().to_lowercase();
        // A .txt file is a table only when it is named outright: in a folder it is usually notes.
        if name.starts_with(['.', '_', '~']) || name.ends_with(".txt") || METADATA.contains(&name.as_str()) {
            continue;
        }
        if root.join(&path).is_dir() {
            if path.components().count() <= FOLDER_DEPTH {
                find_data_files(root, &path, found)?;
            }
        } else if Format::of(&path).is_some_and(|format| format != Format::Arrow) {
            found.push(path);
        }
    }
    Ok(())
}
