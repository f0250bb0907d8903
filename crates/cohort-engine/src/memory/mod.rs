//! Who has which memory, and when.
//!
//! The `planner` turns a budget into a `plan` of sizes. The `workspace` carves those sizes into `regions`, which share
//! memory wherever they are never needed at the same time. The planner measures with the very code that carves.

mod plan;
mod planner;
mod regions;
mod workspace;

pub use plan::{GroupTokens, MemoryPlan, Split, Workload};
pub use workspace::{Arenas, BackwardSpace, PassSpace, SamplerSpace, StashSpace, TrainerSpace, Workspace};
