//! Episodes of a single turn, as requests to the sampler that are made on its own thread.

use std::collections::BTreeMap;
use std::rc::Rc;

use cohort_engine::{RequestId, Sampler};
use cohort_tasks::{EPISODES_IN_FLIGHT, Failure, Policy, SingleTurn, Task, printable};

use super::Round;
use super::service::{Ended, finish};
use crate::support::error::Result;

pub struct SingleTurns<'a> {
    sampler: Sampler<'a>,
    policy: Policy,
    round: &'a Round,
    tasks: &'a [&'a Task],
    tasks_begun: usize,
    open: BTreeMap<RequestId, OpenTurn>,
}

struct OpenTurn {
    /// As in [`Round::jobs`]: task by task, and sample by sample.
    job: usize,
    turn: Rc<SingleTurn>,
}

impl<'a> SingleTurns<'a> {
    pub fn new(sampler: Sampler<'a>, policy: Policy, round: &'a Round, tasks: &'a [&'a Task]) -> Self {
        Self { sampler, policy, round, tasks, tasks_begun: 0, open: BTreeMap::new() }
    }

    /// Begins as many tasks as there is room for, and runs one pass of the sampler.
    pub fn advance(&mut self) -> Result<Vec<Ended>> {
        let mut ended = Vec::new();
        while self.open.len() < EPISODES_IN_FLIGHT && self.tasks_begun < self.tasks.len() {
            ended.extend(self.begin_task()?);
        }
        for (id, sampled) in self.sampler.poll()? {
            let OpenTurn { job, turn } =
                self.open.remove(&id).expect("the engine returns what was submitted");
            let sample = job % self.round.samples;
            let finish = finish(&sampled);
            let episode = turn.episode(&self.policy, sample, sampled.ids, sampled.logprobs, finish);
            ended.push(Ended { job, outcome: episode.map_err(|cause| failure(sample, &cause)) });
        }
        Ok(ended)
    }

    /// Submits every sample of the next task. Returns those that were refused.
    fn begin_task(&mut self) -> Result<Vec<Ended>> {
        let task = self.tasks[self.tasks_begun];
        let first_job = self.tasks_begun * self.round.samples;
        self.tasks_begun += 1;
        let refuse =
            |sample, cause: &str| Ended { job: first_job + sample, outcome: Err(failure(sample, cause)) };
        let turn = match SingleTurn::new(&self.policy, task) {
            Ok(turn) => Rc::new(turn),
            Err(cause) => return Ok((0..self.round.samples).map(|sample| refuse(sample, &cause)).collect()),
        };
        let mut refused = Vec::new();
        for sample in 0..self.round.samples {
            let request = self.round.request(&turn.prompt_ids, turn.max_tokens, [task.index, sample, 0]);
            match self.sampler.submit(request) {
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

fn failure(sample: usize, cause: &str) -> Failure {
    Failure { sample, cause: printable(cause) }
}
