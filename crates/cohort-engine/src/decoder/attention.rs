//! Grouped-query attention: over the token tree for the trainer, and over the paged cache for the sampler.

use cohort_ops::{Activations, Floats, PAGE_TOKENS, PagedCache, Qkv, Start, Tree};

use super::block::{Block, BlockSpec, Output};
use super::builder::Builder;
use super::linear::{Linear, Projection};
use super::norm::Norm;
use super::output_gate::OutputGate;
use super::space::Buffer;
use super::{AttendsTo, Carver, Gradients, LayerSpace, Lifetime, Pass, Rope};
use crate::weights::{Form, VectorParam};

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub shape: AttentionShape,
    /// Multiplies the products of queries and keys.
    pub scale: f32,
    pub qkv_bias: bool,
    pub norm: Option<QueryKeyNorm>,
    pub rope: Option<Rope>,
    /// How many of the latest tokens a token sees, itself included. `None` is all.
    pub window: Option<usize>,
    pub projections: QkvProjections,
}

/// How the files hold the projections to queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkvProjections {
    Apart,
    Fused,
    /// Apart, and that of the queries also gives the gates of an [`OutputGate`].
    WithGates,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// What a norm of the queries, and one of the keys, spans.
#[derive(Clone, Copy, Debug)]
pub enum QueryKeyNorm {
    EachHead,
    AllHeads,
}

struct Attention {
    shape: AttentionShape,
    scale: f32,
    window: Option<usize>,
    /// Recurrent layers magnify the rounding in a gradient that passes through them.
    follows_recurrent_layers: bool,
    /// Its number among the attention layers, which finds its cache and its log-sums.
    index: usize,
    rope: Option<usize>,
    qkv: Linear,
    bias: Option<VectorParam>,
    norms: Option<Norms>,
    gate: Option<OutputGate>,
    out: Linear,
    /// Queries, keys and values, side by side. Without norms, RoPE turns them in place.
    projected: Buffer,
    d_projected: Buffer,
    attended: Buffer,
    d_attended: Buffer,
}

struct Norms {
    /// For the queries, and for the keys.
    weights: [Norm; 2],
    /// Queries and keys, normalised and then turned. The norms' backward needs `projected` as it was.
    normed: Buffer,
    d_normed: Buffer,
}

/// The keys and values of all attention layers, in pages of [`PAGE_TOKENS`] tokens.
#[derive(Clone, Copy)]
pub struct KvCache {
    /// A row for each page of each layer.
    rows: Activations,
    pages: usize,
}

impl AttentionShape {
    pub(super) fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub(super) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    fn qk_width(&self) -> usize {
        self.q_width() + self.kv_width()
    }

    pub(super) fn qkv_width(&self) -> usize {
        self.qk_width() + self.kv_width()
    }

    /// The queries' columns, and the keys'.
    fn split(&self, x: Activations) -> [Activations; 2] {
        [x.columns(0..self.q_width()), x.columns(self.q_width()..self.qk_width())]
    }
}

impl KvCache {
    pub fn carve(carver: &mut Carver, layers: &[AttentionShape], pages: usize) -> Self {
        let kv_width = layers.iter().map(AttentionShape::kv_width).max().unwrap_or(0);
        Self { rows: carver.take(layers.len() * pages, 2 * PAGE_TOKENS * kv_width), pages }
    }

    pub fn page_in_every_layer(&self, page: u32) -> Activations {
        self.rows.every(page as usize, self.pages)
    }

    fn pages_of_layer(&self, index: usize) -> Activations {
        self.rows.rows(index * self.pages..(index + 1) * self.pages)
    }
}

