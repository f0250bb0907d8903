//! Records that operations take. Those that are `Pod` travel inside [`Words`] or [`Floats`] buffers.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{Activations, Dither, Floats, Words};

/// The type of the weights that products read. Sums are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Bf16,
    F32,
}

impl Precision {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// A weight as products read it, and as it is saved.
    pub fn round_weight(self, weight: f32, dither: Dither) -> f32 {
        match self {
            Self::Bf16 => dither.round(weight),
            Self::F32 => weight,
        }
    }

    /// The nearest value that this precision holds, which is how activations round.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Bf16 => half::bf16::from_f32(value).to_f32(),
            Self::F32 => value,
        }
    }
}

/// What a product is added to.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    Zero,
    /// One row, for every row.
    Bias(Floats),
    Residual(Activations),
    /// What the output holds.
    Output,
}

/// `f(gate) * x`. The gate has the shape of `x`, or one column, which then opens the whole row.
#[derive(Clone, Copy, Debug)]
pub struct Gated {
    pub f: Nonlinearity,
    pub gate: Activations,
    pub x: Activations,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Nonlinearity {
    Identity,
    Sigmoid,
    Silu,
    /// In the form with tanh.
    Gelu,
}

impl Gated {
    /// For rows that hold the gates, and then the values that they open.
    pub fn of_halves(f: Nonlinearity, both: Activations) -> Self {
        let width = both.cols / 2;
        Self { f, gate: both.columns(0..width), x: both.columns(width..both.cols) }
    }
}

/// Queries `[tokens, heads * head_dim]`, keys and values `[tokens, kv_heads * head_dim]`.
#[derive(Clone, Copy, Debug)]
pub struct Qkv {
    pub q: Activations,
    pub k: Activations,
    pub v: Activations,
    pub head_dim: usize,
    /// Multiplies the products of queries and keys.
    pub scale: f32,
    /// How many of the latest tokens a token sees, itself included. `None` is all.
    pub window: Option<usize>,
    /// Whether activations that are f32 are multiplied so, even where bf16 would be faster.
    pub keeps_f32: bool,
}

impl Qkv {
    pub fn heads(&self) -> usize {
        self.q.cols / self.head_dim
    }

    pub fn kv_heads(&self) -> usize {
        self.k.cols / self.head_dim
    }

    /// How many consecutive query heads read one key head.
    #[inline]
    pub fn group(&self) -> usize {
        self.q.cols / self.k.cols
    }

    /// The first position that a token at `position` sees.
    #[inline]
    pub fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The `scale` of most models.
    pub fn usual_scale(head_dim: usize) -> f32 {
        (head_dim as f32).sqrt().recip()
    }
}

/// A token tree whose rows are in depth-first order. Two descriptions of it serve the two directions.
#[derive(Clone, Copy, Debug)]
pub struct Tree {
    /// [`Branch`] records that cover the rows in order: what each row sees.
    pub branches: Words,
    /// Row `j` and its descendants are exactly the rows `j..subtree_ends[j]`.
    pub subtree_ends: Words,
    /// How many ancestors each row has.
    pub positions: Words,
}

/// Rows `start..end`, each the child of the one before. The first is the child of row `fork - 1`, which lies
/// in branch `parent`; `fork` is 0 for a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Branch {
    pub start: u32,
    pub end: u32,
    pub parent: u32,
    pub fork: u32,
}

impl Branch {
    /// The rows from the root to this branch's row `end - 1`.
    pub fn path(&self, branches: &[Branch], end: usize) -> Vec<Range<usize>> {
        let mut path = Vec::new();
        let mut branch = self;
        let mut end = end;
        loop {
            path.push(branch.start as usize..end);
            if branch.fork == 0 {
                path.reverse();
                return path;
            }
            (branch, end) = (&branches[branch.parent as usize], branch.fork as usize);
        }
    }
}

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 16;

