//! Large matrix products: cut to fit the caches, packed, and shared among the threads.

use std::ops::Range;

use cohort_ops::Precision;

use crate::Workers;
use crate::grid::{Grid, GridMut, piece, pieces};
use crate::isa::{Isa, vectorised};
use crate::memory::{LINE, Scratch};
use crate::packing::{Panels, pack_row, pack_strips};
use crate::pool::Pool;
use crate::tile::{Factor, Multiplier, Sum};

/// Rows of the left factor that stay in the second cache while panels stream past. A multiple of every tile's.
const BLOCK_ROWS: usize = 144;
/// Rows that are packed at once.
const SLAB_ROWS: usize = 16 * BLOCK_ROWS;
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
    isa: Isa,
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
        // The cuts depend on the depth alone, so that a row's result does not depend on the other rows.
        let slabs = depth.div_ceil(SLAB_STEPS * values).max(1);
        for depth in pieces(0..depth, depth.div_ceil(slabs).next_multiple_of(width).max(1)) {
            let slab = Slab { steps: depth.len().div_ceil(values), depth, multiplier, isa: self.isa };
            let right_words =
                if let Right::Forward(..) = right { 0 } else { cols.next_multiple_of(width) * slab.steps };
            let left_words = rows.min(SLAB_ROWS).next_multiple_of(BLOCK_ROWS) * slab.left_stride();
            let [right_space, left_space] = self.scratch.take([right_words, left_words]);
            let panels = slab.pack_right(&mut self.pool, &right, right_space);
            for rows in pieces(0..rows, SLAB_ROWS) {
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

    /// The factor for some columns of the product, which begin at a whole panel.
    pub fn columns(self, columns: Range<usize>) -> Self {
        match self {
            Self::Forward(panels, stored) => {
                let own = columns.start / panels.width..columns.end.div_ceil(panels.width);
                Self::Forward(Panels { outputs: columns.len(), ..panels }, stored.row_range(own))
            }
            Self::Backward(panels, stored) => {
                let own = Panels { inputs: columns.len(), ..panels };
                let first = columns.start / panels.values * panels.width;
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

    /// An odd number of lines, so that a tile's rows fall in different cache sets.
    fn left_stride(&self) -> usize {
        (self.left_words().div_ceil(LINE) | 1) * LINE
    }

    /// Gives one panel in each row.
    fn pack_right<'a>(&self, pool: &mut Pool, right: &Right<'a>, space: &'a mut [f32]) -> Grid<'a> {
        let width = self.multiplier.width();
        let values = self.multiplier.format().right_values();
        let words = self.steps * width;
        match *right {
            Right::Forward(_, stored) => {
                let first = self.depth.start / values * width;
                return stored.columns(first..first + words);
            }
            Right::Backward(panels, stored) => {
                pool.column_blocks([GridMut::new(space, words)], panels.square(), |columns, [to]| {
                    let panel = stored.row(self.depth.start / width + columns.start / panels.square());
                    vectorised!(self.isa, panels.transpose(&self.multiplier, panel, to));
                })
            }
            Right::Activations(grid) => {
                let size = PACKED_COLUMNS / width;
                pool.row_blocks([GridMut::new(space, words)], size, |panels, [to]| {
                    let from = grid
                        .part(self.depth.clone(), piece(panels.start / size, PACKED_COLUMNS, grid.cols()));
                    vectorised!(self.isa, pack_strips(from, values, width, to));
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
                pool.row_blocks([to.part(0..from.rows(), 0..words)], PACKED_ROWS, |rows, [mut to]| {
                    for (i, row) in rows.enumerate() {
                        vectorised!(self.isa, pack_row(from.row(row), values, to.row(i)));
                    }
                });
                Factor::Plain(Grid::new(space, self.left_stride()).columns(0..words))
            }
            Factor::Transposed(grid) => {
                let from = grid.part(self.depth.clone(), rows);
                let height = self.multiplier.height();
                let to = &mut space[..from.cols().next_multiple_of(BLOCK_ROWS) * words];
                pool.each_row(GridMut::new(to, BLOCK_ROWS * words), |block, to| {
                    let from = from.columns(piece(block, BLOCK_ROWS, from.cols()));
                    vectorised!(
                        self.isa,
                        pack_strips(from, values, height, GridMut::new(to, words * height))
                    );
                });
                Factor::Transposed(Grid::new(space, height))
            }
        }
    }

    /// A task is one block of rows by one panel. It fetches the next panel while it works.
    fn multiply(&self, pool: &mut Pool, left: Factor, panels: Grid, sum: Sum, out: GridMut) {
        let width = self.multiplier.width();
        let height = self.multiplier.height();
        let words = self.left_words();
        let widens = out.rows() >= WIDENING_TILES * height;
        pool.run(out.rows().div_ceil(BLOCK_ROWS) * panels.rows(), |task| {
            let block = task / panels.rows();
            let panel = task % panels.rows();
            let rows = piece(block, BLOCK_ROWS, out.rows());
            let cols = piece(panel, width, out.cols());
            let upcoming = panels.row((panel + 1) % panels.rows());
            Scratch::of_thread(|scratch| {
                let mut multiplier = self.multiplier;
                let mut right = panels.row(panel);
                if widens && let Some(wide) = multiplier.widened(right, scratch) {
                    (multiplier, right) = (Multiplier::new(self.isa, Precision::F32), wide);
                }
                let right = Grid::new(right, width).columns(0..cols.len());
                let mut upcoming = upcoming.chunks(right.rows().max(1) * LINE);
                for rows in pieces(rows, height) {
                    let left = match left {
                        Factor::Plain(grid) => Factor::Plain(grid.row_range(rows.clone())),
                        Factor::Transposed(grid) => {
                            let steps = piece(rows.start / height, words, usize::MAX);
                            Factor::Transposed(grid.part(steps, 0..rows.len()))
                        }
                    };
                    let sum = sum.part(rows.clone(), cols.clone());
                    // SAFETY: each task has its own block and panel.
                    let out = unsafe { out.claim(rows, cols.clone()) };
                    multiplier.multiply_fetching(left, right, sum, out, upcoming.next().unwrap_or_default());
                }
            });
        });
    }
}
