//! Attention's two products with the KV cache, whose pages lie scattered in main memory.
//!
//! A page is too small to fill an ordinary tile, and a decoding step has few queries for it. These tiles are half as
//! high and twice as wide, and go from page to page. Their sums take the same terms in the same order.

use std::array;
use std::ops::Range;

use cohort_ops::PAGE_TOKENS;

use super::vector::{Step, Vector};
use crate::grid::{Grid, GridMut, pieces};
use crate::memory::LINE;

/// Vectors in a row of a tile.
const VECTORS: usize = 4;
/// How many pages ahead the loops fetch.
pub const PAGES_AHEAD: usize = 4;

/// Some consecutive pages of one sequence, for one key head.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    /// A row for each page of the cache: `[head words, PAGE_TOKENS]`, and `[token words, head_dim]`.
    pub keys: Grid<'a>,
    pub values: Grid<'a>,
    /// It may go on with the pages that will be read after these, which are then fetched in time.
    pub table: &'a [u32],
}

pub struct Product<'a> {
    pub left: Grid<'a>,
    pub pages: Pages<'a>,
    /// Whether the sums go on from the output's values.
    pub continues: bool,
    pub out: GridMut<'a>,
}

/// Some steps of a tile's right factor.
struct Steps {
    /// Those of the first step. The next ones lie `stride` further on.
    vectors: [*const f32; VECTORS],
    stride: usize,
    /// Each step fetches as much as it reads, from here on.
    fetched: *const f32,
    fetched_stride: usize,
}

impl Pages<'_> {
    /// The page to fetch while number `index` is read.
    fn ahead_of(&self, index: usize) -> usize {
        self.table[(index + PAGES_AHEAD).min(self.table.len() - 1)] as usize
    }
}

/// Calls the loop that is unrolled for this many rows.
macro_rules! for_height {
    ($height:expr, $loop:ident $arguments:tt) => {
        for_height!($height, $loop $arguments, 1 2 3 4 5 6)
    };
    ($height:expr, $loop:ident $arguments:tt, $($rows:literal)*) => {
        match $height {
            $($rows if const { $rows <= V::TILE_ROWS / 2 } => $loop::<V, S, $rows> $arguments,)*
            _ => unreachable!("a tile has too many rows"),
        }
    };
}

/// `out = left · keys`, with a column for each token of some whole pages.
#[inline(always)]
pub unsafe fn by_keys<V: Vector, S: Step<V>>(Product { left, pages, mut out, .. }: Product) {
    assert!(left.rows() == out.rows() && out.cols().is_multiple_of(PAGE_TOKENS));
    assert!(S::LEFT_WORDS == 1 && pages.keys.cols() == left.cols() * PAGE_TOKENS);
    for tokens in pieces(0..out.cols(), VECTORS * V::LANES) {
        for rows in pieces(0..out.rows(), V::TILE_ROWS / 2) {
            let left = left.row_range(rows.clone());
            let out = out.part(rows, tokens.clone());
            // SAFETY: the caller has the instruction set, and the shapes are checked above.
            unsafe { for_height!(left.rows(), keys_tile(left, &pages, tokens.start, out)) }
        }
    }
}

/// `out = left · values`, for whole vectors of columns. `left` has a word for each step, and may end within a page.
#[inline(always)]
pub unsafe fn by_values<V: Vector, S: Step<V>>(Product { left, pages, continues, mut out }: Product) {
    let page_steps = PAGE_TOKENS / S::FORMAT.left_values();
    assert!(S::LEFT_WORDS == 1 && left.rows() == out.rows());
    assert!(out.cols().is_multiple_of(V::LANES) && out.cols() * page_steps <= pages.values.cols());
    for rows in pieces(0..out.rows(), V::TILE_ROWS / 2) {
        for cols in pieces(0..out.cols(), VECTORS * V::LANES) {
            let left = left.row_range(rows.clone());
            let out = out.part(rows.clone(), cols.clone());
            // SAFETY: the caller has the instruction set, and the shapes are checked above.
            unsafe { for_height!(left.rows(), values_tile(left, &pages, cols.start, continues, out)) }
        }
    }
}

