//! The crate's one entry point. Sampling and learning use the same memory, so each borrows the engine in turn.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use cohort_ops::{AdamState, Backend, Floats, PAGE_TOKENS, Profile, Ranks};

use crate::decoder::Inputs;
use crate::limits::RowLimits;
use crate::memory::{Arenas, Workspace};
use crate::model::{Parameters, ReferencePlace, STATE_FILES, Saver, StateLayout, StatePiece};
use crate::sampler::{ForTrainer, SamplerRunner};
use crate::stash::Stash;
use crate::trainer::{Learning, Trainer};
use crate::weights::ReadFactor;
use crate::{
    AdamW, Error, ExpertLoad, MemoryPlan, ModelConfig, Result, Routes, Sampler, Scores, Slopes, TokenRow,
    Update, Vocabulary, Weights,
};

/// With several ranks, all of them must apply gradients, save, and score under the reference together, though a rank
/// may have no rows.
///
/// A [`Sampler`] or a [`Gradient`] borrows the engine, so work that would overwrite its memory does not compile:
///
/// ```compile_fail,E0499
/// # fn wrong(engine: &mut cohort_engine::Engine, adamw: cohort_engine::AdamW) {
/// let gradient = engine.gradient().unwrap();
/// engine.sampler().poll().unwrap(); // Its cache may lie where the gradient does.
/// gradient.apply(adamw).unwrap();
/// # }
/// ```
///
/// ```compile_fail,E0499
/// # fn wrong(engine: &mut cohort_engine::Engine) {
/// let mut sampler = engine.sampler();
/// engine.score(&[], 1.0, cohort_engine::Weights::Policy).unwrap(); // The trainer works where the cache lies.
/// sampler.poll().unwrap();
/// # }
/// ```
pub struct Engine {
    config: ModelConfig,
    plan: MemoryPlan,
    parameters: Parameters,
    inputs: Inputs,
    sampler: SamplerRunner,
    trainer: Trainer,
    stash: Stash,
    routes: Routes,
    expert_load: ExpertLoad,
}

/// The engine while it adds up the gradient of one update. Dropping it discards that.
pub struct Gradient<'a> {
    engine: &'a mut Engine,
    sum: Floats,
}

/// Picks one of the optimiser's arrays.
type StateArray = fn(AdamState) -> Floats;

/// Arrays by the names of their tensors.
pub type NamedArrays = BTreeMap<String, Vec<f32>>;

impl Engine {
    pub fn load(
        backend: Box<dyn Backend>,
        folder: &Path,
        config: ModelConfig,
        mut plan: MemoryPlan,
        vocabulary: Vocabulary,
        ranks: Ranks,
    ) -> Result<Self> {
        let reference_place = match plan {
            MemoryPlan { reference: false, .. } => ReferencePlace::Nowhere,
            MemoryPlan { parks_reference: true, .. } => ReferencePlace::Host,
            _ => ReferencePlace::Device,
        };
        let mut parameters =
            Parameters::load(backend, folder, &config, plan.training.then_some(ranks), reference_place)?;
        let backend = &mut *parameters.backend;
        let decoder = &parameters.decoder;

        plan.cache_pages = plan.cache_pages.max(plan.longest_row.div_ceil(PAGE_TOKENS));
        let workspace = backend.alloc_activations(Workspace::measure(&plan, decoder))?;
        let lent = parameters.optimizer.as_ref().map(|optimizer| backend.lend(optimizer.buffer));
        let arenas = Arenas { workspace, gradient_buffer: lent.unwrap_or(workspace.flat(0..0)) };
        let spaces = Workspace::new(&plan, decoder, arenas)?;
        Ok(Self {
            sampler: SamplerRunner::alloc(backend, &plan, spaces.sampler, vocabulary)?,
            trainer: Trainer::alloc(backend, decoder, &plan, spaces.trainer)?,
            stash: Stash::new(spaces.stash),
            routes: Routes::default(),
            expert_load: ExpertLoad {
                experts: decoder.needs.routing.map_or(0, |shape| shape.experts),
                tokens: Vec::new(),
            },
            inputs: Inputs::alloc(backend, decoder, plan.tree_tokens().max(plan.profile.pass_tokens))?,
            config,
            plan,
            parameters,
        })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn profile(&self) -> Profile {
        self.plan.profile
    }

    /// Whether an update can take its forward pass from [`Self::sampler_for_update`]. It is then cheapest on the rank
    /// that sampled, and its log-probabilities cannot disagree with the sampler's.
    pub fn reuses_sampling(&self) -> bool {
        self.plan.stash_tokens > 0
    }

    /// How many tokens of all updates so far were not computed again.
    pub fn reused_tokens(&self) -> usize {
        self.stash.reused_tokens
    }

    /// Whether [`Self::sampler_for_update`] notes the experts that tokens go to, and the policy's passes in the trainer
    /// send those tokens to the same. A backend that is exact would choose them again in any case.
    pub fn replays_routes(&self) -> bool {
        self.inputs.routing.is_some() && !self.plan.profile.is_exact
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// Gives the routes that it had. They outlast updates, so the caller takes them away once a batch is done.
    pub fn replace_routes(&mut self, routes: Routes) -> Routes {
        std::mem::replace(&mut self.routes, routes)
    }

    /// Adds to its routes those of each row, from the first of the `sources` that covers it.
    pub fn adopt_routes<'a>(&mut self, sources: &[&Routes], rows: impl IntoIterator<Item = TokenRow<'a>>) {
        let Some(shape) = self.parameters.decoder.needs.routing else { return };
        for row in rows {
            if let Some(source) = sources.iter().find(|source| source.covers(row)) {
                self.routes.adopt(source, row, shape.route_len());
            }
        }
    }

    /// Of the tokens that this rank has learnt from since the last call.
    pub fn take_expert_load(&mut self) -> ExpertLoad {
        ExpertLoad { experts: self.expert_load.experts, tokens: std::mem::take(&mut self.expert_load.tokens) }
    }

    /// How many updates have reached the weights.
    pub fn updates(&self) -> i32 {
        self.parameters.optimizer.as_ref().map_or(0, |optimizer| optimizer.updates)
    }

    pub fn sampler(&mut self) -> Sampler<'_> {
        self.start_sampler(false)
    }

