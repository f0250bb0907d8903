//! The sampler at work for other threads: it takes their calls, and sends each its tokens.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use cohort_engine::{Engine, Request, RequestId, Sampled};
use cohort_tasks::{Call, Drawn, Episode, Event, Failure, Finish};

use crate::error::{Error, Result};

/// How long an idle sampler waits for a call before its caller may look for Ctrl-C.
const IDLE_WAIT: Duration = Duration::from_millis(50);
/// Calls come in bursts. An idle sampler lets one end, so that its first pass is full and in order.
const BURST_GAP: Duration = Duration::from_millis(3);
const LARGEST_BURST: usize = 4096;

/// Dropping it leaves the engine idle, and tells every caller that no more will come.
pub struct Service<'a> {
    engine: &'a mut Engine,
    events: Receiver<Event>,
    /// Each call that is being sampled, and how many tokens it has been sent.
    open: BTreeMap<RequestId, (Call, usize)>,
}

/// A job's position, and what came of it.
pub type Ended = (usize, std::result::Result<Episode, Failure>);

impl<'a> Service<'a> {
    pub fn new(engine: &'a mut Engine, events: Receiver<Event>) -> Self {
        Self { engine, events, open: BTreeMap::new() }
    }

    /// Takes in what has arrived, and runs one pass of the sampler. `request` says how to sample a call.
    pub fn advance(&mut self, mut request: impl FnMut(&Call) -> Request) -> Result<Vec<Ended>> {
        let (mut calls, mut ended) = (Vec::new(), Vec::new());
        for event in self.receive()? {
            match event {
                Event::Call(call) => calls.push(call),
                Event::Ended(position, outcome) => ended.push((position, outcome)),
            }
        }
        // Calls that share a prompt should be neighbours, to find it in the cache.
        calls.sort_by_key(|call| call.coordinates);
        for call in calls {
            match self.engine.submit(request(&call)) {
                Ok(id) => drop(self.open.insert(id, (call, 0))),
                Err(error) if error.is_input() => call.send(Drawn::Refused(error.to_string())),
                Err(error) => return Err(error.into()),
            }
        }
        for (id, _) in self.open.extract_if(.., |_, (call, _)| call.is_abandoned()) {
            self.engine.cancel(id);
        }
        for (id, sampled) in self.engine.poll()? {
            let (call, mut sent) = self.open.remove(&id).expect("the engine returns what was submitted");
            send_tokens(&call, &mut sent, (&sampled.ids, &sampled.logprobs));
            call.send(Drawn::End(finish(&sampled)));
        }
        for (&id, (call, sent)) in self.open.iter_mut().filter(|(_, (call, _))| call.is_watched) {
            send_tokens(call, sent, self.engine.drawn(id));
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

impl Drop for Service<'_> {
    fn drop(&mut self) {
        self.open.keys().for_each(|&id| self.engine.cancel(id));
    }
}

fn send_tokens(call: &Call, sent: &mut usize, (ids, logprobs): (&[u32], &[f32])) {
    for (&id, &logprob) in ids.iter().zip(logprobs).skip(*sent) {
        call.send(Drawn::Token { id, logprob });
        *sent += 1;
    }
}

pub fn finish(sampled: &Sampled) -> Finish {
    match sampled.finish {
        cohort_engine::Finish::Stop => Finish::Stop,
        cohort_engine::Finish::Length => Finish::Length,
    }
}
