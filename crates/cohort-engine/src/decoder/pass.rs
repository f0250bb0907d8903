//! What the parts of a decoder compute with: a device, weights, and the tokens of one pass.

use bytemuck::{Pod, cast_slice};
use cohort_ops::{Activations, Backend, Floats, Tree, Words};

use super::{Decoder, KvCache};
use crate::Result;
use crate::weights::{ComputeWeights, MatrixParam, VectorParam};

/// A decoder on its device, with one set of weights chosen.
pub struct Model<'a> {
    pub backend: &'a mut (dyn Backend + 'static),
    pub decoder: &'a Decoder,
    pub weights: &'a ComputeWeights,
    /// With one, `weights` are frozen.
    pub adapter: Option<&'a ComputeWeights>,
    pub inputs: &'a Inputs,
}

/// Some tokens on their way through a model.
pub struct Pass<'a> {
    pub backend: &'a mut dyn Backend,
    pub weights: &'a ComputeWeights,
    pub adapter: Option<&'a ComputeWeights>,
    pub attends_to: AttendsTo<'a>,
    pub tokens: usize,
    /// Scratch for what lies between the two factors of an adapter.
    pub low_rank: Activations,
    inputs: &'a Inputs,
}

/// Where the tokens of a pass find those that came before them.
#[derive(Clone, Copy)]
pub enum AttendsTo<'a> {
    /// Among the rows of the pass. Each attention layer has a place for its `log_sums`, `[tokens, heads]`.
    Tree { tree: Tree, log_sums: &'a [Floats] },
    /// In the sampler's cache. `spans` and `tables` are as in [`cohort_ops::PagedCache`].
    Cache { cache: KvCache, spans: Words, tables: Words },
}

/// Buffers that the host fills for each pass.
pub struct Inputs {
    tokens: Words,
    positions: Words,
    ropes: Vec<Rope>,
}

struct Rope {
    frequencies: Floats,
    /// The cosines and sines for each token of the pass.
    rotations: Floats,
}

/// Where the gradients by parameters are added up.
#[derive(Clone, Copy)]
pub struct Gradients {
    /// In the layout of what is trained.
    flat: Floats,
    /// Its part for the model's vectors. `None` under an adapter, which freezes all of the model's own weights.
    vectors: Option<Floats>,
    /// Takes the gradient of a frozen norm, which is never read.
    discarded: Floats,
}

/// The floats or words in a record.
pub const fn words_in<R>() -> usize {
    size_of::<R>() / size_of::<f32>()
}

impl Inputs {
    pub fn alloc(backend: &mut dyn Backend, decoder: &Decoder, tokens: usize) -> Result<Self> {
        let mut ropes = Vec::new();
        for values in &decoder.needs.ropes {
            let frequencies = backend.alloc_floats(values.len())?;
            backend.write_floats(frequencies, values);
            let width = 2 * values.len();
            ropes.push(Rope {
                frequencies,
                rotations: backend.alloc_floats(tokens * width)?.shaped(0, tokens, width),
            });
        }
        Ok(Self { tokens: backend.alloc_words(tokens)?, positions: backend.alloc_words(tokens)?, ropes })
    }
}

/// Writes records to the start of `buffer`, and gives that part of it.
fn upload<R: Pod>(backend: &mut dyn Backend, buffer: Words, records: &[R]) -> Words {
    let words = cast_slice(records);
    let part = buffer.flat(0..words.len());
    backend.write_words(part, words);
    part
}

impl Model<'_> {
    pub fn upload<R: Pod>(&mut self, buffer: Words, records: &[R]) -> Words {
        upload(self.backend, buffer, records)
    }

    /// Hands a pass's tokens to the device. Nothing is computed yet.
    pub fn begin_pass<'p>(
        &'p mut self,
        tokens: &[u32],
        positions: &[u32],
        attends_to: AttendsTo<'p>,
        low_rank: Activations,
    ) -> Pass<'p> {
        self.upload(self.inputs.tokens, tokens);
        self.upload(self.inputs.positions, positions);
        Pass {
            backend: self.backend,
            weights: self.weights,
            adapter: self.adapter,
            attends_to,
            tokens: tokens.len(),
            low_rank: low_rank.top(tokens.len()),
            inputs: self.inputs,
        }
    }
}

impl Pass<'_> {
    pub fn upload<R: Pod>(&mut self, buffer: Words, records: &[R]) -> Words {
        upload(self.backend, buffer, records)
    }

    pub(super) fn token_ids(&self) -> Words {
        self.inputs.tokens.flat(0..self.tokens)
    }

    /// Works out, once for all layers, how far each token's queries and keys are turned.
    pub fn compute_rotations(&mut self) {
        let positions = self.inputs.positions.flat(0..self.tokens);
        for rope in &self.inputs.ropes {
            self.backend.rotations(positions, rope.frequencies, rope.rotations.top(self.tokens));
        }
    }

    pub(super) fn rotations(&self, rope: usize) -> Floats {
        self.inputs.ropes[rope].rotations.top(self.tokens)
    }

    /// Multiplies `x` in place. Most factors are 1, which costs nothing.
    pub(super) fn scale(&mut self, x: Activations, factor: f32) {
        if factor != 1.0 {
            self.backend.scale(x, factor);
        }
    }
}

impl Gradients {
    pub fn new(decoder: &Decoder, flat: Floats, discarded: Floats) -> Self {
        let vectors = decoder.adapter.is_none().then(|| flat.flat(decoder.base.vectors.clone()));
        Self { flat, vectors, discarded }
    }

    /// For one of the model's own matrices, unless it is frozen.
    pub(super) fn of_matrix(&self, matrix: MatrixParam) -> Option<Floats> {
        self.vectors.map(|_| matrix.of(self.flat))
    }

    /// For one of the model's own vectors, unless it is frozen.
    pub(super) fn of_vector(&self, vector: VectorParam) -> Option<Floats> {
        self.vectors.map(|vectors| vector.of(vectors))
    }

    /// For an operation that computes a vector's gradient whether or not it is wanted.
    pub(super) fn of_vector_or_discarded(&self, vector: VectorParam) -> Floats {
        self.of_vector(vector).unwrap_or_else(|| self.discarded.flat(0..vector.len))
    }

    pub(super) fn of_adapter(&self, factor: MatrixParam) -> Floats {
        factor.of(self.flat)
    }
}
