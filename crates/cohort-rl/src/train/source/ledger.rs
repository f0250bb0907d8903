//! The tasks that have been drawn and not yet learnt from, where rollouts outlast their step. It decides which may
//! begin, and which make up a step. Every rank keeps the same ledger.
//!
//! It holds to one invariant: if the groups were learnt from in the order that they began, none would be too stale. So
//! there always is a way on that drops no group. A step never mixes two epochs, which might both have the same task.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

/// A task, as one draw of the data has it. Stored runs depend on these names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub draw: usize,
    /// Its position among the training tasks.
    pub task: usize,
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub groups_per_step: usize,
    /// With those that dynamic sampling throws away.
    pub most_groups_per_step: usize,
    pub most_staleness: usize,
    pub draws_per_epoch: usize,
    /// The run ends before this draw, or with this step.
    pub draws: usize,
    pub steps: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Unfinished,
    Useful,
    /// Dynamic sampling finds nothing to learn in it.
    Flat,
}

struct Entry {
    ticket: Ticket,
    /// The steps that had been taken when it began.
    version: usize,
    status: Status,
}

pub struct Ledger {
    rules: Rules,
    /// By their numbers, which count in the order that they began.
    begun: BTreeMap<usize, Entry>,
    numbers_given: usize,
    unbegun: VecDeque<Ticket>,
}

/// The numbers of a step's groups.
#[derive(Debug, PartialEq)]
pub struct Choice {
    pub useful: Vec<usize>,
    pub flat: Vec<usize>,
}

impl Ledger {
    pub fn new(rules: Rules) -> Self {
        Self { rules, begun: BTreeMap::new(), numbers_given: 0, unbegun: VecDeque::new() }
    }

    /// The caller adds a draw whenever this holds. Then the ledger knows whether an epoch has more tasks to come.
    pub fn needs_tickets(&self) -> bool {
        self.unbegun.is_empty()
    }

    pub fn add(&mut self, tickets: impl IntoIterator<Item = Ticket>) {
        self.unbegun.extend(tickets);
    }

    /// In the order that they were drawn.
    pub fn outstanding(&self) -> Vec<Ticket> {
        self.begun.values().map(|entry| entry.ticket).chain(self.unbegun.iter().copied()).collect()
    }

    /// Numbers the next ticket, if a group that begins after `version` steps is sure of a step in time.
    pub fn begin(&mut self, version: usize) -> Option<(usize, Ticket)> {
        let Rules { groups_per_step, most_groups_per_step, most_staleness, steps, .. } = self.rules;
        let entry = Entry { ticket: self.next_ticket()?, version, status: Status::Unfinished };
        let steps_needed = self.schedule(self.begun.values().chain([&entry])).len();
        let has_room = self.begun.len() < most_groups_per_step + most_staleness * groups_per_step;
        if !has_room || steps_needed > (most_staleness + 1).min(steps.saturating_sub(version)) {
            return None;
        }
        let number = self.numbers_given;
        self.numbers_given += 1;
        self.begun.insert(number, entry);
        Some((number, self.unbegun.pop_front()?))
    }

    pub fn finish(&mut self, number: usize, status: Status) {
        self.begun.get_mut(&number).expect("only what has begun can finish").status = status;
    }

    pub fn has_all_whole(&self) -> bool {
        self.begun.values().all(|entry| entry.status != Status::Unfinished)
    }

    /// Takes out the groups of the step after `version` others, if there are enough, and no other is due.
    pub fn take_step(&mut self, version: usize) -> Option<Choice> {
        let Rules { groups_per_step, most_groups_per_step, most_staleness, .. } = self.rules;
        let epoch = self.epoch_of(self.begun.values().next()?.ticket);
        let with_status = |status| {
            let of_epoch = self.begun.iter().take_while(|(_, entry)| self.epoch_of(entry.ticket) == epoch);
            Vec::from_iter(of_epoch.filter(|(_, entry)| entry.status == status).map(|(&number, _)| number))
        };
        let mut useful = with_status(Status::Useful);
        let mut flat = with_status(Status::Flat);
        let is_last_of_epoch = useful.len() <= groups_per_step
            && with_status(Status::Unfinished).is_empty()
            && self.next_ticket().is_none_or(|next| self.epoch_of(next) > epoch);
        if !is_last_of_epoch {
            useful.truncate(groups_per_step);
            flat.truncate(most_groups_per_step - useful.len());
            if useful.len() < groups_per_step && useful.len() + flat.len() < most_groups_per_step {
                return None;
            }
        }

        let is_taken = |number: &usize| useful.binary_search(number).or(flat.binary_search(number)).is_ok();
        let left = self.begun.iter().filter(|(number, _)| !is_taken(number)).map(|(_, entry)| entry);
        let mut later_steps = (version + 1..).zip(self.schedule(left));
        if later_steps.any(|(then, oldest)| oldest.is_some_and(|oldest| then - oldest > most_staleness)) {
            return None;
        }
        self.begun.retain(|number, _| !is_taken(number));
        Some(Choice { useful, flat })
    }

