//! The files that go with a trained model, so that other programs prompt and sample it as its run did.

use std::path::Path;

use super::files::{GENERATION_CONFIG, write};
use super::generation::{Generation, Sampling};
use super::modelfile::{MODELFILE, modelfile};
use super::{Tokenizer, TokenizerFiles};
use crate::error::Result;

impl Tokenizer {
    /// Writes the tokenizer, the chat template, the generation config and Ollama's Modelfile into `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.save_beside_adapter(folder)?;
        let Some(Generation { sampling, stop }) = &self.options.generation else { return Ok(()) };
        self.note_of_stop_strings().into_iter().for_each(|note| self.notes.tell_once(note));
        let sampling = sampling.map_or_else(|| Sampling::of_model(&self.files), Ok)?;
        modelfile(self, sampling, stop).map_or(Ok(()), |text| write(&folder.join(MODELFILE), text.as_bytes()))
    }

    /// The same without the Modelfile, which is for a whole model.
    pub fn save_beside_adapter(&self, folder: &Path) -> Result<()> {
        let mut files = self.files.clone();
        if let Some(template) = &self.template {
            files.set_templates_everywhere(template.to_save(&self.options))?;
        }
        if let Some(sampling) = self.options.generation.as_ref().and_then(|generation| generation.sampling) {
            files.set_json(GENERATION_CONFIG, sampling.config(&self.files, self.end_tokens())?);
        }
        files.save(folder)
    }

    /// The same without the run's prompt and sampling settings, as earlier releases saved a model.
    pub fn save_without_settings(&self, folder: &Path) -> Result<()> {
        let mut files = self.files.clone();
        if let Some(template) = &self.template {
            files.set_templates_everywhere(template.trained_with(&self.options))?;
        }
        files.save(folder)
    }

    /// Its files in a form that does not depend on what a run has saved in them.
    pub fn files_without_settings(&self) -> Result<TokenizerFiles> {
        self.files.without_settings(self.end_tokens())
    }

    /// For whoever saves a model whose run had any.
    pub fn note_of_stop_strings(&self) -> Option<&'static str> {
        self.options.generation.as_ref().filter(|generation| !generation.stop.is_empty()).map(|_| {
            "of the saved model's files, only Ollama's Modelfile has rollout.stop. In transformers, give generate() \
             stop_strings=[...] and tokenizer=; to a server, send them as `stop`"
        })
    }
}
