//! The crate's one entry point: it checks what callers give it, and lets the sampler and the trainer take turns.

use std::collections::BTreeMap;
use std::path::Path;

use cohort_ops::{AdamState, Backend, Floats, PAGE_TOKENS, Profile, Ranks};

use crate::decoder::{Decoder, Inputs};
use crate::model::{self, Layout, NOT_TRAINING, Parameters};
use crate::sampler::Sampler;
use crate::stash::Stash;
use crate::trainer::Trainer;
use crate::workspace::Carver;
use crate::{
    AdamW, Error, MemoryPlan, ModelConfig, Request, RequestId, Result, Row, Sampled, SamplerStats, Scores,
    Slopes, Update, Vocabulary,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    Policy,
    /// The weights as they were loaded.
    Reference,
}

/// With several ranks, all of them must update, save and score under the reference together, though a rank may have
/// no rows. Only the leader writes files.
pub struct Engine {
    model: Model,
    longest_row: usize,
    cache_in_gradients: bool,
    sampler: Sampler,
    trainer: Trainer,
    stash: Stash,
}

/// What a [`Decoder`] borrows.
struct Model {
    backend: Box<dyn Backend>,
    config: ModelConfig,
    layout: Layout,
    inputs: Inputs,
    parameters: Parameters,
}

impl Model {
    /// Lends a decoder with these weights, fetching a reference that is parked.
    fn with(&mut self, weights: Weights, work: impl FnOnce(&mut Decoder) -> Result<()>) -> Result<()> {
        if weights == Weights::Policy {
            return work(&mut self.decoder(weights)?);
        }
        self.parameters.swap_in(&mut *self.backend, self.layout.trained(), weights)?;
        work(&mut self.decoder(weights)?)?;
        self.parameters.swap_in(&mut *self.backend, self.layout.trained(), Weights::Policy)
    }

    fn decoder(&mut self, weights: Weights) -> Result<Decoder<'_>> {
        let Parameters { frozen, trained, reference, .. } = &self.parameters;
        let chosen = match weights {
            Weights::Policy => trained,
            Weights::Reference if self.parameters.parked_reference.is_some() => trained,
            Weights::Reference => {
                reference.as_ref().ok_or(Error::Misuse("use a reference that its plan lacks"))?
            }
        };
        Ok(Decoder {
            backend: &mut *self.backend,
            config: &self.config,
            layout: &self.layout,
            weights: frozen.as_ref().unwrap_or(chosen),
            adapter: frozen.as_ref().map(|_| chosen),
            inputs: &self.inputs,
        })
    }
}

const STATE_FILES: [&str; 3] = ["weights.safetensors", "adam_mean.safetensors", "adam_variance.safetensors"];

impl Engine {
    pub fn load(
        mut backend: Box<dyn Backend>,
        folder: &Path,
        config: ModelConfig,
        mut plan: MemoryPlan,
        vocabulary: Vocabulary,
        ranks: Ranks,
    ) -> Result<Self> {
        let (device, layout) = (&mut *backend, Layout::new(&config));
        let parameters = Parameters::load(device, folder, &config, &layout, &plan, ranks)?;

        plan.cache_pages = plan.cache_pages.max(plan.longest_row.div_ceil(PAGE_TOKENS));
        let workspace = device.alloc_activations(plan.workspace_len(&config))?;
        let carver = || Carver::new(&plan.profile, workspace);
        let idle = parameters.optimizer.as_ref().map_or(workspace, |optimizer| device.lend(optimizer.buffer));
        let space = plan.sampler_space([&mut carver(), &mut Carver::new(&plan.profile, idle)], &config);
        let sampler = Sampler::alloc(device, &plan, space, vocabulary)?;
        let trainer = Trainer::alloc(device, &config, &plan, plan.trainer_space(&mut carver(), &config))?;
        let stash = Stash::new(plan.stash_space(carver(), &config).0);
        let inputs = Inputs::alloc(device, &config, plan.tree_tokens().max(plan.profile.pass_tokens))?;
        let model = Model { backend, config, layout, inputs, parameters };
        Ok(Self {
            model,
            longest_row: plan.longest_row,
            cache_in_gradients: plan.cache_in_gradients,
            sampler,
            trainer,
            stash,
        })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.model.config
    }

