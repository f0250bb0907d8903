//! Collects what the parts of a decoder declare, and gives them handles to it.

use super::space::{Buffer, BufferSpec, ChoiceBuffer, Lifetime};
use super::{Architecture, AttentionShape, DeltaNetSpec, Rope, RoutingShape};
use crate::weights::{Adapter, Form, LayoutBuilder};

pub struct Builder<'a> {
    pub hidden: usize,
    pub norm_eps: f32,
    pub norm_form: Form,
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
    /// Each has a part of every state that the sampler keeps.
    pub recurrent_layers: Vec<DeltaNetSpec>,
    /// `None` for a model without experts.
    pub routing: Option<RoutingShape>,
    /// Each distinct rotary embedding.
    pub ropes: Vec<Rope>,
    /// The most values in a row between the two factors of an adapter, and the most such rows for one token.
    pub low_rank_width: usize,
    pub low_rank_rows: usize,
    /// The longest vector whose gradient is computed even when it is frozen.
    pub longest_discarded: usize,
}

impl<'a> Builder<'a> {
    pub fn new(architecture: &Architecture, adapter: Option<&'a Adapter>) -> Self {
        Self {
            hidden: architecture.hidden,
            norm_eps: architecture.norm_eps,
            norm_form: architecture.norm_form,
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
        self.buffers.push(BufferSpec { width, lifetime, choices: None });
        Buffer(self.buffers.len() - 1)
    }

    /// The same, with `width` values for each of a token's `choices`.
    pub fn choice_buffer(&mut self, choices: usize, width: usize, lifetime: Lifetime) -> ChoiceBuffer {
        self.buffers.push(BufferSpec { width, lifetime, choices: Some(choices) });
        ChoiceBuffer { folded: Buffer(self.buffers.len() - 1), choices, width }
    }

    /// The number of a rotary embedding. Layers with equal ones share it.
    pub fn rope(&mut self, rope: &Rope) -> usize {
        let ropes = &mut self.needs.ropes;
        ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            ropes.push(rope.clone());
            ropes.len() - 1
        })
    }
}

impl Needs {
    /// Attention's log-sums, the rotations and the routing. They take four bytes each, whatever the activations do.
    pub fn words_per_token(&self) -> usize {
        let log_sums = self.attention_layers.iter().map(|shape| shape.heads);
        let rotations = self.ropes.iter().map(Rope::width);
        log_sums.chain(rotations).chain(self.routing.map(RoutingShape::words_per_token)).sum()
    }

    pub(super) fn keep_low_rank(&mut self, rows: usize, width: usize) {
        self.low_rank_rows = self.low_rank_rows.max(rows);
        self.low_rank_width = self.low_rank_width.max(width);
    }

    pub(super) fn discard(&mut self, len: usize) {
        self.longest_discarded = self.longest_discarded.max(len);
    }
}
