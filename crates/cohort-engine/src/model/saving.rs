//! A model as transformers reads it, and an adapter as PEFT does.

use std::ops::Range;
use std::path::Path;

use cohort_ops::Precision;

use super::{ModelConfig, StartingWeights};
use crate::Result;
use crate::decoder::Decoder;
use crate::weights::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, BASE_CHECKSUM, Layout, Tensor, WEIGHTS_FILE, write_json,
    write_tensors,
};

pub const CHECKPOINT_WEIGHTS: &str = "weights.safetensors";
/// A checkpoint's master weights, and Adam's two moments.
pub const STATE_FILES: [&str; 3] = [CHECKPOINT_WEIGHTS, "adam_mean.safetensors", "adam_variance.safetensors"];

pub struct Saver<'a> {
    pub config: &'a ModelConfig,
    pub decoder: &'a Decoder,
    /// The model's own weights, which an adapter is merged into.
    pub base: &'a StartingWeights,
    /// Gives a range of an f32 array in the layout of what is trained, wherever that lies.
    pub read_trained: &'a mut dyn FnMut(Range<usize>) -> Result<Vec<f32>>,
}

/// What an adapter adds to one matrix.
pub struct Factors {
    /// `[rank, inputs]`.
    a: Vec<f32>,
    /// `[outputs, rank]`.
    b: Vec<f32>,
}

impl Saver<'_> {
    /// The weights in `precision`, with any adapter merged, and the config.
    pub fn save_model(&mut self, folder: &Path, precision: Precision) -> Result<()> {
        let path = folder.join(WEIGHTS_FILE);
        match &self.config.adapter {
            None => {
                write_tensors(&path, &self.decoder.base, precision, |_, range| (self.read_trained)(range))?
            }
            Some(adapter) => self.save_merged(&path, adapter, precision)?,
        }
        self.config.save(folder, precision)
    }

    /// Does nothing for a model without one.
    pub fn save_adapter(&mut self, folder: &Path) -> Result<()> {
        let Some(adapter) = &self.config.adapter else { return Ok(()) };
        self.save_exactly(&folder.join(ADAPTER_WEIGHTS))?;
        write_json(&folder.join(BASE_CHECKSUM), &adapter.base_checksum.into())?;
        write_json(&folder.join(ADAPTER_CONFIG), &adapter.peft_config())
    }

    /// The array as it is, in f32.
    pub fn save_exactly(&mut self, path: &Path) -> Result<()> {
        write_tensors(path, self.decoder.trained(), Precision::F32, |_, range| (self.read_trained)(range))
    }

    fn save_merged(&mut self, path: &Path, adapter: &Adapter, precision: Precision) -> Result<()> {
        let mut factors = None;
        write_tensors(path, &self.decoder.base, precision, |tensor, range| {
            if range.start == tensor.range.start {
                factors = Factors::of(tensor, self.decoder.trained(), self.read_trained)?;
            }
            let mut rows = self.base.read(range.clone())?;
            if let Some(factors) = &factors {
                factors.merge_into(&mut rows, (range.start - tensor.range.start) / tensor.shape[1], adapter);
            }
            Ok(rows)
        })
    }
}

impl Factors {
    /// `None` unless the `adapter` has factors for this `weight`.
    pub fn of(
        weight: &Tensor,
        adapter: &Layout,
        read: &mut dyn FnMut(Range<usize>) -> Result<Vec<f32>>,
    ) -> Result<Option<Self>> {
        let module = weight.name.trim_end_matches(".weight");
        let factor = |letter| adapter.tensor(&Adapter::factor_name(module, letter));
        let Some((a, b)) = factor('A').zip(factor('B')) else { return Ok(None) };
        Ok(Some(Self { a: read(a.range.clone())?, b: read(b.range.clone())? }))
    }

    /// Adds `scale * B A` to whole rows of the matrix, from `first_row` on.
    pub fn merge_into(&self, rows: &mut [f32], first_row: usize, adapter: &Adapter) {
        let cols = self.a.len() / adapter.rank;
        let scale = adapter.scale();
        let mut change = vec![0.0; cols];
        for (row, b) in rows.chunks_mut(cols).zip(self.b.chunks(adapter.rank).skip(first_row)) {
            change.fill(0.0);
            for (&b, a) in b.iter().zip(self.a.chunks(cols)) {
                change.iter_mut().zip(a).for_each(|(change, a)| *change += b * a);
            }
            row.iter_mut().zip(&change).for_each(|(weight, change)| *weight += scale * change);
        }
    }
}
