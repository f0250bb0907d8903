//! The gated delta rule. A sequence's state is `[value head, strip, key_dim, LANES]`.

use std::ops::Range;

use cohort_ops::{Branch, Delta};

use super::sweep::{Factors, LANES, Lanes, Sweep, lanes, plus, set_lanes, times};
use super::{Segment, Sequence, subtrees};
use crate::grid::{Grid, GridMut};
use crate::isa::{Isa, vectorised};
use crate::math;
use crate::memory::Scratch;
use crate::pool::Pool;

/// As [`Delta`], which `shape` is.
#[derive(Clone, Copy)]
pub struct DeltaHeads<'a> {
    pub q: Grid<'a>,
    pub k: Grid<'a>,
    pub v: Grid<'a>,
    pub a: Grid<'a>,
    pub b: Grid<'a>,
    pub decay: &'a [f32],
    pub shape: Delta,
    pub isa: Isa,
}

/// One value head's inputs for some rows, as the rule uses them.
pub(super) struct Head<'a> {
    pub q: Grid<'a>,
    pub k: Grid<'a>,
    pub v: Grid<'a>,
    pub betas: Vec<f32>,
    /// `q·k`, by which a token reads what it has just written.
    pub overlaps: Vec<f32>,
    decays: Vec<f32>,
    isa: Isa,
}

/// A strip's state after each segment of a subtree.
pub(super) struct SegmentStrips<'a> {
    strips: &'a mut [Lanes],
    height: usize,
}

pub(super) fn columns(head: usize, width: usize) -> Range<usize> {
    head * width..(head + 1) * width
}

/// A copy with no gaps between its rows. A sweep waits for each row in turn, and only these are fetched ahead.
pub(super) fn packed<'s>(from: Grid, space: &'s mut [f32]) -> Grid<'s> {
    space.chunks_exact_mut(from.cols()).enumerate().for_each(|(row, to)| to.copy_from_slice(from.row(row)));
    Grid::new(space, from.cols())
}

#[inline(always)]
pub(super) fn inverse_length(x: &[f32]) -> f32 {
    (math::dot(x, x) + Delta::UNIT_EPS).sqrt().recip()
}

impl<'a> DeltaHeads<'a> {
    pub fn over_tree(&self, pool: &mut Pool, branches: &[Branch], out: GridMut) {
        let subtrees = subtrees(branches, out.rows());
        let heads = self.shape.value_heads();
        let key_dim = self.shape.key_dim;
        pool.run(subtrees.len() * heads, |task| {
            let subtree = &subtrees[task / heads];
            let number = task % heads;
            // SAFETY: no two tasks have the same row and head.
            let mut out = unsafe { out.claim(subtree.rows.clone(), columns(number, self.shape.value_dim())) };
            Scratch::of_thread(|scratch| {
                let [space, strips] = scratch
                    .take([self.head_space(subtree.rows.len()), subtree.segments.len() * key_dim * LANES]);
                let head = self.head(subtree.rows.clone(), number, space);
                let mut strips = SegmentStrips::new(strips, key_dim);
                for strip in 0..head.strips() {
                    strips.descend(&subtree.segments, |state, rows| {
                        head.advance(
                            state,
                            strip,
                            rows,
                            |_, _| (),
                            |row, read| set_lanes(out.row(row), strip, read),
                        );
                    });
                }
            });
        });
    }

    pub fn over_states(&self, pool: &mut Pool, sequences: &[Sequence], states: GridMut, out: GridMut) {
        let heads = self.shape.value_heads();
        let key_dim = self.shape.key_dim;
        let state_len = Delta::state_floats(1, key_dim, self.shape.value_dim());
        pool.run(sequences.len() * heads, |task| {
            let Sequence { rows, from, to } = &sequences[task / heads];
            let number = task % heads;
            // SAFETY: no two tasks have the same row and head, and `sequences` has checked the slots.
            let (mut out, mut state) = unsafe {
                (
                    out.claim(rows.clone(), columns(number, self.shape.value_dim())),
                    states.claim(*to..to + 1, columns(number, state_len)),
                )
            };
            let state = state.row(0);
            match from {
                None => state.fill(0.0),
                Some(from) if from == to => {}
                Some(from) => {
                    state.copy_from_slice(states.as_grid().columns(columns(number, state_len)).row(*from))
                }
            }
            Scratch::of_thread(|scratch| {
                let [space] = scratch.take([self.head_space(rows.len())]);
                let head = self.head(rows.clone(), number, space);
                for (strip, state) in state.as_chunks_mut().0.chunks_exact_mut(key_dim).enumerate() {
                    let emit = |row, read| set_lanes(out.row(row), strip, read);
                    head.advance(state, strip, 0..rows.len(), |_, _| (), emit);
                }
            });
        });
    }