/// One layer's KV cache, and the sequences that a pass extends.
#[derive(Clone, Copy, Debug)]
pub struct PagedCache {
    /// `[pages, 2 * PAGE_TOKENS * kv_heads * head_dim]`. The layout within a page is the backend's own.
    pub pages: Activations,
    /// [`Span`] records that cover the pass's rows in order.
    pub spans: Words,
    /// Each sequence's pages in order, one sequence after another.
    pub tables: Words,
}

/// Rows `start..end` are one sequence's tokens from `position` on. Its pages are `tables[table..]`.
/// Empty spans may follow, one for each row that only pads a pass to [`Profile::row_multiple`](crate::Profile).
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start: u32,
    pub end: u32,
    pub position: u32,
    pub table: u32,
}

/// How to draw one token. Top-k narrows first, then top-p over what is left, then min-p. Ties keep the lower id.
///
/// Top-p needs no sorting. A token is drawn as if without it, and stands if the likelier ones hold less than `top_p`.
/// Otherwise the draw is made [`again`](Self::again) among those, which include all that top-p allows.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Draw {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub top_k: u32,
    /// The least probability, as a share of the likeliest token's. 0 is off.
    pub min_p: f32,
    /// Uniform over all of `u32`.
    pub random: u32,
}

impl Draw {
    /// What logits are multiplied by. Greedy decoding reports log-probabilities at temperature 1.
    pub fn logit_scale(temperature: f32) -> f32 {
        if temperature == 0.0 { 1.0 } else { temperature.recip() }
    }

    /// Where the draw falls in the cumulative distribution, which runs in order of id.
    pub fn quantile(&self) -> f64 {
        (f64::from(self.random) + 0.5) / (1u64 << 32) as f64
    }

    /// With the next random number.
    pub fn again(self) -> Self {
        // A step of the golden ratio, and then MurmurHash3's finaliser.
        let hash = self.random.wrapping_add(0x9e37_79b9);
        let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
        let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        Self { random: hash ^ hash >> 16, ..self }
    }
}

/// What the head knows of one target.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Score {
    pub logp: f32,
    pub entropy: f32,
    /// The logarithm of the softmax's denominator, kept for the backward pass.
    pub log_sum: f32,
}

/// The loss's derivatives by one target's [`Score`].
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Slope {
    pub logp: f32,
    pub entropy: f32,
}

/// The same range of the four flat training arrays.
#[derive(Clone, Copy, Debug)]
pub struct AdamState {
    pub weights: Floats,
    pub gradients: Floats,
    pub mean: Floats,
    pub variance: Floats,
}

impl AdamState {
    pub fn range(&self, range: Range<usize>) -> Self {
        let [weights, gradients, mean, variance] = self.arrays().map(|array| array.flat(range.clone()));
        Self { weights, gradients, mean, variance }
    }

    pub fn arrays(&self) -> [Floats; 4] {
        [self.weights, self.gradients, self.mean, self.variance]
    }
}

/// The constants of one AdamW update.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AdamStep {
    /// Multiplies the gradient: norm clipping.
    pub gradient_scale: f32,
    /// Learning rate times weight decay.
    pub decay: f32,
    /// 1 - beta1 and 1 - beta2.
    pub mean_rate: f32,
    pub variance_rate: f32,
    /// Learning rate over the mean's bias correction.
    pub step_size: f32,
    /// One over the square root of the variance's bias correction.
    pub deviation_scale: f32,
    pub eps: f32,
}

impl AdamStep {
    /// Updates one parameter and clears its gradient.
    #[inline(always)]
    pub fn apply(&self, weight: &mut f32, gradient: &mut f32, mean: &mut f32, variance: &mut f32) {
        let g = std::mem::take(gradient) * self.gradient_scale;
        // Moments that get no gradient decay for ever, and subnormal arithmetic is very slow.
        let flush = |x: f32| if x.abs() < 1e-30 { 0.0 } else { x };
        *mean = flush(*mean + self.mean_rate * (g - *mean));
        *variance = flush(*variance + self.variance_rate * (g * g - *variance));
        *weight -= self.decay * *weight
            + self.step_size * *mean / (variance.sqrt() * self.deviation_scale + self.eps);
    }
}
