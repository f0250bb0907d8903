//! The launches of a mixture of experts. A graph replays them for any routing, so they depend only on shapes.

use cohort_ops::{Activations, Floats, MOST_CHOICES, MOST_EXPERTS, Matrix, Precision, Routing, Start, Words};

use crate::backend::rows_of;
use crate::compile::{MOST_THREADS, Module, THREADS};
use crate::launch::Grid;
use crate::memory::{Region, int};
use crate::{Cuda, SCRATCH_BYTES};

/// `Choice` in routing.cu.
const CHOICE_BYTES: usize = 8;
const PRODUCT_THREADS: usize = 128;
/// Slabs of a product's factors in shared memory: one in use, and the others on their way.
const STAGES: usize = 4;

/// The part of an expert's product that one block computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductTile {
    rows: usize,
    cols: usize,
    /// Of the terms of one sum in a slab.
    depth_bytes: usize,
}

impl ProductTile {
    /// For products that are bound by arithmetic.
    const LARGE: Self = Self { rows: 128, cols: 128, depth_bytes: 64 };
    /// For those that are bound by reading one factor: the weights in decoding, or the rows under an adapter.
    const SMALL: Self = Self { rows: 32, cols: 64, depth_bytes: 128 };
    pub const ALL: [Self; 2] = [Self::LARGE, Self::SMALL];

    /// For a result of about this shape from each expert.
    fn of(rows: usize, cols: usize) -> Self {
        if rows.min(cols) > 48 { Self::LARGE } else { Self::SMALL }
    }

    /// A slab may lie either way round, and each of its rows has 16 bytes of padding.
    fn shared_bytes(self, precision: Precision) -> usize {
        let slab =
            |size: usize| size * self.depth_bytes + 16 * size.max(self.depth_bytes / precision.bytes());
        STAGES * (slab(self.rows) + slab(self.cols))
    }

    pub fn constants(self, precision: Precision) -> [(&'static str, usize); 6] {
        [
            ("DEPTH", self.depth_bytes / precision.bytes()),
            ("PRODUCT_THREADS", PRODUCT_THREADS),
            ("SHARED_BYTES", self.shared_bytes(precision)),
            ("STAGES", STAGES),
            ("TILE_COLS", self.cols),
            ("TILE_ROWS", self.rows),
        ]
    }

    fn grid(self, blocks: [usize; 3], precision: Precision) -> Grid {
        Grid { blocks, threads: [PRODUCT_THREADS, 1], shared_bytes: self.shared_bytes(precision) }
    }
}

/// These two are laid out as their namesakes in the kernels.
#[derive(Clone, Copy)]
#[repr(C)]
struct KernelRouting {
    choices: Region,
    starts: u64,
    orders: [u64; 3],
    keeps_choices: i32,
    renormalises: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct KernelGroups {
    starts: u64,
    experts: i32,
}

/// A warp for each token.
fn token_grid(logits: Activations) -> Grid {
    Grid::of(logits.rows.div_ceil(THREADS / 32), THREADS)
}

impl Cuda {
    fn routing(&self, logits: Activations, routing: Routing) -> KernelRouting {
        let Routing { choices, groups, .. } = routing;
        assert!(logits.cols <= MOST_EXPERTS && choices.cols <= MOST_CHOICES.min(logits.cols));
        let orders = [groups.row_of_choice, groups.choice_of_row, groups.token_of_row];
        KernelRouting {
            choices: self.memory.sized(choices, logits.rows, choices.cols),
            starts: self.memory.array(groups.starts, logits.cols + 1),
            orders: orders.map(|order| self.memory.array(order, choices.len())),
            keeps_choices: routing.keeps_choices.into(),
            renormalises: routing.renormalises.into(),
        }
    }

    fn groups(&self, starts: Words, experts: usize) -> KernelGroups {
        KernelGroups { starts: self.memory.array(starts, experts + 1), experts: int(experts) }
    }

