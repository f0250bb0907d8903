//! The dense feed-forward: `down(f(gate(x)) * up(x))`.

use cohort_ops::{Activations, Gated, Nonlinearity};

use super::block::{Block, BlockSpec, Output};
use super::builder::Builder;
use super::linear::{Linear, Projection};
use super::space::Buffer;
use super::{Gradients, LayerSpace, Lifetime, Pass};

#[derive(Clone, Copy, Debug)]
pub struct MlpSpec {
    pub intermediate: usize,
    pub f: Nonlinearity,
    /// Whether the files hold `gate` and `up` as one projection.
    pub is_fused: bool,
}

struct Mlp {
    f: Nonlinearity,
    gate_and_up: Linear,
    down: Linear,
    /// The gates, and then the values that they open.
    projected: Buffer,
    d_projected: Buffer,
    /// It is cheaper to compute again than to keep.
    gated: Buffer,
}

impl BlockSpec for MlpSpec {
    fn build(&self, builder: &mut Builder) -> Box<dyn Block> {
        let hidden = builder.hidden;
        let width = self.intermediate;
        let apart = ["mlp.gate_proj", "mlp.up_proj"].map(|module| Projection { module, outputs: width });
        let fused = [Projection { module: "mlp.gate_up_proj", outputs: 2 * width }];
        Box::new(Mlp {
            f: self.f,
            gate_and_up: Linear::new(builder, if self.is_fused { &fused } else { &apart }, hidden),
            down: Linear::new(builder, &[Projection { module: "mlp.down_proj", outputs: hidden }], width),
            projected: builder.buffer(2 * width, Lifetime::Stashed),
            d_projected: builder.buffer(2 * width, Lifetime::Gradient),
            gated: builder.buffer(width, Lifetime::Scratch),
        })
    }
}

impl Block for Mlp {
    fn forward(&self, pass: &mut Pass, x: Activations, space: &LayerSpace, output: Option<Output>) {
        self.gate_and_up.forward(pass, x, Output::to(space[self.projected]));
        if let Some(output) = output {
            pass.backend.gate(Gated::of_halves(self.f, space[self.projected]), space[self.gated]);
            self.down.forward(pass, space[self.gated], output);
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
        let gated = space[self.gated];
        pass.backend.gate(Gated::of_halves(self.f, space[self.projected]), gated);
        let d_gated = gated;
        self.down.backward(pass, gated, d_out, d_gated, gradients);
        halves_backward(pass, self.f, space[self.projected], d_gated, space[self.d_projected]);
        self.gate_and_up.backward(pass, x, space[self.d_projected], d_x, gradients);
    }
}

/// The backward of a gate whose operands are the halves of `both`.
pub(super) fn halves_backward(
    pass: &mut Pass,
    f: Nonlinearity,
    both: Activations,
    d_out: Activations,
    d_both: Activations,
) {
    let d_halves = Gated::of_halves(f, d_both);
    pass.backend.gate_backward(Gated::of_halves(f, both), d_out, d_halves.gate, d_halves.x);
}
