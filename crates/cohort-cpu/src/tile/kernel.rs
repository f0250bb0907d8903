//! The tile loop, written once for any vector width.

use std::array;
use std::hint::black_box;

use super::vector::{Step, Vector};
use super::{Format, pages, softmax};
use crate::grid::{Grid, GridMut};
use crate::memory::LINE;

/// One instruction set's tile loop for one format.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub format: Format,
    pub lanes: usize,
    pub rows: usize,
    /// A tile is quickest with a multiple of this many rows.
    pub row_multiple: usize,
    /// Needs the instruction set, and a [`Tile`] that is as described there.
    pub run: unsafe fn(&Tile),
    /// Needs the instruction set. See [`spin`].
    pub spin: unsafe fn(usize) -> usize,
    /// Needs the instruction set. See [`expand`](super::nf4::expand).
    pub expand: Convert,
    /// As `run`, for [blocks in 4 bits](super::nf4::run). A matrix unit has none.
    pub run_nf4: Option<unsafe fn(&Tile)>,
    /// Needs the instruction set. Only a kernel that is slow to widen pairs as it goes has one.
    pub widen: Option<Convert>,
    /// These six need the instruction set.
    pub fetch: unsafe fn(Grid),
    pub by_keys: unsafe fn(pages::Product),
    pub by_values: unsafe fn(pages::Product),
    pub softmax: unsafe fn(softmax::Forward),
    pub softmax_backward: unsafe fn(softmax::Backward),
    pub mean: unsafe fn(&[f32], &[f32]) -> f32,
    /// Whether `run` takes a left factor whose steps are not neighbours.
    pub reads_transposed: bool,
    pub shuffles: Shuffles,
}

/// Turns a panel into another of a different format.
type Convert = unsafe fn(&[f32], &mut [f32]);

/// Quick ways to lay out factors, where the instruction set has them. Each needs it.
#[derive(Clone, Copy)]
pub struct Shuffles {
    /// Only a kernel whose panels of pairs are two lines wide may have one.
    pub transpose_pairs: Option<unsafe fn(&Square, &mut Square)>,
    /// These three do as their namesakes in `packing`, the last two for pairs.
    pub transpose: Option<unsafe fn(Grid, GridMut)>,
    pub pack_rows: Option<unsafe fn(Grid, GridMut)>,
    pub pack_strips: Option<unsafe fn(Grid, usize, GridMut)>,
}

/// 32 by 32 bf16 values: a line of steps, each two lines wide.
pub type Square = [f32; LINE * 2 * LINE];

impl Shuffles {
    pub const NONE: Self =
        Self { transpose_pairs: None, transpose: None, pack_rows: None, pack_strips: None };
}

/// At most `TILE_ROWS` rows, of either two whole vectors or at most one. A step is one row of `right`.
pub struct Tile<'a> {
    /// Word `i` of row `r` is at `left + r * left_row + i * left_step`.
    pub left: *const f32,
    pub left_row: usize,
    pub left_step: usize,
    pub right: Grid<'a>,
    /// What the sums start from, and what is added to them at the end. Both have the shape of `out`.
    pub start: Option<Grid<'a>>,
    pub addend: Option<Grid<'a>>,
    /// Written, although it is a `Grid`: the two above may be the same memory.
    pub out: Grid<'a>,
    /// Step `i` fetches the cache line at `fetch + i * fetch_step`. A tile with fewer rows than a whole one has less
    /// arithmetic to hide the wait behind, and fetches the following line too. Any address will do.
    pub fetch: *const f32,
    pub fetch_step: usize,
}

/// Runs the loop that is unrolled for this tile's shape.
#[inline(always)]
pub unsafe fn run<V: Vector, S: Step<V>>(tile: &Tile) {
    macro_rules! for_heights {
        ($($rows:literal)*) => {
            match (tile.out.rows(), tile.out.cols() > V::LANES) {
                $(
                    // SAFETY: the caller vouches for the tile.
                    ($rows, true) if const { $rows <= V::TILE_ROWS } => unsafe { unrolled::<V, S, $rows, 2>(tile) },
                    // SAFETY: as above.
                    ($rows, false) if const { $rows <= V::TILE_ROWS } => unsafe { unrolled::<V, S, $rows, 1>(tile) },
                )*
                _ => unreachable!("a tile has too many rows"),
            }
        };
    }
    for_heights!(1 2 3 4 5 6 7 8 9 10 11 12)
}

/// The sums that a tile starts from. What it will need at its end is fetched meanwhile.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll, which keeps the sums in registers")]
pub unsafe fn begin<V: Vector, const ROWS: usize, const VECTORS: usize>(tile: &Tile) -> [[V; VECTORS]; ROWS] {
    // SAFETY: every index is within the shape of its operand, which the caller vouches for.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        if let Some(start) = tile.start {
            for row in 0..ROWS {
                sums[row] = load_row(start, row);
            }
        }
        let needed_last = tile.addend.unwrap_or(tile.out);
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                V::fetch(needed_last.as_ptr().add(row * needed_last.stride() + vector * V::LANES));
            }
        }
        sums
    }
}

