//! What a model's folder says of its shape, before any weights load.

use std::collections::BTreeSet;
use std::path::Path;

use cohort_ops::Precision;
use serde_json::{Map, Value};

use super::{CHECKPOINT_WEIGHTS, Start, StartingWeights};
use crate::decoder::{Architecture, Decoder};
use crate::families::{self, QUANTIZATION, TEXT_CONFIG, TIED};
use crate::weights::{
    Adapter, CONFIG_FILE, EMBEDDING, EXPERTS, Quantization, Spelling, StoredTensors, TARGETS, write_json,
};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// With one, only it is trained. The file never has one.
    pub adapter: Option<Adapter>,
    pub start: Start,
    /// Whether the config ties the output layer to the embedding, though the files hold two different ones.
    pub has_wrong_tie: bool,
    architecture: Architecture,
    quantization: Quantization,
    /// The file, to be saved beside trained weights.
    source: Map<String, Value>,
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
        let is_nf4 = families::stored_levels(&source).is_some_and(|levels| levels == "nf4");
        let quantization = if is_nf4 { Quantization::Projections } else { Quantization::Nothing };
        Ok(Self {
            adapter: None,
            start: Start::Files,
            has_wrong_tie: false,
            architecture,
            quantization,
            source,
        })
    }

    /// Also looks at the weights. As in transformers, a stored output layer wins over a config that ties it.
    pub fn read_with_weights(folder: &Path) -> Result<Self> {
        let mut config = Self::read(folder)?;
        config.untie_if_distinct(|| StoredTensors::of_model(folder))?;
        if config.is_quantized() {
            config.quantization = config.stored_quantization(folder)?;
        }
        Ok(config)
    }

    /// Its maker may have left some layers in 16 bits.
    fn stored_quantization(&self, folder: &Path) -> Result<Quantization> {
        let StartingWeights::Files(files) = StartingWeights::open(self, folder)? else {
            return Ok(Quantization::Nothing);
        };
        let stored =
            self.decoder().base.tensors.into_iter().filter(|tensor| files.is_nf4(tensor.range.clone()));
        // An embedding's table cannot be held so, and a tied output layer is one.
        let names = BTreeSet::from_iter(stored.map(|tensor| tensor.name).filter(|name| name != EMBEDDING));
        Ok(if names.is_empty() { Quantization::Nothing } else { Quantization::Stored(names) })
    }

    /// Has its projections held in NF4. A model that is stored so gains only its experts, which transformers leaves out.
    pub fn quantize(&mut self) {
        let tensors = self.decoder().base.tensors.into_iter().map(|tensor| tensor.name);
        match &mut self.quantization {
            Quantization::Stored(names) => {
                names.extend(tensors.filter(|name| Adapter::target_of(name) == Some(EXPERTS)))
            }
            other => *other = Quantization::Projections,
        }
    }

    pub fn is_quantized(&self) -> bool {
        !matches!(self.quantization, Quantization::Nothing)
    }

    /// Whether its files are in 4 bits of another kind than NF4, which are expanded as they load.
    pub fn is_expanded(&self) -> bool {
        families::stored_levels(&self.source).is_some()
            && !self.is_quantized()
            && matches!(self.start, Start::Files)
    }

    /// For weights that are drawn from `seed`, so the folder needs none.
    pub fn read_for_random_weights(folder: &Path, seed: u64) -> Result<Self> {
        let config = Self::read(folder)?;
        let weights = families::random_weights(&config.source, config.vocab_size(), seed)
            .map_err(|cause| Error::file(&folder.join(CONFIG_FILE), cause))?;
        Ok(Self { start: Start::Random(weights), quantization: Quantization::Nothing, ..config })
    }

    /// Ties the output layer as the run did whose `checkpoint` has all of this model's weights.
    pub fn tie_as_in(&mut self, checkpoint: &Path) -> Result<()> {
        self.untie_if_distinct(|| StoredTensors::of_file(&checkpoint.join(CHECKPOINT_WEIGHTS)))
    }

    fn untie_if_distinct(&mut self, stored: impl FnOnce() -> Result<StoredTensors>) -> Result<()> {
        if self.architecture.tied_embeddings && stored()?.has_distinct_output_layer()? {
            self.has_wrong_tie = true;
            self.set_tied(false);
        }
        Ok(())
    }

    /// Goes by the config after all, and passes over the stored output layer.
    pub fn keep_wrong_tie(&mut self) {
        self.has_wrong_tie = false;
        self.set_tied(true);
    }

    fn set_tied(&mut self, is_tied: bool) {
        self.architecture.tied_embeddings = is_tied;
        self.source.insert(TIED.to_owned(), is_tied.into());
        if let Some(Value::Object(text)) = self.source.get_mut(TEXT_CONFIG) {
            text.insert(TIED.to_owned(), is_tied.into());
        }
    }

    /// Has a model with LongRoPE turn every sequence by the factors for long ones, also once it is saved. False for
    /// any other model.
    pub fn lengthen_rope(&mut self) -> Result<bool> {
        let has_long_rope = families::lengthen_rope(&mut self.source);
        self.architecture = families::read(&self.source).map_err(Error::Refused)?;
        Ok(has_long_rope)
    }

    /// Whether [`Self::lengthen_rope`] would change it.
    pub fn has_short_rope(&self) -> bool {
        let mut lengthened = self.source.clone();
        families::lengthen_rope(&mut lengthened) && lengthened != self.source
    }

    /// Whether its files may hold weights that are only copied, such as a vision tower's.
    pub fn may_have_untrained_weights(&self) -> bool {
        self.spelling().has_untrained
    }

    /// Those of the [`TARGETS`] that it has.
    pub fn targets(&self) -> Vec<&'static str> {
        let tensors = Decoder::new(&self.architecture, None).base.tensors;
        let is_there =
            |&target: &&str| tensors.iter().any(|tensor| Adapter::target_of(&tensor.name) == Some(target));
        TARGETS.into_iter().filter(is_there).collect()
    }

    pub fn vocab_size(&self) -> usize {
        self.architecture.vocab_size
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.architecture.context
    }

    /// To follow the advice to shorten what exceeds the context.
    pub fn other_way_to_fit(&self) -> &'static str {
        if self.has_short_rope() { ", or add long_rope=true for the model's longer context" } else { "" }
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
                "{what} has {tokens} tokens{reply}, too long for the model's context of {context}; shorten it{}",
                self.other_way_to_fit()
            )
        } else if let Some(id) = prompt.iter().chain(completion).find(|&&id| id as usize >= vocab_size) {
            format!("the id {id} is outside the model's vocabulary of {vocab_size}; use its own tokenizer")
        } else {
            return Ok(());
        };
        Err(Error::Refused(cause))
    }

    /// Writes the file, for weights that are stored in `precision`.
    pub(super) fn save(&self, folder: &Path, precision: Precision) -> Result<()> {
        let mut source = self.source.clone();
        source.shift_remove(QUANTIZATION);
        let dtype = if precision == Precision::Bf16 { "bfloat16" } else { "float32" };
        if !replace_dtype(&mut source, dtype) {
            source.insert("torch_dtype".into(), dtype.into());
        }
        if let Some(Value::Object(text)) = source.get_mut(TEXT_CONFIG) {
            text.shift_remove(QUANTIZATION);
            replace_dtype(text, dtype);
        }
        write_json(&folder.join(CONFIG_FILE), &source.into())
    }

    pub(super) fn spelling(&self) -> Spelling {
        families::spelling(&self.source)
    }

    pub(crate) fn decoder(&self) -> Decoder {
        let mut decoder = Decoder::new(&self.architecture, self.adapter.as_ref());
        decoder.base.quantize(&self.quantization);
        decoder
    }
}

/// Says whether the config named one. transformers 5 reads the first key, and 4 the second.
fn replace_dtype(config: &mut Map<String, Value>, dtype: &str) -> bool {
    let named = config.iter_mut().filter(|(key, _)| ["dtype", "torch_dtype"].contains(&key.as_str()));
    named.map(|(_, value)| *value = dtype.into()).count() > 0
}
