//! Panels in 4 bits. Each block of a panel is a row of scales, and then eight rows of codes, all as wide as a tile.
//!
//! A product with many rows expands the panel first. One with few rows would then spend most of its time on that, and
//! instead expands each step in registers. Both give the same bits.

use cohort_ops::nf4::{BLOCK, BLOCK_WORDS, WORD_CODES};

use super::kernel::{Tile, begin, finish, load_row};
use super::vector::{Step, Vector};

/// The most rows that [`run`] takes.
pub const FEW_ROWS: usize = 4;

/// Step number `step` of those that a word of codes holds.
#[inline(always)]
unsafe fn step_of<V: Vector, S: Step<V>>(codes: V, scales: V, step: usize) -> V {
    // SAFETY: the caller has the instruction set.
    unsafe {
        match S::FORMAT.right_values() {
            1 => codes.weight(step, scales),
            _ => S::pair(codes.weight(2 * step, scales), codes.weight(2 * step + 1, scales)),
        }
    }
}

/// Turns blocks into the steps of a plain panel.
#[inline(always)]
pub unsafe fn expand<V: Vector, S: Step<V>>(blocks: &[f32], panel: &mut [f32]) {
    let width = 2 * V::LANES;
    let word_steps = WORD_CODES / S::FORMAT.right_values();
    let plain_blocks = panel.chunks_exact_mut(BLOCK / S::FORMAT.right_values() * width);
    for (block, plain) in blocks.chunks_exact(BLOCK_WORDS * width).zip(plain_blocks) {
        let (scales, words) = block.split_at(width);
        for (codes, plain) in words.chunks_exact(width).zip(plain.chunks_exact_mut(word_steps * width)) {
            for first in [0, V::LANES] {
                // SAFETY: the caller has the instruction set, and each row holds two vectors.
                unsafe {
                    let codes = V::load(codes[first..].as_ptr());
                    let scales = V::load(scales[first..].as_ptr());
                    for step in 0..word_steps {
                        step_of::<V, S>(codes, scales, step)
                            .store(plain[step * width + first..].as_mut_ptr());
                    }
                }
            }
        }
    }
}

/// For a tile of two whole vectors, whose `right` is blocks and whose left steps are neighbours.
#[inline(always)]
pub unsafe fn run<V: Vector, S: Step<V>>(tile: &Tile) {
    // SAFETY: the caller vouches for the tile.
    unsafe {
        match tile.out.rows() {
            1 => add_products::<V, S, 1>(tile),
            2 => add_products::<V, S, 2>(tile),
            3 => add_products::<V, S, 3>(tile),
            _ => add_products::<V, S, FEW_ROWS>(tile),
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll, which keeps the sums in registers")]
unsafe fn add_products<V: Vector, S: Step<V>, const ROWS: usize>(tile: &Tile) {
    let &Tile { mut left, left_row, right, mut fetch, .. } = tile;
    // SAFETY: every index is within the shape of its operand, which the caller vouches for.
    unsafe {
        let mut sums: [[V; 2]; ROWS] = begin(tile);
        for block in (0..right.rows()).step_by(BLOCK_WORDS) {
            let scales: [V; 2] = load_row(right, block);
            fetch_row::<V>(&mut fetch);
            for word in 1..BLOCK_WORDS {
                let codes: [V; 2] = load_row(right, block + word);
                fetch_row::<V>(&mut fetch);
                for step in 0..WORD_CODES / S::FORMAT.right_values() {
                    let words = [
                        step_of::<V, S>(codes[0], scales[0], step),
                        step_of::<V, S>(codes[1], scales[1], step),
                    ];
                    for part in 0..S::LEFT_WORDS {
                        for row in 0..ROWS {
                            let value = V::splat(*left.add(row * left_row));
                            for vector in 0..2 {
                                let operand = S::operand(words[vector], part);
                                sums[row][vector] = S::accumulate(sums[row][vector], value, operand);
                            }
                        }
                        left = left.add(1);
                    }
                }
            }
        }
        finish(sums, tile);
    }
}

/// Asks for as much of the next panel as a row of this one holds, and moves on.
#[inline(always)]
unsafe fn fetch_row<V: Vector>(at: &mut *const f32) {
    for _ in 0..2 {
        // SAFETY: any address will do.
        unsafe { V::fetch(*at) };
        *at = at.wrapping_add(V::LANES);
    }
}
