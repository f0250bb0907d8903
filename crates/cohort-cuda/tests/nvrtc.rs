//! The real compiler takes every kernel. It runs in a process of its own, apart from the emulated one.

use cohort_cuda::{Compiler, Version};
use cohort_ops::Precision;

#[test]
#[ignore = "needs NVRTC: pip install nvidia-cuda-nvrtc"]
fn every_kernel_compiles_for_ampere_and_hopper() {
    let nvrtc = Compiler::find(13, None).unwrap();
    for (major, precision) in
        [8, 9].into_iter().flat_map(|major| [(major, Precision::Bf16), (major, Precision::F32)])
    {
        for (module, code) in nvrtc.compile_all(Version { major, minor: 0 }, precision).unwrap() {
            assert!(code.starts_with(b"\x7fELF"), "{module:?} for sm_{major}0 in {precision:?}");
        }
    }
}
