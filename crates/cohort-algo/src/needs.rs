//! What an algorithm asks of the training loop.

use crate::{Correction, Dropped, Objective, Regularizer, Row, Select, Settings, selection};

impl Settings {
    /// Whether a batch is made of examples, so that nothing is sampled or scored.
    pub fn is_supervised(&self) -> bool {
        self.objective == Objective::Nll
    }

    /// If not, any rewards are only logged.
    pub fn learns_from_rewards(&self) -> bool {
        !self.is_supervised() && self.reward_coef != 0.0
    }

    pub fn needs_teacher(&self) -> bool {
        self.teacher_coef != 0.0
    }

    /// How many rollouts to sample per prompt: one more than `group_size` when the pivot is dropped.
    pub fn rollouts_per_prompt(&self, group_size: usize) -> usize {
        group_size.saturating_add(usize::from(self.select == Select::DropPivot))
    }

    /// How many prompts to take per batch: with allocation, enough that pruning leaves `prompts` groups' worth
    /// of rows.
    pub fn prompts_per_batch(&self, prompts: usize) -> usize {
        if self.select == Select::Prune && self.allocation {
            (prompts as f64 / (1.0 - self.prune_rate)).round() as usize
        } else {
            prompts
        }
    }

    /// Whether groups with no signal are replaced by fresh prompts (DAPO's dynamic sampling).
    pub fn samples_dynamically(&self) -> bool {
        self.select == Select::MixedGroups && self.dropped == Dropped::Remove
    }

    /// Whether dynamic sampling keeps a prompt with these rows; always, when it is off. Reads only their keys
    /// and rewards.
    pub fn group_survives(&self, rows: &[Row]) -> bool {
        let is_mixed = |group: &Vec<usize>| selection::is_mixed(self, group.iter().map(|&i| &rows[i]));
        !self.samples_dynamically() || crate::grouping::groups(self, rows).iter().any(is_mixed)
    }

    /// Whether any term reads the frozen reference.
    pub fn needs_reference(&self) -> bool {
        self.kl_coef != 0.0 || self.reward_needs_logp()
    }

    /// Whether [`Settings::assess`] reads `ref_logp` and `old_logp`. If not, score only the rows that carry
    /// gradient, after it.
    pub fn reward_needs_logp(&self) -> bool {
        self.kl_reward_coef != 0.0 && self.learns_from_rewards()
    }

    /// Whether `old_logp` is scored with the weights at the start of the batch. Without a correction it must
    /// stay the sampler's, or the ratio would be 1 on stale data and no clip or gate would act.
    pub fn recomputes_old(&self) -> bool {
        self.correction != Correction::None
    }

    /// Whether a kept row needs a forward and a backward pass. One that does not still counts in its step.
    pub fn carries_gradient(&self, row: &Row, advantage: f64) -> bool {
        let regularised = self.regularizer != Regularizer::None && self.reg_coef != 0.0;
        let penalised = regularised || self.kl_coef != 0.0 || self.entropy_coef != 0.0;
        let is_taught = advantage != 0.0 || self.needs_teacher();
        (is_taught || penalised) && row.trained(self).next().is_some()
    }
}
