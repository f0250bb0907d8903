//! Models and data sets from the Hugging Face hub, in the cache that Python's libraries use.

mod layout;
mod progress;
mod repo;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use cohort_engine::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CHECKSUM, ModelConfig};
use cohort_tasks::TOKENIZER_FILES;
use serde::Deserialize;

use crate::error::{Error, Result};
use repo::{Hub, Kind, Repo};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
const CARD: &str = "README.md";

/// The folder that holds a model: `id_or_folder` itself if it is one, else the hub's model, downloaded.
/// It may hold only an adapter.
pub fn model_folder(id_or_folder: &str) -> Result<PathBuf> {
    let path = Path::new(id_or_folder);
    crate::checkpoint::refuse_as_model(path)?;
    if path.is_dir() {
        Ok(path.into())
    } else if path.exists() {
        Err(Error::input(format!("the model {id_or_folder} is a file; give the folder that holds {CONFIG}")))
    } else {
        download_model(&Hub::from_env()?, id_or_folder)
    }
}

/// Downloads the files of one split of `ID[:SUBSET[:SPLIT]]`. They come in the order of their rows.
pub fn dataset_files(spec: &str, default_split: &str) -> Result<Vec<PathBuf>> {
    download_dataset(&Hub::from_env()?, spec, default_split)
}

/// Whether `folder` has an adapter, and no weights for it to adapt.
pub fn is_adapter(folder: &Path) -> bool {
    folder.join(ADAPTER_CONFIG).is_file()
        && [WEIGHTS, WEIGHTS_INDEX].iter().all(|name| !folder.join(name).exists())
}

fn download_model(hub: &Hub, id: &str) -> Result<PathBuf> {
    let repo = Repo::open(hub, Kind::Model, id)?;
    if repo.has(ADAPTER_CONFIG) && !repo.has(WEIGHTS) && !repo.has(WEIGHTS_INDEX) {
        repo.require(&[ADAPTER_WEIGHTS])?;
        for name in [ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CHECKSUM].iter().filter(|name| repo.has(name)) {
            repo.fetch(name)?;
        }
        return Ok(repo.finish());
    }
    let weights = if repo.has(WEIGHTS_INDEX) && !repo.has(WEIGHTS) { WEIGHTS_INDEX } else { WEIGHTS };
    repo.require(&[CONFIG, TOKENIZER, weights])?;
    // A model that cannot be run is refused before its weights are downloaded.
    ModelConfig::read(&repo.fetch(CONFIG)?.with_file_name(""))?;
    for name in TOKENIZER_FILES.iter().filter(|name| repo.has(name)) {
        repo.fetch(name)?;
    }
    let path = repo.fetch(weights)?;
    if weights == WEIGHTS_INDEX {
        let shards = shards(&path)?;
        repo.require(&shards.iter().map(String::as_str).collect::<Vec<_>>())?;
        shards.iter().try_for_each(|shard| repo.fetch(shard).map(drop))?;
    }
    Ok(repo.finish())
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let parsed: Index = serde_json::from_str(&read(index)?)
        .map_err(|error| Error::input(format!("{} does not list the shards: {error}", index.display())))?;
    Ok(parsed.weight_map.into_values().collect())
}

fn download_dataset(hub: &Hub, spec: &str, default_split: &str) -> Result<Vec<PathBuf>> {
    let mut parts = spec.splitn(3, ':');
    let id = parts.next().unwrap_or(spec);
    let mut next = || parts.next().filter(|part| !part.is_empty());
    let (subset, split) = (next(), next().unwrap_or(default_split));
    if layout::is_data(id) {
        return Err(Error::input(format!("there is no file {id}; check the path")));
    }
    let repo = Repo::open(hub, Kind::Dataset, id)?;
    let card = if repo.has(CARD) { read(&repo.fetch(CARD)?)? } else { String::new() };
    let names = layout::select(id, &card, &repo.names(), subset, split)?;
    let files = names.iter().map(|name| repo.fetch(name)).collect::<Result<_>>()?;
    repo.finish();
    Ok(files)
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))
}
