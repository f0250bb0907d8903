//! A step as it is reported, and its line in `metrics.jsonl`.

use std::collections::BTreeMap;
use std::fmt;

use cohort_engine::ExpertLoad;
use cohort_tasks::{Episode, Example, Finish, Logs, Role};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::TimeSpent;
use crate::rollout::judge::Judge;
use crate::support::figures::{Headline, mean, per, unscored_note};
use crate::train::learner::StepResult;
use crate::train::source::{Batch, BatchTurn, ExampleBatch, turns};

/// A step that has been committed.
pub struct Step<'a> {
    pub batch: &'a Batch,
    pub result: &'a StepResult,
    /// It knows the rewards' names and weights.
    pub judge: &'a Judge,
    pub metrics: Metrics,
    pub standing: Standing,
}

/// Where a step leaves the run.
#[derive(Clone, Copy)]
pub struct Standing {
    pub step: usize,
    pub steps_of_rl: usize,
    /// How much of the run's `length` has been learnt from.
    pub done: usize,
    pub length: usize,
    pub has_single_turns: bool,
    /// In the whole run.
    pub seconds: TimeSpent,
}

impl Standing {
    /// It comes sooner if a step takes several draws of the data.
    pub fn last_step(&self) -> usize {
        self.step + self.length.saturating_sub(self.done)
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "step {}/{}", self.step, self.last_step())
    }
}

impl<'a> Step<'a> {
    pub fn new(batch: &'a Batch, result: &'a StepResult, judge: &'a Judge, standing: Standing) -> Self {
        Self { batch, result, judge, metrics: Metrics::new(batch, result, judge, standing), standing }
    }

    pub fn is_last(&self) -> bool {
        self.standing.done == self.standing.length
    }

    /// A few figures of each episode, of which a Python caller makes the metrics that TRL has.
    pub fn samples(&self) -> Vec<Value> {
        let sample = |episode: &Episode| {
            let last = episode.turns.last();
            json!({
                "reward": episode.score.total,
                "rewards": self.judge.named(&[episode]),
                "finish": last.map(|turn| turn.finish),
                "completion_tokens": episode.turns.iter().map(|turn| turn.completion_ids.len()).sum::<usize>(),
                "tokens": last.map(|turn| turn.prompt_ids.len() + turn.completion_ids.len()),
            })
        };
        self.batch.sampled().flat_map(|group| &group.episodes).map(sample).collect()
    }

    /// The line that a person sees.
    pub fn status(&self) -> String {
        let Metrics { reward, accuracy, teacher_kl, unscored_rows, .. } = self.metrics;
        let headline = Headline { reward, accuracy, teacher_kl, loss: None };
        let unscored = if self.judge.algorithm.learns_from_rewards() { unscored_rows } else { 0 };
        format!("{}: {headline}{}", self.standing, unscored_note(unscored))
    }
}

/// docs/training.md defines each figure.
#[derive(Serialize)]
pub struct Metrics {
    pub step: usize,
    pub reward: Option<f64>,
    pub accuracy: Option<f64>,
    rewards: Map<String, Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    logged: BTreeMap<String, f64>,
    grad_norm: Option<f64>,
    logprob_gap: f32,
    pub logprob_gap_mean: f64,
    pub seconds: f64,
    rollout_seconds: f64,
    sampling_seconds: f64,
    waiting_seconds: f64,
    update_seconds: f64,
    share_of_seconds: TimeSpent,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampling_passes: Option<usize>,
    completion_tokens: usize,
    completion_length: Option<f64>,
    completion_length_max: Option<usize>,
    pub truncated_share: Option<f64>,
    groups: usize,
    no_signal_share: Option<f64>,
    episodes: usize,
    failed_episodes: usize,
    turns: Option<f64>,
    invalid_share: Option<f64>,
    #[serde(flatten)]
    tools: Option<ToolMetrics>,
    rows: usize,
    pub unscored_rows: usize,
    trained_share: Option<f64>,
    advantage_mean: f64,
    advantage_std: f64,
    sign_disagreement: f64,
    clipped_share: f64,
    kl: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    teacher_kl: Option<f64>,
    pub entropy: Option<f64>,
    #[serde(flatten)]
    experts: Option<ExpertMetrics>,
    staleness: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    staleness_mean: Option<f64>,
    lr: f64,
    updates: usize,
    skipped_updates: usize,
    loss: Option<f64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    roles: BTreeMap<Role, RoleMetrics>,
}

