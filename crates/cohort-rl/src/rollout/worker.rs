//! A workflow with its judge: plays tasks on the engine's sampler, and returns scored groups of episodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use cohort_engine::{Engine, MemoryPlan, Sampler};
use cohort_tasks::{Call, Group, Part, Policy, Task, Tokenizer, Workflow, WorkflowSpec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Round;
use super::failures::EpisodeFailures;
use super::judge::Judge;
use super::service::{Ended, SamplerService};
use super::single_turns::SingleTurns;
use super::stop::stopping_at;
use crate::model::Model;
use crate::ranks::Team;
use crate::settings::Settings;
use crate::support::error::{Error, Result};
use crate::support::interrupt;
use crate::support::progress::Progress;

const OVERRULED: &str = "the agent asks for a temperature or top_p of its own, which has no effect: \
                         rollout.temperature, rollout.top_p and eval.temperature decide.";
const UNJUDGED: &str = "nothing judges the episodes: add reward=number (or math, choice, file.py:function), or give \
                        workflow.tools a class with a method `get_reward`";

pub struct RolloutWorker {
    pub tokenizer: Arc<Tokenizer>,
    pub judge: Judge,
    pub progress: Progress,
    pub team: Team,
    workflow: Workflow,
    failures: EpisodeFailures,
}

impl RolloutWorker {
    /// Starts the workflow, so that broken code is found first, and then loads the model. A run that plays no task has
    /// no `example` of one.
    pub fn start(
        settings: &Settings,
        model: Model,
        plan: MemoryPlan,
        mut judge: Judge,
        example: Option<&Task>,
    ) -> Result<(Self, Engine)> {
        let spec = if example.is_some() { settings.workflow.spec()? } else { WorkflowSpec::Single };
        if matches!(spec, WorkflowSpec::Agent(_) | WorkflowSpec::Tools(_)) {
            model.tokenizer.require_chat_template()?;
        }
        let workflow = Workflow::start(spec, &settings.workflow_options(), example)?;
        let is_judged = workflow.gives_reward || judge.metric.is_some() || !judge.rewards.names().is_empty();
        if workflow.spec.is_interactive() && !is_judged && settings.algorithm.learns_from_rewards() {
            return Err(Error::input(UNJUDGED));
        }
        // The child processes must be stopped before this one ends.
        interrupt::defer();
        let team = model.device.team.clone();
        let (engine, tokenizer) = model.load(settings, plan)?;
        for rewards in [&mut judge.rewards].into_iter().chain(&mut judge.metric) {
            rewards.set_rank(team.ranks.own, team.local);
        }
        let tokenizer = Arc::new(tokenizer);
        let progress = Progress::new();
        Ok((
            Self { tokenizer, judge, progress, team, workflow, failures: EpisodeFailures::default() },
            engine,
        ))
    }

    /// One scored group for each task, in their order. Each rank plays some, and all get all.
    pub fn play(&mut self, engine: &mut Engine, tasks: &[&Task], round: &Round) -> Result<Vec<Group>> {
        let sampler = if round.is_for_training() { engine.sampler_for_update() } else { engine.sampler() };
        let sampler = stopping_at(&round.stop, sampler, &self.tokenizer);
        self.run_episodes(sampler, &Vec::from_iter(self.team.deal(tasks).copied()), round)?;
        self.progress.activity("scoring".to_owned());
        let mut own = self.judge.collect(&self.progress)?;
        for failure in own.iter_mut().flat_map(|group| &mut group.failures).filter(|_| !self.team.is_leader())
        {
            failure.cause = format!("on rank {}: {}", self.team.ranks.own, failure.cause);
        }
        let groups = self.collect("the episodes", own)?;
        self.judge.look_for_success(&groups);
        if self.team.is_leader() {
            if matches!(self.workflow.spec, WorkflowSpec::Env(_)) {
                self.failures.check_environment(&self.progress, &groups);
            }
            self.failures.review(&self.progress, &groups, round.occasion)?;
            let episodes = groups.iter().flat_map(|group| &group.episodes);
            self.judge.rewards.review(&Vec::from_iter(episodes.map(|episode| &episode.score.parts[..])))?;
        }
        Ok(groups)
    }

    /// The metric's verdict on each episode of each group.
    pub fn grade(&mut self, groups: &[Group]) -> Result<Vec<Vec<Part>>> {
        let own = self.judge.grade(self.team.deal(groups), &self.progress)?;
        let verdicts: Vec<Vec<Part>> = self.collect("the verdicts", own)?;
        if let Some(metric) = self.judge.metric.as_mut().filter(|_| self.team.is_leader()) {
            metric.review(&Vec::from_iter(verdicts.iter().flatten().map(std::slice::from_ref)))?;
        }
        Ok(verdicts)
    }

    /// The results of all ranks. Their warnings come along, for the leader to give.
    fn collect<T: Serialize + DeserializeOwned>(&self, what: &str, own: Vec<T>) -> Result<Vec<T>> {
        let warnings = if self.team.is_leader() { Vec::new() } else { self.progress.take_warnings() };
        let warnings = self.team.gather("the warnings", warnings)?;
        warnings
            .iter()
            .flatten()
            .filter(|_| self.team.is_leader())
            .for_each(|warning| self.progress.warn(warning));
        self.team.collect(what, own)
    }

    fn run_episodes(&mut self, sampler: Sampler, tasks: &[&Task], round: &Round) -> Result<()> {
        let Self { tokenizer, judge, progress, workflow, failures, .. } = self;
        let (policy, events) = Policy::new(Arc::clone(tokenizer), round.limits);
        let Some(_episodes) = workflow.play(&round.jobs(tasks), policy.clone()) else {
            let mut turns = SingleTurns::new(sampler, policy, round, tasks);
            return submit_groups(tasks, round, judge, progress, || turns.advance());
        };
        // Only the episodes may hold the channel open, or the service would wait for one that was lost.
        drop(policy);
        // However this ends, dropping the service tells every episode that waits for it.
        let mut service = SamplerService::new(sampler, events);
        let mut request = |call: &Call| {
            if round.overrules(call) {
                failures.warn_once(progress, OVERRULED);
            }
            round.request(&call.prompt_ids, call.max_tokens, call.coordinates)
        };
        let finished = submit_groups(tasks, round, judge, progress, || service.advance(&mut request));
        if let Some(warning) = workflow.take_warning() {
            progress.warn(warning);
        }
        finished
    }
}

/// Calls `advance` until all episodes have ended. Hands each group to the rewards as soon as it is whole, so
/// that they work while sampling goes on.
fn submit_groups(
    tasks: &[&Task],
    round: &Round,
    judge: &mut Judge,
    progress: &Progress,
    mut advance: impl FnMut() -> Result<Vec<Ended>>,
) -> Result<()> {
    let mut groups: BTreeMap<usize, Group> = BTreeMap::new();
    let mut finished = 0;
    let mut ended = 0;
    while finished < tasks.len() {
        interrupt::check()?;
        progress.activity(format!("{}: {ended}/{}", round.activity, tasks.len() * round.samples));
        for Ended { job, outcome } in advance()? {
            let position = job / round.samples;
            let new_group = || Group::new(tasks[position].clone(), Vec::new());
            ended += 1;
            if groups.entry(position).or_insert_with(new_group).add(outcome) == round.samples {
                judge.rewards.submit_at(position, Vec::from_iter(groups.remove(&position)));
                finished += 1;
            }
        }
    }
    Ok(())
}
