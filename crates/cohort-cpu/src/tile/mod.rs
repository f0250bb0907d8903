//! The innermost matrix product: a tile of sums that stays in registers.
//!
//! Every sum takes its terms one after another, in the order of the shared dimension. It therefore does not
//! depend on the tile that it falls in, which is why batching and threads never change a result.

#[cfg(target_arch = "aarch64")]
mod arm;
mod kernel;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use cohort_ops::Precision;

use self::kernel::{Kernel, Tile};
use crate::grid::{Grid, GridMut, pieces};
use crate::isa::{Isa, Level};
use crate::memory::{LINE, Scratch};

/// What one word of each factor holds. A pair is two bf16 values that are neighbours in the shared dimension.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Singles,
    /// Pairs on the right, widened to f32 as they are read. For CPUs without bf16 arithmetic.
    RightPairs,
    Pairs,
}

impl Format {
    /// Values in a word of the left factor.
    pub fn left_values(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }

    pub fn right_values(self) -> usize {
        if self == Self::Singles { 1 } else { 2 }
    }
}

/// A factor as it lies in memory, or its transpose.
#[derive(Clone, Copy)]
pub enum Factor<'a> {
    Plain(Grid<'a>),
    Transposed(Grid<'a>),
}

/// What a product's sums are joined with.
#[derive(Clone, Copy)]
pub enum Sum<'a> {
    Alone,
    /// They go on from the output's values, as if the two products were one.
    Continued,
    AddedToOutput,
    AddedTo(Grid<'a>),
}

impl Sum<'_> {
    /// The same for a part of the output.
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        if let Self::AddedTo(addend) = self { Self::AddedTo(addend.part(rows, cols)) } else { self }
    }
}

/// Multiplies blocks that fit in cache, on the calling thread.
#[derive(Clone, Copy)]
pub struct Multiplier(Kernel);

impl Multiplier {
    pub fn new(isa: Isa, precision: Precision) -> Self {
        let pairs = precision == Precision::Bf16;
        Self(match isa.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 if pairs => x86::AVX512_BF16,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 | Level::Avx512 => x86::avx512(pairs),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::avx2(pairs),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => arm::neon(pairs),
            Level::Portable => portable::portable(pairs),
        })
    }

    pub fn format(&self) -> Format {
        self.0.format
    }

    /// The columns of a whole tile.
    pub fn width(&self) -> usize {
        2 * self.0.lanes
    }

    /// The rows of a whole tile.
    pub fn height(&self) -> usize {
        self.0.rows
    }

    /// The panel in f32, if this multiplier is slow to widen it in every tile.
    pub fn widened<'a>(&self, panel: &[f32], scratch: &'a mut Scratch) -> Option<&'a [f32]> {
        let (widen, [wide]) = (self.0.widen?, scratch.take([2 * panel.len()]));
        // SAFETY: the kernel came from an `Isa`.
        unsafe { widen(panel, wide) };
        Some(wide)
    }

    /// Transposes a whole square of a panel, if this multiplier has a quick way to, and says so.
    #[inline]
    pub fn transposed_square(&self, from: &[f32], to: &mut [f32]) -> bool {
        let operands = self.0.transpose.zip(from.try_into().ok().zip(to.try_into().ok()));
        let Some((transpose, (from, to))) = operands else { return false };
        // SAFETY: the kernel came from an `Isa`.
        unsafe { transpose(from, to) };
        true
    }

    /// Keeps the processor's multipliers busy, and counts the operations.
    pub fn spin(&self, steps: usize) -> usize {
        // SAFETY: the kernel came from an `Isa`.
        2 * self.format().left_values() * unsafe { (self.0.spin)(steps) }
    }

    /// `out = left · right`, joined as `sum` says.
    #[inline]
    pub fn multiply(&self, left: Factor, right: Grid, sum: Sum, out: GridMut) {
        self.multiply_fetching(left, right, sum, out, &[]);
    }

    /// The same, and meanwhile fetches `upcoming` into the cache.
    pub fn multiply_fetching(&self, left: Factor, right: Grid, sum: Sum, out: GridMut, upcoming: &[f32]) {
        let Kernel { format, lanes, rows: tile_rows, run, .. } = self.0;
        let out = out.as_grid();
        let steps = right.rows();
        let (left, [rows, depth], [left_row, left_step]) = match left {
            Factor::Plain(grid) => (grid, [grid.rows(), grid.cols()], [grid.stride(), 1]),
            Factor::Transposed(grid) => (grid, [grid.cols(), grid.rows()], [1, grid.stride()]),
        };
        assert!(depth * format.left_values() == steps * format.right_values());
        assert!(rows == out.rows() && right.cols() == out.cols());

        let mut upcoming = upcoming.chunks((steps * LINE).max(1));
        let whole = out.cols() / (2 * lanes) * (2 * lanes);
        for cols in pieces(0..whole, 2 * lanes).chain(pieces(whole..out.cols(), lanes)) {
            for rows in pieces(0..rows, tile_rows) {
                let out = out.part(rows.clone(), cols.clone());
                let tile = Tile {
                    left: left.as_ptr().wrapping_add(rows.start * left_row),
                    left_row,
                    left_step,
                    right: right.columns(cols.clone()),
                    start: matches!(sum, Sum::Continued).then_some(out),
                    addend: match sum {
                        Sum::Alone | Sum::Continued => None,
                        Sum::AddedToOutput => Some(out),
                        Sum::AddedTo(addend) => Some(addend.part(rows, cols.clone())),
                    },
                    out,
                    fetch: upcoming.next().map_or(right.as_ptr(), <[f32]>::as_ptr),
                };
                // SAFETY: the kernel came from an `Isa`, the shapes are checked above, and the output is ours.
                unsafe { run(&tile) }
            }
        }
    }
}
