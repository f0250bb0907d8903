mod datasets;
mod mock;
mod models;
mod transfers;

use std::fmt::Debug;

use crate::support::error::Result;

/// Asserts the exit status of an error, and that its message has each of `words`.
#[track_caller]
fn fails<T: Debug>(result: Result<T>, status: u8, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.exit_status(), status, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}
