//! AVX-512, with and without bf16 arithmetic, and AVX2.

use std::arch::x86_64::*;
use std::mem::transmute;

use cohort_ops::nf4::LEVELS;

use super::Format;
use super::kernel::{Kernel, kernel};
use super::vector::{RightPairs, Singles, Step, Vector, intrinsics};
use super::x86_shuffles::{self as shuffles, first_lanes};

pub const AVX2_SINGLES: Kernel = kernel!(__m256, Singles, "avx2,fma");
pub const AVX2_RIGHT_PAIRS: Kernel = kernel!(__m256, RightPairs, "avx2,fma");
pub const AVX512_SINGLES: Kernel =
    Kernel { shuffles: shuffles::FOR_SINGLES, ..kernel!(__m512, Singles, "avx512f") };
pub const AVX512_RIGHT_PAIRS: Kernel =
    Kernel { shuffles: shuffles::FOR_PAIRS, ..kernel!(__m512, RightPairs, "avx512f") };
pub const AVX512_PAIRS: Kernel =
    Kernel { shuffles: shuffles::WITH_BF16, ..kernel!(__m512, Pairs, "avx512f,avx512bw,avx512bf16") };

struct Pairs;

impl Step<__m512> for Pairs {
    const FORMAT: Format = Format::Pairs;

    intrinsics! {
        fn pair(first: __m512, second: __m512) -> __m512 = shuffles::pair(first, second);
        fn neighbours(first: __m512, second: __m512) -> __m512 = shuffles::narrow(first, second);
        fn accumulate(sum: __m512, left: __m512, right: __m512) -> __m512 =
            _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(left), transmute::<__m512, __m512bh>(right));
    }
}

impl Vector for __m512 {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;

    intrinsics! {
        fn splat(value: f32) -> Self = _mm512_set1_ps(value);
        fn load(from: *const f32) -> Self = _mm512_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
        fn add(self, other: Self) -> Self = _mm512_add_ps(self, other);
        fn sub(self, other: Self) -> Self = _mm512_sub_ps(self, other);
        fn mul(self, other: Self) -> Self = _mm512_mul_ps(self, other);
        fn max(self, other: Self) -> Self = _mm512_max_ps(self, other);
        fn low_bits_as_exponent(self) -> Self = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self)));
        fn add_product(self, a: Self, b: Self) -> Self = _mm512_fmadd_ps(a, b, self);
        fn widen(self, second: bool) -> Self = _mm512_castsi512_ps(match second {
            false => _mm512_slli_epi32::<16>(_mm512_castps_si512(self)),
            true => _mm512_and_si512(_mm512_castps_si512(self), _mm512_set1_epi32(!0xffff)),
        });
        fn weight(self, index: usize, scales: Self) -> Self = {
            // The permutation reads only the lowest four bits.
            let codes = _mm512_srlv_epi32(_mm512_castps_si512(self), _mm512_set1_epi32(4 * index as i32));
            _mm512_mul_ps(_mm512_permutexvar_ps(codes, Self::load(LEVELS.as_ptr())), scales)
        };
        fn fetch(address: *const f32) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        fn sum(self) -> f32 = _mm512_reduce_add_ps(self);
        fn largest(self) -> f32 = _mm512_reduce_max_ps(self);
        fn load_first(from: *const f32, count: usize) -> Self = _mm512_maskz_loadu_ps(first_lanes(count), from);
        fn store_first(self, to: *mut f32, count: usize) = _mm512_mask_storeu_ps(to, first_lanes(count), self);
    }
}

impl Vector for __m256 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;
    const SPILLS_TO_WIDEN: bool = true;

    intrinsics! {
        fn splat(value: f32) -> Self = _mm256_set1_ps(value);
        fn load(from: *const f32) -> Self = _mm256_loadu_ps(from);
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
        fn add(self, other: Self) -> Self = _mm256_add_ps(self, other);
        fn sub(self, other: Self) -> Self = _mm256_sub_ps(self, other);
        fn mul(self, other: Self) -> Self = _mm256_mul_ps(self, other);
        fn max(self, other: Self) -> Self = _mm256_max_ps(self, other);
        fn low_bits_as_exponent(self) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self)));
        fn add_product(self, a: Self, b: Self) -> Self = _mm256_fmadd_ps(a, b, self);
        fn widen(self, second: bool) -> Self = _mm256_castsi256_ps(match second {
            false => _mm256_slli_epi32::<16>(_mm256_castps_si256(self)),
            true => _mm256_and_si256(_mm256_castps_si256(self), _mm256_set1_epi32(!0xffff)),
        });
        fn weight(self, index: usize, scales: Self) -> Self = {
            // Three bits choose within each half of the levels, and the fourth between the halves.
            let codes = _mm256_srlv_epi32(_mm256_castps_si256(self), _mm256_set1_epi32(4 * index as i32));
            let low = _mm256_permutevar8x32_ps(Self::load(LEVELS.as_ptr()), codes);
            let high = _mm256_permutevar8x32_ps(Self::load(LEVELS[8..].as_ptr()), codes);
            let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            _mm256_mul_ps(_mm256_blendv_ps(low, high, is_high), scales)
        };
        fn fetch(address: *const f32) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
}
