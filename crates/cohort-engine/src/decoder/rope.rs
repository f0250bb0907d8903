//! The rotary position embedding.

use std::sync::Arc;

use cohort_ops::{Backend, Floats, Words};

use crate::Result;

/// It turns a pair of values for each frequency. The rest of a head stays as it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Arc<[f32]>,
    /// Multiplies what is turned.
    pub factor: f32,
}

/// A rotary embedding on its device.
pub struct Rotations {
    frequencies: Floats,
    factor: f32,
    /// The cosines and sines for each token of the pass.
    turns: Floats,
}

impl Rope {
    /// How many values of each head it turns.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }
}

impl Rotations {
    pub fn alloc(backend: &mut dyn Backend, rope: &Rope, tokens: usize) -> Result<Self> {
        let frequencies = backend.alloc_floats(rope.frequencies.len())?;
        backend.write_floats(frequencies, &rope.frequencies);
        let turns = backend.alloc_floats(tokens * rope.width())?.shaped(0, tokens, rope.width());
        Ok(Self { frequencies, factor: rope.factor, turns })
    }

    pub fn compute(&self, backend: &mut dyn Backend, positions: Words) {
        backend.rotations(positions, self.frequencies, self.factor, self.of(positions.len()));
    }

    pub fn of(&self, tokens: usize) -> Floats {
        self.turns.top(tokens)
    }
}
