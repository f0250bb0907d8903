//! What the user is shown. Of several ranks, only one speaks.

use std::cell::Cell;
use std::io::Write;

use crate::error::{Error, Result};

thread_local!(static IS_SILENT: Cell<bool> = const { Cell::new(false) });

/// From now on this thread shows the user nothing: another rank does.
pub fn fall_silent() {
    IS_SILENT.set(true);
}

pub fn is_silent() -> bool {
    IS_SILENT.get()
}

/// Prints a line on standard error. It may quote files and models, so it cannot drive the terminal.
pub fn tell(message: impl ToString) {
    if !is_silent() {
        // With standard error closed there is nobody left to tell.
        writeln!(std::io::stderr(), "{}", cohort_tasks::printable(&message.to_string())).ok();
    }
}

/// Prints a command's result on standard output.
pub fn print(text: &str) -> Result<()> {
    if is_silent() {
        return Ok(());
    }
    std::io::stdout().write_all(text.as_bytes()).map_err(Error::stdout)
}
