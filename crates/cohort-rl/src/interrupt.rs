//! Ctrl-C. The first asks a command to put its work away; a later one ends the process at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::console::{is_silent, tell};
use crate::error::{Error, Result};
use crate::launch;

/// Signals this close together are one request: `timeout` signals the process, and then its group.
const ECHO: Duration = Duration::from_secs(1);

static IS_DEFERRED: AtomicBool = AtomicBool::new(false);
static IS_REQUESTED: AtomicBool = AtomicBool::new(false);

/// Makes Ctrl-C, and a scheduler's SIGTERM, exit with the status of an interruption.
pub fn listen() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])
        .map_err(|error| Error::failure(format!("cannot listen for Ctrl-C: {error}")))?;
    let is_silent = is_silent();
    std::thread::spawn(move || {
        let mut first = None;
        for _ in &mut signals {
            if !IS_DEFERRED.load(Ordering::SeqCst) || first.get_or_insert_with(Instant::now).elapsed() > ECHO
            {
                std::process::exit(Error::Interrupted.exit_status().into());
            }
            if !IS_REQUESTED.swap(true, Ordering::SeqCst) && !is_silent {
                tell(if launch::started_ranks().is_some() {
                    "\nstopping; the run is saved if the launcher waits for that"
                } else {
                    "\nstopping; Ctrl-C again quits without saving"
                });
            }
        }
    });
    Ok(())
}

/// From now on there is work to put away, so the first signal only makes [`check`] fail.
pub fn defer() {
    IS_DEFERRED.store(true, Ordering::SeqCst);
}

pub fn check() -> Result<()> {
    if IS_REQUESTED.load(Ordering::SeqCst) { Err(Error::Interrupted) } else { Ok(()) }
}
