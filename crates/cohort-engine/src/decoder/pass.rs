//! What the parts of a decoder compute with: a device, weights, and the tokens of one pass.

use bytemuck::{Pod, cast_slice};
use cohort_ops::{Activations, Backend, Floats, Routing, Tree, Words};

use super::rope::Rotations;
use super::{Decoder, KvCache, RecurrentStates, RoutingBuffers};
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
    pub inputs: &'a Inputs,
    /// Whether tokens go to the experts that [`Self::follow_routes`] was given.
    follows_routes: bool,
}

/// Where the tokens of a pass find those that came before them.
#[derive(Clone, Copy)]
pub enum AttendsTo<'a> {
    /// Among the rows of the pass. Each attention layer has a place for its `log_sums`, `[tokens, heads]`.
    Tree { tree: Tree, log_sums: &'a [Floats] },
    /// In the sampler's caches. `spans` and `tables` are as in [`cohort_ops::PagedCache`], and `slots` as in
    /// [`cohort_ops::StateCache`].
    Cache { cache: KvCache, states: &'a RecurrentStates, spans: Words, tables: Words, slots: Words },
}

/// Buffers that describe the tokens of a pass.
pub struct Inputs {
    tokens: Words,
    positions: Words,
    ropes: Vec<Rotations>,
    pub routing: Option<RoutingBuffers>,
}

/// Where the gradients by parameters are added up.
#[derive(Clone, Copy)]
pub struct Gradients {
    /// In the layout of what is trained.
    flat: Floats,
    /// Its part for the model's vectors. `None` under an adapter, which freezes all of the model's own weights.
    vectors: Option<Floats>,
    /// Takes the gradient of a frozen vector, which is never read.
    discarded: Floats,
}

/// The floats or words in a record.
pub const fn words_in<R>() -> usize {
    size_of::<R>() / size_of::<f32>()
}

impl Inputs {
    pub fn alloc(backend: &mut dyn Backend, decoder: &Decoder, tokens: usize) -> Result<Self> {
        let needs = &decoder.needs;
        Ok(Self {
            ropes: needs
                .ropes
                .iter()
                .map(|rope| Rotations::alloc(backend, rope, tokens))
                .collect::<Result<_>>()?,
            tokens: backend.alloc_words(tokens)?,
            positions: backend.alloc_words(tokens)?,
            routing: needs.routing.map(|shape| RoutingBuffers::alloc(backend, shape, tokens)).transpose()?,
        })
    }

    /// Where a pass of that many tokens has their positions.
    pub fn positions(&self, tokens: usize) -> Words {
        self.positions.flat(0..tokens)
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
            low_rank,
            inputs: self.inputs,
            follows_routes: false,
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
        for rope in &self.inputs.ropes {
            rope.compute(self.backend, self.inputs.positions(self.tokens));
        }
    }

    pub(super) fn rotations(&self, rope: usize) -> Floats {
        self.inputs.ropes[rope].of(self.tokens)
    }

    /// Gives each token its experts in all layers. One whose first is [`cohort_ops::UNCHOSEN`] chooses its own.
    pub fn follow_routes(&mut self, routes: &[u32]) {
        self.backend.write_words(self.routing_buffers().routes(self.tokens), routes);
        self.follows_routes = true;
    }

    /// `layer` counts those with experts.
    pub(super) fn routing(&self, layer: usize, renormalises: bool) -> Routing {
        let buffers = self.routing_buffers();
        Routing {
            choices: buffers.choices(layer, self.tokens),
            keeps_choices: self.follows_routes,
            renormalises,
            groups: buffers.groups(layer, self.tokens),
        }
    }

    pub(super) fn routing_buffers(&self) -> &RoutingBuffers {
        self.inputs.routing.as_ref().expect("a model with experts has buffers to route in")
    }

    /// For a backward pass.
    pub(super) fn tree(&self) -> Tree {
        let AttendsTo::Tree { tree, .. } = self.attends_to else {
            panic!("the sampler has no backward pass")
        };
        tree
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
