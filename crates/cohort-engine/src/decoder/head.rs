//! From the end of the residual stream to logits. It works on a chunk of rows at a time, so that the logits of a
//! whole batch never exist at once.

use cohort_ops::{Activations, Words};

use super::block::Output;
use super::builder::Builder;
use super::embedding::Embedding;
use super::linear::Linear;
use super::norm::Norm;
use super::{Architecture, Carver, Gradients, Pass};
use crate::weights::{OUTPUT_LAYER, Part};

pub struct Head {
    norm: Norm,
    output_layer: Linear,
    /// It is applied to the layer's input, which is far narrower than the logits.
    logit_scale: f32,
    hidden: usize,
    pub vocab_size: usize,
}

/// One chunk, with a row for each position whose logits are wanted.
#[derive(Clone, Copy)]
pub struct HeadSpace {
    picked: Activations,
    normed: Activations,
    d_picked: Activations,
    pub logits: Activations,
}

impl HeadSpace {
    fn top(self, rows: usize) -> Self {
        Self {
            picked: self.picked.top(rows),
            normed: self.normed.top(rows),
            d_picked: self.d_picked.top(rows),
            logits: self.logits.top(rows),
        }
    }
}

impl Head {
    pub(super) fn new(builder: &mut Builder, architecture: &Architecture, embedding: &Embedding) -> Self {
        let &Architecture { vocab_size, hidden, logit_scale, .. } = architecture;
        let weight = match architecture.tied_embeddings {
            true => embedding.table,
            false => {
                builder.base_params.matrix([Part { name: OUTPUT_LAYER.to_owned(), len: vocab_size }], hidden)
            }
        };
        let norm = Norm::new(builder, "model.norm", hidden);
        Self { norm, output_layer: Linear::unadapted(weight), logit_scale, hidden, vocab_size }
    }

    pub fn carve(&self, carver: &mut Carver, rows: usize) -> HeadSpace {
        HeadSpace {
            picked: carver.take(rows, self.hidden),
            normed: carver.take(rows, self.hidden),
            d_picked: carver.take(rows, self.hidden),
            logits: carver.take(rows, self.vocab_size),
        }
    }

    /// The logits of those rows of `stream` that `picks` names.
    pub fn forward(
        &self,
        pass: &mut Pass,
        stream: Activations,
        picks: Words,
        space: HeadSpace,
    ) -> Activations {
        let space = space.top(picks.len());
        pass.backend.gather(stream, picks, space.picked);
        self.norm.forward(pass, space.picked, space.normed);
        pass.scale(space.normed, self.logit_scale);
        self.output_layer.forward(pass, space.normed, Output::to(space.logits));
        space.logits
    }

    /// For the latest call of [`Self::forward`], whose logits now hold their gradient. Adds to `d_stream`.
    pub fn backward(
        &self,
        pass: &mut Pass,
        picks: Words,
        space: HeadSpace,
        d_stream: Activations,
        gradients: Gradients,
    ) {
        let space = space.top(picks.len());
        let d_normed = space.normed;
        self.output_layer.backward(pass, space.normed, space.logits, d_normed, gradients);
        pass.scale(d_normed, self.logit_scale);
        pass.backend.clear(space.d_picked);
        self.norm.backward(pass, space.picked, d_normed, space.d_picked, gradients);
        pass.backend.gather_backward(picks, space.d_picked, d_stream);
    }
}
