//! AVX-512, with and without bf16 arithmetic, and AVX2.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Format;
use super::kernel::{self, Kernel, Square, Step, Tile, Vector, intrinsics, kernels};

kernels!(avx512_tiles, __m512, "avx512f");
kernels!(avx2, __m256, "avx2,fma");

pub const AVX512_BF16: Kernel = Kernel {
    transpose: Some(transpose_pairs),
    ..Kernel::new::<__m512>(Format::Pairs, run_pairs, spin_pairs)
};

pub fn avx512(pairs: bool) -> Kernel {
    Kernel { transpose: pairs.then_some(transpose_pairs), ..avx512_tiles(pairs) }
}

/// Two words side by side are a square of two pairs. This transposes 16 by 16 of those, a quarter at a time, and each
/// in itself.
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn transpose_pairs(from: &Square, to: &mut Square) {
    let swap_middles =
        _mm512_broadcast_i32x4(_mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
    let from = from.as_chunks::<16>().0;
    let to = to.as_chunks_mut::<16>().0;
    for (top, left) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let mut rows = [_mm512_setzero_si512(); 8];
        for (i, row) in rows.iter_mut().enumerate() {
            // SAFETY: both are 64 bytes that may hold any bits.
            *row = _mm512_shuffle_epi8(
                unsafe { transmute::<[f32; 16], __m512i>(from[2 * (8 * top + i) + left]) },
                swap_middles,
            );
        }
        // Three rounds of interleaving the upper rows with the lower ones make a transpose.
        for _ in 0..3 {
            let old = rows;
            for i in 0..4 {
                rows[2 * i] = _mm512_permutex2var_epi64(
                    old[i],
                    _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11),
                    old[i + 4],
                );
                rows[2 * i + 1] = _mm512_permutex2var_epi64(
                    old[i],
                    _mm512_setr_epi64(4, 12, 5, 13, 6, 14, 7, 15),
                    old[i + 4],
                );
            }
        }
        for (i, row) in rows.into_iter().enumerate() {
            // SAFETY: as above.
            to[2 * (8 * left + i) + top] = unsafe { transmute::<__m512i, [f32; 16]>(row) };
        }
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn run_pairs(tile: &Tile) {
    // SAFETY: the caller of `Kernel::run` vouches for the CPU and the tile.
    unsafe { kernel::run::<__m512, Pairs>(tile) }
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn spin_pairs(steps: usize) -> usize {
    // SAFETY: the caller of `Kernel::spin` vouches for the CPU.
    unsafe { kernel::spin::<__m512, Pairs>(steps) }
}

struct Pairs;

impl Step<__m512> for Pairs {
    intrinsics! {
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
        fn add_product(self, a: Self, b: Self) -> Self = _mm512_fmadd_ps(a, b, self);
        fn widen(self, second: bool) -> Self = _mm512_castsi512_ps(match second {
            false => _mm512_slli_epi32::<16>(_mm512_castps_si512(self)),
            true => _mm512_and_si512(_mm512_castps_si512(self), _mm512_set1_epi32(!0xffff)),
        });
        fn fetch(address: *const f32) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        fn load_first(from: *const f32, count: usize) -> Self = _mm512_maskz_loadu_ps(first_lanes(count), from);
        fn store_first(self, to: *mut f32, count: usize) = _mm512_mask_storeu_ps(to, first_lanes(count), self);
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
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
        fn add_product(self, a: Self, b: Self) -> Self = _mm256_fmadd_ps(a, b, self);
        fn widen(self, second: bool) -> Self = _mm256_castsi256_ps(match second {
            false => _mm256_slli_epi32::<16>(_mm256_castps_si256(self)),
            true => _mm256_and_si256(_mm256_castps_si256(self), _mm256_set1_epi32(!0xffff)),
        });
        fn fetch(address: *const f32) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
}
