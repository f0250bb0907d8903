//! A Python process that runs its shim several times, as threads. Each such guest has a connection of its own.

use std::io;
use std::os::unix::net::UnixListener;
use std::sync::{Mutex, MutexGuard};

use serde_json::{Value, json};

use super::limits::shortage;
use super::{Attempt, Child, Resident, Setback};

pub(super) struct Host(Mutex<Resident>);

/// Tells the processes of one host apart, since it starts another when one has ended.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Generation(pub usize);

impl Host {
    pub fn new(process: Resident) -> Self {
        Self(Mutex::new(process))
    }

    /// A new guest, and the process that it runs in.
    pub fn admit(&self, stop: &dyn Fn() -> bool) -> Attempt<(Child, Generation)> {
        let mut process = self.process();
        let was_running = process.is_running();
        let first = Self::connect(&mut process, stop);
        // A process that has just crashed may not look so yet.
        if first.is_err() && was_running { Self::connect(&mut process, stop) } else { first }
    }

    fn connect(process: &mut Resident, stop: &dyn Fn() -> bool) -> Attempt<(Child, Generation)> {
        process.start(stop)?;
        let folder = tempfile::tempdir().map_err(unreachable)?;
        let socket = folder.path().join("guest");
        let listener = UnixListener::bind(&socket).map_err(unreachable)?;
        // It answers once it has connected.
        process.request::<Value>(json!({"guest": socket.to_string_lossy()}), || false, stop)?;
        let guest = listener.accept().and_then(|(connection, _)| Child::connected(connection));
        Ok((guest.map_err(unreachable)?, process.generation()))
    }

    /// A thread that hangs can be ended only with its process, and so with the other guests.
    pub fn end(&self, generation: Generation) {
        let mut process = self.process();
        if process.generation() == generation {
            process.retire();
        }
    }

    fn process(&self) -> MutexGuard<'_, Resident> {
        self.0.lock().expect("no holder panics")
    }
}

fn unreachable(cause: io::Error) -> Setback {
    let other =
        || format!("workflow.episodes_per_worker needs a socket in $TMPDIR, which failed: {cause}").into();
    shortage(&cause).map_or_else(other, Setback::Shortage)
}
