//! The operations a device provides.

use crate::{
    Activations, AdamState, AdamStep, Delta, Dither, Encoding, Floats, Gated, Matrix, PagedCache, Past,
    Profile, Qkv, Ranks, Result, Routing, StackedTensor, Start, Tree, Words,
};

/// [`Backend::pack`] takes a matrix in pieces that begin at multiples of this many rows, counted within an expert.
pub const PACK_ROWS: usize = 64;

/// A device that runs a decoder.
///
/// Buffers are allocated once, start as zeros and live as long as the backend. Operations take effect in the
/// order given and may be queued: only the methods that return a value wait, and they report any
/// failure before them. An output never overlaps another
/// operand. `d_x` is the loss's gradient by `x`; an operation overwrites its output unless it says "adds".
/// Shapes that do not fit are a fault of the caller, and panic.
pub trait Backend: Send {
    fn profile(&self) -> Profile;

    /// Repeats the operations that were recorded under `key`, and says so. Otherwise the caller gives them, with
    /// no transfer among them, and then calls [`Self::end_recording`]. A backend need not record anything.
    fn replay(&mut self, _key: usize) -> bool {
        false
    }
    fn end_recording(&mut self) {}
    /// Waits for all that is queued.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn alloc_floats(&mut self, len: usize) -> Result<Floats>;
    fn alloc_words(&mut self, len: usize) -> Result<Words>;
    fn alloc_activations(&mut self, len: usize) -> Result<Activations>;
    fn alloc_matrix(
        &mut self,
        rows: usize,
        cols: usize,
        experts: usize,
        encoding: Encoding,
    ) -> Result<Matrix>;
    /// The memory of a whole buffer, as activations. Writing either spoils the other.
    fn lend(&mut self, floats: Floats) -> Activations {
        Activations::whole(floats.buffer, floats.len())
    }

    /// Transfers take contiguous views.
    fn write_floats(&mut self, to: Floats, values: &[f32]);
    fn write_words(&mut self, to: Words, values: &[u32]);
    fn write_activations(&mut self, to: Activations, values: &[f32]);
    fn read_floats(&mut self, from: Floats) -> Result<Vec<f32>>;
    fn read_words(&mut self, from: Words) -> Result<Vec<u32>>;
    fn read_activations(&mut self, from: Activations) -> Result<Vec<f32>>;

    fn clear_floats(&mut self, x: Floats);
    fn clear(&mut self, x: Activations);
    fn copy(&mut self, from: Activations, to: Activations);
    /// Adds `from` to `to`.
    fn add(&mut self, from: Activations, to: Activations);
    /// Multiplies `x` in place.
    fn scale(&mut self, x: Activations, factor: f32);

    /// Sets the rows of `matrix` from `first_row` on, in its encoding. `stack` covers the whole matrix.
    fn pack(&mut self, from: Floats, matrix: Matrix, first_row: usize, stack: &[StackedTensor]);
    /// Copies a vector of weights, in the compute precision if there is a `dither`, and then adds `plus` to each.
    fn round(&mut self, from: Floats, to: Floats, dither: Option<Dither>, plus: f32);

    /// `out[i] = table[tokens[i]]`.
    fn embed(&mut self, table: Matrix, tokens: Words, out: Activations);
    /// Adds to `d_table`.
    fn embed_backward(&mut self, tokens: Words, d_out: Activations, d_table: Floats);

    /// `out[i] = x[rows[i]]`.
    fn gather(&mut self, x: Activations, rows: Words, out: Activations);
    /// Adds to `d_x`.
    fn gather_backward(&mut self, rows: Words, d_out: Activations, d_x: Activations);

    /// Deals out the runs of `width` columns in `x`: the first to `halves[0]`, the second to `halves[1]`, and so on.
    fn unzip(&mut self, x: Activations, width: usize, halves: [Activations; 2]);
    /// Undoes [`Self::unzip`], and so is its backward too.
    fn zip(&mut self, halves: [Activations; 2], width: usize, x: Activations);

    /// Normalises each run of `weight.len()` columns: a whole row, or one head.
    fn rms_norm(&mut self, x: Activations, weight: Floats, eps: f32, out: Activations);
    /// Adds to `d_x` and to `d_weight`.
    fn rms_norm_backward(
        &mut self,
        x: Activations,
        weight: Floats,
        eps: f32,
        d_out: Activations,
        d_x: Activations,
        d_weight: Floats,
    );

    /// `out = start + x · weightᵀ`.
    fn linear(&mut self, x: Activations, weight: Matrix, start: Start, out: Activations);
    /// `d_x = start + d_out · weight`.
    fn linear_backward_input(&mut self, weight: Matrix, d_out: Activations, start: Start, d_x: Activations);
    /// Adds to `d_weight`.
    fn linear_backward_weight(&mut self, x: Activations, d_out: Activations, d_weight: Floats);
    /// Adds to `d_bias`.
    fn linear_backward_bias(&mut self, d_out: Activations, d_bias: Floats);

