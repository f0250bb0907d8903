//! Finds NVRTC, cuBLAS and NCCL: on the system's search path, in a CUDA toolkit, or in NVIDIA's Python packages.
//!
//! cudarc's own search would not do. It takes any release that has an unversioned name, which an old toolkit gives
//! it, and never looks for NCCL under the name that NVIDIA ships.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Declares a struct of a C library's functions, and `bind`, which finds them.
macro_rules! functions {
    ($name:ident { $($function:ident($($parameter:ty),*) -> $result:ty;)* }) => {
        #[derive(Clone, Copy)]
        #[expect(non_snake_case, reason = "the library's names")]
        pub struct $name {
            $($function: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $name {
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

/// The first of `files` that opens and binds. `package` is the name of its Python package, after `nvidia-`.
pub fn find<F>(
    files: &[String],
    package: &str,
    python: Option<&Path>,
    bind: fn(&'static libloading::Library) -> Option<F>,
) -> Option<(F, PathBuf)> {
    let folders = [PathBuf::new()].into_iter().chain(folders(package, python));
    let mut paths = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    paths.find_map(|path| Some((bind(open(&path)?)?, path)))
}

/// As [`find`], for a part of CUDA whose file is `lib{stem}.so.{major}`. The driver runs releases up to `newest`.
pub fn find_in_cuda<F>(
    [stem, package]: [&str; 2],
    newest: i32,
    python: Option<&Path>,
    bind: fn(&'static libloading::Library) -> Option<F>,
) -> Result<(F, PathBuf), String> {
    let majors = MAJORS.into_iter().filter(|&major| major <= newest);
    let files = Vec::from_iter(majors.map(|major| format!("lib{stem}.so.{major}")));
    find(&files, package, python, bind).ok_or_else(|| {
        let suffix = if newest == 12 { "-cu12" } else { "" };
        format!(
            "the library {} was not found; run `pip install nvidia-cublas{suffix} nvidia-cuda-nvrtc{suffix}`, or add \
             its folder to LD_LIBRARY_PATH",
            files.join(" or ")
        )
    })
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
