//! Scores a model on test tasks.

mod report;
mod statistics;

use cohort_engine::Engine;
use cohort_tasks::{Episode, Finish, Group, Outcome, Part, Prompt};
use serde::Serialize;
use serde_json::{Map, Value};

pub use self::report::Figures;
use crate::rollout::judge::{Judge, correctness};
use crate::rollout::tasks::TaskSet;
use crate::rollout::{RolloutWorker, Round};
use crate::settings::Settings;
use crate::support::error::Result;

pub struct Evaluation(Vec<Graded>);

/// A task's samples, with the metric's verdict on each.
struct Graded {
    group: Group,
    /// `None` unless there are several test sets.
    set: Option<String>,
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
    turns: usize,
}

impl Evaluation {
    pub fn run(
        worker: &mut RolloutWorker,
        engine: &mut Engine,
        settings: &Settings,
        task_set: &TaskSet,
    ) -> Result<Self> {
        let groups =
            worker.play(engine, &Vec::from_iter(&task_set.all), &Round::evaluation(settings, task_set))?;
        let verdicts = worker.grade(&groups)?;
        let graded = |(group, verdicts): (Group, _)| Graded {
            set: task_set.set_of(&group.task).map(str::to_owned),
            group,
            verdicts,
        };
        Ok(Self(groups.into_iter().zip(verdicts).map(graded).collect()))
    }

    pub fn lines(&self, judge: &Judge) -> impl Iterator<Item = impl Serialize> {
        self.0.iter().flat_map(move |graded| {
            let task = &graded.group.task;
            graded.samples().map(move |(episode, verdict)| Line {
                set: graded.set.as_deref(),
                task: task.index,
                sample: episode.sample,
                prompt: &task.prompt,
                answer: task.answer.as_deref(),
                text: episode.turns.last().map(|turn| turn.text.as_str()),
                finish: episode.turns.last().map(|turn| turn.finish),
                extracted: verdict.extracted.as_deref(),
                correct: is_correct(verdict),
                reward: episode.score.total,
                rewards: judge.named(|k| episode.score.parts[k].outcome.value()),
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
