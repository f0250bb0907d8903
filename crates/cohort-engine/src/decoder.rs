//! The decoder, each part with its backward beside it. The sampler and the trainer both run this code.

use bytemuck::{Pod, cast_slice};
use cohort_ops::{Activations, Backend, Floats, PagedCache, Qkv, Start, Tree, Words};

use crate::Result;
use crate::model::{Adapter, Block, ComputeWeights, Layer, Layout, Linear, LowRank, ModelConfig};
use crate::workspace::{HeadSpace, Kept, Passing};

/// A model and the device that runs it, with one set of weights chosen.
pub struct Decoder<'a> {
    pub backend: &'a mut dyn Backend,
    pub config: &'a ModelConfig,
    pub layout: &'a Layout,
    pub weights: &'a ComputeWeights,
    /// With one, `weights` are frozen, and gradients are by the adapter's parameters.
    pub adapter: Option<&'a ComputeWeights>,
    pub inputs: &'a Inputs,
}

/// Buffers that the host fills for each pass.
pub struct Inputs {
    tokens: Words,
    positions: Words,
    frequencies: Floats,
    rotations: Floats,
    /// The rows that a chunk of the head reads.
    picks: Words,
    /// Takes the gradient of a frozen norm, which is never read.
    unwanted: Floats,
}

impl Inputs {
    pub fn alloc(backend: &mut dyn Backend, config: &ModelConfig, tokens: usize) -> Result<Self> {
        let frequencies = backend.alloc_floats(config.rope_frequencies.len())?;
        backend.write_floats(frequencies, &config.rope_frequencies);
        Ok(Self {
            tokens: backend.alloc_words(tokens)?,
            positions: backend.alloc_words(tokens)?,
            frequencies,
            rotations: backend.alloc_floats(tokens * config.head_dim)?.shaped(0, tokens, config.head_dim),
            picks: backend.alloc_words(tokens)?,
            unwanted: backend.alloc_floats(config.hidden.max(config.head_dim))?,
        })
    }
}

/// The floats or words in a record.
pub const fn width<R>() -> usize {
    size_of::<R>() / size_of::<f32>()
}

/// Where a layer's tokens find their context.
#[derive(Clone, Copy)]
pub enum Context {
    /// With the place for attention's log-sums.
    Tree(Tree, Floats),
    Cache(PagedCache),
}

