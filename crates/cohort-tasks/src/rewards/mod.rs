//! Rewards. Each scores batches on a thread of its own, so scoring overlaps sampling.

mod builtin;
mod external;
mod json;
mod lane;
mod logs;
mod published;
mod spec;
mod stock;
mod worker;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::episode::{Episode, Group, Part, Task};
use crate::error::Result;
use builtin::Builtin;
pub use logs::Logs;
pub use spec::RewardSpec;
use worker::Worker;

#[derive(Clone, Debug)]
pub struct RewardOptions {
    /// For one batch, in a child process.
    pub timeout: Duration,
    /// How many processes each of the user's rewards has. At least 1.
    pub workers: usize,
    /// How many completions an async function may be judging at once.
    pub concurrency: usize,
    /// How often a call that failed is made again.
    pub retries: u32,
    /// `None`: the one on PATH.
    pub python: Option<PathBuf>,
}

/// A list of rewards. Dropping it ends its child processes.
pub struct Rewards {
    workers: Vec<Worker>,
    /// By position.
    submitted: BTreeMap<usize, Arc<ScoringRequest>>,
    progress: Progress,
    /// A collection is the batches of one round, or of one step. A reward that hangs is given up until the next.
    collection: usize,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    steps_done: usize,
    steps: usize,
    /// 0 where there is no training data.
    steps_per_epoch: usize,
    rank: usize,
    local_rank: usize,
}

/// One batch of groups, as every reward gets it.
#[derive(Clone)]
struct ScoringRequest {
    groups: Vec<Group>,
    progress: Progress,
    position: usize,
    collection: usize,
}

impl ScoringRequest {
    fn rows(&self) -> impl Iterator<Item = (&Task, &Episode)> {
        self.groups.iter().flat_map(|group| group.episodes.iter().map(|episode| (&group.task, episode)))
    }
}

impl Rewards {
    /// Starts the child processes, and waits until Python functions are imported.
    pub fn start(specs: &[RewardSpec], options: &RewardOptions) -> Result<Self> {
        let mut workers: Vec<Worker> = Vec::new();
        for spec in specs {
            let mut name = spec.name.clone();
            let mut number = 1;
            while workers.iter().any(|worker| worker.name == name) {
                number += 1;
                name = format!("{}_{number}", spec.name);
            }
            workers.push(Worker::start(name, spec.clone(), options)?);
        }
        Ok(Self { workers, submitted: BTreeMap::new(), progress: Progress::default(), collection: 0 })
    }

    /// Unique, and in the order of `Score::parts`.
    pub fn names(&self) -> Vec<&str> {
        self.workers.iter().map(|worker| worker.name.as_str()).collect()
    }

    /// Tells the user's rewards how far the run is, from the next batch on.
    pub fn set_progress(&mut self, steps_done: usize, steps: usize) {
        self.progress = Progress { steps_done, steps, ..self.progress };
        self.collection += 1;
    }

    pub fn set_steps_per_epoch(&mut self, steps: usize) {
        self.progress.steps_per_epoch = steps;
    }

    /// This process's number among all that train, and among those on its machine.
    pub fn set_rank(&mut self, rank: usize, local_rank: usize) {
        self.progress = Progress { rank, local_rank, ..self.progress };
    }

    /// Starts scoring one batch, which stands after all that were submitted, and returns at once.
    pub fn submit(&mut self, groups: Vec<Group>) {
        self.submit_at(self.submitted.last_key_value().map_or(0, |(last, _)| last + 1), groups);
    }

    /// The same for batches that come out of order. No two that are being scored may have the same `position`.
    pub fn submit_at(&mut self, position: usize, groups: Vec<Group>) {
        let batch = Arc::new(ScoringRequest {
            groups,
            progress: self.progress,
            position,
            collection: self.collection,
        });
        for worker in &mut self.workers {
            worker.submit(Arc::clone(&batch));
        }
        self.submitted.insert(position, batch);
    }

    /// Waits for all that was submitted, and returns it by position, with each episode's `Score::parts`.
    /// `None` if `stop` came first.
    pub fn collect(&mut self, stop: impl Fn() -> bool) -> Result<Option<Vec<Group>>> {
        if !self.wait(stop)? {
            return Ok(None);
        }
        Ok(Some(self.take_scored()?.into_values().flatten().collect()))
    }

    /// Until all that was submitted is scored; false if `stop` came first.
    pub fn wait(&mut self, stop: impl Fn() -> bool) -> Result<bool> {
        self.release_held(1);
        for worker in &mut self.workers {
            if !worker.wait(&stop)? {
                return Ok(false);
            }
        }
        self.collection += 1;
        Ok(true)
    }

    /// The batches that every reward is done with by now, by position.
    pub fn take_scored(&mut self) -> Result<BTreeMap<usize, Vec<Group>>> {
        self.workers.iter_mut().try_for_each(Worker::receive_ready)?;
        let is_scored = |&position: &usize| self.workers.iter().all(|worker| worker.has_judged(position));
        let scored = self.submitted.extract_if(.., |position, _| is_scored(position));
        let mut batches = BTreeMap::from_iter(
            scored.map(|(position, batch)| (position, Arc::unwrap_or_clone(batch).groups)),
        );
        let positions = Vec::from_iter(batches.keys().copied());
        let mut columns =
            Vec::from_iter(self.workers.iter_mut().map(|worker| worker.take_parts(&positions).into_iter()));
        for episode in batches.values_mut().flatten().flat_map(|group| &mut group.episodes) {
            episode.score.parts = columns.iter_mut().filter_map(Iterator::next).collect();
        }
        Ok(batches)
    }

    /// A reward that takes a whole step holds its batches back. This starts those that hold at least that many.
    pub fn release_held(&mut self, fewest: usize) {
        self.workers
            .iter_mut()
            .filter(|worker| worker.held_batches() >= fewest)
            .for_each(Worker::release_held);
    }

    /// Fails when a reward keeps failing. `rows` has the parts of each episode of a collection, from all ranks.
    pub fn review(&mut self, rows: &[&[Part]]) -> Result<()> {
        let mut workers = self.workers.iter_mut().enumerate();
        workers.try_for_each(|(k, worker)| worker.review(rows.iter().map(|parts| &parts[k])))
    }

    /// The failures since the last call. A failure that repeats is told once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.workers.iter_mut().flat_map(Worker::take_warnings).collect()
    }

    /// Whether two extracted answers are one vote.
    pub fn same_answer(&self, a: &str, b: &str) -> bool {
        a == b || self.answer_checks().next().is_some_and(|(_, check)| check.same_answer(a, b))
    }

    pub(crate) fn answer_checks(&self) -> impl Iterator<Item = (&str, &Builtin)> {
        self.workers.iter().filter_map(|worker| Some((worker.name.as_str(), worker.spec.answer_check()?)))
    }
}
