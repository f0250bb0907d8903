//! The delta rule's backward pass, which keeps no state for each token.
//!
//! With `P` the decayed state, `u = v - Pᵀk`, `S = P + k (βu)ᵀ` and `G` the gradient by `S`, four sweeps give all:
//!
//! | over strips of | going | finds |
//! |---|---|---|
//! | `S` | forward | `u` |
//! | `G` | backward | `Gᵀk`, which gives `d_v` and `d_β` |
//! | `Sᵀ` | forward | `d_q = S d_out`, and `-P d_v`, a part of `d_k` |
//! | `Gᵀ` | backward | `G βu`, the other part |
//!
//! The gradient by a token's log-decay is that of its children, plus `q·P d_out - k·(P d_v + F βu)`, where `F` is the
//! part of `G` that comes from later tokens. What a token reads of its own writing would cancel here. It is left out,
//! since its rounding would drown the rest in a head that forgets fast. The other terms' rounding adds up, so the sum
//! starts afresh at the end of every segment, where it is the product of `S` and `F`.

use cohort_ops::{Branch, Delta};

use super::delta::{DeltaHeads, Head, SegmentStrips, columns, inverse_length, packed};
use super::sweep::{Factors, LANES, Lanes, dot, lanes, plus, set_lanes, times};
use super::{Segment, Subtree, subtrees};
use crate::grid::{Grid, GridMut};
use crate::isa::vectorised;
use crate::math;
use crate::memory::Scratch;
use crate::pool::Pool;

/// The most rows over which the rounding errors of the log-decay's gradient add up.
const SEGMENT_ROWS: usize = 32;

pub struct DeltaGradients<'a> {
    pub q: GridMut<'a>,
    pub k: GridMut<'a>,
    pub v: GridMut<'a>,
    pub a: GridMut<'a>,
    pub b: GridMut<'a>,
}

/// One value head of one subtree.
struct Backward<'a> {
    head: Head<'a>,
    segments: &'a [Segment],
    d_out: Grid<'a>,
}

/// What the sweeps over the columns find.
struct ByValue {
    /// For each row.
    d_betas: Vec<f32>,
    /// For each segment: the sum of its children's gradients by their first log-decay.
    d_later_decays: Vec<f32>,
}

impl DeltaHeads<'_> {
    /// A task has one key head of one subtree, since all its value heads add to the gradients by its queries and keys.
    pub fn over_tree_backward(
        &self,
        pool: &mut Pool,
        branches: &[Branch],
        d_out: Grid,
        gradients: DeltaGradients,
        d_decay: &mut [f32],
    ) {
        let subtrees = subtrees(branches, SEGMENT_ROWS);
        let shape = self.shape;
        let key_heads = shape.key_heads();
        let shares = pool.map(subtrees.len() * key_heads, |task| {
            let subtree = &subtrees[task / key_heads];
            let key_head = task % key_heads;
            // SAFETY: no two tasks have the same row and key head.
            let claim =
                |grid, width| unsafe { GridMut::claim(grid, subtree.rows.clone(), columns(key_head, width)) };
            let own = DeltaGradients {
                q: claim(&gradients.q, shape.key_dim),
                k: claim(&gradients.k, shape.key_dim),
                v: claim(&gradients.v, shape.group() * shape.value_dim()),
                a: claim(&gradients.a, shape.group()),
                b: claim(&gradients.b, shape.group()),
            };
            Scratch::of_thread(|scratch| self.key_head_backward(subtree, key_head, d_out, own, scratch))
        });
        shares.iter().for_each(|share| math::add(d_decay, share));
    }

    /// Gives its share of the gradient by [`Delta::decay`].
    fn key_head_backward(
        &self,
        subtree: &Subtree,
        key_head: usize,
        d_out: Grid,
        mut gradients: DeltaGradients,
        scratch: &mut Scratch,
    ) -> Vec<f32> {
        let Delta { key_dim, .. } = self.shape;
        let value_dim = self.shape.value_dim();
        let rows = subtree.rows.len();
        let strips = subtree.segments.len() * key_dim.max(value_dim) * LANES;
        let [keys, values] = [rows * key_dim, rows * value_dim];
        let [inputs, own_d_out, written, d_v, d_q, d_k, states, d_states] =
            scratch.take([self.head_space(rows), values, values, values, keys, keys, strips, strips]);
        let mut written = GridMut::new(written, value_dim);
        let mut d_v = GridMut::new(d_v, value_dim);
        let [mut d_q, mut d_k] = [d_q, d_k].map(|sums| {
            sums.fill(0.0);
            GridMut::new(sums, key_dim)
        });

        let mut d_decay = vec![0.0; self.decay.len()];
        for (member, number) in columns(key_head, self.shape.group()).enumerate() {
            let backward = Backward {
                head: self.head(subtree.rows.clone(), number, inputs),
                segments: &subtree.segments,
                d_out: packed(d_out.part(subtree.rows.clone(), columns(number, value_dim)), own_d_out),
            };
            let by_value =
                vectorised!(self.isa, backward.by_value([states, d_states], &mut written, &mut d_v));
            let mut d_log_decays = vectorised!(
                self.isa,
                backward.by_key(states, written.as_grid(), d_v.as_grid(), [&mut d_q, &mut d_k])
            );
            for (segment, mut later) in subtree.segments.iter().zip(by_value.d_later_decays) {
                for d_log_decay in d_log_decays[segment.rows.clone()].iter_mut().rev() {
                    later += *d_log_decay;
                    *d_log_decay = later;
                }
            }

            for (i, row) in subtree.rows.clone().enumerate() {
                let beta = backward.head.betas[i];
                let d_a = d_log_decays[i] * self.rate(number) * math::sigmoid(self.biased(row, number));
                gradients.v.row(i)[columns(member, value_dim)].copy_from_slice(d_v.row(i));
                gradients.a.row(i)[member] = d_a;
                gradients.b.row(i)[member] = by_value.d_betas[i] * beta * (1.0 - beta);
                d_decay[number] += d_log_decays[i] * self.log_decay(row, number);
                d_decay[self.shape.value_heads() + number] += d_a;
            }
        }

        for (i, row) in subtree.rows.clone().enumerate() {
            let [q, k] = [self.q, self.k].map(|x| &x.row(row)[columns(key_head, key_dim)]);
            vectorised!(self.isa, {
                unit_backward(q, self.query_scale(), d_q.row(i), gradients.q.row(i));
                unit_backward(k, 1.0, d_k.row(i), gradients.k.row(i));
            });
        }
        d_decay
    }
}

