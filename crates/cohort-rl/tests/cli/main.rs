//! Tests that run the real binary.

mod adapters;
mod algorithms;
mod dialects;
mod dry_run;
mod eval;
mod generate;
mod gpu;
mod loss;
mod ranks;
mod recipes;
mod resume;
mod runs;
mod settings;
mod support;
mod surface;
mod train;
mod train_algorithms;
mod train_faults;
mod verify;
mod workflows;
