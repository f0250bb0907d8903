//! Where a command computes, and how much memory it may use there.

use std::fmt;

use cohort_cpu::{Cpu, Isa};
use cohort_cuda::{Absence, Cuda, Gpu};
use cohort_engine::{Backend, Precision, Profile};
use sysinfo::System;

use crate::error::{Error, Result, tell};
use crate::figures::counted;
use crate::settings::{DeviceKind, Settings};

/// Of the machine's total rather than of what is free, so that the same machine always gets the same plan.
const HOST_SHARE: f64 = 0.85;
/// Of what is free, since a GPU cannot swap.
const GPU_SHARE: f64 = 0.95;

pub struct Device {
    pub profile: Profile,
    pub budget: u64,
    kind: Kind,
}

enum Kind {
    Cpu { threads: usize, isa: Isa, is_fallback: bool },
    Gpu(Box<Gpu>),
}

impl Device {
    pub fn choose(settings: &Settings) -> Result<Self> {
        let precision = settings.precision.into();
        let found = (settings.device != DeviceKind::Cpu).then(|| Gpu::open(0, settings.python.as_deref()));
        let is_fallback = found.is_some();
        match (found, settings.device) {
            (Some(Ok(gpu)), _) => return Ok(Self::gpu(gpu, precision, settings.memory)),
            (Some(Err(Absence::NoGpu(cause))), DeviceKind::Cuda) => {
                return Err(Error::input(format!(
                    "device=cuda, but {cause}. Install the driver (525 or later) and see that `nvidia-smi` works; in \
                     a container, pass `--gpus all`; check CUDA_VISIBLE_DEVICES. Or set device=cpu"
                )));
            }
            (Some(Err(Absence::Unusable(cause))), DeviceKind::Cuda) => return Err(Error::input(cause)),
            (Some(Err(Absence::Unusable(cause))), _) => {
                tell(format!("warning: the GPU is not used: {cause}"))
            }
            _ => {}
        }
        let kind =
            Kind::Cpu { threads: settings.threads.unwrap_or_else(cores), isa: Isa::choose()?, is_fallback };
        Ok(Self {
            profile: Profile::cpu(precision),
            budget: settings.memory.unwrap_or_else(host_budget),
            kind,
        })
    }

    fn gpu(gpu: Gpu, precision: Precision, memory: Option<u64>) -> Self {
        let budget = memory.unwrap_or((gpu.free_bytes as f64 * GPU_SHARE) as u64).min(gpu.free_bytes);
        Self { profile: Cuda::profile_for(precision), budget, kind: Kind::Gpu(Box::new(gpu)) }
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.kind, Kind::Gpu(_))
    }

    /// A larger budget is no advice where the GPU has no more to give.
    pub fn explain(&self, error: cohort_engine::Error) -> Error {
        match (&self.kind, error) {
            (Kind::Gpu(gpu), cohort_engine::Error::TooLarge { cause, least, cuts })
                if least * 1e9 > gpu.free_bytes as f64 =>
            {
                Error::input(format!(
                    "{cause}, and the GPU has {:.1} of its {:.1} GB free. Use {cuts}, or device=cpu",
                    gpu.free_bytes as f64 / 1e9,
                    gpu.total_bytes as f64 / 1e9
                ))
            }
            (_, error) => error.into(),
        }
    }

    pub fn start(&self) -> Result<Box<dyn Backend>> {
        let precision = self.profile.precision;
        match &self.kind {
            &Kind::Cpu { threads, isa, .. } => Ok(Box::new(Cpu::with_isa(precision, threads, isa))),
            Kind::Gpu(gpu) => {
                gpu.check_once(precision, || tell("compiling and checking the kernels, once for this GPU"))?;
                Ok(Box::new(Cuda::new(gpu, precision)?))
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.kind {
            &Kind::Cpu { threads, isa, is_fallback } => {
                let reason = if is_fallback { ", as device=auto found no GPU to use" } else { "" };
                write!(f, "the CPU ({} with {}){reason}", counted(threads, "thread"), isa.name())
            }
            Kind::Gpu(gpu) => write!(f, "{} ({:.1} GB free)", gpu.name, gpu.free_bytes as f64 / 1e9),
        }
    }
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
