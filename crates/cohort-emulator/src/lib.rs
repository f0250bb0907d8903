//! Stand-ins for NVIDIA's driver, NVRTC, cuBLAS and NCCL, built from `cpp/` with g++. Only tests use this crate.
//!
//! They have the real libraries' names and entry points, so the product runs on them unchanged. "NVRTC" compiles the
//! real kernels as host C++, and "the driver" runs a block's threads as fibers. These variables change its ways:
//!
//! | variable | effect |
//! |---|---|
//! | `EMULATED_DRIVER`, `EMULATED_CAPABILITY`, `EMULATED_MEGABYTES` | what the GPU claims, as `13000`, `90`, `4000` |
//! | `EMULATED_GPUS` | how many there are |
//! | `EMULATED_EDIT` | `old=>new`: changes the kernels' source |
//! | `EMULATED_IGNORE_TRANSPOSE` | products treat A as not transposed |
//! | `EMULATED_FAILURE` | the device fails at this update of the optimiser, from 1 |
//! | `EMULATED_NCCL_FAULT` | at the second sum, the streams stall with an `error` on one rank, or `stall` in silence, or the `call` never returns; or `join` never does |
//! | `EMULATED_LOG` | a file that gets a line for each allocation, transfer, graph and update |

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

pub const LIBRARIES: [&str; 4] = ["libcuda.so", "libnvrtc.so.13", "libcublasLt.so.13", "libnccl.so.2"];
/// In [`folder`]: the driver, beside an NVRTC and a cuBLAS that know no GPU after Hopper.
pub const OLD_TOOLKIT: &str = "old";
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cpp");

/// Holds [`LIBRARIES`], for `LD_LIBRARY_PATH`. It is built under `scratch` once for each version of the source.
pub fn folder(scratch: &str) -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let mut files: Vec<PathBuf> =
            fs::read_dir(SOURCES).unwrap().map(|entry| entry.unwrap().path()).collect();
        let mut hasher = DefaultHasher::new();
        files.sort();
        files.iter().for_each(|file| (file, fs::read(file).unwrap()).hash(&mut hasher));
        let folder = Path::new(scratch).join(format!("emulator-{:016x}", hasher.finish()));
        fs::create_dir_all(&folder).unwrap();
        let lock = fs::File::create(folder.join("lock")).unwrap();
        lock.lock().unwrap();
        if !LIBRARIES.iter().all(|name| folder.join(name).exists()) {
            files.retain(|file| file.extension().is_some_and(|extension| extension == "cpp"));
            build(&folder, &files);
        }
        folder
    })
}

/// Makes `command` run on the emulated GPU. Its kernels are cached apart from those of a real one.
pub fn surround<'a>(command: &'a mut Command, scratch: &str) -> &'a mut Command {
    command
        .env("LD_LIBRARY_PATH", folder(scratch))
        .env("XDG_CACHE_HOME", folder(scratch))
        .env_remove("CUDA_VISIBLE_DEVICES")
}

/// Makes this process use the emulated GPU, unless `COHORT_REAL_GPU` is set.
#[expect(unsafe_code, reason = "it loads libraries and sets a variable")]
pub fn install(scratch: &str) {
    static INSTALLED: OnceLock<[libloading::Library; 4]> = OnceLock::new();
    if env::var_os("COHORT_REAL_GPU").is_some() {
        return;
    }
    // SAFETY: the libraries are ours. Rust locks its own reads of the environment, and the emulator's begin later.
    INSTALLED.get_or_init(|| unsafe {
        env::set_var("XDG_CACHE_HOME", folder(scratch));
        env::remove_var("CUDA_VISIBLE_DEVICES");
        LIBRARIES.map(|name| libloading::Library::new(folder(scratch).join(name)).unwrap())
    });
}

/// One library does the work. The others have NVIDIA's names, and depend on it.
fn build(folder: &Path, sources: &[PathBuf]) {
    let link = |path: &Path, more: &dyn Fn(&mut Command) -> &mut Command| {
        let name = path.file_name().unwrap().display();
        let mut command = Command::new("g++");
        command
            .current_dir(folder)
            .args(["-shared", "-fPIC", &format!("-Wl,-soname,{name}"), "-o"])
            .arg(path);
        assert!(
            more(&mut command).status().expect("the emulator needs g++").success(),
            "cannot build {name}"
        );
    };
    let options =
        ["-std=c++17", "-O2", "-Wall", "-Werror", "-U_FORTIFY_SOURCE", &format!("-DSOURCES=\"{SOURCES}\"")];
    link(Path::new("libemulator.so"), &|command| command.args(options).args(sources).arg("-ldl"));

    let dependence = ["-Wl,--no-as-needed,-rpath,$ORIGIN:$ORIGIN/..", "libemulator.so"];
    fs::create_dir_all(folder.join(OLD_TOOLKIT)).unwrap();
    for name in ["libcuda.so", "libnvrtc.so.12", "libcublasLt.so.12"] {
        let source = format!("{SOURCES}/old_toolkit.cc");
        link(&Path::new(OLD_TOOLKIT).join(name), &|command| command.arg(&source).args(dependence));
    }
    // Last, since they mark the folder as complete.
    for name in LIBRARIES {
        link(Path::new(name), &|command| command.args(dependence));
    }
}
