//! The source of batches: each step's rollouts, sampled by the weights that the `sync` settings name.

use std::path::Path;
use std::time::Instant;

use cohort_tasks::Group;
use serde::{Deserialize, Serialize};

use super::batch::{Batch, turns};
use super::order::Order;
use super::probe::Probe;
use super::queue::Queue;
use super::schedule::sampling_version;
use super::state::State;
use crate::data::Problems;
use crate::error::Result;
use crate::figures::mean;
use crate::judge::credits;
use crate::session::{Play, Session};
use crate::settings::Settings;

pub struct Rollouts<'a> {
    settings: &'a Settings,
    problems: Problems,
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
    pub sampled: usize,
}

impl<'a> Rollouts<'a> {
    pub fn new(settings: &'a Settings, problems: Problems, run_folder: &Path) -> Result<Self> {
        let per_draw = settings.algorithm.prompts_per_batch(settings.rollout.prompts);
        let order = Order::new(problems.all.len(), per_draw, settings.data.shuffle.then_some(settings.seed));
        let queue = Queue::new(run_folder, &settings.sync)?;
        Ok(Self { settings, problems, order, queue, sampled: 0, trained: 0 })
    }

    pub fn position(&self) -> Position {
        Position { drawn: self.order.drawn(), sampled: self.sampled }
    }

    /// Stands as it did when `checkpoint` was written.
    pub fn restore(&mut self, checkpoint: &Path, state: &State) -> Result<()> {
        self.order.skip_to(state.position.drawn);
        self.sampled = state.position.sampled;
        self.queue.copy_from(checkpoint, state.queued_steps())?;
        self.trained = match state.queued_steps().next() {
            _ if self.settings.steps.is_some() => state.steps,
            Some(next) => self.queue.get(next)?.done_before,
            None => self.done(),
        };
        Ok(())
    }

    /// The run's length: `steps`, or the draws in `epochs`. A step takes one draw, unless dynamic sampling
    /// takes more.
    pub fn length(&self) -> usize {
        self.problems.run_length(self.settings)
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
    pub fn next(&mut self, session: &mut Session, step: usize) -> Result<Option<Batch>> {
        let version = step - 1;
        let mut fresh = None;
        while self.done() < self.length()
            && sampling_version(&self.settings.sync, self.sampled + 1) <= version
        {
            let batch = self.sample(session, version)?;
            if batch.step == step {
                fresh = Some(batch);
            } else {
                self.queue.put(&batch)?;
                session.progress.log(format!("sampled ahead for step {}", batch.step));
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

    /// How much of the run's length has been sampled.
    fn done(&self) -> usize {
        if self.settings.steps.is_some() { self.sampled } else { self.order.drawn() }
    }

    fn sample(&mut self, session: &mut Session, version: usize) -> Result<Batch> {
        let start = Instant::now();
        let settings = self.settings;
        let mut batch =
            Batch { step: self.sampled + 1, version, done_before: self.done(), ..Batch::default() };
        let play = Play::training(settings, &self.problems, batch.step);
        let wanted = self.order.per_draw();
        let mut correct = Vec::new();
        session.judge.set_progress(batch.done_before, self.length());
        if settings.can_stash() {
            session.engine.expect_update()?;
        }

        // Only dynamic sampling ever finds a group flat, and so goes round again.
        for _ in 0..=settings.rollout.retries {
            let tasks: Vec<_> = self.order.draw().iter().map(|&i| &self.problems.all[i]).collect();
            let groups = session.play(&tasks, &play)?;
            if session.judge.grades_cheaply() {
                let verdicts = session.grade(&groups)?;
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
            batch.probe = Some(Probe::of(&mut session.engine, shortest, settings.rollout.temperature)?);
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
