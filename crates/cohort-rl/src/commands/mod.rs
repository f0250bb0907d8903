//! The command line. `cli` picks a command, and each has a module with its arguments and its `run`.

mod algorithms;
mod cli;
mod doctor;
mod eval;
mod export;
mod generate;
mod loss;
mod preview;
mod recipes;
mod report;
mod saved_by_run;
mod score;
mod serve;
mod text_input;
mod train;
mod verify;

pub use cli::main;
