//! A loaded model with its workflow and its judge: plays tasks, and returns scored groups of episodes.

mod single_turns;

use std::collections::BTreeMap;
use std::sync::Arc;

use cohort_engine::{Engine, MemoryPlan, Request, Sampling};
use cohort_tasks::{Call, Group, Job, Limits, Part, Policy, Task, Tokenizer, Workflow, WorkflowSpec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::single_turns::SingleTurns;
use crate::data::Problems;
use crate::error::Result;
use crate::interrupt;
use crate::judge::Judge;
use crate::mishaps::{Mishaps, Occasion};
use crate::model::Model;
use crate::progress::Progress;
use crate::random::Stream;
use crate::service::{Ended, Service};
use crate::settings::Settings;
use crate::team::Team;

const OVERRULED: &str = "the agent asks for a temperature or top_p of its own, which has no effect: \
                         rollout.temperature, rollout.top_p and eval.temperature decide.";

pub struct Session {
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    pub judge: Judge,
    pub progress: Progress,
    pub team: Team,
    workflow: Workflow,
    mishaps: Mishaps,
}

/// How to play some tasks.
pub struct Play {
    activity: String,
    samples: usize,
    sampling: Sampling,
    limits: Limits,
    stream: Stream,
    seed: u64,
    step: usize,
    occasion: Occasion,
}

impl Play {
    pub fn training(settings: &Settings, problems: &Problems, step: usize) -> Self {
        let samples = settings.algorithm.rollouts_per_prompt(settings.rollout.group_size);
        let others_follow = problems.all.len() > 1 && settings.steps != Some(1);
        Self {
            activity: format!("sampling for step {step}"),
            samples,
            sampling: sampling(settings),
            limits: problems.limits,
            stream: Stream::Rollout,
            seed: settings.seed,
            step,
            occasion: Occasion { data: "training", others_follow },
        }
    }

    /// Every evaluation makes the same random draws, so two of them differ only by the model.
    pub fn evaluation(settings: &Settings, problems: &Problems) -> Self {
        let sampling = Sampling { temperature: settings.eval_temperature(), ..sampling(settings) };
        Self {
            activity: "evaluating".to_owned(),
            samples: settings.eval.samples,
            sampling,
            limits: problems.limits,
            stream: Stream::Evaluation,
            seed: settings.seed,
            step: 0,
            occasion: Occasion { data: "test", others_follow: false },
        }
    }

    fn jobs<'a>(&self, tasks: &[&'a Task]) -> Vec<Job<'a>> {
        let group = |&task: &&'a Task| {
            let seed = Stream::Start.key(self.seed, &[self.stream as usize, self.step, task.index]) as u32;
            (0..self.samples).map(move |sample| Job { task, sample, seed })
        };
        tasks.iter().flat_map(group).collect()
    }

    /// The run decides how to sample, whatever a caller would like: the trainer must see what the sampler saw.
    /// `coordinates` are the task, the sample and the turn.
    fn request(&self, prompt_ids: &[u32], max_tokens: usize, coordinates: [usize; 3]) -> Request {
        let key = self.stream.key(self.seed, &[&[self.step][..], &coordinates].concat());
        let sampling = Sampling { max_tokens, ..self.sampling };
        Request { prompt: prompt_ids.to_vec(), sampling, key }
    }

    fn overrules(&self, call: &Call) -> bool {
        call.temperature.is_some_and(|wish| wish != self.sampling.temperature)
            || call.top_p.is_some_and(|wish| wish != self.sampling.top_p)
    }
}

pub fn sampling(settings: &Settings) -> Sampling {
    let rollout = &settings.rollout;
    Sampling {
        temperature: rollout.temperature,
        top_p: rollout.top_p,
        top_k: rollout.top_k,
        max_tokens: rollout.max_tokens,
    }
}

impl Session {
    pub fn load(
        settings: &Settings,
        model: Model,
        plan: MemoryPlan,
        mut judge: Judge,
        example: &Task,
    ) -> Result<Self> {
        let spec = settings.workflow.spec()?;
        if matches!(spec, WorkflowSpec::Agent(_)) {
            model.tokenizer.require_chat_template()?;
        }
        let workflow = Workflow::start(spec, &settings.workflow_options(), example)?;
        // The child processes must be stopped before this one ends.
        interrupt::defer();
        let team = model.device.team.clone();
        let (engine, tokenizer) = model.load(settings, plan)?;
        for rewards in [&mut judge.rewards].into_iter().chain(&mut judge.metric) {
            rewards.set_rank(team.ranks.own, team.local);
        }
        let tokenizer = Arc::new(tokenizer);
        Ok(Self {
            engine,
            tokenizer,
            judge,
            progress: Progress::new(),
            team,
            workflow,
            mishaps: Mishaps::default(),
        })
    }

