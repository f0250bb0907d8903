//! Times the blocks that only some families have: Qwen3.5-0.8B's recurrent layer, and Granite 3.1 1B's experts.

use super::{Bench, Work};
use crate::{Delta, Encoding, Groups, Past, Result, Routing, Span, Start, StateCache, StateSlots};

const RECURRENT_HEADS: usize = 16;
const RECURRENT_HEAD_DIM: usize = 128;
const TAPS: usize = 4;
const EXPERTS: usize = 32;
const CHOICES: usize = 8;
/// An expert's gates and values together, and its inputs.
const EXPERT_WIDTH: usize = 1024;

impl Bench<'_> {
    fn delta(&mut self, rows: usize) -> Result<Delta> {
        let width = RECURRENT_HEADS * RECURRENT_HEAD_DIM;
        Ok(Delta {
            q: self.activations(rows, width)?,
            k: self.activations(rows, width)?,
            v: self.activations(rows, width)?,
            a: self.activations(rows, RECURRENT_HEADS)?,
            b: self.activations(rows, RECURRENT_HEADS)?,
            decay: self.floats(1, 2 * RECURRENT_HEADS)?,
            key_dim: RECURRENT_HEAD_DIM,
        })
    }

    pub(super) fn recurrent(&mut self) -> Result<()> {
        let rows = self.shape.tokens();
        let tree = self.tree()?;
        let delta = self.delta(rows)?;
        let d_delta = self.delta(rows)?;
        let out = self.activations(rows, delta.v.cols)?;
        let taps = self.floats(out.cols, TAPS)?;
        self.time("convolve", self.bytes(2 * out.len()), |b| {
            b.convolve(delta.v, taps, Past::Tree(tree), out)
        })?;
        // Each value of a state decays, is written once and is read twice. The backward needs twice as much.
        let state_floats = Delta::state_floats(RECURRENT_HEADS, RECURRENT_HEAD_DIM, RECURRENT_HEAD_DIM);
        let flops = 7 * rows * state_floats;
        self.time("delta_rule", Work::Flops(flops), |b| b.delta_rule(delta, Past::Tree(tree), out))?;
        self.time("delta_rule_backward", Work::Flops(2 * flops), |b| {
            b.delta_rule_backward(delta, tree, out, d_delta)
        })?;

        let rows = self.shape.sequences;
        let spans = (0..rows as u32).map(|i| Span { start: i, end: i + 1, position: 1, table: 0 });
        let slots = (0..rows as u32).map(|i| StateSlots { from: i, to: i });
        let width = self.backend.profile().activations_in(state_floats);
        let cache = StateCache {
            states: self.backend.alloc_activations(rows * width)?.shaped(0, rows, width),
            spans: self.words(&Vec::from_iter(spans))?,
            slots: self.words(&Vec::from_iter(slots))?,
        };
        let delta = self.delta(rows)?;
        self.time("delta_rule, decoding", self.bytes(2 * cache.states.len()), |b| {
            b.delta_rule(delta, Past::Cache(cache), out.top(rows))
        })
    }

    pub(super) fn experts(&mut self) -> Result<()> {
        let weight = self.matrices(EXPERTS, EXPERT_WIDTH, EXPERT_WIDTH, Encoding::Plain)?;
        let d_weight = self.floats(weight.rows, weight.cols)?;
        for (name, tokens) in [("experts", self.shape.tokens()), ("experts, decoding", self.shape.sequences)]
        {
            let rows = tokens * CHOICES;
            let groups = Groups {
                starts: self.backend.alloc_words(EXPERTS + 1)?,
                row_of_choice: self.backend.alloc_words(rows)?,
                choice_of_row: self.backend.alloc_words(rows)?,
                token_of_row: self.backend.alloc_words(rows)?,
            };
            let choices = self.backend.alloc_words(rows)?.shaped(0, tokens, CHOICES);
            let routing = Routing { choices, keeps_choices: false, renormalises: true, groups };
            let logits = self.activations(tokens, EXPERTS)?;
            let weights = self.activations(rows, 1)?;
            self.time(&format!("{name}, route"), self.bytes(logits.len()), |b| {
                b.route(logits, routing, weights)
            })?;

            let x = self.activations(rows, EXPERT_WIDTH)?;
            let out = self.activations(rows, EXPERT_WIDTH)?;
            let work = Work::Flops(2 * x.len() * EXPERT_WIDTH);
            self.time(&format!("{name}, forward"), work, |b| {
                b.expert_linear(x, weight, groups.starts, Start::Zero, out)
            })?;
            if tokens > self.shape.sequences {
                self.time("experts, input gradient", work, |b| {
                    b.expert_linear_backward_input(weight, groups.starts, x, Start::Zero, out)
                })?;
                self.time("experts, weight gradient", work, |b| {
                    b.expert_linear_backward_weight(x, groups.starts, out, d_weight)
                })?;
            }
        }
        Ok(())
    }
}
