//! The sampler: continuous batching over a paged KV cache. What a request gets depends only on the request.
//!
//! The `scheduler` chooses what each pass computes, with `pages` to find shared prefixes, and `states` if the model
//! has recurrent layers. The `runner` computes it.

mod pages;
mod request;
mod runner;
mod scheduler;
mod states;

use cohort_ops::Draw;

pub use self::request::{
    Draft, Finish, Request, RequestId, Sampled, SamplerStats, Sampling, Specimen, Vocabulary,
};
pub use self::runner::SamplerRunner;
use self::scheduler::{ScheduledPass, Scheduler, Sequence};
use self::states::States;
use crate::decoder::Model;
use crate::limits::RowLimits;
use crate::stash::Stash;
use crate::token_index::TokenIndex;
use crate::{Error, Result, Routes, random_key};

/// The engine while it samples. Dropping it gives up its open requests and its cache.
pub struct Sampler<'a> {
    model: Model<'a>,
    runner: &'a SamplerRunner,
    limits: RowLimits<'a>,
    for_trainer: ForTrainer<'a>,
    scheduler: Scheduler,
    submitted: u64,
    version: usize,
    specimen: Option<Specimen>,
    is_whole: Box<IsWhole<'a>>,
}

/// The open requests of a sampler that has ended, with the tokens that they have drawn.
#[derive(Default)]
pub struct Paused {
    sequences: Vec<Sequence>,
    submitted: u64,
    /// The shortest of what that sampler drew, on which the trainer can be held against it.
    pub specimen: Option<Specimen>,
}

