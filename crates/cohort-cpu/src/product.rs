//! Large matrix products: cut to fit the caches, packed, and shared among the threads.

use std::ops::Range;

use cohort_ops::{Encoding, Precision, nf4};

use crate::Workers;
use crate::grid::{Grid, GridMut, piece, pieces};
use crate::isa::vectorised;
use crate::memory::{LINE, Scratch, odd_lines};
use crate::panels::Panels;
use crate::pool::Pool;
use crate::tile::{Factor, Multiplier, Sum};

/// Rows of the left factor that stay in the second cache while panels stream past, before rounding up to tiles.
const BLOCK_ROWS: usize = 144;
/// Blocks that are packed at once.
const SLAB_BLOCKS: usize = 16;
/// The most steps that are summed before the output is written.
const SLAB_STEPS: usize = 512;
/// What one task packs.
const PACKED_ROWS: usize = 16;
const PACKED_COLUMNS: usize = 96;
/// Rows that lie further apart than this crowd into a few sets of the second cache, unless they are packed.
const WIDEST_STRIDE: usize = 2048;
/// From this many tiles on, widening a panel once is cheaper than widening it in each.
const WIDENING_TILES: usize = 5;

pub enum Right<'a> {
    /// The transpose of a weight matrix, which is what its panels hold.
    Forward(Panels, Grid<'a>),
    /// The weight matrix itself.
    Backward(Panels, Grid<'a>),
    Activations(Grid<'a>),
}

/// Which of a linear layer's two products with its weights is meant.
#[derive(Clone, Copy)]
pub enum Direction {
    Forward,
    Backward,
}

/// A stretch of the shared dimension.
struct Slab {
    depth: Range<usize>,
    steps: usize,
    multiplier: Multiplier,
    /// Of the panels that it multiplies by.
    encoding: Encoding,
}

/// One block of a slab's rows, by one of its panels.
struct Task<'a> {
    /// All the packed rows.
    left: Factor<'a>,
    first_row: usize,
    panel: &'a [f32],
    /// The next panel, which is fetched meanwhile.
    upcoming: &'a [f32],
    sum: Sum<'a>,
}

impl Workers {
    /// `out = left · right`, joined as `sum` says.
    pub fn product(&mut self, left: Factor, right: Right, mut sum: Sum, mut out: GridMut) {
        let (rows, depth) = match left {
            Factor::Plain(grid) => (grid.rows(), grid.cols()),
            Factor::Transposed(grid) => (grid.cols(), grid.rows()),
        };
        assert_eq!(([depth, out.cols()], rows), (right.shape(), out.rows()), "the factors do not fit");
        let multiplier = self.weights;
        let cols = out.cols();
        let width = multiplier.width();
        let values = multiplier.format().right_values();
        let encoding = if let Right::Forward(panels, _) = right { panels.encoding } else { Encoding::Plain };
        // The cuts depend on the depth alone, so that a row's result does not depend on the other rows.
        let slabs = depth.div_ceil(SLAB_STEPS * values).max(1);
        let unit = if encoding == Encoding::Nf4 { nf4::BLOCK } else { width };
        for depth in pieces(0..depth, depth.div_ceil(slabs).next_multiple_of(unit).max(1)) {
            let slab = Slab { steps: depth.len().div_ceil(values), depth, multiplier, encoding };
            let slab_rows = SLAB_BLOCKS * slab.block_rows();
            let right_words =
                if let Right::Forward(..) = right { 0 } else { cols.next_multiple_of(width) * slab.steps };
            let left_words = rows.min(slab_rows).next_multiple_of(slab.block_rows()) * slab.left_stride();
            let [right_space, left_space] = self.scratch.take([right_words, left_words]);
            let panels = slab.pack_right(&mut self.pool, &right, right_space);
            for rows in pieces(0..rows, slab_rows) {
                let packed = slab.pack_left(&mut self.pool, left, rows.clone(), left_space);
                let sum = sum.part(rows.clone(), 0..cols);
                slab.multiply(&mut self.pool, packed, panels, sum, out.part(rows, 0..cols));
            }
            sum = Sum::AddedToOutput;
        }
    }
}

impl<'a> Right<'a> {
    pub fn of_weights(panels: Panels, stored: Grid<'a>, direction: Direction) -> Self {
        match direction {
            Direction::Forward => Self::Forward(panels, stored),
            Direction::Backward => Self::Backward(panels, stored),
        }
    }

    /// The factor for some columns of the product, which begin at a multiple of [`nf4::BLOCK`].
    pub fn columns(self, columns: Range<usize>) -> Self {
        match self {
            Self::Forward(panels, stored) => {
                let own = columns.start / panels.width..columns.end.div_ceil(panels.width);
                Self::Forward(Panels { outputs: columns.len(), ..panels }, stored.row_range(own))
            }
            Self::Backward(panels, stored) => {
                let own = Panels { inputs: columns.len(), ..panels };
                let first = panels.words_before(columns.start);
                Self::Backward(own, stored.columns(first..first + own.words()))
            }
            Self::Activations(grid) => Self::Activations(grid.columns(columns)),
        }
    }

    fn shape(&self) -> [usize; 2] {
        match self {
            Self::Forward(panels, _) => [panels.inputs, panels.outputs],
            Self::Backward(panels, _) => [panels.outputs, panels.inputs],
            Self::Activations(grid) => [grid.rows(), grid.cols()],
        }
    }
}

impl Slab {
    /// Words in a row of the packed left factor.
    fn left_words(&self) -> usize {
        let format = self.multiplier.format();
        self.steps * format.right_values() / format.left_values()
    }

    fn left_stride(&self) -> usize {
        odd_lines(self.left_words())
    }

    fn block_rows(&self) -> usize {
        BLOCK_ROWS.next_multiple_of(self.multiplier.height())
    }

    /// Gives one panel in each row.
    fn pack_right<'a>(&self, pool: &mut Pool, right: &Right<'a>, space: &'a mut [f32]) -> Grid<'a> {
        let width = self.multiplier.width();
        let values = self.multiplier.format().right_values();
        let words = self.steps * width;
        match *right {
            Right::Forward(panels, stored) => {
                return stored
                    .columns(panels.words_before(self.depth.start)..panels.words_before(self.depth.end));
            }
            Right::Backward(panels, stored) => {
                pool.column_blocks([GridMut::new(space, words)], panels.square(), |columns, [to]| {
                    Scratch::of_thread(|scratch| {
                        let mut panel =
                            stored.row(self.depth.start / width + columns.start / panels.square());
                        if panels.encoding == Encoding::Nf4 {
                            let [plain] = scratch.take([panels.inputs / values * width]);
                            panel = self.multiplier.expanded(panel, plain);
                        }
                        vectorised!(self.multiplier.isa(), panels.transpose(&self.multiplier, panel, to));
                    });
                })
            }
            Right::Activations(grid) => {
                let size = PACKED_COLUMNS / width;
                pool.row_blocks([GridMut::new(space, words)], size, |panels, [to]| {
                    let from = grid
                        .part(self.depth.clone(), piece(panels.start / size, PACKED_COLUMNS, grid.cols()));
                    self.multiplier.pack_strips(from, values, width, to);
                })
            }
        }
        Grid::new(space, words)
    }

    /// Gives the rows as they are, or for a transposed factor one `[words, tile rows]` block after another.
    fn pack_left<'a>(
        &self,
        pool: &mut Pool,
        left: Factor<'a>,
        rows: Range<usize>,
        space: &'a mut [f32],
    ) -> Factor<'a> {
        let words = self.left_words();
        let values = self.multiplier.format().left_values();
        match left {
            Factor::Plain(grid)
                if values == 1 && words == self.depth.len() && grid.stride() <= WIDEST_STRIDE =>
            {
                Factor::Plain(grid.part(rows, self.depth.clone()))
            }
            Factor::Plain(grid) => {
                let from = grid.part(rows, self.depth.clone());
                let mut to = GridMut::new(space, self.left_stride());
                pool.row_blocks([to.part(0..from.rows(), 0..words)], PACKED_ROWS, |rows, [to]| {
                    self.multiplier.pack_rows(from.row_range(rows), to);
                });
                Factor::Plain(Grid::new(space, self.left_stride()).columns(0..words))
            }
            Factor::Transposed(grid) if self.multiplier.reads_transposed() => {
                let from = grid.part(self.depth.clone(), rows);
                let height = self.multiplier.height();
                let block_rows = self.block_rows();
                let to = &mut space[..from.cols().next_multiple_of(block_rows) * words];
                pool.each_row(GridMut::new(to, block_rows * words), |block, to| {
                    let from = from.columns(piece(block, block_rows, from.cols()));
                    self.multiplier.pack_strips(from, values, height, GridMut::new(to, words * height));
                });
                Factor::Transposed(Grid::new(space, height))
            }
            Factor::Transposed(grid) => {
                let from = grid.part(self.depth.clone(), rows);
                let mut to = GridMut::new(space, self.left_stride());
                pool.row_blocks([to.part(0..from.cols(), 0..words)], self.block_rows(), |rows, [to]| {
                    Scratch::of_thread(|scratch| {
                        let [strip] = scratch.take([words * rows.len()]);
                        let whole = GridMut::new(strip, words * rows.len());
                        self.multiplier.pack_strips(from.columns(rows.clone()), values, rows.len(), whole);
                        self.multiplier.transpose(Grid::new(strip, rows.len()), to);
                    });
                });
                Factor::Plain(Grid::new(space, self.left_stride()).columns(0..words))
            }
        }
    }

    /// A task is one block of rows by one panel.
    fn multiply(&self, pool: &mut Pool, left: Factor, panels: Grid, sum: Sum, out: GridMut) {
        let block_rows = self.block_rows();
        pool.run(out.rows().div_ceil(block_rows) * panels.rows(), |task| {
            let panel = task % panels.rows();
            let rows = piece(task / panels.rows(), block_rows, out.rows());
            let cols = piece(panel, self.multiplier.width(), out.cols());
            let own = Task {
                left,
                first_row: rows.start,
                panel: panels.row(panel),
                upcoming: panels.row((panel + 1) % panels.rows()),
                sum: sum.part(rows.clone(), cols.clone()),
            };
            // SAFETY: each task has its own block and panel.
            let out = unsafe { out.claim(rows, cols) };
            Scratch::of_thread(|scratch| self.multiply_block(own, scratch, out));
        });
    }

    fn multiply_block(&self, task: Task, scratch: &mut Scratch, mut out: GridMut) {
        let Task { left, first_row, mut panel, upcoming, sum } = task;
        let mut multiplier = self.multiplier;
        let width = multiplier.width();
        let height = multiplier.height();
        let [plain, wide] = scratch.take([self.steps * width, 2 * self.steps * width]);
        if self.encoding == Encoding::Nf4 {
            match left {
                Factor::Plain(left) if multiplier.takes_nf4(out.rows(), out.cols()) => {
                    let left = left.row_range(first_row..first_row + out.rows());
                    return multiplier.multiply_nf4(left, panel, sum, out, upcoming);
                }
                _ => panel = multiplier.expanded(panel, plain),
            }
        }
        if out.rows() >= WIDENING_TILES * height
            && let Some(wide) = multiplier.widened(panel, wide)
        {
            multiplier = Multiplier::new(multiplier.isa(), Precision::F32);
            panel = wide;
        }
        let cols = 0..out.cols();
        let right = Grid::new(panel, width).columns(cols.clone());
        let mut upcoming = upcoming.chunks(right.rows().max(1) * LINE);
        for rows in pieces(0..out.rows(), height) {
            let first = first_row + rows.start;
            let left = match left {
                Factor::Plain(grid) => Factor::Plain(grid.row_range(first..first + rows.len())),
                Factor::Transposed(grid) => {
                    let steps = piece(first / height, self.left_words(), usize::MAX);
                    Factor::Transposed(grid.part(steps, 0..rows.len()))
                }
            };
            let sum = sum.part(rows.clone(), cols.clone());
            let out = out.part(rows, cols.clone());
            multiplier.multiply_fetching(left, right, sum, out, upcoming.next().unwrap_or_default());
        }
    }
}
