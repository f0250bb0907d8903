//! The causal convolution. A state is the latest rows of the input, oldest first.

use cohort_ops::Branch;
use cohort_ops::Nonlinearity::Silu;

use super::Sequence;
use crate::grid::{Grid, GridMut, piece};
use crate::isa::{Isa, vectorised};
use crate::pool::Pool;
use crate::{gate, math};

/// Columns in one task of the backward pass.
const COLUMN_BLOCK: usize = 512;

pub struct Convolution<'a> {
    x: Grid<'a>,
    /// `[taps, columns]`, which is the transpose of the weights.
    taps: Vec<f32>,
    width: usize,
    zeros: Vec<f32>,
    isa: Isa,
}

/// For each row of a tree, the rows that the taps meet, oldest first. Before the root there are none.
struct Windows {
    rows: Vec<Option<usize>>,
    width: usize,
}

impl Windows {
    fn new(branches: &[Branch], width: usize) -> Self {
        let mut rows = Vec::new();
        for branch in branches {
            let mut parent = (branch.fork as usize).checked_sub(1);
            for row in branch.start as usize..branch.end as usize {
                match parent.replace(row) {
                    Some(parent) => rows.extend_from_within(parent * width + 1..(parent + 1) * width),
                    None => rows.extend(vec![None; width - 1]),
                }
                rows.push(Some(row));
            }
        }
        Self { rows, width }
    }

    fn of(&self, row: usize) -> &[Option<usize>] {
        &self.rows[row * self.width..][..self.width]
    }
}

impl<'a> Convolution<'a> {
    pub fn new(x: Grid<'a>, weights: Grid, isa: Isa) -> Self {
        let width = weights.cols();
        let mut taps = Vec::with_capacity(width * x.cols());
        for tap in 0..width {
            taps.extend(weights.records::<f32>()[tap..].iter().step_by(width));
        }
        Self { x, taps, width, zeros: vec![0.0; x.cols()], isa }
    }

    pub fn over_tree(&self, pool: &mut Pool, branches: &[Branch], out: GridMut) {
        let windows = Windows::new(branches, self.width);
        pool.each_row(out, |row, out| self.activated(|tap| self.input(windows.of(row)[tap]), out));
    }

    pub fn over_states(&self, pool: &mut Pool, sequences: &[Sequence], states: GridMut, out: GridMut) {
        let cols = self.x.cols();
        let kept = self.width - 1;
        let old_states = states.as_grid();
        pool.each_row(out, |row, out| {
            let sequence = &sequences[sequences.partition_point(|sequence| sequence.rows.end <= row)];
            let state = sequence.from.map(|slot| old_states.row(slot));
            self.activated(|tap| self.history(sequence, state, row - sequence.rows.start + tap), out);
        });
        pool.run(sequences.len(), |index| {
            let sequence = &sequences[index];
            let len = sequence.rows.len();
            // SAFETY: `sequences` has checked that no other task reads or writes this slot.
            let mut own = unsafe { states.claim(sequence.to..sequence.to + 1, 0..kept * cols) };
            let own = own.row(0);
            let other = sequence.from.filter(|&from| from != sequence.to).map(|slot| old_states.row(slot));
            for i in 0..kept {
                if sequence.from == Some(sequence.to) && len + i < kept {
                    own.copy_within(piece(len + i, cols, own.len()), i * cols);
                } else {
                    own[i * cols..][..cols].copy_from_slice(self.history(sequence, other, len + i));
                }
            }
        });
    }

    pub fn over_tree_backward(
        &self,
        pool: &mut Pool,
        branches: &[Branch],
        mut d_out: GridMut,
        d_x: GridMut,
        d_weights: Option<GridMut>,
    ) {
        let cols = self.x.cols();
        let windows = Windows::new(branches, self.width);
        pool.each_row(d_out.reborrow(), |row, d_out| {
            let mut sums = vec![0.0; cols];
            vectorised!(self.isa, {
                self.filter(|tap| self.input(windows.of(row)[tap]), &mut sums);
                for (d_out, &sum) in d_out.iter_mut().zip(&sums) {
                    *d_out = gate::activate_backward(Silu, sum, *d_out);
                }
            });
        });

        let d_sums = d_out.as_grid();
        let mut d_taps = vec![0.0; self.taps.len()];
        let wants_taps = d_weights.is_some();
        pool.column_blocks(
            [d_x, GridMut::new(&mut d_taps, cols)],
            COLUMN_BLOCK,
            |columns, [mut d_x, mut d_taps]| {
                for row in 0..d_sums.rows() {
                    let d_sum = &d_sums.row(row)[columns.clone()];
                    d_x.row(row).fill(0.0);
                    for (tap, met) in windows.of(row).iter().enumerate() {
                        let Some(met) = *met else { continue };
                        let weights = &self.taps[tap * cols..][columns.clone()];
                        vectorised!(self.isa, math::add_products(d_x.row(met), d_sum, weights));
                        if wants_taps {
                            let x = &self.x.row(met)[columns.clone()];
                            vectorised!(self.isa, math::add_products(d_taps.row(tap), d_sum, x));
                        }
                    }
                }
            },
        );
        let Some(mut d_weights) = d_weights else { return };
        for (at, d_tap) in d_taps.into_iter().enumerate() {
            d_weights.row(at % cols)[at / cols] += d_tap;
        }
    }

    fn input(&self, row: Option<usize>) -> &[f32] {
        row.map_or(&self.zeros, |row| self.x.row(row))
    }

    /// Row `i` of a sequence's `state` followed by its own rows.
    fn history<'s>(&'s self, sequence: &Sequence, state: Option<&'s [f32]>, i: usize) -> &'s [f32] {
        let cols = self.x.cols();
        match i.checked_sub(self.width - 1) {
            Some(own) => self.x.row(sequence.rows.start + own),
            None => state.map_or(&self.zeros, |state| &state[i * cols..][..cols]),
        }
    }

    #[inline(always)]
    fn filter<'s>(&self, under_tap: impl Fn(usize) -> &'s [f32], sums: &mut [f32]) {
        sums.fill(0.0);
        for (tap, weights) in self.taps.chunks_exact(sums.len()).enumerate() {
            math::add_products(sums, under_tap(tap), weights);
        }
    }

    fn activated<'s>(&self, under_tap: impl Fn(usize) -> &'s [f32], out: &mut [f32]) {
        vectorised!(self.isa, {
            self.filter(under_tap, out);
            for out in out {
                *out = gate::activate(Silu, *out);
            }
        });
    }
}
