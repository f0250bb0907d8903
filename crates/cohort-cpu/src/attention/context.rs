//! The keys and values that queries see, as the right factors of attention's products.

use std::ops::Range;

use cohort_ops::PAGE_TOKENS;

use super::Heads;
use crate::grid::{Grid, GridMut, pieces};
use crate::memory::{LINE, odd_lines};
use crate::tile::pages::Pages;
use crate::tile::{Factor, Sum};

/// Tokens in a run that is gathered from a tree.
pub const RUN_TOKENS: usize = 128;
const RUN_STRIDE: usize = odd_lines(RUN_TOKENS);

// A context begins and ends with a line, and so with a page.
const _: () = assert!(PAGE_TOKENS == LINE);

/// Consecutive tokens of a context: keys `[head words, tokens]` and values `[token words, head_dim]`.
/// The keys' columns come in whole lines; those past the context may hold anything.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub keys: Grid<'a>,
    pub values: Grid<'a>,
}

/// Where a stretch of a context lies.
#[derive(Clone, Copy)]
pub enum Held<'a> {
    InRuns(&'a [Run<'a>]),
    InPages(Pages<'a>),
}

/// Some of a block's queries, and a stretch of their context.
pub struct Strand<'a> {
    /// Counted in tokens of the block.
    pub rows: Range<usize>,
    pub context: Range<usize>,
    pub held: Held<'a>,
}

impl<'a> Strand<'a> {
    /// Its tokens from position `first` on, which begins a line.
    fn tokens_from(&self, first: usize) -> Range<usize> {
        self.context.start.max(first)..self.context.end
    }

    /// Its `pages`, from the one where these `tokens` begin.
    fn pages_of(&self, pages: Pages<'a>, tokens: &Range<usize>) -> Pages<'a> {
        let first = (tokens.start - self.context.start) / PAGE_TOKENS;
        Pages { table: &pages.table[first..], ..pages }
    }
}

impl Heads<'_> {
    /// Writes a strand's columns of the `scores`, in whole lines. The first column is for position `first`.
    pub(super) fn score(&self, queries: Grid, strand: &Strand, first: usize, mut scores: GridMut) {
        let tokens = strand.tokens_from(first);
        if tokens.is_empty() {
            return;
        }
        let lines = tokens.start..tokens.end.next_multiple_of(LINE);
        let columns = |tokens: Range<usize>| tokens.start - first..tokens.end - first;
        match strand.held {
            Held::InPages(pages) => {
                let scores = scores.part(0..queries.rows(), columns(lines));
                self.multiplier.multiply_by_keys(queries, strand.pages_of(pages, &tokens), scores);
            }
            Held::InRuns(runs) => {
                for (tokens, run) in self.spans(runs, strand.context.start, lines) {
                    let keys = run.keys.columns(0..tokens.len());
                    let scores = scores.part(0..queries.rows(), columns(tokens));
                    self.multiplier.multiply(Factor::Plain(queries), keys, Sum::Alone, scores);
                }
            }
        }
    }

    /// Sums a strand's values by their `weights`, which begin at position `first`. A strand that begins later goes on
    /// from what the earlier ones left in `mixed`.
    pub(super) fn mix(&self, weights: Grid, strand: &Strand, first: usize, mut mixed: GridMut) {
        let tokens = strand.tokens_from(first);
        if tokens.is_empty() {
            return;
        }
        let weights_of =
            |tokens: &Range<usize>| weights.columns(self.words_of(tokens.start - first..tokens.end - first));
        match strand.held {
            Held::InPages(pages) => {
                let pages = strand.pages_of(pages, &tokens);
                self.multiplier.multiply_by_values(weights_of(&tokens), pages, tokens.start > first, mixed);
            }
            Held::InRuns(runs) => {
                for (tokens, run) in self.spans(runs, strand.context.start, tokens) {
                    let sum = if tokens.start > first { Sum::Continued } else { Sum::Alone };
                    let weights = weights_of(&tokens);
                    let values = run.values.row_range(0..weights.cols());
                    self.multiplier.multiply(Factor::Plain(weights), values, sum, mixed.reborrow());
                }
            }
        }
    }

    /// Each of the `runs` that holds some of the `wanted` tokens, with those, and without any tokens before them. The
    /// runs begin at position `start`.
    fn spans<'a>(
        &self,
        runs: &[Run<'a>],
        start: usize,
        wanted: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Run<'a>)> {
        let held = pieces(start..wanted.end, RUN_TOKENS).zip(runs);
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
