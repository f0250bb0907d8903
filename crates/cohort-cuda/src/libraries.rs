//! Finds NVRTC, cuBLAS and NCCL: on the system's search path, in a CUDA toolkit, or in NVIDIA's Python packages.
//!
//! cudarc's own search would not do. It takes any release that has an unversioned name, which an old toolkit gives
//! it, and never looks for NCCL under the name that NVIDIA ships. Here the search goes on past a library that is
//! older than the GPU.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

pub trait Bind: Sized {
    /// `None` if the library lacks a function.
    fn bind(library: &'static libloading::Library) -> Option<Self>;
}

/// Declares a struct of a C library's functions, and how to [`Bind`] them.
macro_rules! functions {
    ($name:ident { $($function:ident($($parameter:ty),*) -> $result:ty;)* }) => {
        #[derive(Clone, Copy)]
        #[expect(non_snake_case, reason = "the library's names")]
        pub struct $name {
            $($function: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $crate::libraries::Bind for $name {
            fn bind(library: &'static libloading::Library) -> Option<Self> {
                // SAFETY: the signatures are those of the library's header, and it is never closed.
                Some(unsafe { Self { $($function: *library.get(stringify!($function)).ok()?,)* } })
            }
        }
    };
}
pub(crate) use functions;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub major: i32,
    pub minor: i32,
}

impl Version {
    /// From 120803 for 12.8.3, as cuBLAS and NCCL give it.
    pub(crate) fn of_digit_pairs(number: i32) -> Self {
        Self { major: number / 10_000, minor: number / 100 % 100 }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The releases of CUDA that Cohort runs on, the preferred one first.
pub const MAJORS: [i32; 2] = [13, 12];

#[derive(Clone)]
pub struct Library<Functions> {
    pub version: Version,
    /// A bare name was found on the system's search path.
    pub path: PathBuf,
    pub(crate) functions: Functions,
}

/// One of NVIDIA's libraries.
pub trait Part: Bind {
    const NAME: &str;
    /// Its Python package, after `nvidia-`.
    const PACKAGE: &str;

    /// The names of its file, the preferred one first, among those that a driver for this CUDA can run.
    fn files(driver_major: i32) -> Vec<String>;
    fn version(&self) -> Version;
    /// Whether it has code for a GPU of this compute capability.
    fn knows(&self, capability: Version) -> bool;
}

/// [`Part::files`] for a part of the CUDA toolkit.
pub fn toolkit_files(stem: &str, driver_major: i32) -> Vec<String> {
    let majors = MAJORS.into_iter().filter(|&major| major <= driver_major);
    majors.map(|major| format!("lib{stem}.so.{major}")).collect()
}

/// What a library must suit.
#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub driver_major: i32,
    pub capability: Version,
    /// Is asked where its packages are.
    pub python: Option<&'a Path>,
}

impl Search<'_> {
    /// The first that opens and knows the GPU. The error names the cause and the fix.
    pub(crate) fn find<P: Part>(self) -> Result<Library<P>, String> {
        let files = P::files(self.driver_major);
        let folders = [PathBuf::new()].into_iter().chain(folders(P::PACKAGE, self.python));
        let mut passed_over = None;
        for path in folders.flat_map(|folder| files.iter().map(move |file| folder.join(file))) {
            let Some(functions) = open(&path).and_then(P::bind) else { continue };
            let library = Library { version: functions.version(), path, functions };
            if library.functions.knows(self.capability) {
                return Ok(library);
            }
            passed_over.get_or_insert(library);
        }
        Err(match passed_over {
            Some(Library { version, path, .. }) => format!(
                "{} {version} ({}) does not know GPUs of compute capability {}; run `pip install --upgrade {}`, or \
                 add a newer one's folder to LD_LIBRARY_PATH",
                P::NAME,
                path.display(),
                self.capability,
                self.packages(P::PACKAGE)
            ),
            None => format!(
                "{}'s library {} was not found; run `pip install {}`, or add its folder to LD_LIBRARY_PATH",
                P::NAME,
                files.join(" or "),
                self.packages(P::PACKAGE)
            ),
        })
    }

    /// What pip should install. Whoever lacks NVRTC or cuBLAS usually lacks both.
    fn packages(self, package: &str) -> &'static str {
        match (package, self.driver_major) {
            ("nccl", 12) => "nvidia-nccl-cu12",
            ("nccl", _) => "nvidia-nccl-cu13",
            (_, 12) => "nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12",
            _ => "nvidia-cublas nvidia-cuda-nvrtc",
        }
    }
}

/// For good.
pub fn open(path: &Path) -> Option<&'static libloading::Library> {
    // SAFETY: this runs the initialisers of NVIDIA's library, which are sound in any process.
    Some(Box::leak(Box::new(unsafe { libloading::Library::new(path) }.ok()?)))
}

/// Where the library of the Python package `nvidia-{package}` may lie. An interpreter starts only if need be.
fn folders(package: &str, python: Option<&Path>) -> impl Iterator<Item = PathBuf> + use<> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
    let toolkits = toolkits.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    // `pip install` puts the binary beside its environment's interpreter.
    let beside = std::env::current_exe().ok().map(|binary| binary.with_file_name("python3"));
    let pythons = python.map(Path::to_owned).into_iter().chain(beside).chain(["python3".into()]);
    let own = package.replace('-', "_");
    let in_site = move |site: PathBuf| ["cu13", &own].map(|name| site.join("nvidia").join(name).join("lib"));
    let packages = pythons.flat_map(|python| package_folders(&python)).flat_map(in_site);
    toolkits.flat_map(|root| [root.join("lib64"), root.join("lib")]).chain(packages)
}

/// Where an interpreter imports from, apart from the working directory.
fn package_folders(python: &Path) -> Vec<PathBuf> {
    let output = Command::new(python).args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}
