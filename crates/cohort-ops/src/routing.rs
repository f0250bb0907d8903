//! What the operations of a mixture of experts take. Routing stays on the device, so that a GPU can replay a pass.
//!
//! Each token makes `k` choices, and choice `j` of token `t` has the number `t * k + j`. The experts' products have
//! a row for each choice, grouped by expert, and within a group in the order of those numbers.

use crate::Words;

/// In [`Routing::choices`], for a token whose experts are yet to be chosen.
pub const UNCHOSEN: u32 = u32::MAX;

/// The most experts in a layer, and the most that one token chooses.
pub const MOST_EXPERTS: usize = 1024;
pub const MOST_CHOICES: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// `[tokens, k]`, perhaps with a stride: the experts with the highest logits, highest first. Ties keep the lower one.
    pub choices: Words,
    /// Whether a token keeps the choices that it has already, unless the first is [`UNCHOSEN`].
    pub keeps_choices: bool,
    /// Whether a choice's weight is its softmax among the token's choices, and not among all experts.
    pub renormalises: bool,
    pub groups: Groups,
}

#[derive(Clone, Copy, Debug)]
pub struct Groups {
    /// The rows of expert `e` are `starts[e]..starts[e + 1]`.
    pub starts: Words,
    /// These three have an entry for each choice, or row.
    pub row_of_choice: Words,
    pub choice_of_row: Words,
    pub token_of_row: Words,
}