impl Decoder<'_> {
    /// Writes records to the start of `buffer`, and gives that part of it.
    pub fn upload<R: Pod>(&mut self, buffer: Words, records: &[R]) -> Words {
        let words = cast_slice(records);
        let part = buffer.flat(0..words.len());
        self.backend.write_words(part, words);
        part
    }

    /// Hands a pass's tokens to the device.
    pub fn feed(&mut self, tokens: &[u32], positions: &[u32]) {
        self.upload(self.inputs.tokens, tokens);
        self.upload(self.inputs.positions, positions);
    }

    /// Hands over the rows that [`Self::head`] is to read.
    pub fn pick(&mut self, rows: &[u32]) -> Words {
        self.upload(self.inputs.picks, rows)
    }

    /// Begins a pass over what was fed.
    pub fn embed(&mut self, out: Activations) {
        let [tokens, positions] = [self.inputs.tokens, self.inputs.positions].map(|x| x.flat(0..out.rows));
        self.backend.rotations(positions, self.inputs.frequencies, self.inputs.rotations.top(out.rows));
        self.backend.embed(self.weights.matrix(self.layout.embedding), tokens, out);
    }

    pub fn embed_backward(&mut self, d_out: Activations, gradients: Floats) {
        if let Some(d_table) = self.gradient(self.layout.embedding, gradients) {
            self.backend.embed_backward(self.inputs.tokens.flat(0..d_out.rows), d_out, d_table);
        }
    }

    /// Fills `kept`, and writes the layer's output if there is an `out`, which may be `x`.
    pub fn layer(
        &mut self,
        layer: &Layer,
        x: Activations,
        context: Context,
        kept: Kept,
        passing: Passing,
        out: Option<Activations>,
    ) {
        let (kept, normed, gated) = (kept.top(x.rows), passing.normed.top(x.rows), passing.gated.top(x.rows));

        self.norm(layer.attention_norm, x, normed);
        let bias = layer.qkv_bias.map_or(Start::Zero, |bias| Start::Bias(self.weights.vector(bias)));
        self.linear(&layer.qkv, normed, bias, kept.projected, passing);
        for (part, &norm) in layer.head_norms.iter().flatten().enumerate() {
            self.norm(norm, self.split(kept.projected)[part], self.split(kept.turned)[part]);
        }
        self.backend.rope(kept.turned, self.inputs.rotations.top(x.rows));
        match context {
            Context::Tree(tree, log_sums) => {
                self.backend.tree_attention(self.qkv(kept), tree, kept.attended, log_sums)
            }
            Context::Cache(cache) => self.backend.paged_attention(self.qkv(kept), cache, kept.attended),
        }
        self.linear(&layer.attention_out, kept.attended, Start::Residual(x), kept.middle, passing);

        self.norm(layer.mlp_norm, kept.middle, normed);
        self.linear(&layer.gate_up, normed, Start::Zero, kept.gate_up, passing);
        if let Some(out) = out {
            self.backend.swiglu(kept.gate_up, gated);
            self.linear(&layer.down, gated, Start::Residual(kept.middle), out, passing);
        }
    }

    /// Fills `kept` as [`Self::layer`] would, from the `slots` of what the sampler has stashed.
    pub fn recall_layer(
        &mut self,
        stashed: Kept,
        slots: Words,
        (tree, log_sums): (Tree, Floats),
        kept: Kept,
    ) {
        let kept = kept.top(slots.len());
        self.backend.gather(stashed.projected, slots, kept.projected);
        if self.config.head_norms {
            self.backend.gather(stashed.turned, slots, kept.turned);
        }
        self.backend.tree_attention(self.qkv(kept), tree, kept.attended, log_sums);
        self.backend.gather(stashed.middle, slots, kept.middle);
        self.backend.gather(stashed.gate_up, slots, kept.gate_up);
    }

    /// `d.middle` comes in as the gradient by the layer's output, and leaves as the gradient by `x`.
    pub fn layer_backward(
        &mut self,
        layer: &Layer,
        x: Activations,
        (tree, log_sums): (Tree, Floats),
        [kept, d]: [Kept; 2],
        passing: Passing,
        gradients: Floats,
    ) {
        let (kept, d) = (kept.top(x.rows), d.top(x.rows));
        // Each of these is computed again, used, and then overwritten by its own gradient.
        let (normed, gated) = (passing.normed.top(x.rows), passing.gated.top(x.rows));

        self.backend.swiglu(kept.gate_up, gated);
        self.linear_backward(&layer.down, gated, d.middle, gated, passing, gradients);
        self.backend.swiglu_backward(kept.gate_up, gated, d.gate_up);
        self.norm(layer.mlp_norm, kept.middle, normed);
        self.linear_backward(&layer.gate_up, normed, d.gate_up, normed, passing, gradients);
        self.norm_backward(layer.mlp_norm, kept.middle, normed, d.middle, gradients);

        self.linear_backward(&layer.attention_out, kept.attended, d.middle, d.attended, passing, gradients);
        self.backend.tree_attention_backward(
            self.qkv(kept),
            tree,
            kept.attended,
            log_sums,
            d.attended,
            self.qkv(d),
        );
        self.backend.rope_backward(d.turned, self.inputs.rotations.top(x.rows));
        for (part, &norm) in layer.head_norms.iter().flatten().enumerate() {
            let [projected, d_turned, d_projected] =
                [kept.projected, d.turned, d.projected].map(|x| self.split(x)[part]);
            self.backend.clear(d_projected);
            self.norm_backward(norm, projected, d_turned, d_projected, gradients);
        }
        if let Some(d_bias) = layer.qkv_bias.and_then(|bias| self.gradient(bias, gradients)) {
            self.backend.linear_backward_bias(d.projected, d_bias);
        }
        self.norm(layer.attention_norm, x, normed);
        self.linear_backward(&layer.qkv, normed, d.projected, normed, passing, gradients);
        self.norm_backward(layer.attention_norm, x, normed, d.middle, gradients);
    }

    /// The logits of the given rows of the last layer's output.
    pub fn head(&mut self, x: Activations, picks: Words, space: HeadSpace) -> Activations {
        let [picked, normed, logits] = [space.picked, space.normed, space.logits].map(|x| x.top(picks.len()));
        self.backend.gather(x, picks, picked);
        self.norm(self.layout.final_norm, picked, normed);
        self.backend.linear(normed, self.weights.matrix(self.layout.head), Start::Zero, logits);
        logits
    }

    /// For the latest call of [`Self::head`], whose logits now hold their gradient. Adds to `d_x`.
    pub fn head_backward(
        &mut self,
        d_logits: Activations,
        space: HeadSpace,
        d_x: Activations,
        gradients: Floats,
    ) {
        let [picked, normed, d_picked] =
            [space.picked, space.normed, space.d_picked].map(|x| x.top(d_logits.rows));
        self.weight_backward(self.layout.head, normed, d_logits, normed, gradients);
        self.backend.clear(d_picked);
        self.norm_backward(self.layout.final_norm, picked, normed, d_picked, gradients);
        self.backend.gather_backward(self.inputs.picks.flat(0..d_logits.rows), d_picked, d_x);
    }

    fn norm(&mut self, weight: Block, x: Activations, out: Activations) {
        self.backend.rms_norm(x, self.weights.vector(weight), self.config.norm_eps, out);
    }

    /// Adds to `d_x`.
    fn norm_backward(
        &mut self,
        weight: Block,
        x: Activations,
        d_out: Activations,
        d_x: Activations,
        gradients: Floats,
    ) {
        let (values, eps) = (self.weights.vector(weight), self.config.norm_eps);
        let d_weight = self.gradient(weight, gradients).unwrap_or(self.inputs.unwanted.flat(0..weight.cols));
        self.backend.rms_norm_backward(x, values, eps, d_out, d_x, d_weight);
    }

    /// An adapter is never merged into the weights: in bf16, that would round its small changes away.
    fn linear(&mut self, linear: &Linear, x: Activations, start: Start, out: Activations, passing: Passing) {
        self.backend.linear(x, self.weights.matrix(linear.weight), start, out);
        if let Some((low_rank, adapter)) = linear.low_rank.as_ref().zip(self.adapter) {
            let low = self.narrow(low_rank, adapter, x, passing);
            for (part, (up, outputs)) in low_rank.ups.iter().enumerate() {
                let low = low.columns(part * up.cols..(part + 1) * up.cols);
                self.backend.linear(low, adapter.matrix(*up), Start::Output, out.columns(outputs.clone()));
            }
        }
    }

    /// `d_x` may be `x`.
    fn linear_backward(
        &mut self,
        linear: &Linear,
        x: Activations,
        d_out: Activations,
        d_x: Activations,
        passing: Passing,
        gradients: Floats,
    ) {
        let Some((low_rank, adapter)) = linear.low_rank.as_ref().zip(self.adapter) else {
            return self.weight_backward(linear.weight, x, d_out, d_x, gradients);
        };
        // Each part of `low` is used, and then overwritten by its own gradient.
        let low = self.narrow(low_rank, adapter, x, passing);
        for (part, (up, outputs)) in low_rank.ups.iter().enumerate() {
            let (low, d_out) =
                (low.columns(part * up.cols..(part + 1) * up.cols), d_out.columns(outputs.clone()));
            self.backend.linear_backward_weight(low, d_out, up.of(gradients));
            self.backend.linear_backward_input(adapter.matrix(*up), d_out, Start::Zero, low);
        }
        self.backend.scale(low, self.adapter_scale());
        self.backend.linear_backward_weight(x, low, low_rank.down.of(gradients));
        self.weight_backward(linear.weight, x, d_out, d_x, gradients);
        self.backend.linear_backward_input(adapter.matrix(low_rank.down), low, Start::Output, d_x);
    }

    /// `scale * A x`, for each adapted projection side by side.
    fn narrow(
        &mut self,
        low_rank: &LowRank,
        adapter: &ComputeWeights,
        x: Activations,
        passing: Passing,
    ) -> Activations {
        let low = passing.low.top(x.rows).columns(0..low_rank.down.rows);
        self.backend.linear(x, adapter.matrix(low_rank.down), Start::Zero, low);
        self.backend.scale(low, self.adapter_scale());
        low
    }

    fn adapter_scale(&self) -> f32 {
        self.config.adapter.as_ref().map_or(0.0, Adapter::scale)
    }

    /// `d_x` may be `x`.
    fn weight_backward(
        &mut self,
        weight: Block,
        x: Activations,
        d_out: Activations,
        d_x: Activations,
        gradients: Floats,
    ) {
        if let Some(d_weight) = self.gradient(weight, gradients) {
            self.backend.linear_backward_weight(x, d_out, d_weight);
        }
        self.backend.linear_backward_input(self.weights.matrix(weight), d_out, Start::Zero, d_x);
    }

    /// Where the gradient by one of the model's own weights goes, unless they are frozen.
    fn gradient(&self, weight: Block, gradients: Floats) -> Option<Floats> {
        self.adapter.is_none().then(|| weight.of(gradients))
    }

    /// The queries' and the keys' columns.
    fn split(&self, x: Activations) -> [Activations; 2] {
        let (q, kv) = (self.config.q_width(), self.config.kv_width());
        [x.columns(0..q), x.columns(q..q + kv)]
    }

    fn qkv(&self, kept: Kept) -> Qkv {
        let [q, k] = self.split(kept.turned);
        Qkv {
            q,
            k,
            v: kept.projected.columns(kept.turned.cols..kept.projected.cols),
            head_dim: self.config.head_dim,
            scale: Qkv::usual_scale(self.config.head_dim),
        }
    }
}
