//! NEON, which every 64-bit Arm CPU has, and its bf16 extension.

use std::arch::aarch64::*;
use std::arch::asm;

use super::Format;
use super::kernel::{Kernel, kernel};
use super::vector::{RightPairs, Singles, Step, Vector, intrinsics};

pub const SINGLES: Kernel = kernel!(float32x4_t, Singles);
pub const RIGHT_PAIRS: Kernel = kernel!(float32x4_t, RightPairs);
pub const PAIRS: Kernel = kernel!(float32x4_t, Pairs, "neon,bf16");

struct Pairs;

impl Step<float32x4_t> for Pairs {
    const FORMAT: Format = Format::Pairs;

    #[inline(always)]
    unsafe fn accumulate(mut sum: float32x4_t, left: float32x4_t, right: float32x4_t) -> float32x4_t {
        // SAFETY: the caller has the extension, and the instruction touches only these registers. Stable Rust has no
        // intrinsic for it.
        unsafe {
            asm!(
                ".arch_extension bf16",
                "bfdot {sum:v}.4s, {left:v}.8h, {right:v}.8h",
                sum = inout(vreg) sum,
                left = in(vreg) left,
                right = in(vreg) right,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }
}

impl Vector for float32x4_t {
    const LANES: usize = 4;
    const TILE_ROWS: usize = 12;

    intrinsics! {
        fn splat(value: f32) -> Self = vdupq_n_f32(value);
        fn load(from: *const f32) -> Self = vld1q_f32(from);
        fn store(self, to: *mut f32) = vst1q_f32(to, self);
        fn add(self, other: Self) -> Self = vaddq_f32(self, other);
        fn sub(self, other: Self) -> Self = vsubq_f32(self, other);
        fn mul(self, other: Self) -> Self = vmulq_f32(self, other);
        fn max(self, other: Self) -> Self = vmaxq_f32(self, other);
        fn low_bits_as_exponent(self) -> Self = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self)));
        fn add_product(self, a: Self, b: Self) -> Self = vfmaq_f32(self, a, b);
        fn widen(self, second: bool) -> Self = vreinterpretq_f32_u32(match second {
            false => vshlq_n_u32::<16>(vreinterpretq_u32_f32(self)),
            true => vandq_u32(vreinterpretq_u32_f32(self), vdupq_n_u32(!0xffff)),
        });
    }
}
