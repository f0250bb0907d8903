//! Parameters, whatever they compute: their order in a flat array, their files, and the copy that passes read.

mod adapter;
mod bitsandbytes;
mod compute;
mod files;
mod layout;
mod peft;
mod quantization;
mod random;
pub mod spelling;
mod writing;

pub use adapter::{Adapter, AdapterStart, EXPERTS, ROUTER, ReadFactor, TARGETS};
pub use compute::{ComputeWeights, MasterShard};
pub use files::{
    CHUNK_VALUES, CONFIG_FILE, EMBEDDING, OUTPUT_LAYER, StoredTensors, Untrained, WEIGHTS_FILE, WeightFiles,
};
pub use layout::{Form, Initial, Layout, LayoutBuilder, MatrixParam, Part, Tensor, Vector, VectorParam};
pub use peft::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_CHECKSUM, BASE_QUANTIZATION, read_factors};
pub use quantization::Quantization;
pub use random::RandomWeights;
pub use spelling::Spelling;
pub use writing::{Contents, write_json};
