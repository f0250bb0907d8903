//! Attention. The sampler and the trainer differ only in where their keys and values lie: both end in
//! [`Heads::attend_block`], whose result for a token depends on nothing but that token's context.
//!
//! The factors of its products are words of one or two values, as the multiplier takes them. Two values of a query or a
//! key are neighbours in the head. Two weights, and the two values that they meet, belong to an even position and the next.

mod backward;
mod context;
mod paged;
mod tree;

use std::ops::Range;

use cohort_ops::{Precision, Qkv};

pub use self::backward::Backward;
use self::context::{Held, Strand};
use crate::grid::{Grid, GridMut, pieces};
use crate::isa::{Isa, vectorised};
use crate::math;
use crate::memory::{LINE, odd_lines};
use crate::tile::Multiplier;
use crate::tile::softmax::{self, Scores, Softmax};

/// Queries, over all the heads of a group, that are scored together.
const BLOCK_QUERIES: usize = 48;

/// The inputs of one attention operation.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    q: Grid<'a>,
    k: Grid<'a>,
    v: Grid<'a>,
    shape: Qkv,
    multiplier: Multiplier,
    isa: Isa,
    /// Values in a word, and words in a head.
    word_values: usize,
    head_words: usize,
}

/// Consecutive tokens of one sequence, for one key head and its group of query heads.
#[derive(Clone)]
struct Task {
    rows: Range<usize>,
    /// How many tokens come before the first.
    position: usize,
    kv_head: usize,
}

/// Working space for a block, of the lengths that [`Heads::block_space`] gives.
struct BlockSpace<'a> {
    queries: &'a mut [f32],
    scores: &'a mut [f32],
    weights: &'a mut [f32],
    mixed: &'a mut [f32],
}

