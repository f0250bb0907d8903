//! A checkpoint as a model or an adapter: what `cohort export` would write, with the weights left where they are.

use std::path::{Path, PathBuf};

use cohort_engine::{Adapter, AdapterStart, ModelConfig, Start};
use cohort_tasks::TokenizerFiles;
use serde::Deserialize;
use tempfile::TempDir;

use super::Model;
use super::adapter::{OwnTokenizer, StoredAdapter, is_wanted};
use super::identity::Identity;
use super::locate::{Located, Lookup};
use crate::ranks::Team;
use crate::settings::run_layout::checkpoint::{Checkpoint, read_state};
use crate::settings::{DeviceKind, Init, Settings};
use crate::support::console::shell_word;
use crate::support::error::{Error, Result};

/// A checkpoint, with the model that its run started from.
pub struct CheckpointModel {
    path: PathBuf,
    steps: usize,
    start: Model,
    /// Such a checkpoint is a model without its run's prompt, like the one that its run saved.
    predates_saved_settings: bool,
}

/// The part of a checkpoint's state that is about its model.
#[derive(Deserialize)]
struct State {
    steps: usize,
    ground: Identity,
}

impl Model {
    /// The one that the checkpoint's run started from, as that run opened it. It serves only to export.
    pub fn behind(checkpoint: &Checkpoint) -> Result<Self> {
        open_start(checkpoint, &read_state::<State>(&checkpoint.path)?.ground, &Lookup::default())
    }
}

impl CheckpointModel {
    /// `path` is a checkpoint, or a run for its latest.
    pub fn open(path: &Path, lookup: &Lookup) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let State { steps, ground } = read_state(&checkpoint.path)?;
        let start = open_start(&checkpoint, &ground, lookup).map_err(|cause| match cause {
            Error::Input(cause) if lookup.through.is_empty() => {
                let word = shell_word(&checkpoint.path.display().to_string());
                Error::input(format!(
                    "{word} needs {}, which its run started from: {cause}\nIf that is now elsewhere, `cohort export \
                     {word} FOLDER --model PLACE` makes a model of the checkpoint",
                    checkpoint.settings.model
                ))
            }
            other => other,
        })?;
        Ok(Self {
            path: checkpoint.path,
            steps,
            start,
            predates_saved_settings: ground.predates_saved_settings(),
        })
    }

    /// With any adapter merged.
    pub fn as_model(&self) -> Result<Located> {
        let export = self.start.export_of(&self.path);
        // Saving is what settles the config and the tokenizer's files, so they are saved and read back.
        let description = self.scratch_folder()?;
        export.write_config(description.path())?;
        self.save_tokenizer(description.path())?;
        let mut config = ModelConfig::read(description.path())?;
        let merged = if export.config.adapter.is_some() { ", with its adapter merged" } else { "" };
        config.start = Start::Export(Box::new(export));
        Ok(Located {
            folder: self.path.clone(),
            config,
            files: TokenizerFiles::read(description.path())?,
            provenance: vec![format!("the checkpoint of step {}{merged}", self.steps)],
        })
    }

    /// `None` if its run trained all weights.
    pub fn as_adapter(&self) -> Result<Option<StoredAdapter>> {
        let Some(adapter) = self.start.config.adapter.clone() else { return Ok(None) };
        let tokenizer = self.scratch_folder()?;
        self.save_tokenizer(tokenizer.path())?;
        Ok(Some(StoredAdapter {
            adapter: Adapter {
                start: AdapterStart::Checkpoint(self.path.clone()),
                base_checksum: Some(self.start.base_checksum()?),
                has_quantized_base: self.start.config.is_quantized(),
                ..adapter
            },
            tokenizer: OwnTokenizer::Scratch(tokenizer),
            provenance: Some(format!("the adapter in the checkpoint of step {}", self.steps)),
        }))
    }

    fn save_tokenizer(&self, folder: &Path) -> Result<()> {
        Ok(match self.predates_saved_settings {
            true => self.start.tokenizer.save_without_settings(folder),
            false => self.start.tokenizer.save_beside_adapter(folder),
        }?)
    }

    fn scratch_folder(&self) -> Result<TempDir> {
        TempDir::with_prefix(format!("checkpoint-of-step-{}-", self.steps)).map_err(|cause| {
            Error::failure(format!(
                "cannot make a folder for the checkpoint's tokenizer: {cause}; set TMPDIR to one that can be written"
            ))
        })
    }
}

fn open_start(checkpoint: &Checkpoint, recorded: &Identity, lookup: &Lookup) -> Result<Model> {
    let Checkpoint { path, settings } = checkpoint;
    let place = path.canonicalize().unwrap_or_else(|_| path.clone());
    if lookup.through.contains(&place) {
        return Err(Error::input(format!(
            "{} would have started from itself; put `model` in its run's config.yaml back as it was",
            path.display()
        )));
    }
    let has_all_weights = !is_wanted(&settings.lora);
    // Of a run of the first release, only the weights can tell that it is the same model.
    let is_description_enough = has_all_weights && !recorded.is_of_first_release();
    let through = [&lookup.through[..], &[place]].concat();
    // Nothing is computed, and the GPU that the run had may be busy or elsewhere.
    let settings = Settings { device: DeviceKind::Cpu, ..settings.clone() };
    let open = |is_description_enough| {
        let lookup = Lookup { is_description_enough, through: through.clone() };
        Model::open_for(&lookup, &settings, &Team::alone(), recorded.opening())
    };
    let mut model = open(is_description_enough)?;
    if !is_description_enough {
        recorded.check_weights(&model)?;
    } else if model.config.may_have_untrained_weights() && settings.init == Init::Pretrained {
        model = open(false).map_err(|cause| match cause {
            Error::Input(cause) => Error::input(format!(
                "a checkpoint lacks the weights that are not trained, such as a vision tower's, so it needs those of the \
                 model that its run started from: {cause}"
            )),
            other => other,
        })?;
        recorded.check_weights(&model)?;
    } else {
        model.config.tie_as_in(path)?;
    }
    recorded.check_description(&model)?;
    Ok(model)
}
