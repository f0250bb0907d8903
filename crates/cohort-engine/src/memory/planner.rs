//! Turns a memory budget into a plan. It ignores the thread count, so that a run repeats on any number of threads.
//!
//! It takes the first strategy that fits, with the largest micro-batch that helps, and lets that stretch over rows that
//! share a long prompt. What is left goes to the KV cache, and then to the stash.

use std::ops::RangeInclusive;

use cohort_ops::{PAGE_TOKENS, Profile};

use super::{GroupTokens, MemoryPlan, Split, Workload, Workspace};
use crate::decoder::Decoder;
use crate::optimizer::shard_len;
use crate::{Error, ModelConfig, Result};

/// Few sequences are as long as the longest may be, and those of a group share their prompt. Where memory is short,
/// this many are planned for in the pages of one longest row.
const SEQUENCES_PER_ROW: usize = 4;
/// A group may cost this many times its own tokens before micro-batches are stretched for it.
const TOLERATED_REPETITION: f64 = 1.25;
/// Beyond this many times a prompt's length, a longer micro-batch saves little.
const MOST_STRETCH: usize = 8;
/// Computing each layer again adds a forward pass to the three that an update is worth.
const COST_OF_RECOMPUTING: f64 = 4.0 / 3.0;

/// A way to run the trainer.
struct Strategy {
    micro_batch_tokens: RangeInclusive<usize>,
    recompute: bool,
    stretched_tokens: usize,
    parks_reference: bool,
}

struct Planner {
    decoder: Decoder,
    budget_bytes: u64,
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
        let planner = Planner { decoder: config.decoder(), budget_bytes };
        let mut outline = planner.outline(profile, workload);
        planner.refuse_impossible(&outline, config)?;
        // Each sequence of a recurrent model needs a state of its own, so their number is as open as the cache's size.
        let wanted_sequences = outline.sequences;
        if planner.is_recurrent() {
            outline.sequences = 1;
        }

        let strategies =
            split.map_or_else(|| planner.strategies(&outline), |split| vec![Strategy::fixed(split)]);
        let Some(plan) = strategies.iter().find_map(|strategy| planner.largest_batch(outline, strategy))
        else {
            let thriftiest = strategies.last().expect("there is a strategy");
            let least = planner.measured(thriftiest.apply(outline, *thriftiest.micro_batch_tokens.start()));
            return Err(least.too_large(budget_bytes, Self::thriftier_ways(config, outline.training)));
        };
        let plan = match *workload {
            Workload::Training { group, .. } if split.is_none() => planner.cheapest_stretch(plan, group),
            _ => plan,
        };
        let plan = planner.with_cache(planner.with_states(plan, wanted_sequences));
        Ok(match *workload {
            Workload::Training { fresh_tokens: fresh_tokens @ 1.., .. } if profile.is_exact => {
                planner.with_stash(plan, fresh_tokens)
            }
            _ => plan,
        })
    }

    /// The settings that would save memory, each followed by a comma.
    fn thriftier_ways(config: &ModelConfig, is_trained: bool) -> &'static str {
        match (is_trained && config.adapter.is_none(), config.is_quantized()) {
            (true, _) => "LoRA (`lora.rank=16`), more devices, ",
            (false, false) => "4-bit weights (`quantize=nf4`), ",
            (false, true) => "",
        }
    }

    /// A plan for scoring, with up to `spare_bytes` more spent on computing a shared prompt only once.
    pub fn stretched(self, config: &ModelConfig, group: Option<GroupTokens>, spare_bytes: u64) -> Self {
        Planner { decoder: config.decoder(), budget_bytes: self.total_bytes() + spare_bytes }
            .stretched(self, group)
    }
}

impl Strategy {
    fn fixed(split: Split) -> Self {
        let Split { micro_batch_tokens, recompute, stretched_tokens } = split;
        Self {
            micro_batch_tokens: micro_batch_tokens..=micro_batch_tokens,
            recompute,
            stretched_tokens,
            parks_reference: false,
        }
    }

    fn apply(&self, plan: MemoryPlan, micro_batch_tokens: usize) -> MemoryPlan {
        let split =
            Split { micro_batch_tokens, recompute: self.recompute, stretched_tokens: self.stretched_tokens };
        MemoryPlan { split, parks_reference: self.parks_reference, ..plan }
    }
}

