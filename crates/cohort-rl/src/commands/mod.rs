//! One module for each command: its arguments, and `run`.

pub mod algorithms;
pub mod doctor;
pub mod eval;
pub mod export;
pub mod generate;
pub mod loss;
pub mod recipes;
pub mod report;
pub mod score;
pub mod serve;
pub mod train;
pub mod verify;
