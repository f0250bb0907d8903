//! The sampler: continuous batching over a paged KV cache. What a request gets depends only on the request.

mod pages;
mod scheduler;

use bytemuck::Zeroable;
use cohort_ops::{Backend, Draw, Floats, PAGE_TOKENS, PagedCache, Span, Words};

use self::scheduler::{Batch, Scheduler, Sequence};
use crate::decoder::{Context, Decoder, width};
use crate::stash::{Shelf, Stash};
use crate::workspace::SamplerSpace;
use crate::{Error, MemoryPlan, Result, random_key};

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub top_k: usize,
    pub max_tokens: usize,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    /// Decides every draw: see [`random_key`].
    pub key: u64,
}

/// Ordered as the requests were submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub finish: Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The last id is an end token.
    Stop,
    Length,
}

/// What the sampler needs to know of the tokenizer.
#[derive(Clone, Debug)]
pub struct Vocabulary {
    pub end_tokens: Vec<u32>,
    /// Ids from this one on are never drawn.
    pub decodable: usize,
}

/// Counted since the model was loaded.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplerStats {
    pub computed_tokens: usize,
    pub peak_pages: usize,
    pub preemptions: usize,
}

pub struct Sampler {
    scheduler: Scheduler,
    vocabulary: Vocabulary,
    submitted: u64,
    space: SamplerSpace,
    spans: Words,
    tables: Words,
    draws: Words,
    drawn: Words,
    logprobs: Floats,
}

impl Sampler {
    pub fn alloc(
        backend: &mut dyn Backend,
        plan: &MemoryPlan,
        space: SamplerSpace,
        vocabulary: Vocabulary,
    ) -> Result<Self> {
        let sequences = plan.padded_sequences();
        Ok(Self {
            scheduler: Scheduler::new(plan.cache_pages, plan.sequences, plan.profile.pass_tokens),
            vocabulary,
            submitted: 0,
            space,
            spans: backend.alloc_words(sequences * width::<Span>())?,
            tables: backend.alloc_words(sequences * plan.longest_row.div_ceil(PAGE_TOKENS))?,
            draws: backend.alloc_words(sequences * width::<Draw>())?,
            drawn: backend.alloc_words(sequences)?,
            logprobs: backend.alloc_floats(sequences)?,
        })
    }

    pub fn submit(&mut self, Request { prompt, sampling, key }: Request) -> RequestId {
        self.submitted += 1;
        let id = RequestId(self.submitted);
        let sequence = Sequence {
            id,
            sampling,
            key,
            tokens: prompt,
            logprobs: Vec::new(),
            cached: 0,
            pages: Vec::new(),
        };
        self.scheduler.waiting.insert(id, sequence);
        id
    }

