//! Turns a memory budget into the sizes of a micro-batch and of the KV cache. It ignores the thread count.

use std::fmt;

use cohort_ops::{PAGE_TOKENS, Profile};
use serde::Serialize;

use crate::optimizer::shard_len;
use crate::workspace::{Carver, SamplerSpace, StashSpace, TrainerSpace};
use crate::{Error, ModelConfig, Result};

/// What the engine will be asked to do. `longest_row` counts prompt and completion, and `sequences` is how many
/// are worth sampling at once, on one rank. `fresh_tokens` is the most that a rank samples for an update of the
/// same weights, prompts included, or 0 if that is not known.
#[derive(Clone, Copy, Debug)]
pub enum Workload {
    Inference { longest_row: usize, sequences: usize },
    Training { longest_row: usize, sequences: usize, reference: bool, ranks: usize, fresh_tokens: usize },
}

/// A plan's `micro_batch_tokens` and `recompute`, which decide how a gradient is rounded.
pub type Split = (usize, bool);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct MemoryPlan {
    /// A row that is longer than this still runs whole.
    pub micro_batch_tokens: usize,
    /// Whether each layer is run again before its backward pass, instead of being kept.
    pub recompute: bool,
    pub cache_pages: usize,
    /// Whether the cache lies in the gradient's buffer, which is idle while sampling.
    pub cache_in_gradients: bool,
    /// Whether the reference waits in the host's memory, and takes the policy's place to score.
    pub parks_reference: bool,
    /// The stash holds every layer's input for this many tokens, and the products of this many layers.
    pub stash_tokens: usize,
    pub stash_layers: usize,
    pub(crate) longest_row: usize,
    pub(crate) sequences: usize,
    pub training: bool,
    pub(crate) reference: bool,
    ranks: usize,
    weight_bytes: u64,
    gradient_bytes: u64,
    /// This rank's shard of the master weights and of Adam's two moments.
    optimizer_bytes: u64,
    workspace_bytes: u64,
    other_bytes: u64,
    #[serde(skip)]
    pub(crate) profile: Profile,
}

impl MemoryPlan {
    /// `split` is an earlier plan's, for a run that must round as it did.
    pub fn new(
        config: &ModelConfig,
        profile: Profile,
        workload: &Workload,
        budget_bytes: u64,
        split: Option<Split>,
    ) -> Result<Self> {
        if config.head_dim > profile.largest_head {
            return Err(Error::Refused(format!(
                "the model's `head_dim` is {}, and this device takes at most {}; set `device=cpu`",
                config.head_dim, profile.largest_head
            )));
        }
        let (longest_row, sequences, training, reference, ranks, fresh_tokens) = match *workload {
            Workload::Inference { longest_row, sequences } => (longest_row, sequences, false, false, 1, 0),
            Workload::Training { longest_row, sequences, reference, ranks, fresh_tokens } => {
                (longest_row, sequences, true, reference, ranks, fresh_tokens)
            }
        };
        if longest_row > config.context {
            return Err(Error::Refused(format!(
                "{longest_row} tokens of prompt and completion exceed the model's context of {}; \
                 shorten the prompt or lower `rollout.max_tokens`",
                config.context
            )));
        }
        let (parameters, longest_row) = (config.trained_parameters(), longest_row.max(1));
        let frozen = if config.adapter.is_some() { config.parameters() } else { 0 };
        let shard_bytes = if training { (shard_len(parameters, ranks) * size_of::<f32>()) as u64 } else { 0 };
        let least = |parks_reference: bool| Self {
            micro_batch_tokens: longest_row,
            recompute: training,
            cache_pages: longest_row.div_ceil(PAGE_TOKENS),
            cache_in_gradients: false,
            parks_reference,
            stash_tokens: 0,
            stash_layers: 0,
            longest_row,
            sequences: sequences.clamp(1, profile.most_sequences),
            training,
            reference,
            ranks,
            weight_bytes: ((frozen + parameters * (1 + usize::from(reference && !parks_reference)))
                * profile.precision.bytes()) as u64,
            gradient_bytes: shard_bytes * ranks as u64,
            optimizer_bytes: 3 * shard_bytes,
            workspace_bytes: 0,
            other_bytes: profile.reserve_bytes + if ranks > 1 { profile.link_bytes } else { 0 },
            profile,
        };
        let plan = least(false).grown(config, budget_bytes, split);
        if profile.is_exact {
            return Ok(plan?.with_stash(config, budget_bytes, fresh_tokens));
        }
        if !(reference && profile.has_own_memory && config.adapter.is_none()) {
            return plan;
        }
        // Fetching the reference costs less than computing every layer twice.
        match (plan, least(true).grown(config, budget_bytes, split)) {
            (Ok(plan), Ok(parked)) if !plan.recompute || parked.recompute => Ok(plan),
            (_, parked) => parked,
        }
    }

