//! The decoder: an embedding, a list of layers, and a head. The sampler and the trainer both run this code.
//!
//! A `layer` is two blocks with their norms: a mixer, which lets tokens see each other (`attention` or
//! `delta_net`), and a feed-forward (`mlp` or `experts`). Each block's file has its parameters, activations, cache,
//! forward and backward. A block declares what it needs to the `builder`, and later finds it in a layer's `space` and
//! in the `pass`.

mod attention;
mod block;
mod builder;
mod delta_net;
mod embedding;
mod experts;
mod head;
mod layer;
mod linear;
mod mlp;
mod norm;
mod output_gate;
mod pass;
mod rope;
mod routing;
mod space;

pub use self::attention::{AttentionShape, AttentionSpec, KvCache, QkvProjections, QueryKeyNorm};
pub use self::block::BlockSpec;
use self::builder::Builder;
pub use self::builder::Needs;
pub use self::delta_net::{DeltaNetSpec, RecurrentStates};
use self::embedding::Embedding;
pub use self::experts::ExpertsSpec;
pub use self::head::{Head, HeadSpace};
pub use self::layer::{AfterBlock, Layer, LayerSpec, SublayerSpec};
pub use self::mlp::MlpSpec;
pub use self::pass::{AttendsTo, Gradients, Inputs, Model, Pass, words_in};
pub use self::rope::Rope;
pub use self::routing::{RoutingBuffers, RoutingShape};
pub use self::space::{Carver, LayerSpace, Lifetime};
use crate::weights::{Adapter, Form, Layout};

/// What a family makes of a `config.json`.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocab_size: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    pub hidden: usize,
    pub norm_eps: f32,
    pub norm_form: Form,
    pub tied_embeddings: bool,
    /// Multiplies the embeddings.
    pub embedding_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    pub layers: Vec<LayerSpec>,
}

/// An architecture with its parameters laid out. It owns no memory of the device.
pub struct Decoder {
    pub embedding: Embedding,
    pub layers: Vec<Layer>,
    pub head: Head,
    pub hidden: usize,
    pub needs: Needs,
    /// The model's own parameters.
    pub base: Layout,
    pub adapter: Option<Layout>,
}

impl Decoder {
    pub fn new(architecture: &Architecture, adapter: Option<&Adapter>) -> Self {
        let mut builder = Builder::new(architecture, adapter);
        let embedding = Embedding::new(&mut builder, architecture);
        let layers = architecture.layers.iter().enumerate();
        let layers = layers.map(|(index, spec)| Layer::new(&mut builder, index, spec)).collect();
        let head = Head::new(&mut builder, architecture, &embedding);
        Self {
            embedding,
            layers,
            head,
            hidden: architecture.hidden,
            needs: builder.needs,
            base: builder.base_params.finish(),
            adapter: adapter.map(|_| builder.adapter_params.finish()),
        }
    }

    /// What the optimiser changes.
    pub fn trained(&self) -> &Layout {
        self.adapter.as_ref().unwrap_or(&self.base)
    }
}
