//! From a checkpoint to a model, file to file. It needs no device, and holds only a chunk of weights at a time.

use std::path::Path;

use cohort_ops::Precision;

use super::{ModelConfig, STATE_FILES, Saver};
use crate::Result;
use crate::weights::StoredTensors;

pub struct Export<'a> {
    pub config: &'a ModelConfig,
    /// The folder of the model that the run started from.
    pub model: &'a Path,
    pub checkpoint: &'a Path,
    pub precision: Precision,
}

impl Export<'_> {
    /// Writes the files that the run would have saved at that step. An adapter goes to `adapter_folder`.
    pub fn write(&self, folder: &Path, adapter_folder: &Path) -> Result<()> {
        let decoder = self.config.decoder();
        let [weights_file, ..] = STATE_FILES;
        let trained =
            StoredTensors::of_file(&self.checkpoint.join(weights_file))?.laid_out(decoder.trained())?;
        let mut saver = Saver {
            config: self.config,
            decoder: &decoder,
            base: &StoredTensors::of_model(self.model)?.laid_out(&decoder.base)?,
            read_trained: &mut |range| trained.read(range),
        };
        saver.save_model(folder, self.precision)?;
        saver.save_adapter(adapter_folder)
    }
}
