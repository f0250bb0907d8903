//! The batches of RL under `sync.max_staleness`, where rollouts outlast their step.
//!
//! A step takes the first groups that are whole, as far as the `ledger` allows. The others stay in flight, and go on
//! with the new weights. Each rank plays its own, and from time to time all tell each other what they have finished.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use cohort_engine::{Engine, Routes, Sampler, Specimen, TokenRow};
use cohort_tasks::Group;
use serde::{Deserialize, Serialize};

use super::ledger::{Choice, Ledger, Rules, Status, Ticket};
use super::order::Order;
use super::rollouts::{Sampling, credits_of, survives};
use super::{Batch, turns};
use crate::rollout::tasks::TaskSet;
use crate::rollout::{Flight, RolloutWorker, Round};
use crate::settings::Settings;
use crate::support::error::Result;
use crate::support::figures::mean;
use crate::train::learner::{Probe, Sequence};

/// How long several ranks work by themselves. At a meeting, each waits for the pass that the last is in.
const BETWEEN_MEETINGS: Duration = Duration::from_millis(200);

pub struct Outlasting<'a> {
    settings: &'a Settings,
    ledger: Ledger,
    flight: Option<Flight>,
    /// The ledger's number of each of this rank's groups, by its position in the flight.
    own_numbers: BTreeMap<usize, usize>,
    /// Of all ranks, by their numbers.
    whole: BTreeMap<usize, Group>,
    /// Copies of those that have not been looked over for failures, from the number `reviewed` on.
    unreviewed: BTreeMap<usize, Group>,
    reviewed: usize,
    /// The experts that this rank's samplers chose, oldest first.
    routes: VecDeque<SampledRoutes>,
    /// The latest, for a step that finds its groups whole and samples nothing.
    probe: Probe,
    /// Spent on rollouts since the latest batch.
    seconds: f64,
}

/// The training tasks, and the place in them.
pub struct Data<'a> {
    pub train: &'a TaskSet,
    pub order: &'a mut Order,
}

struct SampledRoutes {
    version: usize,
    routes: Routes,
}

/// What a rank tells the others at a meeting.
#[derive(Serialize, Deserialize)]
struct News {
    whole: BTreeMap<usize, Group>,
    /// How many more episodes it would like to play. Negative if it has too many.
    room: isize,
}

impl<'a> Outlasting<'a> {
    pub fn new(settings: &'a Settings, train: &TaskSet) -> Self {
        let groups_per_step = settings.rows_per_draw();
        let rules = Rules {
            groups_per_step,
            most_groups_per_step: (1 + settings.rollout.retries) * groups_per_step,
            most_staleness: settings.sync.max_staleness,
            draws_per_epoch: train.draws_per_epoch(settings),
            draws: if settings.steps.is_some() { usize::MAX } else { train.run_length(settings) },
            steps: settings.steps.unwrap_or(usize::MAX),
        };
        Self {
            settings,
            ledger: Ledger::new(rules),
            flight: None,
            own_numbers: BTreeMap::new(),
            whole: BTreeMap::new(),
            unreviewed: BTreeMap::new(),
            reviewed: 0,
            routes: VecDeque::new(),
            probe: Probe::default(),
            seconds: 0.0,
        }
    }

    /// The tasks that were drawn, and that no batch has had.
    pub fn outstanding(&self) -> Vec<Ticket> {
        self.ledger.outstanding()
    }

    pub fn start_again(&mut self, outstanding: &[Ticket]) {
        self.ledger.add(outstanding.iter().copied());
    }

    /// The draws that the tasks of all batches so far add up to.
    pub fn draws_done(&self, order: &Order) -> usize {
        order.whole_draws_in(self.tasks_done(order))
    }

