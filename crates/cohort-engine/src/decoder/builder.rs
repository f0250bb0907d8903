//! Collects what the parts of a decoder declare, and gives them handles to it.

use std::sync::Arc;

use super::space::{Buffer, BufferSpec, Lifetime};
use super::{Architecture, AttentionShape};
use crate::weights::{Adapter, LayoutBuilder};

pub struct Builder<'a> {
    pub hidden: usize,
    pub norm_eps: f32,
    pub adapter: Option<&'a Adapter>,
    pub base_params: LayoutBuilder,
    pub adapter_params: LayoutBuilder,
    pub needs: Needs,
    /// What the names of the current layer's modules begin with.
    prefix: String,
    /// The current layer's activations.
    buffers: Vec<BufferSpec>,
}

/// The memory that a decoder needs beside its weights and its layers' activations.
#[derive(Default)]
pub struct Needs {
    /// Each has a part of the KV cache.
    pub attention_layers: Vec<AttentionShape>,
    /// The frequencies of each distinct rotary embedding.
    pub ropes: Vec<Arc<[f32]>>,
    /// The most values that a token has between the two factors of an adapter.
    pub low_rank_width: usize,
    pub widest_norm: usize,
}

impl<'a> Builder<'a> {
    pub fn new(architecture: &Architecture, adapter: Option<&'a Adapter>) -> Self {
        Self {
            hidden: architecture.hidden,
            norm_eps: architecture.norm_eps,
            adapter,
            base_params: LayoutBuilder::default(),
            adapter_params: LayoutBuilder::default(),
            needs: Needs::default(),
            prefix: String::new(),
            buffers: Vec::new(),
        }
    }

    pub fn begin_layer(&mut self, index: usize) {
        self.prefix = format!("model.layers.{index}.");
    }

    /// Gives the activations that the layer has declared.
    pub fn end_layer(&mut self) -> Vec<BufferSpec> {
        self.prefix.clear();
        std::mem::take(&mut self.buffers)
    }

    /// A module's name in the model's files.
    pub fn full_name(&self, module: &str) -> String {
        format!("{}{module}", self.prefix)
    }

    /// Activations of the current layer, with `width` values for each token.
    pub fn buffer(&mut self, width: usize, lifetime: Lifetime) -> Buffer {
        self.buffers.push(BufferSpec { width, lifetime });
        Buffer(self.buffers.len() - 1)
    }

    /// The number of a rotary embedding. Layers with equal frequencies share one.
    pub fn rope(&mut self, frequencies: &Arc<[f32]>) -> usize {
        let ropes = &mut self.needs.ropes;
        ropes.iter().position(|known| known == frequencies).unwrap_or_else(|| {
            ropes.push(Arc::clone(frequencies));
            ropes.len() - 1
        })
    }
}

impl Needs {
    /// Attention's log-sums, and the rotations. They are f32 whatever the activations are.
    pub fn floats_per_token(&self) -> usize {
        let log_sums = self.attention_layers.iter().map(|shape| shape.heads);
        log_sums.chain(self.ropes.iter().map(|frequencies| 2 * frequencies.len())).sum()
    }
}