    /// For completions that the next update will be on.
    pub fn sampler_for_update(&mut self) -> Sampler<'_> {
        self.start_sampler(true)
    }

    fn start_sampler(&mut self, is_for_update: bool) -> Sampler<'_> {
        if let Some(optimizer) = self.parameters.optimizer.as_mut().filter(|_| self.plan.cache_in_gradients) {
            optimizer.lend_buffer();
        }
        let limits = RowLimits { config: &self.config, plan: &self.plan };
        let for_trainer = match is_for_update {
            false => ForTrainer::Nothing,
            true if self.replays_routes() => ForTrainer::Routes(&mut self.routes),
            true => ForTrainer::Activations(self.stash.open()),
        };
        Sampler::new(self.parameters.policy(&self.inputs), &self.sampler, limits, for_trainer)
    }

    /// The trainer's forward pass alone. A temperature of 0 means 1, as for the sampler's log-probabilities.
    pub fn score(&mut self, rows: &[TokenRow], temperature: f32, weights: Weights) -> Result<Vec<Scores>> {
        self.limits().check_rows(rows)?;
        self.stash.mark_spent();
        match weights {
            Weights::Policy => {
                self.trainer.score(self.parameters.policy(&self.inputs), rows, temperature, &self.routes)
            }
            // The reference is another model, with routers of its own.
            Weights::Reference => self.parameters.with_reference(&self.inputs, |model| {
                self.trainer.score(model, rows, temperature, &Routes::default())
            }),
        }
    }

    /// Starts an update, from a gradient of zeros.
    pub fn gradient(&mut self) -> Result<Gradient<'_>> {
        let optimizer = self.parameters.optimizer.as_mut().ok_or(Error::NOT_TRAINING)?;
        let sum = optimizer.begin_gradient(&mut *self.parameters.backend);
        Ok(Gradient { engine: self, sum })
    }

    /// Writes the weights in the compute precision, with any adapter merged, in Hugging Face layout. Here and below,
    /// a rank that is given no `folder` only contributes its shard.
    pub fn save_model(&mut self, folder: Option<&Path>) -> Result<()> {
        let precision = self.profile().precision;
        self.save(|state| state.weights, folder, |saver, folder| saver.save_model(folder, precision))
    }

    /// Writes the adapter, if there is one, as PEFT does.
    pub fn save_adapter(&mut self, folder: Option<&Path>) -> Result<()> {
        if self.config.adapter.is_none() {
            return Ok(());
        }
        self.save(|state| state.weights, folder, |saver, folder| saver.save_adapter(folder))
    }

    /// The files that hold all that training has changed, exactly. They are the same for any number of ranks.
    pub fn state_layout(&self) -> Result<StateLayout> {
        StateLayout::of(self.parameters.decoder.trained())
    }

    /// Gives `take` this rank's share of those files, piece by piece and in order. The shares follow each other by rank.
    pub fn read_own_state<E: From<Error>>(
        &mut self,
        take: impl FnMut(StatePiece) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let optimizer = self.parameters.optimizer.as_ref().ok_or(Error::NOT_TRAINING)?;
        self.read_state(optimizer.shard.clone(), |engine, array| engine.own_shard(array), take)
    }

    /// The same, where one rank writes for all. Only the leader's `take` is called, and gets the files whole.
    pub fn gather_state<E: From<Error>>(
        &mut self,
        take: impl FnMut(StatePiece) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let optimizer = self.parameters.optimizer.as_ref().ok_or(Error::NOT_TRAINING)?;
        let wanted = if optimizer.ranks.is_leader() { 0..usize::MAX } else { 0..0 };
        self.read_state(wanted, Self::gather, take)
    }

    /// Goes on from the files of [`Self::state_layout`], as they were after that many `updates`.
    pub fn restore(&mut self, folder: &Path, updates: i32) -> Result<()> {
        self.stash.forget();
        self.parameters.restore(folder, updates)
    }

    /// Starts AdamW afresh from the present weights.
    pub fn reset_optimizer(&mut self) -> Result<()> {
        let optimizer = self.parameters.optimizer.as_mut().ok_or(Error::NOT_TRAINING)?;
        optimizer.reset(&mut *self.parameters.backend);
        Ok(())
    }

    /// Makes the present weights the reference, and writes them to `file` for [`Self::restore_reference`].
    pub fn adopt_reference(&mut self, file: Option<&Path>) -> Result<()> {
        self.parameters.adopt_reference()?;
        self.save(|state| state.weights, file, |saver, file| saver.save_exactly(file))
    }

    pub fn restore_reference(&mut self, file: &Path) -> Result<()> {
        self.parameters.restore_reference(file)
    }

    /// The f32 master weights of all ranks.
    pub fn parameters(&mut self) -> Result<NamedArrays> {
        let master = self.gather(|state| state.weights)?;
        self.by_name(master)
    }

    fn limits(&self) -> RowLimits<'_> {
        RowLimits { config: &self.config, plan: &self.plan }
    }

    fn save(
        &mut self,
        array: StateArray,
        folder: Option<&Path>,
        write: impl FnOnce(&mut Saver, &Path) -> Result<()>,
    ) -> Result<()> {
        let whole = self.gather(array)?;
        let Parameters { backend, decoder, base, .. } = &mut self.parameters;
        let read_trained = &mut |range| Ok(backend.read_floats(whole.flat(range))?);
        let latest_factor = &mut ReadFactor::default();
        let mut saver =
            Saver { config: &self.config, decoder, base: Some(base), read_trained, latest_factor };
        folder.map_or(Ok(()), |folder| write(&mut saver, folder))
    }

    /// `fetch` gives an array that begins where the `wanted` part of the flat layout does.
    fn read_state<E: From<Error>>(
        &mut self,
        wanted: Range<usize>,
        fetch: fn(&mut Self, StateArray) -> Result<Floats>,
        mut take: impl FnMut(StatePiece) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let end = wanted.end.min(self.parameters.decoder.trained().len);
        let arrays: [StateArray; 3] = [|state| state.weights, |state| state.mean, |state| state.variance];
        for (file, array) in STATE_FILES.into_iter().zip(arrays) {
            let array = fetch(self, array)?;
            for first in (wanted.start..end).step_by(StatePiece::MOST_VALUES) {
                let range = first - wanted.start..end.min(first + StatePiece::MOST_VALUES) - wanted.start;
                let values = self.parameters.backend.read_floats(array.flat(range)).map_err(Error::from)?;
                take(StatePiece { file, first, values })?;
            }
        }
        Ok(())
    }

    fn own_shard(&self, array: StateArray) -> Result<Floats> {
        Ok(array(self.parameters.optimizer.as_ref().ok_or(Error::NOT_TRAINING)?.state))
    }

    /// One of the optimiser's arrays, from all ranks.
    fn gather(&mut self, array: StateArray) -> Result<Floats> {
        let optimizer = self.parameters.optimizer.as_mut().ok_or(Error::NOT_TRAINING)?;
        optimizer.gather(&mut *self.parameters.backend, "the shards to save", array(optimizer.state))
    }

    fn by_name(&mut self, flat: Floats) -> Result<NamedArrays> {
        let Parameters { backend, decoder, .. } = &mut self.parameters;
        let tensors = decoder.trained().tensors.iter();
        tensors
            .map(|tensor| Ok((tensor.name.clone(), backend.read_floats(flat.flat(tensor.range.clone()))?)))
            .collect()
    }
}

