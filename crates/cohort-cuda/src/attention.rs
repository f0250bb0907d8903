//! The launches of attention, over a tree and over the cache.

use cohort_ops::{Activations, Branch, Floats, PAGE_TOKENS, PagedCache, Qkv, Span, Tree};

use crate::compile::{HEAD_SIZES, MOST_PARTS, MOST_WARPS, Module, TILE, step};
use crate::launch::Grid;
use crate::memory::{Region, int};
use crate::{Cuda, ROW_MULTIPLE, SCRATCH_BYTES};

/// `Query` in tree_attention.cu.
const QUERY_BYTES: usize = 8;
/// The most in a block of decoding attention. Each has a page or two of a part.
const BLOCK_WARPS: usize = 4;

/// These four are laid out as their namesakes in the kernels.
#[derive(Clone, Copy)]
#[repr(C)]
struct KernelQkv {
    views: [Region; 3],
    head_dim: i32,
    group: i32,
    scale: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct KernelTree {
    branches: u64,
    ends: u64,
    branch_count: i32,
    rows: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct KernelCache {
    pages: Region,
    spans: u64,
    tables: u64,
    span_count: i32,
    head_dim: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct KernelParts {
    at: u64,
    most: i32,
    heads: i32,
}

fn padded(qkv: Qkv) -> usize {
    HEAD_SIZES.into_iter().find(|&size| size >= qkv.head_dim).expect("the plan refuses larger heads")
}

impl Cuda {
    fn qkv(&self, qkv: Qkv) -> KernelQkv {
        let [k, v] = [qkv.k, qkv.v].map(|x| self.memory.sized(x, qkv.q.rows, qkv.k.cols));
        let views = [self.memory.region(qkv.q), k, v];
        KernelQkv { views, head_dim: int(qkv.head_dim), group: int(qkv.group()), scale: qkv.scale }
    }

    fn tree(&self, tree: Tree, rows: usize) -> KernelTree {
        KernelTree {
            branches: self.memory.address(tree.branches),
            ends: self.memory.array(tree.subtree_ends, rows),
            branch_count: int(tree.branches.len() * size_of::<u32>() / size_of::<Branch>()),
            rows: int(rows),
        }
    }

    fn like_queries(&self, x: Activations, qkv: Qkv) -> Region {
        self.memory.sized(x, qkv.q.rows, qkv.q.cols)
    }

    /// Of one row of a `Tile` in tiles.cuh.
    fn row_bytes(&self, qkv: Qkv) -> usize {
        padded(qkv) * self.precision.bytes() + 16
    }

    /// A block for each query head and each [`TILE`] of the rows, which keeps `own` tiles and streams two more.
    fn tiled(&self, qkv: Qkv, rows: usize, own: usize) -> Grid {
        Grid {
            blocks: [qkv.heads(), rows.div_ceil(TILE), 1],
            threads: [TILE / 16 * 32, 1],
            shared_bytes: (own * TILE + 4 * step(self.precision)) * self.row_bytes(qkv),
        }
    }

    pub(crate) fn attend_tree(&mut self, qkv: Qkv, tree: Tree, out: Activations, log_sums: Floats) {
        let rows = out.rows;
        let module = Module::Tree(padded(qkv));
        let out = self.like_queries(out, qkv);
        let log_sums = self.memory.sized(log_sums, rows, qkv.heads());
        let inputs = self.qkv(qkv);
        let tree = self.tree(tree, rows);
        self.launch(module, "tree_attention", self.tiled(qkv, rows, 1), &[&inputs, &tree, &out, &log_sums]);
    }

    pub(crate) fn attend_tree_backward(
        &mut self,
        qkv: Qkv,
        tree: Tree,
        [out, d_out]: [Activations; 2],
        log_sums: Floats,
        d_qkv: Qkv,
    ) {
        let rows = out.rows;
        let module = Module::Tree(padded(qkv));
        // The scratch holds what is known of each query, and then each query head's shares for as many rows as fit.
        let known_bytes = (rows * qkv.heads() * QUERY_BYTES).next_multiple_of(256);
        let share_bytes = 2 * qkv.q.cols * self.precision.bytes();
        let turn =
            (SCRATCH_BYTES.saturating_sub(known_bytes) / share_bytes / TILE * TILE).min(self.turn_rows);
        if turn == 0 {
            return self
                .stream
                .refuse(format!("a row of {rows} tokens is too long to train on a GPU; shorten it"));
        }
        let [out, d_out, d_q] = [out, d_out, d_qkv.q].map(|x| self.like_queries(x, qkv));
        let inputs = self.qkv(qkv);
        let tree = self.tree(tree, rows);
        let known = self.scratch;
        let grid = self.tiled(qkv, rows, 2);
        let log_sums = self.memory.sized(log_sums, rows, qkv.heads());
        self.launch(
            module,
            "query_gradients",
            grid,
            &[&inputs, &tree, &out, &log_sums, &d_out, &d_q, &known],
        );
        for start in (0..rows).step_by(turn) {
            let len = turn.min(rows - start);
            let grid = self.tiled(qkv, len, 2);
            let shares = Region::dense(known + known_bytes as u64, len, 2 * qkv.q.cols);
            self.launch(
                module,
                "key_gradients",
                grid,
                &[&inputs, &tree, &d_out, &known, &int(start), &shares],
            );
            let [d_k, d_v] =
                [d_qkv.k, d_qkv.v].map(|x| self.memory.sized(x.rows(start..start + len), len, qkv.k.cols));
            let grid = Grid::of_packs(len * 2 * qkv.kv_heads(), qkv.head_dim);
            self.launch(module, "add_shares", grid, &[&shares, &inputs.head_dim, &d_k, &d_v]);
        }
    }

    pub(crate) fn attend_cache(&mut self, qkv: Qkv, cache: PagedCache, out: Activations) {
        let rows = out.rows;
        let module = Module::Paged(padded(qkv));
        let spans = cache.spans.len() * size_of::<u32>() / size_of::<Span>();
        let inputs = self.qkv(qkv);
        let out = self.like_queries(out, qkv);
        let cache = KernelCache {
            pages: self.memory.sized(cache.pages, cache.pages.rows, 2 * PAGE_TOKENS * qkv.k.cols),
            spans: self.memory.address(cache.spans),
            tables: self.memory.address(cache.tables),
            span_count: int(spans),
            head_dim: inputs.head_dim,
        };
        self.launch(
            module,
            "store_keys",
            Grid::of_packs(rows * 2 * qkv.kv_heads(), qkv.head_dim),
            &[&inputs, &cache],
        );
        if rows > spans {
            self.launch(module, "attend_spans", self.tiled(qkv, rows, 1), &[&inputs, &cache, &out]);
        }
        self.attend_single_rows(qkv, cache, out);
    }

    /// Where the sequences are too few to fill the GPU, each long one is cut into parts, which blocks take side by
    /// side. A graph replays these launches for any lengths, so they depend only on the number of spans. The kernels
    /// see from a sequence's length how many of its parts are used.
    fn attend_single_rows(&mut self, qkv: Qkv, cache: KernelCache, out: Region) {
        let module = Module::Paged(padded(qkv));
        let inputs = self.qkv(qkv);
        let spans = cache.span_count as usize;
        let multiprocessors = self.kernels.multiprocessors;
        let head_blocks = qkv.group().div_ceil(16);
        // The last spans may only pad the pass.
        let sequences = spans.saturating_sub(ROW_MULTIPLE - 1).max(1);
        let unsplit_blocks = sequences * qkv.kv_heads() * head_blocks;

        // `Part` in paged_attention.cu.
        let part_bytes = (padded(qkv) + 4) * size_of::<f32>();
        let fitting = SCRATCH_BYTES / (spans.max(1) * qkv.heads() * part_bytes);
        let filling = multiprocessors * MOST_WARPS / BLOCK_WARPS / unsplit_blocks;
        let most_parts = filling.min(fitting).clamp(1, MOST_PARTS);
        let parts = KernelParts { at: self.scratch, most: int(most_parts), heads: int(qkv.heads()) };

        // With very many sequences, each gets fewer warps, so that a multiprocessor holds more blocks.
        let warps = (MOST_WARPS / unsplit_blocks.div_ceil(multiprocessors)).clamp(2, BLOCK_WARPS);
        let grid = Grid {
            blocks: [qkv.kv_heads() * most_parts, spans, head_blocks],
            threads: [32 * warps, 1],
            shared_bytes: (16 + 32 * warps) * self.row_bytes(qkv),
        };
        self.launch(module, "attend_single", grid, &[&inputs, &cache, &parts, &out]);
        if most_parts > 1 {
            let grid = Grid { blocks: [qkv.heads(), spans, 1], threads: [padded(qkv), 1], shared_bytes: 0 };
            self.launch(module, "join_parts", grid, &[&cache, &parts, &out]);
        }
    }
}