impl<'a> From<[&'a mut [f32]; 4]> for BlockSpace<'a> {
    fn from([queries, scores, weights, mixed]: [&'a mut [f32]; 4]) -> Self {
        Self { queries, scores, weights, mixed }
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
    /// `for_weights` is the backend's multiplier.
    pub fn new([q, k, v]: [Grid<'a>; 3], shape: Qkv, for_weights: Multiplier) -> Self {
        let multiplier = match shape.keeps_f32 {
            true => Multiplier::new(for_weights.isa(), Precision::F32),
            false => for_weights.for_attention(),
        };
        let word_values = multiplier.format().left_values();
        Self {
            q,
            k,
            v,
            shape,
            multiplier,
            isa: multiplier.isa(),
            word_values,
            head_words: shape.head_dim / word_values,
        }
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

    /// The words that hold these tokens. They begin with a word.
    fn words_of(&self, tokens: Range<usize>) -> Range<usize> {
        let shift = self.word_values.ilog2();
        tokens.start >> shift..(tokens.end + self.word_values - 1) >> shift
    }

    /// Where the work for a token at `position` begins. It is a whole number of lines, so that leaving out what lies
    /// before a window changes no sum.
    fn first_key(&self, position: usize) -> usize {
        self.shape.first_seen(position) / LINE * LINE
    }

    /// The earliest of those, for tokens that are each the last of `seen`.
    fn first_key_of_any(&self, seen: &[usize]) -> usize {
        seen.iter().map(|seen| self.first_key(seen - 1)).min().unwrap_or(0)
    }

    /// A task in pieces that are scored together.
    fn blocks(&self, task: &Task) -> impl Iterator<Item = Task> + use<> {
        Task::split(task.rows.clone(), task.position, self.block_tokens(), task.kv_head..task.kv_head + 1)
    }

    fn block_tokens(&self) -> usize {
        (BLOCK_QUERIES / self.shape.group()).max(1)
    }

    /// For the blocks of a task.
    fn block_space(&self, task: &Task) -> [usize; 4] {
        let queries = self.block_tokens().min(task.rows.len()) * self.shape.group();
        let scores = queries * odd_lines(task.context());
        [
            queries * self.head_words,
            scores,
            if self.word_values == 1 { 0 } else { scores },
            queries * self.shape.head_dim,
        ]
    }

    /// A block's rows of `x` as a left factor, with each head in a row of its own.
    fn stack<'s>(&self, x: Grid, block: &Task, space: &'s mut [f32]) -> Grid<'s> {
        let x = x.part(block.rows.clone(), self.group_columns(block.kv_head));
        let words = self.shape.group() * self.head_words;
        let space = &mut space[..x.rows() * words];
        self.multiplier.pack_rows(x, GridMut::new(space, words));
        Grid::new(space, self.head_words)
    }

    /// For tokens that are each the last of `seen`, the columns that they see of `width` from position `first` on.
    fn visible(&self, seen: impl Iterator<Item = usize>, first: usize, width: usize) -> Vec<Range<usize>> {
        let column = |position: usize| position.saturating_sub(first).min(width);
        seen.map(|seen| column(self.shape.first_seen(seen - 1))..column(seen)).collect()
    }

    /// Rows as the steps of a right factor.
    fn pack_steps<'s>(&self, x: Grid, space: &'s mut [f32]) -> Grid<'s> {
        let len = self.words_of(0..x.rows()).end * x.cols();
        let space = &mut space[..len];
        self.multiplier.pack_strips(x, self.word_values, x.cols(), GridMut::new(space, len));
        Grid::new(space, x.cols())
    }

    /// Writes the task's part of the output, and of the `log_sums` if they are wanted. What is `held` begins with the
    /// task's first key.
    fn attend(
        &self,
        task: &Task,
        held: Held,
        space: &mut BlockSpace,
        mut out: GridMut,
        mut log_sums: Option<GridMut>,
    ) {
        for block in self.blocks(task) {
            let rows = block.rows.start - task.rows.start..block.rows.end - task.rows.start;
            let seen = Vec::from_iter(block.position + 1..=block.context());
            let strand =
                Strand { rows: 0..rows.len(), context: self.first_key(task.position)..block.context(), held };
            let softmaxes =
                self.attend_block(&block, &seen, &[strand], space, out.part(rows.clone(), 0..out.cols()));
            if let Some(log_sums) = &mut log_sums {
                for (row, softmaxes) in rows.zip(softmaxes.chunks(self.shape.group())) {
                    log_sums.row(row).iter_mut().zip(softmaxes).for_each(|(to, of)| *to = of.log_sum());
                }
            }
        }
    }

    /// Row `i` of the block is the last of `seen[i]` tokens, which the strands give it in order. Gives the softmax of
    /// each query.
    fn attend_block(
        &self,
        block: &Task,
        seen: &[usize],
        strands: &[Strand],
        space: &mut BlockSpace,
        mut out: GridMut,
    ) -> Vec<Softmax> {
        let group = self.shape.group();
        let head_dim = self.shape.head_dim;
        let queries = self.stack(self.q, block, space.queries);
        let count = queries.rows();
        let queries_of = |strand: &Strand| strand.rows.start * group..strand.rows.end * group;
        let first = self.first_key_of_any(seen);
        let width = (seen.iter().max().unwrap_or(&0) - first).next_multiple_of(LINE);
        let mut scores = GridMut::new(space.scores, odd_lines(width));
        let mut scores = scores.part(0..count, 0..width);

        for strand in strands {
            let own = queries_of(strand);
            self.score(queries.row_range(own.clone()), strand, first, scores.part(own, 0..width));
        }
        let mut softmaxes = vec![Softmax::default(); count];
        let pairs_stride = odd_lines(width / 2);
        let next_rows = block.rows.end..self.q.rows().min(block.rows.end + block.rows.len());
        self.multiplier.softmax(softmax::Forward {
            scores: Scores {
                values: scores.reborrow(),
                scale: self.shape.scale,
                visible: &self.visible(seen.iter().copied(), first, width),
                upcoming: &[self.q.part(next_rows, self.group_columns(block.kv_head)), out.as_grid()],
            },
            pairs: GridMut::new(space.weights, pairs_stride),
            softmaxes: &mut softmaxes,
        });
        let weights =
            if self.word_values == 1 { scores.as_grid() } else { Grid::new(space.weights, pairs_stride) };

        let mut mixed = GridMut::new(space.mixed, head_dim);
        for strand in strands {
            let own = queries_of(strand);
            self.mix(weights.row_range(own.clone()), strand, first, mixed.part(own, 0..head_dim));
        }
        vectorised!(self.isa, {
            for (row, softmaxes) in softmaxes.chunks_exact(group).enumerate() {
                for (head, (out, softmax)) in
                    out.row(row).chunks_exact_mut(head_dim).zip(softmaxes).enumerate()
                {
                    math::scale(mixed.row(row * group + head), softmax.total.recip(), out);
                }
            }
        });
        softmaxes
    }
}
