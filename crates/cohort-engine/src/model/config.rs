//! What a model's folder says of its shape, before any weights load.

use std::path::Path;

use serde_json::{Map, Value};

use crate::decoder::{Architecture, Decoder};
use crate::weights::{Adapter, CONFIG_FILE, StoredTensors};
use crate::{Error, Result, families};

const TIED: &str = "tie_word_embeddings";

#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// With one, only it is trained. The file never has one.
    pub adapter: Option<Adapter>,
    /// Whether the config ties the output layer to the embedding, though the files hold two different ones.
    pub has_wrong_tie: bool,
    architecture: Architecture,
    /// The file, to be saved beside trained weights.
    pub(super) source: Map<String, Value>,
}

impl ModelConfig {
    /// Reads `config.json` alone, so the weights need not be there yet.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let text = std::fs::read_to_string(&path).map_err(|cause| {
            Error::file(
                &path,
                format!("{cause}; `model` must be a hub id or a folder in Hugging Face layout"),
            )
        })?;
        let source = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| Error::file(&path, format!("not a JSON object ({cause}); download it again")))?;
        let architecture = families::read(&source).map_err(|cause| Error::file(&path, cause))?;
        Ok(Self { adapter: None, has_wrong_tie: false, architecture, source })
    }

    /// Also looks at the weights. As in transformers, a stored output layer wins over a config that ties it.
    pub fn read_with_weights(folder: &Path) -> Result<Self> {
        let mut config = Self::read(folder)?;
        if config.architecture.tied_embeddings
            && StoredTensors::of_model(folder)?.has_distinct_output_layer()?
        {
            config.has_wrong_tie = true;
            config.set_tied(false);
        }
        Ok(config)
    }

    /// Goes by the config after all, and passes over the stored output layer.
    pub fn keep_wrong_tie(&mut self) {
        self.has_wrong_tie = false;
        self.set_tied(true);
    }

    fn set_tied(&mut self, is_tied: bool) {
        self.architecture.tied_embeddings = is_tied;
        self.source.insert(TIED.to_owned(), is_tied.into());
    }

    pub fn vocab_size(&self) -> usize {
        self.architecture.vocab_size
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.sliding_window().unwrap_or(self.architecture.context)
    }

    /// Its length, if it is what limits the context.
    pub fn sliding_window(&self) -> Option<usize> {
        self.architecture.sliding_window
    }

    pub fn parameters(&self) -> usize {
        self.decoder().base.len
    }

    pub fn trained_parameters(&self) -> usize {
        self.decoder().trained().len
    }

    /// Refuses token ids that the model cannot take, or that do not leave `room` for that many more in its context.
    pub fn check_row(&self, prompt: &[u32], completion: &[u32], room: usize) -> Result<()> {
        let vocab_size = self.vocab_size();
        let context = self.context();
        let tokens = prompt.len() + completion.len();
        let cause = if prompt.is_empty() {
            "the prompt is empty; it needs at least one token".to_owned()
        } else if tokens.saturating_add(room) > context {
            let what = if completion.is_empty() { "the prompt" } else { "the prompt with its completion" };
            let reply = if room > 1 { format!(" with {room} more to come") } else { String::new() };
            format!(
                "{what} has {tokens} tokens{reply}, too long for the model's context of {context}; shorten it"
            )
        } else if let Some(id) = prompt.iter().chain(completion).find(|&&id| id as usize >= vocab_size) {
            format!("the id {id} is outside the model's vocabulary of {vocab_size}; use its own tokenizer")
        } else {
            return Ok(());
        };
        Err(Error::Refused(cause))
    }

    pub(crate) fn decoder(&self) -> Decoder {
        Decoder::new(&self.architecture, self.adapter.as_ref())
    }
}
