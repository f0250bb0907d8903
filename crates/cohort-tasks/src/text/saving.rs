//! The files that go with a trained model, so that other programs prompt and sample it as its run did.

use std::path::Path;

use super::Tokenizer;
use super::files::{GENERATION_CONFIG, write};
use super::modelfile::{MODELFILE, modelfile};
use crate::error::Result;

impl Tokenizer {
    /// Writes the tokenizer, the chat template, the generation config and Ollama's Modelfile into `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.save_beside_adapter(folder)?;
        let for_ollama = self.options.generation.as_ref().and_then(|generation| modelfile(self, generation));
        for_ollama.map_or(Ok(()), |text| write(&folder.join(MODELFILE), text.as_bytes()))
    }

    /// The same without the Modelfile, which is for a whole model.
    pub fn save_beside_adapter(&self, folder: &Path) -> Result<()> {
        let mut files = self.files.clone();
        if let Some(template) = &self.template {
            files.set_templates_everywhere(template.to_save(&self.options))?;
        }
        if let Some(generation) = &self.options.generation {
            files.set_json(GENERATION_CONFIG, generation.config(&self.files, self.end_tokens())?);
        }
        files.save(folder)
    }
}
