//! Gated DeltaNet, a recurrent mixer: `out(norm(delta_rule(convolve(qkv(x)), a(x), b(x))) * silu(z(x)))`.
//!
//! In place of keys and values for every token, a sequence has a state of a fixed size.

use cohort_ops::Nonlinearity::Silu;
use cohort_ops::{Activations, Delta, Floats, Gated, Past, Profile, StateCache};

use super::block::{Block, BlockSpec, Output};
use super::builder::Builder;
use super::linear::{Linear, Projection};
use super::norm::Norm;
use super::space::Buffer;
use super::{AttendsTo, Carver, Gradients, LayerSpace, Lifetime, Pass};
use crate::weights::{Form, Initial, Vector, VectorParam};

/// Published models keep these two in f32.
const LOG_RATE: Form =
    Form { initial: Initial::LogOfUniform { low: 0.01, high: 16.0 }, stays_f32: true, ..Form::WEIGHTS };
const OUTPUT_GAIN: Form = Form { stays_f32: true, ..Form::GAIN };
const STEP_BIAS: Form = Form { initial: Initial::Constant(1.0), ..Form::BIAS };

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetSpec {
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_heads: usize,
    pub value_dim: usize,
    /// How many tokens the convolution spans.
    pub taps: usize,
}

struct DeltaNet {
    spec: DeltaNetSpec,
    /// Its number among the recurrent layers, which finds its states.
    index: usize,
    project: Linear,
    taps: VectorParam,
    /// As [`Delta::decay`].
    decay: VectorParam,
    norm: Norm,
    out: Linear,
    /// The [`Parts`], side by side.
    projected: Buffer,
    d_projected: Buffer,
    /// Queries, keys and values. They are cheaper to compute again than to keep.
    convolved: Buffer,
    d_convolved: Buffer,
    /// What the queries read from the state.
    recalled: Buffer,
    d_recalled: Buffer,
    normed: Buffer,
    d_normed: Buffer,
    gated: Buffer,
}

/// The outputs of the four projections, or the gradients by them.
struct Parts {
    qkv: Activations,
    z: Activations,
    b: Activations,
    a: Activations,
}

/// What the sampler keeps of some sequences, for each recurrent layer.
pub struct RecurrentStates(Vec<LayerStates>);

/// Both have a row for each slot.
struct LayerStates {
    convolution: Activations,
    delta: Activations,
}

impl RecurrentStates {
    pub fn carve(carver: &mut Carver, profile: &Profile, layers: &[DeltaNetSpec], slots: usize) -> Self {
        let mut take = |floats| carver.take(slots, profile.activations_in(floats));
        let of_layer = |spec: &DeltaNetSpec| LayerStates {
            convolution: take((spec.taps - 1) * spec.qkv_width()),
            delta: take(Delta::state_floats(spec.value_heads, spec.key_dim, spec.value_dim)),
        };
        Self(layers.iter().map(of_layer).collect())
    }
}

impl DeltaNetSpec {
    fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    fn qkv_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    fn split(&self, projected: Activations) -> Parts {
        let first_b = self.qkv_width() + self.value_width();
        Parts {
            qkv: projected.columns(0..self.qkv_width()),
            z: projected.columns(self.qkv_width()..first_b),
            b: projected.columns(first_b..first_b + self.value_heads),
            a: projected.columns(first_b + self.value_heads..projected.cols),
        }
    }

    fn operands(&self, convolved: Activations, parts: &Parts, decay: Floats) -> Delta {
        let width = self.key_width();
        Delta {
            q: convolved.columns(0..width),
            k: convolved.columns(width..2 * width),
            v: convolved.columns(2 * width..convolved.cols),
            a: parts.a,
            b: parts.b,
            decay,
            key_dim: self.key_dim,
        }
    }
}

