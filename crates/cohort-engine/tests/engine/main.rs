//! The engine against PyTorch, and against itself however the work is arranged.
//!
//! `cargo test -p cohort-engine --test engine -- --nocapture` prints the errors that were measured.

mod batches;
mod compare;
mod draws;
mod experts;
mod files;
mod fixtures;
mod memory;
mod pytorch;
mod ranks;
mod sampler;
mod setup;
mod stash;
mod states;
mod updates;
