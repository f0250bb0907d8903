//! All the activations, carved from one buffer.
//!
//! The sampler and the trainer take turns, so they carve the same memory: the KV cache lies where the trainer
//! keeps its layers. The memory plan measures a workspace by carving it from a buffer that does not exist.

use std::ops::Range;

use cohort_ops::{Activations, PAGE_TOKENS, Profile};

use crate::ModelConfig;

/// Hands out consecutive rectangles of a buffer.
pub struct Carver {
    buffer: Activations,
    stride: fn(usize) -> usize,
    used: usize,
}

impl Carver {
    pub fn new(profile: &Profile, buffer: Activations) -> Self {
        Self { buffer, stride: profile.stride, used: 0 }
    }

    pub fn endless(profile: &Profile) -> Self {
        Self::new(profile, Activations::whole(0, usize::MAX))
    }

    /// How many values `carve` takes.
    pub fn measure<T>(profile: &Profile, carve: impl FnOnce(&mut Self) -> T) -> usize {
        let mut carver = Self::endless(profile);
        carve(&mut carver);
        carver.used
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Goes on from `start` values into the buffer.
    pub fn at(self, start: usize) -> Self {
        Self { used: start, ..self }
    }

    fn take(&mut self, rows: usize, cols: usize) -> Activations {
        let stride = (self.stride)(cols);
        self.used += rows * stride;
        self.buffer.shaped(self.used - rows * stride, rows, stride).columns(0..cols)
    }
}

/// What a layer computes and its backward pass reads. Each has a row for every token.
#[derive(Clone, Copy)]
pub struct Kept {
    /// Queries, keys and values, side by side.
    pub projected: Activations,
    /// Queries and keys after RoPE. They stay in `projected`, unless a norm's backward needs them as they were.
    pub turned: Activations,
    pub attended: Activations,
    /// The residual stream between attention and the MLP.
    pub middle: Activations,
    pub gate_up: Activations,
}

/// What is cheaper to compute again than to keep.
#[derive(Clone, Copy)]
pub struct Passing {
    pub normed: Activations,
    pub gated: Activations,
    /// Between the two factors of an adapter, for as many as three projections.
    pub low: Activations,
}

/// One chunk of the head, with a row for each target.
#[derive(Clone, Copy)]
pub struct HeadSpace {
    pub picked: Activations,
    pub normed: Activations,
    pub d_picked: Activations,
    pub logits: Activations,
}

impl Kept {
    fn carve(carver: &mut Carver, config: &ModelConfig, tokens: usize) -> Self {
        let attended = carver.take(tokens, config.q_width());
        Self { attended, ..Self::carve_products(carver, config, tokens) }
    }

    /// With an `attended` of no columns.
    fn carve_products(carver: &mut Carver, config: &ModelConfig, tokens: usize) -> Self {
        let qk = config.q_width() + config.kv_width();
        let projected = carver.take(tokens, qk + config.kv_width());
        Self {
            projected,
            turned: if config.head_norms { carver.take(tokens, qk) } else { projected.columns(0..qk) },
            attended: projected.columns(0..0),
            middle: carver.take(tokens, config.hidden),
            gate_up: carver.take(tokens, 2 * config.intermediate),
        }
    }

    pub fn top(self, tokens: usize) -> Self {
        self.rows(0..tokens)
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        let [projected, turned, attended, middle, gate_up] =
            [self.projected, self.turned, self.attended, self.middle, self.gate_up]
                .map(|x| x.rows(rows.clone()));
        Self { projected, turned, attended, middle, gate_up }
    }
}

/// What every pass needs.
#[derive(Clone, Copy)]
pub struct Forward {
    /// The residual stream. A pass that keeps nothing runs every layer in it.
    pub stream: Activations,
    pub kept: Kept,
    pub passing: Passing,
    pub head: HeadSpace,
}

impl Forward {
    fn carve(carver: &mut Carver, config: &ModelConfig, [tokens, head_rows]: Rows) -> Self {
        let [picked, normed, d_picked] = [(); 3].map(|()| carver.take(head_rows, config.hidden));
        Self {
            head: HeadSpace { picked, normed, d_picked, logits: carver.take(head_rows, config.vocab_size) },
            stream: carver.take(tokens, config.hidden),
            kept: Kept::carve(carver, config, tokens),
            passing: Passing {
                normed: carver.take(tokens, config.hidden),
                gated: carver.take(tokens, config.intermediate),
                low: carver.take(tokens, config.adapter.as_ref().map_or(0, |adapter| 3 * adapter.rank)),
            },
        }
    }
}

/// The most tokens in a pass, and the most targets in a chunk of the head.
type Rows = [usize; 2];

pub struct SamplerSpace {
    pub forward: Forward,
    /// A row for each page of each layer.
    cache: Activations,
    pages: usize,
}

impl SamplerSpace {
    /// The cache lies after the rest, unless it has a place of its own.
    pub fn carve(
        carver: &mut Carver,
        place: Option<&mut Carver>,
        config: &ModelConfig,
        rows: Rows,
        pages: usize,
    ) -> Self {
        let forward = Forward::carve(carver, config, rows);
        Self { forward, cache: Self::cache(place.unwrap_or(carver), config, pages), pages }
    }

    pub fn cache(carver: &mut Carver, config: &ModelConfig, pages: usize) -> Activations {
        carver.take(config.layers * pages, 2 * PAGE_TOKENS * config.kv_width())
    }

    pub fn pages_of(&self, layer: usize) -> Activations {
        self.cache.rows(layer * self.pages..(layer + 1) * self.pages)
    }

    pub fn in_every_layer(&self, page: u32) -> Activations {
        self.cache.every(page as usize, self.pages)
    }
}

pub struct TrainerSpace {
    pub forward: Forward,
    pub backward: Option<Backward>,
}

pub struct Backward {
    /// Each layer's input. These and the next come last, so that the stash can lie in their place.
    pub inputs: Vec<Activations>,
    /// One for each layer, or none when a layer is run again before its backward pass.
    pub kept: Vec<Kept>,
    /// The gradients by what a layer keeps. `middle` is the gradient of the residual stream throughout.
    pub gradients: Kept,
}

impl TrainerSpace {
    /// `recompute` is `None` for a workspace that only scores.
    pub fn carve(carver: &mut Carver, config: &ModelConfig, rows: Rows, recompute: Option<bool>) -> Self {
        let (forward, [tokens, _]) = (Forward::carve(carver, config, rows), rows);
        let backward = recompute.map(|recompute| Backward {
            gradients: Kept::carve(carver, config, tokens),
            inputs: (0..config.layers).map(|_| carver.take(tokens, config.hidden)).collect(),
            kept: (0..if recompute { 0 } else { config.layers })
                .map(|_| Kept::carve(carver, config, tokens))
                .collect(),
        });
        Self { forward, backward }
    }
}

/// With a row for each token of a step.
pub struct StashSpace {
    /// The residual stream before each layer, and after the last.
    pub streams: Vec<Activations>,
    /// For the first layers. The others are run again from their input, and attention is in all.
    pub kept: Vec<Kept>,
}

impl StashSpace {
    pub fn carve(carver: &mut Carver, config: &ModelConfig, tokens: usize, layers: usize) -> Self {
        Self {
            streams: (0..=config.layers).map(|_| carver.take(tokens, config.hidden)).collect(),
            kept: (0..layers).map(|_| Kept::carve_products(carver, config, tokens)).collect(),
        }
    }

    pub fn tokens(&self) -> usize {
        self.streams[0].rows
    }
}
