//! How a run comes to have several ranks: a launcher starts a process for each, or `devices` a thread.

use cohort_cuda::Gpu;
use cohort_ops::Ranks;

use super::Team;
use crate::settings::{DeviceKind, Settings};
use crate::support::console::{fall_silent, tell};
use crate::support::error::{Error, Result};
use crate::support::figures::counted;
use crate::support::launcher::Launcher;

/// Runs `work` as one of the ranks that a launcher started, or alone. No rank leaves before all have done it.
pub fn join<T>(work: impl FnOnce(&Team) -> T) -> Result<T> {
    match Launcher::detect() {
        None => Ok(work(&Team::alone())),
        #[cfg(feature = "mpi")]
        Some(launcher) => super::mpi::join(launcher.ranks, |team| as_member(team, work)),
        #[cfg(not(feature = "mpi"))]
        Some(Launcher { variable, ranks: count }) => Err(Error::input(format!(
            "this is one of {count} ranks that a launcher started, but it was built without MPI, so each would train \
             a copy of its own into one folder. Build it with `--features mpi`, or start one process with \
             devices={count}. For runs that are meant to be apart, unset {variable}"
        ))),
    }
}

/// Runs `work` for each of `devices`, and gives the leader's result. A launcher's ranks stay as they are.
pub fn spread<T: Send>(
    team: &Team,
    settings: &Settings,
    work: impl Fn(&Team) -> Result<T> + Sync,
) -> Result<T> {
    let devices = settings.devices;
    if devices == 1 || devices == team.count() {
        return work(team);
    }
    if team.count() > 1 {
        let ranks = team.count();
        return Err(Error::input(format!(
            "devices={devices}, but the launcher started {ranks} ranks; set devices=1"
        )));
    }
    let gpus = if settings.device == DeviceKind::Cpu { 0 } else { Gpu::count().unwrap_or(0) };
    if gpus == 0 {
        tell(format!("note: devices={devices} counts GPUs. On the CPU, one process uses all the cores"));
        return work(team);
    }
    if gpus < devices {
        let gpus = counted(gpus, "GPU");
        return Err(Error::input(format!(
            "devices={devices}, but the driver shows {gpus}; lower it, or check CUDA_VISIBLE_DEVICES"
        )));
    }
    let member = |ranks: Ranks| {
        let team = Team { local: ranks.own, neighbours: devices, ranks };
        as_member(&team, |team| team.settle(work(team)))
    };
    let mut others = Ranks::of_threads(devices);
    let leader = others.remove(0);
    std::thread::scope(|scope| {
        for ranks in others {
            if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, || drop(member(ranks))) {
                // The ranks that have started wait for one that never will.
                tell(format!("error: cannot start a rank: {}", cohort_tasks::explain_spawn_failure(&error)));
                leader.link.abort();
            }
        }
        member(leader)
    })
}

/// Only the leader speaks. A panic would leave the others waiting, so it ends them.
fn as_member<T>(team: &Team, work: impl FnOnce(&Team) -> T) -> T {
    if !team.is_leader() {
        fall_silent();
    }
    let work = std::panic::AssertUnwindSafe(|| work(team));
    std::panic::catch_unwind(work).unwrap_or_else(|_| team.ranks.link.abort())
}
