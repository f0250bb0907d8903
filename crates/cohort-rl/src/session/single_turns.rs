//! Episodes of a single turn, as requests to the sampler that are made on its own thread.

use std::collections::BTreeMap;
use std::rc::Rc;

use cohort_engine::{Engine, RequestId};
use cohort_tasks::{EPISODES_IN_FLIGHT, Failure, Policy, SingleTurn, Task, printable};

use super::Play;
use crate::error::Result;
use crate::service::{Ended, finish};

/// Dropping it leaves the engine idle.
pub struct SingleTurns<'a> {
    engine: &'a mut Engine,
    policy: Policy,
    play: &'a Play,
    tasks: &'a [&'a Task],
    tasks_begun: usize,
    open: BTreeMap<RequestId, OpenTurn>,
}

struct OpenTurn {
    /// As in [`Play::jobs`]: task by task, and sample by sample.
    job: usize,
    turn: Rc<SingleTurn>,
}

impl<'a> SingleTurns<'a> {
    pub fn new(engine: &'a mut Engine, policy: Policy, play: &'a Play, tasks: &'a [&'a Task]) -> Self {
        Self { engine, policy, play, tasks, tasks_begun: 0, open: BTreeMap::new() }
    }

    /// Begins as many tasks as there is room for, and runs one pass of the sampler.
    pub fn advance(&mut self) -> Result<Vec<Ended>> {
        let mut ended = Vec::new();
        while self.open.len() < EPISODES_IN_FLIGHT && self.tasks_begun < self.tasks.len() {
            ended.extend(self.begin_task()?);
        }
        for (id, sampled) in self.engine.poll()? {
            let OpenTurn { job, turn } =
                self.open.remove(&id).expect("the engine returns what was submitted");
            let sample = job % self.play.samples;
            let finish = finish(&sampled);
            let episode = turn.episode(&self.policy, sample, sampled.ids, sampled.logprobs, finish);
            ended.push((job, episode.map_err(|cause| failure(sample, &cause))));
        }
        Ok(ended)
    }

    /// Submits every sample of the next task. Returns those that were refused.
    fn begin_task(&mut self) -> Result<Vec<Ended>> {
        let task = self.tasks[self.tasks_begun];
        let first_job = self.tasks_begun * self.play.samples;
        self.tasks_begun += 1;
        let refuse = |sample, cause: &str| (first_job + sample, Err(failure(sample, cause)));
        let turn = match SingleTurn::new(&self.policy, task) {
            Ok(turn) => Rc::new(turn),
            Err(cause) => return Ok((0..self.play.samples).map(|sample| refuse(sample, &cause)).collect()),
        };
        let mut refused = Vec::new();
        for sample in 0..self.play.samples {
            let request = self.play.request(&turn.prompt_ids, turn.max_tokens, [task.index, sample, 0]);
            match self.engine.submit(request) {
                Ok(id) => {
                    drop(self.open.insert(id, OpenTurn { job: first_job + sample, turn: Rc::clone(&turn) }))
                }
                Err(error) if error.is_input() => refused.push(refuse(sample, &error.to_string())),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(refused)
    }
}

impl Drop for SingleTurns<'_> {
    fn drop(&mut self) {
        self.open.keys().for_each(|&id| self.engine.cancel(id));
    }
}

fn failure(sample: usize, cause: &str) -> Failure {
    Failure { sample, cause: printable(cause) }
}
