//! Projections of one input, as one product, with what an adapter adds to them: `W x + scale * B (A x)`.
//!
//! An adapter is never merged into the weights, so that the frozen model is resident once and stays exact.

use std::ops::Range;

use cohort_ops::{Activations, Floats, Matrix, Words};

use super::block::Output;
use super::builder::Builder;
use super::{Gradients, Pass, RoutingShape};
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
    products: Products,
}

/// Which matrix a row meets.
#[derive(Clone, Copy)]
enum Products {
    /// There is only one.
    Dense,
    /// That of the expert in whose group the row is. `layer` counts those with experts.
    ByExpert { layer: usize },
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
            products: Products::Dense,
        }
    }

    /// One projection of all experts of a routed `layer`. Its rows are choices, grouped by expert.
    pub fn of_experts(
        builder: &mut Builder,
        layer: usize,
        weight: Part,
        inputs: usize,
        shape: RoutingShape,
    ) -> Self {
        Self {
            low_rank: LowRank::of_experts(builder, &weight, inputs, shape),
            weight: builder.base_params.expert_matrices(weight, inputs, shape.experts),
            products: Products::ByExpert { layer },
        }
    }

    /// A matrix that no adapter changes.
    pub fn unadapted(weight: MatrixParam) -> Self {
        Self { weight, low_rank: None, products: Products::Dense }
    }

    /// Whether the backward pass reads `x`.
    pub fn is_trained(&self, gradients: Gradients) -> bool {
        self.low_rank.is_some() || gradients.of_matrix(self.weight).is_some()
    }

    pub fn forward(&self, pass: &mut Pass, x: Activations, output: Output) {
        let products = self.products;
        products.forward(pass, x, pass.weights.matrix(self.weight), output);
        if let Some((low_rank, adapter)) = self.low_rank.as_ref().zip(pass.adapter) {
            let low = low_rank.project_down(pass, products, adapter, x);
            for up in &low_rank.ups {
                let output = Output::added_to(output.to.columns(up.outputs.clone()));
                products.forward(pass, low.columns(up.inputs.clone()), adapter.matrix(up.weight), output);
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
        let products = self.products;
        // Each part of `low` is used, and then overwritten by its own gradient.
        let low = low_rank.project_down(pass, products, adapter, x);
        for up in &low_rank.ups {
            let low = low.columns(up.inputs.clone());
            let d_out = d_out.columns(up.outputs.clone());
            products.backward_weight(pass, low, d_out, gradients.of_adapter(up.weight));
            products.backward_input(pass, adapter.matrix(up.weight), d_out, Output::to(low));
        }
        pass.scale(low, low_rank.scale);
        products.backward_weight(pass, x, low, gradients.of_adapter(low_rank.down));
        self.base_backward(pass, x, d_out, d_x, gradients);
        products.backward_input(pass, adapter.matrix(low_rank.down), low, Output::added_to(d_x));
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
            self.products.backward_weight(pass, x, d_out, d_weight);
        }
        self.products.backward_input(pass, pass.weights.matrix(self.weight), d_out, Output::to(d_x));
    }
}

impl Products {
    /// Where each expert's rows begin.
    fn starts(self, pass: &Pass) -> Option<Words> {
        let Self::ByExpert { layer } = self else { return None };
        Some(pass.routing_buffers().groups(layer, pass.tokens).starts)
    }

    fn forward(self, pass: &mut Pass, x: Activations, weight: Matrix, out: Output) {
        match self.starts(pass) {
            None => pass.backend.linear(x, weight, out.start, out.to),
            Some(starts) => pass.backend.expert_linear(x, weight, starts, out.start, out.to),
        }
    }

    fn backward_input(self, pass: &mut Pass, weight: Matrix, d_out: Activations, d_x: Output) {
        match self.starts(pass) {
            None => pass.backend.linear_backward_input(weight, d_out, d_x.start, d_x.to),
            Some(starts) => {
                pass.backend.expert_linear_backward_input(weight, starts, d_out, d_x.start, d_x.to)
            }
        }
    }

    fn backward_weight(self, pass: &mut Pass, x: Activations, d_out: Activations, d_weight: Floats) {
        match self.starts(pass) {
            None => pass.backend.linear_backward_weight(x, d_out, d_weight),
            Some(starts) => pass.backend.expert_linear_backward_weight(x, starts, d_out, d_weight),
        }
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
            let weight = projection.part(builder, "weight").name;
            if adapter.adapts(&weight) {
                adapted.push((weight, first_output..first_output + projection.outputs));
            }
            first_output += projection.outputs;
        }
        if adapted.is_empty() {
            return None;
        }
        let downs =
            adapted.iter().map(|(weight, _)| Part { name: Adapter::factor_name(weight, 'A'), len: rank });
        let down = builder.adapter_params.matrix(downs, inputs);
        builder.needs.keep_low_rank(1, down.rows);
        let scale = adapter.scale_of(&adapted[0].0);
        let ups = adapted.into_iter().enumerate().map(|(index, (weight, outputs))| {
            let part = Part { name: Adapter::factor_name(&weight, 'B'), len: outputs.len() };
            let weight = builder.adapter_params.matrix([part], rank);
            Up { weight, inputs: index * rank..(index + 1) * rank, outputs }
        });
        Some(Self { down, ups: ups.collect(), scale })
    }

    /// Each expert has factors of its own.
    fn of_experts(builder: &mut Builder, weight: &Part, inputs: usize, shape: RoutingShape) -> Option<Self> {
        let adapter = builder.adapter.filter(|adapter| adapter.adapts(&weight.name))?;
        let rank = adapter.rank_of(&weight.name);
        builder.needs.keep_low_rank(shape.choices, rank);
        let mut factor = |letter, len, cols| {
            let part = Part { name: Adapter::factor_name(&weight.name, letter), len };
            builder.adapter_params.expert_matrices(part, cols, shape.experts)
        };
        let down = factor('A', rank, inputs);
        let up = Up { weight: factor('B', weight.len, rank), inputs: 0..rank, outputs: 0..weight.len };
        Some(Self { down, ups: vec![up], scale: adapter.scale_of(&weight.name) })
    }

    /// `scale * A x`, for each adapted projection side by side.
    fn project_down(
        &self,
        pass: &mut Pass,
        products: Products,
        adapter: &ComputeWeights,
        x: Activations,
    ) -> Activations {
        let down = adapter.matrix(self.down);
        let low = pass.low_rank.top(x.rows).columns(0..down.rows_per_expert());
        products.forward(pass, x, down, Output::to(low));
        pass.scale(low, self.scale);
        low
    }
}
