//! `status.json`: whether a run is still going, and if not, why it ended.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::run_folder::{MODEL, STATUS};
use crate::settings::run_layout::current;

/// A living run renews its status and its report several times within this.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Running,
    Finished,
    Stopped,
    Failed,
    /// Never stored: its process is gone, and left no word.
    Killed,
    /// Never stored: it is not going, and nothing records why.
    Ended,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub state: Stage,
    pub step: usize,
    /// That the run is to have at its end.
    pub steps: Option<usize>,
    pub reason: Option<String>,
    /// When this was true, in seconds since 1970.
    time: u64,
    host: Option<String>,
}

/// How far `metrics.jsonl` has come.
#[derive(Clone, Copy, Default)]
pub struct Logged {
    pub step: usize,
    pub last_supervised_step: Option<usize>,
}

impl Status {
    pub fn new(state: Stage, step: usize, steps: Option<usize>) -> Self {
        Self { state, step, steps, reason: None, time: now(), host: sysinfo::System::host_name() }
    }

    pub fn renewed(&self) -> Self {
        Self { time: now(), ..self.clone() }
    }

    pub fn stored_in(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(STATUS)).ok()?).ok()
    }

    /// How the run in `folder` stands now, as seen from outside its process.
    pub fn find(folder: &Path, settings: &Map<String, Value>, logged: Logged) -> Self {
        // A release that keeps no status may have resumed the run since it ended.
        let is_current = |stored: &Self| stored.state == Stage::Running || stored.step >= logged.step;
        let Some(stored) = Self::stored_in(folder).filter(is_current) else {
            return Self::infer(folder, settings, logged);
        };
        let is_claimed = is_claimed(folder);
        if stored.state != Stage::Running {
            // A resumed run records nothing until its model has loaded, and may have been given more steps.
            let resumed = || Self::new(Stage::Running, stored.step, None);
            return if is_claimed == Some(true) { resumed() } else { stored };
        }
        let is_recent = now().saturating_sub(stored.time) < LONGEST_SILENCE.as_secs();
        // A lock on a shared file system may not show on another machine.
        let is_alive = match is_claimed {
            Some(true) => true,
            Some(false) if stored.host == sysinfo::System::host_name() => false,
            _ => is_recent,
        };
        let state = if is_alive { Stage::Running } else { Stage::Killed };
        Self { state, step: stored.step.max(logged.step), ..stored }
    }

    /// From the other files of a run that has no status.
    fn infer(folder: &Path, settings: &Map<String, Value>, logged: Logged) -> Self {
        let steps = planned_steps(settings, logged);
        let state = match steps {
            _ if is_claimed(folder) == Some(true) => Stage::Running,
            Some(steps) if logged.step >= steps && current(folder, MODEL).is_some() => Stage::Finished,
            _ => Stage::Ended,
        };
        Self::new(state, logged.step, steps)
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Whether a process trains in `folder`. `None` where the file system has no locks.
fn is_claimed(folder: &Path) -> Option<bool> {
    match File::open(folder).ok()?.try_lock_shared() {
        Ok(()) => Some(false),
        Err(TryLockError::WouldBlock) => Some(true),
        Err(TryLockError::Error(_)) => None,
    }
}

/// `None` where that depends on the data, or on the run that this one branched off.
fn planned_steps(settings: &Map<String, Value>, logged: Logged) -> Option<usize> {
    let is_set = |key: &str| settings.get(key).is_some_and(|value| !value.is_null());
    let count = |key: &str| settings.get(key)?.as_u64().map(|count| count as usize);
    let steps = count("steps").filter(|_| !is_set("from"))?;
    if !["warm_start.steps", "warm_start.data", "warm_start.lr"].into_iter().any(is_set) {
        return Some(steps);
    }
    let warm_steps = logged.last_supervised_step.filter(|&last| last < logged.step);
    Some(steps + warm_steps.or(count("warm_start.steps"))?)
}
