//! Chooses what each pass computes. It deals in token ids and page numbers, and needs no backend.
//!
//! Running sequences go first, oldest first. Waiting ones join while there is room, and the youngest gives its pages
//! back when an older one needs them.

use std::collections::BTreeMap;

use cohort_ops::{PAGE_TOKENS, Span, StateSlots};

use super::pages::{PageId, Pages, Prefix};
use super::states::{Origin, Recurrence, States};
use super::{Request, RequestId, SamplerStats, Sampling, Specimen};
use crate::token_index::Trail;

/// How many waiting sequences a newcomer compares its prompt with.
const LOOK_AHEAD: usize = 256;

pub struct Sequence {
    pub id: RequestId,
    pub sampling: Sampling,
    pub key: u64,
    /// The prompt, then what has been drawn.
    pub tokens: Vec<u32>,
    /// One for each drawn token.
    pub logprobs: Vec<f32>,
    /// That of the weights which drew the first.
    pub version: usize,
    /// How many were drawn before the latest pause.
    earlier_draws: usize,
    /// How many of `tokens` the pages hold.
    pub cached: usize,
    pub pages: Vec<PageId>,
    /// While it runs in a model with recurrent layers.
    pub recurrence: Option<Recurrence>,
    pub trail: Trail,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request) -> Self {
        Self {
            id,
            sampling: request.sampling,
            key: request.key,
            tokens: request.prompt,
            logprobs: Vec::new(),
            version: 0,
            earlier_draws: 0,
            cached: 0,
            pages: Vec::new(),
            recurrence: None,
            trail: Trail::default(),
        }
    }

    /// Its tokens alone, without anything that was computed of them.
    pub fn paused(self) -> Self {
        let earlier_draws = self.logprobs.len();
        Self {
            earlier_draws,
            cached: 0,
            pages: Vec::new(),
            recurrence: None,
            trail: Trail::default(),
            ..self
        }
    }

    /// Makes its draws since the latest pause the `shortest` specimen, if they are.
    pub fn offer_as(&self, shortest: &mut Option<Specimen>) {
        let logprobs = &self.logprobs[self.earlier_draws..];
        let is_shorter = |other: &Specimen| self.tokens.len() < other.context.len() + other.ids.len();
        if !logprobs.is_empty() && shortest.as_ref().is_none_or(is_shorter) {
            let (context, ids) = self.tokens.split_at(self.tokens.len() - logprobs.len());
            *shortest =
                Some(Specimen { context: context.to_vec(), ids: ids.to_vec(), logprobs: logprobs.to_vec() });
        }
    }

    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - self.logprobs.len()]
    }

    pub fn completion(&self) -> &[u32] {
        &self.tokens[self.prompt().len()..]
    }
}

pub struct PageCopy {
    pub from: PageId,
    pub to: PageId,
}

/// The work of one pass.
#[derive(Default)]
pub struct ScheduledPass {
    /// To be made in this order, before the pass.
    pub copies: Vec<PageCopy>,
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    pub spans: Vec<Span>,
    pub tables: Vec<PageId>,
    /// One for each span, if the model has recurrent layers.
    pub state_slots: Vec<StateSlots>,
    /// The running sequences that draw a token, and the row that each draws from.
    pub drawing: Vec<usize>,
    pub last_rows: Vec<u32>,
}

impl ScheduledPass {
    /// Whether each sequence adds one token and draws the next. Such passes differ only in their buffers' contents.
    pub fn only_decodes(&self) -> bool {
        self.drawing.len() == self.tokens.len()
    }

    /// Adds rows that belong to no sequence, so that fewer sizes of pass occur.
    pub fn pad(&mut self, multiple: usize) {
        let end = self.tokens.len() as u32;
        let rows = self.tokens.len().next_multiple_of(multiple);
        self.spans.resize(rows, Span { start: end, end, position: 0, table: 0 });
        if !self.state_slots.is_empty() {
            self.state_slots.resize(rows, StateSlots { from: 0, to: 0 });
        }
        for words in [&mut self.tokens, &mut self.positions, &mut self.last_rows] {
            words.resize(rows, 0);
        }
    }
}

pub struct Scheduler {
    pub waiting: BTreeMap<RequestId, Sequence>,
    pub running: Vec<Sequence>,
    pub stats: SamplerStats,
    pages: Pages,
    /// `None` for a model with no recurrent layer.
    states: Option<States>,
    most_running: usize,
    pass_tokens: usize,
}

