//! The launches of attention, over a tree and over the cache.

use cohort_ops::{Activations, Floats, PAGE_TOKENS, PagedCache, Precision, Qkv, Span, Tree};

use crate::compile::Module;
use crate::launch::Grid;
use crate::memory::{Region, int};
use crate::sequences::count_of;
use crate::{Cuda, ROW_MULTIPLE, SCRATCH_BYTES};

pub const LARGEST_HEAD: usize = 256;
/// Attention is compiled for these, and pads a head to the next.
pub const HEAD_SIZES: [usize; 3] = [64, 128, LARGEST_HEAD];
/// The most rows that a block owns.
pub const TILE: usize = 64;
/// Decoding cuts a sequence into a part for each this many tokens, and into at most so many parts.
const PART_TOKENS: usize = 128;
const MOST_PARTS: usize = 32;
/// `Query` in tree_attention.cu.
const QUERY_BYTES: usize = 8;

/// How the work on one of [`HEAD_SIZES`] is cut, so that a block needs at most the 99 KB of shared
/// memory that every GPU has.
#[derive(Clone, Copy)]
pub struct Tiling {
    head: usize,
    /// Of one row of a `Tile` in attention.cuh.
    row_bytes: usize,
    /// Rows that a block owns, 16 to a warp.
    tile: usize,
    /// Rows that pass through a block at a time.
    step: usize,
    backward_step: usize,
    /// Blocks that share a tile's gradients by the keys and by the values.
    key_blocks: usize,
    /// The most warps of decoding attention in a block, and on a multiprocessor. Each has a page or two of a part.
    block_warps: usize,
    most_warps: usize,
}

impl Tiling {
    pub fn of(head_dim: usize, precision: Precision) -> Self {
        let head =
            HEAD_SIZES.into_iter().find(|&size| size >= head_dim).expect("the plan refuses larger heads");
        let row_bytes = head * precision.bytes() + 16;
        let step = 64 / precision.bytes();
        let usual = Self {
            head,
            row_bytes,
            tile: TILE,
            step,
            backward_step: step,
            key_blocks: 1,
            block_warps: 4,
            most_warps: 16,
        };
        // One set of sums then takes half of a thread's registers.
        let wide = Self { backward_step: 16, key_blocks: 2, most_warps: 8, ..usual };
        match (head, precision) {
            (LARGEST_HEAD, Precision::Bf16) => wide,
            (LARGEST_HEAD, Precision::F32) => Self { tile: 16, block_warps: 2, ..wide },
            _ => usual,
        }
    }

    pub fn constants(self) -> [(&'static str, usize); 9] {
        [
            ("BACKWARD_STEP", self.backward_step),
            ("HEAD", self.head),
            ("KEY_BLOCKS", self.key_blocks),
            ("MOST_PARTS", MOST_PARTS),
            ("MOST_WARPS", self.most_warps),
            ("PAGE_TOKENS", PAGE_TOKENS),
            ("PART_TOKENS", PART_TOKENS),
            ("STEP", self.step),
            ("TILE", self.tile),
        ]
    }

    /// A block for each query head and each tile of the rows. It keeps one tile, and streams two pairs of steps.
    fn forward_grid(self, heads: usize, rows: usize) -> Grid {
        Grid {
            blocks: [heads, rows.div_ceil(self.tile), 1],
            threads: [self.tile / 16 * 32, 1],
            shared_bytes: (self.tile + 4 * self.step) * self.row_bytes,
        }
    }

    /// Each block keeps two tiles.
    fn backward_grid(self, heads: usize, rows: usize) -> Grid {
        let shared_bytes = (2 * self.tile + 4 * self.backward_step) * self.row_bytes;
        Grid { shared_bytes, ..self.forward_grid(heads, rows) }
    }
}

/// These three are laid out as their namesakes in the kernels.
#[derive(Clone, Copy)]
#[repr(C)]
struct KernelQkv {
    views: [Region; 3],
    head_dim: i32,
    group: i32,
    scale: f32,
    window: i32,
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
    window: i32,
}

impl Cuda {
    fn qkv(&self, qkv: Qkv) -> KernelQkv {
        let [k, v] = [qkv.k, qkv.v].map(|x| self.memory.sized(x, qkv.q.rows, qkv.k.cols));
        let views = [self.memory.region(qkv.q), k, v];
        let window = qkv.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX);
        KernelQkv { views, head_dim: int(qkv.head_dim), group: int(qkv.group()), scale: qkv.scale, window }
    }

