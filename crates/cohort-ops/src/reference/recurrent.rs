//! The convolution and the gated delta rule, one token after another. Every row's state is kept.

use super::formulas::{Rows, activate, add_scaled, dot, product, scaled, sigmoid, slope, weighted_sum};
use super::{Reference, head_of};
use crate::Nonlinearity::Silu;
use crate::{Activations, Delta, Floats, Past, Span, StateSlots, Tree};

/// One token's inputs to one value head, as the rule uses them.
struct Token {
    q: Vec<f64>,
    k: Vec<f64>,
    v: Vec<f64>,
    beta: f64,
    log_decay: f64,
}

/// The states of one head on the way through a token, each `[key_dim, value_dim]`.
struct Step {
    decayed: Rows,
    /// The value, less what `decayed` gives for the key.
    error: Vec<f64>,
    state: Rows,
}

impl Token {
    fn step(&self, before: &[f64]) -> Step {
        let decayed: Rows =
            before.chunks(self.v.len()).map(|row| scaled(self.log_decay.exp(), row)).collect();
        let mut error = self.v.clone();
        add_scaled(&mut error, -1.0, &weighted_sum(&self.k, &decayed));
        let mut state = decayed.clone();
        state.iter_mut().zip(&self.k).for_each(|(row, k)| add_scaled(row, k * self.beta, &error));
        Step { decayed, error, state }
    }
}

fn inverse_length(x: &[f64]) -> f64 {
    (dot(x, x) + f64::from(Delta::UNIT_EPS)).sqrt().recip()
}

fn unit(x: &[f64]) -> Vec<f64> {
    scaled(inverse_length(x), x)
}

fn unit_backward(x: &[f64], d_unit: &[f64]) -> Vec<f64> {
    let mut d_x = d_unit.to_vec();
    add_scaled(&mut d_x, -dot(d_unit, &unit(x)), &unit(x));
    scaled(inverse_length(x), &d_x)
}

fn query_scale(delta: Delta) -> f64 {
    (delta.key_dim as f64).sqrt().recip()
}

/// Of each column, with the last row of `window` under the last tap.
fn filter(taps: &Rows, window: &[f64]) -> Vec<f64> {
    let column = |c: usize| Vec::from_iter(window[c..].iter().step_by(taps.len()).copied());
    taps.iter().enumerate().map(|(c, taps)| dot(taps, &column(c))).collect()
}

impl Reference {
    /// Takes each row from its parent's state to its own. A state is the values `part` of a slot.
    fn scan(
        &mut self,
        past: Past,
        part: std::ops::Range<usize>,
        mut step: impl FnMut(&mut Self, usize, &[f64]) -> Vec<f64>,
    ) {
        let zeros = vec![0.0; part.len()];
        match past {
            Past::Tree(tree) => {
                let mut states = Rows::new();
                for row in 0..tree.positions.len() {
                    let before = self.parent(tree, row).map_or(&zeros, |parent| &states[parent]);
                    states.push(step(self, row, before));
                }
            }
            Past::Cache(cache) => {
                let states = cache.states.columns(part);
                let spans = self.records::<Span, _>(cache.spans).into_iter();
                let spans = spans.zip(self.records::<StateSlots, _>(cache.slots));
                for (span, slots) in spans.filter(|(span, _)| span.start < span.end) {
                    let mut state = if span.position == 0 {
                        zeros.clone()
                    } else {
                        self.row(states, slots.from as usize)
                    };
                    for row in span.start..span.end {
                        state = step(self, row as usize, &state);
                    }
                    self.set_row(states, slots.to as usize, &state);
                }
            }
        }
    }

    fn parent(&self, tree: Tree, row: usize) -> Option<usize> {
        self.ancestors(tree, row).into_iter().nth_back(1)
    }

    pub(super) fn convolve_rows(&mut self, x: Activations, taps: Floats, past: Past, out: Activations) {
        let state_len = (taps.cols - 1) * x.cols;
        let taps = self.rows(taps);
        self.scan(past, 0..state_len, |this, row, earlier| {
            let window = [earlier, &this.row(x, row)].concat();
            let activated = filter(&taps, &window).into_iter().map(|sum| activate(Silu, sum));
            this.set_row(out, row, &Vec::from_iter(activated));
            window[x.cols..].to_vec()
        });
    }

    pub(super) fn convolve_rows_backward(
        &mut self,
        [x, d_out, d_x]: [Activations; 3],
        taps: Floats,
        tree: Tree,
        d_taps: Option<Floats>,
    ) {
        let width = taps.cols;
        let taps = self.rows(taps);
        let mut by_x = vec![vec![0.0; x.cols]; x.rows];
        let mut by_taps = vec![vec![0.0; width]; x.cols];
        for row in 0..x.rows {
            let ancestors = self.ancestors(tree, row);
            let met = &ancestors[ancestors.len().saturating_sub(width)..];
            let mut window = vec![0.0; (width - met.len()) * x.cols];
            window.extend(met.iter().flat_map(|&row| self.row(x, row)));
            let slopes = Vec::from_iter(filter(&taps, &window).into_iter().map(|sum| slope(Silu, sum)));
            let d_sums = product(&slopes, &self.row(d_out, row));
            for (tap, &ancestor) in (width - met.len()..).zip(met) {
                for (c, d_sum) in d_sums.iter().enumerate() {
                    by_x[ancestor][c] += d_sum * taps[c][tap];
                    by_taps[c][tap] += d_sum * window[tap * x.cols + c];
                }
            }
        }
        self.set_rows(d_x, |_, row| by_x[row].clone());
        if let Some(d_taps) = d_taps {
            by_taps.iter().enumerate().for_each(|(c, by_taps)| self.add_row(d_taps, c, by_taps));
        }
    }

