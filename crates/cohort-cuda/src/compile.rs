//! Turns `kernels/*.cu` into a GPU's machine code with NVRTC, and gives the kernels the launch code's constants.

use std::ffi::{CString, c_char, c_int};
use std::hash::Hash;
use std::thread::ScopedJoinHandle;

use cohort_ops::{Error, MOST_EXPERTS, Precision, Result};
use cudarc::nvrtc::sys::{nvrtcProgram as Program, nvrtcResult as Status};

use crate::attention::{HEAD_SIZES, Tiling};
use crate::cache::Entry;
use crate::experts::ProductTile;
use crate::libraries::{self, Library, Part, Search, Version, functions};
use crate::{convolution, delta_rule, nf4};

/// Values that a thread moves at once.
pub const PACK: usize = 8;
/// In a block of a kernel that has no need of another number.
pub const THREADS: usize = 256;
pub const MOST_THREADS: usize = 1024;

/// What is compiled in one piece. Attention's have one of [`HEAD_SIZES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    Rows,
    Head,
    Optimizer,
    Nf4,
    Tree(usize),
    Paged(usize),
    Convolution,
    DeltaRule,
    Routing,
    Experts(ProductTile),
}

macro_rules! file {
    ($name:literal) => {
        ($name, include_str!(concat!("../kernels/", $name)))
    };
}

const HEADERS: [(&str, &str); 7] = [
    file!("hardware.cuh"),
    file!("common.cuh"),
    file!("sequences.cuh"),
    file!("tiles.cuh"),
    file!("attention.cuh"),
    file!("lines.cuh"),
    file!("tree_walk.cuh"),
];

impl Module {
    fn all() -> impl Iterator<Item = Self> {
        let attention = HEAD_SIZES.into_iter().flat_map(|head| [Self::Tree(head), Self::Paged(head)]);
        let others = [
            Self::Rows,
            Self::Head,
            Self::Optimizer,
            Self::Nf4,
            Self::Convolution,
            Self::DeltaRule,
            Self::Routing,
        ];
        others.into_iter().chain(attention).chain(ProductTile::ALL.map(Self::Experts))
    }

    fn file(self) -> (&'static str, &'static str) {
        match self {
            Self::Rows => file!("rows.cu"),
            Self::Head => file!("head.cu"),
            Self::Optimizer => file!("optimizer.cu"),
            Self::Nf4 => file!("nf4.cu"),
            Self::Tree(_) => file!("tree_attention.cu"),
            Self::Paged(_) => file!("paged_attention.cu"),
            Self::Convolution => file!("convolution.cu"),
            Self::DeltaRule => file!("delta_rule.cu"),
            Self::Routing => file!("routing.cu"),
            Self::Experts(_) => file!("expert_products.cu"),
        }
    }

    fn options(self, capability: Version, precision: Precision) -> Vec<String> {
        let mut constants =
            vec![("BF16", usize::from(precision == Precision::Bf16)), ("PACK", PACK), ("THREADS", THREADS)];
        match self {
            Self::Rows | Self::Head | Self::Optimizer => {}
            Self::Tree(head) | Self::Paged(head) => constants.extend(Tiling::of(head, precision).constants()),
            Self::Nf4 => constants.extend(nf4::CONSTANTS),
            Self::Convolution => constants.extend(convolution::CONSTANTS),
            Self::DeltaRule => constants.extend(delta_rule::CONSTANTS),
            Self::Routing => constants.push(("MOST_EXPERTS", MOST_EXPERTS)),
            Self::Experts(tile) => constants.extend(tile.constants(precision)),
        }
        // A real architecture gives machine code, which also loads under a driver a little older than NVRTC.
        let target = format!("--gpu-architecture=sm_{}{}", capability.major, capability.minor);
        let options = [target, "--std=c++17".into(), "--device-as-default-execution-space".into()];
        options.into_iter().chain(constants.iter().map(|(name, value)| format!("-D{name}={value}"))).collect()
    }
}

/// Changes with any kernel.
pub fn fingerprint() -> impl Hash {
    (HEADERS, Vec::from_iter(Module::all().map(Module::file)))
}

type Text = *const c_char;

functions!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int) -> Status;
    nvrtcGetNumSupportedArchs(*mut c_int) -> Status;
    nvrtcGetSupportedArchs(*mut c_int) -> Status;
    nvrtcCreateProgram(*mut Program, Text, Text, c_int, *const Text, *const Text) -> Status;
    nvrtcCompileProgram(Program, c_int, *const Text) -> Status;
    nvrtcGetCUBINSize(Program, *mut usize) -> Status;
    nvrtcGetCUBIN(Program, *mut u8) -> Status;
    nvrtcGetProgramLogSize(Program, *mut usize) -> Status;
    nvrtcGetProgramLog(Program, *mut u8) -> Status;
    nvrtcDestroyProgram(*mut Program) -> Status;
});

