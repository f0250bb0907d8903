//! What the user is shown. Of several ranks, only one speaks.

use std::cell::Cell;
use std::io::Write;

use crate::support::error::{Error, Result};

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

/// `text` as one word of a command that the user can paste into a POSIX shell.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.to_owned();
    }
    let spell = |c: char| match c {
        '\'' => r"'\''".to_owned(),
        // These do not survive being shown, like the carriage return that a script saved on Windows leaves in a name.
        c if c.is_control() && c != '\n' => {
            let octal: String = c.to_string().bytes().map(|byte| format!("\\{byte:03o}")).collect();
            format!("'\"$(printf '{octal}')\"'")
        }
        c => c.to_string(),
    };
    format!("'{}'", text.chars().map(spell).collect::<String>())
}