    pub(super) fn query_scale(&self) -> f32 {
        (self.shape.key_dim as f32).sqrt().recip()
    }

    /// `-exp(A_log)`.
    pub(super) fn rate(&self, head: usize) -> f32 {
        -self.decay[head].exp()
    }

    /// `a + dt_bias`.
    pub(super) fn biased(&self, row: usize, head: usize) -> f32 {
        self.a.row(row)[head] + self.decay[self.shape.value_heads() + head]
    }

    pub(super) fn log_decay(&self, row: usize, head: usize) -> f32 {
        let x = self.biased(row, head);
        let softplus = x.max(0.0) + math::exp(-x.abs()).ln_1p();
        self.rate(head) * softplus
    }

    pub(super) fn head_space(&self, rows: usize) -> usize {
        rows * (2 * self.shape.key_dim + self.shape.value_dim())
    }

    /// `space` is of [`Self::head_space`].
    pub(super) fn head<'s>(&'s self, rows: Range<usize>, head: usize, space: &'s mut [f32]) -> Head<'s> {
        let key_dim = self.shape.key_dim;
        let (q, rest) = space.split_at_mut(rows.len() * key_dim);
        let (k, v) = rest.split_at_mut(rows.len() * key_dim);
        for (from, factor, to) in [(self.q, self.query_scale(), &mut *q), (self.k, 1.0, &mut *k)] {
            let from = from.part(rows.clone(), columns(head / self.shape.group(), key_dim));
            for (row, to) in to.chunks_exact_mut(key_dim).enumerate() {
                vectorised!(self.isa, math::scale(from.row(row), factor * inverse_length(from.row(row)), to));
            }
        }
        let [q, k] = [q, k].map(|units| Grid::new(units, key_dim));
        Head {
            q,
            k,
            overlaps: (0..rows.len())
                .map(|row| vectorised!(self.isa, math::dot(q.row(row), k.row(row))))
                .collect(),
            v: packed(self.v.part(rows.clone(), columns(head, self.shape.value_dim())), v),
            betas: rows.clone().map(|row| math::sigmoid(self.b.row(row)[head])).collect(),
            decays: rows.map(|row| math::exp(self.log_decay(row, head))).collect(),
            isa: self.isa,
        }
    }
}

impl Head<'_> {
    pub fn strips(&self) -> usize {
        self.v.cols().div_ceil(LANES)
    }

    pub fn sweep(&self) -> Sweep<'_> {
        Sweep { decays: &self.decays, isa: self.isa }
    }

    /// The rule itself. `note_error` gets each row's value less what the decayed state gives for its key.
    #[inline(always)]
    pub fn advance(
        &self,
        state: &mut [Lanes],
        strip: usize,
        rows: Range<usize>,
        mut note_error: impl FnMut(usize, Lanes),
        mut emit: impl FnMut(usize, Lanes),
    ) {
        let write = |row: usize, [by_key, by_query]: [Lanes; 2]| {
            let error = plus(lanes(self.v.row(row), strip), -1.0, by_key);
            let written = times(self.betas[row], error);
            note_error(row, error);
            emit(row, plus(by_query, self.overlaps[row], written));
            written
        };
        self.sweep().forward(state, rows, Factors { probes: [self.k, self.q], columns: [self.k] }, write);
    }
}

impl<'a> SegmentStrips<'a> {
    pub fn new(space: &'a mut [f32], height: usize) -> Self {
        Self { strips: space.as_chunks_mut().0, height }
    }

    pub fn of(&self, segment: usize) -> &[Lanes] {
        &self.strips[columns(segment, self.height)]
    }

    /// Parents first. Each segment goes on from its parent's strip.
    #[inline(always)]
    pub fn descend(&mut self, segments: &[Segment], mut visit: impl FnMut(&mut [Lanes], Range<usize>)) {
        for (index, segment) in segments.iter().enumerate() {
            let own = columns(index, self.height);
            match segment.parent {
                Some(parent) => self.strips.copy_within(columns(parent, self.height), own.start),
                None => self.strips[own.clone()].fill([0.0; LANES]),
            }
            visit(&mut self.strips[own], segment.rows.clone());
        }
    }

    /// Children first. Each segment, given by its number, goes on from the sum of its children's strips.
    #[inline(always)]
    pub fn ascend(&mut self, segments: &[Segment], mut visit: impl FnMut(&mut [Lanes], usize)) {
        self.strips[..segments.len() * self.height].fill([0.0; LANES]);
        for (index, segment) in segments.iter().enumerate().rev() {
            let (earlier, rest) = self.strips.split_at_mut(index * self.height);
            let own = &mut rest[..self.height];
            visit(own, index);
            if let Some(parent) = segment.parent {
                math::add(earlier[columns(parent, self.height)].as_flattened_mut(), own.as_flattened());
            }
        }
    }
}
