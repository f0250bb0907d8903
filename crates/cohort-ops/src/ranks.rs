//! The ranks that train one model together, and how a failure on one reaches them all.

use std::sync::{Arc, Barrier, Mutex};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::{Error, Result};

/// What connects the ranks' hosts. All ranks make the same calls in the same order.
///
/// An array is `count` shards of one length, and rank `i` owns shard `i`.
pub trait Collective: Send + Sync {
    /// Every rank's message, by rank.
    fn exchange(&self, message: &[u8]) -> Vec<Vec<u8>>;
    /// Leaves the sum over all ranks in each rank's own shard, and anything in its others.
    fn reduce_scatter(&self, array: &mut [f32]);
    /// Gives every rank each shard as its owner has it.
    fn all_gather(&self, array: &mut [f32]);
    /// Ends every rank at once, when the others may be waiting where no message reaches them.
    fn abort(&self) -> !;
}

/// A message ends with one of these, or with the exit status of a failure.
const WORKING: u8 = 0;
const DONE: u8 = u8::MAX;

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// `None` when every rank failed alike.
    pub rank: Option<usize>,
    /// The exit status that it calls for, which is not 0.
    pub status: u8,
    pub message: String,
}

/// One rank's place among all.
///
/// A rank that fails leaves its work and calls [`Ranks::settle`]. That meets whichever [`Ranks::gather`] the others
/// come to next, which fails for them. So every other collective follows a `gather` directly, and none can hang.
#[derive(Clone)]
pub struct Ranks {
    pub own: usize,
    pub count: usize,
    pub link: Arc<dyn Collective>,
    /// One that all ranks know of, and have yet to settle.
    failure: Arc<Mutex<Option<Failure>>>,
}

impl Ranks {
    pub fn new(own: usize, count: usize, link: impl Collective + 'static) -> Self {
        Self { own, count, link: Arc::new(link), failure: Arc::default() }
    }

    pub fn alone() -> Self {
        Self::of_threads(1).remove(0)
    }

    /// For that many threads of this process.
    pub fn of_threads(count: usize) -> Vec<Self> {
        let shared = Arc::new((Mutex::new(vec![Vec::new(); count]), Barrier::new(count)));
        (0..count).map(|own| Self::new(own, count, Mailbox { own, shared: Arc::clone(&shared) })).collect()
    }

    /// The leader writes the files and speaks to the user.
    pub fn is_leader(&self) -> bool {
        self.own == 0
    }

    /// Every rank's message, by rank.
    pub fn gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.exchange(WORKING, message).ok_or(Error::Elsewhere)
    }

    /// Ends a stretch of work on all ranks, and gives each the same verdict: the lowest rank's failure, if any.
    pub fn settle(&self, own: Option<(u8, String)>) -> Option<Failure> {
        let (status, message) = own.unwrap_or((DONE, String::new()));
        self.exchange(status, message.as_bytes());
        self.failure.lock().expect("no holder panics").take()
    }

    /// For a failure inside a collective. It is printed here, as nothing runs afterwards.
    pub fn abort(&self, error: Error) -> ! {
        eprintln!("error: on rank {}: {error}", self.own);
        self.link.abort()
    }

    /// `None` once a rank has failed.
    fn exchange(&self, status: u8, message: &[u8]) -> Option<Vec<Vec<u8>>> {
        let mut failure = self.failure.lock().expect("no holder panics");
        if failure.is_some() {
            return None;
        }
        let mut all = self.link.exchange(&[message, &[status]].concat());
        let is_unanimous = all.iter().all(|other| *other == all[0]);
        let statuses: Vec<u8> = all.iter_mut().filter_map(Vec::pop).collect();
        if let Some(rank) = statuses.iter().position(|status| ![WORKING, DONE].contains(status)) {
            let message = String::from_utf8_lossy(&all[rank]).into();
            *failure =
                Some(Failure { rank: (!is_unanimous).then_some(rank), status: statuses[rank], message });
        } else if statuses.iter().any(|&other| other != status) {
            let message =
                "some ranks have finished while others work on; start them all with the same command".into();
            *failure = Some(Failure { rank: None, status: 2, message });
        }
        failure.is_none().then_some(all)
    }
}

/// Threads need no transport: each leaves its message where the others look.
struct Mailbox {
    own: usize,
    shared: Arc<(Mutex<Vec<Vec<u8>>>, Barrier)>,
}

impl Collective for Mailbox {
    fn exchange(&self, message: &[u8]) -> Vec<Vec<u8>> {
        let (messages, barrier) = &*self.shared;
        messages.lock().expect("no holder panics")[self.own] = message.to_vec();
        barrier.wait();
        let all = messages.lock().expect("no holder panics").clone();
        barrier.wait();
        all
    }

    fn reduce_scatter(&self, array: &mut [f32]) {
        let arrays = self.exchange(cast_slice(array));
        array.fill(0.0);
        for terms in arrays {
            array
                .iter_mut()
                .zip(terms.as_chunks().0)
                .for_each(|(sum, &term)| *sum += f32::from_ne_bytes(term));
        }
    }

    fn all_gather(&self, array: &mut [f32]) {
        let len = array.len() / self.shared.0.lock().expect("no holder panics").len();
        let shards = self.exchange(cast_slice(&array[self.own * len..][..len]));
        cast_slice_mut(array).copy_from_slice(&shards.concat());
    }

    fn abort(&self) -> ! {
        std::process::exit(1)
    }
}
