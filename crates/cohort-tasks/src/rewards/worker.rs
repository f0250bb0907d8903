//! One reward: which of its threads judges which batch, and the record of its failures.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::external::External;
use super::lane::{AtOnce, Judge, Judgement, Lane, Lost, guarded};
use super::spec::{Batching, Native, RewardSpec, Scorer};
use super::{RewardOptions, ScoringRequest};
use crate::child::Attempt;
use crate::episode::{Episode, Outcome, Part, Task};
use crate::error::{Error, Result, listing, printable};

/// A reward keeps failing when it scores nothing in this many collections in a row.
const FAILED_COLLECTIONS: usize = 3;
/// Messages that quote a completion never repeat, so their number is capped.
const MOST_WARNINGS: usize = 10;

pub(super) struct Worker {
    pub name: String,
    pub spec: RewardSpec,
    lanes: Vec<Lane>,
    /// By position, what a reward that takes a whole step has yet to get.
    held: BTreeMap<usize, Arc<ScoringRequest>>,
    /// In the order that the lanes got them.
    handed_out: Vec<Handout>,
    failures: Failures,
}

struct Handout {
    position: usize,
    lane: usize,
    /// The task of each row, by `Task::index`.
    tasks: Vec<usize>,
}

#[derive(Default)]
struct Failures {
    collections_in_a_row: usize,
    last: String,
    told: HashSet<String>,
    untold: Vec<String>,
}

impl Worker {
    pub fn start(name: String, spec: RewardSpec, options: &RewardOptions) -> Result<Self> {
        let lanes = start_lanes(&spec, options)
            .map_err(|cause| Error::input(format!("cannot start the reward `{name}`: {cause}")))?;
        Ok(Self {
            name,
            spec,
            lanes,
            held: BTreeMap::new(),
            handed_out: Vec::new(),
            failures: Failures::default(),
        })
    }

    pub fn submit(&mut self, position: usize, batch: Arc<ScoringRequest>) {
        match self.spec.batching {
            Batching::Group => self.hand_out(position, batch),
            Batching::Step => drop(self.held.insert(position, batch)),
        }
    }

    /// Nothing more is to come in this collection.
    pub fn conclude(&mut self) {
        let held = mem::take(&mut self.held);
        if let Some((&position, first)) = held.first_key_value() {
            let groups = held.values().flat_map(|batch| batch.groups.clone()).collect();
            self.hand_out(position, Arc::new(ScoringRequest { groups, ..**first }));
        }
        self.lanes.iter_mut().for_each(Lane::conclude);
    }

    /// Receives every batch that was concluded; false if `stop` came first.
    pub fn wait(&mut self, stop: impl Fn() -> bool) -> Result<bool> {
        let lost = |Lost| Error::failure(format!("the reward `{}` stopped unexpectedly", self.name));
        for lane in &mut self.lanes {
            if !lane.wait(&stop).map_err(lost)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Ends a collection that was waited for: one part for each row, by the positions of their batches.
    pub fn take_parts(&mut self) -> Vec<Part> {
        let mut batches = BTreeMap::new();
        for Handout { position, lane, tasks } in self.handed_out.drain(..) {
            let judgements = self.lanes[lane].take(tasks.len());
            batches.insert(position, tasks.into_iter().zip(judgements));
        }
        let rows = Vec::from_iter(batches.into_values().flatten());
        self.failures.record(&self.name, &rows);
        rows.into_iter().map(|(_, judgement)| judgement.unwrap_or(Outcome::Failed.into())).collect()
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        mem::take(&mut self.failures.untold)
    }

    /// `parts` are this reward's in one collection.
    pub fn review<'a>(&mut self, parts: impl Iterator<Item = &'a Part>) -> Result<()> {
        match parts.map(|part| part.outcome == Outcome::Failed).min() {
            Some(true) => self.failures.collections_in_a_row += 1,
            Some(false) => self.failures.collections_in_a_row = 0,
            None => {}
        }
        let Failures { collections_in_a_row, last, .. } = &self.failures;
        if *collections_in_a_row >= FAILED_COLLECTIONS {
            return Err(Error::failure(format!("the reward `{}` keeps failing: {last}", self.name)));
        }
        Ok(())
    }

    /// The lane goes by position and not by which is free, so that a process gets the same groups in every run.
    fn hand_out(&mut self, position: usize, batch: Arc<ScoringRequest>) {
        let lane = position % self.lanes.len();
        let tasks = batch.rows().map(|(task, _)| task.index).collect();
        self.handed_out.push(Handout { position, lane, tasks });
        self.lanes[lane].submit(batch);
    }
}

fn start_lanes(spec: &RewardSpec, options: &RewardOptions) -> Attempt<Vec<Lane>> {
    let closing = Arc::new(AtomicBool::new(false));
    let judges: Vec<Box<dyn Judge>> = match spec.scorer.clone() {
        Scorer::Builtin(builtin) => {
            vec![Box::new(AtOnce(move |batch: &ScoringRequest| builtin.judge_batch(batch)))]
        }
        Scorer::Native(function) => vec![Box::new(AtOnce(move |batch: &ScoringRequest| {
            batch.rows().map(|(task, episode)| guarded(|| ask_native(&function, task, episode))).collect()
        }))],
        Scorer::External(own) => {
            let workers = if spec.batching == Batching::Step { 1 } else { options.workers };
            External::start(&own, &RewardOptions { workers, ..options.clone() }, &closing)?
        }
    };
    judges.into_iter().map(|judge| Lane::start(judge, Arc::clone(&closing))).collect()
}

fn ask_native(function: &Native, task: &Task, episode: &Episode) -> Judgement {
    match function.0(task, episode.completion().0) {
        Some(value) if !value.is_finite() => Err(format!("it returned {value}")),
        value => Ok(value.map_or(Outcome::NoOpinion, Outcome::Value).into()),
    }
}

impl Failures {
    /// `rows` has each judgement with its task.
    fn record(&mut self, reward: &str, rows: &[(usize, Judgement)]) {
        for cause in rows.iter().filter_map(|(_, judgement)| judgement.as_ref().err()) {
            if self.told.len() < MOST_WARNINGS && self.told.insert(cause.clone()) {
                let affected: BTreeSet<_> = rows
                    .iter()
                    .filter(|(_, judgement)| judgement.as_ref().err() == Some(cause))
                    .map(|(task, _)| task)
                    .collect();
                let warning = format!(
                    "the reward `{reward}` failed, and its rows are unscored: {cause}\nIt was judging {} {}.",
                    if affected.len() == 1 { "task" } else { "the tasks" },
                    listing(&affected)
                );
                self.untold.push(printable(&warning));
            }
            self.last.clone_from(cause);
        }
    }
}
