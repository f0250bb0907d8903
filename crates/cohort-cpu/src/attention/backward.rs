//! The backward pass over the tree. It has the forward pass's tasks, and computes the weights again, so that they take
//! no memory.
//!
//! Several tasks see the same key. Each sums its own share of that key's gradient, and the shares are added in the order
//! of the tasks, so the result does not depend on the threads.

use std::ops::Range;
use std::sync::Mutex;

use cohort_ops::Branch;

use super::context::RUN_TOKENS;
use super::tree::BranchTask;
use super::{Heads, Task};
use crate::grid::{Grid, GridMut};
use crate::isa::vectorised;
use crate::memory::{LINE, Scratch, odd_lines};
use crate::tile::softmax::{self, Recalled, Scores};
use crate::tile::{Factor, Sum};
use crate::{Workers, math};

/// Tasks run in waves. For each thread, a wave has two tasks, or as many as have shares of this many values.
const WAVE_SHARES: usize = 1 << 17;
/// Rows in a task that adds up shares.
const ADDED_ROWS: usize = 64;

pub struct Backward<'a> {
    pub heads: Heads<'a>,
    pub out: Grid<'a>,
    /// `[rows, heads]`.
    pub log_sums: Grid<'a>,
    pub d_out: Grid<'a>,
}

/// A block's rows of the queries or of `d_out`, with each head in a row of its own.
struct Stacked<'a> {
    as_left: Grid<'a>,
    as_steps: Grid<'a>,
}

struct Block<'a> {
    task: Task,
    queries: Stacked<'a>,
    d_out: Stacked<'a>,
    recalled: Vec<Recalled>,
    d_queries: GridMut<'a>,
}

/// A run of the context, in the forms that its products take.
struct Keys<'a> {
    positions: Range<usize>,
    transposed: Grid<'a>,
    values_transposed: Grid<'a>,
    as_steps: Grid<'a>,
    /// `[tokens, 2 * head_dim]`: the gradients of the keys, and of the values.
    share: GridMut<'a>,
}

