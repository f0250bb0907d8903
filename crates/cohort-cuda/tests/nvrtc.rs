//! The real compiler takes every kernel. It runs in a process of its own, apart from the emulated one.

use cohort_cuda::{Compiler, Search, Version};
use cohort_ops::Precision;

fn search(architecture: i32) -> Search<'static> {
    let capability = Version { major: architecture / 10, minor: architecture % 10 };
    Search { driver_major: 13, capability, python: None }
}

#[test]
#[ignore = "needs NVRTC: pip install nvidia-cuda-nvrtc"]
fn every_kernel_compiles_from_ampere_to_blackwell() {
    let in_bf16 = [80, 86, 89, 90, 100, 120].map(|architecture| (architecture, Precision::Bf16));
    // The f32 code differs from the other only by plain arithmetic in place of the tensor cores'.
    for (architecture, precision) in in_bf16.into_iter().chain([(90, Precision::F32)]) {
        let search = search(architecture);
        let nvrtc = Compiler::find(search).unwrap();
        for (module, code) in nvrtc.compile_all(search.capability, precision).unwrap() {
            assert!(code.starts_with(b"\x7fELF"), "{module:?} for sm_{architecture} in {precision:?}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC: pip install nvidia-cuda-nvrtc"]
fn the_real_compiler_says_which_gpus_it_does_not_know() {
    let cause = Compiler::find(search(990)).err().unwrap();
    assert!(cause.contains("does not know GPUs of compute capability 99.0"), "{cause}");
}
