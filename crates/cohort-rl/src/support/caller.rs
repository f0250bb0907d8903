//! The line to the Python program that started this one through the `cohort` package, if one did. We send it
//! events, and it answers each. `python/cohort/_caller.py` is the other end.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use signal_hook::consts::SIGTERM;

use crate::support::console::is_silent;
use crate::support::error::{Error, Result};
use crate::support::interrupt;

const POLL: Duration = Duration::from_millis(50);

static LINE: OnceLock<Mutex<Line>> = OnceLock::new();

struct Line {
    events: UnixStream,
    answers: Receiver<String>,
}

/// From now on this process stops when its caller ends, as it would for a signal.
pub fn attach() -> Result<()> {
    let caller = parent_id();
    let Some(connection) = cohort_tasks::caller::connect(&json!({"events": true})) else { return Ok(()) };
    let fault = |error| Error::failure(format!("cannot reach the Python program that started this: {error}"));
    let events = connection.map_err(fault)?;
    let incoming = BufReader::new(events.try_clone().map_err(fault)?);
    let (received, answers) = mpsc::channel();
    let receive = move || incoming.lines().map_while(Result::ok).try_for_each(|line| received.send(line));
    thread::Builder::new().spawn(receive).map_err(fault)?;
    // The connection would not tell: the caller's forks keep it open.
    let outlive = move || {
        while parent_id() == caller {
            thread::sleep(POLL);
        }
        signal_hook::low_level::raise(SIGTERM)
    };
    thread::Builder::new().spawn(outlive).map_err(fault)?;
    LINE.get_or_init(|| Mutex::new(Line { events, answers }));
    Ok(())
}

/// The caller's answer to an event, or `None` if it has none or there is no caller. Of several ranks, only one speaks to it.
pub fn ask<T: DeserializeOwned>(event: impl FnOnce() -> Value) -> Result<Option<T>> {
    let Some(line) = LINE.get().filter(|_| !is_silent()) else { return Ok(None) };
    let mut line = line.lock().unwrap_or_else(PoisonError::into_inner);
    line.events.write_all(format!("{}\n", event()).as_bytes()).map_err(|_| Error::Interrupted)?;
    loop {
        match line.answers.recv_timeout(POLL) {
            Ok(answer) => return serde_json::from_str(&answer).map_err(Error::failure),
            Err(RecvTimeoutError::Timeout) => interrupt::check()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::Interrupted),
        }
    }
}

/// Says whether a caller has heard it. What keeps one from answering also stops the work, at its next check.
pub fn notify(event: impl FnOnce() -> Value) -> bool {
    LINE.get().is_some() && ask::<Value>(event).is_ok()
}
