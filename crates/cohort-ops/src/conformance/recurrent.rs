//! The trials of the convolution and the gated delta rule, over a tree and over states.

use bytemuck::cast_slice;

use super::Trial;
use crate::{Activations, Delta, Past, Result, Span, StateCache, StateSlots};

#[derive(Clone, Copy)]
struct Shape {
    key_heads: usize,
    key_dim: usize,
    value_heads: usize,
    value_dim: usize,
    taps: usize,
    /// The first head's `A_log`. Each further one forgets faster.
    log_rate: f32,
}

const SHAPES: [Shape; 5] = [
    Shape { key_heads: 1, key_dim: 128, value_heads: 1, value_dim: 128, taps: 4, log_rate: -4.0 },
    Shape { key_heads: 2, key_dim: 21, value_heads: 4, value_dim: 35, taps: 2, log_rate: -4.0 },
    Shape { key_heads: 1, key_dim: 6, value_heads: 3, value_dim: 3, taps: 5, log_rate: -4.0 },
    Shape { key_heads: 3, key_dim: 70, value_heads: 3, value_dim: 5, taps: 3, log_rate: -4.0 },
    // It forgets almost at once, so that the gradient by its decay is tiny beside the others.
    Shape { key_heads: 1, key_dim: 9, value_heads: 1, value_dim: 9, taps: 4, log_rate: 3.5 },
];

impl Shape {
    fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

impl Trial<'_> {
    fn delta(&mut self, rows: usize, shape: Shape) -> Result<Delta> {
        let decay = self.floats(1, 2 * shape.value_heads)?;
        let log_rates = Vec::from_iter((0..shape.value_heads).map(|head| shape.log_rate + 2.0 * head as f32));
        self.backend.write_floats(decay.flat(0..shape.value_heads), &log_rates);
        Ok(Delta {
            q: self.activations(rows, shape.key_heads * shape.key_dim)?,
            k: self.activations(rows, shape.key_heads * shape.key_dim)?,
            v: self.activations(rows, shape.value_heads * shape.value_dim)?,
            a: self.activations(rows, shape.value_heads)?,
            b: self.activations(rows, shape.value_heads)?,
            decay,
            key_dim: shape.key_dim,
        })
    }

    /// Room for that many f32 values in each of four slots, which hold anything.
    fn states(&mut self, floats: usize) -> Result<Activations> {
        let profile = self.backend.profile();
        let stride = (profile.stride)(profile.activations_in(floats));
        let states = self.backend.alloc_activations(4 * stride)?;
        self.backend.write_activations(states, &vec![f32::NAN; states.len()]);
        Ok(states.shaped(0, 4, stride).columns(0..profile.activations_in(floats)))
    }
}

pub fn over_tree(t: &mut Trial) -> Result<()> {
    let tree = t.tree()?;
    let rows = tree.positions.len();
    for shape in SHAPES {
        let x = t.activations(rows, shape.channels())?;
        let out = t.activations(rows, x.cols)?;
        let d_x = t.activations(rows, x.cols)?;
        let taps = t.floats(x.cols, shape.taps)?;
        let d_taps = t.floats(x.cols, shape.taps)?;
        t.backend.convolve(x, taps, Past::Tree(tree), out);
        t.record("convolve", out)?;
        for d_taps in [None, Some(d_taps)] {
            let d_out = t.activations(rows, x.cols)?;
            t.backend.convolve_backward(x, taps, tree, d_out, d_x, d_taps);
            t.record("convolve_backward", d_x)?;
        }
        t.record_floats("convolve_backward", d_taps)?;

        let delta = t.delta(rows, shape)?;
        let d_delta = t.delta(rows, shape)?;
        let out = t.activations(rows, delta.v.cols)?;
        t.backend.delta_rule_backward(delta, tree, out, d_delta);
        t.backend.delta_rule(delta, Past::Tree(tree), out);
        t.record("delta_rule", out)?;
        let Delta { q, k, v, a, b, decay, .. } = d_delta;
        t.record_each([q, k, v, a, b].map(|view| ("delta_rule_backward", view)))?;
        t.record_floats("delta_rule_backward", decay)?;
    }
    Ok(())
}

/// Sequences start, fork from one state, go on in place, and take over a slot. The last two passes only decode, so
/// one recording serves both.
pub fn over_states(t: &mut Trial) -> Result<()> {
    // Of each span: its tokens, its position, and the slots that it reads and writes.
    let passes: [&[[u32; 4]]; 4] = [
        &[[37, 0, 1, 0], [1, 0, 3, 3]],
        &[[1, 37, 0, 1], [2, 1, 3, 3], [20, 37, 0, 2]],
        &[[1, 38, 1, 1], [1, 3, 3, 0], [1, 57, 2, 2]],
        &[[1, 4, 0, 0], [1, 0, 3, 3], [1, 58, 2, 1]],
    ];
    let span_count = if t.pads { 4 } else { 3 };
    for shape in SHAPES {
        let x = t.activations(38, shape.channels())?;
        let convolved = t.activations(38, x.cols)?;
        let taps = t.floats(x.cols, shape.taps)?;
        let delta = t.delta(38, shape)?;
        let mixed = t.activations(38, delta.v.cols)?;
        let windows = t.states((shape.taps - 1) * x.cols)?;
        let states = t.states(Delta::state_floats(shape.value_heads, shape.key_dim, shape.value_dim))?;
        let all_spans = t.words(&vec![0; 4 * span_count])?;
        let all_slots = t.words(&vec![0; 2 * span_count])?;
        for (number, pass) in passes.into_iter().enumerate() {
            let mut end = 0;
            let mut spans = Vec::from_iter(pass.iter().map(|&[tokens, position, ..]| {
                end += tokens;
                Span { start: end - tokens, end, position, table: 0 }
            }));
            let mut slots = Vec::from_iter(pass.iter().map(|&[.., from, to]| StateSlots { from, to }));
            let only_decodes = number >= 2;
            if only_decodes {
                spans.resize(span_count, Span { start: end, end, position: 0, table: 0 });
                slots.resize(span_count, StateSlots { from: 0, to: 0 });
            }
            let cache = StateCache {
                states,
                spans: all_spans.flat(0..4 * spans.len()),
                slots: all_slots.flat(0..2 * slots.len()),
            };
            t.backend.write_words(cache.spans, cast_slice(&spans));
            t.backend.write_words(cache.slots, cast_slice(&slots));

            let rows = if only_decodes { span_count } else { end as usize };
            if !(only_decodes && t.backend.replay(states.buffer)) {
                let windows = Past::Cache(StateCache { states: windows, ..cache });
                t.backend.convolve(x.top(rows), taps, windows, convolved.top(rows));
                let [q, k, v, a, b] = [delta.q, delta.k, delta.v, delta.a, delta.b].map(|x| x.top(rows));
                t.backend.delta_rule(Delta { q, k, v, a, b, ..delta }, Past::Cache(cache), mixed.top(rows));
                t.backend.end_recording();
            }
            t.record("convolve", convolved.top(end as usize))?;
            t.record("delta_rule", mixed.top(end as usize))?;
        }
    }
    Ok(())
}