    pub fn profile(&self) -> Profile {
        self.model.backend.profile()
    }

    /// Queues a request. Requests that share a prefix share its cache.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        if request.sampling.max_tokens == 0 {
            return Err(Error::Refused("`rollout.max_tokens` must be at least 1".into()));
        }
        self.check(Row { prompt: &request.prompt, completion: &[] }, request.sampling.max_tokens)?;
        Ok(self.sampler.submit(request))
    }

    /// Says that the next update is to be on what is sampled from now on, so that its activations are worth keeping.
    pub fn expect_update(&mut self) -> Result<()> {
        // Tokens that are in the cache already would never reach the stash.
        self.sampler.vacate()?;
        self.stash.open();
        Ok(())
    }

    /// Runs one pass of the sampler, and gives the requests that finished in it.
    pub fn poll(&mut self) -> Result<Vec<(RequestId, Sampled)>> {
        if self.cache_in_gradients && self.is_sampling() {
            self.model.parameters.optimizer()?.borrow()?;
        }
        self.sampler.poll(&mut self.model.decoder(Weights::Policy)?, &mut self.stash)
    }

    /// What a request that is not finished has drawn so far: its ids and their log-probabilities.
    pub fn drawn(&self, id: RequestId) -> (&[u32], &[f32]) {
        self.sampler.drawn(id)
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.sampler.cancel(id);
    }

    /// While it is, the engine cannot score or train.
    pub fn is_sampling(&self) -> bool {
        !self.sampler.is_idle()
    }

    pub fn sampler_stats(&self) -> SamplerStats {
        self.sampler.stats()
    }

    /// The tokens that the trainer has taken from the sampler, instead of computing them.
    pub fn reused_tokens(&self) -> usize {
        self.stash.reused_tokens
    }

    /// The trainer's forward pass alone. A temperature of 0 means 1, as for the sampler's log-probabilities.
    pub fn score(&mut self, rows: &[Row], temperature: f32, weights: Weights) -> Result<Vec<Scores>> {
        self.prepare(rows)?;
        let mut all = vec![Scores::default(); rows.len()];
        let keep = &mut |index, scores| {
            all[index] = scores;
            Slopes::default()
        };
        self.model.with(weights, |decoder| self.trainer.run(decoder, rows, temperature, None, keep))?;
        Ok(all)
    }

    /// Runs forward and backward, and adds to the gradient. `slopes` is asked once about each row, in any order.
    pub fn accumulate(
        &mut self,
        rows: &[Row],
        temperature: f32,
        mut slopes: impl FnMut(usize, &Scores) -> Slopes,
    ) -> Result<()> {
        self.prepare(rows)?;
        let gradients = self.model.parameters.optimizer()?.gradients(&mut *self.model.backend);
        let mut decoder = self.model.decoder(Weights::Policy)?;
        self.trainer.run(
            &mut decoder,
            rows,
            temperature,
            Some((gradients, &mut self.stash)),
            &mut |index, scores| slopes(index, &scores),
        )
    }

    /// Clips the gradient, steps, and clears it. A gradient that is not finite never reaches the weights.
    pub fn update(&mut self, adamw: AdamW) -> Result<Update> {
        self.sampler.vacate()?;
        self.stash.forget();
        let Model { backend, layout, parameters: Parameters { optimizer, trained, .. }, .. } =
            &mut self.model;
        optimizer.as_mut().ok_or(NOT_TRAINING)?.update(&mut **backend, layout.trained(), trained, adamw)
    }

    /// How many updates have reached the weights.
    pub fn updates(&self) -> i32 {
        self.model.parameters.optimizer.as_ref().map_or(0, |optimizer| optimizer.updates)
    }

    /// Writes the weights in the compute precision, with any adapter merged, in Hugging Face layout.
    pub fn save(&mut self, folder: &Path) -> Result<()> {
        let Some(master) = self.for_leader(|state| state.weights)? else { return Ok(()) };
        let Model { backend, config, layout, parameters, .. } = &mut self.model;
        model::save_model(&mut **backend, (config, layout), &parameters.files, master, folder)
    }

    /// Writes the adapter, if there is one, as PEFT does.
    pub fn save_adapter(&mut self, folder: &Path) -> Result<()> {
        let Some(adapter) = self.config().adapter.clone() else { return Ok(()) };
        let Some(master) = self.for_leader(|state| state.weights)? else { return Ok(()) };
        model::save_adapter(&mut *self.model.backend, &adapter, self.model.layout.trained(), master, folder)
    }

    /// Writes all that training has changed, exactly. The files are the same for any number of ranks.
    pub fn save_state(&mut self, folder: &Path) -> Result<()> {
        let arrays: [fn(AdamState) -> Floats; 3] =
            [|state| state.weights, |state| state.mean, |state| state.variance];
        for (name, array) in STATE_FILES.into_iter().zip(arrays) {
            if let Some(array) = self.for_leader(array)? {
                model::save_array(
                    &mut *self.model.backend,
                    self.model.layout.trained(),
                    array,
                    &folder.join(name),
                )?;
            }
        }
        Ok(())
    }

    /// Goes on from what [`Self::save_state`] wrote after that many `updates`.
    pub fn restore(&mut self, folder: &Path, updates: i32) -> Result<()> {
        self.sampler.vacate()?;
        self.stash.forget();
        let (paths, Model { backend, layout, parameters, .. }) =
            (STATE_FILES.map(|name| folder.join(name)), &mut self.model);
        parameters.restore(&mut **backend, layout.trained(), paths.each_ref().map(|path| &**path))?;
        parameters.optimizer()?.updates = updates;
        Ok(())
    }

    /// What this rank has accumulated, under the names of the model's files.
    pub fn gradients(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        let gradients = self.model.parameters.optimizer()?.gradients(&mut *self.model.backend);
        self.by_name(gradients)
    }

    /// The f32 master weights, likewise. Only the leader gets any.
    pub fn parameters(&mut self) -> Result<BTreeMap<String, Vec<f32>>> {
        self.for_leader(|state| state.weights)?.map_or(Ok(BTreeMap::new()), |master| self.by_name(master))
    }

    fn by_name(&mut self, flat: Floats) -> Result<BTreeMap<String, Vec<f32>>> {
        let Model { backend, layout, .. } = &mut self.model;
        let tensors = layout.trained().tensors.iter();
        tensors
            .map(|tensor| Ok((tensor.name.clone(), backend.read_floats(flat.flat(tensor.range.clone()))?)))
            .collect()
    }

    /// Gathers one of the optimiser's arrays, and gives it to the leader.
    fn for_leader(&mut self, array: fn(AdamState) -> Floats) -> Result<Option<Floats>> {
        if self.cache_in_gradients {
            self.sampler.vacate()?;
        }
        let optimizer = self.model.parameters.optimizer()?;
        let whole = optimizer.whole(&mut *self.model.backend, array(optimizer.state))?;
        Ok(optimizer.ranks.is_leader().then_some(whole))
    }

    fn prepare(&mut self, rows: &[Row]) -> Result<()> {
        rows.iter().try_for_each(|row| self.check(*row, row.completion.len()))?;
        self.stash.close();
        self.sampler.vacate()
    }

    fn check(&self, Row { prompt, completion }: Row, completion_len: usize) -> Result<()> {
        let (&ModelConfig { vocab_size, context, .. }, len) =
            (self.config(), prompt.len().saturating_add(completion_len));
        let cause = if prompt.is_empty() {
            "the prompt is empty; it needs at least one token".to_owned()
        } else if let Some(id) = prompt.iter().chain(completion).find(|&&id| id as usize >= vocab_size) {
            format!(
                "token id {id} is outside the model's vocabulary of {vocab_size}; use the model's own tokenizer"
            )
        } else if len > self.longest_row {
            let limit = if len > context {
                format!("the model's context of {context}")
            } else {
                format!("the {} planned for", self.longest_row)
            };
            format!(
                "{} tokens of prompt and {completion_len} of completion exceed {limit}; shorten one of them",
                prompt.len()
            )
        } else {
            return Ok(());
        };
        Err(Error::Refused(cause))
    }
}
