//! Notices a reward that cannot teach, and rewards that teach something else than the right answer.

use std::collections::{BTreeMap, BTreeSet};

use cohort_algo::{Baseline, Select};
use cohort_tasks::Group;
use serde::{Deserialize, Serialize};

use super::metrics::Step;
use crate::rollout::judge::reward_values;
use crate::support::figures::{counted, percent};
use crate::support::progress::Progress;
use crate::train::source::passed_checks;

/// The share of the advantages, by their size, that may lie in all-wrong groups without a warning.
const MOST_IN_WRONG_GROUPS: f64 = 0.25;

/// What the rewards have done since the run began.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RewardHealth {
    steps: usize,
    /// By the reward's name.
    spreads: BTreeMap<String, Spread>,
    shaping: Shaping,
    has_noted_filter: bool,
}

/// How one reward has varied.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Spread {
    first: Option<f64>,
    varies: bool,
    /// Whether any group had two values of it to compare, and whether they differed in any.
    was_compared: bool,
    varies_in_group: bool,
    has_failed: bool,
    was_reported: bool,
}

/// What has separated the rows of groups in which every answer was wrong.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Shaping {
    /// The steps that had any advantage, and the sum of the shares of it that lay in such groups.
    steps: usize,
    shares: f64,
    rewards: BTreeSet<String>,
    was_reported: bool,
}

impl RewardHealth {
    /// Warns once of each symptom that has held for the first `patience` steps.
    pub fn examine(&mut self, step: &Step, patience: usize, progress: &Progress) {
        self.steps += 1;
        let is_due = self.steps >= patience;
        let steps = counted(self.steps, "step");
        let needs_rivals = step.judge.algorithm.baseline != Baseline::None;
        for (position, name) in weighted_rewards(step) {
            let spread = self.spreads.entry(name.to_owned()).or_default();
            step.batch.sampled().for_each(|group| spread.observe(&values(group, position)));
            if let Some(symptom) = spread.symptom(needs_rivals).filter(|_| is_due && !spread.was_reported) {
                spread.was_reported = true;
                progress.warn(format!("the reward `{name}` has taught nothing in {steps}: {symptom}"));
            }
        }
        self.shaping.observe(step);
        if is_due {
            self.shaping.report(progress);
        }
        if !self.has_noted_filter && step.batch.sampled().any(|group| is_dropped_by_verdict(group, step)) {
            self.has_noted_filter = true;
            progress.say(
                "note: algorithm.select=mixed_groups now goes by the answer check, so it also drops groups that \
                 are all right or all wrong where other rewards differ.",
            );
        }
    }
}

impl Spread {
    /// `values` are those of one group.
    fn observe(&mut self, values: &[f64]) {
        self.has_failed |= values.iter().any(|value| !value.is_finite());
        let values = Vec::from_iter(values.iter().copied().filter(|value| value.is_finite()));
        self.first = self.first.or(values.first().copied());
        self.varies |= values.iter().any(|&value| Some(value) != self.first);
        self.was_compared |= values.len() > 1;
        self.varies_in_group |= differ(&values);
    }

    /// Under a baseline, a reward `needs_rivals`: it teaches only by differing within a group.
    fn symptom(&self, needs_rivals: bool) -> Option<String> {
        match self.first {
            // A failure has a warning of its own.
            None if self.has_failed => None,
            None => Some("it had no opinion of any completion. See what it is given with --preview.".to_owned()),
            Some(value) if !self.varies => Some(format!(
                "it gave every completion {value}. See with --preview whether it finds what it looks for, and \
                 whether the gold answers have the form that it expects."
            )),
            Some(_) if needs_rivals && self.was_compared && !self.varies_in_group => Some(
                "it never differed between the completions of one prompt. See with --preview whether it judges \
                 the completion."
                    .to_owned(),
            ),
            Some(_) => None,
        }
    }
}

impl Shaping {
    fn observe(&mut self, step: &Step) {
        let mut advantages = step.result.assessment.rows.iter();
        let mut in_all = 0.0;
        let mut in_wrong = 0.0;
        for group in &step.batch.groups {
            let turns = group.episodes.iter().map(|episode| episode.turns.len()).sum();
            let scored = advantages.by_ref().take(turns).filter(|credit| credit.reward.is_some());
            let own = Vec::from_iter(scored.map(|credit| credit.advantage));
            let size: f64 = own.iter().map(|advantage| advantage.abs()).sum();
            in_all += size;
            if differ(&own) && common_verdict(group, step) == Some(0) {
                in_wrong += size;
                let separating =
                    weighted_rewards(step).filter(|&(position, _)| differ(&values(group, position)));
                self.rewards.extend(separating.map(|(_, name)| format!("`{name}`")));
            }
        }
        if in_all > 0.0 && in_all.is_finite() {
            self.steps += 1;
            self.shares += in_wrong / in_all;
        }
    }

    fn report(&mut self, progress: &Progress) {
        let share = self.shares / self.steps.max(1) as f64;
        if share <= MOST_IN_WRONG_GROUPS || std::mem::replace(&mut self.was_reported, true) {
            return;
        }
        let rewards = Vec::from_iter(self.rewards.iter().map(String::as_str)).join(", ");
        let shaping =
            if rewards.is_empty() { "a penalty of the algorithm or the workflow" } else { &rewards };
        progress.warn(format!(
            "{} of the learning signal comes from groups in which every answer is wrong, where only shaping \
             ({shaping}) separates the completions. However small that is, the model learns it there in place of \
             the answer. If that is not meant, set algorithm.select=mixed_groups, or use easier tasks.",
            percent(share)
        ));
    }
}

/// Whether `mixed_groups` drops `group` although its rewards differ.
pub fn is_dropped_by_verdict(group: &Group, step: &Step) -> bool {
    let totals = Vec::from_iter(group.episodes.iter().filter_map(|episode| episode.score.total));
    step.judge.algorithm.select == Select::MixedGroups
        && differ(&totals)
        && common_verdict(group, step).is_some()
}

/// How many answer checks each scored episode passed, if that is the same for all.
fn common_verdict(group: &Group, step: &Step) -> Option<usize> {
    let scored = group.episodes.iter().filter(|episode| episode.score.total.is_some());
    let mut verdicts = scored.map(|episode| passed_checks(episode, &step.judge.algorithm));
    let first = verdicts.next()??;
    verdicts.all(|verdict| verdict == Some(first)).then_some(first)
}

/// The position and the name of each reward that counts. One of weight 0 is only there to be logged.
fn weighted_rewards<'a>(step: &'a Step) -> impl Iterator<Item = (usize, &'a str)> {
    let rewards = step.judge.rewards.names().into_iter().enumerate();
    rewards.filter(|&(position, _)| step.judge.algorithm.reward_weight(position) != 0.0)
}

/// What the reward at `position` gave the episodes that it had an opinion of. A failure is NaN.
fn values(group: &Group, position: usize) -> Vec<f64> {
    group.episodes.iter().filter_map(|episode| reward_values(episode, None)[position]).collect()
}

fn differ(values: &[f64]) -> bool {
    let mut finite = values.iter().filter(|value| value.is_finite());
    finite.next().is_some_and(|first| finite.any(|value| value != first))
}
