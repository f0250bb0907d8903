//! The threads that play episodes. Each has a player of its own, and lasts from round to round.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Job, Jobs, Player};
use crate::child::{Attempt, Setback, spawn_thread};
use crate::episode::{Episode, Failure, Task};
use crate::error::printable;
use crate::policy::{Event, Policy, Session};

/// How often the last worker tries again when it is refused a process, since the others may still be ending theirs.
const RETRIES: usize = 10;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) type MakePlayer = Box<dyn Fn() -> Box<dyn Player> + Send>;

/// Grows as rounds need it, and shrinks when the system refuses it a thread or a process.
pub(super) struct Pool {
    shared: Arc<Shared>,
    make_player: MakePlayer,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    most_turns: usize,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Assignment>,
    workers: usize,
    /// The jobs that are queued or being played.
    unfinished: usize,
    /// Workers above this number leave as soon as they are idle.
    most_workers: usize,
    /// Why `most_workers` was lowered, until that is told.
    shortage: Option<String>,
}

/// A job that owns what it needs, since a worker outlives the round.
struct Assignment {
    task: Arc<Task>,
    sample: usize,
    seed: u32,
    policy: Policy,
    is_given_up: Arc<AtomicBool>,
}

/// Jobs that are being played. Dropping it gives up those that are not over.
#[must_use]
pub struct Playing {
    is_given_up: Arc<AtomicBool>,
}

impl Pool {
    /// `first` gets its thread at once, so that there always is a worker.
    pub fn start(
        first: Box<dyn Player>,
        make_player: MakePlayer,
        most_workers: usize,
        most_turns: usize,
    ) -> Attempt<Self> {
        let state = Mutex::new(State { most_workers, ..State::default() });
        let shared = Arc::new(Shared { state, changed: Condvar::new(), most_turns });
        let thread = shared.add_worker(&mut shared.state(), first)?;
        Ok(Self { shared, make_player, threads: vec![thread] })
    }

    pub fn play(&mut self, Jobs { task, seed, numbers }: Jobs, policy: &Policy) -> Playing {
        let mut state = self.shared.state();
        state.unfinished += numbers.len();
        while state.workers < state.unfinished.min(state.most_workers) {
            match self.shared.add_worker(&mut state, (self.make_player)()) {
                Ok(thread) => self.threads.push(thread),
                Err(shortage) => state.halve(shortage.to_string()),
            }
        }
        let is_given_up = Arc::new(AtomicBool::new(false));
        let task = Arc::new(task.clone());
        for (sample, job) in numbers.enumerate() {
            let policy = Policy { job, ..policy.clone() };
            let is_given_up = Arc::clone(&is_given_up);
            state.queue.push_back(Assignment { task: Arc::clone(&task), sample, seed, policy, is_given_up });
            self.shared.changed.notify_one();
        }
        Playing { is_given_up }
    }

    /// How many episodes it plays at once.
    pub fn capacity(&self) -> usize {
        self.shared.state().most_workers
    }

    pub fn limit_to(&self, most_workers: usize, shortage: String) {
        self.shared.state().limit_to(most_workers, shortage);
    }

    /// Says so if the pool has had to shrink since the last call.
    pub fn take_warning(&self) -> Option<String> {
        let mut state = self.shared.state();
        let shortage = state.shortage.take()?;
        Some(format!("episodes are played only {} at a time, because {shortage}", state.most_workers))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.state().most_workers = 0;
        self.shared.changed.notify_all();
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}

impl Drop for Playing {
    fn drop(&mut self) {
        self.is_given_up.store(true, Relaxed);
    }
}

impl Shared {
    fn add_worker(self: &Arc<Self>, state: &mut State, player: Box<dyn Player>) -> Attempt<JoinHandle<()>> {
        let shared = Arc::clone(self);
        let thread = spawn_thread("episodes", move || shared.work(player))?;
        state.workers += 1;
        Ok(thread)
    }

    fn work(&self, mut player: Box<dyn Player>) {
        let mut retries = RETRIES;
        while let Some(assignment) = self.next_assignment() {
            match assignment.play(player.as_mut(), self.most_turns) {
                Err(Setback::Shortage(shortage)) if retries > 0 => {
                    if self.hand_back(assignment, shortage) {
                        retries -= 1;
                        thread::sleep(RETRY_PAUSE);
                    }
                }
                outcome => {
                    if outcome.is_ok() {
                        retries = RETRIES;
                    }
                    self.state().unfinished -= 1;
                    assignment.end(outcome);
                }
            }
        }
    }

    /// `None` tells the worker to leave.
    fn next_assignment(&self) -> Option<Assignment> {
        let is_idle = |state: &mut State| state.queue.is_empty() && state.workers <= state.most_workers;
        let mut state = self.changed.wait_while(self.state(), is_idle).expect("no holder panics");
        if state.workers > state.most_workers {
            state.workers -= 1;
            // It may have been woken for a job.
            self.changed.notify_one();
            return None;
        }
        state.queue.pop_front()
    }

    /// Leaves a job that never began to a smaller pool. True if it cannot get smaller.
    fn hand_back(&self, assignment: Assignment, shortage: String) -> bool {
        let mut state = self.state();
        state.queue.push_front(assignment);
        let is_last = state.workers == 1;
        if !is_last && state.workers <= state.most_workers {
            state.halve(shortage);
        }
        self.changed.notify_all();
        is_last
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

impl State {
    /// A pool that kept all it could get would leave nothing for rewards, or for the user's shell.
    fn halve(&mut self, shortage: String) {
        self.limit_to(self.workers.div_ceil(2), shortage);
    }

    fn limit_to(&mut self, most_workers: usize, shortage: String) {
        self.most_workers = most_workers;
        self.shortage = Some(shortage);
    }
}

impl Assignment {
    fn play(&self, player: &mut dyn Player, most_turns: usize) -> Attempt<Episode> {
        let job = Job { task: &self.task, seed: self.seed };
        let session = Session::new(self.policy.clone(), self.task.index, self.sample, most_turns);
        let stop = || self.is_given_up.load(Relaxed);
        if stop() {
            return Err(crate::child::ENDING.into());
        }
        // Libraries read the task and the replies, and what trips one up must cost no other episode.
        let played = catch_unwind(AssertUnwindSafe(|| player.play(&job, &session, &stop)));
        let (turns, ending) = played.map_err(|_| "Cohort panicked in it, which is a bug")??;
        Ok(Episode { ending, ..Episode::new(self.sample, turns) })
    }

    fn end(self, outcome: Attempt<Episode>) {
        let failure = |cause: Setback| Failure { sample: self.sample, cause: printable(&cause.to_string()) };
        self.policy.events.send(Event::Ended(self.policy.job, outcome.map_err(failure))).ok();
    }
}
