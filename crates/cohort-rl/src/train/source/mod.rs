//! The source of batches: each step's rollouts, sampled by the weights that the `sync` settings name.

mod batch;
mod order;
mod queue;

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Instant;

use cohort_engine::Engine;
use cohort_tasks::Group;
use serde::{Deserialize, Serialize};

pub use self::batch::{Batch, BatchTurn, passed_checks, turns};
use self::order::Order;
pub use self::queue::Queue;
use crate::rollout::evaluation::Evaluation;
use crate::rollout::judge::{Judge, credits};
use crate::rollout::tasks::TaskSet;
use crate::rollout::{RolloutWorker, Round};
use crate::settings::Settings;
use crate::support::error::Result;
use crate::support::figures::mean;
use crate::train::learner::Probe;

pub struct Source<'a> {
    settings: &'a Settings,
    worker: RolloutWorker,
    train: TaskSet,
    test: Option<TaskSet>,
    order: Order,
    pub queue: Queue,
    /// The last step that has its batch.
    sampled: usize,
    /// How much of the run's length has been learnt from.
    trained: usize,
}

/// How far the data and the sampling have come.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    drawn: usize,
    sampled: usize,
}

impl Position {
    /// The steps after the first `steps` whose batches were sampled ahead.
    pub fn queued_after(&self, steps: usize) -> RangeInclusive<usize> {
        steps + 1..=self.sampled
    }
}

impl<'a> Source<'a> {
    pub fn new(
        settings: &'a Settings,
        mut worker: RolloutWorker,
        train: TaskSet,
        test: Option<TaskSet>,
        run_folder: &Path,
    ) -> Result<Self> {
        worker.judge.set_steps_per_epoch(train.draws_per_epoch(settings));
        let per_draw = settings.algorithm.prompts_per_batch(settings.rollout.prompts);
        let order = Order::new(train.all.len(), per_draw, settings.data.shuffle.then_some(settings.seed));
        let queue = Queue::new(run_folder, &settings.sync)?;
        Ok(Self { settings, worker, train, test, order, queue, sampled: 0, trained: 0 })
    }

    /// It knows the rewards' names and weights.
    pub fn judge(&self) -> &Judge {
        &self.worker.judge
    }

    pub fn position(&self) -> Position {
        Position { drawn: self.order.drawn(), sampled: self.sampled }
    }

    /// Stands as it did when `checkpoint` was written, after that many `steps`.
    pub fn restore(&mut self, checkpoint: &Path, position: Position, steps: usize) -> Result<()> {
        self.order.skip_to(position.drawn);
        self.sampled = position.sampled;
        self.queue.copy_from(checkpoint, position.queued_after(steps))?;
        self.trained = match position.queued_after(steps).next() {
            _ if self.settings.steps.is_some() => steps,
            Some(next) => self.queue.get(next)?.done_before,
            None => self.done(),
        };
        Ok(())
    }

    /// The run's length: `steps`, or the draws in `epochs`. A step takes one draw, unless dynamic sampling
    /// takes more.
    pub fn length(&self) -> usize {
        self.train.run_length(self.settings)
    }

    pub fn trained(&self) -> usize {
        self.trained
    }

    pub fn mark_trained(&mut self, batch: &Batch) {
        self.queue.remove(batch.step);
        self.trained = batch.done_after;
    }

    pub fn is_exhausted(&self) -> bool {
        self.trained >= self.length()
    }

    /// The batch of `step`, or `None` past the run's end. There is one copy of the weights, so the later
    /// batches that are theirs to sample are sampled now, and queued. So are those that earlier weights would
    /// have sampled, had the run then been as long as it is now.
    pub fn next(&mut self, engine: &mut Engine, step: usize) -> Result<Option<Batch>> {
        let version = step - 1;
        let mut fresh = None;
        while self.done() < self.length() && self.settings.sync.sampling_version(self.sampled + 1) <= version
        {
            let batch = self.sample(engine, version)?;
            if batch.step == step {
                fresh = Some(batch);
            } else {
                self.queue.put(&batch)?;
                self.worker.progress.log(format!("sampled ahead for step {}", batch.step));
            }
        }
        if fresh.is_some() || step > self.sampled {
            return Ok(fresh);
        }
        // A run may be resumed with a shorter length.
        let batch = self.queue.get(step)?;
        let is_too_late =
            self.settings.steps.map_or(batch.done_before >= self.length(), |steps| step > steps);
        Ok(Some(batch).filter(|_| !is_too_late))
    }

    /// How the present weights do on the test tasks, if there are any.
    pub fn evaluate(&mut self, engine: &mut Engine) -> Result<Option<Evaluation>> {
        let Some(test) = &self.test else { return Ok(None) };
        self.worker.judge.set_progress(self.trained, self.length());
        Evaluation::run(&mut self.worker, engine, self.settings, test).map(Some)
    }

    /// How much of the run's length has been sampled.
    fn done(&self) -> usize {
        if self.settings.steps.is_some() { self.sampled } else { self.order.drawn() }
    }

    fn sample(&mut self, engine: &mut Engine, version: usize) -> Result<Batch> {
        let start = Instant::now();
        let settings = self.settings;
        let mut batch =
            Batch { step: self.sampled + 1, version, done_before: self.done(), ..Batch::default() };
        let round = Round::training(settings, &self.train, batch.step);
        let wanted = self.order.per_draw();
        let mut correct = Vec::new();
        self.worker.judge.set_progress(batch.done_before, self.length());

        // Only dynamic sampling ever finds a group flat, and so goes round again.
        for _ in 0..=settings.rollout.retries {
            let tasks: Vec<_> = self.order.draw().iter().map(|&i| &self.train.all[i]).collect();
            let groups = self.worker.play(engine, &tasks, &round)?;
            if self.worker.judge.grades_cheaply() {
                let verdicts = self.worker.grade(&groups)?;
                correct.extend(
                    groups.iter().zip(&verdicts).flat_map(|(group, verdicts)| credits(group, verdicts)),
                );
            }
            for group in groups {
                match self.survives(&group, batch.step) {
                    true if batch.groups.len() < wanted => batch.groups.push(group),
                    true => batch.surplus.push(group),
                    false => batch.flat.push(group),
                }
            }
            // Past an epoch's end, prompts would no longer be fresh.
            if batch.groups.len() == wanted || self.order.is_between_epochs() || self.done() == self.length()
            {
                break;
            }
        }
        if batch.staleness() > 0 {
            let shortest = batch.shortest_sequence();
            batch.probe = Some(Probe::of(engine, shortest, settings.rollout.temperature)?);
        }
        self.sampled += 1;
        let accuracy = mean(correct);
        Ok(Batch { accuracy, done_after: self.done(), seconds: start.elapsed().as_secs_f64(), ..batch })
    }

    fn survives(&self, group: &Group, step: usize) -> bool {
        let rows: Vec<_> = turns([group]).iter().map(|turn| turn.row(self.settings, step)).collect();
        self.settings.algorithm.group_survives(&rows)
    }
}
