//! One decoder that both samples and learns. Internal to Cohort: it may change in any release.
//!
//! [`Engine`] deals in token ids. Its sampler and its trainer run the same `decoder` over the same weights, in a
//! `workspace` whose size the [`MemoryPlan`] fixes before anything is loaded. The `stash` carries
//! activations from the one to the other.

mod decoder;
mod engine;
mod error;
mod model;
mod optimizer;
mod plan;
mod random;
mod sampler;
mod stash;
mod trainer;
mod workspace;

pub use cohort_ops::{Backend, Precision, Profile, Ranks};
pub use engine::{Engine, Weights};
pub use error::{Error, Result};
pub use model::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, AdapterStart, BASE_CHECKSUM, ModelConfig, PROJECTIONS,
};
pub use optimizer::{AdamW, Update};
pub use plan::{MemoryPlan, Split, Workload};
pub use random::{random_key, uniform};
pub use sampler::{Finish, Request, RequestId, Sampled, SamplerStats, Sampling, Vocabulary};
pub use trainer::{Row, Scores, Slopes};
