//! The batches of RL: each step's rollouts, sampled by the weights that the `sync` settings name.

use std::time::Instant;

use cohort_engine::{Engine, Routes};
use cohort_tasks::Group;

use super::order::Order;
use super::outlasting::{Data, Outlasting};
use super::{Batch, Position, Queue, Ticket, turns};
use crate::rollout::judge::credits;
use crate::rollout::tasks::TaskSet;
use crate::rollout::{Played, RolloutWorker, Round};
use crate::settings::Settings;
use crate::support::error::Result;
use crate::support::figures::mean;
use crate::train::learner::Probe;

pub struct RolloutSource<'a> {
    settings: &'a Settings,
    train: TaskSet,
    order: Order,
    /// Under `sync.max_staleness`.
    pub outlasting: Option<Outlasting<'a>>,
    /// How much of its length has been learnt from.
    pub trained: usize,
}

/// What sampling a batch uses and moves on.
pub struct Sampling<'a> {
    pub worker: &'a mut RolloutWorker,
    pub engine: &'a mut Engine,
    pub queue: &'a Queue,
    pub position: &'a mut Position,
}

impl<'a> RolloutSource<'a> {
    pub fn new(settings: &'a Settings, train: TaskSet) -> Self {
        let order = Order::new(train.all.len(), settings);
        let outlasting = (settings.sync.max_staleness > 0).then(|| Outlasting::new(settings, &train));
        Self { settings, train, order, outlasting, trained: 0 }
    }

    /// Stands at `position`, after that many `steps` of the run.
    pub fn restore(
        &mut self,
        position: Position,
        outstanding: &[Ticket],
        steps: usize,
        queue: &Queue,
    ) -> Result<()> {
        self.order.skip_to(position.drawn);
        self.outlasting.iter_mut().for_each(|outlasting| outlasting.start_again(outstanding));
        self.trained = match position.queued_after(steps).next() {
            _ if self.settings.steps.is_some() => steps - position.supervised,
            Some(next) => queue.get(next)?.done_before,
            None => self.done(&position),
        };
        Ok(())
    }

    pub fn length(&self) -> usize {
        self.train.run_length(self.settings)
    }

    pub fn draws_per_epoch(&self) -> usize {
        self.order.draws_per_epoch()
    }

    /// The batch of `step`, or `None` past the run's end. There is one copy of the weights, so the later
    /// batches that are theirs to sample are sampled now, and queued. So are those that earlier weights would
    /// have sampled, had the run then been as long as it is now. The engine is left with the routes of the batch.
    pub fn next(&mut self, mut sampling: Sampling, step: usize) -> Result<Option<Batch>> {
        if self.outlasting.is_some() {
            return self.next_outlasting(sampling, step);
        }
        // The `sync` settings and `steps` count only the steps of RL.
        let own_step = step - sampling.position.supervised;
        let is_due =
            |position: &Position| self.settings.sync.sampling_version(position.sampled + 1) < own_step;
        let mut fresh = None;
        let mut fresh_routes = Routes::default();
        while self.done(sampling.position) < self.length() && is_due(sampling.position) {
            let batch = self.sample(&mut sampling, step - 1)?;
            let routes = sampling.engine.replace_routes(Routes::default());
            if batch.step == step {
                fresh = Some(batch);
                fresh_routes = routes;
            } else {
                sampling.queue.put(&batch)?;
                if sampling.engine.replays_routes() {
                    sampling.queue.put_routes(batch.step, &routes)?;
                }
                sampling.worker.progress.log(format!("sampled ahead for step {}", batch.step));
            }
        }
        if fresh.is_some() || own_step > sampling.position.sampled {
            sampling.engine.replace_routes(fresh_routes);
            return Ok(fresh);
        }
        // A run may be resumed with a shorter length.
        let batch = sampling.queue.get(step)?;
        let is_too_late =
            self.settings.steps.map_or(batch.done_before >= self.length(), |steps| own_step > steps);
        if is_too_late {
            return Ok(None);
        }
        sampling.engine.replace_routes(sampling.queue.routes(step)?);
        Ok(Some(batch))
    }