/// Where each vector of a tile begins. If the tile is not whole, its last vector is computed several times.
#[inline(always)]
fn offsets<V: Vector>(cols: usize) -> [usize; VECTORS] {
    array::from_fn(|vector| (vector * V::LANES).min(cols - V::LANES))
}

#[inline(always)]
unsafe fn keys_tile<V: Vector, S: Step<V>, const ROWS: usize>(
    left: Grid,
    pages: &Pages,
    first_token: usize,
    out: GridMut,
) {
    let mut keys = [left.as_ptr(); VECTORS];
    let mut fetched = keys;
    for (vector, offset) in offsets::<V>(out.cols()).into_iter().enumerate() {
        let index = (first_token + offset) / PAGE_TOKENS;
        let slot = (first_token + offset) % PAGE_TOKENS;
        keys[vector] = pages.keys.row(pages.table[index] as usize)[slot..].as_ptr();
        fetched[vector] = pages.keys.row(pages.ahead_of(index))[slot * left.cols()..].as_ptr();
    }
    // SAFETY: the caller has the instruction set, and a page has a step of keys for each word of `left`.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        // Memory is quickest when it is asked for one page after another.
        for (steps, fetched) in pieces(0..left.cols(), left.cols().div_ceil(VECTORS)).zip(fetched) {
            let right = Steps {
                vectors: keys.map(|keys| keys.wrapping_add(steps.start * PAGE_TOKENS)),
                stride: PAGE_TOKENS,
                fetched,
                fetched_stride: VECTORS * V::LANES,
            };
            add_products::<V, S, ROWS>(&mut sums, left, steps, right);
        }
        store(sums, out);
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll, which keeps the sums in registers")]
unsafe fn values_tile<V: Vector, S: Step<V>, const ROWS: usize>(
    left: Grid,
    pages: &Pages,
    first_col: usize,
    continues: bool,
    mut out: GridMut,
) {
    let page_steps = PAGE_TOKENS / S::FORMAT.left_values();
    let head_dim = pages.values.cols() / page_steps;
    let offsets = offsets::<V>(out.cols());
    // SAFETY: the caller has the instruction set, and the offsets keep within the rows of `out` and of the values.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        if continues {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = V::load(out.row(row).as_ptr().add(offsets[vector]));
                }
            }
        }
        for (index, steps) in pieces(0..left.cols(), page_steps).enumerate() {
            let values = pages.values.row(pages.table[index] as usize)[first_col..].as_ptr();
            let right = Steps {
                vectors: offsets.map(|offset| values.wrapping_add(offset)),
                stride: head_dim,
                fetched: pages.values.row(pages.ahead_of(index))[first_col..].as_ptr(),
                fetched_stride: head_dim,
            };
            add_products::<V, S, ROWS>(&mut sums, left, steps, right);
        }
        store(sums, out);
    }
}

/// Adds some `steps` of `left` times as many of `right`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "as in `values_tile`")]
unsafe fn add_products<V: Vector, S: Step<V>, const ROWS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    left: Grid,
    steps: Range<usize>,
    right: Steps,
) {
    for (own, step) in steps.enumerate() {
        // SAFETY: the caller has the instruction set, and vouches for the steps. Any address may be fetched.
        unsafe {
            let mut words = [V::splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                words[vector] = V::load(right.vectors[vector].add(own * right.stride));
            }
            for line in (0..VECTORS * V::LANES).step_by(LINE) {
                V::fetch(right.fetched.wrapping_add(own * right.fetched_stride + line));
            }
            for row in 0..ROWS {
                let value = V::splat(*left.as_ptr().add(row * left.stride() + step));
                for vector in 0..VECTORS {
                    sums[row][vector] = S::accumulate(sums[row][vector], value, words[vector]);
                }
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "as in `values_tile`")]
unsafe fn store<V: Vector, const ROWS: usize>(sums: [[V; VECTORS]; ROWS], mut out: GridMut) {
    let offsets = offsets::<V>(out.cols());
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            // SAFETY: the caller has the instruction set, and the offsets keep within the row.
            unsafe { sums[row][vector].store(out.row(row).as_mut_ptr().add(offsets[vector])) }
        }
    }
}