impl Backward<'_> {
    /// The first two sweeps. They fill `written` with `βu`, and `d_v`.
    #[inline(always)]
    fn by_value(&self, spaces: [&mut [f32]; 2], written: &mut GridMut, d_v: &mut GridMut) -> ByValue {
        let Head { q, k, ref betas, ref overlaps, .. } = self.head;
        let isa = self.head.sweep().isa;
        let [mut states, mut d_states] = spaces.map(|space| SegmentStrips::new(space, k.cols()));
        let mut found =
            ByValue { d_betas: vec![0.0; k.rows()], d_later_decays: vec![0.0; self.segments.len()] };
        let mut errors = vec![[0.0; LANES]; k.rows()];
        for strip in 0..self.head.strips() {
            states.descend(self.segments, |state, rows| {
                self.head.advance(state, strip, rows, |row, error| errors[row] = error, |_, _| ());
            });
            d_states.ascend(self.segments, |d_state, segment| {
                found.d_later_decays[segment] +=
                    vectorised!(isa, math::dot(d_state.as_flattened(), states.of(segment).as_flattened()));
                let write = |row: usize, probed| {
                    let d_out = lanes(self.d_out.row(row), strip);
                    let d_written = plus(probed, overlaps[row], d_out);
                    let by_value = times(betas[row], d_written);
                    found.d_betas[row] += dot(&d_written, &errors[row]);
                    set_lanes(d_v.row(row), strip, by_value);
                    set_lanes(written.row(row), strip, times(betas[row], errors[row]));
                    [d_out, times(-1.0, by_value)]
                };
                let factors = Factors { probes: [k], columns: [q, k] };
                self.head.sweep().backward(d_state, self.segments[segment].rows.clone(), factors, write);
            });
        }
        found
    }

    /// The last two. They add to the gradients by the unit queries and keys, and give each row's own term of that by
    /// its log-decay.
    #[inline(always)]
    fn by_key(&self, space: &mut [f32], written: Grid, d_v: Grid, [d_q, d_k]: [&mut GridMut; 2]) -> Vec<f32> {
        let Head { q, k, .. } = self.head;
        let sweep = self.head.sweep();
        let mut states = SegmentStrips::new(space, d_v.cols());
        let overlap = |row| vectorised!(sweep.isa, math::dot(self.d_out.row(row), written.row(row)));
        let overlaps = Vec::from_iter((0..k.rows()).map(overlap));
        let mut terms = vec![0.0; k.rows()];
        for strip in 0..k.cols().div_ceil(LANES) {
            let add = |to: &mut [f32], term| set_lanes(to, strip, plus(lanes(to, strip), 1.0, term));
            states.descend(self.segments, |state, rows| {
                let write = |row: usize, [by_d_v, by_d_out]: [Lanes; 2]| {
                    let key = lanes(k.row(row), strip);
                    add(d_q.row(row), plus(by_d_out, overlaps[row], key));
                    add(d_k.row(row), times(-1.0, by_d_v));
                    terms[row] += dot(&lanes(q.row(row), strip), &by_d_out) - dot(&key, &by_d_v);
                    key
                };
                sweep.forward(state, rows, Factors { probes: [d_v, self.d_out], columns: [written] }, write);
            });
            states.ascend(self.segments, |d_state, segment| {
                let write = |row: usize, later| {
                    let query = lanes(q.row(row), strip);
                    let key = lanes(k.row(row), strip);
                    add(d_k.row(row), plus(later, overlaps[row], query));
                    terms[row] -= dot(&key, &later);
                    [query, times(-1.0, key)]
                };
                let factors = Factors { probes: [written], columns: [self.d_out, d_v] };
                sweep.backward(d_state, self.segments[segment].rows.clone(), factors, write);
            });
        }
        terms
    }
}

/// Turns the gradient by `factor * unit(x)` into that by `x`.
#[inline(always)]
fn unit_backward(x: &[f32], factor: f32, d_unit: &[f32], d_x: &mut [f32]) {
    let inverse = inverse_length(x);
    let along = math::dot(d_unit, x) * inverse * inverse;
    for ((d_x, d_unit), x) in d_x.iter_mut().zip(d_unit).zip(x) {
        *d_x = (d_unit - along * x) * (factor * inverse);
    }
}