impl Scheduler {
    pub fn new(pages: usize, states: Option<States>, most_running: usize, pass_tokens: usize) -> Self {
        Self {
            waiting: BTreeMap::new(),
            running: Vec::new(),
            stats: SamplerStats::default(),
            pages: Pages::new(pages),
            states,
            most_running,
            pass_tokens,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Takes a sequence out, wherever it is.
    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let running = self.running.iter().position(|sequence| sequence.id == id);
        let mut sequence =
            running.map(|index| self.running.remove(index)).or_else(|| self.waiting.remove(&id))?;
        if let Some(states) = &mut self.states {
            states.release(&mut sequence);
        }
        self.pages.release(&std::mem::take(&mut sequence.pages));
        sequence.cached = 0;
        Some(sequence)
    }

    pub fn next_pass(&mut self) -> ScheduledPass {
        self.pages.begin_pass();
        if let Some(states) = &mut self.states {
            states.begin_pass(&mut self.running);
        }
        let mut pass = ScheduledPass::default();
        let preemptions = self.stats.preemptions;
        let mut index = 0;
        while index < self.running.len() {
            if self.schedule(index, &mut pass) {
                index += 1;
            } else if let Some(youngest) =
                self.running.last().map(|last| last.id).and_then(|id| self.remove(id))
            {
                self.waiting.insert(youngest.id, youngest);
                self.stats.preemptions += 1;
            }
        }
        if self.stats.preemptions == preemptions {
            self.admit(&mut pass);
        }
        self.stats.passes += usize::from(!pass.tokens.is_empty());
        self.stats.computed_tokens += pass.tokens.len();
        self.stats.peak_pages = self.stats.peak_pages.max(self.pages.len() - self.pages.available());
        pass
    }

    fn admit(&mut self, pass: &mut ScheduledPass) {
        let candidates: Vec<RequestId> =
            self.waiting.keys().take(self.most_running - self.running.len()).copied().collect();
        for id in candidates {
            let sequence = &self.waiting[&id];
            let Some(origin) = self.origin_of(&sequence.tokens) else { continue };
            let shared = origin.prefix.whole.iter().filter(|&&page| self.pages.is_held(page)).count();
            // A spare page for each running sequence, or the newcomer would be sent back at once.
            let needed = sequence.tokens.len().div_ceil(PAGE_TOKENS) - shared + self.running.len();
            if pass.tokens.len() == self.pass_tokens || needed > self.pages.available() {
                return;
            }
            let next = self.waiting.values().filter(|other| other.id != id).take(LOOK_AHEAD);
            let recurrence = match &mut self.states {
                None => None,
                Some(states) => match states.start(sequence, &origin, self.running.iter().chain(next)) {
                    None => return,
                    started => started,
                },
            };
            let sequence = self.waiting.remove(&id).expect("a candidate is waiting");
            self.run(Sequence { recurrence, ..sequence }, origin.prefix, pass);
        }
    }

    /// What a sequence can start from. `None` if it should wait for what is being computed.
    fn origin_of(&self, tokens: &[u32]) -> Option<Origin> {
        // The last token is always computed, because the draw needs its logits.
        let shareable = &tokens[..tokens.len() - 1];
        let origin = match &self.states {
            Some(states) => states.origin(shareable, &self.pages, &self.running)?,
            None => self.pages.find(shareable).into(),
        };
        let is_pending = origin.prefix.partial.is_some_and(|(page, len)| self.pages.is_pending(page, len));
        (!is_pending).then_some(origin)
    }

    /// Makes a sequence the youngest running one, from a `prefix` on.
    fn run(&mut self, mut sequence: Sequence, prefix: Prefix, pass: &mut ScheduledPass) {
        prefix.whole.iter().for_each(|&page| self.pages.hold(page));
        sequence.cached = prefix.whole.len() * PAGE_TOKENS;
        sequence.pages = prefix.whole;
        if let Some((from, len)) = prefix.partial {
            let to = self.pages.extend(&mut sequence.pages).expect("its pages were counted");
            pass.copies.extend((from != to).then_some(PageCopy { from, to }));
            self.pages.append(&sequence.pages, sequence.cached, &sequence.tokens[sequence.cached..][..len]);
            sequence.cached += len;
        }
        self.running.push(sequence);
        assert!(self.schedule(self.running.len() - 1, pass), "its pages were counted");
    }

    /// Adds as much of a running sequence to the pass as fits. False when it lacks pages.
    fn schedule(&mut self, index: usize, pass: &mut ScheduledPass) -> bool {
        // Every younger sequence must get at least one token in.
        let end_of_room = self.pass_tokens - (self.running.len() - index - 1);
        let sequence = &mut self.running[index];
        while sequence.pages.len() * PAGE_TOKENS < sequence.tokens.len() {
            if self.pages.extend(&mut sequence.pages).is_none() {
                return false;
            }
        }
        let start = pass.tokens.len();
        let position = sequence.cached;
        let stop = sequence.recurrence.as_ref().and_then(Recurrence::next_stop);
        sequence.cached = stop.unwrap_or(sequence.tokens.len()).min(position + end_of_room - start);
        let tokens = &sequence.tokens[position..sequence.cached];
        self.pages.append(&sequence.pages, position, tokens);

        pass.tokens.extend(tokens);
        pass.positions.extend(position as u32..sequence.cached as u32);
        let end = pass.tokens.len() as u32;
        let table = pass.tables.len() as u32;
        pass.spans.push(Span { start: start as u32, end, position: position as u32, table });
        pass.tables.extend(&sequence.pages);
        if let Some(Recurrence { slots, .. }) = &mut sequence.recurrence {
            pass.state_slots.push(*slots);
            slots.from = slots.to;
        }
        if sequence.cached == sequence.tokens.len() {
            pass.drawing.push(index);
            pass.last_rows.push(end - 1);
        }
        true
    }
}
