//! What a checkpoint records of the model that its run started from.

use std::collections::BTreeMap;

use cohort_tasks::FILES_WITH_SETTINGS;
use serde::{Deserialize, Serialize};

use super::{Model, Opening, checksums};
use crate::support::error::{Error, Result};

/// Stored runs depend on these names.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    /// The checksum of its weights.
    pub model: u32,
    /// Those of its config, tokenizer and template, by file, without the settings that a run has saved in them. The
    /// first release recorded none, and the others that [predate those](Self::predates_saved_settings) took whole files.
    model_files: Option<BTreeMap<String, u32>>,
    #[serde(flatten)]
    opening: Opening,
}

impl Identity {
    pub fn of(model: &Model) -> Result<Self> {
        Ok(Self {
            model: model.checksum()?,
            model_files: Some(checksums(&model.tokenizer.files_without_settings()?)),
            opening: model.opening.clone(),
        })
    }

    pub fn is_of_first_release(&self) -> bool {
        self.model_files.is_none()
    }

    /// Whether the release that wrote it saved no prompt and no sampling settings with a model.
    pub fn predates_saved_settings(&self) -> bool {
        self.opening.inherited_prompt.is_none()
    }

    pub fn opening(&self) -> Opening {
        let keeps_wrong_tie = self.opening.keeps_wrong_tie || self.is_of_first_release();
        let inherited_prompt = Some(self.opening.inherited_prompt.clone().unwrap_or_default());
        Opening { keeps_wrong_tie, inherited_prompt, ..self.opening }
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
        if model.opening.inherited_prompt != self.opening().inherited_prompt {
            return Err(Error::input(
                "the run uses the prompt that was saved with its model, and null or drop_saved would drop some of \
                 that. Leave that setting out",
            ));
        }
        let tokenizer = &model.tokenizer;
        let files = match self.predates_saved_settings() {
            true => checksums(tokenizer.files()),
            false => checksums(&tokenizer.files_without_settings()?),
        };
        // The model's own run has saved it again since, and what these files were before cannot be told.
        let is_saved_anew = self.predates_saved_settings() && tokenizer.files().carry_a_runs_settings();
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