/// What the sampler leaves of the tokens that it computes.
pub(crate) enum ForTrainer<'a> {
    Nothing,
    Activations(&'a mut Stash),
    Routes(&'a mut Routes),
}

/// Asked of a completion after each of its tokens.
type IsWhole<'a> = dyn Fn(&[u32]) -> bool + 'a;

impl<'a> Sampler<'a> {
    pub(crate) fn new(
        model: Model<'a>,
        runner: &'a SamplerRunner,
        limits: RowLimits<'a>,
        for_trainer: ForTrainer<'a>,
    ) -> Self {
        let plan = limits.plan;
        let is_recurrent = !model.decoder.needs.recurrent_layers.is_empty();
        let states = is_recurrent.then(|| States::new(plan.state_slots()));
        let scheduler = Scheduler::new(plan.cache_pages, states, plan.sequences, plan.profile.pass_tokens);
        Self {
            model,
            runner,
            limits,
            for_trainer,
            scheduler,
            submitted: 0,
            version: 0,
            specimen: None,
            is_whole: Box::new(|_| false),
        }
    }

    /// Besides at an end token, a completion then stops as soon as it `is_whole`.
    pub fn stopping_when(self, is_whole: impl Fn(&[u32]) -> bool + 'a) -> Self {
        Self { is_whole: Box::new(is_whole), ..self }
    }

    /// Frees the engine for other work, which may change the weights.
    pub fn pause(mut self) -> Paused {
        let Scheduler { waiting, running, .. } = self.scheduler;
        let open = Vec::from_iter(running.into_iter().chain(waiting.into_values()));
        open.iter().for_each(|sequence| sequence.offer_as(&mut self.specimen));
        let sequences = open.into_iter().map(Sequence::paused).collect();
        Paused { sequences, submitted: self.submitted, specimen: self.specimen }
    }

    /// Has a new sampler go on with requests under their old ids, after computing all their tokens afresh. The caller
    /// gives the present weights a `version`.
    pub fn resume(mut self, paused: Paused, version: usize) -> Self {
        assert_eq!(self.submitted, 0, "the ids of its own requests would be given out twice");
        self.scheduler.waiting.extend(paused.sequences.into_iter().map(|sequence| (sequence.id, sequence)));
        Self { submitted: paused.submitted, version, ..self }
    }

    /// Queues a request. Requests that share a prefix share its cache.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        if request.sampling.max_tokens == 0 {
            return Err(Error::Refused("`rollout.max_tokens` must be at least 1".into()));
        }
        self.limits.check(&request.prompt, &[], request.sampling.max_tokens)?;
        self.submitted += 1;
        let id = RequestId(self.submitted);
        self.scheduler.waiting.insert(id, Sequence::new(id, request));
        Ok(id)
    }

    /// Runs one pass, and gives the requests that finished in it.
    pub fn poll(&mut self) -> Result<Vec<(RequestId, Sampled)>> {
        let mut pass = self.scheduler.next_pass();
        if pass.tokens.is_empty() {
            return Ok(Vec::new());
        }
        let running = &mut self.scheduler.running;
        let tokens = pass.tokens.len();
        let mut stash_rows = None;
        if let ForTrainer::Activations(stash) = &mut self.for_trainer
            && let Some(rows) = stash.reserve(tokens)
        {
            record(&mut stash.index, running, &pass, rows.start);
            stash_rows = Some(stash.rows(rows));
        }
        let draws = pass.drawing.iter().map(|&index| next_draw(&running[index])).collect();
        let drawn = self.runner.run(&mut self.model, &mut pass, draws, stash_rows)?;
        if let ForTrainer::Routes(routes) = &mut self.for_trainer
            && let Some(routing) = &self.model.inputs.routing
        {
            let chosen = self.model.backend.read_words(routing.routes(tokens))?;
            let first_slot = routes.extend(&chosen, routing.shape.route_len());
            record(&mut routes.index, running, &pass, first_slot);
        }

        let mut finished = Vec::new();
        for (&index, token) in pass.drawing.iter().zip(drawn) {
            let sequence = &mut running[index];
            if sequence.logprobs.is_empty() {
                sequence.version = self.version;
            }
            sequence.tokens.push(token.id);
            sequence.logprobs.push(token.logprob);
            if self.runner.vocabulary.end_tokens.contains(&token.id) || (self.is_whole)(sequence.completion())
            {
                finished.push((sequence.id, Finish::Stop));
            } else if sequence.logprobs.len() == sequence.sampling.max_tokens {
                finished.push((sequence.id, Finish::Length));
            }
        }
        let take_out = |(id, finish)| {
            let sequence = self.scheduler.remove(id)?;
            sequence.offer_as(&mut self.specimen);
            let ids = sequence.completion().to_vec();
            Some((id, Sampled { ids, logprobs: sequence.logprobs, finish, version: sequence.version }))
        };
        Ok(finished.into_iter().filter_map(take_out).collect())
    }

    pub fn draft(&self, id: RequestId) -> Draft<'_> {
        let running = self.scheduler.running.iter().find(|sequence| sequence.id == id);
        let sequence = running.or(self.scheduler.waiting.get(&id));
        sequence.map_or_else(Draft::default, |sequence| Draft {
            ids: sequence.completion(),
            logprobs: &sequence.logprobs,
            version: sequence.version,
        })
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
    }

    /// Whether it has no open request.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn open_requests(&self) -> usize {
        self.scheduler.waiting.len() + self.scheduler.running.len()
    }

    /// How many requests it takes to keep the device busy, or as many as the plan has room for.
    pub fn appetite(&self) -> usize {
        self.limits.plan.sequences.min(self.limits.plan.profile.busy_sequences)
    }

    pub fn stats(&self) -> SamplerStats {
        self.scheduler.stats
    }
}

/// Notes that the rows of the pass have the slots from `first_slot` on.
fn record(index: &mut TokenIndex, running: &mut [Sequence], pass: &ScheduledPass, first_slot: usize) {
    for (sequence, span) in running.iter_mut().zip(&pass.spans) {
        let slots = first_slot + span.start as usize..first_slot + span.end as usize;
        index.record(&mut sequence.trail, &sequence.tokens[..sequence.cached], slots);
    }
}

fn next_draw(sequence: &Sequence) -> Draw {
    let Sampling { temperature, top_p, top_k, min_p, .. } = sequence.sampling;
    let random = random_key(&[sequence.key, sequence.logprobs.len() as u64]) as u32;
    Draw { temperature, top_p, top_k: top_k.try_into().unwrap_or(u32::MAX), min_p, random }
}
