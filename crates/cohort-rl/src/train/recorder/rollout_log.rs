//! A step's lines in `rollouts.jsonl`.

use cohort_tasks::{Finish, Logs, Role, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value};

use super::metrics::Step;
use crate::train::source::{BatchTurn, turns};

#[derive(Serialize)]
struct RolloutLine<'a> {
    step: usize,
    task: usize,
    episode: usize,
    sample: usize,
    turn: usize,
    role: &'a Role,
    context: String,
    text: &'a str,
    finish: Finish,
    answer: Option<&'a str>,
    reward: Option<f64>,
    rewards: Map<String, Value>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    extra: Map<String, Value>,
    step_reward: f64,
    invalid: bool,
    success: Option<bool>,
    advantage: f64,
    kept: bool,
    version: usize,
    prompt_ids: &'a [u32],
    completion_ids: &'a [u32],
    logprobs: &'a [f32],
}

pub fn rollout_lines(step: &Step, tokenizer: &Tokenizer) -> impl Iterator<Item = impl Serialize> {
    let Step { batch, result, judge, .. } = *step;
    turns(batch.sampled()).into_iter().enumerate().map(move |(i, row)| {
        // The rows that dynamic sampling threw away come last, and have none.
        let credit = result.assessment.rows.get(i);
        RolloutLine {
            step: batch.step,
            task: row.group.task.index,
            episode: row.episode_number,
            sample: row.episode.sample,
            turn: row.turn_number,
            role: &row.turn.role,
            context: tokenizer.spell(new_context(&row)).unwrap_or_default(),
            text: &row.turn.text,
            finish: row.turn.finish,
            answer: row.group.task.answer.as_deref(),
            reward: judge.reward_of(row.episode, row.turn),
            rewards: judge.named(&[row.episode]),
            extra: Logs::extra(row.episode),
            step_reward: row.turn.feedback.reward,
            invalid: row.turn.feedback.invalid,
            success: row.episode.ending.success,
            advantage: credit.map_or(0.0, |credit| credit.advantage),
            kept: credit.is_some_and(|credit| credit.kept),
            version: batch.version_of(row.turn),
            prompt_ids: &row.turn.prompt_ids,
            completion_ids: &row.turn.completion_ids,
            logprobs: &row.turn.logprobs,
        }
    })
}

/// A turn's prompt, without the turn before if it goes on from that.
fn new_context<'a>(row: &BatchTurn<'a>) -> &'a [u32] {
    let prompt = &row.turn.prompt_ids[..];
    let earlier = row.episode.turns[..row.turn_number].last();
    let rest = earlier
        .and_then(|turn| prompt.strip_prefix(&turn.prompt_ids[..])?.strip_prefix(&turn.completion_ids[..]));
    rest.unwrap_or(prompt)
}
