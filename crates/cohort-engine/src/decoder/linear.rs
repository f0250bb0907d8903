//! Projections of one input, as one product, with what an adapter adds to them: `W x + scale * B (A x)`.
//!
//! An adapter is never merged into the weights, so that the frozen model is resident once and stays exact.

use std::ops::Range;

use cohort_ops::{Activations, Start};

use super::block::Output;
use super::builder::Builder;
use super::{Gradients, Pass};
use crate::weights::{Adapter, ComputeWeights, MatrixParam, Part};

/// One `nn.Linear` of the model's files.
#[derive(Clone, Copy)]
pub struct Projection {
    pub module: &'static str,
    pub outputs: usize,
}

/// The outputs of its projections lie side by side.
pub struct Linear {
    weight: MatrixParam,
    low_rank: Option<LowRank>,
}

/// Matrices of the adapter's own layout.
struct LowRank {
    /// The A of each adapted projection, stacked, since they read the same input.
    down: MatrixParam,
    ups: Vec<Up>,
    scale: f32,
}

/// The B of one projection.
struct Up {
    weight: MatrixParam,
    /// Its columns of `A x`, and of the output.
    inputs: Range<usize>,
    outputs: Range<usize>,
}

impl Projection {
    /// Its `weight` or its `bias`.
    pub fn part(&self, builder: &Builder, kind: &str) -> Part {
        Part { name: format!("{}.{kind}", builder.full_name(self.module)), len: self.outputs }
    }
}

impl Linear {
    pub fn new(builder: &mut Builder, projections: &[Projection], inputs: usize) -> Self {
        let parts = Vec::from_iter(projections.iter().map(|projection| projection.part(builder, "weight")));
        Self {
            weight: builder.base_params.matrix(parts, inputs),
            low_rank: LowRank::new(builder, projections, inputs),
        }
    }

    /// A matrix that no adapter changes.
    pub fn unadapted(weight: MatrixParam) -> Self {
        Self { weight, low_rank: None }
    }

    pub fn forward(&self, pass: &mut Pass, x: Activations, output: Output) {
        pass.backend.linear(x, pass.weights.matrix(self.weight), output.start, output.to);
        if let Some((low_rank, adapter)) = self.low_rank.as_ref().zip(pass.adapter) {
            let low = low_rank.project_down(pass, adapter, x);
            for up in &low_rank.ups {
                let out = output.to.columns(up.outputs.clone());
                pass.backend.linear(
                    low.columns(up.inputs.clone()),
                    adapter.matrix(up.weight),
                    Start::Output,
                    out,
                );
            }
        }
    }

    /// Overwrites `d_x`, which may be `x`.
    pub fn backward(
        &self,
        pass: &mut Pass,
        x: Activations,
        d_out: Activations,
        d_x: Activations,
        gradients: Gradients,
    ) {
        let Some((low_rank, adapter)) = self.low_rank.as_ref().zip(pass.adapter) else {
            return self.base_backward(pass, x, d_out, d_x, gradients);
        };
        // Each part of `low` is used, and then overwritten by its own gradient.
        let low = low_rank.project_down(pass, adapter, x);
        for up in &low_rank.ups {
            let low = low.columns(up.inputs.clone());
            let d_out = d_out.columns(up.outputs.clone());
            pass.backend.linear_backward_weight(low, d_out, gradients.of_adapter(up.weight));
            pass.backend.linear_backward_input(adapter.matrix(up.weight), d_out, Start::Zero, low);
        }
        pass.scale(low, low_rank.scale);
        pass.backend.linear_backward_weight(x, low, gradients.of_adapter(low_rank.down));
        self.base_backward(pass, x, d_out, d_x, gradients);
        pass.backend.linear_backward_input(adapter.matrix(low_rank.down), low, Start::Output, d_x);
    }

    fn base_backward(
        &self,
        pass: &mut Pass,
        x: Activations,
        d_out: Activations,
        d_x: Activations,
        gradients: Gradients,
    ) {
        if let Some(d_weight) = gradients.of_matrix(self.weight) {
            pass.backend.linear_backward_weight(x, d_out, d_weight);
        }
        pass.backend.linear_backward_input(pass.weights.matrix(self.weight), d_out, Start::Zero, d_x);
    }
}

impl LowRank {
    /// `None` without an adapter, or when it leaves all of these projections alone.
    fn new(builder: &mut Builder, projections: &[Projection], inputs: usize) -> Option<Self> {
        let adapter = builder.adapter?;
        let rank = adapter.rank;
        let mut adapted = Vec::new();
        let mut first_output = 0;
        for projection in projections {
            let module = builder.full_name(projection.module);
            if adapter.adapts(&module) {
                adapted.push((module, first_output..first_output + projection.outputs));
            }
            first_output += projection.outputs;
        }
        if adapted.is_empty() {
            return None;
        }
        let downs =
            adapted.iter().map(|(module, _)| Part { name: Adapter::factor_name(module, 'A'), len: rank });
        let down = builder.adapter_params.matrix(downs, inputs);
        builder.needs.low_rank_width = builder.needs.low_rank_width.max(down.rows);
        let ups = adapted.into_iter().enumerate().map(|(index, (module, outputs))| {
            let part = Part { name: Adapter::factor_name(&module, 'B'), len: outputs.len() };
            let weight = builder.adapter_params.matrix([part], rank);
            Up { weight, inputs: index * rank..(index + 1) * rank, outputs }
        });
        Some(Self { down, ups: ups.collect(), scale: adapter.scale() })
    }

    /// `scale * A x`, for each adapted projection side by side.
    fn project_down(&self, pass: &mut Pass, adapter: &ComputeWeights, x: Activations) -> Activations {
        let low = pass.low_rank.columns(0..self.down.rows);
        pass.backend.linear(x, adapter.matrix(self.down), Start::Zero, low);
        pass.scale(low, self.scale);
        low
    }
}
