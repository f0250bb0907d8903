//! The innermost matrix product: a tile of sums that stays in registers.
//!
//! Every sum takes its terms in the order of the shared dimension. It therefore does not
//! depend on the tile that it falls in, which is why batching and threads never change a result.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(all(test, target_arch = "x86_64"))]
mod amx_stand_in;
#[cfg(target_arch = "aarch64")]
mod arm;
mod kernel;
mod nf4;
pub mod pages;
mod portable;
pub mod softmax;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_shuffles;

use std::ops::Range;

use cohort_ops::{PAGE_TOKENS, Precision};

pub use self::kernel::Shuffles;
use self::kernel::{Kernel, Tile};
use self::pages::Pages;
use crate::grid::{Grid, GridMut, pieces};
use crate::isa::{Isa, Level};
use crate::memory::LINE;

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
    pub const fn left_values(self) -> usize {
        if matches!(self, Self::Pairs) { 2 } else { 1 }
    }

    pub const fn right_values(self) -> usize {
        if matches!(self, Self::Singles) { 1 } else { 2 }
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

impl<'a> Sum<'a> {
    /// The same for a part of the output.
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        if let Self::AddedTo(addend) = self { Self::AddedTo(addend.part(rows, cols)) } else { self }
    }

    fn start(self, out: Grid<'a>) -> Option<Grid<'a>> {
        matches!(self, Self::Continued).then_some(out)
    }

    fn addend(self, out: Grid<'a>) -> Option<Grid<'a>> {
        match self {
            Self::Alone | Self::Continued => None,
            Self::AddedToOutput => Some(out),
            Self::AddedTo(addend) => Some(addend),
        }
    }
}

/// Multiplies blocks that fit in cache, on the calling thread.
#[derive(Clone, Copy)]
pub struct Multiplier {
    kernel: Kernel,
    isa: Isa,
}

impl Multiplier {
    /// For products with weights.
    pub fn new(isa: Isa, precision: Precision) -> Self {
        let either = |pairs, singles| if precision == Precision::Bf16 { pairs } else { singles };
        let kernel = match isa.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Amx => either(amx::PAIRS, x86::AVX512_SINGLES),
            #[cfg(all(test, target_arch = "x86_64"))]
            Level::AmxStandIn => either(amx_stand_in::pairs(), portable::SINGLES),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => either(x86::AVX512_PAIRS, x86::AVX512_SINGLES),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => either(x86::AVX512_RIGHT_PAIRS, x86::AVX512_SINGLES),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => either(x86::AVX2_RIGHT_PAIRS, x86::AVX2_SINGLES),
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 => either(arm::PAIRS, arm::SINGLES),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => either(arm::RIGHT_PAIRS, arm::SINGLES),
            Level::Portable => either(portable::RIGHT_PAIRS, portable::SINGLES),
        };
        Self { kernel, isa }
    }

    /// The one for attention, whose two factors have the same format. They are pairs where the vector units multiply
    /// those. A matrix unit's sums depend on where a product is cut, so it cannot serve.
    pub fn for_attention(self) -> Self {
        let has_vector_pairs = self.format() == Format::Pairs && self.reads_transposed();
        if has_vector_pairs { self } else { Self::new(self.isa, Precision::F32) }
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn shuffles(&self) -> &Shuffles {
        &self.kernel.shuffles
    }

    /// Whether a left factor may be [`Factor::Transposed`].
    pub fn reads_transposed(&self) -> bool {
        self.kernel.reads_transposed
    }

    pub fn format(&self) -> Format {
        self.kernel.format
    }

    /// The columns of a whole tile.
    pub fn width(&self) -> usize {
        2 * self.kernel.lanes
    }

    /// The rows of a whole tile.
    pub fn height(&self) -> usize {
        self.kernel.rows
    }

    /// The height of tiles that share some `rows` evenly. A last tile of very few rows would wait for its own sums.
    pub fn even_height(&self, rows: usize) -> usize {
        rows.div_ceil(rows.div_ceil(self.height())).next_multiple_of(self.kernel.row_multiple)
    }

    /// The panel in f32, if this multiplier is slow to widen it in every tile.
    pub fn widened<'a>(&self, panel: &[f32], space: &'a mut [f32]) -> Option<&'a [f32]> {
        let widen = self.kernel.widen?;
        let wide = &mut space[..2 * panel.len()];
        // SAFETY: the kernel came from an `Isa`.
        unsafe { widen(panel, wide) };
        Some(wide)
    }

    /// Blocks of a panel in 4 bits, as steps of a plain one. They fill `space`.
    pub fn expanded<'a>(&self, blocks: &[f32], space: &'a mut [f32]) -> &'a [f32] {
        // SAFETY: the kernel came from an `Isa`.
        unsafe { (self.kernel.expand)(blocks, space) };
        space
    }

    /// Whether [`Self::multiply_nf4`] takes an output of this shape.
    pub fn takes_nf4(&self, rows: usize, cols: usize) -> bool {
        self.kernel.run_nf4.is_some() && rows <= nf4::FEW_ROWS && cols == self.width()
    }

    /// `out = left · blocks`, without expanding them in memory. It fetches as much from `upcoming` on as it reads.
    pub fn multiply_nf4(&self, left: Grid, blocks: &[f32], sum: Sum, out: GridMut, upcoming: &[f32]) {
        let out = out.as_grid();
        let right = Grid::new(blocks, self.width());
        let depth = right.rows() / cohort_ops::nf4::BLOCK_WORDS * cohort_ops::nf4::BLOCK;
        assert!(left.cols() * self.format().left_values() == depth && left.rows() == out.rows());
        let run = self.kernel.run_nf4.filter(|_| self.takes_nf4(out.rows(), out.cols()));
        let tile = Tile {
            left: left.as_ptr(),
            left_row: left.stride(),
            left_step: 1,
            right,
            start: sum.start(out),
            addend: sum.addend(out),
            out,
            fetch: upcoming.as_ptr(),
            // Its loop knows the width of the blocks.
            fetch_step: 0,
        };
        // SAFETY: the kernel came from an `Isa`, the shapes are checked above, and the output is ours.
        unsafe { run.expect("the caller has asked")(&tile) }
    }

    /// `out = left · keys`, with a column for each token of some whole pages.
    pub fn multiply_by_keys(&self, left: Grid, pages: Pages, out: GridMut) {
        // SAFETY: the kernel came from an `Isa`.
        unsafe { (self.kernel.by_keys)(pages::Product { left, pages, continues: false, out }) }
    }

    /// `out = left · values`, or with `continues` as [`Sum::Continued`]. `left` may end within the last page.
    pub fn multiply_by_values(&self, left: Grid, pages: Pages, continues: bool, mut out: GridMut) {
        let rows = 0..out.rows();
        let head_dim = out.cols();
        let whole = head_dim / self.kernel.lanes * self.kernel.lanes;
        let product = pages::Product { left, pages, continues, out: out.part(rows.clone(), 0..whole) };
        // SAFETY: the kernel came from an `Isa`.
        unsafe { (self.kernel.by_values)(product) }
        if whole == head_dim {
            return;
        }
        // Ordinary tiles take the columns that fill no vector.
        let page_steps = PAGE_TOKENS / self.format().left_values();
        for (steps, &page) in pieces(0..left.cols(), page_steps).zip(pages.table) {
            let sum = if continues || steps.start > 0 { Sum::Continued } else { Sum::Alone };
            let values =
                Grid::new(pages.values.row(page as usize), head_dim).part(0..steps.len(), whole..head_dim);
            self.multiply(
                Factor::Plain(left.columns(steps)),
                values,
                sum,
                out.part(rows.clone(), whole..head_dim),
            );
        }
    }

    pub fn softmax(&self, operands: softmax::Forward) {
        // SAFETY: the kernel came from an `Isa`.
        unsafe { (self.kernel.softmax)(operands) }
    }

    pub fn softmax_backward(&self, operands: softmax::Backward) {
        // SAFETY: the kernel came from an `Isa`.
        unsafe { (self.kernel.softmax_backward)(operands) }
    }

    /// Asks for memory that will be needed soon.
    pub fn fetch(&self, upcoming: Grid) {
        // SAFETY: the kernel came from an `Isa`.
        unsafe { (self.kernel.fetch)(upcoming) }
    }

    /// See [`softmax::mean`].
    pub fn mean(&self, out: &[f32], d_out: &[f32]) -> f32 {
        // SAFETY: the kernel came from an `Isa`.
        unsafe { (self.kernel.mean)(out, d_out) }
    }

    /// Keeps the processor's multipliers busy, and counts the operations.
    pub fn spin(&self, steps: usize) -> usize {
        // SAFETY: the kernel came from an `Isa`.
        2 * self.format().left_values() * unsafe { (self.kernel.spin)(steps) }
    }

    /// `out = left · right`, joined as `sum` says.
    #[inline]
    pub fn multiply(&self, left: Factor, right: Grid, sum: Sum, out: GridMut) {
        self.multiply_fetching(left, right, sum, out, &[]);
    }

    /// The same, while each tile fetches `upcoming` into the cache: spread over its steps, as far as they reach.
    #[inline]
    pub fn multiply_fetching(&self, left: Factor, right: Grid, sum: Sum, out: GridMut, upcoming: &[f32]) {
        let Kernel { format, lanes, rows: tile_rows, run, .. } = self.kernel;
        let out = out.as_grid();
        let steps = right.rows();
        let (left, [rows, depth], [left_row, left_step]) = match left {
            Factor::Plain(grid) => (grid, [grid.rows(), grid.cols()], [grid.stride(), 1]),
            Factor::Transposed(grid) => (grid, [grid.cols(), grid.rows()], [1, grid.stride()]),
        };
        assert!(depth * format.left_values() == steps * format.right_values());
        assert!(rows == out.rows() && right.cols() == out.cols());

        let fetch = if upcoming.is_empty() { right.as_ptr() } else { upcoming.as_ptr() };
        let fetched_lines = if rows < tile_rows { 2 } else { 1 };
        let fetch_step = upcoming.len().div_ceil(steps.max(1)).min(fetched_lines * LINE);
        let whole = out.cols() / (2 * lanes) * (2 * lanes);
        for cols in pieces(0..whole, 2 * lanes).chain(pieces(whole..out.cols(), lanes)) {
            for rows in pieces(0..rows, tile_rows) {
                let out = out.part(rows.clone(), cols.clone());
                let tile = Tile {
                    left: left.as_ptr().wrapping_add(rows.start * left_row),
                    left_row,
                    left_step,
                    right: right.columns(cols.clone()),
                    start: sum.start(out),
                    addend: sum.part(rows, cols.clone()).addend(out),
                    out,
                    fetch,
                    fetch_step,
                };
                // SAFETY: the kernel came from an `Isa`, the shapes are checked above, and the output is ours.
                unsafe { run(&tile) }
            }
        }
    }
}
