//! A model from its folder to its device, and back: its `config`, its `parameters`, and `saving` them.

mod config;
mod export;
mod parameters;
mod saving;

pub use config::ModelConfig;
pub use export::Export;
pub use parameters::{Parameters, ReferencePlace, Weights};
pub use saving::{STATE_FILES, Saver};
