//! Attention, in f32. The sampler and the trainer differ only in where their keys and values lie: both end in
//! [`Heads::attend_block`], whose result for a token depends on nothing but that token's context.

mod backward;
mod paged;
mod tree;

use std::ops::Range;

use cohort_ops::Qkv;

use crate::grid::{Grid, GridMut, pieces};
use crate::isa::{Isa, vectorised};
use crate::math;
use crate::memory::LINE;
use crate::tile::{Factor, Multiplier, Sum};

/// Queries, over all the heads of a group, that are scored together.
const BLOCK_QUERIES: usize = 24;

/// The inputs of one attention operation.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    q: Grid<'a>,
    k: Grid<'a>,
    v: Grid<'a>,
    shape: Qkv,
    multiplier: Multiplier,
    isa: Isa,
}

/// Consecutive tokens of one sequence, for one key head and its group of query heads.
#[derive(Clone)]
struct Task {
    rows: Range<usize>,
    /// How many tokens come before the first.
    position: usize,
    kv_head: usize,
}

/// Consecutive tokens of a context: keys `[head_dim, tokens]` and values `[tokens, head_dim]`.
/// The keys' columns come in whole lines; those past the context may hold anything.
#[derive(Clone, Copy)]
struct Run<'a> {
    keys: Grid<'a>,
    values: Grid<'a>,
}

/// Some of a block's queries, and the stretch of their context that the same runs hold.
struct Strand<'a> {
    /// Counted in tokens of the block.
    rows: Range<usize>,
    context: Range<usize>,
    runs: &'a [Run<'a>],
}

impl<'a> Strand<'a> {
    /// Each run that holds some of the `wanted` tokens, with those, and without any tokens before them.
    fn spans(&self, wanted: Range<usize>) -> impl Iterator<Item = (Range<usize>, Run<'a>)> {
        let held = pieces(self.context.start..wanted.end, self.runs.first().map_or(1, |run| run.keys.cols()));
        held.zip(self.runs).filter(move |(held, _)| held.end > wanted.start).map(move |(held, run)| {
            let skipped = wanted.start.saturating_sub(held.start);
            let keys = run.keys.columns(skipped..run.keys.cols());
            let values = run.values.row_range(skipped..run.values.rows());
            (held.start + skipped..held.end, Run { keys, values })
        })
    }
}

impl Task {
    /// Tasks for every key head, over `rows` in pieces of `size`.
    fn split(
        rows: Range<usize>,
        position: usize,
        size: usize,
        kv_heads: Range<usize>,
    ) -> impl Iterator<Item = Self> {
        pieces(rows.clone(), size).flat_map(move |piece| {
            let position = position + piece.start - rows.start;
            kv_heads.clone().map(move |kv_head| Self { rows: piece.clone(), position, kv_head })
        })
    }

    /// Tokens that the last row sees.
    fn context(&self) -> usize {
        self.position + self.rows.len()
    }
}

