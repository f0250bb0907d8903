//! What a mixer or a feed-forward provides. Its layer adds the norms around it and the residual connection.

use std::fmt::Debug;

use cohort_ops::{Activations, Start};

use super::builder::Builder;
use super::{Gradients, LayerSpace, Pass};

/// A block as a config describes it.
pub trait BlockSpec: Debug + Send + Sync {
    /// Declares its parameters and activations.
    fn build(&self, builder: &mut Builder) -> Box<dyn Block>;
}

/// `x` and its gradient are `[tokens, hidden]`, and so are the output and its gradient.
pub trait Block: Send {
    /// Fills what it keeps in `space`. Without an `output`, that is all that is wanted.
    fn forward(&self, pass: &mut Pass, x: Activations, space: &LayerSpace, output: Option<Output>);

    /// Fills the rest of what it keeps, once its stashed buffers hold what the sampler computed.
    fn restore(&self, _pass: &mut Pass, _space: &LayerSpace) {}

    /// Overwrites `d_x`, which may be `x`, and adds to `gradients`.
    fn backward(
        &self,
        pass: &mut Pass,
        x: Activations,
        space: &LayerSpace,
        d_out: Activations,
        d_x: Activations,
        gradients: Gradients,
    );
}

/// Where a block's last product goes, and what it is added to on the way.
#[derive(Clone, Copy)]
pub struct Output {
    pub start: Start,
    pub to: Activations,
}

impl Output {
    pub fn to(to: Activations) -> Self {
        Self { start: Start::Zero, to }
    }

    pub fn added_to(to: Activations) -> Self {
        Self { start: Start::Output, to }
    }
}