    /// Row `i` of `out` is the cosines, then the sines, of `positions[i] * frequencies`, each times `factor`.
    fn rotations(&mut self, positions: Words, frequencies: Floats, factor: f32, out: Floats);
    /// Turns the first `rotations.cols` values of every head of `x` in place, pairing their first half with their second.
    fn rope(&mut self, x: Activations, head_dim: usize, rotations: Floats);
    fn rope_backward(&mut self, d_x: Activations, head_dim: usize, rotations: Floats);

    fn gate(&mut self, gated: Gated, out: Activations);
    fn gate_backward(&mut self, gated: Gated, d_out: Activations, d_gate: Activations, d_x: Activations);

    /// Each row attends to itself and its ancestors. `log_sums`, `[rows, heads]`, is kept for the backward.
    fn tree_attention(&mut self, qkv: Qkv, tree: Tree, out: Activations, log_sums: Floats);
    fn tree_attention_backward(
        &mut self,
        qkv: Qkv,
        tree: Tree,
        out: Activations,
        log_sums: Floats,
        d_out: Activations,
        d_qkv: Qkv,
    );
    /// Stores the rows' keys and values in the cache; each row then attends to its sequence so far.
    fn paged_attention(&mut self, qkv: Qkv, cache: PagedCache, out: Activations);

    /// A causal convolution of each column, and then SiLU. `taps` is `[columns, width]`, and its last column meets the
    /// row itself. A state is `width - 1` rows of `x`.
    fn convolve(&mut self, x: Activations, taps: Floats, past: Past, out: Activations);
    /// Spoils `d_out`, and adds to `d_taps` if there is one.
    fn convolve_backward(
        &mut self,
        x: Activations,
        taps: Floats,
        tree: Tree,
        d_out: Activations,
        d_x: Activations,
        d_taps: Option<Floats>,
    );
    /// A state has [`Delta::state_floats`] values.
    fn delta_rule(&mut self, delta: Delta, past: Past, out: Activations);
    /// Adds to `d_delta.decay`.
    fn delta_rule_backward(&mut self, delta: Delta, tree: Tree, d_out: Activations, d_delta: Delta);

    /// Chooses each token's experts by its `logits`, groups the choices, and writes `weights`, `[rows, 1]`.
    fn route(&mut self, logits: Activations, routing: Routing, weights: Activations);
    /// For the choices and groups that [`Self::route`] has left.
    fn route_backward(
        &mut self,
        logits: Activations,
        routing: Routing,
        d_weights: Activations,
        d_logits: Activations,
    );
    /// A token's row of `out` is `start`, which is no bias, and the rows of `x` that its choices have.
    fn sum_choices(&mut self, x: Activations, row_of_choice: Words, start: Start, out: Activations);
    /// The three products of a linear layer, with each expert's matrix for its own rows. `starts` is as in
    /// [`Groups`](crate::Groups), and `start` is `Zero` or `Output`.
    fn expert_linear(
        &mut self,
        x: Activations,
        weight: Matrix,
        starts: Words,
        start: Start,
        out: Activations,
    );
    fn expert_linear_backward_input(
        &mut self,
        weight: Matrix,
        starts: Words,
        d_out: Activations,
        start: Start,
        d_x: Activations,
    );
    /// Adds to `d_weight`, which has the rows of all experts.
    fn expert_linear_backward_weight(
        &mut self,
        x: Activations,
        starts: Words,
        d_out: Activations,
        d_weight: Floats,
    );

    /// Writes a [`Score`](crate::Score) for `tokens[i]` under `softmax(logits[i] * scale)`.
    fn log_probs(&mut self, logits: Activations, tokens: Words, scale: f32, scores: Floats);
    /// Replaces `logits` by their gradient, given a [`Slope`](crate::Slope) for each row.
    fn log_probs_backward(
        &mut self,
        logits: Activations,
        tokens: Words,
        scale: f32,
        scores: Floats,
        slopes: Floats,
    );
    /// Draws an id below `decodable` for each row by its [`Draw`](crate::Draw). `logp` is what
    /// [`log_probs`](Self::log_probs) gives for it: narrowing the draw does not change it.
    fn sample(&mut self, logits: Activations, draws: Words, decodable: usize, tokens: Words, logp: Floats);

    fn sum_of_squares(&mut self, x: Floats) -> Result<f64>;
    /// Applies [`AdamStep::apply`] to every parameter.
    fn adamw(&mut self, state: AdamState, step: AdamStep);

    /// As [`Collective::reduce_scatter`](crate::Collective::reduce_scatter), on the device.
    fn reduce_scatter(&mut self, ranks: &Ranks, array: Floats);
    /// Fills `array` with every rank's `own`, which may be its shard of `array`.
    fn all_gather(&mut self, ranks: &Ranks, own: Floats, array: Floats);
}
