//! AVX-512's ways to transpose factors, and to round them to bf16.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::kernel::{Shuffles, Square};
use crate::grid::{Grid, GridMut, pieces};
use crate::memory::LINE;

pub const FOR_SINGLES: Shuffles = Shuffles { transpose: Some(transpose), ..Shuffles::NONE };
pub const FOR_PAIRS: Shuffles = Shuffles { transpose_pairs: Some(transpose_pairs), ..FOR_SINGLES };
pub const WITH_BF16: Shuffles =
    Shuffles { pack_rows: Some(pack_rows), pack_strips: Some(pack_strips), ..FOR_PAIRS };

/// How many steps ahead `pack_strips` fetches. Its rows lie too far apart for the processor to foresee them.
const STEPS_AHEAD: usize = 4;

#[inline(always)]
pub fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

/// The first line of `values`, filled up with 0.
#[inline]
#[target_feature(enable = "avx512f")]
fn load(values: &[f32]) -> __m512 {
    // SAFETY: the mask keeps within the slice.
    unsafe { _mm512_maskz_loadu_ps(first_lanes(values.len().min(LINE)), values.as_ptr()) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn store(line: __m512, to: &mut [f32]) {
    // SAFETY: the mask keeps within the slice.
    unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), first_lanes(to.len().min(LINE)), line) }
}

/// Thirty-two bf16 values, in order.
#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
pub fn narrow(first: __m512, second: __m512) -> __m512 {
    // SAFETY: both are 64 bytes that may hold any bits.
    unsafe { transmute(_mm512_cvtne2ps_pbh(second, first)) }
}

/// Each lane's two values as a pair.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub fn pair(first: __m512, second: __m512) -> __m512 {
    let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    // Word `i` takes the halves `i` and `16 + i`.
    let halves =
        _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x1_0001)), _mm512_set1_epi32(16 << 16));
    _mm512_castsi512_ps(_mm512_permutexvar_epi16(halves, _mm512_castps_si512(narrow(first, second))))
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn pack_rows(from: Grid, mut to: GridMut) {
    for row in 0..from.rows() {
        let (lines, rest) = from.row(row).as_chunks::<{ 2 * LINE }>();
        let (words, last) = to.row(row).split_at_mut(lines.len() * LINE);
        for (values, words) in lines.iter().zip(words.as_chunks_mut::<LINE>().0) {
            store(narrow(load(values), load(&values[LINE..])), words);
        }
        if !rest.is_empty() {
            store(narrow(load(rest), load(&rest[rest.len().min(LINE)..])), last);
        }
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
unsafe fn pack_strips(from: Grid, width: usize, to: GridMut) {
    // A constant width makes the masks constant. These are the height of a tile, its width, and the usual head.
    // SAFETY: the caller has the instruction set.
    unsafe {
        match width {
            12 => pack_strips_of(from, 12, to),
            32 => pack_strips_of(from, 32, to),
            64 => pack_strips_of(from, 64, to),
            _ => pack_strips_of(from, width, to),
        }
    }
}

#[inline(always)]
unsafe fn pack_strips_of(from: Grid, width: usize, to: GridMut) {
    let steps = from.rows().div_ceil(2);
    assert!(to.rows() * width >= from.cols() && to.cols() >= steps * width);
    let to = to.as_grid();
    let whole_strips = from.cols() / width;
    for step in 0..steps {
        let first = from.row(2 * step).as_ptr();
        let of_second = if 2 * step + 1 < from.rows() { !0 } else { 0 };
        macro_rules! pack {
            ($strip:expr, $cols:expr) => {
                let words = to.as_ptr().cast_mut().wrapping_add($strip * to.stride() + step * width);
                for line in 0..($cols).div_ceil(LINE) {
                    let lanes = first_lanes(LINE.min($cols - line * LINE));
                    let first = first.wrapping_add($strip * width + line * LINE);
                    let second = first.wrapping_add(from.stride());
                    // SAFETY: the caller has the instruction set. The masks keep within the rows of `from`, and
                    // within the strips, which are ours to write.
                    unsafe {
                        for row in [first, second] {
                            _mm_prefetch::<_MM_HINT_T0>(row.wrapping_add(2 * STEPS_AHEAD * from.stride()).cast());
                        }
                        let first = _mm512_maskz_loadu_ps(lanes, first);
                        let second = _mm512_maskz_loadu_ps(lanes & of_second, second);
                        _mm512_mask_storeu_ps(words.add(line * LINE), lanes, pair(first, second));
                    }
                }
            };
        }
        for strip in 0..whole_strips {
            pack!(strip, width);
        }
        pack!(whole_strips, from.cols() % width);
    }
}

#[target_feature(enable = "avx512f")]
unsafe fn transpose(from: Grid, mut to: GridMut) {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    for rows in pieces(0..from.rows(), LINE) {
        for cols in pieces(0..from.cols(), LINE) {
            let mut lines = [_mm512_setzero_ps(); LINE];
            for (i, line) in lines.iter_mut().enumerate() {
                *line = load(&from.row((rows.start + i).min(rows.end - 1))[cols.start..]);
            }
            // Four rounds of interleaving the upper rows with the lower ones make a transpose.
            for _ in 0..4 {
                let old = lines;
                for i in 0..LINE / 2 {
                    lines[2 * i] = _mm512_permutex2var_ps(old[i], low, old[i + LINE / 2]);
                    lines[2 * i + 1] = _mm512_permutex2var_ps(old[i], high, old[i + LINE / 2]);
                }
            }
            for (col, line) in cols.zip(lines) {
                store(line, &mut to.row(col)[rows.clone()]);
            }
        }
    }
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
