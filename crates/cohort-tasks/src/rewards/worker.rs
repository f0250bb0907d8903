//! One reward's thread, and the record of its failures.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;

use super::external::External;
use super::spec::{RewardSpec, Scorer};
use super::{RewardOptions, ScoringRequest};
use crate::child::{POLL, spawn_thread};
use crate::episode::{Episode, Outcome, Part, Task};
use crate::error::{Error, Result, listing, printable};

/// A reward keeps failing when it scores nothing in this many collections in a row.
const FAILED_COLLECTIONS: usize = 3;
/// Messages that quote a completion never repeat, so their number is capped.
const MOST_WARNINGS: usize = 10;

/// A reward's view of one row, or why it has none.
pub(super) type Judgement = std::result::Result<Part, String>;

/// A reward at work, on its own thread. A collection is the batches between two calls of `Rewards::collect`.
pub(super) trait Judge: Send {
    /// Adds a judgement of each row of `batch`.
    fn judge(&mut self, batch: &ScoringRequest, collection: &mut Vec<Judgement>);

    /// The last chance to take judgements back.
    fn conclude(&mut self, _collection: &mut [Judgement]) {}
}

/// A reward in this process, which looks at one row at a time.
struct RowByRow<F>(F);

impl<F: Fn(&Task, &Episode) -> Judgement + Send> Judge for RowByRow<F> {
    fn judge(&mut self, batch: &ScoringRequest, collection: &mut Vec<Judgement>) {
        collection.extend(batch.rows().map(|(task, episode)| {
            let judgement = catch_unwind(AssertUnwindSafe(|| self.0(task, episode)));
            judgement.unwrap_or_else(|_| Err("it panicked".to_owned()))
        }));
    }
}

enum Order {
    Judge(Arc<ScoringRequest>),
    /// Send back the judgements so far.
    Conclude,
}

pub(super) struct Worker {
    pub name: String,
    pub spec: RewardSpec,
    running: Option<(Sender<Order>, JoinHandle<()>)>,
    closing: Arc<AtomicBool>,
    results: Receiver<Vec<Judgement>>,
    /// The orders to conclude that have had no answer yet.
    outstanding: usize,
    /// The task of each row that has no judgement yet, by `Task::index`.
    awaited: VecDeque<usize>,
    parts: Vec<Part>,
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
        let closing = Arc::new(AtomicBool::new(false));
        let cannot_start = |cause| Error::input(format!("cannot start the reward `{name}`: {cause}"));
        let mut judge: Box<dyn Judge> =
            match spec.scorer.clone() {
                Scorer::Builtin(builtin) => {
                    Box::new(RowByRow(move |task: &Task, episode: &Episode| Ok(builtin.judge(task, episode))))
                }
                Scorer::Native(function) => Box::new(RowByRow(move |task: &Task, episode: &Episode| {
                    match function.0(task, episode.completion().0) {
                        Some(value) if !value.is_finite() => Err(format!("it returned {value}")),
                        value => Ok(value.map_or(Outcome::NoOpinion, Outcome::Value).into()),
                    }
                })),
                Scorer::External(program) => {
                    Box::new(External::start(program, options, Arc::clone(&closing)).map_err(cannot_start)?)
                }
            };
        let (orders, inbox) = mpsc::channel();
        let (outbox, results) = mpsc::channel();
        let is_closing = Arc::clone(&closing);
        let work = move || {
            let mut collection = Vec::new();
            for order in inbox.iter().take_while(|_| !is_closing.load(Ordering::Relaxed)) {
                match order {
                    Order::Judge(batch) => judge.judge(&batch, &mut collection),
                    Order::Conclude => {
                        judge.conclude(&mut collection);
                        outbox.send(mem::take(&mut collection)).ok();
                    }
                }
            }
        };
        let running = Some((orders, spawn_thread("reward", work).map_err(cannot_start)?));
        let failures = Failures::default();
        Ok(Self {
            name,
            spec,
            running,
            closing,
            results,
            outstanding: 0,
            awaited: VecDeque::new(),
            parts: Vec::new(),
            failures,
        })
    }

    pub fn submit(&mut self, batch: Arc<ScoringRequest>) {
        self.awaited.extend(batch.rows().map(|(task, _)| task.index));
        self.order(Order::Judge(batch));
    }

    /// Receives every batch submitted; false if `stop` came first.
    pub fn wait(&mut self, stop: impl Fn() -> bool) -> Result<bool> {
        self.order(Order::Conclude);
        self.outstanding += 1;
        while self.outstanding > 0 {
            match self.results.recv_timeout(POLL) {
                Ok(judgements) => {
                    self.outstanding -= 1;
                    self.record(judgements);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::failure(format!("the reward `{}` stopped unexpectedly", self.name)));
                }
            }
            if self.outstanding > 0 && stop() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Ends a collection: one part for each row received.
    pub fn take_parts(&mut self) -> Vec<Part> {
        mem::take(&mut self.parts)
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

    fn order(&self, order: Order) {
        if let Some((orders, _)) = &self.running {
            // If the thread is gone, `wait` says so.
            orders.send(order).ok();
        }
    }

    fn record(&mut self, judgements: Vec<Judgement>) {
        let failures = &mut self.failures;
        let tasks: Vec<usize> = self.awaited.drain(..judgements.len()).collect();
        for cause in judgements.iter().filter_map(|judgement| judgement.as_ref().err()) {
            if failures.told.len() < MOST_WARNINGS && failures.told.insert(cause.clone()) {
                let rows = tasks.iter().zip(&judgements);
                let affected: BTreeSet<_> = rows
                    .filter(|(_, judgement)| judgement.as_ref().err() == Some(cause))
                    .map(|(task, _)| task)
                    .collect();
                let warning = format!(
                    "the reward `{}` failed, and its rows are unscored: {cause}\nIt was judging {} {}.",
                    self.name,
                    if affected.len() == 1 { "task" } else { "the tasks" },
                    listing(&affected)
                );
                failures.untold.push(printable(&warning));
            }
            failures.last.clone_from(cause);
        }
        let parts = judgements.into_iter().map(|judgement| judgement.unwrap_or(Outcome::Failed.into()));
        self.parts.extend(parts);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        if let Some((orders, thread)) = self.running.take() {
            drop(orders);
            thread.join().ok();
        }
    }
}
