//! The sizes of a micro-batch, the KV cache and the stash, and the bytes that they come to.

use std::fmt;

use cohort_ops::Profile;
use serde::{Deserialize, Serialize};

use crate::Error;

/// What the engine will be asked to do. `longest_row` counts prompt and completion, and `sequences` is how many
/// are worth sampling at once, on one rank. `fresh_tokens` is the most that a rank samples for an update of the
/// same weights, prompts included, or 0 if that is not known. `group` is the largest, if that is known.
#[derive(Clone, Copy, Debug)]
pub enum Workload {
    Inference {
        longest_row: usize,
        sequences: usize,
    },
    Training {
        longest_row: usize,
        sequences: usize,
        reference: bool,
        ranks: usize,
        fresh_tokens: usize,
        group: Option<GroupTokens>,
    },
}

/// The tokens of rows that go on from one prompt.
#[derive(Clone, Copy, Debug)]
pub struct GroupTokens {
    pub prompt: usize,
    /// Of the other groups, few have a longer prompt than this.
    pub usual_prompt: usize,
    /// Of all its rows together.
    pub completions: usize,
}

/// How the trainer cuts up a batch, which decides how its gradient is rounded.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Split {
    /// A row that is longer than this still runs whole.
    pub micro_batch_tokens: usize,
    /// Whether each layer is run again before its backward pass, instead of being kept.
    pub recompute: bool,
    /// If this is more, a micro-batch may grow to it where a cut would have a long prefix computed again.
    #[serde(default)]
    pub stretched_tokens: usize,
}

impl GroupTokens {
    /// How many times as many tokens are computed as the group has, in micro-batches of that `size`.
    pub(super) fn repetition(self, size: usize) -> f64 {
        let micro_batches = self.completions.div_ceil(size.saturating_sub(self.prompt).max(1));
        (micro_batches * self.prompt + self.completions) as f64 / (self.prompt + self.completions) as f64
    }
}

/// A run folder's `plan.json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MemoryPlan {
    #[serde(flatten)]
    pub split: Split,
    pub cache_pages: usize,
    /// Whether the cache lies in the gradient's buffer, which is idle while sampling.
    pub cache_in_gradients: bool,
    /// Whether the reference waits in the host's memory, and takes the policy's place to score.
    pub parks_reference: bool,
    /// The stash holds every layer's input for this many tokens, and the products of this many layers.
    pub stash_tokens: usize,
    pub stash_layers: usize,
    pub(crate) longest_row: usize,
    pub sequences: usize,
    pub training: bool,
    pub(crate) reference: bool,
    pub(super) ranks: usize,
    pub(super) weight_bytes: u64,
    pub(super) gradient_bytes: u64,
    /// This rank's shard of the master weights and of Adam's two moments.
    pub(super) optimizer_bytes: u64,
    pub(super) workspace_bytes: u64,
    pub(super) other_bytes: u64,
    #[serde(skip)]
    pub(crate) profile: Profile,
}

impl MemoryPlan {
    pub fn total_bytes(&self) -> u64 {
        self.parts().iter().map(|(_, bytes)| bytes).sum()
    }

    /// The most tokens in one pass of the trainer.
    pub(crate) fn tree_tokens(&self) -> usize {
        self.split.micro_batch_tokens.max(self.split.stretched_tokens).max(self.longest_row)
    }

    pub(crate) fn padded_sequences(&self) -> usize {
        self.sequences.next_multiple_of(self.profile.row_multiple)
    }

    /// For a model with recurrent layers: a state for each running sequence, and some for others to start from.
    pub(crate) fn state_slots(&self) -> usize {
        self.sequences + self.sequences / 2 + 2
    }

    /// In activations.
    pub(super) fn gradient_buffer_len(&self) -> usize {
        self.gradient_bytes as usize / self.profile.activations.bytes()
    }

    /// For the least of all plans, when even that is over the budget.
    pub(super) fn too_large(&self, budget_bytes: u64, thriftier_ways: &str) -> Error {
        let least = (self.total_bytes() as f64 / 1e7).ceil() / 100.0;
        Error::TooLarge {
            cause: format!(
                "a memory budget of {} GB is too small: the least that fits is {least} GB ({})",
                (budget_bytes as f64 / 1e6).floor() / 1e3,
                self.listed_parts()
            ),
            least,
            cuts: format!("{thriftier_ways}fewer tokens or a smaller model"),
        }
    }

    fn parts(&self) -> [(&'static str, u64); 5] {
        [
            ("weights", self.weight_bytes),
            ("gradient", self.gradient_bytes),
            ("optimiser", self.optimizer_bytes),
            ("activations and cache", self.workspace_bytes),
            ("other", self.other_bytes),
        ]
    }

    fn listed_parts(&self) -> String {
        let shown = self.parts().into_iter().filter(|&(_, bytes)| bytes > 0);
        Vec::from_iter(shown.map(|(name, bytes)| format!("{name} {:.2}", gigabytes(bytes)))).join(", ")
    }
}

fn gigabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e9
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let each = if self.ranks > 1 { format!(" on each of {} ranks", self.ranks) } else { String::new() };
        write!(f, "{:.2} GB{each} ({})", gigabytes(self.total_bytes()), self.listed_parts())?;
        if self.training {
            let Split { micro_batch_tokens, recompute, stretched_tokens } = self.split;
            write!(f, ", micro-batches of {micro_batch_tokens} tokens")?;
            if stretched_tokens > micro_batch_tokens {
                write!(f, " (up to {stretched_tokens} where rows share a long prompt)")?;
            }
            if recompute {
                write!(f, ", recomputed")?;
            }
        }
        if self.parks_reference {
            let parked = gigabytes(self.optimizer_bytes / 3);
            write!(f, ", and the reference in {parked:.2} GB of the host's memory")?;
        }
        Ok(())
    }
}
