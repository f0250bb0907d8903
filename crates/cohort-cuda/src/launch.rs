//! The compiled kernels, and how one is started.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use cohort_ops::{Precision, Result};
use cudarc::driver::result::{self as driver, DriverError};
use cudarc::driver::sys;

use crate::compile::{Module, PACK, THREADS};
use crate::memory::int;
use crate::{Cuda, Gpu, failed};

const MOST_ARGUMENTS: usize = 8;

/// Anything whose bytes are a kernel's parameter.
pub trait Argument {}
impl<T: Copy> Argument for T {}

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: [usize; 2],
    pub shared_bytes: usize,
}

impl Grid {
    pub fn of(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads: [threads, 1], shared_bytes: 0 }
    }

    /// A thread for each pack of `runs` runs of `width` values, as `Place` in common.cuh counts them.
    pub fn of_packs(runs: usize, width: usize) -> Self {
        Self::of((int(runs * width.div_ceil(PACK)) as usize).div_ceil(THREADS), THREADS)
    }
}

pub struct Kernels {
    modules: HashMap<Module, sys::CUmodule>,
    functions: HashMap<(Module, &'static str), sys::CUfunction>,
    overlaps: bool,
    pub multiprocessors: usize,
    pub shared_bytes: usize,
}

// SAFETY: the driver's handles belong to a context, not to a thread.
unsafe impl Send for Kernels {}

impl Kernels {
    /// Into the current context.
    pub fn load(gpu: &Gpu, precision: Precision) -> Result<Self> {
        let &Gpu { multiprocessors, shared_bytes, .. } = gpu;
        let modules = HashMap::new();
        let functions = HashMap::new();
        let overlaps = gpu.overlaps_launches();
        let mut kernels = Self { modules, functions, overlaps, multiprocessors, shared_bytes };
        for (module, code) in gpu.nvrtc.compile_all(gpu.capability, precision)? {
            // SAFETY: this is what NVRTC wrote, whole: the cache checks it.
            let loaded = unsafe { driver::module::load_data(code.as_ptr().cast()) };
            kernels.modules.insert(module, loaded.map_err(failed("to load the kernels"))?);
        }
        Ok(kernels)
    }

    fn function(
        &mut self,
        module: Module,
        name: &'static str,
    ) -> std::result::Result<sys::CUfunction, DriverError> {
        if let Some(&function) = self.functions.get(&(module, name)) {
            return Ok(function);
        }
        // SAFETY: the module is loaded, and the function is one of its own.
        let function = unsafe {
            let function =
                driver::module::get_function(self.modules[&module], CString::new(name).expect("a name"))?;
            if matches!(module, Module::Tree(_) | Module::Paged(_) | Module::Experts(_)) {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                driver::function::set_function_attribute(function, limit, int(self.shared_bytes))?;
            }
            function
        };
        self.functions.insert((module, name), function);
        Ok(function)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: each is unloaded once, after the backend's last work.
        self.modules.values().for_each(|&module| _ = unsafe { driver::module::unload(module) });
    }
}

impl Cuda {
    /// `arguments` are laid out as the kernel's parameters, and name memory through [`Memory`](crate::Memory),
    /// which checks its bounds. Indices that lie on the device are the engine's to keep in range: a wrong one can
    /// spoil the device's memory, but never the host's.
    pub(crate) fn launch(
        &mut self,
        module: Module,
        name: &'static str,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) {
        if grid.blocks.contains(&0) {
            return;
        }
        let mut addresses = [null_mut::<c_void>(); MOST_ARGUMENTS];
        for (i, &argument) in arguments.iter().enumerate() {
            addresses[i] = std::ptr::from_ref(argument).cast_mut().cast();
        }
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let ([x, y, z], [across, down]) = (grid.blocks.map(|n| n as u32), grid.threads.map(|n| n as u32));
        self.stream.queue(format_args!("to launch the kernel `{name}`"), |stream| {
            let config = sys::CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: z,
                blockDimX: across,
                blockDimY: down,
                blockDimZ: 1,
                sharedMemBytes: grid.shared_bytes as u32,
                hStream: stream,
                attrs: &mut overlap,
                numAttrs: self.kernels.overlaps.into(),
            };
            let function = self.kernels.function(module, name)?;
            // SAFETY: the driver copies each parameter before it returns. The emulated tests run every launch.
            unsafe { sys::cuLaunchKernelEx(&config, function, addresses.as_mut_ptr(), null_mut()) }.result()
        });
    }
}
