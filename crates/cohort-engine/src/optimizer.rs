//! AdamW on f32 master weights, as PyTorch defines it. Each rank keeps and updates one shard of the flat layout.

use std::ops::Range;

use cohort_ops::{AdamState, AdamStep, Backend, Floats, Ranks};

use crate::Result;
use crate::weights::{ComputeWeights, Layout, MasterShard};

/// The settings of one update. Schedules are the caller's.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub lr: f64,
    /// How much of the gradient's mean, and of its square's, outlasts an update.
    pub betas: [f64; 2],
    pub eps: f64,
    /// Applies to matrices, and not to norms or biases.
    pub weight_decay: f64,
    /// 0 is off.
    pub max_grad_norm: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// Before clipping.
    pub grad_norm: f64,
    /// False when the gradient was not finite, and was dropped.
    pub applied: bool,
}

pub struct Optimizer {
    pub ranks: Ranks,
    /// Of the flat layout. The last shards may reach beyond its end, and are zero there.
    pub shard: Range<usize>,
    /// Over the shard. Its gradients lie in `buffer`.
    pub state: AdamState,
    pub updates: i32,
    /// The whole gradient. It is idle from an update to the next backward pass, and others borrow it then.
    pub buffer: Floats,
    /// Whether `buffer` is all zeros, as AdamW leaves it on one rank.
    is_clear: bool,
}

/// Shards begin on a cache line.
pub fn shard_len(parameters: usize, ranks: usize) -> usize {
    parameters.div_ceil(ranks).next_multiple_of(64)
}

impl Optimizer {
    pub fn alloc(backend: &mut dyn Backend, parameters: usize, ranks: Ranks) -> Result<Self> {
        let len = shard_len(parameters, ranks.count);
        let shard = ranks.own * len..(ranks.own + 1) * len;
        let buffer = backend.alloc_floats(len * ranks.count)?;
        let state = AdamState {
            weights: backend.alloc_floats(len)?,
            gradients: buffer.flat(shard.clone()),
            mean: backend.alloc_floats(len)?,
            variance: backend.alloc_floats(len)?,
        };
        // The first touch of fresh memory is slow. This way all threads share it, and not the one that reads the files.
        backend.clear_floats(state.weights);
        Ok(Self { ranks, shard, state, updates: 0, buffer, is_clear: true })
    }

    pub fn master(&self) -> MasterShard {
        MasterShard { range: self.shard.clone(), weights: self.state.weights }
    }

    /// Forgets all gradients so far. The weights stay.
    pub fn reset(&mut self, backend: &mut dyn Backend) {
        backend.clear_floats(self.state.mean);
        backend.clear_floats(self.state.variance);
        self.updates = 0;
    }

    /// A gradient of zeros, to be added to.
    pub fn begin_gradient(&mut self, backend: &mut dyn Backend) -> Floats {
        if !std::mem::take(&mut self.is_clear) {
            backend.clear_floats(self.buffer);
        }
        self.buffer
    }

    /// Notes that the buffer is about to hold something else.
    pub fn lend_buffer(&mut self) {
        self.is_clear = false;
    }

    /// All ranks' shards of an array. With several ranks, it lies in the gradient's buffer.
    pub fn gather(&mut self, backend: &mut dyn Backend, what: &str, own: Floats) -> Result<Floats> {
        if self.ranks.count == 1 {
            return Ok(own);
        }
        self.lend_buffer();
        self.together(backend, what, |backend| backend.all_gather(&self.ranks, own, self.buffer))?;
        Ok(self.buffer)
    }

    /// The same, for shards that the hosts hold.
    pub fn gather_from_host(&mut self, backend: &mut dyn Backend, own: &[f32]) -> Result<Floats> {
        self.lend_buffer();
        backend.write_floats(self.state.gradients, own);
        self.gather(backend, "the reference", self.state.gradients)
    }

    /// Makes `weights` those of the master.
    pub fn distribute(
        &mut self,
        backend: &mut dyn Backend,
        layout: &Layout,
        weights: &ComputeWeights,
    ) -> Result<()> {
        let master = self.gather(backend, "the new weights", self.state.weights)?;
        weights.set_all(backend, layout, master);
        Ok(())
    }

    /// Takes a step along what was added up since [`Self::begin_gradient`].
    pub fn update(
        &mut self,
        backend: &mut dyn Backend,
        layout: &Layout,
        weights: &ComputeWeights,
        adamw: AdamW,
    ) -> Result<Update> {
        let grad_norm = self.reduce(backend)?;
        if !grad_norm.is_finite() {
            return Ok(Update { grad_norm, applied: false });
        }
        self.updates += 1;
        let step = self.step(adamw, grad_norm);
        let without_decay = AdamStep { decay: 0.0, ..step };
        if self.ranks.count == 1 {
            // A matrix is packed while it is still in the cache.
            for &matrix in &layout.matrices {
                backend.adamw(self.state.range(matrix.range()), step);
                weights.set_matrix(backend, layout, matrix, self.state.weights);
            }
            let vectors = self.state.range(layout.vectors.clone());
            backend.adamw(vectors, without_decay);
            weights.set_vectors(backend, layout, vectors.weights);
            self.is_clear = true;
        } else {
            let first_vector =
                layout.vectors.start.clamp(self.shard.start, self.shard.end) - self.shard.start;
            backend.adamw(self.state.range(0..first_vector), step);
            backend.adamw(self.state.range(first_vector..self.shard.len()), without_decay);
            self.distribute(backend, layout, weights)?;
        }
        Ok(Update { grad_norm, applied: true })
    }

    /// Sums the ranks' gradients into their shards, and gives the norm of the whole.
    fn reduce(&mut self, backend: &mut dyn Backend) -> Result<f64> {
        if self.ranks.count > 1 {
            self.together(backend, "the gradient", |backend| {
                backend.reduce_scatter(&self.ranks, self.buffer)
            })?;
        }
        let own = backend.sum_of_squares(self.state.gradients)?;
        let squares = self.ranks.gather("the gradient's norm", &own.to_ne_bytes())?;
        Ok(squares.iter().map(|bytes| bytemuck::pod_read_unaligned::<f64>(bytes)).sum::<f64>().sqrt())
    }

    fn step(&self, adamw: AdamW, grad_norm: f64) -> AdamStep {
        let [mean_correction, variance_correction] = adamw.betas.map(|beta| 1.0 - beta.powi(self.updates));
        let clip = if adamw.max_grad_norm > 0.0 { adamw.max_grad_norm / (grad_norm + 1e-6) } else { 1.0 };
        AdamStep {
            gradient_scale: clip.min(1.0) as f32,
            decay: (adamw.lr * adamw.weight_decay) as f32,
            mean_rate: (1.0 - adamw.betas[0]) as f32,
            variance_rate: (1.0 - adamw.betas[1]) as f32,
            step_size: (adamw.lr / mean_correction) as f32,
            deviation_scale: variance_correction.sqrt().recip() as f32,
            // At 0, a weight that has had no gradient would become NaN.
            eps: (adamw.eps as f32).max(f32::MIN_POSITIVE),
        }
    }

    /// Runs a collective once every rank has said that it is well.
    fn together(
        &self,
        backend: &mut dyn Backend,
        what: &str,
        collective: impl FnOnce(&mut dyn Backend),
    ) -> Result<()> {
        backend.finish().and_then(|()| self.ranks.gather(what, &[]))?;
        collective(backend);
        backend.finish().map_err(|error| self.ranks.abort(error))
    }
}
