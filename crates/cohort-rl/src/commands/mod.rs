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

use std::io::Write;

use crate::error::{Error, Result, is_silent};

/// Prints a command's result on standard output.
pub fn print(text: &str) -> Result<()> {
    if is_silent() {
        return Ok(());
    }
    std::io::stdout().write_all(text.as_bytes()).map_err(Error::stdout)
}