    /// The steps that would learn from these entries in their order: for each, the version of its oldest group.
    fn schedule<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> Vec<Option<usize>> {
        let entries = Vec::from_iter(entries);
        let mut steps = Vec::new();
        for of_epoch in entries.chunk_by(|a, b| self.epoch_of(a.ticket) == self.epoch_of(b.ticket)) {
            let to_learn = of_epoch.iter().filter(|entry| entry.status != Status::Flat);
            let mut oldest = to_learn.step_by(self.rules.groups_per_step).map(|entry| entry.version);
            // Flat groups alone still take a step.
            steps.push(oldest.next());
            steps.extend(oldest.map(Some));
        }
        steps
    }

    fn next_ticket(&self) -> Option<Ticket> {
        self.unbegun.front().copied().filter(|ticket| ticket.draw < self.rules.draws)
    }

    fn epoch_of(&self, ticket: Ticket) -> usize {
        ticket.draw / self.rules.draws_per_epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(rules: Rules, tasks: usize, draw: usize) -> impl Iterator<Item = Ticket> {
        let first = draw % rules.draws_per_epoch * rules.groups_per_step;
        (first..tasks.min(first + rules.groups_per_step)).map(move |task| Ticket { draw, task })
    }

    #[test]
    fn a_slow_group_is_passed_until_it_is_due_and_then_waited_for() {
        let rules = Rules {
            groups_per_step: 2,
            most_groups_per_step: 2,
            most_staleness: 2,
            draws_per_epoch: 10,
            draws: 10,
            steps: usize::MAX,
        };
        let mut ledger = Ledger::new(rules);
        (0..10).for_each(|number| ledger.add(draw(rules, 20, number)));
        let begin_and_finish_all_but_first = |ledger: &mut Ledger, version| {
            while let Some((number, _)) = ledger.begin(version) {
                ledger.finish(number, if number == 0 { Status::Unfinished } else { Status::Useful });
            }
            ledger.take_step(version).map(|choice| choice.useful)
        };
        assert_eq!(begin_and_finish_all_but_first(&mut ledger, 0), Some(vec![1, 2]));
        assert_eq!(begin_and_finish_all_but_first(&mut ledger, 1), Some(vec![3, 4]));
        assert_eq!(begin_and_finish_all_but_first(&mut ledger, 2), None);
        ledger.finish(0, Status::Useful);
        assert_eq!(begin_and_finish_all_but_first(&mut ledger, 2), Some(vec![0, 5]));
    }

    #[test]
    fn in_whatever_order_groups_finish_each_task_has_one_step_an_epoch_and_none_is_too_stale() {
        for seed in 0..3000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let tasks = random.usize(1..30);
            let groups_per_step = random.usize(1..6);
            let flat_share = [0.0, 0.3, 0.95][random.usize(0..3)];
            let draws_per_epoch = tasks.div_ceil(groups_per_step);
            let rules = Rules {
                groups_per_step,
                most_groups_per_step: groups_per_step * random.usize(1..4),
                most_staleness: random.usize(1..5),
                draws_per_epoch,
                draws: 3 * draws_per_epoch,
                steps: usize::MAX,
            };
            let mut ledger = Ledger::new(rules);
            (0..rules.draws).for_each(|number| ledger.add(draw(rules, tasks, number)));

            let mut begun = Vec::new();
            let mut unfinished = Vec::new();
            let mut taken = Vec::new();
            let mut version = 0;
            while !ledger.outstanding().is_empty() {
                if let Some(Choice { useful, flat }) = ledger.take_step(version) {
                    let is_fresh = |&number: &usize| version - begun[number] <= rules.most_staleness;
                    assert!(useful.iter().all(is_fresh) && useful.len() <= groups_per_step, "seed {seed}");
                    // Groups begin in the order of their tickets, so a number tells the epoch.
                    let epoch = taken.len() / tasks;
                    assert!(useful.iter().chain(&flat).all(|number| number / tasks == epoch), "seed {seed}");
                    taken.extend(useful.into_iter().chain(flat));
                    version += 1;
                } else if let Some((number, _)) =
                    (unfinished.is_empty() || random.bool()).then(|| ledger.begin(version)).flatten()
                {
                    begun.push(version);
                    unfinished.push(number);
                } else {
                    assert!(!unfinished.is_empty(), "seed {seed} is stuck");
                    // The oldest are the slowest, which is the hardest case.
                    let place = random.usize(..unfinished.len()).max(random.usize(..unfinished.len()));
                    let status = if random.f64() < flat_share { Status::Flat } else { Status::Useful };
                    ledger.finish(unfinished.remove(place), status);
                }
            }
            taken.sort_unstable();
            assert_eq!(taken, Vec::from_iter(0..3 * tasks), "seed {seed}");
            assert!(flat_share > 0.0 || version == rules.draws, "seed {seed}");
        }
    }
}