impl Gradient<'_> {
    /// Runs forward and backward, and adds to the gradient. `slopes` is asked once about each row, in any order.
    pub fn accumulate(
        &mut self,
        rows: &[TokenRow],
        temperature: f32,
        mut slopes: impl FnMut(usize, Scores) -> Slopes,
    ) -> Result<()> {
        let engine = &mut *self.engine;
        engine.limits().check_rows(rows)?;
        let learning = Learning {
            gradient: self.sum,
            stash: &mut engine.stash,
            routes: &engine.routes,
            expert_load: &mut engine.expert_load,
            slopes: &mut slopes,
        };
        engine.trainer.learn(engine.parameters.policy(&engine.inputs), rows, temperature, learning)
    }

    /// What this rank has added up so far.
    pub fn values(&mut self) -> Result<NamedArrays> {
        self.engine.by_name(self.sum)
    }

    /// Sums it over the ranks, clips it, and takes a step. A gradient that is not finite never reaches the weights.
    pub fn apply(self, adamw: AdamW) -> Result<Update> {
        self.engine.stash.forget();
        let Parameters { backend, decoder, optimizer, trained, .. } = &mut self.engine.parameters;
        optimizer.as_mut().ok_or(Error::NOT_TRAINING)?.update(
            &mut **backend,
            decoder.trained(),
            trained,
            adamw,
        )
    }
}
