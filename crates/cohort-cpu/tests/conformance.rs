//! Every instruction set that this CPU has, against the plain reference.

use cohort_cpu::{Cpu, Isa};
use cohort_ops::{Precision, conformance};

fn conforms(precision: Precision) {
    for isa in Isa::available() {
        let mut mismatches = conformance::check(&mut Cpu::with_isa(precision, 3, isa)).unwrap();
        mismatches.retain(|agreement| !agreement.holds());
        assert!(mismatches.is_empty(), "{}: {mismatches:#?}", isa.name());
        println!("{} conforms in {precision:?}", isa.name());
    }
}

#[test]
fn every_instruction_set_conforms_in_bf16() {
    conforms(Precision::Bf16);
}

#[test]
fn every_instruction_set_conforms_in_f32() {
    conforms(Precision::F32);
}
