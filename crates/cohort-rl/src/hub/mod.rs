//! Models and data sets from the Hugging Face hub, in the cache that Python's libraries use.

mod builtin;
mod cache;
mod environment;
mod fault;
mod http;
mod layout;
mod repo;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use cohort_engine::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CHECKSUM, BASE_QUANTIZATION, ModelConfig};
use cohort_tasks::{ChatOptions, PROCESSOR_FILES, TOKENIZER_FILES, Tokenizer};
use serde::Deserialize;

use crate::support::console::tell;
use crate::support::error::{Error, Result};
use environment::Hub;
use repo::{DATASET, MODEL, Repo, Snapshot};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
const CARD: &str = "README.md";

/// The folder that holds a model: `id_or_folder` itself if it is one, else the hub's model, downloaded.
/// It may hold only an adapter.
pub fn model_folder(id_or_folder: &str) -> Result<PathBuf> {
    folder_or(id_or_folder, download_model)
}

/// The same, for its config and tokenizer alone. No weights are downloaded.
pub fn description_folder(id_or_folder: &str) -> Result<PathBuf> {
    folder_or(id_or_folder, download_description)
}

fn folder_or(id_or_folder: &str, download: fn(&Hub, &str) -> Result<PathBuf>) -> Result<PathBuf> {
    let path = Path::new(id_or_folder);
    if path.is_dir() {
        Ok(path.into())
    } else if path.extension().is_some_and(|extension| extension == "gguf") {
        Err(Error::input(format!(
            "{id_or_folder} is a GGUF file, which Cohort cannot read. Name the model that it was made from: a hub id, \
             or a folder of safetensors"
        )))
    } else if path.exists() {
        Err(Error::input(format!("the model {id_or_folder} is a file; give the folder that holds {CONFIG}")))
    } else {
        download(&Hub::from_env(), id_or_folder)
    }
}

/// Downloads a model's tokenizer and chat template, and none of its weights.
pub fn tokenizer_folder(id: &str) -> Result<PathBuf> {
    Repo::new(&Hub::from_env(), MODEL, id)?.take(|snapshot| {
        fetch_tokenizer(snapshot)?;
        Ok(snapshot.folder())
    })
}

/// Downloads the files of one split of `ID[:SUBSET[:SPLIT]]`. They come in the order of their rows.
pub fn dataset_files(spec: &str, default_split: &str) -> Result<Vec<PathBuf>> {
    download_dataset(&Hub::from_env(), spec, default_split)
}

/// Whether `folder` has an adapter, and no weights for it to adapt.
pub fn is_adapter(folder: &Path) -> bool {
    folder.join(ADAPTER_CONFIG).is_file()
        && [WEIGHTS, WEIGHTS_INDEX].iter().all(|name| !folder.join(name).exists())
}

fn download_model(hub: &Hub, id: &str) -> Result<PathBuf> {
    if id.starts_with(builtin::PREFIX) {
        return Err(builtin::no_weights(id));
    }
    Repo::new(hub, MODEL, id)?.take(|snapshot| {
        if snapshot.has(ADAPTER_CONFIG) && !snapshot.has(WEIGHTS) && !snapshot.has(WEIGHTS_INDEX) {
            fetch_adapter(snapshot, hub.offline)?;
        } else {
            fetch_model(snapshot)?;
        }
        Ok(snapshot.folder())
    })
}

fn download_description(hub: &Hub, id: &str) -> Result<PathBuf> {
    if id.starts_with(builtin::PREFIX) {
        return builtin::description(hub, id);
    }
    Repo::new(hub, MODEL, id)?.take(|snapshot| {
        snapshot.require(&[CONFIG, TOKENIZER])?;
        fetch_description(snapshot)?;
        Ok(snapshot.folder())
    })
}

fn fetch_adapter(snapshot: &Snapshot, is_offline: bool) -> Result<()> {
    snapshot.require(&[ADAPTER_WEIGHTS])?;
    fetch_present(snapshot, &[ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CHECKSUM, BASE_QUANTIZATION])?;
    match fetch_present(snapshot, TOKENIZER_FILES) {
        // Earlier versions left an adapter's tokenizer on the hub, and their caches must still serve.
        Err(error) if is_offline => {
            tell(format!("warning: the adapter's own tokenizer and template may be missing: {error}"));
            Ok(())
        }
        outcome => outcome,
    }
}

/// A model that cannot be run is refused before its weights are downloaded.
fn fetch_model(snapshot: &Snapshot) -> Result<()> {
    let is_sharded = snapshot.has(WEIGHTS_INDEX) && !snapshot.has(WEIGHTS);
    snapshot.require(&[CONFIG, TOKENIZER])?;
    snapshot
        .require(&[if is_sharded { WEIGHTS_INDEX } else { WEIGHTS }])
        .map_err(|cause| Error::input(format!("{cause}. To train from random weights, add init=random")))?;
    fetch_description(snapshot)?;
    let weights = if is_sharded { shards(&snapshot.fetch(WEIGHTS_INDEX)?)? } else { [WEIGHTS.into()].into() };
    let weights: Vec<&str> = weights.iter().map(String::as_str).collect();
    snapshot.require(&weights)?;
    if !weights.iter().all(|name| snapshot.is_cached(name)) {
        Tokenizer::load(&snapshot.folder(), ChatOptions::default())?;
    }
    fetch_present(snapshot, &weights)
}

fn fetch_description(snapshot: &Snapshot) -> Result<()> {
    snapshot.fetch(CONFIG)?;
    ModelConfig::read(&snapshot.folder())?;
    fetch_tokenizer(snapshot)
}

fn fetch_tokenizer(snapshot: &Snapshot) -> Result<()> {
    fetch_present(snapshot, TOKENIZER_FILES)?;
    // Earlier versions left a processor's files on the hub, and their caches must still serve.
    if snapshot.is_only_cache() { Ok(()) } else { fetch_present(snapshot, PROCESSOR_FILES) }
}

fn fetch_present(snapshot: &Snapshot, names: &[&str]) -> Result<()> {
    names.iter().filter(|name| snapshot.has(name)).try_for_each(|name| snapshot.fetch(name).map(drop))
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
    let subset = next();
    let split = next().unwrap_or(default_split);
    if layout::is_data(id) {
        return Err(Error::input(format!("there is no file {id}; check the path")));
    }
    Repo::new(hub, DATASET, id)?.take(|snapshot| {
        let card = if snapshot.has(CARD) { read(&snapshot.fetch(CARD)?)? } else { String::new() };
        let names = layout::select(id, &card, &snapshot.names(), subset, split)?;
        names.iter().map(|name| snapshot.fetch(name)).collect()
    })
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))
}
