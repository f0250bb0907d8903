//! From token ids to the start of the residual stream.

use cohort_ops::Activations;

use super::builder::Builder;
use super::{Architecture, Gradients, Pass};
use crate::weights::{EMBEDDING, MatrixParam, Part};

pub struct Embedding {
    pub(super) table: MatrixParam,
    scale: f32,
}

impl Embedding {
    pub(super) fn new(builder: &mut Builder, architecture: &Architecture) -> Self {
        let part = Part { name: EMBEDDING.to_owned(), len: architecture.vocab_size };
        Self {
            table: builder.base_params.matrix([part], builder.hidden),
            scale: architecture.embedding_scale,
        }
    }

    pub fn forward(&self, pass: &mut Pass, out: Activations) {
        pass.backend.embed(pass.weights.matrix(self.table), pass.token_ids(), out);
        pass.scale(out, self.scale);
    }

    /// Spoils `d_out`.
    pub fn backward(&self, pass: &mut Pass, d_out: Activations, gradients: Gradients) {
        if let Some(d_table) = gradients.of_matrix(self.table) {
            pass.scale(d_out, self.scale);
            pass.backend.embed_backward(pass.token_ids(), d_out, d_table);
        }
    }
}
