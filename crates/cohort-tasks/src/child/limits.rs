//! The system's limits on processes, threads and open files.

use std::io;
use std::thread::{self, JoinHandle};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Attempt, Setback};

/// Four pipes, and an agent's connections to the endpoint.
const FILES_PER_CHILD: u64 = 6;
/// Kept free for the model, the run folder and a child that is starting.
const SPARE_FILES: u64 = 64;

/// Why a process or a thread did not start. Where a limit is the cause, it is named with its fix.
pub fn explain_spawn_failure(cause: &io::Error) -> String {
    shortage(cause).unwrap_or_else(|| cause.to_string())
}

/// `None` if no limit is the cause.
pub(super) fn shortage(cause: &io::Error) -> Option<String> {
    Some(match Errno::from_io_error(cause)? {
        Errno::AGAIN => format!(
            "the system allows no more processes or threads (`ulimit -u` is {}). Raise that or the container's \
             pids limit, or lower `workflow.workers` or `threads`",
            in_words(getrlimit(Resource::Nproc).current)
        ),
        Errno::MFILE => too_many_files(),
        Errno::NFILE => "the whole system is out of open files; lower `workflow.workers`".to_owned(),
        Errno::NOMEM => "there is no memory for another process; lower `workflow.workers`".to_owned(),
        _ => return None,
    })
}

pub(crate) fn spawn_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Attempt<JoinHandle<T>> {
    let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
    thread.map_err(|cause| Setback::Shortage(explain_spawn_failure(&cause)))
}

/// Fewer children fit than were wanted.
pub(crate) struct Cramped {
    /// At least 1.
    pub children: usize,
    pub cause: String,
}

/// Raises the soft limit on open files as far as `children` need, and the hard limit lets it.
pub(crate) fn make_room_for_children(children: usize) -> Result<(), Cramped> {
    let open = std::fs::read_dir("/dev/fd").map_or(0, Iterator::count) as u64;
    let needed = open + SPARE_FILES + children as u64 * FILES_PER_CHILD;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // Twice as many, since a GPU's driver and an agent's parallel calls take a number that is not known here.
    let raised = (2 * needed).min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < raised) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).ok();
    }
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < needed && children > 1 => {
            let fitting = limit.saturating_sub(open + SPARE_FILES) / FILES_PER_CHILD;
            Err(Cramped { children: fitting.max(1) as usize, cause: too_many_files() })
        }
        _ => Ok(()),
    }
}

fn too_many_files() -> String {
    let limit = in_words(getrlimit(Resource::Nofile).current);
    format!(
        "the system allows no more open files (`ulimit -n` is {limit}). Raise that, or lower `workflow.workers`"
    )
}

fn in_words(limit: Option<u64>) -> String {
    limit.map_or_else(|| "unlimited".to_owned(), |limit| limit.to_string())
}
