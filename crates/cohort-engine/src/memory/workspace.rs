//! Carves a plan's sizes into places for all activations.

use cohort_ops::{Activations, Profile};

use super::MemoryPlan;
use super::regions::{Arena, MemoryMap, Region};
use crate::Result;
use crate::decoder::{Carver, Decoder, HeadSpace, KvCache, LayerSpace, Lifetime, RecurrentStates};

/// Targets that the trainer's head takes at once, even when micro-batches are smaller: rows may share their tokens.
const FEWEST_TARGETS: usize = 512;

pub struct Workspace {
    pub sampler: SamplerSpace,
    pub trainer: TrainerSpace,
    pub stash: StashSpace,
    map: MemoryMap,
}

/// The device's buffers that regions lie in.
#[derive(Clone, Copy)]
pub struct Arenas {
    pub workspace: Activations,
    pub gradient_buffer: Activations,
}

/// What every pass needs.
pub struct PassSpace {
    /// The residual stream. A pass that keeps nothing runs every layer in it.
    pub stream: Activations,
    /// For each layer, all that its forward pass fills. They lie on top of each other.
    pub layers: Vec<LayerSpace>,
    pub low_rank: Activations,
    pub head: HeadSpace,
}

pub struct SamplerSpace {
    pub pass: PassSpace,
    pub cache: KvCache,
    pub states: RecurrentStates,
}

pub struct TrainerSpace {
    pub pass: PassSpace,
    /// `None` for an engine that only scores.
    pub backward: Option<BackwardSpace>,
}

pub struct BackwardSpace {
    /// The gradient by the residual stream.
    pub d_stream: Activations,
    /// For each layer, the gradients by its activations. They lie on top of each other.
    pub gradients: Vec<LayerSpace>,
    /// Each layer's input.
    pub inputs: Vec<Activations>,
    /// What each layer keeps. Empty when a layer is run again before its backward pass.
    pub kept: Vec<LayerSpace>,
}

/// With a row for each token that is sampled for an update.
pub struct StashSpace {
    /// The residual stream before each layer, and after the last.
    pub streams: Vec<Activations>,
    /// The stashed buffers of the first layers. The others are run again from their input.
    pub layers: Vec<LayerSpace>,
}

/// Gives each region the first place where it disturbs no earlier one.
struct Placer<'a> {
    profile: &'a Profile,
    arenas: Arenas,
    map: MemoryMap,
}

impl Arenas {
    /// Buffers that do not exist, to measure with.
    fn endless() -> Self {
        let endless = Activations::whole(0, usize::MAX);
        Self { workspace: endless, gradient_buffer: endless }
    }
}

impl Workspace {
    /// How many activations the workspace's own buffer must hold.
    pub fn measure(plan: &MemoryPlan, decoder: &Decoder) -> usize {
        Self::carve(plan, decoder, Arenas::endless()).map.len_of(Arena::Workspace)
    }

    /// How many activations one page of the KV cache takes, in all layers together.
    pub fn measure_page(profile: &Profile, decoder: &Decoder) -> usize {
        let mut carver = Carver::new(profile, Arenas::endless().workspace, 0);
        KvCache::carve(&mut carver, &decoder.needs.attention_layers, 1);
        carver.end()
    }

    pub fn new(plan: &MemoryPlan, decoder: &Decoder, arenas: Arenas) -> Result<Self> {
        let workspace = Self::carve(plan, decoder, arenas);
        workspace.map.check()?;
        Ok(workspace)
    }

    fn carve(plan: &MemoryPlan, decoder: &Decoder, arenas: Arenas) -> Self {
        let mut placer = Placer { profile: &plan.profile, arenas, map: MemoryMap::default() };
        // The optimiser uses its buffer whole, for one or the other.
        for region in [Region::Gradient, Region::GatheredWeights] {
            placer.map.insert(region, Arena::GradientBuffer, 0..plan.gradient_buffer_len());
        }
        Self {
            sampler: SamplerSpace::carve(&mut placer, plan, decoder),
            trainer: TrainerSpace::carve(&mut placer, plan, decoder),
            stash: placer
                .place(Region::Stash, Arena::Workspace, |carver| StashSpace::carve(carver, plan, decoder)),
            map: placer.map,
        }
    }
}

