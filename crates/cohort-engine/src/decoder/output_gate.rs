//! A sigmoid gate on what attention gives. Each head of `q_proj` has its query and then its gates.

use cohort_ops::Nonlinearity::Sigmoid;
use cohort_ops::{Activations, Gated};

use super::builder::Builder;
use super::space::Buffer;
use super::{AttentionShape, LayerSpace, Lifetime, Pass};

pub struct OutputGate {
    shape: AttentionShape,
    /// Queries with their gates, keys and values, as the projections give them. In the backward pass, their gradient.
    pub zipped: Buffer,
    gates: Buffer,
    d_gates: Buffer,
    /// The gate's output, and then its gradient.
    gated: Buffer,
}

impl OutputGate {
    pub fn new(builder: &mut Builder, shape: AttentionShape) -> Self {
        let width = shape.q_width();
        Self {
            shape,
            zipped: builder.buffer(width + shape.qkv_width(), Lifetime::Scratch),
            gates: builder.buffer(width, Lifetime::Stashed),
            d_gates: builder.buffer(width, Lifetime::Gradient),
            gated: builder.buffer(width, Lifetime::Scratch),
        }
    }

    /// Takes the gates out of `zipped`, and gives the rest to `qkv`.
    pub fn unzip(&self, pass: &mut Pass, space: &LayerSpace, qkv: Activations) {
        let [both, kv] = self.split_off_kv(space[self.zipped]);
        let [q, own_kv] = self.split_off_kv(qkv);
        pass.backend.unzip(both, self.shape.head_dim, [q, space[self.gates]]);
        pass.backend.copy(kv, own_kv);
    }

    /// The backward of that. Gives the gradient by `zipped`.
    pub fn zip(&self, pass: &mut Pass, space: &LayerSpace, d_qkv: Activations) -> Activations {
        let [d_both, d_kv] = self.split_off_kv(space[self.zipped]);
        let [d_q, own_d_kv] = self.split_off_kv(d_qkv);
        pass.backend.zip([d_q, space[self.d_gates]], self.shape.head_dim, d_both);
        pass.backend.copy(own_d_kv, d_kv);
        space[self.zipped]
    }

    pub fn forward(&self, pass: &mut Pass, space: &LayerSpace, attended: Activations) -> Activations {
        pass.backend.gate(self.operands(space, attended), space[self.gated]);
        space[self.gated]
    }

    /// What [`Self::forward`] gave holds its own gradient by now.
    pub fn backward(
        &self,
        pass: &mut Pass,
        space: &LayerSpace,
        attended: Activations,
        d_attended: Activations,
    ) {
        pass.backend.gate_backward(
            self.operands(space, attended),
            space[self.gated],
            space[self.d_gates],
            d_attended,
        );
    }

    fn operands(&self, space: &LayerSpace, attended: Activations) -> Gated {
        Gated { f: Sigmoid, gate: space[self.gates], x: attended }
    }

    fn split_off_kv(&self, x: Activations) -> [Activations; 2] {
        let first_key = x.cols - 2 * self.shape.kv_width();
        [x.columns(0..first_key), x.columns(first_key..x.cols)]
    }
}