impl BlockSpec for DeltaNetSpec {
    fn build(&self, builder: &mut Builder) -> Box<dyn Block> {
        let hidden = builder.hidden;
        let width = self.value_width();
        let projections = [
            Projection { module: "linear_attn.in_proj_qkv", outputs: self.qkv_width() },
            Projection { module: "linear_attn.in_proj_z", outputs: width },
            Projection { module: "linear_attn.in_proj_b", outputs: self.value_heads },
            Projection { module: "linear_attn.in_proj_a", outputs: self.value_heads },
        ];
        let projected_width = projections.iter().map(|projection| projection.outputs).sum();
        let vector = |name, shape, form| Vector { name: builder.full_name(name), shape, form };
        let taps = vector("linear_attn.conv1d.weight", vec![self.qkv_width(), 1, self.taps], Form::WEIGHTS);
        let decay = [
            vector("linear_attn.A_log", vec![self.value_heads], LOG_RATE),
            vector("linear_attn.dt_bias", vec![self.value_heads], STEP_BIAS),
        ];
        builder.needs.discard(2 * self.value_heads);
        builder.needs.recurrent_layers.push(*self);
        Box::new(DeltaNet {
            spec: *self,
            index: builder.needs.recurrent_layers.len() - 1,
            project: Linear::new(builder, &projections, hidden),
            taps: builder.base_params.vector([taps]),
            decay: builder.base_params.vector(decay),
            norm: Norm::in_form(OUTPUT_GAIN, builder, "linear_attn.norm", self.value_dim),
            out: Linear::new(
                builder,
                &[Projection { module: "linear_attn.out_proj", outputs: hidden }],
                width,
            ),
            projected: builder.buffer(projected_width, Lifetime::Stashed),
            d_projected: builder.buffer(projected_width, Lifetime::Gradient),
            convolved: builder.buffer(self.qkv_width(), Lifetime::Scratch),
            d_convolved: builder.buffer(self.qkv_width(), Lifetime::Gradient),
            recalled: builder.buffer(width, Lifetime::Stashed),
            d_recalled: builder.buffer(width, Lifetime::Gradient),
            normed: builder.buffer(width, Lifetime::Scratch),
            d_normed: builder.buffer(width, Lifetime::Gradient),
            gated: builder.buffer(width, Lifetime::Scratch),
        })
    }
}

impl Block for DeltaNet {
    fn forward(&self, pass: &mut Pass, x: Activations, space: &LayerSpace, output: Option<Output>) {
        self.project.forward(pass, x, Output::to(space[self.projected]));
        let delta = self.convolve(pass, space);
        pass.backend.delta_rule(delta, self.past(pass, |states| states.delta), space[self.recalled]);
        if let Some(output) = output {
            self.gate(pass, space);
            self.out.forward(pass, space[self.gated], output);
        }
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
        let tree = pass.tree();
        let d_parts = self.spec.split(space[self.d_projected]);
        let gated = self.gate(pass, space);
        let d_gated = space[self.gated];
        self.out.backward(pass, space[self.gated], d_out, d_gated, gradients);
        pass.backend.gate_backward(gated, d_gated, d_parts.z, space[self.d_normed]);
        let d_recalled = space[self.d_recalled];
        pass.backend.clear(d_recalled);
        self.norm.backward(pass, space[self.recalled], space[self.d_normed], d_recalled, gradients);

        let delta = self.convolve(pass, space);
        let d_convolved = space[self.d_convolved];
        let d_delta = self.spec.operands(d_convolved, &d_parts, gradients.of_vector_or_discarded(self.decay));
        pass.backend.delta_rule_backward(delta, tree, d_recalled, d_delta);
        let qkv = self.spec.split(space[self.projected]).qkv;
        let taps = self.by_column(pass.weights.vector(self.taps));
        let d_taps = gradients.of_vector(self.taps).map(|d_taps| self.by_column(d_taps));
        pass.backend.convolve_backward(qkv, taps, tree, d_convolved, d_parts.qkv, d_taps);
        self.project.backward(pass, x, space[self.d_projected], d_x, gradients);
    }
}

impl DeltaNet {
    /// Gives what the delta rule reads.
    fn convolve(&self, pass: &mut Pass, space: &LayerSpace) -> Delta {
        let parts = self.spec.split(space[self.projected]);
        let taps = self.by_column(pass.weights.vector(self.taps));
        pass.backend.convolve(
            parts.qkv,
            taps,
            self.past(pass, |states| states.convolution),
            space[self.convolved],
        );
        self.spec.operands(space[self.convolved], &parts, pass.weights.vector(self.decay))
    }

    /// Fills `gated`, and gives the operands that it came from.
    fn gate(&self, pass: &mut Pass, space: &LayerSpace) -> Gated {
        let gated = Gated { f: Silu, gate: self.spec.split(space[self.projected]).z, x: space[self.normed] };
        self.norm.forward(pass, space[self.recalled], gated.x);
        pass.backend.gate(gated, space[self.gated]);
        gated
    }

    fn past(&self, pass: &Pass, of_operation: fn(&LayerStates) -> Activations) -> Past {
        match pass.attends_to {
            AttendsTo::Tree { tree, .. } => Past::Tree(tree),
            AttendsTo::Cache { states, spans, slots, .. } => {
                Past::Cache(StateCache { states: of_operation(&states.0[self.index]), spans, slots })
            }
        }
    }

    fn by_column(&self, taps: Floats) -> Floats {
        taps.shaped(0, self.spec.qkv_width(), self.spec.taps)
    }
}
