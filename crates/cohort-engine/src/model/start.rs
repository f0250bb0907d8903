//! Where a model's own weights come from. Wherever that is, they are read in ranges of the flat layout.

use std::ops::Range;
use std::path::Path;

use super::export::ExportedWeights;
use super::{Export, ModelConfig};
use crate::Result;
use crate::weights::{Layout, RandomWeights, StoredTensors, Untrained, WeightFiles};

#[derive(Clone, Debug)]
pub enum Start {
    /// In the model's folder.
    Files,
    Random(RandomWeights),
    /// What the export would write, read straight from its checkpoint.
    Export(Box<Export>),
}

pub enum StartingWeights {
    Files(WeightFiles),
    Random { weights: RandomWeights, layout: Layout },
    Exported(Box<ExportedWeights>),
}

impl StartingWeights {
    pub fn open(config: &ModelConfig, folder: &Path) -> Result<Self> {
        let layout = config.decoder().base;
        Ok(match &config.start {
            Start::Files => {
                let stored = StoredTensors::of_model(folder)?;
                let trained =
                    if config.may_have_untrained_weights() { stored.without_untrained() } else { stored };
                Self::Files(trained.laid_out(&layout.tensors)?)
            }
            &Start::Random(weights) => Self::Random { weights, layout },
            Start::Export(export) => Self::Exported(Box::new(export.open()?)),
        })
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        match self {
            Self::Files(files) => files.read(range),
            Self::Random { weights, layout } => Ok(weights.read(layout, range)),
            Self::Exported(weights) => weights.read(range),
        }
    }

    /// Those that the layout has no place for, such as a vision tower's.
    pub fn untrained(&self) -> Vec<Untrained<'_>> {
        match self {
            Self::Files(files) => files.untrained(),
            Self::Random { .. } => Vec::new(),
            Self::Exported(weights) => weights.untrained(),
        }
    }
}