impl QkvProjections {
    fn of(self, shape: AttentionShape) -> Vec<Projection> {
        let q_outputs = match self {
            Self::Fused => {
                return vec![Projection { module: "self_attn.qkv_proj", outputs: shape.qkv_width() }];
            }
            Self::Apart => shape.q_width(),
            Self::WithGates => 2 * shape.q_width(),
        };
        vec![
            Projection { module: "self_attn.q_proj", outputs: q_outputs },
            Projection { module: "self_attn.k_proj", outputs: shape.kv_width() },
            Projection { module: "self_attn.v_proj", outputs: shape.kv_width() },
        ]
    }
}

impl BlockSpec for AttentionSpec {
    fn build(&self, builder: &mut Builder) -> Box<dyn Block> {
        let shape = self.shape;
        let hidden = builder.hidden;
        let projected_width = shape.qkv_width();
        let qkv = self.projections.of(shape);
        let out = [Projection { module: "self_attn.o_proj", outputs: hidden }];
        let bias = |projection: &Projection| projection.part(builder, "bias").into_vector(Form::BIAS);
        let biases = Vec::from_iter(qkv.iter().map(bias));
        let index = builder.needs.attention_layers.len();
        builder.needs.attention_layers.push(shape);
        Box::new(Attention {
            shape,
            scale: self.scale,
            window: self.window,
            follows_recurrent_layers: !builder.needs.recurrent_layers.is_empty(),
            index,
            rope: self.rope.as_ref().map(|rope| builder.rope(rope)),
            qkv: Linear::new(builder, &qkv, hidden),
            bias: self.qkv_bias.then(|| builder.base_params.vector(biases)),
            norms: self.norm.map(|span| Norms::new(builder, shape, span)),
            gate: (self.projections == QkvProjections::WithGates).then(|| OutputGate::new(builder, shape)),
            out: Linear::new(builder, &out, shape.q_width()),
            projected: builder.buffer(projected_width, Lifetime::Stashed),
            d_projected: builder.buffer(projected_width, Lifetime::Gradient),
            attended: builder.buffer(shape.q_width(), Lifetime::Kept),
            d_attended: builder.buffer(shape.q_width(), Lifetime::Gradient),
        })
    }
}

impl Norms {
    fn new(builder: &mut Builder, shape: AttentionShape, span: QueryKeyNorm) -> Self {
        let [q_width, k_width] = match span {
            QueryKeyNorm::EachHead => [shape.head_dim; 2],
            QueryKeyNorm::AllHeads => [shape.q_width(), shape.kv_width()],
        };
        Self {
            weights: [
                Norm::new(builder, "self_attn.q_norm", q_width),
                Norm::new(builder, "self_attn.k_norm", k_width),
            ],
            normed: builder.buffer(shape.qk_width(), Lifetime::Stashed),
            d_normed: builder.buffer(shape.qk_width(), Lifetime::Gradient),
        }
    }
}

impl Block for Attention {
    fn forward(&self, pass: &mut Pass, x: Activations, space: &LayerSpace, output: Option<Output>) {
        let projected = space[self.projected];
        let start = self.bias.map_or(Start::Zero, |bias| Start::Bias(pass.weights.vector(bias)));
        let to = self.gate.as_ref().map_or(projected, |gate| space[gate.zipped]);
        self.qkv.forward(pass, x, Output { start, to });
        if let Some(gate) = &self.gate {
            gate.unzip(pass, space, projected);
        }

        let turned = self.turned(space);
        for (part, norm) in self.norms.iter().flat_map(|norms| &norms.weights).enumerate() {
            norm.forward(pass, self.shape.split(projected)[part], self.shape.split(turned)[part]);
        }
        if let Some(rope) = self.rope {
            pass.backend.rope(turned, self.shape.head_dim, pass.rotations(rope));
        }
        self.attend(pass, space);
        if let Some(output) = output {
            let attended = space[self.attended];
            let gated = self.gate.as_ref().map_or(attended, |gate| gate.forward(pass, space, attended));
            self.out.forward(pass, gated, output);
        }
    }