impl Placer<'_> {
    fn place<T>(&mut self, region: Region, arena: Arena, carve: impl FnOnce(&mut Carver) -> T) -> T {
        let buffer = match arena {
            Arena::Workspace => self.arenas.workspace,
            Arena::GradientBuffer => self.arenas.gradient_buffer,
        };
        let start = self.map.start_for(region, arena);
        let mut carver = Carver::new(self.profile, buffer, start);
        let carved = carve(&mut carver);
        self.map.insert(region, arena, start..carver.end());
        carved
    }
}

impl PassSpace {
    fn carve(carver: &mut Carver, decoder: &Decoder, tokens: usize, head_rows: usize) -> Self {
        let forward = [Lifetime::Scratch, Lifetime::Kept, Lifetime::Stashed];
        Self {
            head: decoder.head.carve(carver, head_rows),
            stream: carver.take(tokens, decoder.hidden),
            layers: carver.overlay(&decoder.layers, |layer, carver| layer.carve(carver, &forward, tokens)),
            low_rank: carver.take(tokens * decoder.needs.low_rank_rows, decoder.needs.low_rank_width),
        }
    }
}

impl SamplerSpace {
    fn carve(placer: &mut Placer, plan: &MemoryPlan, decoder: &Decoder) -> Self {
        let head_rows = plan.profile.head_rows(decoder.head.vocab_size).min(plan.padded_sequences());
        let cache_arena = if plan.cache_in_gradients { Arena::GradientBuffer } else { Arena::Workspace };
        Self {
            pass: placer.place(Region::SamplerActivations, Arena::Workspace, |carver| {
                PassSpace::carve(carver, decoder, plan.profile.pass_tokens, head_rows)
            }),
            cache: placer.place(Region::KvCache, cache_arena, |carver| {
                KvCache::carve(carver, &decoder.needs.attention_layers, plan.cache_pages)
            }),
            states: placer.place(Region::RecurrentStates, Arena::Workspace, |carver| {
                RecurrentStates::carve(
                    carver,
                    &plan.profile,
                    &decoder.needs.recurrent_layers,
                    plan.state_slots(),
                )
            }),
        }
    }
}

impl TrainerSpace {
    fn carve(placer: &mut Placer, plan: &MemoryPlan, decoder: &Decoder) -> Self {
        let tokens = plan.tree_tokens();
        let head_rows = plan.profile.head_rows(decoder.head.vocab_size).min(tokens.max(FEWEST_TARGETS));
        Self {
            pass: placer.place(Region::TrainerActivations, Arena::Workspace, |carver| {
                PassSpace::carve(carver, decoder, tokens, head_rows)
            }),
            backward: plan.training.then(|| BackwardSpace::carve(placer, plan, decoder)),
        }
    }
}

impl BackwardSpace {
    fn carve(placer: &mut Placer, plan: &MemoryPlan, decoder: &Decoder) -> Self {
        let tokens = plan.tree_tokens();
        let layers = &decoder.layers;
        let mut space = placer.place(Region::ActivationGradients, Arena::Workspace, |carver| Self {
            d_stream: carver.take(tokens, decoder.hidden),
            gradients: carver
                .overlay(layers, |layer, carver| layer.carve(carver, &[Lifetime::Gradient], tokens)),
            inputs: Vec::new(),
            kept: Vec::new(),
        });
        placer.place(Region::KeptLayers, Arena::Workspace, |carver| {
            space.inputs.extend(layers.iter().map(|_| carver.take(tokens, decoder.hidden)));
            if !plan.split.recompute {
                let kept = [Lifetime::Kept, Lifetime::Stashed];
                space.kept.extend(layers.iter().map(|layer| layer.carve(carver, &kept, tokens)));
            }
        });
        space
    }
}

impl StashSpace {
    fn carve(carver: &mut Carver, plan: &MemoryPlan, decoder: &Decoder) -> Self {
        let tokens = plan.stash_tokens;
        let stashed_layers = decoder.layers.iter().take(plan.stash_layers);
        Self {
            streams: (0..=decoder.layers.len()).map(|_| carver.take(tokens, decoder.hidden)).collect(),
            layers: stashed_layers.map(|layer| layer.carve(carver, &[Lifetime::Stashed], tokens)).collect(),
        }
    }

    pub fn tokens(&self) -> usize {
        self.streams[0].rows
    }
}
