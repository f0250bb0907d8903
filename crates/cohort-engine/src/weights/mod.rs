//! Parameters, whatever they compute: their order in a flat array, their files, and the copy that passes read.

mod adapter;
mod compute;
mod files;
mod layout;
mod random;
mod writing;

pub use adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, AdapterStart, BASE_CHECKSUM, PROJECTIONS};
pub use compute::{ComputeWeights, MasterShard};
pub use files::{
    CHUNK_VALUES, CONFIG_FILE, EMBEDDING, OUTPUT_LAYER, StoredTensors, WEIGHTS_FILE, WeightFiles,
};
pub use layout::{Layout, LayoutBuilder, MatrixParam, Part, Tensor, VectorParam};
pub use random::RandomWeights;
pub use writing::{encode_tensors, write_json, write_tensors};
