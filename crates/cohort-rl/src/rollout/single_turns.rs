//! Episodes of a single turn, as requests to the sampler that are made on its own thread.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use cohort_engine::{RequestId, Sampler};
use cohort_tasks::{EPISODES_IN_FLIGHT, Failure, Policy, SingleTurn, Task, printable};

use super::Round;
use super::service::{Ended, finish};
use crate::support::error::Result;

#[derive(Default)]
pub struct SingleTurns {
    queued: VecDeque<QueuedGroup>,
    open: BTreeMap<RequestId, OpenTurn>,
}

struct QueuedGroup {
    task: Task,
    round: Rc<Round>,
    /// One for each sample.
    jobs: Range<usize>,
}

struct OpenTurn {
    job: usize,
    sample: usize,
    turn: Rc<SingleTurn>,
}

impl SingleTurns {
    pub fn queue(&mut self, task: Task, round: Rc<Round>, jobs: Range<usize>) {
        self.queued.push_back(QueuedGroup { task, round, jobs });
    }

    /// Begins as many groups as there is room for, and runs one pass of the sampler.
    pub fn advance(&mut self, sampler: &mut Sampler, policy: &Policy) -> Result<Vec<Ended>> {
        let mut ended = Vec::new();
        while self.open.len() < EPISODES_IN_FLIGHT
            && let Some(group) = self.queued.pop_front()
        {
            ended.extend(self.begin(sampler, policy, group)?);
        }
        for (id, sampled) in sampler.poll()? {
            let OpenTurn { job, sample, turn } =
                self.open.remove(&id).expect("the engine returns what was submitted");
            let finish = finish(&sampled);
            let episode =
                turn.episode(policy, sample, sampled.ids, sampled.logprobs, finish, sampled.version);
            ended.push(Ended { job, outcome: episode.map_err(|cause| failure(sample, &cause)) });
        }
        Ok(ended)
    }

    /// Submits every sample of a group. Returns those that were refused.
    fn begin(&mut self, sampler: &mut Sampler, policy: &Policy, group: QueuedGroup) -> Result<Vec<Ended>> {
        let QueuedGroup { task, round, jobs } = group;
        let refuse = |sample, job, cause: &str| Ended { job, outcome: Err(failure(sample, cause)) };
        let turn = match SingleTurn::new(policy, &task) {
            Ok(turn) => Rc::new(turn),
            Err(cause) => {
                return Ok(jobs.enumerate().map(|(sample, job)| refuse(sample, job, &cause)).collect());
            }
        };
        let mut refused = Vec::new();
        for (sample, job) in jobs.enumerate() {
            match sampler.submit(round.request(&turn.prompt_ids, turn.max_tokens, [task.index, sample, 0])) {
                Ok(id) => drop(self.open.insert(id, OpenTurn { job, sample, turn: Rc::clone(&turn) })),
                Err(error) if error.is_input() => refused.push(refuse(sample, job, &error.to_string())),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(refused)
    }
}

fn failure(sample: usize, cause: &str) -> Failure {
    Failure { sample, cause: printable(cause) }
}
