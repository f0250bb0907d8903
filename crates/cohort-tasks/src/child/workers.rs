//! The Python processes of a workflow: how many there may be, and which of them serves an episode.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::host::Host;
use super::python::Home;
use super::{PythonName, Resident, Timeout};

/// However small the machine is. A process is started only when an episode needs it.
const FEWEST: usize = 16;
/// Processes wait for the model most of the time, so a core serves many.
const PER_CORE: usize = 32;
/// All of them together should have started within this.
const STARTING_TIME: Duration = Duration::from_secs(20);
/// What a process is taken to need, as a multiple of what the first had once it was loaded.
const GROWTH: u64 = 3;
/// For a command, which does not start before its episode.
const ASSUMED: Start = Start { time: Duration::ZERO, bytes: Some(100_000_000) };

#[derive(Clone, Copy, Debug)]
pub enum WorkerLimit {
    Given(usize),
    Within(Room),
}

/// What a run can use, and what its share of the machine allows.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub episodes: usize,
    pub cores: usize,
    pub spare_bytes: u64,
}

/// What it took to start a process.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub time: Duration,
    /// `None` for a thread of the caller, and where the system does not tell.
    pub bytes: Option<u64>,
}

pub(crate) struct Workers {
    limit: WorkerLimit,
    episodes_each: usize,
    interpreter: Option<PathBuf>,
    pub timeout: Timeout,
    first_start: Arc<OnceLock<Start>>,
    /// The processes that serve several episodes each.
    hosts: Mutex<Vec<Arc<Host>>>,
}

impl Workers {
    pub fn new(
        limit: WorkerLimit,
        episodes_each: usize,
        interpreter: Option<PathBuf>,
        timeout: Timeout,
    ) -> Arc<Self> {
        let first_start = Arc::default();
        Arc::new(Self { limit, episodes_each, interpreter, timeout, first_start, hosts: Mutex::default() })
    }

    /// The code for one episode at a time. Nothing is started yet.
    pub fn resident(&self, shim: &'static str, code: Vec<PythonName>) -> Resident {
        let new = || Resident::new(shim, code.clone(), self.interpreter.clone(), self.timeout);
        let process = || new().measured_in(Arc::clone(&self.first_start));
        // The caller's callables are threads of one process in any case.
        if self.episodes_each == 1 || code.iter().any(|code| code.home == Home::Caller) {
            return process();
        }
        let mut hosts = self.hosts.lock().expect("no holder panics");
        // The list holds one reference to a host, and each guest another.
        let with_room = hosts.iter().position(|host| Arc::strong_count(host) <= self.episodes_each);
        let chosen = with_room.unwrap_or_else(|| {
            hosts.push(Arc::new(Host::new(process())));
            hosts.len() - 1
        });
        new().hosted_by(Arc::clone(&hosts[chosen]))
    }

    /// That all processes serve at once. Unless their number is given, it follows from the first that was started.
    pub fn most_episodes(&self) -> usize {
        let processes = match self.limit {
            WorkerLimit::Given(processes) => processes,
            WorkerLimit::Within(room) => {
                let first = self.first_start.get().copied().unwrap_or(ASSUMED);
                room.episodes.div_ceil(self.episodes_each).min(room.holds(first))
            }
        };
        processes.max(1) * self.episodes_each
    }
}

impl Room {
    /// How many processes like this one.
    fn holds(self, process: Start) -> usize {
        let Some(bytes) = process.bytes else { return FEWEST };
        let by_memory = self.spare_bytes / (GROWTH * bytes).max(1);
        let by_time = self.cores as f64 * STARTING_TIME.div_duration_f64(process.time);
        (PER_CORE * self.cores).min(by_memory as usize).min(by_time as usize).max(FEWEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scarcest_of_cores_memory_and_starting_time_decides() {
        let room = Room { episodes: 512, cores: 16, spare_bytes: 90_000_000_000 };
        let start = |seconds, megabytes: u64| Start {
            time: Duration::from_secs_f64(seconds),
            bytes: Some(megabytes * 1_000_000),
        };
        assert_eq!(room.holds(start(0.1, 20)), 512);
        assert_eq!(room.holds(start(0.1, 300)), 100);
        assert_eq!(room.holds(start(4.0, 20)), 80);
        assert_eq!(Room { spare_bytes: 0, ..room }.holds(start(0.1, 20)), FEWEST);
        assert_eq!(room.holds(ASSUMED), 300);
        assert_eq!(room.holds(Start { bytes: None, ..ASSUMED }), FEWEST);
    }
}
