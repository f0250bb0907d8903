//! What the engine must know of a kind of device to plan its work.

use crate::Precision;

/// With fewer rows in a chunk, the output layer would wait for its weights.
const FEWEST_HEAD_ROWS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub precision: Precision,
    /// How [`Activations`](crate::Activations) are stored.
    pub activations: Precision,
    /// What attention rounds the factors of its products to, its weights among them.
    pub attention: Precision,
    /// Whether a token's forward result depends on its context alone, so that sampler and trainer agree to the bit.
    pub is_exact: bool,
    /// Whether what waits in the host's memory takes none of the device's.
    pub has_own_memory: bool,
    pub largest_head: usize,
    /// Of the keys and of the values of the gated delta rule.
    pub largest_recurrent_head: usize,
    /// How far apart rows of this many activations should begin.
    pub stride: fn(usize) -> usize,
    /// Memory for all that the plan does not list.
    pub reserve_bytes: u64,
    /// And what a connection to other ranks adds to that.
    pub link_bytes: u64,
    /// A larger micro-batch than this is no faster.
    pub ample_tokens: usize,
    /// An adapter is chosen to save memory, and its small gradient makes more micro-batches cheap.
    pub ample_tokens_with_adapter: usize,
    /// An expert's weights are read for only its share of the tokens.
    pub ample_tokens_with_experts: usize,
    /// Below this, recomputing is faster than making the micro-batch smaller still.
    pub few_tokens: usize,
    /// The most logits and the most targets in one chunk of the head.
    pub chunk_logits: usize,
    pub chunk_targets: usize,
    /// Tokens in one pass of the sampler, and the most sequences in it.
    pub pass_tokens: usize,
    pub most_sequences: usize,
    /// Enough sequences at once that sampling is bound by arithmetic, not by reading the weights.
    pub busy_sequences: usize,
    /// A pass that only decodes is padded to a multiple of this many rows.
    pub row_multiple: usize,
}

impl Profile {
    /// The most targets in one chunk of the head. Its logits take the same memory however long the batch is.
    pub fn head_rows(&self, vocabulary: usize) -> usize {
        (self.chunk_logits / vocabulary).clamp(FEWEST_HEAD_ROWS, self.chunk_targets)
    }

    /// How many activations take the room of that many f32 values.
    pub fn activations_in(&self, floats: usize) -> usize {
        floats * size_of::<f32>() / self.activations.bytes()
    }

    pub fn cpu(precision: Precision) -> Self {
        Self {
            precision,
            activations: Precision::F32,
            attention: Precision::F32,
            is_exact: true,
            has_own_memory: false,
            largest_head: usize::MAX,
            largest_recurrent_head: usize::MAX,
            // Rows begin on a cache line. With a round stride, a column would fall in a single cache set.
            stride: |cols| cols.next_multiple_of(16) + if cols.is_multiple_of(256) { 16 } else { 0 },
            // The program, the tokenizer, the data and the backend's working space.
            reserve_bytes: 200_000_000,
            link_bytes: 100_000_000,
            ample_tokens: 1280,
            ample_tokens_with_adapter: 768,
            ample_tokens_with_experts: 2560,
            few_tokens: 256,
            chunk_logits: 32 << 20,
            chunk_targets: 512,
            pass_tokens: 512,
            most_sequences: 256,
            busy_sequences: 32,
            row_multiple: 1,
        }
    }
}
