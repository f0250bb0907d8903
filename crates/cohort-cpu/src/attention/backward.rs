//! The backward pass over the tree. One sweep is cut by queries and one by keys, so that every gradient has a
//! single writer and a fixed order. Both recompute the weights, which therefore take no memory.

use std::ops::Range;

use cohort_ops::Branch;

use super::tree::BranchTask;
use super::{Heads, gather, gather_transposed};
use crate::Workers;
use crate::grid::{Grid, GridMut, piece, pieces};
use crate::isa::vectorised;
use crate::math;
use crate::memory::{LINE, Scratch};
use crate::tile::{Factor, Sum};

/// Keys in a task of the second sweep, and the queries that they meet at once.
const TASK_KEYS: usize = 48;
const BLOCK_ROWS: usize = 48;

struct Backward<'a> {
    heads: Heads<'a>,
    positions: &'a [u32],
    d_out: Grid<'a>,
    /// `[rows, heads]`, like the next.
    log_sums: Grid<'a>,
    /// The weighted mean of a query's gradients by its weights, which is `out · d_out`.
    means: Grid<'a>,
}

impl Heads<'_> {
    pub fn over_tree_backward(
        &self,
        Workers { pool, scratch, .. }: &mut Workers,
        branches: &[Branch],
        [subtree_ends, positions]: [&[u32]; 2],
        [out, log_sums, d_out]: [Grid; 3],
        [d_q, d_k, d_v]: [GridMut; 3],
    ) {
        let rows = out.rows();
        let heads = self.shape.heads();
        let kv_heads = self.shape.kv_heads();
        let [means] = scratch.take([rows * heads]);
        pool.row_blocks([GridMut::new(means, heads)], BLOCK_ROWS, |block, [mut means]| {
            for (i, row) in block.enumerate() {
                for (head, mean) in means.row(i).iter_mut().enumerate() {
                    let [out, d_out] = [out, d_out].map(|x| &x.row(row)[self.columns(head)]);
                    *mean = vectorised!(self.isa, math::dot(out, d_out));
                }
            }
        });
        let backward = Backward { heads: *self, positions, d_out, log_sums, means: Grid::new(means, heads) };

        let tasks = self.branch_tasks(branches);
        pool.run(tasks.len(), |index| {
            let task = &tasks[index].task;
            // SAFETY: no two tasks have the same row and key head.
            let d_q = unsafe { d_q.claim(task.rows.clone(), self.group_columns(task.kv_head)) };
            Scratch::of_thread(|scratch| backward.by_queries(&tasks[index], scratch, d_q));
        });
        pool.run(rows.div_ceil(TASK_KEYS) * kv_heads, |index| {
            let keys = piece(index / kv_heads, TASK_KEYS, rows);
            let kv_head = index % kv_heads;
            // SAFETY: as above.
            let gradients = [&d_k, &d_v].map(|x| unsafe { x.claim(keys.clone(), self.columns(kv_head)) });
            let ends = &subtree_ends[keys.clone()];
            Scratch::of_thread(|scratch| backward.by_keys(keys, ends, kv_head, scratch, gradients));
        });
    }
}

