//! Finds NVRTC and cuBLAS: on the system's search path, in a CUDA toolkit, or in NVIDIA's Python packages.
//!
//! cudarc looks for them by name and panics if it fails. It also finds one that is open already, so this opens them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cudarc::{cublaslt, nvrtc};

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

#[derive(Clone, Debug, Hash)]
pub struct Library {
    pub name: &'static str,
    pub version: Version,
    /// `None` is the system's search path.
    pub folder: Option<PathBuf>,
}

struct Kind {
    name: &'static str,
    /// Its file is `lib{stem}.so.{major}`, and it may need others beside it that are `lib{stem}-*`.
    stem: &'static str,
    /// Its Python package is `nvidia-{package}`.
    package: &'static str,
    is_present: unsafe fn() -> bool,
    version: fn() -> Version,
}

const NVRTC: Kind = Kind {
    name: "NVRTC",
    stem: "nvrtc",
    package: "cuda-nvrtc",
    is_present: nvrtc::sys::is_culib_present,
    version: || {
        let mut version = Version { major: 0, minor: 0 };
        // SAFETY: it writes two integers. If it fails they stay 0, which is refused.
        unsafe { nvrtc::sys::nvrtcVersion(&mut version.major, &mut version.minor) };
        version
    },
};

const CUBLAS: Kind = Kind {
    name: "cuBLAS",
    stem: "cublasLt",
    package: "cublas",
    is_present: cublaslt::sys::is_culib_present,
    version: || {
        // SAFETY: it takes nothing.
        let number = unsafe { cublaslt::sys::cublasLtGetVersion() } as i32;
        Version { major: number / 10_000, minor: number / 100 % 100 }
    },
};

impl Library {
    /// `newest` is the driver's major version, and `python` is asked where its packages are.
    pub fn nvrtc(newest: i32, python: Option<&Path>) -> Result<Self, String> {
        NVRTC.load(newest, python)
    }

    pub fn cublas(newest: i32, python: Option<&Path>) -> Result<Self, String> {
        CUBLAS.load(newest, python)
    }
}

impl Kind {
    fn load(&self, newest: i32, python: Option<&Path>) -> Result<Library, String> {
        let (name, majors) = (self.name, || MAJORS.into_iter().filter(|&major| major <= newest));
        // SAFETY: this runs the initialisers of NVIDIA's library, which are sound in any process.
        let is_present = || unsafe { (self.is_present)() };
        let opens = |folder: &PathBuf| majors().any(|major| self.open(folder, major));
        let folder = if is_present() { None } else { folders(self.package, python).find(opens) };
        let suffix = if newest == 12 { "-cu12" } else { "" };
        let fix = format!(
            "run `pip install nvidia-cublas{suffix} nvidia-cuda-nvrtc{suffix}`, or put the lib folder of CUDA {} \
             first in LD_LIBRARY_PATH",
            newest.min(MAJORS[0])
        );
        if !is_present() {
            return Err(format!("the {name} library (lib{}.so) was not found; {fix}", self.stem));
        }
        match (self.version)() {
            version if majors().any(|major| major == version.major) => Ok(Library { name, version, folder }),
            version => Err(format!("{name} {version} does not go with a driver for CUDA {newest}; {fix}")),
        }
    }

    fn open(&self, folder: &Path, major: i32) -> bool {
        // SAFETY: as in `load`. It is never closed, since cudarc is to find it.
        let open = |path: PathBuf| unsafe { libloading::Library::new(&path) }.map(std::mem::forget).is_ok();
        if !open(folder.join(format!("lib{}.so.{major}", self.stem))) {
            return false;
        }
        let companion = format!("lib{}-builtins.so.{major}", self.stem);
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&companion) {
                open(entry.path());
            }
        }
        true
    }
}

/// Where the library of the Python package `nvidia-{package}` may lie. An interpreter starts only if need be.
pub fn folders(package: &str, python: Option<&Path>) -> impl Iterator<Item = PathBuf> + use<> {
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
