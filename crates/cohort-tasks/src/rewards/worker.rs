//! One reward's thread, and the record of its failures.

use std::collections::HashSet;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};

use super::external::External;
use super::spec::{RewardSpec, Scorer};
use super::{Batch, RewardOptions};
use crate::child::POLL;
use crate::episode::{Episode, Outcome, Part};
use crate::error::{Error, Result, printable};

/// A reward keeps failing when it scores nothing in this many collections in a row.
const FAILED_COLLECTIONS: usize = 3;
/// Messages that quote a completion never repeat, so their number is capped.
const MOST_WARNINGS: usize = 10;

/// A reward's view of one row, or why it has none.
pub(super) type Judgement = std::result::Result<Part, String>;
type Judge = Box<dyn FnMut(&Batch) -> Vec<Judgement> + Send>;

pub(super) struct Worker {
    pub name: String,
    pub spec: RewardSpec,
    running: Option<(Sender<Arc<Batch>>, JoinHandle<()>)>,
    closing: Arc<AtomicBool>,
    results: Receiver<Vec<Judgement>>,
    outstanding: usize,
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
        let mut judge: Judge = match spec.scorer.clone() {
            Scorer::Builtin(builtin) => Box::new(move |batch| {
                batch.rows().map(|(task, episode)| Ok(builtin.judge(task, episode))).collect()
            }),
            Scorer::Native(function) => Box::new(move |batch| {
                let judge = |(task, episode): (_, &Episode)| match catch_unwind(AssertUnwindSafe(|| {
                    function.0(task, episode.completion().0)
                })) {
                    Ok(Some(value)) if !value.is_finite() => Err(format!("it returned {value}")),
                    Ok(value) => Ok(value.map_or(Outcome::NoOpinion, Outcome::Value).into()),
                    Err(_) => Err("it panicked".to_owned()),
                };
                batch.rows().map(judge).collect()
            }),
            Scorer::External(program) => {
                let mut external = External::start(program, options.clone(), Arc::clone(&closing))
                    .map_err(|cause| Error::input(format!("cannot start the reward `{name}`: {cause}")))?;
                Box::new(move |batch| external.judge(batch))
            }
        };
        let (batches, inbox) = mpsc::channel::<Arc<Batch>>();
        let (outbox, results) = mpsc::channel();
        let is_closing = Arc::clone(&closing);
        let thread = thread::spawn(move || {
            for batch in inbox.iter().take_while(|_| !is_closing.load(Ordering::Relaxed)) {
                let judgements = judge(&batch);
                // Let go first, so that the collector gets the groups back without a copy.
                drop(batch);
                outbox.send(judgements).ok();
            }
        });
        let (running, failures) = (Some((batches, thread)), Failures::default());
        Ok(Self { name, spec, running, closing, results, outstanding: 0, parts: Vec::new(), failures })
    }

    pub fn submit(&mut self, batch: Arc<Batch>) {
        self.outstanding += 1;
        if let Some((batches, _)) = &self.running {
            // If the thread is gone, `wait` says so.
            batches.send(batch).ok();
        }
    }

    /// Receives every batch submitted; false if `stop` came first.
    pub fn wait(&mut self, stop: impl Fn() -> bool) -> Result<bool> {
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

    fn record(&mut self, judgements: Vec<Judgement>) {
        let failures = &mut self.failures;
        for judgement in judgements {
            self.parts.push(judgement.unwrap_or_else(|cause| {
                if failures.told.len() < MOST_WARNINGS && failures.told.insert(cause.clone()) {
                    let warning =
                        format!("the reward `{}` failed, and its rows are unscored: {cause}", self.name);
                    failures.untold.push(printable(&warning));
                }
                failures.last = cause;
                Outcome::Failed.into()
            }));
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        if let Some((batches, thread)) = self.running.take() {
            drop(batches);
            thread.join().ok();
        }
    }
}