    fn like_queries(&self, x: Activations, qkv: Qkv) -> Region {
        self.memory.sized(x, qkv.q.rows, qkv.q.cols)
    }

    pub(crate) fn attend_tree(&mut self, qkv: Qkv, tree: Tree, out: Activations, log_sums: Floats) {
        let rows = out.rows;
        let tiling = Tiling::of(qkv.head_dim, self.precision);
        let module = Module::Tree(tiling.head);
        let out = self.like_queries(out, qkv);
        let log_sums = self.memory.sized(log_sums, rows, qkv.heads());
        let inputs = self.qkv(qkv);
        let tree = self.tree(tree, rows);
        self.launch(
            module,
            "tree_attention",
            tiling.forward_grid(qkv.heads(), rows),
            &[&inputs, &tree, &out, &log_sums],
        );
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
        let tiling = Tiling::of(qkv.head_dim, self.precision);
        let module = Module::Tree(tiling.head);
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
        let grid = tiling.backward_grid(qkv.heads(), rows);
        let log_sums = self.memory.sized(log_sums, rows, qkv.heads());
        self.launch(
            module,
            "query_gradients",
            grid,
            &[&inputs, &tree, &out, &log_sums, &d_out, &d_q, &known],
        );
        for start in (0..rows).step_by(turn) {
            let len = turn.min(rows - start);
            let mut grid = tiling.backward_grid(qkv.heads(), len);
            grid.blocks[2] = tiling.key_blocks;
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
        let tiling = Tiling::of(qkv.head_dim, self.precision);
        let module = Module::Paged(tiling.head);
        let spans = count_of::<Span>(cache.spans);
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
            self.launch(
                module,
                "attend_spans",
                tiling.forward_grid(qkv.heads(), rows),
                &[&inputs, &cache, &out],
            );
        }
        self.attend_single_rows(qkv, cache, out);
    }

    /// Where the sequences are too few to fill the GPU, each long one is cut into parts, which blocks take side by
    /// side. A graph replays these launches for any lengths, so they depend only on the number of spans. The kernels
    /// see from a sequence's length how many of its parts are used.
    fn attend_single_rows(&mut self, qkv: Qkv, cache: KernelCache, out: Region) {
        let tiling = Tiling::of(qkv.head_dim, self.precision);
        let module = Module::Paged(tiling.head);
        let inputs = self.qkv(qkv);
        let spans = cache.span_count as usize;
        let multiprocessors = self.kernels.multiprocessors;
        let head_blocks = qkv.group().div_ceil(16);
        // The last spans may only pad the pass.
        let sequences = spans.saturating_sub(ROW_MULTIPLE - 1).max(1);
        let unsplit_blocks = sequences * qkv.kv_heads() * head_blocks;

        // `Part` in paged_attention.cu.
        let part_bytes = (tiling.head + 4) * size_of::<f32>();
        let fitting = SCRATCH_BYTES / (spans.max(1) * qkv.heads() * part_bytes);
        let filling = multiprocessors * tiling.most_warps / tiling.block_warps / unsplit_blocks;
        let most_parts = filling.min(fitting).clamp(1, MOST_PARTS);
        let parts = KernelParts {
            at: self.scratch,
            most: int(most_parts),
            heads: int(qkv.heads()),
            window: inputs.window,
        };

        // With very many sequences, each gets fewer warps, so that a multiprocessor holds more blocks.
        let warps =
            (tiling.most_warps / unsplit_blocks.div_ceil(multiprocessors)).clamp(2, tiling.block_warps);
        let grid = Grid {
            blocks: [qkv.kv_heads() * most_parts, spans, head_blocks],
            threads: [32 * warps, 1],
            shared_bytes: (16 + 32 * warps) * tiling.row_bytes,
        };
        self.launch(module, "attend_single", grid, &[&inputs, &cache, &parts, &out]);
        if most_parts > 1 {
            let grid = Grid { blocks: [qkv.heads(), spans, 1], threads: [tiling.head, 1], shared_bytes: 0 };
            self.launch(module, "join_parts", grid, &[&cache, &parts, &out]);
        }
    }
}
