//! A model as transformers reads it, and an adapter as PEFT does.

use std::ops::Range;
use std::path::Path;

use cohort_ops::Precision;

use super::{ModelConfig, StartingWeights};
use crate::Result;
use crate::decoder::Decoder;
use crate::weights::{Contents, ReadFactor, WEIGHTS_FILE};

pub struct Saver<'a> {
    pub config: &'a ModelConfig,
    pub decoder: &'a Decoder,
    /// The weights that training started from. An adapter is merged into them, and those that are not trained are
    /// copied. A model that needs neither can do without.
    pub base: Option<&'a StartingWeights>,
    /// Gives a range of an f32 array in the layout of what is trained, wherever that lies.
    pub read_trained: &'a mut dyn FnMut(Range<usize>) -> Result<Vec<f32>>,
    pub latest_factor: &'a mut ReadFactor,
}

impl<'a> Saver<'a> {
    /// The weights in `precision`, with any adapter merged, and the config.
    pub fn save_model(&mut self, folder: &Path, precision: Precision) -> Result<()> {
        self.model_file(precision).write(&folder.join(WEIGHTS_FILE), |range| self.read_model(range))?;
        self.config.save(folder, precision)
    }

    /// Does nothing for a model without one.
    pub fn save_adapter(&mut self, folder: &Path) -> Result<()> {
        let Some(adapter) = &self.config.adapter else { return Ok(()) };
        adapter.write(folder, self.decoder.trained(), self.config.spelling(), &mut self.read_trained)
    }

    /// The array as it is, in f32.
    pub fn save_exactly(&mut self, path: &Path) -> Result<()> {
        Contents::in_f32(self.decoder.trained().tensors.clone()).write(path, &mut self.read_trained)
    }

    pub(super) fn model_file(&self, precision: Precision) -> Contents<'a> {
        let tensors = self.config.spelling().stored(&self.decoder.base.tensors);
        Contents {
            tensors,
            precision,
            untrained: self.base.map_or_else(Vec::new, StartingWeights::untrained),
        }
    }

    /// A range of the model's flat layout. An adapter is merged into the weights that it was trained on, quantised if
    /// they were.
    pub(super) fn read_model(&mut self, range: Range<usize>) -> Result<Vec<f32>> {
        let Some((adapter, base)) = self.config.adapter.as_ref().zip(self.base) else {
            return (self.read_trained)(range);
        };
        let factors = self.decoder.trained();
        let mut values = Vec::with_capacity(range.len());
        for (tensor, part) in self.decoder.base.parts_of(range) {
            values.extend(adapter.merged(
                tensor,
                part,
                factors,
                self.latest_factor,
                |range| self.decoder.base.read_quantized(range, |range| base.read(range)),
                &mut self.read_trained,
            )?);
        }
        Ok(values)
    }
}
