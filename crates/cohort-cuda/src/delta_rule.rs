//! The launches of the gated delta rule. Over a tree, the heads take turns in the scratch.

use cohort_ops::{Activations, Backend, Branch, Delta, Span, StateCache, Tree};

use crate::compile::Module::DeltaRule;
use crate::compile::{MOST_THREADS, PACK, THREADS};
use crate::launch::{Argument, Grid};
use crate::memory::{Region, int};
use crate::sequences::{KernelTree, count_of};
use crate::{Cuda, SCRATCH_BYTES};

/// The most rows of a state, and the most columns.
pub const LINE: usize = 128;
/// The columns or rows of a state that a block has, 16 to a warp.
const STRIP: usize = 64;
const SCAN_THREADS: usize = STRIP / 16 * 32;
const STAGED_ROWS: usize = 16;
/// The sizes of `Stage`, `Kin` and `Terms` in the kernels.
const STAGE_BYTES: usize = STAGED_ROWS * (3 * LINE + 4 * STRIP + 3) * size_of::<f32>();
const KIN_BYTES: usize = 4 * size_of::<i32>();
const TERMS_BYTES: usize = 2 * size_of::<f32>();
/// Of the scratch, for the states at which the gradient by the decay is taken exactly. The closer they lie, the less
/// rounding adds up between them.
const ANCHOR_BYTES: usize = 16 << 20;
pub const CONSTANTS: [(&str, usize); 5] = [
    ("KIN_BYTES", KIN_BYTES),
    ("LINE", LINE),
    ("STAGED_ROWS", STAGED_ROWS),
    ("STAGE_BYTES", STAGE_BYTES),
    ("STRIP", STRIP),
];

