//! RMS normalisation of each run of `width` columns: a whole row, or one head.

use cohort_ops::Activations;

use super::builder::Builder;
use super::{Gradients, Pass};
use crate::weights::{Form, Part, VectorParam};

pub struct Norm {
    weight: VectorParam,
    eps: f32,
}

impl Norm {
    /// In the form that the model's norms have.
    pub fn new(builder: &mut Builder, module: &str, width: usize) -> Self {
        Self::in_form(builder.norm_form, builder, module, width)
    }

    pub fn in_form(form: Form, builder: &mut Builder, module: &str, width: usize) -> Self {
        let part = Part { name: format!("{}.weight", builder.full_name(module)), len: width };
        builder.needs.discard(width);
        Self { weight: builder.base_params.vector([part.into_vector(form)]), eps: builder.norm_eps }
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