impl Part for Nvrtc {
    const NAME: &str = "NVRTC";
    const PACKAGE: &str = "cuda-nvrtc";

    fn files(driver_major: i32) -> Vec<String> {
        libraries::toolkit_files("nvrtc", driver_major)
    }

    fn version(&self) -> Version {
        let mut version = Version { major: 0, minor: 0 };
        // SAFETY: it writes two integers.
        unsafe { (self.nvrtcVersion)(&mut version.major, &mut version.minor) };
        version
    }

    fn knows(&self, capability: Version) -> bool {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { (self.nvrtcGetNumSupportedArchs)(&mut count) };
        let mut architectures = vec![0; count as usize];
        // SAFETY: it writes as many integers as it has just said.
        unsafe { (self.nvrtcGetSupportedArchs)(architectures.as_mut_ptr()) };
        architectures.contains(&(10 * capability.major + capability.minor))
    }
}

/// It needs no GPU.
pub type Compiler = Library<Nvrtc>;

impl Compiler {
    pub fn find(search: Search) -> std::result::Result<Self, String> {
        let nvrtc: Self = search.find()?;
        // NVRTC opens this by name when it compiles, and would not look beside itself.
        libraries::open(&nvrtc.path.with_file_name(format!("libnvrtc-builtins.so.{}", nvrtc.version)));
        Ok(nvrtc)
    }

    /// Every module's machine code, from the cache or compiled side by side.
    pub fn compile_all(&self, capability: Version, precision: Precision) -> Result<Vec<(Module, Vec<u8>)>> {
        let cached = |module: Module| {
            let file = module.file();
            let options = module.options(capability, precision);
            let entry = Entry::new("cubin", (self.version, HEADERS, file, &options));
            let code = entry
                .read()
                .map_or_else(|| self.compile(file, &options).inspect(|code| entry.write(code)), Ok);
            code.map(|code| (module, code)).map_err(|log| {
                Error::Device(format!(
                    "NVRTC {} cannot compile {} for compute capability {capability}; install a newer release of \
                     CUDA, or set `device=cpu`. It said:\n{log}",
                    self.version, file.0
                ))
            })
        };
        std::thread::scope(|scope| {
            let start = |module| std::thread::Builder::new().spawn_scoped(scope, move || cached(module));
            let jobs = Vec::from_iter(Module::all().map(|module| (module, start(module))));
            let finish = |(module, job): (_, std::io::Result<ScopedJoinHandle<_>>)| match job {
                Ok(job) => job.join().expect("compiling does not panic"),
                // The system has refused a thread.
                Err(_) => cached(module),
            };
            jobs.into_iter().map(finish).collect()
        })
    }

    /// Fails with the compiler's words.
    fn compile(
        &self,
        (name, source): (&str, &str),
        options: &[String],
    ) -> std::result::Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).expect("source has no NUL");
        let lists = [
            Vec::from_iter(HEADERS.iter().map(|(_, source)| text(source))),
            Vec::from_iter(HEADERS.iter().map(|(name, _)| text(name))),
            Vec::from_iter(options.iter().map(|option| text(option))),
        ];
        let [headers, names, options] =
            lists.each_ref().map(|list| Vec::from_iter(list.iter().map(|text| text.as_ptr())));
        let nvrtc = self.functions;
        let name = text(name);
        let source = text(source);
        let mut program = std::ptr::null_mut();
        // SAFETY: the strings outlive the program, which is destroyed once, after its last use. NVRTC says how many
        // bytes it will write.
        unsafe {
            let source = source.as_ptr();
            let name = name.as_ptr();
            let count = headers.len() as c_int;
            let created = (nvrtc.nvrtcCreateProgram)(
                &mut program,
                source,
                name,
                count,
                headers.as_ptr(),
                names.as_ptr(),
            );
            created.result().map_err(|cause| cause.to_string())?;
            let compiled =
                (nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()).result();
            let (size, fetch) = match compiled {
                Ok(()) => (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                Err(_) => (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
            };
            let mut len = 0;
            let mut output = Vec::new();
            let fetched = size(program, &mut len).result().and_then(|()| {
                output.resize(len, 0);
                fetch(program, output.as_mut_ptr()).result()
            });
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            match compiled.and(fetched) {
                Ok(()) => Ok(output),
                Err(cause) => {
                    Err(format!("{cause} {}", String::from_utf8_lossy(&output).trim_end_matches('\0')))
                }
            }
        }
    }
}
