//! The user's own rewards: a command that speaks JSON Lines, or a Python function. This file decides when each
//! call is made, and made again.

mod call;
mod command;
mod function;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::lane::{Judge, Judged};
use super::spec::OwnReward;
use super::{RewardOptions, ScoringRequest};
use crate::child::{Attempt, Program, Setback, make_room_for_children, spawn_thread};
use call::{Answer, Call, Ended};
use command::CommandReward;
use function::FunctionReward;

/// After this many time-outs in a row the rest of a collection is not tried, which bounds what a hang costs.
const MOST_TIMEOUTS: usize = 2;
/// The longest that a new batch waits while we listen for the answers to earlier ones.
const TICK: Duration = Duration::from_millis(10);
/// Before a retry. The first is short, since a mistake in the reward costs it in every step.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const PAUSE_GROWTH: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// One process of a reward. Every call that it is given comes back once, from `begin` or from `wait`.
trait Process: Send {
    fn has_room_for(&self, call: &Call) -> bool;

    fn begin(&mut self, call: Call, stop: &dyn Fn() -> bool) -> Vec<Ended>;

    /// Listens for about a [`TICK`]. `None` if no call is open.
    fn wait(&mut self, stop: &dyn Fn() -> bool) -> Option<Vec<Ended>>;
}

pub(super) struct External {
    process: Box<dyn Process>,
    retries: u32,
    closing: Arc<AtomicBool>,
    waiting: VecDeque<Call>,
    /// The causes of the latest time-outs in a row, in this collection.
    timeouts: Vec<String>,
    collection: usize,
}

impl External {
    /// One for each of `options.workers`. They start side by side, since an import may take seconds.
    pub fn start(
        reward: &OwnReward,
        options: &RewardOptions,
        closing: &Arc<AtomicBool>,
    ) -> Attempt<Vec<Box<dyn Judge>>> {
        // If they do not fit, starting them names the limit.
        make_room_for_children(options.workers).ok();
        let start_one = |_| {
            let reward = reward.clone();
            let options = options.clone();
            spawn_thread("reward", move || start_process(reward, &options))
        };
        let starting = Vec::from_iter((0..options.workers).map(start_one));
        let started = starting.into_iter().map(|thread| thread?.join().map_err(|_| "it panicked")?);
        let judge = |process| -> Box<dyn Judge> {
            Box::new(Self {
                process,
                retries: options.retries,
                closing: Arc::clone(closing),
                waiting: VecDeque::new(),
                timeouts: Vec::new(),
                collection: 0,
            })
        };
        Vec::from_iter(started).into_iter().map(|process| process.map(judge)).collect()
    }

    fn note_timeouts(&mut self, ended: &[Ended]) {
        let late = |ended: &Ended| match &ended.answers {
            Err(Setback::Late(cause)) => Some(cause.clone()),
            _ => None,
        };
        if ended.iter().any(|ended| late(ended).is_none()) {
            self.timeouts.clear();
        }
        self.timeouts.extend(ended.iter().find_map(late));
    }

    /// Files each answer, and queues a retry for the rows whose failure may pass.
    fn file(&mut self, Ended { mut call, answers }: Ended, done: &mut Vec<Judged>) {
        let has_crashed = answers.is_err();
        let answers = answers.unwrap_or_else(|setback| match setback {
            // Another try would cost the whole time limit again.
            Setback::Late(cause) => vec![Answer::Final(Err(cause)); call.rows.len()],
            other => vec![Answer::Raised(other.to_string()); call.rows.len()],
        });
        let mut failed = Vec::new();
        for (&row, answer) in call.rows.iter().zip(answers) {
            call.judgements[row] = match answer {
                Answer::Final(judgement) => judgement,
                Answer::Raised(cause) => {
                    failed.push(row);
                    Err(cause)
                }
            };
        }
        if !failed.is_empty() && call.retries < self.retries {
            let pause = FIRST_PAUSE.saturating_mul(PAUSE_GROWTH.saturating_pow(call.retries));
            self.waiting.push_back(Call {
                rows: failed,
                retries: call.retries + 1,
                due: Instant::now() + pause.min(LONGEST_PAUSE),
                goes_alone: has_crashed,
                ..call
            });
        } else {
            done.push(call.judged());
        }
    }
}

fn start_process(reward: OwnReward, options: &RewardOptions) -> Attempt<Box<dyn Process>> {
    Ok(match reward.program {
        Program::Command(words) => Box::new(CommandReward::start(words, options.timeout)?),
        Program::Python(function) => Box::new(FunctionReward::start(function, reward.kwargs, options)?),
    })
}

impl Judge for External {
    fn accept(&mut self, batch: Arc<ScoringRequest>, done: &mut Vec<Judged>) {
        if std::mem::replace(&mut self.collection, batch.collection) != batch.collection {
            self.timeouts.clear();
        }
        let call = Call::new(batch);
        if call.rows.is_empty() { done.push(call.judged()) } else { self.waiting.push_back(call) }
    }

    fn advance(&mut self, done: &mut Vec<Judged>) -> bool {
        if let Some(cause) = self.timeouts.get(MOST_TIMEOUTS - 1) {
            for mut call in self.waiting.drain(..) {
                call.rows.iter().for_each(|&row| call.judgements[row] = Err(cause.clone()));
                done.push(call.judged());
            }
        }
        let stop = || self.closing.load(Ordering::Relaxed);
        let now = Instant::now();
        let next = self.waiting.iter().position(|call| call.due <= now);
        let next = next.filter(|&next| self.process.has_room_for(&self.waiting[next]));
        let ended = match next.and_then(|next| self.waiting.remove(next)) {
            Some(call) => self.process.begin(call, &stop),
            None => match self.process.wait(&stop) {
                Some(ended) => ended,
                None if self.waiting.is_empty() => return false,
                None => {
                    thread::sleep(TICK);
                    return true;
                }
            },
        };
        self.note_timeouts(&ended);
        ended.into_iter().for_each(|ended| self.file(ended, done));
        true
    }
}
