//! AMX in plain loops, after the pseudocode in Intel's manual, so that any x86 processor can test its kernel. What would
//! fault there panics here.

use std::cell::RefCell;

use cohort_ops::{Backend, Encoding, Precision, StackedTensor, Start, conformance};

use super::amx::{self, MatrixUnit, Shapes};
use super::kernel::{Kernel, kernel};
use super::vector::RightPairs;
use super::{Format, Multiplier};
use crate::memory::LINE;
use crate::{Cpu, Isa, bf16};

/// It packs as the real one does where this processor can, and otherwise in plain loops.
pub fn pairs() -> Kernel {
    let has_bf16 = Isa::available().iter().any(|isa| isa.name() == "avx512bf16");
    let plain = Kernel { format: Format::Pairs, ..kernel!([f32; LINE], RightPairs) };
    Kernel {
        run: amx::run::<StandIn>,
        ..amx::around(if has_bf16 { super::x86::AVX512_PAIRS } else { plain })
    }
}

struct StandIn;

thread_local!(static REGISTERS: RefCell<Vec<Vec<[f32; LINE]>>> = RefCell::default());

impl MatrixUnit for StandIn {
    unsafe fn configure(shapes: &Shapes) {
        // SAFETY: it is 64 bytes with no padding.
        let bytes = unsafe { std::mem::transmute::<Shapes, [u8; 64]>(*shapes) };
        let reserved = bytes[1..16].iter().chain(&bytes[32..48]).chain(&bytes[56..]);
        assert!(bytes[0] == 1 && reserved.into_iter().all(|&byte| byte == 0));
        let register = |i: usize| {
            assert!(bytes[16 + 2 * i..][..2] == [64, 0] && (1..=16).contains(&bytes[48 + i]));
            // The real ones may hold what the last tile left.
            vec![[f32::NAN; LINE]; bytes[48 + i].into()]
        };
        REGISTERS.set((0..8).map(register).collect());
    }

    unsafe fn clear<const REGISTER: usize>() {
        REGISTERS.with_borrow_mut(|registers| registers[REGISTER].fill([0.0; LINE]));
    }

    unsafe fn load<const REGISTER: usize>(from: *const f32, stride: usize) {
        REGISTERS.with_borrow_mut(|registers| {
            for (i, row) in registers[REGISTER].iter_mut().enumerate() {
                // SAFETY: the caller has the rows.
                *row = unsafe { from.byte_add(i * stride).cast::<[f32; LINE]>().read() };
            }
        });
    }

    unsafe fn store<const REGISTER: usize>(to: *mut f32, stride: usize) {
        REGISTERS.with_borrow(|registers| {
            for (i, &row) in registers[REGISTER].iter().enumerate() {
                // SAFETY: as above.
                unsafe { to.byte_add(i * stride).cast::<[f32; LINE]>().write(row) };
            }
        });
    }

    unsafe fn add_product<const SUMS: usize, const LEFT: usize, const RIGHT: usize>() {
        REGISTERS.with_borrow_mut(|registers| {
            let [sums, left, right] = registers.get_disjoint_mut([SUMS, LEFT, RIGHT]).unwrap();
            assert!(sums.len() == left.len() && right.len() == LINE);
            for (sums, left) in sums.iter_mut().zip(left) {
                for (col, sum) in sums.iter_mut().enumerate() {
                    let term = |half: usize, step: usize| {
                        bf16::unpair(left[step])[half] * bf16::unpair(right[step][col])[half]
                    };
                    let [even, odd] = [0, 1].map(|half| (0..LINE).map(|step| term(half, step)).sum::<f32>());
                    *sum += even + odd;
                }
            }
        });
    }
}

fn cpu() -> Cpu {
    Cpu::with_isa(Precision::Bf16, 3, Isa::AMX_STAND_IN)
}

#[test]
fn the_kernel_conforms() {
    let mut mismatches = conformance::check_briefly(&mut cpu()).unwrap();
    mismatches.retain(|agreement| !agreement.holds());
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[test]
fn a_row_has_the_same_bits_alone_as_among_others() {
    let [rows, inputs, outputs] = [45, 1100, 50];
    let values = |len: usize| Vec::from_iter((0..len).map(|i| (i as f32).sin()));
    let mut cpu = cpu();
    let master = cpu.alloc_floats(outputs * inputs).unwrap().shaped(0, outputs, inputs);
    let weight = cpu.alloc_matrix(outputs, inputs, 1, Encoding::Plain).unwrap();
    let x = cpu.alloc_activations(rows * inputs).unwrap().shaped(0, rows, inputs);
    let out = cpu.alloc_activations(rows * outputs).unwrap().shaped(0, rows, outputs);
    cpu.write_floats(master, &values(master.len()));
    cpu.write_activations(x, &values(x.len()));
    cpu.pack(
        master,
        weight,
        0,
        &[StackedTensor { rows: 0..outputs, dither: cohort_ops::Dither::of_tensor("w") }],
    );
    cpu.linear(x, weight, Start::Zero, out);
    let together = cpu.read_activations(out).unwrap();
    cpu.clear(out);
    (0..rows).for_each(|row| cpu.linear(x.rows(row..row + 1), weight, Start::Zero, out.rows(row..row + 1)));
    assert_eq!(cpu.read_activations(out).unwrap(), together);
}

#[test]
fn a_wrong_kernel_fails_the_check_at_start_up() {
    cpu().check_kernels().unwrap();
    let mut broken = cpu();
    let kernel = Kernel { run: |_| (), ..pairs() };
    broken.workers.weights = Multiplier { kernel, ..broken.workers.weights };
    let message = broken.check_kernels().unwrap_err().to_string();
    assert!(message.contains("linear is off by") && message.contains("COHORT_CPU="), "{message}");
}
