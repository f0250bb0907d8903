//! A checkpoint as a model, to be written or loaded. It needs no device, and holds only a chunk of weights at a time.

use std::cell::RefCell;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use cohort_ops::Precision;

use super::{CHECKPOINT_WEIGHTS, ModelConfig, Saver, StartingWeights};
use crate::decoder::Decoder;
use crate::weights::{ReadFactor, StoredTensors, Untrained, WeightFiles};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Export {
    pub config: ModelConfig,
    /// The folder of the model that the run started from. Its weights are read only if the checkpoint lacks some.
    pub model: PathBuf,
    pub checkpoint: PathBuf,
    pub precision: Precision,
}

/// The weights of an export's model.
pub struct ExportedWeights {
    config: ModelConfig,
    decoder: Decoder,
    base: Option<StartingWeights>,
    trained: WeightFiles,
    latest_factor: RefCell<ReadFactor>,
    precision: Precision,
}

impl Export {
    /// Writes the files that the run would have saved at that step. An adapter goes to `adapter_folder`.
    pub fn write(&self, folder: &Path, adapter_folder: &Path) -> Result<()> {
        self.open()?.with_saver(|saver| {
            saver.save_model(folder, self.precision)?;
            saver.save_adapter(adapter_folder)
        })
    }

    /// Writes its `config.json` alone.
    pub fn write_config(&self, folder: &Path) -> Result<()> {
        self.config.save(folder, self.precision)
    }

    /// Gives `sink` the bytes of its `model.safetensors`.
    pub fn stream_weights(&self, sink: &mut impl Write) -> Result<()> {
        self.open()?.with_saver(|saver| {
            let encoded = saver.model_file(self.precision).encode(sink, |range| saver.read_model(range));
            encoded.map_err(|cause| Error::file(&self.checkpoint, cause))
        })
    }

    pub(super) fn open(&self) -> Result<ExportedWeights> {
        let decoder = self.config.decoder();
        let needs_base = self.config.adapter.is_some() || self.config.may_have_untrained_weights();
        let file = self.checkpoint.join(CHECKPOINT_WEIGHTS);
        Ok(ExportedWeights {
            base: needs_base.then(|| StartingWeights::open(&self.config, &self.model)).transpose()?,
            trained: StoredTensors::of_file(&file)?.laid_out(&decoder.trained().tensors)?,
            latest_factor: RefCell::default(),
            config: self.config.clone(),
            precision: self.precision,
            decoder,
        })
    }
}

impl ExportedWeights {
    /// A range of the flat layout, merged and rounded as in the file.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let mut values = self.with_saver(|saver| saver.read_model(range.clone()))?;
        for (tensor, part) in self.decoder.base.parts_of(range.clone()) {
            if tensor.precision(self.precision) == Precision::Bf16 {
                let dither = tensor.dither_at(part.start);
                let own = &mut values[part.start - range.start..part.end - range.start];
                own.iter_mut().enumerate().for_each(|(i, value)| *value = dither.skip(i).round(*value));
            }
        }
        Ok(values)
    }

    pub fn untrained(&self) -> Vec<Untrained<'_>> {
        self.base.as_ref().map_or_else(Vec::new, StartingWeights::untrained)
    }

    fn with_saver<T>(&self, work: impl FnOnce(&mut Saver) -> T) -> T {
        let read_trained = &mut |range| self.trained.read(range);
        work(&mut Saver {
            config: &self.config,
            decoder: &self.decoder,
            base: self.base.as_ref(),
            read_trained,
            latest_factor: &mut self.latest_factor.borrow_mut(),
        })
    }
}