#[derive(Serialize)]
struct ToolMetrics {
    tool_calls: f64,
    tool_failure_share: f64,
}

impl ToolMetrics {
    /// `None` if no episode had tools.
    fn of(episodes: &[&Episode]) -> Option<Self> {
        let uses = || episodes.iter().filter_map(|episode| episode.ending.tool_use.as_ref());
        let calls: usize = uses().map(|used| used.calls).sum();
        let failures: usize = uses().map(|used| used.failures).sum();
        Some(Self {
            tool_calls: per(calls as f64, uses().count())?,
            tool_failure_share: per(failures as f64, calls).unwrap_or(0.0),
        })
    }
}

#[derive(Serialize)]
struct ExpertMetrics {
    expert_imbalance: Option<f64>,
    idle_expert_share: Option<f64>,
}

impl ExpertMetrics {
    /// `None` for a model without experts.
    fn of(load: &ExpertLoad) -> Option<Self> {
        (load.experts > 0)
            .then(|| Self { expert_imbalance: load.imbalance(), idle_expert_share: load.idle_share() })
    }
}

#[derive(Serialize)]
struct RoleMetrics {
    rows: usize,
    reward: Option<f64>,
    completion_length: Option<f64>,
    truncated_share: Option<f64>,
    /// The mean size of its advantages: how hard the role is pushed.
    advantage_magnitude: Option<f64>,
}

impl Metrics {
    /// Rewards and lengths cover all that was sampled: what dynamic sampling keeps is a biased part of it.
    fn new(batch: &Batch, result: &StepResult, judge: &Judge, standing: Standing) -> Self {
        let episodes = Vec::from_iter(batch.sampled().flat_map(|group| &group.episodes));
        let scores = || episodes.iter().map(|episode| &episode.score);
        let rows = turns(batch.sampled());
        let lengths = || rows.iter().map(|row| row.turn.completion_ids.len());
        let staleness_of = |row: &BatchTurn| (batch.step - 1 - batch.version_of(row.turn)) as f64;
        let stats = result.assessment.stats;
        let tokens = result.tokens;
        let groups = stats.groups + batch.flat.len() + batch.surplus.len();
        Self {
            step: batch.step,
            reward: mean(scores().filter_map(|score| score.total)),
            accuracy: batch.accuracy,
            rewards: judge.named(&episodes),
            logged: Logs::metrics(batch.sampled()),
            grad_norm: if result.updates.is_empty() { Some(0.0) } else { mean(result.grad_norms()) },
            logprob_gap: result.probe.logprob_gap,
            logprob_gap_mean: per(result.probe.logprob_gaps, result.probe.tokens).unwrap_or(0.0),
            seconds: batch.seconds + result.seconds,
            rollout_seconds: batch.seconds,
            sampling_seconds: batch.effort.seconds,
            waiting_seconds: batch.waiting_seconds(),
            update_seconds: result.seconds,
            share_of_seconds: standing.seconds.shares(),
            // Calls from other threads fall into passes by chance, and a log must not depend on that.
            sampling_passes: (batch.outlasts || standing.has_single_turns).then_some(batch.effort.passes),
            completion_tokens: lengths().sum(),
            completion_length: mean(lengths().map(|length| length as f64)),
            completion_length_max: lengths().max(),
            truncated_share: mean(rows.iter().map(|row| f64::from(row.turn.finish == Finish::Length))),
            groups,
            no_signal_share: per((stats.flat_groups + batch.flat.len()) as f64, groups),
            episodes: scores().count(),
            failed_episodes: batch.sampled().map(|group| group.failures.len()).sum(),
            turns: per(rows.len() as f64, scores().count()),
            invalid_share: mean(rows.iter().map(|row| f64::from(row.turn.feedback.invalid))),
            tools: ToolMetrics::of(&episodes),
            rows: rows.len(),
            unscored_rows: rows.iter().filter(|row| row.episode.score.total.is_none()).count(),
            trained_share: per(result.trained_rows as f64, rows.len()),
            advantage_mean: stats.advantage_mean,
            advantage_std: stats.advantage_std,
            sign_disagreement: stats.sign_disagreement,
            clipped_share: per(tokens.clipped as f64, tokens.tokens).unwrap_or(0.0),
            kl: per(tokens.kl, tokens.tokens).filter(|_| judge.algorithm.needs_reference()),
            teacher_kl: per(tokens.teacher_kl, tokens.tokens).filter(|_| judge.algorithm.needs_teacher()),
            entropy: per(tokens.entropy, tokens.tokens).or(per(result.probe.entropy, result.probe.tokens)),
            experts: ExpertMetrics::of(&result.expert_load),
            staleness: batch.staleness(),
            staleness_mean: mean(turns(&batch.groups).iter().map(staleness_of)).filter(|_| batch.outlasts),
            lr: result.lr,
            updates: result.updates.len(),
            skipped_updates: result.updates.len() - result.grad_norms().count(),
            loss: per(result.loss, result.updates.len()),
            roles: by_role(&rows, result, judge),
        }
    }
}