impl Backward<'_> {
    fn by_queries(&self, branch: &BranchTask, scratch: &mut Scratch, mut d_q: GridMut) {
        let heads = &self.heads;
        let task = &branch.task;
        let width = branch.width();
        let group = heads.shape.group();
        let head_dim = heads.shape.head_dim;
        let ([stacked, block_scores], context_space) = (heads.block_space(task), head_dim * width);
        let [keys, keys_t, values_t, queries, d_out, d_queries, scores, d_scores] = scratch.take([
            context_space,
            context_space,
            context_space,
            stacked,
            stacked,
            stacked,
            block_scores,
            block_scores,
        ]);
        let [k, v] = [heads.k, heads.v].map(|x| x.columns(heads.columns(task.kv_head)));
        gather(k, branch.context(), GridMut::new(keys, head_dim));
        gather_transposed(k, branch.context(), keys_t, width);
        gather_transposed(v, branch.context(), values_t, width);

        for block in heads.blocks(task) {
            let queries = vectorised!(heads.isa, heads.stack(heads.q, &block, 1.0, queries));
            let d_out = vectorised!(heads.isa, heads.stack(self.d_out, &block, 1.0, d_out));
            let count = queries.rows();
            let first_key = heads.first_key(block.position);
            let context = first_key - branch.first_key..block.context() - branch.first_key;
            let padded = context.start..context.end.next_multiple_of(LINE);
            let transposed = [&*keys_t, &*values_t].map(|x| Grid::new(x, width).columns(padded.clone()));
            let [mut scores, mut d_scores] = self.recompute([queries, d_out], transposed, [scores, d_scores]);
            for query in 0..count {
                let token = query / group;
                let head = heads.group(task.kv_head).start + query % group;
                let position = block.position + token;
                let [first, last] =
                    [heads.shape.first_seen(position), position].map(|key| (key - first_key) as u32);
                let sees = |key: usize| (first <= key as u32) & (key as u32 <= last);
                let rows = [scores.row(query), d_scores.row(query)];
                vectorised!(heads.isa, self.softmax_backward(block.rows.start + token, head, rows, sees));
            }
            let d_scores = d_scores.as_grid().columns(0..context.len());
            let keys = Grid::new(keys, head_dim).row_range(context);
            let d_queries = &mut d_queries[..count * head_dim];
            heads.multiplier.multiply(
                Factor::Plain(d_scores),
                keys,
                Sum::Alone,
                GridMut::new(d_queries, head_dim),
            );
            for (row, gradient) in block.rows.zip(d_queries.chunks(group * head_dim)) {
                d_q.row(row - task.rows.start).copy_from_slice(gradient);
            }
        }
    }

    fn by_keys(
        &self,
        keys: Range<usize>,
        ends: &[u32],
        kv_head: usize,
        scratch: &mut Scratch,
        [mut d_k, mut d_v]: [GridMut; 2],
    ) {
        let heads = &self.heads;
        let transposed = heads.shape.head_dim * TASK_KEYS;
        let block = BLOCK_ROWS * TASK_KEYS;
        let [keys_t, values_t, scores, d_scores] = scratch.take([transposed, transposed, block, block]);
        gather_transposed(heads.k.columns(heads.columns(kv_head)), keys.clone(), keys_t, TASK_KEYS);
        gather_transposed(heads.v.columns(heads.columns(kv_head)), keys.clone(), values_t, TASK_KEYS);
        let transposed = [&*keys_t, &*values_t].map(|x| Grid::new(x, TASK_KEYS));

        // Key `j` is seen by the rows `starts[j]..ends[j]`, and a padding key by none.
        let starts: [u32; TASK_KEYS] = std::array::from_fn(|j| (keys.start + j) as u32);
        let ends: [u32; TASK_KEYS] = std::array::from_fn(|j| ends.get(j).copied().unwrap_or(0));
        let positions: [u32; TASK_KEYS] =
            std::array::from_fn(|j| self.positions[(keys.start + j).min(keys.end - 1)]);
        let latest = positions.into_iter().max().unwrap_or(0);
        let first_seen = |row: usize| heads.shape.first_seen(self.positions[row] as usize) as u32;
        let blocks = pieces(keys.start..ends.into_iter().max().unwrap_or(0) as usize, BLOCK_ROWS);
        let mut sum = Sum::Alone;
        for rows in blocks.filter(|rows| rows.clone().any(|row| first_seen(row) <= latest)) {
            for head in heads.group(kv_head) {
                let [queries, d_out] =
                    [heads.q, self.d_out].map(|x| x.part(rows.clone(), heads.columns(head)));
                let [mut scores, mut d_scores] =
                    self.recompute([queries, d_out], transposed, [scores, d_scores]);
                vectorised!(heads.isa, {
                    for (i, row) in rows.clone().enumerate() {
                        let first = first_seen(row);
                        let sees = |j: usize| {
                            (starts[j] <= row as u32) & ((row as u32) < ends[j]) & (first <= positions[j])
                        };
                        let scores = [&mut scores.row(i)[..TASK_KEYS], &mut d_scores.row(i)[..TASK_KEYS]];
                        self.softmax_backward(row, head, scores, sees);
                    }
                });
                for (left, right, out) in [(&scores, d_out, &mut d_v), (&d_scores, queries, &mut d_k)] {
                    let left = Factor::Transposed(left.as_grid().columns(0..keys.len()));
                    heads.multiplier.multiply(left, right, sum, out.reborrow());
                }
                sum = Sum::AddedToOutput;
            }
        }
    }

    /// `queries · keysᵀ` and `d_out · valuesᵀ`.
    fn recompute<'s>(
        &self,
        left: [Grid; 2],
        right: [Grid; 2],
        space: [&'s mut [f32]; 2],
    ) -> [GridMut<'s>; 2] {
        let rows = left[0].rows();
        let cols = right[0].cols();
        let mut products = space.map(|space| GridMut::new(&mut space[..rows * cols], cols));
        for (i, product) in products.iter_mut().enumerate() {
            self.heads.multiplier.multiply(Factor::Plain(left[i]), right[i], Sum::Alone, product.reborrow());
        }
        products
    }

    /// Turns one query's dot products into weights, and the gradients by the weights into those by the products.
    #[inline(always)]
    fn softmax_backward(
        &self,
        row: usize,
        head: usize,
        [scores, d_scores]: [&mut [f32]; 2],
        sees: impl Fn(usize) -> bool,
    ) {
        let scale = self.heads.shape.scale;
        let log_sum = self.log_sums.row(row)[head];
        let mean = self.means.row(row)[head];
        for (key, (score, d_score)) in scores.iter_mut().zip(d_scores).enumerate() {
            let weight = math::exp(*score * scale - log_sum);
            *score = if sees(key) { weight } else { 0.0 };
            *d_score = *score * (*d_score - mean) * scale;
        }
    }
}
