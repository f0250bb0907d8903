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

/// A rank's status is one of these, or the exit status of a failure.
const WORKING: u8 = 0;
const DONE: u8 = u8::MAX;
/// The name of the exchange that [`Ranks::settle`] makes.
const ENDING: &str = "the end of their work";

/// What one rank brings to an exchange. It travels as its status, the length of its name, its name and its content.
#[derive(PartialEq)]
struct Message<'a> {
    status: u8,
    name: &'a [u8],
    content: &'a [u8],
}

impl<'a> Message<'a> {
    fn to_bytes(&self) -> Vec<u8> {
        let name_len = u8::try_from(self.name.len()).expect("names are short");
        [&[self.status, name_len], self.name, self.content].concat()
    }

    fn from_bytes(bytes: &'a [u8]) -> Self {
        let [status, name_len, rest @ ..] = bytes else {
            return Self { status: WORKING, name: &[], content: &[] };
        };
        // A rank of another version may send anything.
        let (name, content) = rest.split_at(rest.len().min(usize::from(*name_len)));
        Self { status: *status, name, content }
    }
}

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

    /// Every rank's content, by rank. All must give the same `name`, which says what they exchange.
    pub fn gather(&self, name: &str, content: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.exchange(&Message { status: WORKING, name: name.as_bytes(), content }).ok_or(Error::Elsewhere)
    }

    /// Ends a stretch of work on all ranks, and gives each the same verdict: the lowest rank's failure, if any.
    pub fn settle(&self, own: Option<(u8, String)>) -> Option<Failure> {
        let (status, message) = own.unwrap_or((DONE, String::new()));
        self.exchange(&Message { status, name: ENDING.as_bytes(), content: message.as_bytes() });
        self.failure.lock().expect("no holder panics").take()
    }

    /// For a failure inside a collective. It is printed here, as nothing runs afterwards.
    pub fn abort(&self, error: Error) -> ! {
        eprintln!("error: on rank {}: {error}", self.own);
        self.link.abort()
    }

    /// `None` once a rank has failed.
    fn exchange(&self, own: &Message) -> Option<Vec<Vec<u8>>> {
        let mut failure = self.failure.lock().expect("no holder panics");
        if failure.is_some() {
            return None;
        }
        let received = self.link.exchange(&own.to_bytes());
        let all = Vec::from_iter(received.iter().map(|bytes| Message::from_bytes(bytes)));
        *failure = reported_failure(&all).or_else(|| mismatch(&all));
        failure.is_none().then(|| all.iter().map(|message| message.content.to_vec()).collect())
    }
}

fn reported_failure(all: &[Message]) -> Option<Failure> {
    let rank = all.iter().position(|message| ![WORKING, DONE].contains(&message.status))?;
    let is_unanimous = all.iter().all(|other| *other == all[0]);
    let message = String::from_utf8_lossy(all[rank].content).into();
    Some(Failure { rank: (!is_unanimous).then_some(rank), status: all[rank].status, message })
}

fn mismatch(all: &[Message]) -> Option<Failure> {
    let rank = all.iter().position(|message| message.name != all[0].name)?;
    let [leaders, others] = [0, rank].map(|rank| String::from_utf8_lossy(all[rank].name));
    let message = format!(
        "the ranks are out of step: rank 0 waits for {leaders}, and rank {rank} for {others}; start them all with the \
         same command"
    );
    Some(Failure { rank: None, status: 2, message })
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
        // Without CUDA's exit handlers, which may wait for another rank's kernels that will never finish.
        signal_hook::low_level::exit(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_are_out_of_step_all_name_both_exchanges() {
        let verdicts = std::thread::scope(|scope| {
            let start = |ranks: Ranks| {
                scope.spawn(move || {
                    assert_eq!(ranks.gather("the budget", &[ranks.own as u8]).unwrap(), [[0], [1], [2]]);
                    let name = if ranks.own == 2 { "the episodes" } else { "the gradient" };
                    assert!(ranks.gather(name, &[]).is_err());
                    ranks.settle(None)
                })
            };
            let threads = Vec::from_iter(Ranks::of_threads(3).into_iter().map(start));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        for verdict in verdicts {
            let message = verdict.unwrap().message;
            assert!(
                message.contains("rank 0 waits for the gradient, and rank 2 for the episodes"),
                "{message}"
            );
        }
    }
}
