//! The kernels and their launches against the reference, on the emulated GPU.

use cohort_cuda::{Cuda, Gpu};
use cohort_ops::{Precision, conformance};

fn conforms(precision: Precision) {
    cohort_emulator::install(env!("CARGO_TARGET_TMPDIR"));
    let mut gpu = Gpu::open(0, None).unwrap();
    // As many as an H100 has, since they decide into how many parts a long sequence is cut.
    gpu.multiprocessors = gpu.multiprocessors.max(132);
    let agreements = conformance::check(&mut Cuda::for_checking(&gpu, precision).unwrap()).unwrap();
    agreements.iter().for_each(|agreement| println!("{precision:?}: {agreement}"));
    assert!(agreements.iter().all(conformance::Agreement::holds));
}

#[test]
#[ignore = "needs Linux and g++"]
fn every_operation_conforms_in_bf16() {
    conforms(Precision::Bf16);
}

#[test]
#[ignore = "needs Linux and g++"]
fn every_operation_conforms_in_f32() {
    conforms(Precision::F32);
}