    /// How much of its length has been sampled.
    fn done(&self, position: &Position) -> usize {
        let draws = self.outlasting.as_ref().map(|outlasting| outlasting.draws_done(&self.order));
        self.settings.length_done(position.sampled, draws.unwrap_or(self.order.drawn()))
    }

    fn next_outlasting(&mut self, mut sampling: Sampling, step: usize) -> Result<Option<Batch>> {
        let length = self.length();
        let done_before = self.done(sampling.position);
        let Some(outlasting) = self.outlasting.as_mut().filter(|_| done_before < length) else {
            return Ok(None);
        };
        sampling.worker.judge.set_progress(done_before, length);
        let batch =
            outlasting.next(&mut sampling, Data { train: &self.train, order: &mut self.order }, step)?;
        sampling.position.sampled += 1;
        sampling.position.drawn = self.order.drawn();
        Ok(Some(Batch { done_before, done_after: self.done(sampling.position), ..batch }))
    }

    fn sample(&mut self, sampling: &mut Sampling, version: usize) -> Result<Batch> {
        let Sampling { worker, engine, position, .. } = sampling;
        let start = Instant::now();
        let settings = self.settings;
        let mut batch = Batch {
            step: position.last_sampled() + 1,
            version,
            done_before: self.done(position),
            ..Batch::default()
        };
        let round = Round::training(settings, &self.train, batch.step);
        let wanted = self.order.per_draw();
        let mut correct = Vec::new();
        worker.judge.set_progress(batch.done_before, self.length());

        // Only dynamic sampling ever finds a group flat, and so goes round again.
        for _ in 0..=settings.rollout.retries {
            let tasks: Vec<_> = self.order.draw().iter().map(|&i| &self.train.all[i]).collect();
            let Played { groups, effort } = worker.play(engine, &tasks, &round)?;
            batch.effort.passes += effort.passes;
            batch.effort.seconds += effort.seconds;
            correct.extend(credits_of(worker, &groups)?);
            for group in groups {
                match survives(settings, &group, batch.step) {
                    true if batch.groups.len() < wanted => batch.groups.push(group),
                    true => batch.surplus.push(group),
                    false => batch.flat.push(group),
                }
            }
            // Past an epoch's end, prompts would no longer be fresh.
            if batch.groups.len() == wanted
                || self.order.is_between_epochs()
                || self.done(position) == self.length()
            {
                break;
            }
        }
        if batch.staleness() > 0 {
            let shortest = batch.shortest_sequence();
            batch.probe = Some(Probe::of(engine, &worker.team, shortest, settings.rollout.temperature)?);
        }
        position.sampled += 1;
        position.drawn = self.order.drawn();
        let accuracy = mean(correct);
        Ok(Batch {
            accuracy,
            done_after: self.done(position),
            ends_epoch: self.order.is_between_epochs(),
            seconds: start.elapsed().as_secs_f64(),
            ..batch
        })
    }
}

/// Whether dynamic sampling keeps it.
pub fn survives(settings: &Settings, group: &Group, step: usize) -> bool {
    let rows: Vec<_> = turns([group]).iter().map(|turn| turn.row(settings, step)).collect();
    settings.algorithm.group_survives(&rows)
}

/// How correct each attempt was. Empty where a verdict would cost more than the rewards have.
pub fn credits_of(worker: &mut RolloutWorker, groups: &[Group]) -> Result<Vec<f64>> {
    if !worker.judge.grades_cheaply() {
        return Ok(Vec::new());
    }
    let verdicts = worker.grade(groups)?;
    Ok(groups.iter().zip(&verdicts).flat_map(|(group, verdicts)| credits(group, verdicts)).collect())
}
