//! The crate's error, and text that is safe to show in a terminal.

use std::fmt::Display;
use std::path::Path;

pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, in words that name the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    input: bool,
}

impl Error {
    pub(crate) fn input(message: impl Display) -> Self {
        Self { message: printable(&message.to_string()), input: true }
    }

    pub(crate) fn failure(message: impl Display) -> Self {
        Self { input: false, ..Self::input(message) }
    }

    pub(crate) fn unreadable(path: &Path, cause: impl Display) -> Self {
        Self::input(format!("cannot read {}: {cause}", path.display()))
    }

    /// Whether the user's settings or files are at fault.
    pub fn is_input(&self) -> bool {
        self.input
    }
}

/// Escapes control characters other than line feeds and tabs, so that text cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The start of `text`, short enough to quote in a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// " (did you mean `x`?)" when one of `known` is close to `typed`, and nothing otherwise.
pub(crate) fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let near = |name| Some((cohort_spelling::gap(typed, name)?, format!("`{name}`")));
    cohort_spelling::hint_among(known.into_iter().filter_map(near))
        .map_or_else(String::new, |hint| format!(" ({hint})"))
}

/// The first few of `names`, quoted and joined for a message.
pub(crate) fn listing(names: impl IntoIterator<Item = impl Display>) -> String {
    let mut names = names.into_iter();
    let mut quoted: Vec<_> =
        names.by_ref().take(30).map(|name| format!("`{}`", excerpt(&name.to_string()))).collect();
    quoted.extend(names.next().map(|_| "...".to_owned()));
    quoted.join(", ")
}
