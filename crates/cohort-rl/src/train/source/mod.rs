//! The source of batches: first any `examples`, for supervised steps, and then any `rollouts`. It also holds the test data.

mod batch;
mod examples;
mod ledger;
mod order;
mod outlasting;
mod position;
mod queue;
mod rollouts;

use std::path::Path;

use cohort_engine::Engine;

pub use self::batch::{Batch, BatchTurn, passed_checks, turns};
pub use self::examples::{ExampleBatch, ExampleSource};
pub use self::ledger::Ticket;
pub use self::order::Place;
pub use self::position::Position;
pub use self::queue::Queue;
pub use self::rollouts::RolloutSource;
use self::rollouts::Sampling;
use crate::rollout::RolloutWorker;
use crate::rollout::evaluation::Evaluation;
use crate::rollout::judge::Judge;
use crate::rollout::tasks::TestSet;
use crate::settings::{Interval, Settings};
use crate::support::error::Result;

pub struct Source<'a> {
    pub settings: &'a Settings,
    pub examples: Option<ExampleSource<'a>>,
    /// Before the worker, so that episodes in flight are given up before that waits for their threads.
    pub rollouts: Option<RolloutSource<'a>>,
    pub worker: RolloutWorker,
    pub test: Option<TestSet>,
    pub queue: Queue,
    pub position: Position,
}

impl<'a> Source<'a> {
    /// It knows the rewards' names and weights.
    pub fn judge(&self) -> &Judge {
        &self.worker.judge
    }

    /// Stands as it did when `checkpoint` was written, after that many `steps`.
    pub fn restore(
        &mut self,
        checkpoint: &Path,
        position: Position,
        outstanding: &[Ticket],
        steps: usize,
    ) -> Result<()> {
        self.position = position;
        self.queue.copy_from(checkpoint, position.queued_after(steps))?;
        self.examples.iter_mut().for_each(|examples| examples.restore(position));
        self.rollouts
            .iter_mut()
            .try_for_each(|rollouts| rollouts.restore(position, outstanding, steps, &self.queue))
    }

    /// The tasks that have been drawn, and that no step has had.
    pub fn outstanding(&self) -> Vec<Ticket> {
        let outlasting = self.rollouts.as_ref().and_then(|rollouts| rollouts.outlasting.as_ref());
        outlasting.map_or_else(Vec::new, |outlasting| outlasting.outstanding())
    }

    /// Of the whole run, in steps or in draws of the data.
    pub fn length(&self) -> usize {
        self.examples.as_ref().map_or(0, ExampleSource::length) + self.length_of_rl()
    }

    pub fn length_of_rl(&self) -> usize {
        self.rollouts.as_ref().map_or(0, RolloutSource::length)
    }

    pub fn steps_per_epoch(&self) -> Option<usize> {
        let of_rl = self.rollouts.as_ref().map(RolloutSource::draws_per_epoch);
        of_rl.or(self.examples.as_ref().map(ExampleSource::draws_per_epoch))
    }

    /// How much of the run's length has been learnt from.
    pub fn trained(&self) -> usize {
        self.supervised() + self.rollouts.as_ref().map_or(0, |rollouts| rollouts.trained)
    }

    pub fn is_exhausted(&self) -> bool {
        self.trained() >= self.length()
    }

    /// Whether `interval` has passed once more, now that the run has taken that many `steps`.
    pub fn has_passed(&self, interval: Interval, steps: usize) -> bool {
        interval.is_over(steps, self.length(), self.position.ends_epoch)
    }

    /// Whether the supervised steps are over, and RL is to follow.
    pub fn turns_to_rollouts(&self) -> bool {
        self.rollouts.is_some()
            && self.supervised() == self.examples.as_ref().map_or(0, ExampleSource::length)
    }

    pub fn next_examples(&mut self, step: usize) -> Option<ExampleBatch<'a>> {
        self.examples.as_mut()?.next(&self.position, step)
    }

    pub fn mark_examples_trained(&mut self) {
        self.position.supervised += 1;
        self.position.examples_drawn += 1;
        self.position.ends_epoch = self.examples.as_ref().is_some_and(ExampleSource::is_between_epochs);
    }

    /// `None` past the run's end.
    pub fn next_rollouts(&mut self, engine: &mut Engine, step: usize) -> Result<Option<Batch>> {
        let Self { worker, rollouts: Some(rollouts), queue, position, .. } = self else { return Ok(None) };
        rollouts.next(Sampling { worker, engine, queue, position }, step)
    }

    pub fn mark_trained(&mut self, batch: &Batch) {
        self.queue.remove(batch.step);
        self.position.ends_epoch = batch.ends_epoch;
        self.rollouts.iter_mut().for_each(|rollouts| rollouts.trained = batch.done_after);
    }

    /// Has the rollouts in flight free what an evaluation needs. Their time counts toward the next batch.
    pub fn make_way_for_evaluation(&mut self, engine: &mut Engine) -> Result<()> {
        let outlasting = self.rollouts.as_mut().and_then(|rollouts| rollouts.outlasting.as_mut());
        let Some(outlasting) = outlasting.filter(|_| self.test.is_some()) else { return Ok(()) };
        outlasting.make_way(&mut self.worker, engine, self.position.last_sampled())
    }

    /// How the present weights do on the test data, if there is any.
    pub fn evaluate(
        &mut self,
        engine: &mut Engine,
        teacher: Option<&mut Engine>,
    ) -> Result<Option<Evaluation>> {
        let Some(test) = &self.test else { return Ok(None) };
        let (done, length) = match &self.rollouts {
            Some(rollouts) => (rollouts.trained, rollouts.length()),
            None => (self.trained(), self.length()),
        };
        self.worker.judge.set_progress(done, length);
        Evaluation::run(&mut self.worker, engine, teacher, self.settings, test).map(Some)
    }

    fn supervised(&self) -> usize {
        self.examples.as_ref().map_or(0, |examples| examples.done(&self.position).min(examples.length()))
    }
}
