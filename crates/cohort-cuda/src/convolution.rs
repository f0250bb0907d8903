//! The launches of a recurrent layer's convolution.

use cohort_ops::{Activations, Floats, Span, StateCache, Tree};

use crate::compile::Module::Convolution;
use crate::compile::{PACK, THREADS};
use crate::launch::Grid;
use crate::memory::{Region, int};
use crate::sequences::count_of;
use crate::{Cuda, SCRATCH_BYTES};

/// The columns of a block.
const BAND: usize = 32 * PACK;
/// Taps whose gradients a thread sums in its registers.
const TAPS_AT_ONCE: usize = 4;
pub const CONSTANTS: [(&str, usize); 2] = [("BAND", BAND), ("TAPS_AT_ONCE", TAPS_AT_ONCE)];

/// Each takes a row at a time.
const WARPS: usize = THREADS / 32;
/// The taps' gradient is first summed in at most this many parts, one to a warp.
const PARTIAL_SUMS: usize = 256;

/// At most `most_down` blocks share each band's rows.
fn band_grid(x: Activations, taps: Floats, most_down: usize) -> Grid {
    assert_eq!(taps.rows, x.cols, "each column has its taps");
    Grid {
        blocks: [x.cols.div_ceil(BAND), x.rows.div_ceil(WARPS).min(most_down), 1],
        threads: [THREADS, 1],
        shared_bytes: taps.cols * BAND * size_of::<f32>(),
    }
}

impl Cuda {
    /// Enough blocks to fill the GPU a few times. More would only load the taps more often.
    fn filling_grid(&self, x: Activations, taps: Floats) -> Grid {
        band_grid(x, taps, (32 * self.kernels.multiprocessors).div_ceil(x.cols.div_ceil(BAND)))
    }

    pub(crate) fn convolve_tree(&mut self, x: Activations, taps: Floats, tree: Tree, out: Activations) {
        let grid = self.filling_grid(x, taps);
        let tree = self.tree(tree, x.rows);
        let [x, out] = [x, out].map(|view| self.memory.sized(view, x.rows, x.cols));
        self.launch(Convolution, "convolve_tree", grid, &[&x, &self.memory.region(taps), &tree, &out]);
    }

    pub(crate) fn convolve_spans(
        &mut self,
        x: Activations,
        taps: Floats,
        cache: StateCache,
        out: Activations,
    ) {
        let grid = self.filling_grid(x, taps);
        let keeping_grid = Grid::of_packs(count_of::<Span>(cache.spans), x.cols);
        let kept = taps.cols - 1;
        let cache = self.state_cache(cache, kept * x.cols);
        let [x, out] = [x, out].map(|view| self.memory.sized(view, x.rows, x.cols));
        self.launch(Convolution, "convolve_spans", grid, &[&x, &self.memory.region(taps), &cache, &out]);
        self.launch(Convolution, "keep_last_rows", keeping_grid, &[&x, &int(kept), &cache]);
    }

    pub(crate) fn add_tap_gradients(
        &mut self,
        x: Activations,
        taps: Floats,
        tree: Tree,
        d_out: Activations,
        d_taps: Floats,
    ) {
        let parts = PARTIAL_SUMS.min(SCRATCH_BYTES / size_of::<f32>() / taps.len());
        assert!(parts >= WARPS, "the scratch holds a block's sums");
        let mut grid = band_grid(x, taps, parts / WARPS);
        grid.blocks[2] = taps.cols.div_ceil(TAPS_AT_ONCE);
        let sums = Region::dense(self.scratch, grid.blocks[1] * WARPS, taps.len());
        let tree = self.tree(tree, x.rows);
        let [x, d_out] = [x, d_out].map(|view| self.memory.sized(view, x.rows, x.cols));
        self.launch(Convolution, "tap_sums", grid, &[&x, &self.memory.region(taps), &tree, &d_out, &sums]);
        self.add_rows(sums, d_taps);
    }

    /// Spoils `d_out`.
    pub(crate) fn convolve_tree_backward(
        &mut self,
        x: Activations,
        taps: Floats,
        tree: Tree,
        d_out: Activations,
        d_x: Activations,
    ) {
        let grid = self.filling_grid(x, taps);
        let tree = self.tree(tree, x.rows);
        let taps = self.memory.region(taps);
        let [x, d_out, d_x] = [x, d_out, d_x].map(|view| self.memory.sized(view, x.rows, x.cols));
        self.launch(Convolution, "filter_slopes", grid, &[&x, &taps, &tree, &d_out]);
        self.launch(Convolution, "collect_slopes", grid, &[&d_out, &taps, &tree, &d_x]);
    }
}