    /// The batch of `step`, but for its place in the run's length. The engine is left with its routes.
    pub fn next(&mut self, sampling: &mut Sampling, mut data: Data, step: usize) -> Result<Batch> {
        let Sampling { worker, engine, position, .. } = sampling;
        let began = Instant::now();
        let version = step - 1;
        let round = Round::training(self.settings, data.train, step);
        let mut flight = self.flight.take().unwrap_or_else(|| Flight::new(worker, round.clone()));

        let mut sampler = flight.resume(worker, engine, version);
        let choice = loop {
            let rooms = self.meet(worker, &flight, &sampler, step)?;
            // The ledger counts only the steps of RL.
            if let Some(choice) = self.ledger.take_step(position.sampled) {
                break choice;
            }
            self.begin_groups(worker, &mut flight, &mut data, rooms, position.sampled);
            worker
                .progress
                .activity(format!("sampling for step {step}: {} groups are whole", self.whole.len()));
            self.work(worker, &mut flight, &mut sampler)?;
        };
        let specimen = flight.pause(sampler);
        let effort = flight.take_effort();
        self.flight = Some(flight);
        self.end_sampling(worker, engine, specimen, version)?;

        let mut batch = self.batch_of(worker, &choice, &round)?;
        let rows = turns(&batch.groups);
        let sources = Vec::from_iter(self.routes.iter().map(|sampled| &sampled.routes));
        engine.adopt_routes(&sources, rows.iter().map(|row| row.sequence().tokens));
        batch.version = rows.iter().map(|row| row.turn.version).min().unwrap_or(version);
        Ok(Batch {
            step,
            ends_epoch: self.tasks_done(data.order).is_multiple_of(data.train.all.len()),
            probe: Some(self.probe),
            outlasts: true,
            effort,
            seconds: std::mem::take(&mut self.seconds) + began.elapsed().as_secs_f64(),
            ..batch
        })
    }

    /// Frees the rewards for an evaluation, and the workers, whose episodes can only be played to their end.
    pub fn make_way(
        &mut self,
        worker: &mut RolloutWorker,
        engine: &mut Engine,
        version: usize,
    ) -> Result<()> {
        let Some(mut flight) = self.flight.take() else { return Ok(()) };
        let began = Instant::now();
        let mut sampler = flight.resume(worker, engine, version);
        if worker.workflow.has_several_turns() {
            flight.land(worker, &mut sampler)?;
        }
        worker.judge.await_rewards(&worker.progress)?;
        self.meet(worker, &flight, &sampler, version + 1)?;
        let specimen = flight.pause(sampler);
        self.flight = Some(flight);
        self.end_sampling(worker, engine, specimen, version)?;
        self.seconds += began.elapsed().as_secs_f64();
        Ok(())
    }

    /// Enters the groups that have become whole on any rank. Gives each rank's room for more episodes.
    fn meet(
        &mut self,
        worker: &mut RolloutWorker,
        flight: &Flight,
        sampler: &Sampler,
        step: usize,
    ) -> Result<Vec<isize>> {
        let mut whole = BTreeMap::new();
        for (position, mut group) in worker.judge.take_scored(&worker.progress)? {
            worker.name_rank_in_failures(&mut group);
            whole
                .insert(self.own_numbers.remove(&position).expect("the rewards have only our groups"), group);
        }
        // More would only be staler: a step's own episodes, or as many as keep the device or the workers busy.
        let of_step = self.groups_per_rank(worker) * self.samples();
        let wanted = worker.workflow.capacity().unwrap_or(of_step.max(sampler.appetite()));
        let own = News { whole, room: wanted as isize - flight.unfinished_episodes() as isize };

        let mut rooms = Vec::new();
        for News { whole, room } in worker.team.gather("the groups that are whole", own)? {
            for (number, group) in whole {
                let status =
                    if survives(self.settings, &group, step) { Status::Useful } else { Status::Flat };
                self.ledger.finish(number, status);
                self.unreviewed.insert(number, group.clone());
                self.whole.insert(number, group);
            }
            rooms.push(room);
        }
        Ok(rooms)
    }

