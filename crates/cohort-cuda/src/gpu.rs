//! Finds a GPU that the backend can use, or says why there is none.

use std::path::Path;

use cohort_ops::{Error, Precision, Result, conformance};
use cudarc::driver::result::{self as driver, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};

use crate::cache::Entry;
use crate::libraries::{Library, MAJORS, Search, Version};
use crate::products::Cublas;
use crate::stream::Context;
use crate::{Compiler, Cuda, compile};

/// Ampere brought bf16 to the tensor cores.
const OLDEST_CAPABILITY: Version = Version { major: 8, minor: 0 };
/// The first driver that can keep overlapping launches in a graph.
const OVERLAPPING_DRIVER: Version = Version { major: 12, minor: 3 };

#[derive(Debug)]
pub enum Absence {
    /// The machine has no NVIDIA GPU, as far as can be told.
    NoGpu(&'static str),
    /// It seems to have one. The message names the cause and the fix.
    Unusable(String),
}

#[derive(Clone)]
pub struct Gpu {
    pub name: String,
    /// Unique among all GPUs.
    pub id: u128,
    pub capability: Version,
    pub multiprocessors: usize,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// In bytes a second, from the memory's clock and the width of its bus.
    pub bandwidth: f64,
    /// The newest CUDA that the driver runs.
    pub driver: Version,
    pub nvrtc: Compiler,
    pub cublas: Library<Cublas>,
    /// The most shared memory that one block can have.
    pub(crate) shared_bytes: usize,
    pub(crate) context: Context,
}

impl Gpu {
    /// How many GPUs the driver shows, which CUDA_VISIBLE_DEVICES narrows.
    pub fn count() -> std::result::Result<usize, Absence> {
        // SAFETY: this runs the initialisers of NVIDIA's library, which are sound in any process.
        if !unsafe { sys::is_culib_present() } {
            return Err(Absence::NoGpu("the NVIDIA driver (libcuda.so.1) is missing"));
        }
        match driver::init().and_then(|()| driver::device::get_count()) {
            Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
                Err(Absence::NoGpu("the NVIDIA driver shows no GPU"))
            }
            Ok(count) => Ok(count as usize),
            Err(cause) => Err(unusable(cause)),
        }
    }

    /// `index` wraps round, since a launcher may show each rank its own GPU alone. `python` is asked for NVIDIA's
    /// packages, if the system lacks their libraries.
    pub fn open(index: usize, python: Option<&Path>) -> std::result::Result<Self, Absence> {
        let index = index % Self::count()?;
        let mut number = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut number) }.result().map_err(unusable)?;
        let driver = Version { major: number / 1000, minor: number % 1000 / 10 };
        if driver.major < MAJORS[1] {
            return Err(Absence::Unusable(format!(
                "the NVIDIA driver is for CUDA {driver}, and Cohort needs 12 or later; install driver 525 or later"
            )));
        }
        let device = driver::device::get(index as i32).map_err(unusable)?;
        // SAFETY: the driver has just named this device.
        let attribute = |name| unsafe { driver::device::get_attribute(device, name) }.map_err(unusable);
        let name = driver::device::get_name(device).map_err(unusable)?;
        let capability = Version {
            major: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            minor: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        };
        if capability < OLDEST_CAPABILITY {
            return Err(Absence::Unusable(format!(
                "{name} has compute capability {capability}, and Cohort needs {OLDEST_CAPABILITY} or later (an A100, \
                 an RTX 30 or newer); choose another GPU with CUDA_VISIBLE_DEVICES"
            )));
        }
        let search = Search { driver_major: driver.major, capability, python };
        let nvrtc = Compiler::find(search).map_err(Absence::Unusable)?;
        let cublas = search.find().map_err(Absence::Unusable)?;
        let context = Context::of(device).map_err(unusable)?;
        let (free, total) = context.enter().and_then(|()| driver::mem_get_info()).map_err(unusable)?;
        let kilohertz = f64::from(attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
        Ok(Self {
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            // Two transfers a cycle, and eight bits a byte.
            bandwidth: 1e3 * kilohertz * f64::from(attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?)
                / 4.0,
            id: bytemuck::cast(driver::device::get_uuid(device).map_err(unusable)?.bytes),
            total_bytes: total as u64,
            free_bytes: free as u64,
            name,
            capability,
            driver,
            nvrtc,
            cublas,
            context,
        })
    }

    /// Whether a kernel may start while the one before it ends.
    pub(crate) fn overlaps_launches(&self) -> bool {
        self.capability.major >= 9 && self.driver >= OVERLAPPING_DRIVER
    }

    /// Compares the operations with the reference, unless these kernels have passed on this GPU and its libraries.
    pub fn check_once(&self, precision: Precision, announce: impl FnOnce()) -> Result<()> {
        let versions = [self.driver, self.nvrtc.version, self.cublas.version];
        let passed = Entry::new("passed", (&self.name, versions, compile::fingerprint(), precision.bytes()));
        if passed.read().is_some() {
            return Ok(());
        }
        announce();
        let agreements = conformance::check_briefly(&mut Cuda::for_checking(self, precision)?)?;
        if let Some(wrong) = agreements.iter().find(|agreement| !agreement.holds()) {
            return Err(Error::Device(format!(
                "{} computes wrongly: {wrong}. Try another driver or release of CUDA, and report what \
                 `cohort doctor` prints; `device=cpu` does without the GPU",
                self.name
            )));
        }
        passed.write(&[]);
        Ok(())
    }
}

fn unusable(cause: DriverError) -> Absence {
    let fix = match cause.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            "free some of the GPU's memory (`nvidia-smi` shows who holds it)"
        }
        _ => "see whether `nvidia-smi` works; a driver that was just updated needs a restart",
    };
    Absence::Unusable(format!("the NVIDIA driver cannot start the GPU: {cause}; {fix}"))
}
