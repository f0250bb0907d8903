//! The activations that the sampler leaves for the trainer, whose forward pass would only compute them again.
//!
//! This holds only where a token's result depends on its context alone. The gradient is then the same to the bit,
//! whether the trainer finds its tokens here or not.

use std::collections::HashMap;
use std::ops::Range;

use cohort_ops::Activations;

use crate::decoder::LayerSpace;
use crate::memory::StashSpace;

/// The row of a token's activations.
pub type Slot = u32;

pub struct Stash {
    pub space: StashSpace,
    /// A token's slot, by that of the token before it and its own id.
    slots: HashMap<(Option<Slot>, u32), Slot>,
    used: usize,
    /// Once a pass has not fitted, later ones would lack their context.
    is_full: bool,
    /// Whether the trainer has had its turn since it was filled, so that what is sampled next is another batch.
    is_spent: bool,
    pub reused_tokens: usize,
}

/// How far the stash has followed one sequence, so that each new token costs one look-up.
#[derive(Clone, Copy, Default)]
pub struct Trail {
    tokens: usize,
    last_slot: Option<Slot>,
}

/// The rows that one pass of the sampler computes into.
pub struct StashRows<'a> {
    space: &'a StashSpace,
    rows: Range<usize>,
}

impl Stash {
    pub fn new(space: StashSpace) -> Self {
        Self { space, slots: HashMap::new(), used: 0, is_full: false, is_spent: false, reused_tokens: 0 }
    }

    /// For when its memory or the weights change.
    pub fn forget(&mut self) {
        self.slots.clear();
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

    /// Notes that `slots` will hold the last of a sequence's `tokens`.
    pub fn record(&mut self, trail: &mut Trail, tokens: &[u32], slots: Range<usize>) {
        let first_new = tokens.len() - slots.len();
        for (position, &token) in tokens.iter().enumerate().skip(trail.tokens) {
            let key = (trail.last_slot, token);
            trail.last_slot = Some(match position.checked_sub(first_new) {
                Some(offset) => *self.slots.entry(key).or_insert((slots.start + offset) as Slot),
                // It came from the cache, which only this stash's own passes have filled.
                None => self.slots[&key],
            });
            trail.tokens += 1;
        }
    }

    pub fn find(&self, before: Option<Slot>, token: u32) -> Option<Slot> {
        self.slots.get(&(before, token)).copied()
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
