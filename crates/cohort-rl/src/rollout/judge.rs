//! The rewards that teach, and the metric behind accuracy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cohort_tasks::{Episode, Group, Outcome, Part, RewardOptions, RewardSpec, Rewards, Turn};
use serde_json::{Value, json};

use crate::rollout::tasks::LoadedData;
use crate::settings::Settings;
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::figures::mean;
use crate::support::interrupt;
use crate::support::progress::Progress;

/// How many letters `choice` knows when it is not told.
const USUAL_OPTIONS: usize = 5;

pub struct Judge {
    pub rewards: Rewards,
    pub metric: Option<Rewards>,
    /// Whether the metric is a built-in answer check, which costs next to nothing and finds answers.
    checks_answers: bool,
    /// Whether an environment or an agent says which episodes succeeded. That is the verdict when there is no metric.
    is_told_of_success: bool,
    has_agent: bool,
    /// The run's algorithm, with each reward's own weight multiplied into `reward_weights`.
    pub algorithm: cohort_algo::Settings,
}

impl Judge {
    /// `graded` is the data that accuracy is wanted for. `own` are a program's rewards, after those of the settings.
    pub fn start(settings: &Settings, graded: &LoadedData, own: &[RewardSpec]) -> Result<Self> {
        let parse = |setting| RewardSpec::parse(&with_letters(setting, graded.dataset.most_options));
        let named = settings.reward.iter().map(parse);
        let specs = named.chain(own.iter().cloned().map(Ok)).collect::<Result<Vec<_>, _>>()?;
        let mut metric = settings.eval.metric.as_ref().map(parse).transpose()?;
        // A recipe's check may outlive the data that it was meant for.
        let has_answers = graded.dataset.tasks.iter().any(|task| task.answer.is_some());
        if metric.take_if(|metric| metric.is_answer_check() && !has_answers).is_some() {
            tell("note: the data has no answers for eval.metric to check, so accuracy is not measured");
        }
        let most_options = graded.dataset.most_options;
        if settings
            .reward
            .iter()
            .chain(&settings.eval.metric)
            .any(|given| with_letters(given, most_options) != *given)
        {
            tell(format!(
                "note: `choice` takes the first {most_options} letters, since a question has that many options"
            ));
        }
        let given = settings.algorithm.reward_weights.iter().flatten().chain(std::iter::repeat(&1.0));
        let weights = specs.iter().zip(given).map(|(spec, given)| spec.weight() * given);
        // The last is for an environment's or an agent's own reward.
        let reward_weights = Some(weights.chain([1.0]).collect());
        let options = RewardOptions {
            timeout: Duration::from_secs_f64(settings.reward_timeout),
            workers: settings.reward_workers,
            concurrency: settings.reward_concurrency,
            retries: settings.reward_retries,
            python: settings.python.clone(),
        };
        Ok(Self {
            rewards: Rewards::start(&specs, &options)?,
            checks_answers: metric.as_ref().is_some_and(RewardSpec::is_answer_check),
            is_told_of_success: settings.workflow.env.is_some(),
            has_agent: settings.workflow.agent.is_some() || settings.workflow.tools.is_some(),
            metric: metric.map(|metric| Rewards::start(&[metric], &options)).transpose()?,
            algorithm: cohort_algo::Settings { reward_weights, ..settings.algorithm.clone() },
        })
    }

    /// Tells the rewards and the metric how much of the run's `length` is `done`.
    pub fn set_progress(&mut self, done: usize, length: usize) {
        self.both().for_each(|rewards| rewards.set_progress(done, length));
    }

    pub fn set_steps_per_epoch(&mut self, steps: usize) {
        self.both().for_each(|rewards| rewards.set_steps_per_epoch(steps));
    }

    fn both(&mut self) -> impl Iterator<Item = &mut Rewards> {
        [&mut self.rewards].into_iter().chain(&mut self.metric)
    }

    /// Whether anything judges an episode. Learning from examples or from a teacher needs nothing to.
    pub fn has_an_opinion(&self) -> bool {
        self.measures_accuracy() || self.has_agent || !self.rewards.names().is_empty()
    }

    /// Whether an agent speaks of success shows only in its episodes.
    pub fn look_for_success(&mut self, groups: &[Group]) {
        let mut episodes = groups.iter().flat_map(|group| &group.episodes);
        self.is_told_of_success |= episodes.any(|episode| episode.ending.success.is_some());
    }

    pub fn measures_accuracy(&self) -> bool {
        self.metric.is_some() || self.is_told_of_success
    }

    /// Whether a verdict costs next to nothing, and so can be had for every training episode.
    pub fn grades_cheaply(&self) -> bool {
        self.checks_answers || self.is_told_of_success && self.metric.is_none()
    }

    /// The reward of one turn, which differs from its episode's when an agent gives one for each role.
    pub fn reward_of(&self, episode: &Episode, turn: &Turn) -> Option<f64> {
        self.algorithm.total_reward(&reward_values(episode, episode.ending.reward_of(&turn.role)))
    }

    /// Waits for the groups that were submitted to `rewards`, and returns them by their positions.
    pub fn collect(&mut self, progress: &Progress) -> Result<Vec<Group>> {
        let mut groups = wait(&mut self.rewards, progress)?;
        groups.iter_mut().for_each(|group| self.add_up(group));
        Ok(groups)
    }

