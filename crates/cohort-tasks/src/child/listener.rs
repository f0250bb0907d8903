//! Python code that is told things and never waited for, until the end.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::{Child, Line, Timer, python};

/// How long it may take to deal with what it was told.
const LAST_WORDS: Duration = Duration::from_secs(60);

/// Its shim replies once: with an error, or with `{}` after its input has ended.
pub struct Listener(Child);

impl Listener {
    pub fn start(shim: &str, interpreter: Option<&Path>) -> Result<Self, String> {
        python(interpreter, shim, &[]).map(Self).map_err(|cause| cause.to_string())
    }

    /// Fails if an earlier message did.
    pub fn tell(&mut self, message: &Value) -> Result<(), String> {
        self.0.send(format!("{message}\n"));
        let line = self.0.next_line(&mut Timer::new(Duration::ZERO), || false);
        let Some(line) = line.map_err(|cause| cause.to_string())? else { return Ok(()) };
        read_reply(&line).unwrap_or_else(|| {
            line.show();
            Ok(())
        })
    }

    pub fn finish(mut self) -> Result<(), String> {
        self.0.close_input();
        let reply = self.0.await_line(read_reply, LAST_WORDS, || false, || false);
        self.0.finish();
        let reply = reply.map_err(|cause| cause.to_string())?;
        reply.ok_or_else(|| format!("it had not finished after {LAST_WORDS:?}"))?
    }
}

/// `None` for what an interpreter prints as it starts.
fn read_reply(line: &Line) -> Option<Result<(), String>> {
    let reply = serde_json::from_str(&line.text).ok().filter(Value::is_object)?;
    Some(reply["error"].as_str().map_or(Ok(()), |error| Err(error.to_owned())))
}
