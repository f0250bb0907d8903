//! The sampler at work for other threads: it takes their calls, and sends each its tokens.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use cohort_engine::{Draft, Request, RequestId, Sampled, Sampler};
use cohort_tasks::{Call, Drawn, Episode, Event, Failure, Finish};

use crate::support::error::{Error, Result};

/// Calls come in bursts. An idle sampler lets one end, so that its first pass is full and in order.
const BURST_GAP: Duration = Duration::from_millis(3);
const LARGEST_BURST: usize = 4096;

/// Dropping it tells every caller that no more will come.
pub struct SamplerService {
    events: Receiver<Event>,
    open: BTreeMap<RequestId, OpenCall>,
    idle_time: Duration,
}

/// A call that is being sampled.
struct OpenCall {
    call: Call,
    sent_tokens: usize,
}

/// An episode that is over.
pub struct Ended {
    /// The number of its job.
    pub job: usize,
    pub outcome: std::result::Result<Episode, Failure>,
}

impl SamplerService {
    pub fn new(events: Receiver<Event>) -> Self {
        Self { events, open: BTreeMap::new(), idle_time: Duration::ZERO }
    }

    /// Takes in what has arrived, and runs one pass of the sampler. If that is idle, it first waits for a call, but
    /// not longer than its `patience`. `request` says how to sample a call, and gives `None` for one that is too late.
    pub fn advance(
        &mut self,
        sampler: &mut Sampler,
        patience: Duration,
        mut request: impl FnMut(&Call) -> Option<Request>,
    ) -> Result<Vec<Ended>> {
        let mut calls = Vec::new();
        let mut ended = Vec::new();
        let began = Instant::now();
        let events = self.receive(patience)?;
        self.idle_time += began.elapsed();
        for event in events {
            match event {
                Event::Call(call) => calls.push(call),
                Event::Ended(job, outcome) => ended.push(Ended { job, outcome }),
            }
        }
        // Calls that share a prompt should be neighbours, to find it in the cache.
        calls.sort_by_key(|call| call.coordinates);
        for call in calls {
            let Some(request) = request(&call) else { continue };
            match sampler.submit(request) {
                Ok(id) => drop(self.open.insert(id, OpenCall { call, sent_tokens: 0 })),
                Err(error) if error.is_input() => call.send(Drawn::Refused(error.to_string())),
                Err(error) => return Err(error.into()),
            }
        }
        for (id, _) in self.open.extract_if(.., |_, open| open.call.is_abandoned()) {
            sampler.cancel(id);
        }
        for (id, sampled) in sampler.poll()? {
            let mut open = self.open.remove(&id).expect("the sampler returns what was submitted");
            open.send_new(sampled.as_draft());
            open.call.send(Drawn::End(finish(&sampled)));
        }
        for (&id, open) in self.open.iter_mut().filter(|(_, open)| open.call.is_watched) {
            open.send_new(sampler.draft(id));
        }
        Ok(ended)
    }

    /// The time that it has spent waiting for calls since this was last asked.
    pub fn take_idle_time(&mut self) -> Duration {
        std::mem::take(&mut self.idle_time)
    }

    fn receive(&self, patience: Duration) -> Result<Vec<Event>> {
        if !self.open.is_empty() {
            return Ok(self.events.try_iter().take(LARGEST_BURST).collect());
        }
        let rest = std::iter::from_fn(|| self.events.recv_timeout(BURST_GAP).ok());
        match self.events.recv_timeout(patience) {
            Ok(first) => Ok([first].into_iter().chain(rest).take(LARGEST_BURST).collect()),
            Err(RecvTimeoutError::Timeout) => Ok(Vec::new()),
            Err(RecvTimeoutError::Disconnected) => Err(Error::failure("an episode was lost without a word")),
        }
    }
}

impl OpenCall {
    /// Sends those of the tokens so far that the caller does not have yet.
    fn send_new(&mut self, Draft { ids, logprobs, version }: Draft) {
        for (&id, &logprob) in ids.iter().zip(logprobs).skip(self.sent_tokens) {
            self.call.send(Drawn::Token { id, logprob, version });
        }
        self.sent_tokens = ids.len();
    }
}

pub fn finish(sampled: &Sampled) -> Finish {
    match sampled.finish {
        cohort_engine::Finish::Stop => Finish::Stop,
        cohort_engine::Finish::Length => Finish::Length,
    }
}