    /// Waits until [`Self::take_scored`] has all that were submitted.
    pub fn await_rewards(&mut self, progress: &Progress) -> Result<()> {
        progress.activity("scoring".to_owned());
        if self.rewards.wait(|| interrupt::check().is_err())? { Ok(()) } else { Err(interruption()) }
    }

    /// Those that are scored by now, by their positions.
    pub fn take_scored(&mut self, progress: &Progress) -> Result<BTreeMap<usize, Group>> {
        let batches = self.rewards.take_scored()?;
        self.rewards.take_warnings().iter().for_each(|warning| progress.warn(warning));
        let mut groups = BTreeMap::from_iter(
            batches.into_iter().filter_map(|(position, mut batch)| Some((position, batch.pop()?))),
        );
        groups.values_mut().for_each(|group| self.add_up(group));
        Ok(groups)
    }

    fn add_up(&self, group: &mut Group) {
        for episode in &mut group.episodes {
            episode.score.total =
                self.algorithm.total_reward(&reward_values(episode, episode.ending.overall()));
        }
    }

    /// The metric's verdict on each episode of each group. Without a metric, the environment's.
    pub fn grade<'a>(
        &mut self,
        groups: impl Iterator<Item = &'a Group>,
        progress: &Progress,
    ) -> Result<Vec<Vec<Part>>> {
        let Some(metric) = &mut self.metric else {
            let verdict = |episode: &Episode| Part {
                correct: self.is_told_of_success.then_some(episode.ending.success == Some(true)),
                ..Outcome::NoOpinion.into()
            };
            return Ok(groups.map(|group| group.episodes.iter().map(verdict).collect()).collect());
        };
        // In the portions that the rewards get, so that `reward_timeout` means the same.
        groups.for_each(|group| metric.submit(vec![group.clone()]));
        let verdicts = |group: Group| group.episodes.into_iter().flat_map(|e| e.score.parts).collect();
        Ok(wait(metric, progress)?.into_iter().map(verdicts).collect())
    }

    /// Each reward's name with its mean over `episodes`, before weighting, and then the parts that they came with.
    pub fn named(&self, episodes: &[&Episode]) -> serde_json::Map<String, Value> {
        let names = self.rewards.names();
        let mut named = serde_json::Map::new();
        for (k, &name) in names.iter().enumerate() {
            let values = episodes.iter().filter_map(|episode| episode.score.parts[k].outcome.value());
            named.insert(name.to_owned(), mean(values).into());
        }
        for part in BTreeSet::from_iter(episodes.iter().flat_map(|episode| episode.ending.parts.keys())) {
            let values = episodes.iter().filter_map(|episode| episode.ending.parts.get(part).copied());
            let prefix = if names.contains(&part.as_str()) { "workflow_" } else { "" };
            named.insert(format!("{prefix}{part}"), mean(values).into());
        }
        named
    }
}

/// The name or the path in a reward's setting. A command has none.
fn used(setting: &Value) -> Option<&str> {
    setting.as_str().or(setting["use"].as_str()).map(str::trim)
}

pub fn is_choice(setting: &Value) -> bool {
    used(setting) == Some("choice")
}

/// A built-in's name is one word, unlike a function's or a command's.
pub fn is_users_own(setting: &Value) -> bool {
    used(setting).is_none_or(|name| name.contains([':', '/', ' ', '.']))
}

/// `setting`, with a letter for each of the data's `options` if it is `choice` and names no letters itself.
fn with_letters(setting: &Value, options: usize) -> Value {
    if !is_choice(setting) || options <= USUAL_OPTIONS || !setting["choices"].is_null() {
        return setting.clone();
    }
    let mut widened = if setting.is_object() { setting.clone() } else { json!({"use": setting}) };
    widened["choices"] = String::from_iter(('A'..='Z').take(options)).into();
    widened
}

/// The rewards as the algorithm takes them: a failure is NaN, which leaves the whole row unscored.
/// `own` is the reward from an environment or an agent.
pub fn reward_values(episode: &Episode, own: Option<f64>) -> Vec<Option<f64>> {
    let value =
        |part: &Part| if part.outcome == Outcome::Failed { Some(f64::NAN) } else { part.outcome.value() };
    episode.score.parts.iter().map(value).chain([own]).collect()
}

/// How correct each attempt of a group was that can be judged. One that came to no end gave no right answer.
pub fn credits<'a>(group: &Group, verdicts: &'a [Part]) -> impl Iterator<Item = f64> + use<'a> {
    verdicts.iter().filter_map(correctness).chain(std::iter::repeat_n(0.0, group.failures.len()))
}

/// How correct a verdict says its episode is, from 0 to 1.
pub fn correctness(verdict: &Part) -> Option<f64> {
    verdict.correct.map(f64::from).or(verdict.outcome.value().map(|value| value.clamp(0.0, 1.0)))
}

fn wait(rewards: &mut Rewards, progress: &Progress) -> Result<Vec<Group>> {
    let groups = rewards.collect(|| interrupt::check().is_err());
    rewards.take_warnings().iter().for_each(|warning| progress.warn(warning));
    groups?.ok_or_else(interruption)
}

fn interruption() -> Error {
    interrupt::check().err().unwrap_or(Error::Interrupted)
}