    /// Each goes to the rank with the most room.
    fn begin_groups(
        &mut self,
        worker: &mut RolloutWorker,
        flight: &mut Flight,
        data: &mut Data,
        mut rooms: Vec<isize>,
        steps_taken: usize,
    ) {
        self.draw_ahead(data.order);
        while let Some(rank) =
            (0..rooms.len()).rev().max_by_key(|&rank| rooms[rank]).filter(|&rank| rooms[rank] > 0)
            && let Some((number, ticket)) = self.ledger.begin(steps_taken)
        {
            rooms[rank] -= self.samples() as isize;
            if rank == worker.team.ranks.own {
                // A task's random draws are those of the step that would have had it, had each waited for its own.
                let round = Round::training(self.settings, data.train, ticket.draw + 1);
                self.own_numbers
                    .insert(flight.begin(worker, &data.train.all[ticket.task], Rc::new(round)), number);
            }
            self.draw_ahead(data.order);
        }
    }

    fn draw_ahead(&mut self, order: &mut Order) {
        if self.ledger.needs_tickets() {
            let draw = order.drawn();
            self.ledger.add(order.draw().iter().map(|&task| Ticket { draw, task }));
        }
    }

    /// Until the next meeting is due. One rank has nobody to wait for, and so meets after every pass.
    fn work(&self, worker: &mut RolloutWorker, flight: &mut Flight, sampler: &mut Sampler) -> Result<()> {
        let began = Instant::now();
        loop {
            flight.advance(worker, sampler)?;
            let is_playing = flight.unfinished_episodes() > 0;
            worker.judge.rewards.release_held(if is_playing { self.groups_per_rank(worker) } else { 1 });
            if worker.team.count() == 1 || !is_playing || began.elapsed() >= BETWEEN_MEETINGS {
                return Ok(());
            }
        }
    }

    /// Holds the trainer against a sampler that has paused, while the weights are still the same, and keeps its routes.
    fn end_sampling(
        &mut self,
        worker: &RolloutWorker,
        engine: &mut Engine,
        specimen: Option<Specimen>,
        version: usize,
    ) -> Result<()> {
        let sequence = specimen.as_ref().map(|Specimen { context, ids, logprobs }| Sequence {
            tokens: TokenRow { prompt: context, completion: ids },
            sampler_logp: logprobs,
            group: 0,
        });
        let probe =
            Probe::of_own(engine, sequence, self.settings.rollout.temperature)?.of_all(&worker.team)?;
        if probe.tokens > 0 {
            self.probe = probe;
        }
        self.routes.retain(|sampled| version - sampled.version <= self.settings.sync.max_staleness);
        self.routes.push_back(SampledRoutes { version, routes: engine.replace_routes(Routes::default()) });
        Ok(())
    }

    fn batch_of(&mut self, worker: &mut RolloutWorker, choice: &Choice, round: &Round) -> Result<Batch> {
        let numbers = choice.useful.iter().chain(&choice.flat);
        let mut groups = Vec::from_iter(numbers.filter_map(|number| self.whole.remove(number)));
        worker.pass_on_warnings()?;
        worker.judge.look_for_success(&groups);
        self.review(worker, round)?;
        let accuracy = mean(credits_of(worker, &groups)?);
        let flat = groups.split_off(choice.useful.len());
        Ok(Batch { groups, flat, accuracy, ..Batch::default() })
    }

    /// In the order that the groups began, a step's worth at a time. Failures are the first to end, so in that order
    /// a few would look like the rule.
    fn review(&mut self, worker: &mut RolloutWorker, round: &Round) -> Result<()> {
        let lot = self.settings.rows_per_draw();
        loop {
            let next = self.reviewed..self.reviewed + lot;
            let is_last_lot = !self.unreviewed.is_empty() && self.ledger.has_all_whole();
            if !is_last_lot && self.unreviewed.range(next.clone()).count() < lot {
                return Ok(());
            }
            let groups = Vec::from_iter(next.map_while(|number| self.unreviewed.remove(&number)));
            self.reviewed += groups.len();
            worker.review(&groups, round)?;
        }
    }

    fn tasks_done(&self, order: &Order) -> usize {
        order.rows_drawn() - self.outstanding().len()
    }

    fn groups_per_rank(&self, worker: &RolloutWorker) -> usize {
        self.settings.rows_per_draw().div_ceil(worker.team.count())
    }

    fn samples(&self) -> usize {
        self.settings.algorithm.rollouts_per_prompt(self.settings.rollout.group_size)
    }
}
