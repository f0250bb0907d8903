//! What the operations of a recurrent layer take: a short convolution, and the gated delta rule.

use bytemuck::{Pod, Zeroable};

use crate::{Activations, Floats, Tree, Words};

/// Where the rows of a pass find those that came before them.
#[derive(Clone, Copy, Debug)]
pub enum Past {
    /// Among the rows themselves.
    Tree(Tree),
    Cache(StateCache),
}

/// What one operation remembers of each sequence, and the sequences that a pass extends.
#[derive(Clone, Copy, Debug)]
pub struct StateCache {
    /// A row for each slot. It holds f32 values whatever the activations are, in a layout of the backend's own, so only
    /// the operation can read or copy it.
    pub states: Activations,
    /// [`Span`](crate::Span) records, as in [`PagedCache`](crate::PagedCache). A span at position 0 starts from zeros.
    pub spans: Words,
    /// A [`StateSlots`] for each span.
    pub slots: Words,
}

/// A span goes on from the state in one slot, and leaves its own in another or in the same. Several spans may read one
/// slot, but none reads a slot that another writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct StateSlots {
    pub from: u32,
    pub to: u32,
}

/// The inputs of the gated delta rule, or their gradients. Each value head has a state `S`, `[key_dim, value_dim]`:
///
/// ```text
/// k = unit(k)        q = unit(q) / sqrt(key_dim)        unit(x) = x / sqrt(x·x + UNIT_EPS)
/// S = S * exp(-exp(A_log) * softplus(a + dt_bias))
/// S = S + k * (sigmoid(b) * (v - Sᵀk))ᵀ
/// out = Sᵀq
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Delta {
    /// These two are `[tokens, key_heads * key_dim]`. Consecutive value heads share a key head.
    pub q: Activations,
    pub k: Activations,
    /// `[tokens, value_heads * value_dim]`.
    pub v: Activations,
    /// These two are `[tokens, value_heads]`.
    pub a: Activations,
    pub b: Activations,
    /// Each value head's `A_log`, and then each one's `dt_bias`.
    pub decay: Floats,
    pub key_dim: usize,
}

impl Delta {
    pub const UNIT_EPS: f32 = 1e-6;

    pub fn key_heads(&self) -> usize {
        self.k.cols / self.key_dim
    }

    pub fn value_heads(&self) -> usize {
        self.a.cols
    }

    pub fn value_dim(&self) -> usize {
        self.v.cols / self.value_heads()
    }

    /// How many consecutive value heads read one key head.
    pub fn group(&self) -> usize {
        self.value_heads() / self.key_heads()
    }

    /// The f32 values in one sequence's state. A backend may pad `value_dim` to a multiple of 32.
    pub fn state_floats(value_heads: usize, key_dim: usize, value_dim: usize) -> usize {
        value_heads * key_dim * value_dim.next_multiple_of(32)
    }
}
