//! A model from its folder to its device, and back: its `config`, where its weights `start`, its `parameters`, and `saving` them.

mod config;
mod export;
mod parameters;
mod saving;
mod start;
mod state_files;

pub use config::ModelConfig;
pub use export::Export;
pub use parameters::{Parameters, ReferencePlace, Weights};
pub use saving::Saver;
pub use start::{Start, StartingWeights};
pub use state_files::{CHECKPOINT_WEIGHTS, STATE_FILES, StateLayout, StatePiece};
