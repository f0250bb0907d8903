//! The figures of an evaluation that come of log-probabilities: the loss on examples, and the KL to a teacher.

use cohort_engine::{Engine, TokenRow, Weights};
use cohort_tasks::Group;

use crate::rollout::RolloutWorker;
use crate::rollout::tasks::{ExampleSet, token_rows};
use crate::support::error::Result;
use crate::support::interrupt;

/// How many examples or groups are scored between two looks for Ctrl-C.
const AT_ONCE: usize = 16;

/// A sum over the tokens of one row of the test data.
pub struct TokenSum {
    /// Its `Task::index`.
    pub index: usize,
    pub nats: f64,
    pub tokens: usize,
}

/// The negative log-likelihood of each example.
pub fn losses(worker: &RolloutWorker, engine: &mut Engine, examples: &ExampleSet) -> Result<Vec<TokenSum>> {
    let rows = Vec::from_iter(examples.all.iter().map(|example| Vec::from_iter(token_rows(example))));
    let sums = examples.all.iter().zip(log_likelihoods(worker, engine, &rows, 1.0)?);
    Ok(sums
        .map(|(example, logp)| TokenSum {
            index: example.index,
            nats: -logp,
            tokens: example.trained_tokens(),
        })
        .collect())
}

/// The sampler's log-probabilities less the teacher's, for `groups` that were sampled at `temperature`.
pub fn teacher_gaps(
    worker: &RolloutWorker,
    teacher: &mut Engine,
    groups: &[Group],
    temperature: f32,
) -> Result<Vec<TokenSum>> {
    fn turns(group: &Group) -> impl Iterator<Item = &cohort_tasks::Turn> {
        group.episodes.iter().flat_map(|episode| &episode.turns)
    }
    let rows_of = |group| {
        turns(group).map(|turn| TokenRow { prompt: &turn.prompt_ids, completion: &turn.completion_ids })
    };
    let rows = Vec::from_iter(groups.iter().map(|group| Vec::from_iter(rows_of(group))));
    let gap = |(group, teacher_logp): (&Group, f64)| {
        let logp = || turns(group).flat_map(|turn| &turn.logprobs).copied().map(f64::from);
        TokenSum { index: group.task.index, nats: logp().sum::<f64>() - teacher_logp, tokens: logp().count() }
    };
    Ok(groups.iter().zip(log_likelihoods(worker, teacher, &rows, temperature)?).map(gap).collect())
}

/// The sum of the log-probabilities in each of `items`. Each rank scores some, and all get all.
fn log_likelihoods(
    worker: &RolloutWorker,
    engine: &mut Engine,
    items: &[Vec<TokenRow>],
    temperature: f32,
) -> Result<Vec<f64>> {
    let own = Vec::from_iter(worker.team.deal(items));
    let mut sums = Vec::new();
    for chunk in own.chunks(AT_ONCE) {
        interrupt::check()?;
        worker.progress.activity(format!("scoring the test data: {}/{}", sums.len(), own.len()));
        let rows = Vec::from_iter(chunk.iter().copied().flatten().copied());
        let mut scores = engine.score(&rows, temperature, Weights::Policy)?.into_iter();
        for item in chunk {
            sums.push(scores.by_ref().take(item.len()).flat_map(|scores| scores.logp).map(f64::from).sum());
        }
    }
    let by_rank = worker.team.gather_numbers("the test data's log-probabilities", &sums)?;
    Ok((0..items.len()).map(|i| by_rank[i % by_rank.len()][i / by_rank.len()]).collect())
}
