//! A mixture of experts. A router sends each token to a few small feed-forwards, and weighs what they give back.
//!
//! The experts' products have a row for each choice, grouped by expert, so only the chosen ones are computed. Some
//! models add a shared expert, which every token goes through.

use cohort_ops::Nonlinearity::{Identity, Sigmoid, Silu};
use cohort_ops::{Activations, Gated, Nonlinearity, Routing, Start};

use super::block::{Block, BlockSpec, Output};
use super::builder::Builder;
use super::linear::{Linear, Projection};
use super::mlp::halves_backward;
use super::space::{Buffer, ChoiceBuffer};
use super::{Gradients, LayerSpace, Lifetime, Pass, RoutingShape};
use crate::weights::Part;

#[derive(Clone, Copy, Debug)]
pub struct ExpertsSpec {
    /// The names of two modules.
    pub router_module: &'static str,
    pub experts_module: &'static str,
    pub experts: usize,
    /// How many of them a token goes to.
    pub choices: usize,
    pub intermediate: usize,
    /// Whether the weights of a token's choices add up to 1.
    pub renormalises: bool,
    pub shared_intermediate: Option<usize>,
}

struct Experts {
    spec: ExpertsSpec,
    /// Its number among the layers with experts.
    layer: usize,
    /// All that reads every token's input, as one product: see [`DenseParts`].
    dense: Linear,
    dense_projected: Buffer,
    d_dense_projected: Buffer,
    shared: Option<SharedExpert>,
    gate_and_up: Linear,
    down: Linear,
    /// The experts' gates and values, token by token, so that another pass can group them in its own way.
    by_token: ChoiceBuffer,
    /// All that follow are grouped by expert. This holds their inputs, then their outputs, and the gradients by both.
    wide: ChoiceBuffer,
    projected: ChoiceBuffer,
    d_projected: ChoiceBuffer,
    weights: ChoiceBuffer,
    d_weights: ChoiceBuffer,
    gated: ChoiceBuffer,
    d_gated: ChoiceBuffer,
    /// A weight commutes with `down`, and costs less before it.
    weighted: ChoiceBuffer,
}

struct SharedExpert {
    down: Linear,
    gated: Buffer,
    d_gated: Buffer,
    weighted: Buffer,
}

/// The outputs of the dense product in their order, or the gradients by them.
struct DenseParts {
    /// The shared expert's gates and values. Like `shared_logit`, it has no columns in a model without one.
    shared: Activations,
    logits: Activations,
    shared_logit: Activations,
}

/// How an expert's projections become the input of its `down`. The shared expert's weight is a logit.
#[derive(Clone, Copy)]
struct Gating {
    projected: Activations,
    gated: Activations,
    weigh_by: Nonlinearity,
    weights: Activations,
    weighted: Activations,
}

impl BlockSpec for ExpertsSpec {
    fn build(&self, builder: &mut Builder) -> Box<dyn Block> {
        let Self { experts, choices, intermediate, .. } = *self;
        let hidden = builder.hidden;
        let layer = builder.needs.routing.map_or(0, |shape| shape.layers);
        let shape = *builder.needs.routing.insert(RoutingShape { layers: layer + 1, experts, choices });
        let dense = self.dense_projections();
        let dense_width = dense.iter().map(|projection| projection.outputs).sum();
        let module = builder.full_name(self.experts_module);
        let gate_and_up = Part { name: format!("{module}.gate_up_proj"), len: 2 * intermediate };
        let down = Part { name: format!("{module}.down_proj"), len: hidden };
        Box::new(Experts {
            spec: *self,
            layer,
            dense: Linear::new(builder, &dense, hidden),
            dense_projected: builder.buffer(dense_width, Lifetime::Stashed),
            d_dense_projected: builder.buffer(dense_width, Lifetime::Gradient),
            shared: self.shared_intermediate.map(|width| SharedExpert::new(builder, width)),
            gate_and_up: Linear::of_experts(builder, layer, gate_and_up, hidden, shape),
            down: Linear::of_experts(builder, layer, down, intermediate, shape),
            by_token: builder.choice_buffer(choices, 2 * intermediate, Lifetime::Stashed),
            wide: builder.choice_buffer(choices, hidden, Lifetime::Scratch),
            projected: builder.choice_buffer(choices, 2 * intermediate, Lifetime::Scratch),
            d_projected: builder.choice_buffer(choices, 2 * intermediate, Lifetime::Gradient),
            weights: builder.choice_buffer(choices, 1, Lifetime::Scratch),
            d_weights: builder.choice_buffer(choices, 1, Lifetime::Gradient),
            gated: builder.choice_buffer(choices, intermediate, Lifetime::Scratch),
            d_gated: builder.choice_buffer(choices, intermediate, Lifetime::Gradient),
            weighted: builder.choice_buffer(choices, intermediate, Lifetime::Scratch),
        })
    }
}

impl ExpertsSpec {
    fn dense_projections(&self) -> Vec<Projection> {
        let router = Projection { module: self.router_module, outputs: self.experts };
        let Some(outputs) = self.shared_intermediate else { return vec![router] };
        vec![
            Projection { module: "mlp.shared_expert.gate_proj", outputs },
            Projection { module: "mlp.shared_expert.up_proj", outputs },
            router,
            Projection { module: "mlp.shared_expert_gate", outputs: 1 },
        ]
    }