impl Planner {
    /// What follows from the workload alone, with a cache for one sequence.
    fn outline(&self, profile: Profile, workload: &Workload) -> MemoryPlan {
        let (Workload::Inference { longest_row, sequences }
        | Workload::Training { longest_row, sequences, .. }) = *workload;
        let longest_row = longest_row.max(1);
        let inference = MemoryPlan {
            split: Split::default(),
            cache_pages: longest_row.div_ceil(PAGE_TOKENS),
            cache_in_gradients: false,
            parks_reference: false,
            stash_tokens: 0,
            stash_layers: 0,
            longest_row,
            sequences: sequences.clamp(1, profile.most_sequences),
            training: false,
            reference: false,
            ranks: 1,
            weight_bytes: 0,
            gradient_bytes: 0,
            optimizer_bytes: 0,
            workspace_bytes: 0,
            other_bytes: profile.reserve_bytes,
            profile,
        };
        let Workload::Training { reference, ranks, .. } = *workload else { return inference };
        let shard_bytes = (shard_len(self.decoder.trained().len, ranks) * size_of::<f32>()) as u64;
        MemoryPlan {
            training: true,
            reference,
            ranks,
            gradient_bytes: shard_bytes * ranks as u64,
            optimizer_bytes: 3 * shard_bytes,
            other_bytes: profile.reserve_bytes + if ranks > 1 { profile.link_bytes } else { 0 },
            ..inference
        }
    }

    fn is_recurrent(&self) -> bool {
        !self.decoder.needs.recurrent_layers.is_empty()
    }

    fn refuse_impossible(&self, outline: &MemoryPlan, config: &ModelConfig) -> Result<()> {
        if outline.training && config.adapter.is_none() && config.is_quantized() {
            return Err(Error::Refused(
                "weights in 4 bits cannot be trained themselves. Add lora.rank=16 to train an adapter on them, or \
                 train a model that is not stored in 4 bits with quantize=null"
                    .to_owned(),
            ));
        }
        let needs = &self.decoder.needs;
        let refuse_beyond = |limit: usize, key: &str, size: usize| {
            if size <= limit {
                return Ok(());
            }
            Err(Error::Refused(format!(
                "the model's `{key}` is {size}, and this device takes at most {limit}; set `device=cpu`"
            )))
        };
        for shape in &needs.attention_layers {
            refuse_beyond(outline.profile.largest_head, "head_dim", shape.head_dim)?;
        }
        for spec in &needs.recurrent_layers {
            refuse_beyond(outline.profile.largest_recurrent_head, "linear_key_head_dim", spec.key_dim)?;
            refuse_beyond(outline.profile.largest_recurrent_head, "linear_value_head_dim", spec.value_dim)?;
        }
        if outline.longest_row > config.context() {
            return Err(Error::Refused(format!(
                "{} tokens of prompt and completion exceed the model's context of {}; \
                 shorten the prompt or lower `rollout.max_tokens`{}",
                outline.longest_row,
                config.context(),
                config.other_way_to_fit()
            )));
        }
        Ok(())
    }

    /// The fastest first. Fetching the reference from the host costs less than computing every layer twice, and that
    /// costs less than a micro-batch of very few tokens.
    fn strategies(&self, outline: &MemoryPlan) -> Vec<Strategy> {
        let MemoryPlan { profile, longest_row, training, .. } = *outline;
        let has_adapter = self.decoder.adapter.is_some();
        let ample = match self.decoder.needs.routing {
            Some(_) => profile.ample_tokens_with_experts,
            None if has_adapter && !self.is_recurrent() => profile.ample_tokens_with_adapter,
            None => profile.ample_tokens,
        };
        let strategy = |fewest: usize, recompute, parks_reference| Strategy {
            micro_batch_tokens: longest_row.max(fewest)..=longest_row.max(ample),
            recompute,
            stretched_tokens: 0,
            parks_reference,
        };
        let mut strategies = vec![
            strategy(profile.few_tokens, false, false),
            strategy(profile.few_tokens, false, true),
            strategy(1, training, false),
            strategy(1, training, true),
        ];
        let can_park = outline.reference && profile.has_own_memory && !has_adapter;
        strategies.retain(|strategy| can_park || !strategy.parks_reference);
        strategies
    }

    fn largest_batch(&self, outline: MemoryPlan, strategy: &Strategy) -> Option<MemoryPlan> {
        self.largest(strategy.micro_batch_tokens.clone(), |tokens| strategy.apply(outline, tokens))
    }

    /// Stretched as far as it fits. Where that is not far enough, computing each layer twice may cost less than
    /// computing the prompt over and over.
    fn cheapest_stretch(&self, plan: MemoryPlan, group: Option<GroupTokens>) -> MemoryPlan {
        let stretched = self.stretched(plan, group);
        let Some(known) = group.filter(|_| !plan.split.recompute) else { return stretched };
        let recomputing =
            self.measured(MemoryPlan { split: Split { recompute: true, ..plan.split }, ..plan });
        let recomputing = self.stretched(recomputing, group);
        // Every group would pay for it, so a few long prompts must not decide.
        let usual = GroupTokens { prompt: known.usual_prompt, ..known };
        let repetition = |plan: &MemoryPlan| usual.repetition(plan.tree_tokens());
        if COST_OF_RECOMPUTING * repetition(&recomputing) < repetition(&stretched) {
            recomputing
        } else {
            stretched
        }
    }