    pub(crate) fn choose_and_group(&mut self, logits: Activations, routing: Routing, weights: Activations) {
        let rows = routing.choices.len();
        assert!(rows * CHOICE_BYTES <= SCRATCH_BYTES);
        let list = self.scratch;
        let routing = self.routing(logits, routing);
        self.launch(
            Module::Routing,
            "choose_experts",
            token_grid(logits),
            &[&self.memory.region(logits), &routing, &list],
        );
        let grid = Grid::of(logits.cols, (rows / 8).next_multiple_of(32).clamp(32, MOST_THREADS));
        self.launch(
            Module::Routing,
            "group_choices",
            grid,
            &[&list, &routing, &self.memory.sized(weights, rows, 1)],
        );
    }

    pub(crate) fn router_gradients(
        &mut self,
        logits: Activations,
        routing: Routing,
        d_weights: Activations,
        d_logits: Activations,
    ) {
        let grid = token_grid(logits);
        let d_weights = self.memory.sized(d_weights, routing.choices.len(), 1);
        let routing = self.routing(logits, routing);
        let [logits, d_logits] =
            [logits, d_logits].map(|view| self.memory.sized(view, logits.rows, logits.cols));
        self.launch(Module::Routing, "route_backward", grid, &[&logits, &routing, &d_weights, &d_logits]);
    }

    pub(crate) fn join_choices(
        &mut self,
        x: Activations,
        row_of_choice: Words,
        start: Start,
        out: Activations,
    ) {
        let start = match start {
            Start::Zero => Region::dense(0, 0, 0),
            Start::Residual(residual) => self.memory.sized(residual, out.rows, out.cols),
            Start::Output => self.memory.region(out),
            Start::Bias(_) => panic!("a sum of choices has no bias"),
        };
        let grid = Grid::of_packs(out.rows, out.cols);
        let rows = self.memory.array(row_of_choice, x.rows);
        let x = self.memory.sized(x, x.rows, out.cols);
        self.launch(Module::Routing, "sum_choices", grid, &[&x, &rows, &start, &self.memory.region(out)]);
    }

    /// `kernel` multiplies each expert's rows by its matrix, or by the transpose of that.
    pub(crate) fn project_groups(
        &mut self,
        kernel: &'static str,
        x: Activations,
        weight: Matrix,
        starts: Words,
        start: Start,
        out: Activations,
    ) {
        assert!(matches!(start, Start::Zero | Start::Output), "experts add only to their output");
        let adds = i32::from(matches!(start, Start::Output));
        let tile = ProductTile::of(out.rows / weight.experts, out.cols);
        // As many tiles of rows as `RowTile` can name.
        let blocks = [out.cols.div_ceil(tile.cols), out.rows / tile.rows + weight.experts, 1];
        let groups = self.groups(starts, weight.experts);
        let [x, out] = [x, out].map(|view| self.memory.sized(view, out.rows, view.cols));
        let weight = self.memory.region(rows_of(weight));
        let grid = tile.grid(blocks, self.precision);
        self.launch(Module::Experts(tile), kernel, grid, &[&x, &weight, &groups, &adds, &out]);
    }

    pub(crate) fn add_expert_gradients(
        &mut self,
        x: Activations,
        starts: Words,
        d_out: Activations,
        d_weight: Floats,
    ) {
        let experts = starts.len() - 1;
        let tile = ProductTile::of(d_out.cols, x.cols);
        let grid =
            tile.grid([x.cols.div_ceil(tile.cols), d_out.cols.div_ceil(tile.rows), experts], self.precision);
        let groups = self.groups(starts, experts);
        let d_weight = self.memory.sized(d_weight, experts * d_out.cols, x.cols);
        let [x, d_out] = [x, d_out].map(|view| self.memory.sized(view, x.rows, view.cols));
        self.launch(
            Module::Experts(tile),
            "expert_weight_gradients",
            grid,
            &[&x, &groups, &d_out, &d_weight],
        );
    }
}
