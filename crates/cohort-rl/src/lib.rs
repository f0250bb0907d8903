//! Group-relative reinforcement learning for language models, in one binary.
//!
//! [`Training`] runs what `cohort train` runs, and also takes rewards written in Rust.

// A tour: `cli` picks one of the `commands`. `settings` resolves what was typed, with `dialects` for other trainers'
// names. `data`, `judge` and `model` check the tasks, the rewards and the model, which may come from the `hub`. A
// `session` joins them to the engine and plays tasks, for `train`, a `preview` or an `evaluation`. What they find
// goes to the `console`, the `run_folder`, its `report` and the `trackers`. `launch` starts the ranks, which meet as a `team`.

#![warn(missing_docs)]

mod checkpoint;
mod cli;
mod commands;
mod console;
mod data;
mod device;
mod dialects;
mod error;
mod evaluation;
mod figures;
mod hub;
mod interrupt;
mod jsonl;
mod judge;
mod launch;
mod library;
mod mishaps;
mod model;
mod preview;
mod progress;
mod random;
mod report;
mod run_folder;
mod service;
mod session;
mod settings;
mod team;
mod trackers;
mod train;

#[doc(hidden)]
pub use cli::main;
pub use library::{Error, Outcome, Sample, Training};
