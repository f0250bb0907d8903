//! One decoder that both samples and learns. Internal to Cohort: it may change in any release.
//!
//! [`Engine`] deals in token ids. From the top down:
//!
//! - The `sampler` and the `trainer` take turns. The `stash` carries activations from the one to the other, and
//!   the `routes` the experts that were chosen.
//! - `memory` plans, before anything is loaded, where each of them works.
//! - `model` loads and saves the parameters, and the `optimizer` changes them.
//! - `families` turn a `config.json` into the blocks of the `decoder`, which computes with the `weights`.

mod decoder;
mod engine;
mod error;
mod expert_load;
mod families;
mod limits;
mod memory;
mod model;
mod optimizer;
mod random;
mod routes;
mod sampler;
mod stash;
mod token_index;
mod trainer;
mod weights;

pub use cohort_ops::{Backend, Precision, Profile, Ranks};
pub use engine::{Engine, Gradient, NamedArrays};
pub use error::{Error, Result};
pub use expert_load::ExpertLoad;
pub use memory::{GroupTokens, MemoryPlan, Split, Workload};
pub use model::{
    CHECKPOINT_WEIGHTS, Export, ModelConfig, STATE_FILES, Start, StateLayout, StatePiece, Weights,
};
pub use optimizer::{AdamW, Update};
pub use random::{random_key, uniform};
pub use routes::Routes;
pub use sampler::{
    Draft, Finish, Paused, Request, RequestId, Sampled, Sampler, SamplerStats, Sampling, Specimen, Vocabulary,
};
pub use trainer::{Scores, Slopes, TokenRow};
pub use weights::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, AdapterStart, BASE_CHECKSUM, BASE_QUANTIZATION, EXPERTS,
    ROUTER, TARGETS,
};
