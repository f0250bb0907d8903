//! A layer is two sublayers: a mixer, and then a feed-forward. Each adds to the residual stream:
//!
//! ```text
//! out = x + after(block(norm_before(x)))
//! ```

use std::sync::Arc;

use cohort_ops::{Activations, Start};

use super::block::{Block, BlockSpec, Output};
use super::builder::Builder;
use super::norm::Norm;
use super::space::{Buffer, BufferSpec};
use super::{Carver, Gradients, LayerSpace, Lifetime, Pass};

#[derive(Clone, Debug)]
pub struct LayerSpec {
    pub mixer: SublayerSpec,
    pub feed_forward: SublayerSpec,
}

/// A norm is given by the name of its module.
#[derive(Clone, Debug)]
pub struct SublayerSpec {
    pub norm_before: Option<&'static str>,
    pub block: Arc<dyn BlockSpec>,
    pub after: AfterBlock,
}

/// What happens to a block's output before it joins the residual stream.
#[derive(Clone, Copy, Debug)]
pub enum AfterBlock {
    Nothing,
    Norm(&'static str),
    Scale(f32),
}

pub struct Layer {
    mixer: Sublayer,
    feed_forward: Sublayer,
    /// The residual stream between the two.
    middle: Buffer,
    buffers: Vec<BufferSpec>,
}

struct Sublayer {
    norm_before: Option<Norm>,
    /// The block's input, and in the backward pass its gradient.
    scratch: Buffer,
    block: Box<dyn Block>,
    after: After,
}

enum After {
    Nothing,
    Norm { norm: Norm, block_output: Buffer, d_block_output: Buffer },
    Scale { factor: f32, d_block_output: Buffer },
}

impl SublayerSpec {
    /// The block alone, with no norm.
    pub fn of(block: impl BlockSpec + 'static) -> Self {
        Self { norm_before: None, block: Arc::new(block), after: AfterBlock::Nothing }
    }
}

impl Layer {
    pub(super) fn new(builder: &mut Builder, index: usize, spec: &LayerSpec) -> Self {
        builder.begin_layer(index);
        let scratch = builder.buffer(builder.hidden, Lifetime::Scratch);
        Self {
            mixer: Sublayer::new(builder, &spec.mixer, scratch),
            middle: builder.buffer(builder.hidden, Lifetime::Stashed),
            feed_forward: Sublayer::new(builder, &spec.feed_forward, scratch),
            buffers: builder.end_layer(),
        }
    }

    /// Places for those of its activations that have one of the `lifetimes`.
    pub fn carve(&self, carver: &mut Carver, lifetimes: &[Lifetime], tokens: usize) -> LayerSpace {
        LayerSpace::carve(carver, &self.buffers, lifetimes, tokens)
    }

    /// Fills what it keeps in `space`, and writes its output if there is an `out`, which may be `x`.
    pub fn forward(&self, pass: &mut Pass, x: Activations, space: &LayerSpace, out: Option<Activations>) {
        self.mixer.forward(pass, x, space, Some(space[self.middle]));
        self.feed_forward.forward(pass, space[self.middle], space, out);
    }

    /// Fills the rest of what it keeps, once its stashed buffers hold what the sampler computed.
    pub fn restore(&self, pass: &mut Pass, space: &LayerSpace) {
        self.mixer.block.restore(pass, space);
        self.feed_forward.block.restore(pass, space);
    }

    /// `d_stream` comes in as the gradient by the layer's output, and leaves as the gradient by `x`.
    pub fn backward(
        &self,
        pass: &mut Pass,
        x: Activations,
        space: &LayerSpace,
        d_stream: Activations,
        gradients: Gradients,
    ) {
        self.feed_forward.backward(pass, space[self.middle], space, d_stream, gradients);
        self.mixer.backward(pass, x, space, d_stream, gradients);
    }
}

impl Sublayer {
    fn new(builder: &mut Builder, spec: &SublayerSpec, scratch: Buffer) -> Self {
        let hidden = builder.hidden;
        let norm_before = spec.norm_before.map(|module| Norm::new(builder, module, hidden));
        let block = spec.block.build(builder);
        let after = match spec.after {
            AfterBlock::Nothing => After::Nothing,
            AfterBlock::Norm(module) => After::Norm {
                norm: Norm::new(builder, module, hidden),
                block_output: builder.buffer(hidden, Lifetime::Stashed),
                d_block_output: builder.buffer(hidden, Lifetime::Gradient),
            },
            AfterBlock::Scale(factor) => {
                After::Scale { factor, d_block_output: builder.buffer(hidden, Lifetime::Gradient) }
            }
        };
        Self { norm_before, scratch, block, after }
    }

    /// `out` is never `x`.
    fn forward(&self, pass: &mut Pass, x: Activations, space: &LayerSpace, out: Option<Activations>) {
        let input = self.block_input(pass, x, space);
        let output = match self.after {
            // The block's last product adds the residual on its way, for nothing.
            After::Nothing => out.map(|to| Output { start: Start::Residual(x), to }),
            After::Norm { block_output, .. } => Some(Output::to(space[block_output])),
            After::Scale { .. } => out.map(Output::to),
        };
        self.block.forward(pass, input, space, output);

        let Some(out) = out else { return };
        match &self.after {
            After::Nothing => return,
            After::Norm { norm, block_output, .. } => norm.forward(pass, space[*block_output], out),
            After::Scale { factor, .. } => pass.scale(out, *factor),
        }
        pass.backend.add(x, out);
    }

    /// Adds to `d_stream` what comes back through the block.
    fn backward(
        &self,
        pass: &mut Pass,
        x: Activations,
        space: &LayerSpace,
        d_stream: Activations,
        gradients: Gradients,
    ) {
        let d_output = match &self.after {
            After::Nothing => d_stream,
            After::Norm { norm, block_output, d_block_output } => {
                pass.backend.clear(space[*d_block_output]);
                norm.backward(pass, space[*block_output], d_stream, space[*d_block_output], gradients);
                space[*d_block_output]
            }
            After::Scale { factor, d_block_output } => {
                pass.backend.copy(d_stream, space[*d_block_output]);
                pass.scale(space[*d_block_output], *factor);
                space[*d_block_output]
            }
        };
        let input = self.block_input(pass, x, space);
        let d_input = space[self.scratch];
        self.block.backward(pass, input, space, d_output, d_input, gradients);
        match &self.norm_before {
            Some(norm) => norm.backward(pass, x, d_input, d_stream, gradients),
            None => pass.backend.add(d_input, d_stream),
        }
    }

    /// A norm is cheaper to compute again for the backward pass than to keep.
    fn block_input(&self, pass: &mut Pass, x: Activations, space: &LayerSpace) -> Activations {
        let Some(norm) = &self.norm_before else { return x };
        norm.forward(pass, x, space[self.scratch]);
        space[self.scratch]
    }
}
