//! A model at rest: its config, the order of its parameters, its files and its compute weights.

mod adapter;
mod config;
mod files;
mod layout;
mod parameters;
mod rope;
mod saving;
mod weights;

pub use adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, AdapterStart, BASE_CHECKSUM, PROJECTIONS};
pub use config::ModelConfig;
pub use files::WeightFiles;
pub use layout::{Block, Flat, Layer, Layout, Linear, LowRank};
pub use parameters::{NOT_TRAINING, Parameters};
pub use saving::{save_adapter, save_array, save_model};
pub use weights::ComputeWeights;
