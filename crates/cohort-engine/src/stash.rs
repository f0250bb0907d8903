//! The activations that the sampler leaves for the trainer, whose forward pass would only compute them again.
//!
//! This holds only where a token's result depends on its context alone. The gradient is then the same to the bit,
//! whether the trainer finds its tokens here or not.

use std::collections::HashMap;
use std::ops::Range;

use cohort_ops::Activations;

use crate::workspace::{Kept, StashSpace};

/// The row of a token's activations.
pub type Slot = u32;

pub struct Stash {
    pub space: StashSpace,
    /// A token's slot, by that of the token before it and its own id.
    slots: HashMap<(Option<Slot>, u32), Slot>,
    used: usize,
    is_filling: bool,
    pub reused_tokens: usize,
}

impl Stash {
    pub fn new(space: StashSpace) -> Self {
        Self { space, slots: HashMap::new(), used: 0, is_filling: false, reused_tokens: 0 }
    }

    /// Takes what the sampler computes from now on.
    pub fn open(&mut self) {
        self.forget();
        self.is_filling = true;
    }

    pub fn close(&mut self) {
        self.is_filling = false;
    }

    /// For when its memory or the weights change.
    pub fn forget(&mut self) {
        self.slots.clear();
        (self.used, self.is_filling) = (0, false);
    }

    /// Makes room for a pass, if it is open and has any. A span is a sequence, and how many of its last tokens are new.
    pub fn admit<'a>(
        &mut self,
        rows: usize,
        spans: impl Iterator<Item = (&'a [u32], usize)>,
    ) -> Option<Shelf<'_>> {
        self.is_filling &= self.used + rows <= self.space.tokens();
        if !self.is_filling {
            return None;
        }
        let start = self.used;
        for (tokens, new) in spans {
            let (known, new) = tokens.split_at(tokens.len() - new);
            if let Some(mut last) =
                known.iter().try_fold(None, |last, &token| self.find(last, token).map(Some))
            {
                for (slot, &token) in (self.used as Slot..).zip(new) {
                    last = Some(*self.slots.entry((last, token)).or_insert(slot));
                }
            }
            self.used += new.len();
        }
        Some(Shelf { space: &self.space, rows: start..self.used })
    }

    pub fn find(&self, before: Option<Slot>, token: u32) -> Option<Slot> {
        self.slots.get(&(before, token)).copied()
    }
}

/// The rows that one pass of the sampler computes into.
pub struct Shelf<'a> {
    space: &'a StashSpace,
    rows: Range<usize>,
}

impl Shelf<'_> {
    /// The residual stream before a layer, or after the last.
    pub fn stream(&self, layer: usize) -> Activations {
        self.space.streams[layer].rows(self.rows.clone())
    }

    /// What a layer does not stash goes to `working`.
    pub fn kept(&self, layer: usize, working: Kept) -> Kept {
        let stashed = self.space.kept.get(layer);
        stashed.map_or(working, |kept| Kept { attended: working.attended, ..kept.rows(self.rows.clone()) })
    }
}