    /// The sampler's attention leaves no log-sums, which the backward pass needs.
    fn restore(&self, pass: &mut Pass, space: &LayerSpace) {
        self.attend(pass, space);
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
        let AttendsTo::Tree { tree, log_sums } = pass.attends_to else {
            panic!("the sampler has no backward pass")
        };
        self.output_backward(pass, space, d_out, gradients);
        self.attend_backward(pass, space, tree, log_sums[self.index].top(pass.tokens));

        let d_turned = self.d_turned(space);
        if let Some(rope) = self.rope {
            pass.backend.rope_backward(d_turned, self.shape.head_dim, pass.rotations(rope));
        }
        let d_projected = space[self.d_projected];
        for (part, norm) in self.norms.iter().flat_map(|norms| &norms.weights).enumerate() {
            let part_of = |x| self.shape.split(x)[part];
            pass.backend.clear(part_of(d_projected));
            norm.backward(
                pass,
                part_of(space[self.projected]),
                part_of(d_turned),
                part_of(d_projected),
                gradients,
            );
        }
        let d_projected = self.gate.as_ref().map_or(d_projected, |gate| gate.zip(pass, space, d_projected));
        if let Some(d_bias) = self.bias.and_then(|bias| gradients.of_vector(bias)) {
            pass.backend.linear_backward_bias(d_projected, d_bias);
        }
        self.qkv.backward(pass, x, d_projected, d_x, gradients);
    }
}

impl Attention {
    /// From the gradient by the block's output to `d_attended`.
    fn output_backward(&self, pass: &mut Pass, space: &LayerSpace, d_out: Activations, gradients: Gradients) {
        let attended = space[self.attended];
        let Some(gate) = &self.gate else {
            return self.out.backward(pass, attended, d_out, space[self.d_attended], gradients);
        };
        let gated = gate.forward(pass, space, attended);
        self.out.backward(pass, gated, d_out, gated, gradients);
        gate.backward(pass, space, attended, space[self.d_attended]);
    }

    fn attend(&self, pass: &mut Pass, space: &LayerSpace) {
        let qkv = self.operands(self.turned(space), space[self.projected]);
        let out = space[self.attended];
        match pass.attends_to {
            AttendsTo::Tree { tree, log_sums } => {
                pass.backend.tree_attention(qkv, tree, out, log_sums[self.index].top(pass.tokens));
            }
            AttendsTo::Cache { cache, spans, tables, .. } => {
                let pages = cache.pages_of_layer(self.index);
                pass.backend.paged_attention(qkv, PagedCache { pages, spans, tables }, out);
            }
        }
    }

    fn attend_backward(&self, pass: &mut Pass, space: &LayerSpace, tree: Tree, log_sums: Floats) {
        let qkv = self.operands(self.turned(space), space[self.projected]);
        let d_qkv = self.operands(self.d_turned(space), space[self.d_projected]);
        let d_out = space[self.d_attended];
        pass.backend.tree_attention_backward(qkv, tree, space[self.attended], log_sums, d_out, d_qkv);
    }

    /// The queries and keys as attention reads them.
    fn turned(&self, space: &LayerSpace) -> Activations {
        let buffer = self.norms.as_ref().map_or(self.projected, |norms| norms.normed);
        space[buffer].columns(0..self.shape.qk_width())
    }

    fn d_turned(&self, space: &LayerSpace) -> Activations {
        let buffer = self.norms.as_ref().map_or(self.d_projected, |norms| norms.d_normed);
        space[buffer].columns(0..self.shape.qk_width())
    }

    fn operands(&self, turned: Activations, projected: Activations) -> Qkv {
        let [q, k] = self.shape.split(turned);
        let v = projected.columns(self.shape.qk_width()..projected.cols);
        Qkv {
            q,
            k,
            v,
            head_dim: self.shape.head_dim,
            scale: self.scale,
            window: self.window,
            keeps_f32: self.follows_recurrent_layers,
        }
    }
}
