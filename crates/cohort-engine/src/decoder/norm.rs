//! RMS normalisation of each run of `width` columns: a whole row, or one head.

use cohort_ops::Activations;

use super::builder::Builder;
use super::{Gradients, Pass};
use crate::weights::{Part, VectorParam};

pub struct Norm {
    weight: VectorParam,
    eps: f32,
}

impl Norm {
    pub fn new(builder: &mut Builder, module: &str, width: usize) -> Self {
        let name = format!("{}.weight", builder.full_name(module));
        builder.needs.widest_norm = builder.needs.widest_norm.max(width);
        Self { weight: builder.base_params.vector([Part { name, len: width }]), eps: builder.norm_eps }
    }

    pub fn forward(&self, pass: &mut Pass, x: Activations, out: Activations) {
        pass.backend.rms_norm(x, pass.weights.vector(self.weight), self.eps, out);
    }

    /// Adds to `d_x`.
    pub fn backward(
        &self,
        pass: &mut Pass,
        x: Activations,
        d_out: Activations,
        d_x: Activations,
        gradients: Gradients,
    ) {
        let d_weight = gradients.of_vector_or_discarded(self.weight);
        pass.backend.rms_norm_backward(x, pass.weights.vector(self.weight), self.eps, d_out, d_x, d_weight);
    }
}
