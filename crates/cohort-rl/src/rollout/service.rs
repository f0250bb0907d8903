//! The sampler at work for other threads: it takes their calls, and sends each its tokens.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use cohort_engine::{Request, RequestId, Sampled, Sampler};
use cohort_tasks::{Call, Drawn, Episode, Event, Failure, Finish};

use crate::support::error::{Error, Result};

/// How long an idle sampler waits for a call before its caller may look for Ctrl-C.
const IDLE_WAIT: Duration = Duration::from_millis(50);
/// Calls come in bursts. An idle sampler lets one end, so that its first pass is full and in order.
const BURST_GAP: Duration = Duration::from_millis(3);
const LARGEST_BURST: usize = 4096;

/// Dropping it tells every caller that no more will come.
pub struct SamplerService<'a> {
    sampler: Sampler<'a>,
    events: Receiver<Event>,
    open: BTreeMap<RequestId, OpenCall>,
}

/// A call that is being sampled.
struct OpenCall {
    call: Call,
    sent_tokens: usize,
}

/// An episode that is over.
pub struct Ended {
    /// Its position among the round's jobs.
    pub job: usize,
    pub outcome: std::result::Result<Episode, Failure>,
}

impl<'a> SamplerService<'a> {
    pub fn new(sampler: Sampler<'a>, events: Receiver<Event>) -> Self {
        Self { sampler, events, open: BTreeMap::new() }
    }

    /// Takes in what has arrived, and runs one pass of the sampler. `request` says how to sample a call.
    pub fn advance(&mut self, mut request: impl FnMut(&Call) -> Request) -> Result<Vec<Ended>> {
        let mut calls = Vec::new();
        let mut ended = Vec::new();
        for event in self.receive()? {
            match event {
                Event::Call(call) => calls.push(call),
                Event::Ended(job, outcome) => ended.push(Ended { job, outcome }),
            }
        }
        // Calls that share a prompt should be neighbours, to find it in the cache.
        calls.sort_by_key(|call| call.coordinates);
        for call in calls {
            match self.sampler.submit(request(&call)) {
                Ok(id) => drop(self.open.insert(id, OpenCall { call, sent_tokens: 0 })),
                Err(error) if error.is_input() => call.send(Drawn::Refused(error.to_string())),
                Err(error) => return Err(error.into()),
            }
        }
        for (id, _) in self.open.extract_if(.., |_, open| open.call.is_abandoned()) {
            self.sampler.cancel(id);
        }
        for (id, sampled) in self.sampler.poll()? {
            let mut open = self.open.remove(&id).expect("the sampler returns what was submitted");
            open.send_new(&sampled.ids, &sampled.logprobs);
            open.call.send(Drawn::End(finish(&sampled)));
        }
        for (&id, open) in self.open.iter_mut().filter(|(_, open)| open.call.is_watched) {
            let (ids, logprobs) = self.sampler.drawn(id);
            open.send_new(ids, logprobs);
        }
        Ok(ended)
    }

    fn receive(&self) -> Result<Vec<Event>> {
        if !self.open.is_empty() {
            return Ok(self.events.try_iter().take(LARGEST_BURST).collect());
        }
        let rest = std::iter::from_fn(|| self.events.recv_timeout(BURST_GAP).ok());
        match self.events.recv_timeout(IDLE_WAIT) {
            Ok(first) => Ok([first].into_iter().chain(rest).take(LARGEST_BURST).collect()),
            Err(RecvTimeoutError::Timeout) => Ok(Vec::new()),
            Err(RecvTimeoutError::Disconnected) => Err(Error::failure("an episode was lost without a word")),
        }
    }
}

impl OpenCall {
    /// Sends those of the tokens so far that the caller does not have yet.
    fn send_new(&mut self, ids: &[u32], logprobs: &[f32]) {
        for (&id, &logprob) in ids.iter().zip(logprobs).skip(self.sent_tokens) {
            self.call.send(Drawn::Token { id, logprob });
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
