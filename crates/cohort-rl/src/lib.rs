//! Group-relative reinforcement learning for language models, in one binary.
//!
//! [`Training`] runs what `cohort train` runs, and also takes rewards written in Rust.

#![warn(missing_docs)]

mod checkpoint;
mod cli;
mod commands;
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