    fn split(&self, dense: Activations) -> DenseParts {
        let first_logit = 2 * self.shared_intermediate.unwrap_or(0);
        DenseParts {
            shared: dense.columns(0..first_logit),
            logits: dense.columns(first_logit..first_logit + self.experts),
            shared_logit: dense.columns(first_logit + self.experts..dense.cols),
        }
    }
}

impl Block for Experts {
    fn forward(&self, pass: &mut Pass, x: Activations, space: &LayerSpace, output: Option<Output>) {
        self.dense.forward(pass, x, Output::to(space[self.dense_projected]));
        let groups = self.route(pass, space).groups;
        let wide = self.wide.of(space);
        let gating = self.gating(space);
        pass.backend.gather(x, groups.token_of_row, wide);
        self.gate_and_up.forward(pass, wide, Output::to(gating.projected));
        pass.backend.gather(gating.projected, groups.row_of_choice, self.by_token.of(space));

        let Some(mut output) = output else { return };
        gating.forward(pass);
        self.down.forward(pass, gating.weighted, Output::to(wide));
        if let Some(shared) = &self.shared {
            let gating = shared.gating(space, &self.spec.split(space[self.dense_projected]));
            gating.forward(pass);
            shared.down.forward(pass, gating.weighted, output);
            output = Output::added_to(output.to);
        }
        pass.backend.sum_choices(wide, groups.row_of_choice, output.start, output.to);
    }

    fn backward(
        &self,
        pass: &mut Pass,
        x: Activations,
        space: &LayerSpace,
        d_out: Activations,
        d_x: Activations,
        gradients: Gradients,
    ) {
        let dense = self.spec.split(space[self.dense_projected]);
        let d_dense = self.spec.split(space[self.d_dense_projected]);
        let routing = self.route(pass, space);
        let groups = routing.groups;
        let wide = self.wide.of(space);
        let gating = self.gating(space);
        pass.backend.gather(self.by_token.of(space), groups.choice_of_row, gating.projected);
        gating.forward(pass);

        pass.backend.gather(d_out, groups.token_of_row, wide);
        self.down.backward(pass, gating.weighted, wide, gating.weighted, gradients);
        let d_projected = self.d_projected.of(space);
        gating.backward(pass, self.d_weights.of(space), self.d_gated.of(space), d_projected);
        pass.backend.route_backward(dense.logits, routing, self.d_weights.of(space), d_dense.logits);
        if self.gate_and_up.is_trained(gradients) {
            pass.backend.gather(x, groups.token_of_row, wide);
        }
        self.gate_and_up.backward(pass, wide, d_projected, wide, gradients);

        if let Some(shared) = &self.shared {
            let gating = shared.gating(space, &dense);
            gating.forward(pass);
            shared.down.backward(pass, gating.weighted, d_out, gating.weighted, gradients);
            gating.backward(pass, d_dense.shared_logit, space[shared.d_gated], d_dense.shared);
        }
        self.dense.backward(pass, x, space[self.d_dense_projected], d_x, gradients);
        pass.backend.sum_choices(wide, groups.row_of_choice, Start::Output, d_x);
    }
}

impl Experts {
    /// Groups the choices and fills in their weights, which is cheaper to do again than to keep.
    fn route(&self, pass: &mut Pass, space: &LayerSpace) -> Routing {
        let routing = pass.routing(self.layer, self.spec.renormalises);
        pass.backend.route(
            self.spec.split(space[self.dense_projected]).logits,
            routing,
            self.weights.of(space),
        );
        routing
    }

    fn gating(&self, space: &LayerSpace) -> Gating {
        Gating {
            projected: self.projected.of(space),
            gated: self.gated.of(space),
            weigh_by: Identity,
            weights: self.weights.of(space),
            weighted: self.weighted.of(space),
        }
    }
}

impl SharedExpert {
    fn new(builder: &mut Builder, width: usize) -> Self {
        let down = Projection { module: "mlp.shared_expert.down_proj", outputs: builder.hidden };
        Self {
            down: Linear::new(builder, &[down], width),
            gated: builder.buffer(width, Lifetime::Scratch),
            d_gated: builder.buffer(width, Lifetime::Gradient),
            weighted: builder.buffer(width, Lifetime::Scratch),
        }
    }

    fn gating(&self, space: &LayerSpace, dense: &DenseParts) -> Gating {
        Gating {
            projected: dense.shared,
            gated: space[self.gated],
            weigh_by: Sigmoid,
            weights: dense.shared_logit,
            weighted: space[self.weighted],
        }
    }
}

impl Gating {
    fn weighing(self) -> Gated {
        Gated { f: self.weigh_by, gate: self.weights, x: self.gated }
    }

    fn forward(self, pass: &mut Pass) {
        pass.backend.gate(Gated::of_halves(Silu, self.projected), self.gated);
        pass.backend.gate(self.weighing(), self.weighted);
    }

    /// `weighted` holds its own gradient by now.
    fn backward(
        self,
        pass: &mut Pass,
        d_weights: Activations,
        d_gated: Activations,
        d_projected: Activations,
    ) {
        pass.backend.gate_backward(self.weighing(), self.weighted, d_weights, d_gated);
        halves_backward(pass, Silu, self.projected, d_gated, d_projected);
    }
}