#[inline(always)]
unsafe fn unrolled<V: Vector, S: Step<V>, const ROWS: usize, const VECTORS: usize>(tile: &Tile) {
    let &Tile { left_row, left_step, .. } = tile;
    // SAFETY: the caller vouches for the tile.
    unsafe {
        let mut sums = begin(tile);
        // Instructions that only find addresses compete with the products. Knowing which stride is 1 removes most.
        let is_common = const { VECTORS == 2 && ROWS.is_multiple_of(2) && 2 * ROWS > V::TILE_ROWS };
        match is_common && !(V::SPILLS_TO_WIDEN && S::LEFT_WORDS == 2) {
            true if left_step == 1 => {
                add_products::<V, S, ROWS, VECTORS, 4, false>(&mut sums, tile, left_row, 1)
            }
            true if left_row == 1 => {
                add_products::<V, S, ROWS, VECTORS, 2, true>(&mut sums, tile, 1, left_step)
            }
            // One row's loop is so short that its speed would depend on where the linker puts it.
            false if const { ROWS == 1 && VECTORS == 2 } && left_step == 1 => {
                add_products::<V, S, ROWS, VECTORS, 4, false>(&mut sums, tile, left_row, 1)
            }
            _ => add_products::<V, S, ROWS, VECTORS, 1, false>(&mut sums, tile, left_row, left_step),
        }
        finish(sums, tile);
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "as in `begin`")]
pub unsafe fn finish<V: Vector, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[V; VECTORS]; ROWS],
    &Tile { addend, out, .. }: &Tile,
) {
    // SAFETY: as in `begin`.
    unsafe {
        if let Some(addend) = addend {
            for row in 0..ROWS {
                let values: [V; VECTORS] = load_row(addend, row);
                for vector in 0..VECTORS {
                    sums[row][vector] = sums[row][vector].add(values[vector]);
                }
            }
        }
        for row in 0..ROWS {
            let to = out.as_ptr().add(row * out.stride()).cast_mut();
            for vector in 0..VECTORS {
                match VECTORS {
                    1 => sums[row][vector].store_first(to, out.cols()),
                    _ => sums[row][vector].store(to.add(vector * V::LANES)),
                }
            }
        }
    }
}

/// Takes all the tile's steps, `UNROLL` in each round. `ADJACENT` says that `left_row` is a constant 1.
#[inline(always)]
unsafe fn add_products<
    V: Vector,
    S: Step<V>,
    const ROWS: usize,
    const VECTORS: usize,
    const UNROLL: usize,
    const ADJACENT: bool,
>(
    sums: &mut [[V; VECTORS]; ROWS],
    &Tile { left, right, mut fetch, fetch_step, .. }: &Tile,
    left_row: usize,
    left_step: usize,
) {
    let mut rows: [_; ROWS] = array::from_fn(|row| left.wrapping_add(row * left_row));
    // If the compiler saw how these are related, it would reach each from the one before, in a chain of additions.
    if ROWS > 3 && !ADJACENT {
        rows = black_box(rows);
    }
    macro_rules! take {
        ($step:expr) => {
            // SAFETY: the step is one of the tile's.
            unsafe {
                let words: [V; VECTORS] = load_row(right, $step);
                for part in 0..S::LEFT_WORDS {
                    for row in 0..ROWS {
                        let value = V::splat(*rows[row].add(($step * S::LEFT_WORDS + part) * left_step));
                        for vector in 0..VECTORS {
                            sums[row][vector] =
                                S::accumulate(sums[row][vector], value, S::operand(words[vector], part));
                        }
                    }
                }
            }
        };
    }
    for round in 0..right.rows() / UNROLL {
        for i in 0..UNROLL {
            // SAFETY: any address will do.
            unsafe {
                V::fetch(fetch);
                if ROWS < V::TILE_ROWS {
                    V::fetch(fetch.wrapping_add(LINE));
                }
            }
            fetch = fetch.wrapping_add(fetch_step);
            take!(round * UNROLL + i);
        }
    }
    for step in right.rows() / UNROLL * UNROLL..right.rows() {
        take!(step);
    }
}

#[inline(always)]
pub unsafe fn fetch<V: Vector>(upcoming: Grid) {
    for row in 0..upcoming.rows() {
        for line in upcoming.row(row).chunks(LINE) {
            // SAFETY: the caller has the instruction set.
            unsafe { V::fetch(line.as_ptr()) }
        }
    }
}

