//! One reward: which of its threads judges which batch, and the record of its failures.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::external::External;
use super::lane::{AtOnce, Judge, Judged, Judgement, Lane, Lost, guarded};
use super::spec::{Batching, Native, RewardSpec, Scorer};
use super::{RewardOptions, ScoringRequest};
use crate::child::{Attempt, POLL};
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
    /// The batches in each request that a lane has, by that request's position.
    handed_out: BTreeMap<usize, Vec<Arc<ScoringRequest>>>,
    /// By position: each row's task, by `Task::index`, with its judgement.
    judged: BTreeMap<usize, Vec<(usize, Judgement)>>,
    failures: Failures,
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
            handed_out: BTreeMap::new(),
            judged: BTreeMap::new(),
            failures: Failures::default(),
        })
    }

    pub fn submit(&mut self, batch: Arc<ScoringRequest>) {
        match self.spec.batching {
            Batching::Group => self.hand_out(Arc::clone(&batch), vec![batch]),
            Batching::Step => drop(self.held.insert(batch.position, batch)),
        }
    }

    pub fn held_batches(&self) -> usize {
        self.held.len()
    }

    /// Has all that is held judged in one call.
    pub fn release_held(&mut self) {
        let held = Vec::from_iter(mem::take(&mut self.held).into_values());
        if let Some(first) = held.first() {
            let groups = held.iter().flat_map(|batch| batch.groups.clone()).collect();
            self.hand_out(Arc::new(ScoringRequest { groups, ..**first }), held);
        }
    }

    /// Takes in what the lanes are done with, and waits for nothing.
    pub fn receive_ready(&mut self) -> Result<()> {
        for lane in 0..self.lanes.len() {
            while self.receive(lane, Duration::ZERO)? {}
        }
        Ok(())
    }

    /// Receives every batch that was handed out; false if `stop` came first.
    pub fn wait(&mut self, stop: impl Fn() -> bool) -> Result<bool> {
        while let Some(lane) = self.lanes.iter().position(Lane::is_busy) {
            if !self.receive(lane, POLL)? && stop() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn has_judged(&self, position: usize) -> bool {
        self.judged.contains_key(&position)
    }

    /// One part for each row of the batches at these `positions`, which it has judged.
    pub fn take_parts(&mut self, positions: &[usize]) -> Vec<Part> {
        let rows =
            Vec::from_iter(positions.iter().filter_map(|position| self.judged.remove(position)).flatten());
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
    fn hand_out(&mut self, request: Arc<ScoringRequest>, batches: Vec<Arc<ScoringRequest>>) {
        let lane = request.position % self.lanes.len();
        self.handed_out.insert(request.position, batches);
        self.lanes[lane].submit(request);
    }

    /// Says whether the lane had a request to give back.
    fn receive(&mut self, lane: usize, patience: Duration) -> Result<bool> {
        let lost = |Lost| Error::failure(format!("the reward `{}` stopped unexpectedly", self.name));
        let Some(Judged { position, judgements }) = self.lanes[lane].receive(patience).map_err(lost)? else {
            return Ok(false);
        };
        let mut judgements = judgements.into_iter();
        for batch in self.handed_out.remove(&position).unwrap_or_default() {
            let tasks = batch.rows().map(|(task, _)| task.index);
            self.judged.insert(batch.position, tasks.zip(judgements.by_ref()).collect());
        }
        Ok(true)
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
