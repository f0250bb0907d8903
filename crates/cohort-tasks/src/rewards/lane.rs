//! A thread that judges batches for one reward.

use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::JoinHandle;

use super::ScoringRequest;
use crate::child::{Attempt, POLL, spawn_thread};
use crate::episode::Part;

/// A reward's view of one row, or why it has none.
pub(super) type Judgement = Result<Part, String>;

/// A reward at work. A collection is the batches between two calls of `Rewards::collect`.
pub(super) trait Judge: Send {
    /// Adds a place for each row of `batch`, which is final once `advance` has nothing left to do.
    fn accept(&mut self, batch: Arc<ScoringRequest>, collection: &mut Vec<Judgement>);

    /// Does a piece of the work that is left. False if there was none.
    fn advance(&mut self, _collection: &mut [Judgement]) -> bool {
        false
    }
}

/// A reward in this process, which judges a batch at once.
pub(super) struct AtOnce<F>(pub F);

impl<F: Fn(&ScoringRequest) -> Vec<Judgement> + Send> Judge for AtOnce<F> {
    fn accept(&mut self, batch: Arc<ScoringRequest>, collection: &mut Vec<Judgement>) {
        collection.extend(self.0(&batch));
    }
}

/// So that a panic costs only its own row.
pub(super) fn guarded(judge: impl FnOnce() -> Judgement) -> Judgement {
    catch_unwind(AssertUnwindSafe(judge)).unwrap_or_else(|_| Err("it panicked".to_owned()))
}

enum Order {
    Judge(Arc<ScoringRequest>),
    /// Finish, and send back the judgements so far.
    Conclude,
}

pub(super) struct Lane {
    running: Option<(Sender<Order>, JoinHandle<()>)>,
    closing: Arc<AtomicBool>,
    results: Receiver<Vec<Judgement>>,
    /// The orders to conclude that have had no answer yet.
    outstanding: usize,
    received: VecDeque<Judgement>,
}

/// The thread has gone, with work undone.
pub(super) struct Lost;

impl Lane {
    /// Dropping it sets `closing`, at which `judge` must give up whatever it waits for.
    pub fn start(mut judge: Box<dyn Judge>, closing: Arc<AtomicBool>) -> Attempt<Self> {
        let (orders, inbox) = mpsc::channel();
        let (outbox, results) = mpsc::channel();
        let is_closing = Arc::clone(&closing);
        let work = move || {
            let is_open = || !is_closing.load(Ordering::Relaxed);
            let mut collection = Vec::new();
            while is_open() {
                let order = match inbox.try_recv() {
                    Err(TryRecvError::Empty) if judge.advance(&mut collection) => continue,
                    order => order.or_else(|_| inbox.recv()),
                };
                match order {
                    Ok(Order::Judge(batch)) => judge.accept(batch, &mut collection),
                    Ok(Order::Conclude) => {
                        while is_open() && judge.advance(&mut collection) {}
                        outbox.send(mem::take(&mut collection)).ok();
                    }
                    Err(_) => break,
                }
            }
        };
        let running = Some((orders, spawn_thread("reward", work)?));
        Ok(Self { running, closing, results, outstanding: 0, received: VecDeque::new() })
    }

    pub fn submit(&self, batch: Arc<ScoringRequest>) {
        self.order(Order::Judge(batch));
    }

    /// Asks for the judgements of all that was submitted.
    pub fn conclude(&mut self) {
        self.order(Order::Conclude);
        self.outstanding += 1;
    }

    /// Receives what `conclude` asked for; false if `stop` came first.
    pub fn wait(&mut self, stop: impl Fn() -> bool) -> Result<bool, Lost> {
        while self.outstanding > 0 {
            match self.results.recv_timeout(POLL) {
                Ok(judgements) => {
                    self.outstanding -= 1;
                    self.received.extend(judgements);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(Lost),
            }
            if self.outstanding > 0 && stop() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The judgements of the next `rows` that were submitted and waited for.
    pub fn take(&mut self, rows: usize) -> Vec<Judgement> {
        self.received.drain(..rows).collect()
    }

    fn order(&self, order: Order) {
        if let Some((orders, _)) = &self.running {
            // If the thread is gone, `wait` says so.
            orders.send(order).ok();
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        if let Some((orders, thread)) = self.running.take() {
            drop(orders);
            thread.join().ok();
        }
    }
}
