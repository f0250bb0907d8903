//! A workflow with its judge: plays tasks on the engine's sampler, and returns scored groups of episodes.

use std::rc::Rc;
use std::sync::Arc;

use cohort_engine::{Engine, MemoryPlan};
use cohort_tasks::{Group, Part, Task, Tokenizer, Workflow, WorkflowSpec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failures::EpisodeFailures;
use super::judge::Judge;
use super::starvation::Starvation;
use super::{Effort, Flight, Round};
use crate::model::Model;
use crate::ranks::Team;
use crate::settings::Settings;
use crate::support::error::{Error, Result};
use crate::support::interrupt;
use crate::support::progress::Progress;

const UNJUDGED: &str = "nothing judges the episodes: add reward=number (or math, choice, file.py:function), or give \
                        workflow.tools a class with a method `get_reward`";

pub struct RolloutWorker {
    pub tokenizer: Arc<Tokenizer>,
    pub judge: Judge,
    pub progress: Progress,
    pub team: Team,
    pub workflow: Workflow,
    pub(super) failures: EpisodeFailures,
    pub(super) starvation: Starvation,
}

pub struct Played {
    /// One for each task, in their order.
    pub groups: Vec<Group>,
    pub effort: Effort,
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
        let workflow =
            Workflow::start(spec, &settings.workflow_options(model.device.room_beside(&plan)), example)?;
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
        let failures = EpisodeFailures::default();
        let starvation = Starvation::default();
        Ok((Self { tokenizer, judge, progress, team, workflow, failures, starvation }, engine))
    }

    /// Plays and scores a group for each task. Each rank plays some, and all get all.
    pub fn play(&mut self, engine: &mut Engine, tasks: &[&Task], round: &Round) -> Result<Played> {
        let mut flight = Flight::new(self, round.clone());
        let shared_round = Rc::new(round.clone());
        for task in self.team.deal(tasks) {
            flight.begin(self, task, Rc::clone(&shared_round));
        }
        let mut sampler = flight.resume(self, engine, 0);
        flight.land(self, &mut sampler)?;
        flight.pause(sampler);

        self.progress.activity("scoring".to_owned());
        let mut own = self.judge.collect(&self.progress)?;
        own.iter_mut().for_each(|group| self.name_rank_in_failures(group));
        let groups = self.collect("the episodes", own)?;
        self.review(&groups, round)?;
        Ok(Played { groups, effort: flight.take_effort() })
    }

    /// For a group that this rank has played.
    pub fn name_rank_in_failures(&self, group: &mut Group) {
        for failure in group.failures.iter_mut().filter(|_| !self.team.is_leader()) {
            failure.cause = format!("on rank {}: {}", self.team.ranks.own, failure.cause);
        }
    }

    /// Tells what went wrong in the groups of all ranks, and fails if that is the rule.
    pub fn review(&mut self, groups: &[Group], round: &Round) -> Result<()> {
        self.judge.look_for_success(groups);
        if !self.team.is_leader() {
            return Ok(());
        }
        if matches!(self.workflow.spec, WorkflowSpec::Env(_)) {
            self.failures.check_environment(&self.progress, groups);
        }
        self.failures.review(&self.progress, groups, round.occasion)?;
        let episodes = groups.iter().flat_map(|group| &group.episodes);
        Ok(self.judge.rewards.review(&Vec::from_iter(episodes.map(|episode| &episode.score.parts[..])))?)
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

    /// Has the leader give the warnings of the other ranks.
    pub fn pass_on_warnings(&self) -> Result<()> {
        let own = if self.team.is_leader() { Vec::new() } else { self.progress.take_warnings() };
        let warnings = self.team.gather("the warnings", own)?;
        warnings
            .iter()
            .flatten()
            .filter(|_| self.team.is_leader())
            .for_each(|warning| self.progress.warn(warning));
        Ok(())
    }

    /// The results of all ranks.
    fn collect<T: Serialize + DeserializeOwned>(&self, what: &str, own: Vec<T>) -> Result<Vec<T>> {
        self.pass_on_warnings()?;
        self.team.collect(what, own)
    }
}