    pub fn drawn(&self, id: RequestId) -> (&[u32], &[f32]) {
        let running = self.scheduler.running.iter().find(|sequence| sequence.id == id);
        running
            .or(self.scheduler.waiting.get(&id))
            .map_or((&[], &[]), |Sequence { tokens, logprobs, .. }| {
                (&tokens[tokens.len() - logprobs.len()..], logprobs)
            })
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn stats(&self) -> SamplerStats {
        self.scheduler.stats
    }

    /// Gives up the cache, whose memory the trainer uses and whose contents an update outdates.
    pub fn vacate(&mut self) -> Result<()> {
        if !self.is_idle() {
            return Err(Error::Misuse("score or train while it is sampling"));
        }
        self.scheduler.forget_pages();
        Ok(())
    }

    pub fn poll(&mut self, decoder: &mut Decoder, stash: &mut Stash) -> Result<Vec<(RequestId, Sampled)>> {
        let mut batch = self.scheduler.next_batch();
        if batch.tokens.is_empty() {
            return Ok(Vec::new());
        }
        let spans = self.scheduler.running.iter().zip(&batch.spans);
        let spans = spans
            .map(|(sequence, span)| (&sequence.tokens[..sequence.cached], (span.end - span.start) as usize));
        let shelf = stash.admit(batch.tokens.len(), spans);
        let (drawn, mut finished) = (self.draw(decoder, &mut batch, shelf)?, Vec::new());
        for (&index, (token, logp)) in batch.drawing.iter().zip(drawn) {
            let sequence = &mut self.scheduler.running[index];
            sequence.tokens.push(token);
            sequence.logprobs.push(logp);
            if self.vocabulary.end_tokens.contains(&token) {
                finished.push((sequence.id, Finish::Stop));
            } else if sequence.logprobs.len() == sequence.sampling.max_tokens {
                finished.push((sequence.id, Finish::Length));
            }
        }
        let result = |(id, finish)| {
            let Sequence { mut tokens, logprobs, .. } = self.scheduler.remove(id)?;
            Some((id, Sampled { ids: tokens.split_off(tokens.len() - logprobs.len()), logprobs, finish }))
        };
        Ok(finished.into_iter().filter_map(result).collect())
    }

    /// The next token of each drawing sequence, and its log-probability.
    fn draw(
        &self,
        decoder: &mut Decoder,
        batch: &mut Batch,
        shelf: Option<Shelf>,
    ) -> Result<Vec<(u32, f32)>> {
        for &(from, to) in &batch.copies {
            decoder.backend.copy(self.space.in_every_layer(from), self.space.in_every_layer(to));
        }
        let repeats = batch.only_decodes() && shelf.is_none();
        if repeats {
            batch.pad(decoder.backend.profile().row_multiple);
        }
        let mut draws: Vec<Draw> =
            batch.drawing.iter().map(|&i| next_draw(&self.scheduler.running[i])).collect();
        draws.resize(batch.last_rows.len(), Draw::zeroed());
        decoder.upload(self.draws, &draws);
        decoder.feed(&batch.tokens, &batch.positions);
        let context = [decoder.upload(self.spans, &batch.spans), decoder.upload(self.tables, &batch.tables)];
        let (rows, picks) = (batch.tokens.len(), decoder.pick(&batch.last_rows));

        if !(repeats && decoder.backend.replay(rows)) {
            self.pass(decoder, rows, context, picks, shelf);
            decoder.backend.end_recording();
        }
        let drawn = decoder.backend.read_words(self.drawn.flat(0..batch.drawing.len()))?;
        let logprobs = decoder.backend.read_floats(self.logprobs.flat(0..batch.drawing.len()))?;
        let is_finite = logprobs.iter().all(|logp| logp.is_finite());
        is_finite.then(|| drawn.into_iter().zip(logprobs).collect()).ok_or(Error::NotFinite)
    }

    /// From what was uploaded to the drawn tokens, with no transfer on the way.
    fn pass(
        &self,
        decoder: &mut Decoder,
        rows: usize,
        [spans, tables]: [Words; 2],
        picks: Words,
        shelf: Option<Shelf>,
    ) {
        let (space, layout) = (self.space.forward, decoder.layout);
        let stream = |layer| shelf.as_ref().map_or(space.stream.top(rows), |shelf| shelf.stream(layer));
        decoder.embed(stream(0));
        for (i, layer) in layout.layers.iter().enumerate() {
            let cache = PagedCache { pages: self.space.pages_of(i), spans, tables };
            let kept = shelf.as_ref().map_or(space.kept, |shelf| shelf.kept(i, space.kept));
            decoder.layer(layer, stream(i), Context::Cache(cache), kept, space.passing, Some(stream(i + 1)));
        }
        for start in (0..picks.len()).step_by(space.head.logits.rows) {
            let chunk = start..picks.len().min(start + space.head.logits.rows);
            let logits = decoder.head(stream(layout.layers.len()), picks.flat(chunk.clone()), space.head);
            let draws = self.draws.flat(chunk.start * width::<Draw>()..chunk.end * width::<Draw>());
            let (drawn, logprobs) = (self.drawn.flat(chunk.clone()), self.logprobs.flat(chunk));
            decoder.backend.sample(
                logits,
                draws,
                self.vocabulary.decodable.min(logits.cols),
                drawn,
                logprobs,
            );
        }
    }
}

fn next_draw(sequence: &Sequence) -> Draw {
    let Sampling { temperature, top_p, top_k, .. } = sequence.sampling;
    let random = random_key(&[sequence.key, sequence.logprobs.len() as u64]) as u32;
    Draw { temperature, top_p, top_k: top_k.try_into().unwrap_or(u32::MAX), random }
}
