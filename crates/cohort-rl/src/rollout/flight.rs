//! The groups that are being played. They may outlast a sampler, and go on with the next.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cohort_engine::{Engine, Paused, Sampler, Specimen};
use cohort_tasks::{Call, Group, Jobs, Playing, Policy, Task};
use serde::{Deserialize, Serialize};

use super::service::{Ended, SamplerService};
use super::single_turns::SingleTurns;
use super::stop::stopping_at;
use super::{RolloutWorker, Round};
use crate::support::error::Result;
use crate::support::interrupt;

const OVERRULED: &str = "the agent asks for a temperature or top_p of its own, which has no effect: \
                         rollout.temperature, rollout.top_p and eval.temperature decide.";
/// How long an idle sampler waits for a call, before the rewards and Ctrl-C get their turn.
const PATIENCE: Duration = Duration::from_millis(5);

/// Dropping it gives up the episodes that are not over. It must go before its worker, which waits for their threads.
pub struct Flight {
    /// Its groups' own rounds differ from this only in their random draws.
    round: Round,
    policy: Policy,
    single_turns: SingleTurns,
    service: SamplerService,
    /// By position. The jobs of a group follow those of the one before, sample by sample.
    groups: BTreeMap<usize, OpenGroup>,
    groups_begun: usize,
    episodes_ended: usize,
    paused: Paused,
    effort: Effort,
}

struct OpenGroup {
    /// With the episodes that are over.
    group: Group,
    round: Rc<Round>,
    _playing: Option<Playing>,
}

/// What the sampler did on one rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Effort {
    pub passes: usize,
    pub seconds: f64,
}

impl Flight {
    pub fn new(worker: &RolloutWorker, round: Round) -> Self {
        let (policy, events) = Policy::new(Arc::clone(&worker.tokenizer), round.limits);
        Self {
            round,
            policy,
            single_turns: SingleTurns::default(),
            service: SamplerService::new(events),
            groups: BTreeMap::new(),
            groups_begun: 0,
            episodes_ended: 0,
            paused: Paused::default(),
            effort: Effort::default(),
        }
    }

    /// Gives the group's position, under which the worker's judge will get it.
    pub fn begin(&mut self, worker: &mut RolloutWorker, task: &Task, round: Rc<Round>) -> usize {
        let position = self.groups_begun;
        self.groups_begun += 1;
        let numbers = position * round.samples..self.groups_begun * round.samples;
        let jobs = Jobs { task, seed: round.seed_of(task), numbers: numbers.clone() };
        let playing = worker.workflow.play(jobs, &self.policy);
        if playing.is_none() {
            self.single_turns.queue(task.clone(), Rc::clone(&round), numbers);
        }
        let group = Group::new(task.clone(), Vec::new());
        self.groups.insert(position, OpenGroup { group, round, _playing: playing });
        position
    }

    pub fn unfinished_episodes(&self) -> usize {
        self.groups_begun * self.round.samples - self.episodes_ended
    }

    /// A sampler for [`Self::advance`], with the requests that were open at the latest pause. Its tokens get `version`.
    pub fn resume<'e>(
        &mut self,
        worker: &RolloutWorker,
        engine: &'e mut Engine,
        version: usize,
    ) -> Sampler<'e> {
        let sampler =
            if self.round.is_for_training() { engine.sampler_for_update() } else { engine.sampler() };
        stopping_at(
            &self.round.stop,
            sampler.resume(std::mem::take(&mut self.paused), version),
            &worker.tokenizer,
        )
    }

    /// Environments and rewards go on meanwhile. Gives some tokens that this sampler drew.
    pub fn pause(&mut self, sampler: Sampler) -> Option<Specimen> {
        self.effort.passes += sampler.stats().passes;
        self.paused = sampler.pause();
        self.paused.specimen.take()
    }

    /// Since this was last asked.
    pub fn take_effort(&mut self) -> Effort {
        std::mem::take(&mut self.effort)
    }

    /// Runs one pass of the sampler, or waits a moment if that has nothing to do. Hands each group to the rewards as
    /// soon as it is whole, so that they work while sampling goes on.
    pub fn advance(&mut self, worker: &mut RolloutWorker, sampler: &mut Sampler) -> Result<()> {
        interrupt::check()?;
        let began = Instant::now();
        let ended = if worker.workflow.has_several_turns() || self.groups.is_empty() {
            self.serve_calls(worker, sampler)?
        } else {
            self.single_turns.advance(sampler, &self.policy)?
        };
        self.effort.seconds += began.elapsed().saturating_sub(self.service.take_idle_time()).as_secs_f64();
        if let Some(capacity) = worker.workflow.capacity() {
            let has_queue = self.unfinished_episodes() > capacity;
            worker.starvation.observe(
                began.elapsed(),
                sampler,
                has_queue.then_some(capacity),
                &worker.progress,
            );
        }
        for Ended { job, outcome } in ended {
            self.episodes_ended += 1;
            let position = job / self.round.samples;
            let open = self.groups.get_mut(&position).expect("a group is open until all its jobs have ended");
            if open.group.add(outcome) == self.round.samples {
                let whole = self.groups.remove(&position).map(|open| open.group);
                worker.judge.rewards.submit_at(position, Vec::from_iter(whole));
            }
        }
        worker.workflow.take_warning().into_iter().for_each(|warning| worker.progress.warn(warning));
        Ok(())
    }

    /// Plays until every group is with the rewards.
    pub fn land(&mut self, worker: &mut RolloutWorker, sampler: &mut Sampler) -> Result<()> {
        let episodes = self.unfinished_episodes();
        while !self.groups.is_empty() {
            let ended = episodes - self.unfinished_episodes();
            worker.progress.activity(format!("{}: {ended}/{episodes}", self.round.activity));
            self.advance(worker, sampler)?;
        }
        Ok(())
    }

    fn serve_calls(&mut self, worker: &mut RolloutWorker, sampler: &mut Sampler) -> Result<Vec<Ended>> {
        self.service.advance(sampler, PATIENCE, |call: &Call| {
            // An agent may leave a call behind when it ends.
            let round = &self.groups.get(&(call.job / self.round.samples))?.round;
            if round.overrules(call) {
                worker.failures.warn_once(&worker.progress, OVERRULED);
            }
            Some(round.request(&call.prompt_ids, call.max_tokens, call.coordinates))
        })
    }
}