    /// `a + dt_bias`, and `-exp(A_log)`.
    fn decay_inputs(&self, delta: Delta, row: usize, head: usize) -> [f64; 2] {
        let decay = self.row(delta.decay, 0);
        [self.row(delta.a, row)[head] + decay[delta.value_heads() + head], -decay[head].exp()]
    }

    fn token(&self, delta: Delta, row: usize, head: usize) -> Token {
        let of_key_head = |x| self.row(head_of(x, head / delta.group(), delta.key_dim), row);
        let [biased, rate] = self.decay_inputs(delta, row, head);
        Token {
            q: scaled(query_scale(delta), &unit(&of_key_head(delta.q))),
            k: unit(&of_key_head(delta.k)),
            v: self.row(head_of(delta.v, head, delta.value_dim()), row),
            beta: sigmoid(self.row(delta.b, row)[head]),
            log_decay: rate * biased.exp().ln_1p(),
        }
    }

    pub(super) fn apply_delta_rule(&mut self, delta: Delta, past: Past, out: Activations) {
        let len = delta.key_dim * delta.value_dim();
        for head in 0..delta.value_heads() {
            self.scan(past, head * len..(head + 1) * len, |this, row, before| {
                let token = this.token(delta, row, head);
                let state = token.step(before).state;
                this.set_row(head_of(out, head, delta.value_dim()), row, &weighted_sum(&token.q, &state));
                state.concat()
            });
        }
    }

    /// `d_delta.q` and `d_delta.k` must be zeros.
    pub(super) fn delta_rule_head_backward(
        &mut self,
        delta: Delta,
        tree: Tree,
        head: usize,
        d_out: Activations,
        d_delta: Delta,
    ) {
        let value_dim = delta.value_dim();
        let mut steps = Vec::new();
        self.scan(Past::Tree(tree), 0..delta.key_dim * value_dim, |this, row, before| {
            steps.push(this.token(delta, row, head).step(before));
            steps[row].state.concat()
        });

        let mut d_states = vec![vec![vec![0.0; value_dim]; delta.key_dim]; steps.len()];
        let mut d_decay = vec![0.0; delta.decay.cols];
        for (row, step) in steps.iter().enumerate().rev() {
            let token = self.token(delta, row, head);
            let d_out = self.row(head_of(d_out, head, value_dim), row);
            let mut d_state = std::mem::take(&mut d_states[row]);
            d_state.iter_mut().zip(&token.q).for_each(|(d_row, &q)| add_scaled(d_row, q, &d_out));
            let d_q = Vec::from_iter(step.state.iter().map(|row| query_scale(delta) * dot(row, &d_out)));
            let d_written = weighted_sum(&token.k, &d_state);
            let d_v = scaled(token.beta, &d_written);
            let by_key = |i: usize| token.beta * dot(&d_state[i], &step.error) - dot(&step.decayed[i], &d_v);
            let d_k = Vec::from_iter((0..delta.key_dim).map(by_key));

            let mut d_decayed = d_state;
            d_decayed.iter_mut().zip(&token.k).for_each(|(d_row, &k)| add_scaled(d_row, -k, &d_v));
            let d_log_decay = dot(&d_decayed.concat(), &step.decayed.concat());
            if let Some(parent) = self.parent(tree, row) {
                for (sum, d_row) in d_states[parent].iter_mut().zip(&d_decayed) {
                    add_scaled(sum, token.log_decay.exp(), d_row);
                }
            }

            let [biased, rate] = self.decay_inputs(delta, row, head);
            let d_a = d_log_decay * rate * sigmoid(biased);
            let d_b = dot(&d_written, &step.error) * token.beta * (1.0 - token.beta);
            d_decay[head] += d_log_decay * token.log_decay;
            d_decay[delta.value_heads() + head] += d_a;
            self.set_row(head_of(d_delta.a, head, 1), row, &[d_a]);
            self.set_row(head_of(d_delta.b, head, 1), row, &[d_b]);
            self.set_row(head_of(d_delta.v, head, value_dim), row, &d_v);
            for (x, d_unit, d_x) in [(delta.q, d_q, d_delta.q), (delta.k, d_k, d_delta.k)] {
                let [x, d_x] = [x, d_x].map(|view| head_of(view, head / delta.group(), delta.key_dim));
                self.add_row(d_x, row, &unit_backward(&self.row(x, row), &d_unit));
            }
        }
        self.add_row(d_delta.decay, 0, &d_decay);
    }
}
