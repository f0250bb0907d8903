//! Where a command computes, and how much memory it may use there.

use std::collections::HashSet;
use std::fmt;

use cohort_cpu::{Cpu, Isa};
use cohort_cuda::{Absence, Cuda, Gpu};
use cohort_engine::{Backend, MemoryPlan, Profile};
use cohort_tasks::Room;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::ranks::Team;
use crate::settings::{DeviceKind, Settings};
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::figures::counted;

/// Of the machine's total rather than of what is free, so that the same machine always gets the same plan.
const HOST_SHARE: f64 = 0.85;
/// Of what is free, since a GPU cannot swap. The rest is head room for what the driver and the libraries allocate.
const GPU_SHARE: f64 = 0.95;

pub struct Device {
    pub profile: Profile,
    /// The least of any rank, so that all make the same plan.
    pub budget: u64,
    pub team: Team,
    kind: Kind,
}

enum Kind {
    Cpu { threads: usize, isa: Isa, is_fallback: bool },
    Gpu(Box<Gpu>),
}

impl Device {
    pub fn choose(settings: &Settings, team: &Team) -> Result<Self> {
        let precision = settings.precision.into();
        let memory = settings.memory;
        let (profile, budget, kind) = match find_gpu(settings, team)? {
            Some(gpu) => (Cuda::profile_for(precision), gpu_budget(&gpu, memory), Kind::Gpu(Box::new(gpu))),
            None => {
                let threads = settings.threads.unwrap_or_else(|| own_cores(team));
                let kind = Kind::Cpu {
                    threads,
                    isa: Isa::choose()?,
                    is_fallback: settings.device == DeviceKind::Auto,
                };
                (
                    Profile::cpu(precision),
                    memory.unwrap_or_else(|| host_budget() / team.neighbours as u64),
                    kind,
                )
            }
        };
        team.check_same(
            "the kind of device",
            [("the device", if matches!(kind, Kind::Gpu(_)) { "a GPU" } else { "the CPU" })],
        )?;
        if team.count() > 1 {
            check_placement(team, if let Kind::Gpu(gpu) = &kind { Some(gpu.id) } else { None })?;
        }
        let budget = team.gather("the memory budget", budget)?.into_iter().fold(budget, u64::min);
        Ok(Self { profile, budget, team: team.clone(), kind })
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.kind, Kind::Gpu(_))
    }

    /// For the processes of a workflow, before the model of this `plan` has loaded.
    pub fn room_beside(&self, plan: &MemoryPlan) -> Room {
        let planned = if self.is_gpu() { 0 } else { plan.total_bytes() };
        Room {
            episodes: plan.sequences,
            cores: own_cores(&self.team),
            spare_bytes: available_bytes(&self.team).saturating_sub(planned),
        }
    }

    /// A larger budget is no advice where the GPU has no more to give.
    pub fn explain(&self, error: cohort_engine::Error) -> Error {
        match (&self.kind, error) {
            (Kind::Gpu(gpu), cohort_engine::Error::TooLarge { cause, least, cuts })
                if least * 1e9 > usable_bytes(gpu) as f64 =>
            {
                Error::input(format!(
                    "{cause}, and the GPU has {:.1} of its {:.1} GB free, of which a run may take {:.0}%. Use \
                     {cuts}, or device=cpu",
                    gpu.free_bytes as f64 / 1e9,
                    gpu.total_bytes as f64 / 1e9,
                    100.0 * GPU_SHARE
                ))
            }
            (_, error) => error.into(),
        }
    }

    pub fn start(&self, settings: &Settings, trains: bool) -> Result<Box<dyn Backend>> {
        let precision = self.profile.precision;
        match &self.kind {
            &Kind::Cpu { threads, isa, .. } => Ok(Box::new(Cpu::checked(precision, threads, isa)?)),
            Kind::Gpu(gpu) => {
                gpu.check_once(precision, || tell("compiling and checking the kernels, once for this GPU"))?;
                let mut cuda = Cuda::new(gpu, precision)?;
                if trains && self.team.count() > 1 {
                    tell("note: training on several GPUs has been tested only on emulated ones");
                    cuda.connect(gpu, &self.team.ranks, settings.python.as_deref())?;
                }
                Ok(Box::new(cuda))
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.team.count() > 1 {
            write!(f, "{} ranks, the first on ", self.team.count())?;
        }
        match &self.kind {
            &Kind::Cpu { threads, isa, is_fallback } => {
                let reason = if is_fallback { ", as device=auto found no GPU to use" } else { "" };
                write!(f, "the CPU ({} with {}){reason}", counted(threads, "thread"), isa.name())
            }
            Kind::Gpu(gpu) => write!(f, "{} ({:.1} GB free)", gpu.name, gpu.free_bytes as f64 / 1e9),
        }
    }
}

fn find_gpu(settings: &Settings, team: &Team) -> Result<Option<Gpu>> {
    if settings.device == DeviceKind::Cpu {
        return Ok(None);
    }
    let is_required = settings.device == DeviceKind::Cuda;
    match Gpu::open(team.local, settings.python.as_deref()) {
        Ok(gpu) => Ok(Some(gpu)),
        Err(Absence::NoGpu(cause)) if is_required => Err(Error::input(format!(
            "device=cuda, but {cause}. Install the driver (525 or later) and see that `nvidia-smi` works; in a \
             container, pass `--gpus all`; check CUDA_VISIBLE_DEVICES. Or set device=cpu"
        ))),
        Err(Absence::NoGpu(_)) => Ok(None),
        // Several ranks on the CPU, where each was meant to have a GPU, would only crawl.
        Err(Absence::Unusable(cause)) if is_required || team.count() > 1 => Err(Error::input(cause)),
        Err(Absence::Unusable(cause)) => {
            tell(format!("warning: the GPU is not used: {cause}"));
            Ok(None)
        }
    }
}

fn usable_bytes(gpu: &Gpu) -> u64 {
    (gpu.free_bytes as f64 * GPU_SHARE) as u64
}

/// `memory` can lower the budget, but never takes the head room.
fn gpu_budget(gpu: &Gpu, memory: Option<u64>) -> u64 {
    let usable = usable_bytes(gpu);
    if memory.is_some_and(|memory| memory > usable) {
        tell(format!(
            "note: the budget is {:.2} GB and not `memory`, as a run takes at most {:.0}% of what the GPU has free",
            usable as f64 / 1e9,
            100.0 * GPU_SHARE
        ));
    }
    memory.map_or(usable, |memory| memory.min(usable))
}

/// Refuses ranks that share a GPU, and warns of any that is bound to one core.
fn check_placement(team: &Team, gpu: Option<u128>) -> Result<()> {
    let per_core = machine_cores() / System::physical_core_count().unwrap_or(1).max(1);
    let (gpus, is_bound): (Vec<_>, Vec<bool>) = team
        .gather("the ranks' GPUs and cores", (gpu, cores() <= per_core && cores() < machine_cores()))?
        .into_iter()
        .unzip();
    let distinct = HashSet::<u128>::from_iter(gpus.into_iter().flatten()).len();
    if gpu.is_some() && distinct < team.count() {
        return Err(Error::input(format!(
            "{} ranks would share {}; start one rank for each GPU, or set device=cpu",
            team.count(),
            counted(distinct, "GPU")
        )));
    }
    if let Some(rank) = is_bound.iter().position(|&is_bound| is_bound) {
        tell(format!(
            "warning: rank {rank} is bound to one core, as launchers do unless told otherwise. Pass `--bind-to none` \
             to mpirun, or `--cpus-per-task` to srun"
        ));
    }
    Ok(())
}

/// All of them, whichever this process may use.
fn machine_cores() -> usize {
    System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()))
        .cpus()
        .len()
        .max(cores())
}

/// This rank's share.
fn own_cores(team: &Team) -> usize {
    (machine_cores() / team.neighbours).clamp(1, cores())
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn host_budget() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    (total as f64 * HOST_SHARE) as u64
}

/// This rank's share of the host's memory that nothing uses just now.
pub fn available_bytes(team: &Team) -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_container.unwrap_or(u64::MAX)) / team.neighbours as u64
}