impl<'a> Heads<'a> {
    pub fn new([q, k, v]: [Grid<'a>; 3], shape: Qkv, isa: Isa) -> Self {
        Self { q, k, v, shape, multiplier: Multiplier::new(isa, cohort_ops::Precision::F32), isa }
    }

    fn columns(&self, head: usize) -> Range<usize> {
        head * self.shape.head_dim..(head + 1) * self.shape.head_dim
    }

    /// The query heads that read `kv_head`.
    fn group(&self, kv_head: usize) -> Range<usize> {
        kv_head * self.shape.group()..(kv_head + 1) * self.shape.group()
    }

    fn group_columns(&self, kv_head: usize) -> Range<usize> {
        let heads = self.group(kv_head);
        heads.start * self.shape.head_dim..heads.end * self.shape.head_dim
    }

    /// Where the work for a token at `position` begins. It is a whole number of lines, so that leaving out what lies
    /// before a window changes no sum.
    fn first_key(&self, position: usize) -> usize {
        self.shape.first_seen(position) / LINE * LINE
    }

    /// A task in pieces that are scored together.
    fn blocks(&self, task: &Task) -> impl Iterator<Item = Task> + use<> {
        Task::split(task.rows.clone(), task.position, self.block_tokens(), task.kv_head..task.kv_head + 1)
    }

    fn block_tokens(&self) -> usize {
        (BLOCK_QUERIES / self.shape.group()).max(1)
    }

    /// The sizes of a block's queries and of its scores.
    fn block_space(&self, task: &Task) -> [usize; 2] {
        let queries = self.block_tokens() * self.shape.group();
        [queries * self.shape.head_dim, queries * task.context().next_multiple_of(LINE)]
    }

    /// A block's rows of `x` times `factor`, with each head in a row of its own.
    #[inline(always)]
    fn stack<'s>(&self, x: Grid, block: &Task, factor: f32, space: &'s mut [f32]) -> Grid<'s> {
        let x = x.part(block.rows.clone(), self.group_columns(block.kv_head));
        let space = &mut space[..x.rows() * x.cols()];
        for (row, to) in space.chunks_exact_mut(x.cols()).enumerate() {
            math::scale(x.row(row), factor, to);
        }
        Grid::new(space, self.shape.head_dim)
    }

    /// Writes the task's part of the output, and tells `log_sum` each (row, head of the group, value). The runs begin
    /// with the task's first key.
    fn attend(
        &self,
        task: &Task,
        runs: &[Run],
        [queries, scores, mixed]: [&mut [f32]; 3],
        mut out: GridMut,
        mut log_sum: impl FnMut(usize, usize, f32),
    ) {
        for block in self.blocks(task) {
            let first = block.rows.start - task.rows.start;
            let rows = block.rows.len();
            self.attend_block(
                (&block, |row| block.position + row + 1),
                &[Strand { rows: 0..rows, context: self.first_key(task.position)..block.context(), runs }],
                [queries, scores, mixed],
                out.part(first..first + rows, 0..out.cols()),
                |row, head, value| log_sum(first + row, head, value),
            );
        }
    }

    /// Row `i` of the block is the last of `seen(i)` tokens, which the strands give it in order.
    fn attend_block(
        &self,
        (block, seen): (&Task, impl Fn(usize) -> usize),
        strands: &[Strand],
        [queries, scores, mixed]: [&mut [f32]; 3],
        mut out: GridMut,
        mut log_sum: impl FnMut(usize, usize, f32),
    ) {
        let group = self.shape.group();
        let head_dim = self.shape.head_dim;
        let queries = vectorised!(self.isa, self.stack(self.q, block, self.shape.scale, queries));
        let count = queries.rows();
        let padded = block.context().next_multiple_of(LINE);
        let mut scores = GridMut::new(&mut scores[..count * padded], padded);
        let mut mixed = GridMut::new(&mut mixed[..count * head_dim], head_dim);
        let queries_of = |strand: &Strand| strand.rows.start * group..strand.rows.end * group;
        let first = (0..block.rows.len()).map(|row| self.first_key(seen(row) - 1)).min().unwrap_or(0);

        for strand in strands {
            let left = Factor::Plain(queries.row_range(queries_of(strand)));
            for (tokens, run) in strand.spans(first..strand.context.end.next_multiple_of(LINE)) {
                let keys = run.keys.columns(0..tokens.len());
                let scores = scores.part(queries_of(strand), tokens);
                self.multiplier.multiply_fetching(left, keys, Sum::Alone, scores, run.values.records());
            }
        }
        let mut totals = Vec::with_capacity(count);
        for query in 0..count {
            let end = seen(query / group);
            let visible = self.shape.first_seen(end - 1) - first..end - first;
            let (max, total) = vectorised!(self.isa, exponentiate(&mut scores.row(query)[first..], visible));
            log_sum(query / group, query % group, max + total.ln());
            totals.push(total);
        }
        for strand in strands {
            for (tokens, run) in strand.spans(first..strand.context.end) {
                let sum = if tokens.start == first { Sum::Alone } else { Sum::Continued };
                let values = run.values.row_range(0..tokens.len());
                let weights = Factor::Plain(scores.as_grid().part(queries_of(strand), tokens));
                self.multiplier.multiply(weights, values, sum, mixed.part(queries_of(strand), 0..head_dim));
            }
        }
        for (query, total) in totals.into_iter().enumerate() {
            let out = &mut out.row(query / group)[self.columns(query % group)];
            vectorised!(self.isa, math::scale(mixed.row(query), total.recip(), out));
        }
    }
}

/// Turns the `visible` scores into unnormalised weights and the rest into 0. Returns their maximum and sum.
#[inline(always)]
fn exponentiate(scores: &mut [f32], visible: Range<usize>) -> (f32, f32) {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let max = math::max(scores);
    for score in scores.iter_mut() {
        *score = math::exp(*score - max);
    }
    (max, math::sum(scores))
}

/// Copies the given rows of `from` into the rows of `to`.
fn gather(from: Grid, rows: impl Iterator<Item = usize>, mut to: GridMut) {
    rows.enumerate().for_each(|(i, row)| to.row(i).copy_from_slice(from.row(row)));
}

/// Copies the given rows of `from` into the columns of `to`, which are `width` in all, and clears the others.
fn gather_transposed(from: Grid, rows: impl Iterator<Item = usize>, to: &mut [f32], width: usize) {
    let mut count = 0;
    for row in rows {
        to.chunks_exact_mut(width).zip(from.row(row)).for_each(|(to, &value)| to[count] = value);
        count += 1;
    }
    to.chunks_exact_mut(width).for_each(|to| to[count..].fill(0.0));
}
