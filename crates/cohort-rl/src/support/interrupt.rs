//! Signals that would end the process. The first asks a command to put its work away; Ctrl-C again ends it at once.
//! Long work polls [`check`], which also tells it when something that it [`watch`]es has gone wrong.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use signal_hook::consts::signal::*;
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use crate::support::console::{is_silent, tell};
use crate::support::error::{Error, Result};
use crate::support::launcher::Launcher;

/// Signals this close together are one request: `timeout` signals the process, and then its group.
const ECHO: Duration = Duration::from_secs(1);
/// Caught even if they were inherited as ignored, as SIGINT is by a script's background job.
const ALWAYS_CAUGHT: [c_int; 2] = [SIGINT, SIGTERM];
/// Whoever repeats one of these will not wait. Others, such as SIGHUP and SIGXCPU, repeat by themselves.
const INSISTENT: [c_int; 3] = [SIGINT, SIGTERM, SIGQUIT];
const NOT_FATAL: [c_int; 8] = [SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU];
/// SIGKILL cannot be caught, and after a fault the process cannot go on.
const BEYOND_SAVING: [c_int; 7] = [SIGKILL, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS];

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

static IS_DEFERRED: AtomicBool = AtomicBool::new(false);
static IS_REQUESTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// A program may train on several threads, each with a folder of its own.
    static WATCHED: RefCell<Option<Watched>> = const { RefCell::new(None) };
}

struct Watched {
    condition: Box<dyn Fn() -> Result<()>>,
    last_held: Instant,
}

/// Ends a [`watch`] when it is dropped.
pub struct Watch(());

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHED.take();
    }
}

/// Catches every signal that would end the process.
pub fn listen() -> Result<()> {
    let fault = |cause: String| Error::failure(format!("cannot listen for Ctrl-C: {cause}"));
    let mut signals = Signals::new(ALWAYS_CAUGHT).map_err(|error| fault(error.to_string()))?;
    for signal in still_fatal().unwrap_or_default() {
        // The C library refuses the few that it keeps for itself.
        signals.add_signal(signal).ok();
    }
    let is_silent = is_silent();
    let listener = thread::Builder::new().spawn(move || respond(&mut signals, is_silent));
    listener.map(drop).map_err(|error| fault(cohort_tasks::explain_spawn_failure(&error)))
}

/// The signals that would end the process as it stands. That leaves out one that is ignored, as SIGHUP is under
/// `nohup`, and one that a profiler or MPI handles. Only Linux tells.
fn still_fatal() -> Option<Vec<c_int>> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = |field: &str| {
        let digits = status.lines().find_map(|line| line.strip_prefix(field))?;
        u64::from_str_radix(digits.trim(), 16).ok()
    };
    let taken = mask("SigIgn:")? | mask("SigCgt:")?;
    let untouched = (1..=64).filter(|signal| taken & (1 << (signal - 1)) == 0);
    Some(untouched.filter(|signal| !NOT_FATAL.contains(signal) && !BEYOND_SAVING.contains(signal)).collect())
}

fn respond(signals: &mut Signals, is_silent: bool) {
    let mut first_insistent = None;
    for signal in signals {
        let is_repeated =
            INSISTENT.contains(&signal) && first_insistent.get_or_insert_with(Instant::now).elapsed() > ECHO;
        if is_repeated || !IS_DEFERRED.load(Ordering::SeqCst) {
            let is_interruption = ALWAYS_CAUGHT.contains(&signal);
            process::exit(if is_interruption {
                Error::Interrupted.exit_status().into()
            } else {
                128 + signal
            });
        }
        if !IS_REQUESTED.swap(true, Ordering::SeqCst) && !is_silent {
            tell(announcement(signal));
        }
    }
}

fn announcement(signal: c_int) -> String {
    if Launcher::detect().is_some() {
        "\nstopping; the run is saved if the launcher waits for that".to_owned()
    } else if ALWAYS_CAUGHT.contains(&signal) {
        "\nstopping; Ctrl-C again quits without saving".to_owned()
    } else {
        format!("\nstopping for {}", signal_name(signal).map_or(format!("signal {signal}"), str::to_owned))
    }
}

/// From now on there is work to put away, so the first signal only makes [`check`] fail.
pub fn defer() {
    IS_DEFERRED.store(true, Ordering::SeqCst);
}

/// Makes [`check`] fail on this thread when `condition` does, which it asks once a second.
pub fn watch(condition: impl Fn() -> Result<()> + 'static) -> Watch {
    WATCHED.set(Some(Watched { condition: Box::new(condition), last_held: Instant::now() }));
    Watch(())
}

pub fn check() -> Result<()> {
    if IS_REQUESTED.load(Ordering::SeqCst) {
        return Err(Error::Interrupted);
    }
    WATCHED.with_borrow_mut(|watched| {
        if let Some(watched) =
            watched.as_mut().filter(|watched| watched.last_held.elapsed() >= WATCH_INTERVAL)
        {
            (watched.condition)()?;
            watched.last_held = Instant::now();
        }
        Ok(())
    })
}