/// The line of a supervised step.
#[derive(Serialize)]
pub struct ExampleMetrics {
    step: usize,
    pub loss: Option<f64>,
    grad_norm: Option<f64>,
    pub seconds: f64,
    share_of_seconds: TimeSpent,
    examples: usize,
    rows: usize,
    completion_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    kl: Option<f64>,
    entropy: Option<f64>,
    #[serde(flatten)]
    experts: Option<ExpertMetrics>,
    lr: f64,
    updates: usize,
    skipped_updates: usize,
}

impl ExampleMetrics {
    pub fn new(batch: &ExampleBatch, result: &StepResult, standing: Standing) -> Self {
        let tokens = result.tokens;
        Self {
            step: batch.step,
            loss: per(result.loss, result.updates.len()),
            grad_norm: mean(result.grad_norms()),
            seconds: result.seconds,
            share_of_seconds: standing.seconds.shares(),
            examples: batch.examples.len(),
            rows: result.trained_rows,
            completion_tokens: batch.examples.iter().map(Example::trained_tokens).sum(),
            kl: per(tokens.kl, tokens.tokens).filter(|_| batch.settings.algorithm.needs_reference()),
            entropy: per(tokens.entropy, tokens.tokens),
            experts: ExpertMetrics::of(&result.expert_load),
            lr: result.lr,
            updates: result.updates.len(),
            skipped_updates: result.updates.len() - result.grad_norms().count(),
        }
    }
}

/// Empty when no turn names a role.
fn by_role(rows: &[BatchTurn], result: &StepResult, judge: &Judge) -> BTreeMap<Role, RoleMetrics> {
    let mut members: BTreeMap<Role, Vec<usize>> = BTreeMap::new();
    for (i, row) in rows.iter().enumerate() {
        members.entry(row.turn.role.clone()).or_default().push(i);
    }
    if members.keys().all(|role| *role == Role::default()) {
        return BTreeMap::new();
    }
    let metrics = |members: Vec<usize>| {
        let own = || members.iter().map(|&i| &rows[i]);
        let credits = members.iter().filter_map(|&i| result.assessment.rows.get(i));
        RoleMetrics {
            rows: members.len(),
            reward: mean(own().filter_map(|row| judge.reward_of(row.episode, row.turn))),
            completion_length: mean(own().map(|row| row.turn.completion_ids.len() as f64)),
            truncated_share: mean(own().map(|row| f64::from(row.turn.finish == Finish::Length))),
            advantage_magnitude: mean(credits.map(|credit| credit.advantage.abs())),
        }
    };
    members.into_iter().map(|(role, members)| (role, metrics(members))).collect()
}
