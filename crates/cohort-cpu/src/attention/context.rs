//! The keys and values that queries see, as the right factors of attention's products.

use std::ops::Range;

use super::Heads;
use crate::grid::{Grid, GridMut, pieces};
use crate::memory::{LINE, odd_lines};

/// Tokens in a run that is gathered from a tree.
pub const RUN_TOKENS: usize = 128;
const RUN_STRIDE: usize = odd_lines(RUN_TOKENS);

/// Consecutive tokens of a context: keys `[head words, tokens]` and values `[token words, head_dim]`.
/// The keys' columns come in whole lines; those past the context may hold anything.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub keys: Grid<'a>,
    pub values: Grid<'a>,
}

/// Some of a block's queries, and the stretch of their context that the same runs hold.
pub struct Strand<'a> {
    /// Counted in tokens of the block.
    pub rows: Range<usize>,
    pub context: Range<usize>,
    pub runs: &'a [Run<'a>],
}

impl Heads<'_> {
    /// Each of a strand's runs that holds some of the `wanted` tokens, with those, and without any tokens before them.
    pub(super) fn spans<'a>(
        &self,
        strand: &Strand<'a>,
        wanted: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Run<'a>)> {
        let run_tokens = strand.runs.first().map_or(1, |run| run.keys.cols());
        let held = pieces(strand.context.start..wanted.end, run_tokens).zip(strand.runs);
        held.filter(move |(held, _)| held.end > wanted.start).map(move |(held, run)| {
            let skipped = wanted.start.saturating_sub(held.start);
            let keys = run.keys.columns(skipped..run.keys.cols());
            let values = run.values.row_range(self.words_of(0..skipped).end..run.values.rows());
            (held.start + skipped..held.end, Run { keys, values })
        })
    }

    /// The space that either kind of gathering takes for a run, and the space that it works in.
    pub(super) fn run_space(&self) -> [usize; 2] {
        [self.head_words * RUN_STRIDE, LINE * self.shape.head_dim]
    }

    /// Some `rows` of one head, as the keys of a run.
    pub(super) fn gather_as_keys<'s>(
        &self,
        head: Grid,
        rows: &[usize],
        space: &'s mut [f32],
        work: &mut [f32],
    ) -> Grid<'s> {
        let mut to = GridMut::new(space, RUN_STRIDE);
        let mut words = GridMut::new(work, self.head_words);
        for (line, rows) in rows.chunks(LINE).enumerate() {
            let mut packed = 0;
            for stretch in stretches(head, rows) {
                self.multiplier
                    .pack_rows(stretch, words.part(packed..packed + stretch.rows(), 0..self.head_words));
                packed += stretch.rows();
            }
            // What was left there could be subnormal, and so slow.
            (packed..LINE).for_each(|row| words.row(row).fill(0.0));
            let columns = to.part(0..self.head_words, line * LINE..(line + 1) * LINE);
            self.multiplier.transpose(words.as_grid().row_range(0..LINE), columns);
        }
        Grid::new(space, RUN_STRIDE).columns(0..RUN_TOKENS)
    }

    /// The same, as the values of a run.
    pub(super) fn gather_as_values<'s>(
        &self,
        head: Grid,
        rows: &[usize],
        space: &'s mut [f32],
        work: &mut [f32],
    ) -> Grid<'s> {
        let head_dim = self.shape.head_dim;
        for (rows, to) in rows.chunks(LINE).zip(space.chunks_mut(LINE * self.head_words)) {
            let first = stretches(head, rows).next().filter(|first| first.rows() == rows.len());
            let together = first.unwrap_or_else(|| {
                work.chunks_mut(head_dim).zip(rows).for_each(|(to, &row)| to.copy_from_slice(head.row(row)));
                Grid::new(work, head_dim).row_range(0..rows.len())
            });
            self.pack_steps(together, to);
        }
        Grid::new(space, head_dim).row_range(self.words_of(0..rows.len()))
    }
}

/// The given rows of `x`, in pieces that lie together.
fn stretches<'a>(x: Grid<'a>, rows: &[usize]) -> impl Iterator<Item = Grid<'a>> {
    rows.chunk_by(|row, next| row + 1 == *next).map(move |rows| x.row_range(rows[0]..rows[0] + rows.len()))
}
