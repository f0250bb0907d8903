//! The Python program that started this one through the `cohort` package, if one did.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use serde_json::Value;

/// Names the socket on which that program listens.
pub(super) const VARIABLE: &str = "COHORT_CALLER";

/// A new connection, whose first line, `greeting`, says what it is for. `None` if there is no such program.
pub fn connect(greeting: &Value) -> Option<io::Result<UnixStream>> {
    let socket = std::env::var_os(VARIABLE)?;
    Some(UnixStream::connect(socket).and_then(|mut connection| {
        connection.write_all(format!("{greeting}\n").as_bytes())?;
        Ok(connection)
    }))
}