    /// From the least that can run to the most that helps, within the budget.
    fn grown(self, config: &ModelConfig, budget_bytes: u64, split: Option<Split>) -> Result<Self> {
        let least @ Self { longest_row, training, profile, .. } = self.measured(config);
        if least.total_bytes() > budget_bytes {
            return Err(least.does_not_fit(config, budget_bytes));
        }
        let ample_tokens =
            if config.adapter.is_some() { profile.ample_tokens_with_adapter } else { profile.ample_tokens };

        // The plan with the largest size in a range that still fits.
        let largest = |sizes: std::ops::RangeInclusive<usize>, plan: &dyn Fn(usize) -> Self| {
            let (mut low, mut high, mut best) = (*sizes.start(), sizes.end() + 1, None);
            while low < high {
                let size = low.midpoint(high);
                match plan(size).measured(config) {
                    plan if plan.total_bytes() <= budget_bytes => (low, best) = (size + 1, Some(plan)),
                    _ => high = size,
                }
            }
            best
        };
        let batch = |fewest: usize, recompute| {
            largest(longest_row.max(fewest)..=longest_row.max(ample_tokens), &|micro_batch_tokens| Self {
                micro_batch_tokens,
                recompute,
                ..least
            })
        };
        let plan = batch(profile.few_tokens, false).or_else(|| batch(1, training)).unwrap_or(least);
        let plan = split.map_or(plan, |(micro_batch_tokens, recompute)| Self {
            micro_batch_tokens,
            recompute,
            ..least
        });
        let wanted = plan.cache_pages * plan.sequences;
        let plan = largest(plan.cache_pages..=wanted, &|cache_pages| Self { cache_pages, ..plan })
            .ok_or_else(|| plan.measured(config).does_not_fit(config, budget_bytes))?;
        Ok(match wanted.min(plan.pages_in_gradients(config)) {
            cache_pages if cache_pages > plan.cache_pages => {
                Self { cache_pages, cache_in_gradients: true, ..plan }.measured(config)
            }
            _ => plan,
        })
    }

    /// With as many layers stashed as fit. The stash at most doubles the plan, and adds nothing to an adapter's.
    fn with_stash(self, config: &ModelConfig, budget_bytes: u64, stash_tokens: usize) -> Self {
        let limit = budget_bytes.min(self.total_bytes() * if config.adapter.is_some() { 1 } else { 2 });
        // The cache cannot lie where the stash does. It keeps what those tokens need, or what costs nothing, and
        // at least half, since an evaluation may need much more than a step.
        let needed = stash_tokens.max(self.longest_row).div_ceil(PAGE_TOKENS) + 3 * self.sequences;
        let cache_pages =
            needed.max(self.pages_in_gradients(config)).clamp(self.cache_pages / 2, self.cache_pages);
        let cache_in_gradients = cache_pages <= self.pages_in_gradients(config);
        let stashing = |stash_layers| {
            Self { stash_tokens, stash_layers, cache_pages, cache_in_gradients, ..self }.measured(config)
        };
        let mut plans = (0..=config.layers).rev().filter(|_| stash_tokens > 0).map(stashing);
        plans.find(|plan| plan.total_bytes() <= limit).unwrap_or(self)
    }

    fn pages_in_gradients(&self, config: &ModelConfig) -> usize {
        let page = Carver::measure(&self.profile, |carver| SamplerSpace::cache(carver, config, 1));
        self.gradient_bytes as usize / (page * self.profile.activations.bytes())
    }

    pub fn total_bytes(&self) -> u64 {
        self.other_bytes
            + self.weight_bytes
            + self.gradient_bytes
            + self.optimizer_bytes
            + self.workspace_bytes
    }

    /// The most tokens in one pass of the trainer.
    pub(crate) fn tree_tokens(&self) -> usize {
        self.micro_batch_tokens.max(self.longest_row)
    }