    fn stretched(&self, plan: MemoryPlan, group: Option<GroupTokens>) -> MemoryPlan {
        let wanted = match group {
            Some(group) if group.repetition(plan.tree_tokens()) <= TOLERATED_REPETITION => return plan,
            Some(GroupTokens { prompt, completions, .. }) => prompt + completions.min(MOST_STRETCH * prompt),
            // Whatever the rows share, a full micro-batch then has more new tokens than repeated ones.
            None => 2 * plan.longest_row,
        };
        let with = |stretched_tokens| MemoryPlan { split: Split { stretched_tokens, ..plan.split }, ..plan };
        self.largest(plan.tree_tokens() + 1..=wanted, with).unwrap_or(plan)
    }

    /// With states for as many of the `wanted` sequences as fit, leaving each the pages for a part of the longest row.
    fn with_states(&self, plan: MemoryPlan, wanted: usize) -> MemoryPlan {
        let with_pages = |sequences: usize| {
            let cache_pages = plan.cache_pages * sequences.div_ceil(SEQUENCES_PER_ROW);
            MemoryPlan { sequences, cache_pages, ..plan }
        };
        let grown = self.is_recurrent().then(|| self.largest(1..=wanted, with_pages)).flatten();
        grown.map_or(plan, |grown| self.measured(MemoryPlan { sequences: grown.sequences, ..plan }))
    }

    /// With room for as many sequences at once as fit, in the workspace or else in the gradient's buffer.
    fn with_cache(&self, plan: MemoryPlan) -> MemoryPlan {
        let wanted = plan.cache_pages * plan.sequences;
        let grown = self.largest(plan.cache_pages..=wanted, |cache_pages| MemoryPlan { cache_pages, ..plan });
        let grown = grown.unwrap_or(plan);
        let cache_pages = wanted.min(self.pages_in_gradients(&plan));
        if cache_pages <= grown.cache_pages {
            return grown;
        }
        self.measured(MemoryPlan { cache_pages, cache_in_gradients: true, ..plan })
    }

    /// How many times as large the stash may make a plan. An adapter is chosen to save memory, so it adds nothing to
    /// that one's, unless the layers are of the kinds that are dearest to run again.
    fn stash_growth(&self) -> u64 {
        match self.decoder.adapter {
            None => 2,
            Some(_) if self.is_recurrent() || self.decoder.needs.routing.is_some() => 3,
            Some(_) => 1,
        }
    }

    /// With as many layers stashed as fit.
    fn with_stash(&self, plan: MemoryPlan, stash_tokens: usize) -> MemoryPlan {
        let limit = self.budget_bytes.min(self.stash_growth() * plan.total_bytes());
        // The cache cannot lie where the stash does. It keeps what those tokens need, or what costs nothing, and
        // at least half, since an evaluation may need much more than a step.
        let needed_pages = stash_tokens.max(plan.longest_row).div_ceil(PAGE_TOKENS) + 3 * plan.sequences;
        let free_pages = self.pages_in_gradients(&plan);
        let cache_pages = needed_pages.max(free_pages).clamp(plan.cache_pages / 2, plan.cache_pages);
        let cache_in_gradients = cache_pages <= free_pages;
        let stashing = |stash_layers| {
            self.measured(MemoryPlan { stash_tokens, stash_layers, cache_pages, cache_in_gradients, ..plan })
        };
        let mut plans = (0..=self.decoder.layers.len()).rev().map(stashing);
        plans.find(|plan| plan.total_bytes() <= limit).unwrap_or(plan)
    }

    fn pages_in_gradients(&self, plan: &MemoryPlan) -> usize {
        plan.gradient_buffer_len()
            .checked_div(Workspace::measure_page(&plan.profile, &self.decoder))
            .unwrap_or(0)
    }

    /// The plan for the largest of `sizes` that fits the budget, by bisection.
    fn largest(
        &self,
        sizes: RangeInclusive<usize>,
        plan_for: impl Fn(usize) -> MemoryPlan,
    ) -> Option<MemoryPlan> {
        let mut untried = *sizes.start()..sizes.end() + 1;
        let mut best = None;
        while !untried.is_empty() {
            let size = untried.start.midpoint(untried.end);
            let plan = self.measured(plan_for(size));
            if plan.total_bytes() <= self.budget_bytes {
                untried.start = size + 1;
                best = Some(plan);
            } else {
                untried.end = size;
            }
        }
        best
    }

    /// With the bytes that follow from its choices.
    fn measured(&self, plan: MemoryPlan) -> MemoryPlan {
        let decoder = &self.decoder;
        let precision = plan.profile.precision;
        let frozen = if decoder.adapter.is_some() { decoder.base.bytes(precision) } else { 0 };
        let copies = 1 + usize::from(plan.reference && !plan.parks_reference);
        let weight_bytes = frozen + copies * decoder.trained().bytes(precision);
        let activation_bytes = Workspace::measure(&plan, decoder) * plan.profile.activations.bytes();
        let word_bytes = plan.tree_tokens() * decoder.needs.words_per_token() * size_of::<f32>();
        MemoryPlan {
            weight_bytes: weight_bytes as u64,
            workspace_bytes: (activation_bytes + word_bytes) as u64,
            ..plan
        }
    }
}