/// These three are laid out as their namesakes in the kernels.
#[derive(Clone, Copy)]
#[repr(C)]
struct KernelDelta {
    views: [Region; 5],
    decay: u64,
    key_dim: i32,
    value_dim: i32,
    group: i32,
    unit_eps: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Walk {
    tree: KernelTree,
    order: u64,
    kin: u64,
    signals: u64,
    states: u64,
    state_floats: i32,
    first_head: i32,
    head_step: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Notes {
    values: Region,
    terms: u64,
    running_sums: u64,
    anchor_states: Region,
    anchor_slopes: Region,
    tokens: i32,
    interval: i32,
}

/// Hands out the scratch from its start.
struct Room {
    start: u64,
    used: usize,
}

impl Room {
    fn take(&mut self, bytes: usize) -> u64 {
        let at = self.start + self.used as u64;
        self.used += bytes.next_multiple_of(256);
        at
    }

    fn floats(&mut self, rows: usize, cols: usize) -> Region {
        Region::dense(self.take(rows * cols * size_of::<f32>()), rows, cols)
    }
}

/// What lies in the scratch during turns of up to `heads` heads.
#[derive(Clone, Copy)]
struct Plan {
    walk: Walk,
    notes: Notes,
    branches: usize,
    heads: usize,
    bytes: usize,
}

/// A block for each strip of a state's `lines`, each head, and each branch or span.
fn scan_grid(lines: usize, heads: usize, runs: usize) -> Grid {
    Grid {
        blocks: [lines.div_ceil(STRIP), heads, runs],
        threads: [SCAN_THREADS, 1],
        shared_bytes: STAGE_BYTES,
    }
}

impl Cuda {
    /// `delta` must have the shapes of `like`.
    fn delta(&self, delta: Delta, like: Delta) -> KernelDelta {
        assert!(like.key_dim.max(like.value_dim()) <= LINE, "the plan refuses larger heads");
        assert_eq!(like.group() * like.key_heads(), like.value_heads(), "key heads have equal groups");
        let sized = |view, cols| self.memory.sized(view, like.v.rows, cols);
        let [q, k] = [delta.q, delta.k].map(|view| sized(view, like.k.cols));
        let [a, b] = [delta.a, delta.b].map(|view| sized(view, like.value_heads()));
        KernelDelta {
            views: [q, k, sized(delta.v, like.v.cols), a, b],
            decay: self.memory.array(delta.decay, 2 * like.value_heads()),
            key_dim: int(like.key_dim),
            value_dim: int(like.value_dim()),
            group: int(like.group()),
            unit_eps: Delta::UNIT_EPS,
        }
    }

    /// With notes on `tokens` rows, which the forward pass does not need.
    fn lay_out(&self, delta: Delta, tree: Tree, tokens: usize, heads: usize) -> Plan {
        let branches = count_of::<Branch>(tree.branches);
        // Its lines may be its columns or its rows, and are kept whole.
        let state_floats = delta.key_dim.max(delta.value_dim()).next_multiple_of(16) * LINE;
        let width = delta.value_dim().next_multiple_of(PACK);
        let mut room = Room { start: self.scratch, used: 0 };
        let walk = Walk {
            tree: self.tree(tree, delta.v.rows),
            order: room.take(branches * size_of::<i32>()),
            kin: room.take(branches * KIN_BYTES),
            signals: room.take((1 + branches * heads * LINE / STRIP) * size_of::<i32>()),
            states: room.take(branches * heads * state_floats * size_of::<f32>()),
            state_floats: int(state_floats),
            first_head: 0,
            head_step: 1,
        };
        let most_anchors = (ANCHOR_BYTES / size_of::<f32>() / (heads * state_floats)).max(1);
        let interval = tokens.div_ceil(most_anchors).max(1).next_multiple_of(STAGED_ROWS);
        let anchors = heads * tokens.div_ceil(interval);
        let notes = Notes {
            values: room.floats(heads * tokens, width),
            terms: room.take(heads * tokens * LINE / STRIP * TERMS_BYTES),
            running_sums: room.take(heads * (tokens + 1) * size_of::<f64>()),
            anchor_states: room.floats(anchors, state_floats),
            anchor_slopes: room.floats(anchors, LINE / 16),
            tokens: int(tokens),
            interval: int(interval),
        };
        Plan { walk, notes, branches, heads, bytes: room.used }
    }

    /// Shares `heads` evenly among the fewest turns that fit, and finds each branch's kin.
    fn plan_turns(&mut self, delta: Delta, tree: Tree, tokens: usize, heads: usize) -> Option<Plan> {
        let mut plans = (1..=heads).map(|turns| self.lay_out(delta, tree, tokens, heads.div_ceil(turns)));
        let Some(plan) = plans.find(|plan| plan.bytes <= SCRATCH_BYTES && plan.heads <= self.turn_heads)
        else {
            self.stream.refuse(format!(
                "a micro-batch of {} tokens in {} branches is too large for recurrent layers on a GPU; use shorter rows, \
                 or fewer in a step",
                delta.v.rows,
                count_of::<Branch>(tree.branches)
            ));
            return None;
        };
        self.launch(
            DeltaRule,
            "plan_walk",
            Grid::of(plan.branches.div_ceil(THREADS), THREADS),
            &[&plan.walk],
        );
        Some(plan)
    }

    /// Launches a kernel that takes `walk`, once its tickets and flags are zeros.
    fn start_walk(&mut self, kernel: &'static str, grid: Grid, walk: Walk, arguments: &[&dyn Argument]) {
        let bytes = (1 + grid.blocks.iter().product::<usize>()) * size_of::<i32>();
        // SAFETY: the plan has room for the count of tickets, and for a flag for each block.
        unsafe { self.stream.clear(walk.signals, 1, bytes, bytes) };
        self.launch(DeltaRule, kernel, grid, arguments);
    }

    pub(crate) fn scan_spans(&mut self, delta: Delta, cache: StateCache, out: Activations) {
        let grid = scan_grid(delta.value_dim(), delta.value_heads(), count_of::<Span>(cache.spans));
        let floats = Delta::state_floats(delta.value_heads(), delta.key_dim, delta.value_dim());
        let cache = self.state_cache(cache, floats);
        let out = self.memory.sized(out, delta.v.rows, delta.v.cols);
        self.launch(DeltaRule, "delta_spans", grid, &[&self.delta(delta, delta), &cache, &out]);
    }

    pub(crate) fn scan_tree(&mut self, delta: Delta, tree: Tree, out: Activations) {
        let inputs = self.delta(delta, delta);
        let out = self.memory.sized(out, delta.v.rows, delta.v.cols);
        let Some(plan) = self.plan_turns(delta, tree, 0, delta.value_heads()) else { return };
        for first in (0..delta.value_heads()).step_by(plan.heads) {
            let grid =
                scan_grid(delta.value_dim(), plan.heads.min(delta.value_heads() - first), plan.branches);
            let walk = Walk { first_head: int(first), ..plan.walk };
            self.start_walk("delta_tree", grid, walk, &[&inputs, &walk, &out]);
        }
    }

    /// No two heads of a turn share a key head, so each can add to the gradients by its queries and keys.
    pub(crate) fn scan_tree_backward(
        &mut self,
        delta: Delta,
        tree: Tree,
        d_out: Activations,
        d_delta: Delta,
    ) {
        let rows = delta.v.rows;
        let inputs = self.delta(delta, delta);
        let gradients = self.delta(d_delta, delta);
        let [d_out, d_v] = [d_out, d_delta.v].map(|view| self.memory.sized(view, rows, delta.v.cols));
        let Some(plan) = self.plan_turns(delta, tree, rows, delta.key_heads()) else { return };
        let notes = plan.notes;
        self.clear(d_delta.q);
        self.clear(d_delta.k);
        for first in (0..delta.key_heads()).step_by(plan.heads) {
            let heads = plan.heads.min(delta.key_heads() - first);
            let of_columns = scan_grid(delta.value_dim(), heads, plan.branches);
            let of_rows = scan_grid(delta.key_dim, heads, plan.branches);
            let of_gates = Grid::of(heads, rows.next_multiple_of(32).min(MOST_THREADS));
            for member in 0..delta.group() {
                let first_head = int(first * delta.group() + member);
                let walk = Walk { first_head, head_step: inputs.group, ..plan.walk };
                self.start_walk("recall_values", of_columns, walk, &[&inputs, &walk, &d_out, &notes]);
                self.start_walk("value_gradients", of_columns, walk, &[&inputs, &walk, &d_out, &notes, &d_v]);
                for kernel in ["reading_gradients", "writing_gradients"] {
                    self.start_walk(kernel, of_rows, walk, &[&inputs, &walk, &d_out, &notes, &gradients]);
                }
                self.launch(DeltaRule, "gate_gradients", of_gates, &[&inputs, &walk, &notes, &gradients]);
            }
        }
        let blocks = [rows.div_ceil(STAGED_ROWS), delta.key_heads(), 2];
        let grid = Grid { blocks, threads: [SCAN_THREADS, 1], shared_bytes: 0 };
        self.launch(DeltaRule, "unit_gradients", grid, &[&inputs, &gradients]);
    }
}
