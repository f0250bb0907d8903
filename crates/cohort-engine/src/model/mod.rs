//! A model from its folder to its device, and back: its `config`, where its weights `start`, its `parameters`, and `saving` them.

mod config;
mod export;
mod parameters;
mod saving;
mod start;

pub use config::ModelConfig;
pub use export::Export;
pub use parameters::{Parameters, ReferencePlace, Weights};
pub use saving::{CHECKPOINT_WEIGHTS, STATE_FILES, Saver};
pub use start::{Start, StartingWeights};
