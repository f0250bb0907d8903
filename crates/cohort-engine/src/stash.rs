//! The activations that the sampler leaves for the trainer, whose forward pass would only compute them again.
//!
//! This holds only where a token's result depends on its context alone. The gradient is then the same to the bit,
//! whether the trainer finds its tokens here or not.

use std::ops::Range;

use cohort_ops::Activations;

use crate::decoder::LayerSpace;
use crate::memory::StashSpace;
use crate::token_index::TokenIndex;

pub struct Stash {
    pub space: StashSpace,
    /// Finds the row of a token's activations.
    pub index: TokenIndex,
    used: usize,
    /// Once a pass has not fitted, later ones would lack their context.
    is_full: bool,
    /// Whether the trainer has had its turn since it was filled, so that what is sampled next is another batch.
    is_spent: bool,
    pub reused_tokens: usize,
}

/// The rows that one pass of the sampler computes into.
pub struct StashRows<'a> {
    space: &'a StashSpace,
    rows: Range<usize>,
}

impl Stash {
    pub fn new(space: StashSpace) -> Self {
        Self {
            space,
            index: TokenIndex::default(),
            used: 0,
            is_full: false,
            is_spent: false,
            reused_tokens: 0,
        }
    }

    /// For when its memory or the weights change.
    pub fn forget(&mut self) {
        self.index.clear();
        self.used = 0;
        self.is_full = false;
        self.is_spent = false;
    }

    pub fn mark_spent(&mut self) {
        self.is_spent = true;
    }

    /// Gets ready for more of the same batch, or for the next, if that one had no update.
    pub fn open(&mut self) -> &mut Self {
        if self.is_spent {
            self.forget();
        }
        self
    }

    /// The slots for a pass of that many tokens, if there is room.
    pub fn reserve(&mut self, tokens: usize) -> Option<Range<usize>> {
        self.is_full |= self.used + tokens > self.space.tokens();
        if self.is_full {
            return None;
        }
        self.used += tokens;
        Some(self.used - tokens..self.used)
    }

    pub fn rows(&self, rows: Range<usize>) -> StashRows<'_> {
        StashRows { space: &self.space, rows }
    }
}

impl StashRows<'_> {
    /// The residual stream before a layer, or after the last.
    pub fn stream(&self, layer: usize) -> Activations {
        self.space.streams[layer].rows(self.rows.clone())
    }

    /// `None` for a layer of which only the input is stashed.
    pub fn layer(&self, layer: usize) -> Option<LayerSpace> {
        Some(self.space.layers.get(layer)?.rows(self.rows.clone()))
    }
}
