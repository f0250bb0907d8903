//! How a run comes to have several ranks: a launcher starts a process for each, or `devices` a thread.

#[cfg(feature = "mpi")]
mod mpi;

use cohort_cuda::Gpu;
use cohort_ops::Ranks;

use crate::console::{fall_silent, tell};
use crate::error::{Error, Result};
use crate::figures::counted;
use crate::settings::{DeviceKind, Settings};
use crate::team::Team;

/// How many ranks were started, by Open MPI's `mpirun`, by MPICH's and by Slurm's `srun`.
const RANK_COUNTS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// How many ranks a launcher started, if several, and the variable that says so.
pub fn started_ranks() -> Option<(&'static str, usize)> {
    let given =
        RANK_COUNTS.into_iter().find_map(|name| Some((name, std::env::var(name).ok()?.parse().ok()?)));
    given.filter(|&(_, count)| count > 1)
}

/// Runs `work` as one of the ranks that a launcher started, or alone. No rank leaves before all have done it.
pub fn join<T>(work: impl FnOnce(&Team) -> T) -> Result<T> {
    match started_ranks() {
        None => Ok(work(&Team::alone())),
        #[cfg(feature = "mpi")]
        Some((_, count)) => mpi::join(count, |team| as_member(team, work)),
        #[cfg(not(feature = "mpi"))]
        Some((name, count)) => Err(Error::input(format!(
            "this is one of {count} ranks that a launcher started, but it was built without MPI, so each would train \
             a copy of its own into one folder. Build it with `--features mpi`, or start one process with \
             devices={count}. For runs that are meant to be apart, unset {name}"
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
