//! Notices when a run cannot be learning, and says what to change.

use serde::{Deserialize, Serialize};

use super::metrics::Step;
use super::reward_health::{RewardHealth, is_dropped_by_verdict};
use crate::settings::Settings;
use crate::support::error::{Error, Result};
use crate::support::figures::counted;
use crate::support::progress::Progress;
use crate::train::learner::StepResult;

/// Steps in a row with a symptom before it is reported. A shorter run reports what held in all of its steps.
const PATIENCE: usize = 5;
const MOSTLY_TRUNCATED: f64 = 0.95;
/// In nats per token: about one token in 300 departs from the likeliest.
const COLLAPSED_ENTROPY: f64 = 0.02;
/// In nats per token. Rounding to bf16 gives about a fifth of this.
const WIDE_GAP: f64 = 0.1;
/// Updates in a row with a non-finite gradient that end the run.
const MOST_SKIPPED_UPDATES: usize = 3;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    no_signal: Streak,
    truncated: Streak,
    collapsed: Streak,
    disagreeing: Streak,
    /// The lowest and the highest reward since there was last a signal.
    flat_rewards: Option<(f64, f64)>,
    skipped_updates: usize,
    /// `None` until a step has been examined.
    has_scored: Option<bool>,
    rewards: RewardHealth,
}

impl Health {
    /// Warns of each symptom once. Fails when gradients keep being non-finite.
    pub fn examine(&mut self, step: &Step, settings: &Settings, progress: &Progress) -> Result<()> {
        let Step { batch, result, metrics, .. } = step;
        let patience = if step.is_last() { PATIENCE.min(step.standing.steps_of_rl) } else { PATIENCE };
        let learns_from_rewards = settings.algorithm.learns_from_rewards();
        let steps = counted(patience, "step");

        let stats = result.assessment.stats;
        let compares_rows = result.assessment.rows.len() > stats.groups;
        let has_signal = stats.signal_rows > 0 && !(compares_rows && stats.flat_groups == stats.groups);
        let rewards = batch.sampled().flat_map(|group| &group.episodes).filter_map(|e| e.score.total);
        let range =
            rewards.map(|r| (r, r)).chain(self.flat_rewards).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.flat_rewards = range.filter(|_| !has_signal);
        if self.no_signal.is_due(learns_from_rewards && !has_signal, patience) {
            let cause = self.cause_of_no_signal(settings, step);
            progress.warn(format!("no learning signal for {steps}, so the rewards teach nothing. {cause}"));
        }
        let episodes = || batch.sampled().flat_map(|group| &group.episodes);
        // An environment that is being won gets what it needs from the replies.
        let is_cut_off = metrics.truncated_share.is_some_and(|share| share >= MOSTLY_TRUNCATED)
            && episodes().all(|episode| episode.ending.success != Some(true));
        if self.truncated.is_due(is_cut_off, patience) {
            progress.warn(format!(
                "nearly every completion was truncated at rollout.max_tokens={} for {steps}, so answers may be \
                 cut off. Raise it, or ask for shorter answers in system_prompt.",
                settings.rollout.max_tokens
            ));
        }
        if self.collapsed.is_due(metrics.entropy.is_some_and(|entropy| entropy < COLLAPSED_ENTROPY), patience)
        {
            progress.warn(format!(
                "entropy has collapsed for {steps}: the model always writes the same, so it finds nothing \
                 better. Lower optimizer.lr, raise rollout.temperature, or set algorithm.entropy_coef or \
                 algorithm.kl_coef."
            ));
        }
        if self.disagreeing.is_due(metrics.logprob_gap_mean > WIDE_GAP, 1) {
            progress.warn(format!(
                "sampler and trainer disagree by {:.2} nats a token, so the samples are not quite the policy's own \
                 and the update is biased. Set algorithm.correction=token_truncate or precision=f32, and run `cohort doctor`.",
                metrics.logprob_gap_mean
            ));
        }
        if learns_from_rewards {
            self.rewards.examine(step, patience, progress);
            self.has_scored = self.has_scored.max(Some(episodes().any(|episode| !episode.score.failed())));
        }
        self.count_skipped_updates(progress, batch.step, result)
    }

    /// For a run that has no step left.
    pub fn check_has_scored(&self) -> Result<()> {
        if self.has_scored == Some(false) {
            return Err(Error::failure(
                "a reward failed on every completion of the run, so nothing was learnt. Mend it, and start a new run",
            ));
        }
        Ok(())
    }

    fn cause_of_no_signal(&self, settings: &Settings, step: &Step) -> String {
        let stats = step.result.assessment.stats;
        let Some((lowest, highest)) = self.flat_rewards else {
            return "No completion was scored: see what the rewards return with --preview.".to_owned();
        };
        let warm_start = match (settings.warm_start.is_wanted(), settings.workflow.is_single()) {
            (true, _) => " If the model never gets them right, raise warm_start.steps or warm_start.lr.",
            (false, true) => {
                " If the model never gets them right, warm_start.steps=10 first teaches it the data's answers."
            }
            (false, false) => {
                " If the model never succeeds, warm_start.data=FILE first teaches it from examples."
            }
        };
        if step.batch.sampled().any(|group| is_dropped_by_verdict(group, step)) {
            "Every group was all right or all wrong, and algorithm.select=mixed_groups drops those: the tasks are \
             too hard or too easy, or the check misses the answer. Look at some with --preview, or raise \
             rollout.group_size."
                .to_owned()
                + warm_start
        } else if stats.flat_groups < stats.groups {
            "Rewards differ, but the algorithm turns them all into an advantage of 0: check its settings \
             against their range."
                .to_owned()
        } else if settings.algorithm.rollouts_per_prompt(settings.rollout.group_size) == 1 {
            "A group of one has nothing to be compared with: raise rollout.group_size.".to_owned()
        } else if settings.rollout.greedy_by().is_some() {
            "Greedy sampling makes a prompt's completions identical: raise rollout.temperature, and unset \
             rollout.top_k and rollout.min_p."
                .to_owned()
        } else if lowest == highest {
            format!(
                "Every completion got the same reward, {lowest}: the tasks are too hard or too easy, or the \
                 reward misses the answer. Look at some with --preview, or raise rollout.group_size.{warm_start}"
            )
        } else {
            "The reward seems to depend on the prompt alone: it differs between prompts, but all completions \
             of a prompt get the same reward. Make it judge the completion, or raise rollout.group_size."
                .to_owned()
        }
    }

    pub fn count_skipped_updates(
        &mut self,
        progress: &Progress,
        step: usize,
        result: &StepResult,
    ) -> Result<()> {
        for update in &result.updates {
            self.skipped_updates = if update.applied { 0 } else { self.skipped_updates + 1 };
            if !update.applied {
                progress.warn(format!("step {step}: the gradient is not finite, so the update was skipped"));
            }
            if self.skipped_updates == MOST_SKIPPED_UPDATES {
                // A run that is resumed gets as many tries again.
                self.skipped_updates = 0;
                return Err(Error::failure(format!(
                    "the gradient was not finite in {MOST_SKIPPED_UPDATES} updates in a row; none of them \
                     reached the weights. Make the rewards smaller; or start a new run, or branch off an earlier \
                     checkpoint with --from, with a lower optimizer.lr or, with a KL term, with algorithm.kl=k3_capped"
                )));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Streak {
    steps: usize,
    was_reported: bool,
}

impl Streak {
    fn is_due(&mut self, holds: bool, patience: usize) -> bool {
        self.steps = if holds { self.steps + 1 } else { 0 };
        self.steps >= patience && !std::mem::replace(&mut self.was_reported, true)
    }
}
