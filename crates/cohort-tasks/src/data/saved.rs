//! Folders that `save_to_disk` of the `datasets` library wrote.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// The `state.json` of a `Dataset`. Its folder may hold other Arrow files too, which are caches.
#[derive(Deserialize)]
struct State {
    #[serde(rename = "_data_files")]
    shards: Vec<Shard>,
}

#[derive(Deserialize)]
struct Shard {
    filename: PathBuf,
}

/// The `dataset_dict.json` of a `DatasetDict`, which has a folder for each split.
#[derive(Deserialize)]
struct Splits {
    splits: Vec<PathBuf>,
}

/// The shards of all splits, relative to `folder`. Empty if it is no such folder.
pub(super) fn shards(folder: &Path) -> Result<Vec<PathBuf>> {
    let Some(Splits { splits }) = read(&folder.join("dataset_dict.json")) else {
        return Ok(of_dataset(folder).collect());
    };
    // Another split would take the place of one that is damaged.
    let mut states = splits.iter().map(|split| folder.join(split).join("state.json"));
    match states.find(|state| read::<State>(state).is_none()) {
        Some(state) => {
            Err(Error::input(format!("{} is missing or damaged; save the data set again", state.display())))
        }
        None => Ok(in_subfolders(folder, splits)),
    }
}

/// The same for the data sets that were saved side by side in `folder`.
pub(super) fn shards_below(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    in_subfolders(folder, entries.map(|entry| entry.file_name().into()))
}

fn in_subfolders(folder: &Path, names: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let of_one = |name: PathBuf| of_dataset(&folder.join(&name)).map(move |shard| name.join(shard));
    names.into_iter().flat_map(of_one).collect()
}

fn of_dataset(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let state = read::<State>(&folder.join("state.json"));
    state.into_iter().flat_map(|state| state.shards).map(|shard| shard.filename)
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}