    pub(crate) fn sampler_space(
        &self,
        [carver, gradients]: [&mut Carver; 2],
        config: &ModelConfig,
    ) -> SamplerSpace {
        let rows = [
            self.profile.pass_tokens,
            self.profile.head_rows(config.vocab_size).min(self.padded_sequences()),
        ];
        SamplerSpace::carve(
            carver,
            self.cache_in_gradients.then_some(gradients),
            config,
            rows,
            self.cache_pages,
        )
    }

    pub(crate) fn trainer_space(&self, carver: &mut Carver, config: &ModelConfig) -> TrainerSpace {
        let rows =
            [self.tree_tokens(), self.profile.head_rows(config.vocab_size).min(self.tree_tokens().max(512))];
        TrainerSpace::carve(carver, config, rows, self.training.then_some(self.recompute))
    }

    pub(crate) fn padded_sequences(&self) -> usize {
        self.sequences.next_multiple_of(self.profile.row_multiple)
    }

    /// It lies past all that is in use while it holds anything.
    pub(crate) fn stash_space(&self, carver: Carver, config: &ModelConfig) -> (StashSpace, usize) {
        let trainer = self.trainer_space(&mut Carver::endless(&self.profile), config);
        let layers_start = trainer.backward.map_or(0, |backward| backward.inputs[0].offset);
        let mut carver = carver.at(layers_start.max(self.sampler_len(config)));
        (StashSpace::carve(&mut carver, config, self.stash_tokens, self.stash_layers), carver.used())
    }

    fn sampler_len(&self, config: &ModelConfig) -> usize {
        let gradients = &mut Carver::endless(&self.profile);
        Carver::measure(&self.profile, |carver| self.sampler_space([carver, gradients], config))
    }

    pub(crate) fn workspace_len(&self, config: &ModelConfig) -> usize {
        let (_, stash_end) = self.stash_space(Carver::endless(&self.profile), config);
        stash_end.max(Carver::measure(&self.profile, |carver| self.trainer_space(carver, config)))
    }

    fn measured(self, config: &ModelConfig) -> Self {
        let bytes = self.profile.activations.bytes() as u64 * self.workspace_len(config) as u64;
        // Each token also has attention's log-sums, and its rotations.
        let floats = self.tree_tokens() * (config.layers * config.heads + config.head_dim);
        Self { workspace_bytes: bytes + (floats * size_of::<f32>()) as u64, ..self }
    }

    fn does_not_fit(&self, config: &ModelConfig, budget_bytes: u64) -> Error {
        let least = (self.total_bytes() as f64 / 1e7).ceil() / 100.0;
        let adapter = if self.training && config.adapter.is_none() {
            "LoRA (`lora.rank=16`), more devices, "
        } else {
            ""
        };
        Error::TooLarge {
            cause: format!(
                "a memory budget of {} GB is too small: the least that fits is {least} GB ({})",
                (budget_bytes as f64 / 1e6).floor() / 1e3,
                self.parts()
            ),
            least,
            cuts: format!("{adapter}fewer tokens or a smaller model"),
        }
    }

    fn parts(&self) -> String {
        let parts = [
            ("weights", self.weight_bytes),
            ("gradient", self.gradient_bytes),
            ("optimiser", self.optimizer_bytes),
            ("activations and cache", self.workspace_bytes),
            ("other", self.other_bytes),
        ];
        let shown = parts.into_iter().filter(|&(_, bytes)| bytes > 0);
        shown.map(|(name, bytes)| format!("{name} {:.2}", gigabytes(bytes))).collect::<Vec<_>>().join(", ")
    }
}

fn gigabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e9
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let each = if self.ranks > 1 { format!(" on each of {} ranks", self.ranks) } else { String::new() };
        write!(f, "{:.2} GB{each} ({})", gigabytes(self.total_bytes()), self.parts())?;
        if self.training {
            let recomputed = if self.recompute { ", recomputed" } else { "" };
            write!(f, ", micro-batches of {} tokens{recomputed}", self.micro_batch_tokens)?;
        }
        if self.parks_reference {
            write!(
                f,
                ", and the reference in {:.2} GB of the host's memory",
                gigabytes(self.optimizer_bytes / 3)
            )?;
        }
        Ok(())
    }
}
