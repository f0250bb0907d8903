//! A thread that judges batches for one reward.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::ScoringRequest;
use crate::child::{Attempt, spawn_thread};
use crate::episode::Part;

/// A reward's view of one row, or why it has none.
pub(super) type Judgement = Result<Part, String>;

/// A batch that a reward is done with.
pub(super) struct Judged {
    pub position: usize,
    /// One for each of its rows.
    pub judgements: Vec<Judgement>,
}

/// A reward at work. Each batch that it accepts is added to `done` once, by one of these calls.
pub(super) trait Judge: Send {
    fn accept(&mut self, batch: Arc<ScoringRequest>, done: &mut Vec<Judged>);

    /// Does a piece of the work that is left. False if there was none.
    fn advance(&mut self, _done: &mut Vec<Judged>) -> bool {
        false
    }
}

/// A reward in this process, which judges a batch at once.
pub(super) struct AtOnce<F>(pub F);

impl<F: Fn(&ScoringRequest) -> Vec<Judgement> + Send> Judge for AtOnce<F> {
    fn accept(&mut self, batch: Arc<ScoringRequest>, done: &mut Vec<Judged>) {
        done.push(Judged { position: batch.position, judgements: self.0(&batch) });
    }
}

/// So that a panic costs only its own row.
pub(super) fn guarded(judge: impl FnOnce() -> Judgement) -> Judgement {
    catch_unwind(AssertUnwindSafe(judge)).unwrap_or_else(|_| Err("it panicked".to_owned()))
}

pub(super) struct Lane {
    running: Option<(Sender<Arc<ScoringRequest>>, JoinHandle<()>)>,
    closing: Arc<AtomicBool>,
    results: Receiver<Judged>,
    /// The batches that have not come back yet.
    outstanding: usize,
}

/// The thread has gone, with work undone.
pub(super) struct Lost;

impl Lane {
    /// Dropping it sets `closing`, at which `judge` must give up whatever it waits for.
    pub fn start(mut judge: Box<dyn Judge>, closing: Arc<AtomicBool>) -> Attempt<Self> {
        let (batches, inbox) = mpsc::channel();
        let (outbox, results) = mpsc::channel();
        let is_closing = Arc::clone(&closing);
        let work = move || {
            let mut done = Vec::new();
            while !is_closing.load(Ordering::Relaxed) {
                done.drain(..).for_each(|judged| drop(outbox.send(judged)));
                let batch = match inbox.try_recv() {
                    Err(TryRecvError::Empty) if judge.advance(&mut done) || !done.is_empty() => continue,
                    batch => batch.or_else(|_| inbox.recv()),
                };
                let Ok(batch) = batch else { break };
                judge.accept(batch, &mut done);
            }
        };
        let running = Some((batches, spawn_thread("reward", work)?));
        Ok(Self { running, closing, results, outstanding: 0 })
    }

    pub fn submit(&mut self, batch: Arc<ScoringRequest>) {
        self.outstanding += 1;
        if let Some((batches, _)) = &self.running {
            // If the thread is gone, `receive` says so.
            batches.send(batch).ok();
        }
    }

    pub fn is_busy(&self) -> bool {
        self.outstanding > 0
    }

    /// The next batch that it is done with, if there is one within `patience`.
    pub fn receive(&mut self, patience: Duration) -> Result<Option<Judged>, Lost> {
        if !self.is_busy() {
            return Ok(None);
        }
        match self.results.recv_timeout(patience) {
            Ok(judged) => {
                self.outstanding -= 1;
                Ok(Some(judged))
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Lost),
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        if let Some((batches, thread)) = self.running.take() {
            drop(batches);
            thread.join().ok();
        }
    }
}
