//! Turns `kernels/*.cu` into a GPU's machine code with NVRTC, and defines the constants that both sides use.

use std::ffi::{CStr, CString};
use std::hash::Hash;

use cohort_ops::{Error, PAGE_TOKENS, Precision, Result};
use cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use cudarc::nvrtc::sys;

use crate::cache::Entry;
use crate::libraries::{Library, Version};

/// Values that a thread moves at once.
pub const PACK: usize = 8;
/// In a block of a kernel that has no need of another number.
pub const THREADS: usize = 256;
/// Rows that a block of attention owns, 16 to a warp.
pub const TILE: usize = 64;
/// In a block of decoding attention.
pub const MOST_WARPS: usize = 16;
/// Attention is compiled for these, and pads a head to the next.
pub const HEAD_SIZES: [usize; 2] = [64, 128];

/// Rows that pass through a block of attention at a time. In f32, more would not fit every GPU's shared memory.
pub fn step(precision: Precision) -> usize {
    64 / precision.bytes()
}

/// What is compiled in one piece. Attention's have one of [`HEAD_SIZES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    Rows,
    Head,
    Optimizer,
    Tree(usize),
    Paged(usize),
}

macro_rules! file {
    ($name:literal) => {
        ($name, include_str!(concat!("../kernels/", $name)))
    };
}

const HEADERS: [(&str, &str); 3] = [file!("hardware.cuh"), file!("common.cuh"), file!("tiles.cuh")];

impl Module {
    fn all() -> impl Iterator<Item = Self> {
        let attention = HEAD_SIZES.into_iter().flat_map(|head| [Self::Tree(head), Self::Paged(head)]);
        [Self::Rows, Self::Head, Self::Optimizer].into_iter().chain(attention)
    }

    fn file(self) -> (&'static str, &'static str) {
        match self {
            Self::Rows => file!("rows.cu"),
            Self::Head => file!("head.cu"),
            Self::Optimizer => file!("optimizer.cu"),
            Self::Tree(_) => file!("tree_attention.cu"),
            Self::Paged(_) => file!("paged_attention.cu"),
        }
    }

    fn options(self, capability: Version, precision: Precision) -> Vec<String> {
        let constants = [
            ("BF16", usize::from(precision == Precision::Bf16)),
            ("HEAD", if let Self::Tree(head) | Self::Paged(head) = self { head } else { 0 }),
            ("MOST_WARPS", MOST_WARPS),
            ("PACK", PACK),
            ("PAGE_TOKENS", PAGE_TOKENS),
            ("STEP", step(precision)),
            ("THREADS", THREADS),
            ("TILE", TILE),
        ];
        // A real architecture gives machine code, which also loads under a driver a little older than NVRTC.
        let target = format!("--gpu-architecture=sm_{}{}", capability.major, capability.minor);
        let options = [target, "--std=c++17".into(), "--device-as-default-execution-space".into()];
        options.into_iter().chain(constants.map(|(name, value)| format!("-D{name}={value}"))).collect()
    }
}

/// Changes with any kernel.
pub fn fingerprint() -> impl Hash {
    (HEADERS, Vec::from_iter(Module::all().map(Module::file)))
}

/// Every module's machine code, from the cache or compiled side by side. It needs no GPU.
pub fn compile_all(
    nvrtc: &Library,
    capability: Version,
    precision: Precision,
) -> Result<Vec<(Module, Vec<u8>)>> {
    let cached = |module: Module| {
        let (file, options) = (module.file(), module.options(capability, precision));
        let entry = Entry::new("cubin", (nvrtc.version, HEADERS, file, &options));
        let code = entry.read().map_or_else(|| compile(file, &options).inspect(|code| entry.write(code)), Ok);
        code.map(|code| (module, code)).map_err(|log| {
            Error::Device(format!(
                "NVRTC {} cannot compile {} for compute capability {capability}; install a newer release of CUDA, \
                 or set `device=cpu`. It said:\n{log}",
                nvrtc.version, file.0
            ))
        })
    };
    std::thread::scope(|scope| {
        let jobs: Vec<_> = Module::all().map(|module| scope.spawn(move || cached(module))).collect();
        jobs.into_iter().map(|job| job.join().expect("compiling does not panic")).collect()
    })
}

/// Fails with the compiler's words.
fn compile((name, source): (&str, &str), options: &[String]) -> std::result::Result<Vec<u8>, String> {
    let text = |text: &str| CString::new(text).expect("source has no NUL");
    let (name, source, headers) =
        (text(name), text(source), HEADERS.map(|(name, source)| (text(name), text(source))));
    let names = headers.each_ref().map(|(name, _)| name.as_ptr());
    let sources = headers.each_ref().map(|(_, source)| source.as_ptr());
    let (mut program, count) = (std::ptr::null_mut(), headers.len() as i32);
    // SAFETY: the strings outlive the program, which is destroyed once, after its last use. NVRTC says how many
    // bytes of code it will write, and ends its log with a NUL.
    unsafe {
        let created = sys::nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            name.as_ptr(),
            count,
            sources.as_ptr(),
            names.as_ptr(),
        );
        created.result().map_err(|cause| cause.to_string())?;
        let code = nvrtc::compile_program(program, options).and_then(|()| {
            let mut len = 0;
            sys::nvrtcGetCUBINSize(program, &mut len).result()?;
            let mut code = vec![0; len];
            sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map(|()| code)
        });
        let code = code.map_err(|cause: NvrtcError| match nvrtc::get_program_log(program) {
            Ok(log) if log.len() > 1 => CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned(),
            _ => cause.to_string(),
        });
        nvrtc::destroy_program(program).ok();
        code
    }
}
