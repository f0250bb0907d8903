//! A checkpoint as a model, to be written or loaded. It needs no device, and holds only a chunk of weights at a time.

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use cohort_ops::Precision;

use super::saving::Factors;
use super::{CHECKPOINT_WEIGHTS, ModelConfig, Saver, StartingWeights};
use crate::decoder::Decoder;
use crate::weights::{Adapter, StoredTensors, Tensor, WeightFiles, encode_tensors};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Export {
    pub config: ModelConfig,
    /// The folder of the model that the run started from. Its weights are read only under an adapter.
    pub model: PathBuf,
    pub checkpoint: PathBuf,
    pub precision: Precision,
}

/// The weights of an export's model.
pub struct ExportedWeights {
    decoder: Decoder,
    /// Those under the adapter, or else the trained ones.
    base: StartingWeights,
    trained: WeightFiles,
    adapter: Option<Adapter>,
    precision: Precision,
}

impl Export {
    /// Writes the files that the run would have saved at that step. An adapter goes to `adapter_folder`.
    pub fn write(&self, folder: &Path, adapter_folder: &Path) -> Result<()> {
        let ExportedWeights { decoder, base, trained, .. } = &self.open()?;
        let read_trained = &mut |range| trained.read(range);
        let mut saver = Saver { config: &self.config, decoder, base, read_trained };
        saver.save_model(folder, self.precision)?;
        saver.save_adapter(adapter_folder)
    }

    /// Writes its `config.json` alone.
    pub fn write_config(&self, folder: &Path) -> Result<()> {
        self.config.save(folder, self.precision)
    }

    /// Gives `sink` the bytes of its `model.safetensors`.
    pub fn stream_weights(&self, sink: &mut impl Write) -> Result<()> {
        let weights = self.open()?;
        encode_tensors(sink, &weights.decoder.base, self.precision, |_, range| weights.read(range))
            .map_err(|cause| Error::file(&self.checkpoint, cause))
    }

    pub(super) fn open(&self) -> Result<ExportedWeights> {
        let decoder = self.config.decoder();
        let file = self.checkpoint.join(CHECKPOINT_WEIGHTS);
        let trained = || StoredTensors::of_file(&file)?.laid_out(decoder.trained());
        Ok(ExportedWeights {
            base: match self.config.adapter {
                Some(_) => StartingWeights::open(&self.config, &self.model)?,
                None => StartingWeights::Files(trained()?),
            },
            trained: trained()?,
            adapter: self.config.adapter.clone(),
            precision: self.precision,
            decoder,
        })
    }
}

impl ExportedWeights {
    /// A range of the flat layout, merged and rounded as in the file.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(range.len());
        for (tensor, part) in self.decoder.base.parts_of(range) {
            let dither = tensor.dither.skip(part.start - tensor.range.start);
            let exact = self.merged(tensor, part)?.into_iter();
            match self.precision {
                Precision::Bf16 => values.extend(exact.enumerate().map(|(i, x)| dither.skip(i).round(x))),
                Precision::F32 => values.extend(exact),
            }
        }
        Ok(values)
    }

    fn merged(&self, tensor: &Tensor, part: Range<usize>) -> Result<Vec<f32>> {
        let factors = Factors::of(tensor, self.decoder.trained(), &mut |range| self.trained.read(range))?;
        let Some((factors, adapter)) = factors.zip(self.adapter.as_ref()) else {
            return self.base.read(part);
        };
        let cols = tensor.shape[1];
        let first_row = (part.start - tensor.range.start) / cols;
        let start = tensor.range.start + first_row * cols;
        let mut rows = self.base.read(start..start + (part.end - start).next_multiple_of(cols))?;
        factors.merge_into(&mut rows, first_row, adapter);
        Ok(rows[part.start - start..part.end - start].to_vec())
    }
}
