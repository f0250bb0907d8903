//! What a checkpoint records of the model that its run started from.

use std::collections::BTreeMap;

use cohort_tasks::FILES_WITH_SETTINGS;
use serde::{Deserialize, Serialize};

use super::{Model, Opening};
use crate::support::error::{Error, Result};

/// Stored runs depend on these names.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    /// The checksum of its weights.
    pub model: u32,
    /// Those of its config, tokenizer and template, by file. The first release recorded none.
    model_files: Option<BTreeMap<String, u32>>,
    #[serde(flatten)]
    opening: Opening,
}

impl Identity {
    pub fn of(model: &Model) -> Result<Self> {
        Ok(Self {
            model: model.checksum()?,
            model_files: Some(model.description_checksums()),
            opening: model.opening,
        })
    }

    pub fn is_of_first_release(&self) -> bool {
        self.model_files.is_none()
    }

    pub fn opening(&self) -> Opening {
        let keeps_wrong_tie = self.opening.keeps_wrong_tie || self.is_of_first_release();
        Opening { keeps_wrong_tie, ..self.opening }
    }

    pub fn check_weights(&self, model: &Model) -> Result<()> {
        if model.checksum()? == self.model {
            return Ok(());
        }
        Err(Error::input(format!(
            "the weights of `model`{} are not those that the run started from; name a copy of those",
            model.provenance()
        )))
    }

    pub fn check_description(&self, model: &Model) -> Result<()> {
        let Some(recorded) = &self.model_files else { return Ok(()) };
        let files = model.description_checksums();
        // Such a run started from a checkpoint, and recorded its files as they were saved then.
        let is_saved_anew =
            self.opening.ignores_saved_prompt && model.tokenizer.files().carry_a_runs_settings();
        let is_comparable = |name: &&String| !(is_saved_anew && FILES_WITH_SETTINGS.contains(&name.as_str()));
        let mut names = files.keys().chain(recorded.keys()).filter(is_comparable);
        let changed = names.find(|&name| files.get(name) != recorded.get(name));
        changed.map_or(Ok(()), |name| {
            Err(Error::input(format!(
                "the model's {name} has changed since the checkpoint. Name a copy of the model as it was"
            )))
        })
    }
}