/// Turns each step of a panel of pairs into two steps of single values.
#[inline(always)]
pub unsafe fn widen<V: Vector>(panel: &[f32], wide: &mut [f32]) {
    for (words, wide) in panel.chunks_exact(2 * V::LANES).zip(wide.chunks_exact_mut(4 * V::LANES)) {
        for (i, wide) in wide.chunks_exact_mut(V::LANES).enumerate() {
            // SAFETY: the caller has the instruction set, and both slices hold a vector.
            unsafe { V::load(words[i % 2 * V::LANES..].as_ptr()).widen(i >= 2).store(wide.as_mut_ptr()) }
        }
    }
}

/// A tile's arithmetic alone, with nothing to load: the most that the processor can do. Counts the sums it took.
#[inline(always)]
pub unsafe fn spin<V: Vector, S: Step<V>>(steps: usize) -> usize {
    // SAFETY: the caller has the instruction set.
    unsafe {
        let (mut sums, factor) = black_box(([V::splat(0.0); 12], V::splat(0.3)));
        let mut more = black_box(sums);
        for _ in 0..steps {
            for row in 0..V::TILE_ROWS {
                sums[row] = S::accumulate(sums[row], factor, factor);
                more[row] = S::accumulate(more[row], factor, factor);
            }
        }
        for row in 0..V::TILE_ROWS {
            black_box(sums[row].add(more[row]));
        }
    }
    steps * 2 * V::TILE_ROWS * V::LANES
}

#[inline(always)]
pub unsafe fn load_row<V: Vector, const VECTORS: usize>(grid: Grid, row: usize) -> [V; VECTORS] {
    // SAFETY: the grid has this row, of two whole vectors or at most one.
    unsafe {
        let from = grid.as_ptr().add(row * grid.stride());
        if VECTORS == 1 {
            return [V::load_first(from, grid.cols()); VECTORS];
        }
        let mut vectors = [V::load(from); VECTORS];
        vectors[VECTORS - 1] = V::load(from.add(V::LANES));
        vectors
    }
}

/// The [`Kernel`] of a [`Vector`] and a [`Step`], compiled for some features.
macro_rules! kernel {
    ($vector:ty, $step:ty $(, $features:literal)?) => {{
        use $crate::tile::kernel::{self, Kernel, Shuffles, Tile};
        use $crate::tile::vector::{Step, Vector};
        use $crate::tile::{nf4, pages, softmax};

        $(#[target_feature(enable = $features)])?
        unsafe fn run(tile: &Tile) {
            // SAFETY: the caller of `Kernel::run` vouches for the CPU and the tile.
            unsafe { kernel::run::<$vector, $step>(tile) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn run_nf4(tile: &Tile) {
            // SAFETY: as above.
            unsafe { nf4::run::<$vector, $step>(tile) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn spin(steps: usize) -> usize {
            // SAFETY: the caller of `Kernel::spin` vouches for the CPU.
            unsafe { kernel::spin::<$vector, $step>(steps) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn expand(blocks: &[f32], panel: &mut [f32]) {
            // SAFETY: as above.
            unsafe { nf4::expand::<$vector, $step>(blocks, panel) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn widen(panel: &[f32], wide: &mut [f32]) {
            // SAFETY: as above.
            unsafe { kernel::widen::<$vector>(panel, wide) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn fetch(upcoming: $crate::grid::Grid) {
            // SAFETY: as above.
            unsafe { kernel::fetch::<$vector>(upcoming) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn by_keys(product: pages::Product) {
            // SAFETY: as above.
            unsafe { pages::by_keys::<$vector, $step>(product) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn by_values(product: pages::Product) {
            // SAFETY: as above.
            unsafe { pages::by_values::<$vector, $step>(product) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn softmax(operands: softmax::Forward) {
            // SAFETY: as above.
            unsafe { softmax::forward::<$vector, $step>(operands) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn softmax_backward(operands: softmax::Backward) {
            // SAFETY: as above.
            unsafe { softmax::backward::<$vector, $step>(operands) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn mean(out: &[f32], d_out: &[f32]) -> f32 {
            // SAFETY: as above.
            unsafe { softmax::mean::<$vector, $step>(out, d_out) }
        }

        let is_slow_to_widen = <$vector as Vector>::SPILLS_TO_WIDEN && <$step as Step<$vector>>::LEFT_WORDS == 2;
        Kernel {
            format: <$step as Step<$vector>>::FORMAT,
            lanes: <$vector as Vector>::LANES,
            rows: <$vector as Vector>::TILE_ROWS,
            row_multiple: 2,
            run,
            spin,
            expand,
            run_nf4: Some(run_nf4),
            widen: if is_slow_to_widen { Some(widen) } else { None },
            fetch,
            by_keys,
            by_values,
            softmax,
            softmax_backward,
            mean,
            reads_transposed: true,
            shuffles: Shuffles::NONE,
        }
    }};
}
pub(super) use kernel;
