//! Computes one pass of the sampler on the device: from the tokens that were scheduled to those that are drawn.

use bytemuck::Zeroable;
use cohort_ops::{Activations, Backend, Draw, Floats, PAGE_TOKENS, Span, StateSlots, Words};

use super::Vocabulary;
use super::scheduler::ScheduledPass;
use crate::decoder::{AttendsTo, Decoder, Model, Pass, words_in};
use crate::memory::SamplerSpace;
use crate::stash::StashRows;
use crate::{Error, MemoryPlan, Result};

pub struct SamplerRunner {
    pub(super) vocabulary: Vocabulary,
    space: SamplerSpace,
    spans: Words,
    tables: Words,
    state_slots: Words,
    /// These have an entry for each sequence that draws: its row, how it draws, and what it drew.
    last_rows: Words,
    draws: Words,
    drawn: Words,
    logprobs: Floats,
}

pub(super) struct DrawnToken {
    pub id: u32,
    pub logprob: f32,
}

impl SamplerRunner {
    pub fn alloc(
        backend: &mut dyn Backend,
        plan: &MemoryPlan,
        space: SamplerSpace,
        vocabulary: Vocabulary,
    ) -> Result<Self> {
        let sequences = plan.padded_sequences();
        Ok(Self {
            vocabulary,
            space,
            spans: backend.alloc_words(sequences * words_in::<Span>())?,
            tables: backend.alloc_words(sequences * plan.longest_row.div_ceil(PAGE_TOKENS))?,
            state_slots: backend.alloc_words(sequences * words_in::<StateSlots>())?,
            last_rows: backend.alloc_words(sequences)?,
            draws: backend.alloc_words(sequences * words_in::<Draw>())?,
            drawn: backend.alloc_words(sequences)?,
            logprobs: backend.alloc_floats(sequences)?,
        })
    }

    /// Gives a token for each of `draws`.
    pub(super) fn run(
        &self,
        model: &mut Model,
        scheduled: &mut ScheduledPass,
        mut draws: Vec<Draw>,
        stash: Option<StashRows>,
    ) -> Result<Vec<DrawnToken>> {
        let cache = self.space.cache;
        for copy in &scheduled.copies {
            model.backend.copy(cache.page_in_every_layer(copy.from), cache.page_in_every_layer(copy.to));
        }
        let wanted = 0..draws.len();
        let can_replay = scheduled.only_decodes() && stash.is_none();
        if can_replay {
            scheduled.pad(model.backend.profile().row_multiple);
            draws.resize(scheduled.last_rows.len(), Draw::zeroed());
        }
        model.upload(self.draws, &draws);
        let last_rows = model.upload(self.last_rows, &scheduled.last_rows);
        let spans = model.upload(self.spans, &scheduled.spans);
        let tables = model.upload(self.tables, &scheduled.tables);
        let is_recurrent = !scheduled.state_slots.is_empty();
        let slots = if is_recurrent {
            model.upload(self.state_slots, &scheduled.state_slots)
        } else {
            self.state_slots
        };
        let attends_to = AttendsTo::Cache { cache, states: &self.space.states, spans, tables, slots };
        let decoder = model.decoder;
        let mut pass =
            model.begin_pass(&scheduled.tokens, &scheduled.positions, attends_to, self.space.pass.low_rank);

        // No transfer may come between these, so that a GPU can record them once and replay them.
        if !(can_replay && pass.backend.replay(pass.tokens)) {
            let stream = self.forward(decoder, &mut pass, stash.as_ref());
            self.draw(decoder, &mut pass, stream, last_rows);
            pass.backend.end_recording();
        }
        let ids = model.backend.read_words(self.drawn.flat(wanted.clone()))?;
        let logprobs = model.backend.read_floats(self.logprobs.flat(wanted))?;
        if !logprobs.iter().all(|logprob| logprob.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(ids.into_iter().zip(logprobs).map(|(id, logprob)| DrawnToken { id, logprob }).collect())
    }

    /// Gives the last layer's output. What the stash holds is computed straight into it.
    fn forward(&self, decoder: &Decoder, pass: &mut Pass, stash: Option<&StashRows>) -> Activations {
        let working_stream = self.space.pass.stream.top(pass.tokens);
        let stream = |layer| stash.map_or(working_stream, |stash| stash.stream(layer));
        pass.compute_rotations();
        decoder.embedding.forward(pass, stream(0));
        for (i, layer) in decoder.layers.iter().enumerate() {
            let mut space = self.space.pass.layers[i].top(pass.tokens);
            if let Some(stashed) = stash.and_then(|stash| stash.layer(i)) {
                space = stashed.or(&space);
            }
            layer.forward(pass, stream(i), &space, Some(stream(i + 1)));
        }
        stream(decoder.layers.len())
    }

    fn draw(&self, decoder: &Decoder, pass: &mut Pass, stream: Activations, last_rows: Words) {
        let head = self.space.pass.head;
        let decodable = self.vocabulary.decodable.min(head.logits.cols);
        for start in (0..last_rows.len()).step_by(head.logits.rows) {
            let chunk = start..last_rows.len().min(start + head.logits.rows);
            let logits = decoder.head.forward(pass, stream, last_rows.flat(chunk.clone()), head);
            let draws = self.draws.flat(chunk.start * words_in::<Draw>()..chunk.end * words_in::<Draw>());
            pass.backend.sample(
                logits,
                draws,
                decodable,
                self.drawn.flat(chunk.clone()),
                self.logprobs.flat(chunk),
            );
        }
    }
}
