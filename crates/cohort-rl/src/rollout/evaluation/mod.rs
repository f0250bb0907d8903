//! Scores a model on test data.

mod likelihood;
mod report;
mod statistics;

use cohort_engine::Engine;
use cohort_tasks::{Episode, Finish, Group, Logs, Outcome, Part, Prompt};
use serde::Serialize;
use serde_json::{Map, Value};

use self::likelihood::TokenSum;
pub use self::report::Figures;
use crate::rollout::judge::{Judge, correctness};
use crate::rollout::tasks::{Set, TestSet, set_of};
use crate::rollout::{RolloutWorker, Round};
use crate::settings::Settings;
use crate::support::error::Result;

#[derive(Default)]
pub struct Evaluation {
    /// Empty unless there are several test sets.
    sets: Vec<Set>,
    graded: Vec<Graded>,
    losses: Vec<TokenSum>,
    teacher_gaps: Vec<TokenSum>,
}

/// A task's samples, with the metric's verdict on each.
struct Graded {
    group: Group,
    verdicts: Vec<Part>,
}

/// One sample, as the results file has it.
#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    set: Option<&'a str>,
    task: usize,
    sample: usize,
    prompt: &'a Prompt,
    answer: Option<&'a str>,
    text: Option<&'a str>,
    finish: Option<Finish>,
    extracted: Option<&'a str>,
    correct: Option<bool>,
    reward: Option<f64>,
    rewards: Map<String, Value>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    extra: Map<String, Value>,
    turns: usize,
}

impl Evaluation {
    pub fn run(
        worker: &mut RolloutWorker,
        engine: &mut Engine,
        teacher: Option<&mut Engine>,
        settings: &Settings,
        test: &TestSet,
    ) -> Result<Self> {
        let mut evaluation = Self::default();
        if let Some(examples) = &test.examples {
            evaluation.sets.clone_from(&examples.sets);
            evaluation.losses = likelihood::losses(worker, engine, examples)?;
        }
        let Some(task_set) = &test.tasks else { return Ok(evaluation) };
        evaluation.sets.clone_from(&task_set.sets);
        let tasks = Vec::from_iter(&task_set.all);
        let groups = worker.play(engine, &tasks, &Round::evaluation(settings, task_set))?.groups;
        if let Some(teacher) = teacher {
            // Only replies that are drawn from the policy estimate its KL.
            let temperature = settings.rollout.temperature;
            let is_drawn_so = settings.eval_temperature() == temperature;
            let draw = || worker.play(engine, &tasks, &Round::at_training_temperature(settings, task_set));
            let drawn = (!is_drawn_so).then(draw).transpose()?.map(|played| played.groups);
            evaluation.teacher_gaps =
                likelihood::teacher_gaps(worker, teacher, drawn.as_ref().unwrap_or(&groups), temperature)?;
        }
        let verdicts = worker.grade(&groups)?;
        evaluation.graded =
            groups.into_iter().zip(verdicts).map(|(group, verdicts)| Graded { group, verdicts }).collect();
        Ok(evaluation)
    }

    pub fn lines(&self, judge: &Judge) -> impl Iterator<Item = impl Serialize> {
        self.graded.iter().flat_map(move |graded| {
            let task = &graded.group.task;
            graded.samples().map(move |(episode, verdict)| Line {
                set: set_of(&self.sets, task.index),
                task: task.index,
                sample: episode.sample,
                prompt: &task.prompt,
                answer: task.answer.as_deref(),
                text: episode.turns.last().map(|turn| turn.text.as_str()),
                finish: episode.turns.last().map(|turn| turn.finish),
                extracted: verdict.extracted.as_deref(),
                correct: is_correct(verdict),
                reward: episode.score.total,
                rewards: judge.named(&[episode]),
                extra: Logs::extra(episode),
                turns: episode.turns.len(),
            })
        })
    }
}

impl Graded {
    fn samples(&self) -> impl Iterator<Item = (&Episode, &Part)> {
        self.group.episodes.iter().zip(&self.verdicts)
    }

    /// The samples that a reward or the metric failed on, or that nothing had an opinion of.
    fn unscored(&self) -> usize {
        let is_unscored = |(episode, verdict): &(&Episode, &Part)| {
            let has_failed = episode.score.failed() || verdict.outcome == Outcome::Failed;
            has_failed || episode.score.total.or(correctness(verdict)).is_none()
        };
        self.samples().filter(is_unscored).count()
    }
}

/// Partial credit from a user's metric is not a correct answer.
fn is_correct(verdict: &Part) -> Option<bool> {
    correctness(verdict).map(|credit| credit == 1.0)
}
