//! A step's line in `metrics.jsonl`.

use std::collections::BTreeMap;

use cohort_tasks::{Finish, Role};
use serde::Serialize;
use serde_json::{Map, Value};

use super::batch::{Batch, Place, places};
use super::learn::Lesson;
use crate::figures::{mean, per};
use crate::judge::Judge;

/// docs/training.md defines each figure.
#[derive(Serialize)]
pub struct Metrics {
    pub step: usize,
    pub reward: Option<f64>,
    pub accuracy: Option<f64>,
    rewards: Map<String, Value>,
    grad_norm: Option<f64>,
    logprob_gap: f32,
    pub logprob_gap_mean: f64,
    pub seconds: f64,
    rollout_seconds: f64,
    update_seconds: f64,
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
    rows: usize,
    pub unscored_rows: usize,
    trained_share: Option<f64>,
    advantage_mean: f64,
    advantage_std: f64,
    sign_disagreement: f64,
    clipped_share: f64,
    kl: Option<f64>,
    pub entropy: Option<f64>,
    staleness: usize,
    lr: f64,
    updates: usize,
    skipped_updates: usize,
    loss: Option<f64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    roles: BTreeMap<Role, RoleMetrics>,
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
    pub fn new(batch: &Batch, lesson: &Lesson, judge: &Judge) -> Self {
        let scores = || batch.sampled().flat_map(|group| &group.episodes).map(|episode| &episode.score);
        let rows = places(batch.sampled());
        let lengths = || rows.iter().map(|row| row.turn.completion_ids.len());
        let (stats, tokens) = (lesson.assessment.stats, lesson.tokens);
        let groups = stats.groups + batch.flat.len() + batch.surplus.len();
        let norms = || lesson.updates.iter().filter(|update| update.applied).map(|update| update.grad_norm);
        Self {
            step: batch.step,
            reward: mean(scores().filter_map(|score| score.total)),
            accuracy: batch.accuracy,
            rewards: judge.named(|k| mean(scores().filter_map(|score| score.parts[k].outcome.value()))),
            grad_norm: if lesson.updates.is_empty() { Some(0.0) } else { mean(norms()) },
            logprob_gap: lesson.probe.logprob_gap,
            logprob_gap_mean: per(lesson.probe.logprob_gaps, lesson.probe.tokens).unwrap_or(0.0),
            seconds: batch.seconds + lesson.seconds,
            rollout_seconds: batch.seconds,
            update_seconds: lesson.seconds,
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
            rows: rows.len(),
            unscored_rows: rows.iter().filter(|row| row.episode.score.total.is_none()).count(),
            trained_share: per(lesson.trained_rows as f64, rows.len()),
            advantage_mean: stats.advantage_mean,
            advantage_std: stats.advantage_std,
            sign_disagreement: stats.sign_disagreement,
            clipped_share: per(tokens.clipped as f64, tokens.tokens).unwrap_or(0.0),
            kl: per(tokens.kl, tokens.tokens).filter(|_| judge.algorithm.needs_reference()),
            entropy: per(tokens.entropy, tokens.tokens).or(per(lesson.probe.entropy, lesson.probe.tokens)),
            staleness: batch.staleness(),
            lr: lesson.lr,
            updates: lesson.updates.len(),
            skipped_updates: lesson.updates.len() - norms().count(),
            loss: per(lesson.loss, lesson.updates.len()),
            roles: by_role(&rows, lesson, judge),
        }
    }
}

/// Empty when no turn names a role.
fn by_role(rows: &[Place], lesson: &Lesson, judge: &Judge) -> BTreeMap<Role, RoleMetrics> {
    let mut members: BTreeMap<Role, Vec<usize>> = BTreeMap::new();
    for (i, row) in rows.iter().enumerate() {
        members.entry(row.turn.role.clone()).or_default().push(i);
    }
    if members.keys().all(|role| *role == Role::default()) {
        return BTreeMap::new();
    }
    let metrics = |members: Vec<usize>| {
        let own = || members.iter().map(|&i| &rows[i]);
        let credits = members.iter().filter_map(|&i| lesson.assessment.rows.get(i));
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