impl Backward<'_> {
    /// Adds to `d_kv`.
    pub fn over_tree(
        &self,
        workers: &mut Workers,
        branches: &[Branch],
        d_q: GridMut,
        mut d_kv: [GridMut; 2],
    ) {
        let Workers { pool, scratch, .. } = workers;
        let heads = &self.heads;
        let share_width = 2 * heads.shape.head_dim;
        let share_len = |task: &BranchTask| task.context_len() * share_width;
        let tasks = heads.branch_tasks(branches);
        let mut rest = &tasks[..];
        while !rest.is_empty() {
            let mut total = 0;
            let fitting = rest.iter().map(share_len).take_while(|len| {
                total += len;
                total <= pool.threads() * WAVE_SHARES
            });
            let count = fitting.count().max(2 * pool.threads()).min(rest.len());
            let wave = rest.split_off(..count).expect("no more than are left");

            let [mut space] = scratch.take([wave.iter().map(share_len).sum()]);
            let share = |task| Mutex::new(space.split_off_mut(..share_len(task)).expect("sized above"));
            let shares = Vec::from_iter(wave.iter().map(share));
            pool.run(wave.len(), |index| {
                let task = &wave[index].task;
                // SAFETY: no two tasks have the same row and key head.
                let d_q = unsafe { d_q.claim(task.rows.clone(), heads.group_columns(task.kv_head)) };
                let mut share = shares[index].lock().expect("each has one task");
                Scratch::of_thread(|scratch| self.run(&wave[index], scratch, d_q, &mut share));
            });

            let shares =
                shares.into_iter().map(|share| Grid::new(share.into_inner().expect("as above"), share_width));
            let shares = Vec::from_iter(wave.iter().map(BranchTask::context).zip(shares));
            pool.row_blocks(d_kv.each_mut().map(GridMut::reborrow), ADDED_ROWS, |rows, mut d_kv| {
                for (task, (context, share)) in wave.iter().zip(&shares) {
                    vectorised!(
                        heads.isa,
                        self.add_share(task.task.kv_head, context, *share, rows.clone(), &mut d_kv)
                    );
                }
            });
        }
    }

    /// Adds what a task's `share` has for some `rows`, which are those of `d_kv`.
    #[inline(always)]
    fn add_share(
        &self,
        kv_head: usize,
        context: &[Range<usize>],
        share: Grid,
        rows: Range<usize>,
        d_kv: &mut [GridMut; 2],
    ) {
        let mut before = 0;
        for stretch in context {
            for row in stretch.start.max(rows.start)..stretch.end.min(rows.end) {
                let halves = share.row(before + row - stretch.start).chunks(self.heads.shape.head_dim);
                for (gradient, half) in d_kv.iter_mut().zip(halves) {
                    math::add(&mut gradient.row(row - rows.start)[self.heads.columns(kv_head)], half);
                }
            }
            before += stretch.len();
        }
    }

    fn run(&self, branch: &BranchTask, scratch: &mut Scratch, mut d_q: GridMut, share: &mut [f32]) {
        let heads = &self.heads;
        let task = &branch.task;
        let head_dim = heads.shape.head_dim;
        let block_queries = (heads.block_tokens() * heads.shape.group()).next_multiple_of(2);
        let stacked_len = (block_queries * head_dim).next_multiple_of(2 * LINE);
        let block_len = stacked_len + 4 * stacked_len / heads.word_values;
        let [run_len, work_len] = heads.run_space();
        let scores_len = block_queries * odd_lines(RUN_TOKENS);
        let all_blocks = block_len * heads.blocks(task).count();
        let [all_blocks, work, keys_t, values_t, key_steps, scores, d_scores, packed] = scratch.take([
            all_blocks,
            work_len.max(stacked_len),
            run_len,
            run_len,
            run_len,
            scores_len,
            scores_len,
            2 * scores_len,
        ]);
        let spaces = all_blocks.chunks_mut(block_len).map(|space| space.split_at_mut(stacked_len));
        let mut unprepared = heads.blocks(task).zip(spaces);
        let mut blocks = Vec::new();

        let [k, v] = [heads.k, heads.v].map(|x| x.columns(heads.columns(task.kv_head)));
        let context = Vec::from_iter(branch.context().into_iter().flatten());
        let shares = share.chunks_mut(RUN_TOKENS * 2 * head_dim);
        for (index, (rows, share)) in context.chunks(RUN_TOKENS).zip(shares).enumerate() {
            let first = branch.first_key + index * RUN_TOKENS;
            share.fill(0.0);
            let mut keys = Keys {
                positions: first..first + rows.len(),
                transposed: heads.gather_as_keys(k, rows, keys_t, work),
                values_transposed: heads.gather_as_keys(v, rows, values_t, work),
                as_steps: heads.gather_as_values(k, rows, key_steps, work),
                share: GridMut::new(share, 2 * head_dim),
            };
            // A block is prepared only as the first run meets it, so that the one before can fetch its rows.
            for (number, block) in heads.blocks(task).enumerate() {
                if let Some((task, (d_queries, factors))) = unprepared.next() {
                    blocks.push(self.block(task, d_queries, factors, work));
                }
                let own = block.rows.start - task.rows.start..block.rows.end - task.rows.start;
                let mut d_q = d_q.part(own, 0..d_q.cols());
                let is_last = keys.positions.end == task.context();
                let next_rows = block.rows.end..self.out.rows().min(block.rows.end + block.rows.len());
                let inputs = [heads.q, self.out, self.d_out]
                    .map(|x| x.part(next_rows.clone(), heads.group_columns(task.kv_head)));
                let upcoming = Vec::from_iter(
                    inputs.into_iter().filter(|_| index == 0).chain(is_last.then(|| d_q.as_grid())),
                );
                self.add_gradients(&mut blocks[number], &mut keys, &upcoming, [scores, d_scores, packed]);
                if is_last {
                    for (row, gradient) in blocks[number].d_queries.records().chunks(d_q.cols()).enumerate() {
                        d_q.row(row).copy_from_slice(gradient);
                    }
                }
            }
        }
    }

    /// `factors` has room for four stacks in words, and `work` for one in values.
    fn block<'s>(
        &self,
        task: Task,
        d_queries: &'s mut [f32],
        factors: &'s mut [f32],
        work: &mut [f32],
    ) -> Block<'s> {
        let heads = &self.heads;
        let head_dim = heads.shape.head_dim;
        let columns = heads.group_columns(task.kv_head);
        let len = task.rows.len() * columns.len();
        let mut stack = |x: Grid, space: &'s mut [f32]| {
            let (left, steps) = space.split_at_mut(space.len() / 2);
            for (to, row) in work.chunks_mut(columns.len()).zip(task.rows.clone()) {
                to.copy_from_slice(&x.row(row)[columns.clone()]);
            }
            let as_steps = heads.pack_steps(Grid::new(&work[..len], head_dim), steps);
            Stacked { as_left: heads.stack(x, &task, left), as_steps }
        };
        let (for_queries, for_d_out) = factors.split_at_mut(factors.len() / 2);
        let queries = stack(heads.q, for_queries);
        let d_out = stack(self.d_out, for_d_out);

        let mut recalled = Vec::with_capacity(len / head_dim);
        for row in task.rows.clone() {
            for head in heads.group(task.kv_head) {
                let [out, d_out] = [self.out, self.d_out].map(|x| &x.row(row)[heads.columns(head)]);
                recalled.push(Recalled {
                    log_sum: self.log_sums.row(row)[head],
                    mean: heads.multiplier.mean(out, d_out),
                });
            }
        }
        d_queries.fill(0.0);
        Block { task, queries, d_out, recalled, d_queries: GridMut::new(&mut d_queries[..len], head_dim) }
    }

    /// What one block and one run give each other.
    fn add_gradients(
        &self,
        block: &mut Block,
        keys: &mut Keys,
        upcoming: &[Grid],
        [scores, d_scores, packed]: [&mut [f32]; 3],
    ) {
        let heads = &self.heads;
        let multiplier = &heads.multiplier;
        let first = keys.positions.start.max(heads.first_key(block.task.position));
        let end = keys.positions.end.min(block.task.context());
        if end <= first {
            return;
        }
        let seen = first - keys.positions.start..end - keys.positions.start;
        let lines = seen.start..seen.end.next_multiple_of(LINE);
        let mut products = [scores, d_scores].map(|space| GridMut::new(space, odd_lines(lines.len())));
        let [mut scores, mut d_scores] =
            products.each_mut().map(|x| x.part(0..block.recalled.len(), 0..lines.len()));
        let queries = Factor::Plain(block.queries.as_left);
        let d_out = Factor::Plain(block.d_out.as_left);
        multiplier.multiply(queries, keys.transposed.columns(lines.clone()), Sum::Alone, scores.reborrow());
        multiplier.multiply(
            d_out,
            keys.values_transposed.columns(lines.clone()),
            Sum::Alone,
            d_scores.reborrow(),
        );
        let visible = heads.visible(block.task.position + 1..=block.task.context(), first, scores.cols());
        let stride = odd_lines(scores.cols());
        let (steps, rows) = packed.split_at_mut(packed.len() / 2);
        let (weight_steps, d_score_steps) = steps.split_at_mut(steps.len() / 2);
        multiplier.softmax_backward(softmax::Backward {
            scores: Scores {
                values: scores.reborrow(),
                scale: heads.shape.scale,
                visible: &visible,
                upcoming,
            },
            d_weights: d_scores.reborrow(),
            recalled: &block.recalled,
            weight_steps: GridMut::new(weight_steps, stride),
            d_score_steps: GridMut::new(d_score_steps, stride),
            d_score_rows: GridMut::new(rows, odd_lines(lines.len() / 2)),
        });
        let [weight_steps, d_score_steps, d_score_rows] = match heads.word_values {
            1 => [scores.as_grid(), d_scores.as_grid(), d_scores.as_grid()],
            _ => [
                Grid::new(weight_steps, stride),
                Grid::new(d_score_steps, stride),
                Grid::new(rows, odd_lines(lines.len() / 2)),
            ],
        };

        let key_steps = keys.as_steps.row_range(heads.words_of(seen.clone()));
        let left = Factor::Plain(d_score_rows.part(0..scores.rows(), 0..key_steps.rows()));
        multiplier.multiply(left, key_steps, Sum::AddedToOutput, block.d_queries.reborrow());
        for (half, (left, right)) in
            [(d_score_steps, &block.queries), (weight_steps, &block.d_out)].into_iter().enumerate()
        {
            let left = Factor::Transposed(left.part(0..right.as_steps.rows(), 0..seen.len()));
            multiplier.multiply(
                left,
                right.as_steps,
                Sum::AddedToOutput,
                keys.share.part(seen.clone(), heads.columns(half)),
            );
        }
    }
}
