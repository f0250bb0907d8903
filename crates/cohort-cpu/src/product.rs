//! Large matrix products: cut to fit the caches, packed, and shared among the threads.

use std::ops::Range;

use cohort_ops::{Encoding, Precision, nf4};

use crate::Workers;
use crate::grid::{Grid, GridMut, piece, pieces};
use crate::isa::vectorised;
use crate::memory::{Scratch, odd_lines};
use crate::panels::Panels;
use crate::pool::Pool;
use crate::tile::{Factor, Multiplier, Sum};

/// Rows of the left factor that stay in the second cache while panels stream past, before rounding up to tiles.
const BLOCK_ROWS: usize = 144;
/// The most steps that are summed before the output is written.
const SLAB_STEPS: usize = 512;
/// What one task packs of a right factor.
const PACKED_COLUMNS: usize = 96;
/// Rows that lie further apart than this crowd into a few sets of the second cache, unless they are packed.
const WIDEST_STRIDE: usize = 2048;
/// The next block's rows are fetched during this many of a block's last panels.
const FETCHING_PANELS: usize = 16;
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
    /// The block, packed.
    left: Factor<'a>,
    panel: &'a [f32],
    /// What is fetched meanwhile: the next panel, and a part of the next block.
    upcoming_panel: &'a [f32],
    upcoming_left: Option<Grid<'a>>,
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
            let right_words =
                if let Right::Forward(..) = right { 0 } else { cols.next_multiple_of(width) * slab.steps };
            let [right_space] = self.scratch.take([right_words]);
            let panels = slab.pack_right(&mut self.pool, &right, right_space);
            slab.multiply(&mut self.pool, left, panels, sum, out.reborrow());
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

    /// The slab's part of some `rows` of the left factor, as it lies in memory.
    fn block_of<'a>(&self, left: Factor<'a>, rows: Range<usize>) -> Grid<'a> {
        match left {
            Factor::Plain(grid) => grid.part(rows, self.depth.clone()),
            Factor::Transposed(grid) => grid.part(self.depth.clone(), rows),
        }
    }

    /// Gives the rows as they are, or for a transposed factor one `[words, tile rows]` strip after another. `work` is
    /// at least as long as `space` if the multiplier reads no transposed factor.
    fn pack_left<'a>(
        &self,
        left: Factor<'a>,
        rows: Range<usize>,
        space: &'a mut [f32],
        work: &mut [f32],
    ) -> Factor<'a> {
        let multiplier = &self.multiplier;
        let words = self.left_words();
        let values = multiplier.format().left_values();
        let count = rows.len();
        let block = self.block_of(left, rows);
        match left {
            Factor::Plain(_)
                if values == 1 && words == self.depth.len() && block.stride() <= WIDEST_STRIDE =>
            {
                return Factor::Plain(block);
            }
            Factor::Transposed(_) if multiplier.reads_transposed() => {
                let height = multiplier.height();
                multiplier.pack_strips(block, values, height, GridMut::new(space, words * height));
                return Factor::Transposed(Grid::new(space, height));
            }
            Factor::Plain(_) => {
                multiplier.pack_rows(block, GridMut::new(space, self.left_stride()).part(0..count, 0..words));
            }
            Factor::Transposed(_) => {
                let strip = &mut work[..words * count];
                multiplier.pack_strips(block, values, count, GridMut::new(strip, words * count));
                let mut to = GridMut::new(space, self.left_stride());
                multiplier.transpose(Grid::new(strip, count), to.part(0..count, 0..words));
            }
        }
        Factor::Plain(Grid::new(space, self.left_stride()).part(0..count, 0..words))
    }

    /// A task is one block of rows by one panel. Each thread packs the blocks that it meets for itself, so that they
    /// stay in its own cache.
    fn multiply(&self, pool: &mut Pool, left: Factor, panels: Grid, sum: Sum, out: GridMut) {
        let block_rows = self.block_rows();
        let width = self.multiplier.width();
        let rows_of = |block: usize| piece(block, block_rows, out.rows());
        let blocks = out.rows().div_ceil(block_rows);
        let packed_len = block_rows * self.left_stride();
        let transposing_len = if self.multiplier.reads_transposed() { 0 } else { packed_len };
        let work_len = transposing_len.max(3 * self.steps * width);
        pool.share_out(blocks * panels.rows(), |claims| {
            Scratch::of_thread(|scratch| {
                let [space, work] = scratch.take([packed_len, work_len]);
                let mut claimed = claims.next();
                if let Some(first) = claimed.map(|task| task % panels.rows()) {
                    self.multiplier.fetch(panels.row_range(first..first + 1));
                }
                while let Some(block) = claimed.map(|task| task / panels.rows()) {
                    let packed = self.pack_left(left, rows_of(block), space, work);
                    let next_block = (block + 1 < blocks).then(|| self.block_of(left, rows_of(block + 1)));
                    while let Some(index) = claimed.filter(|task| task / panels.rows() == block) {
                        let panel = index % panels.rows();
                        let cols = piece(panel, width, out.cols());
                        let task = Task {
                            left: packed,
                            panel: panels.row(panel),
                            upcoming_panel: panels.row((panel + 1) % panels.rows()),
                            upcoming_left: next_block
                                .and_then(|next| fetched_with(panel, panels.rows(), next)),
                            sum: sum.part(rows_of(block), cols.clone()),
                        };
                        // SAFETY: each task has its own block and panel.
                        self.multiply_block(task, work, unsafe { out.claim(rows_of(block), cols) });
                        claimed = claims.next();
                    }
                }
            });
        });
    }

    /// `work` has room for the panel expanded, and for that widened.
    fn multiply_block(&self, task: Task, work: &mut [f32], mut out: GridMut) {
        let Task { left, mut panel, upcoming_panel, upcoming_left, sum } = task;
        let mut multiplier = self.multiplier;
        let width = multiplier.width();
        let height = multiplier.height();
        let (plain, wide) = work.split_at_mut(self.steps * width);
        if self.encoding == Encoding::Nf4 {
            match left {
                Factor::Plain(left) if multiplier.takes_nf4(out.rows(), out.cols()) => {
                    return multiplier.multiply_nf4(left, panel, sum, out, upcoming_panel);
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
        let height = if let Factor::Plain(_) = left { multiplier.even_height(out.rows()) } else { height };
        for rows in pieces(0..out.rows(), height) {
            let left = match left {
                Factor::Plain(grid) => Factor::Plain(grid.row_range(rows.clone())),
                Factor::Transposed(grid) => {
                    let steps = piece(rows.start / height, self.left_words(), usize::MAX);
                    Factor::Transposed(grid.part(steps, 0..rows.len()))
                }
            };
            if let Some(upcoming) = upcoming_left {
                multiplier.fetch(upcoming.row_range(share(upcoming.rows(), &rows, out.rows())));
            }
            let upcoming = &upcoming_panel[share(upcoming_panel.len(), &rows, out.rows())];
            let sum = sum.part(rows.clone(), cols.clone());
            multiplier.multiply_fetching(left, right, sum, out.part(rows, cols.clone()), upcoming);
        }
    }
}

/// The part of the `next` block that is fetched while one of the `panels` is multiplied.
fn fetched_with(panel: usize, panels: usize, next: Grid) -> Option<Grid> {
    let fetching = panels.min(FETCHING_PANELS);
    let turn = (panel + fetching).checked_sub(panels)?;
    Some(next.row_range(share(next.rows(), &(turn..turn + 1), fetching)))
}

/// What is to `0..len` as `part` is to `0..whole`.
fn share(len: usize, part: &Range<usize>, whole: usize) -> Range<usize> {
    len * part.start / whole..len * part.end / whole
}