    /// One scored group for each task, in their order. Each rank plays some, and all get all.
    pub fn play(&mut self, tasks: &[&Task], play: &Play) -> Result<Vec<Group>> {
        let finished = self.run_episodes(&Vec::from_iter(self.team.deal(tasks).copied()), play)?;
        self.progress.activity("scoring".to_owned());
        let own: BTreeMap<usize, Group> =
            finished.into_iter().zip(self.judge.collect(&self.progress)?).collect();
        let mut own: Vec<Group> = own.into_values().collect();
        for failure in own.iter_mut().flat_map(|group| &mut group.failures).filter(|_| !self.team.is_leader())
        {
            failure.cause = format!("on rank {}: {}", self.team.ranks.own, failure.cause);
        }
        let groups = self.collect(own)?;
        if self.team.is_leader() {
            if matches!(self.workflow.spec, WorkflowSpec::Env(_)) {
                self.mishaps.check_environment(&self.progress, &groups);
            }
            self.mishaps.review(&self.progress, &groups, play.occasion)?;
            let episodes = groups.iter().flat_map(|group| &group.episodes);
            self.judge.rewards.review(&Vec::from_iter(episodes.map(|episode| &episode.score.parts[..])))?;
        }
        Ok(groups)
    }

    /// The metric's verdict on each episode of each group.
    pub fn grade(&mut self, groups: &[Group]) -> Result<Vec<Vec<Part>>> {
        let own = self.judge.grade(self.team.deal(groups), &self.progress)?;
        let verdicts: Vec<Vec<Part>> = self.collect(own)?;
        if let Some(metric) = self.judge.metric.as_mut().filter(|_| self.team.is_leader()) {
            metric.review(&Vec::from_iter(verdicts.iter().flatten().map(std::slice::from_ref)))?;
        }
        Ok(verdicts)
    }

    /// The results of all ranks. Their warnings come along, for the leader to give.
    fn collect<T: Serialize + DeserializeOwned>(&self, own: Vec<T>) -> Result<Vec<T>> {
        let warnings = if self.team.is_leader() { Vec::new() } else { self.progress.take_warnings() };
        let warnings = self.team.gather(warnings)?;
        warnings
            .iter()
            .flatten()
            .filter(|_| self.team.is_leader())
            .for_each(|warning| self.progress.warn(warning));
        self.team.collect(own)
    }

    /// Returns the tasks' positions in the order that their groups went to the rewards.
    fn run_episodes(&mut self, tasks: &[&Task], play: &Play) -> Result<Vec<usize>> {
        let Self { engine, tokenizer, judge, progress, workflow, mishaps, .. } = self;
        let (policy, events) = Policy::new(Arc::clone(tokenizer), play.limits);
        let Some(_round) = workflow.play(&play.jobs(tasks), policy.clone()) else {
            let mut turns = SingleTurns::new(engine, policy, play, tasks);
            return submit_groups(tasks, play, judge, progress, || turns.advance());
        };
        // Only the episodes may hold the channel open, or the service would wait for one that was lost.
        drop(policy);
        // However this ends, dropping the service tells every episode that waits for it.
        let mut service = Service::new(engine, events);
        let mut request = |call: &Call| {
            if play.overrules(call) {
                mishaps.warn_once(progress, OVERRULED);
            }
            play.request(&call.prompt_ids, call.max_tokens, call.coordinates)
        };
        let finished = submit_groups(tasks, play, judge, progress, || service.advance(&mut request));
        if let Some(warning) = workflow.take_warning() {
            progress.warn(warning);
        }
        finished
    }
}

/// Calls `advance` until all episodes have ended. Hands each group to the rewards as soon as it is whole, so
/// that they work while sampling goes on, and returns the tasks' positions in that order.
fn submit_groups(
    tasks: &[&Task],
    play: &Play,
    judge: &mut Judge,
    progress: &Progress,
    mut advance: impl FnMut() -> Result<Vec<Ended>>,
) -> Result<Vec<usize>> {
    let mut groups: BTreeMap<usize, Group> = BTreeMap::new();
    let mut finished = Vec::new();
    let mut ended = 0;
    while finished.len() < tasks.len() {
        interrupt::check()?;
        progress.activity(format!("{}: {ended}/{}", play.activity, tasks.len() * play.samples));
        for (job, outcome) in advance()? {
            let position = job / play.samples;
            let new_group = || Group::new(tasks[position].clone(), Vec::new());
            ended += 1;
            if groups.entry(position).or_insert_with(new_group).add(outcome) == play.samples {
                judge.rewards.submit(Vec::from_iter(groups.remove(&position)));
                finished.push(position);
            }
        }
    }
    Ok(finished)
}
