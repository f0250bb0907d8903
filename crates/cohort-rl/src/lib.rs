//! Group-relative reinforcement learning for language models, in one binary.
//!
//! [`Training`] runs what `cohort train` runs, and also takes rewards written in Rust.

// From the top down. A folder imports only those further down.
//
// - `commands` is the command line, and `library` is the same for a Rust program.
// - `train` is the loop.
// - `rollout` turns tasks into scored episodes.
// - `model` loads a model onto its device, and `run_folder` holds what a run leaves.
// - `ranks` share the work.
// - `settings` resolves what was typed, and `hub` downloads.
// - `support` is for all of them.

#![warn(missing_docs)]

mod commands;
mod hub;
mod library;
mod model;
mod ranks;
mod rollout;
mod run_folder;
mod settings;
mod support;
mod train;

#[doc(hidden)]
pub use commands::main;
pub use library::{Error, Sample, Training};
pub use train::Outcome;
