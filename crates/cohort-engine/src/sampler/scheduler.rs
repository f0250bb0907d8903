//! Chooses what each pass computes. It deals in token ids and page numbers, and needs no backend.
//!
//! Running sequences go first, oldest first. Waiting ones join while there is room, and the youngest gives its pages
//! back when an older one needs them.

use std::collections::BTreeMap;

use cohort_ops::{PAGE_TOKENS, Span};

use super::pages::{PageId, Pages};
use super::{Request, RequestId, SamplerStats, Sampling};
use crate::stash::Trail;

pub struct Sequence {
    pub id: RequestId,
    pub sampling: Sampling,
    pub key: u64,
    /// The prompt, then what has been drawn.
    pub tokens: Vec<u32>,
    /// One for each drawn token.
    pub logprobs: Vec<f32>,
    /// How many of `tokens` the pages hold.
    pub cached: usize,
    pub pages: Vec<PageId>,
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
            cached: 0,
            pages: Vec::new(),
            trail: Trail::default(),
        }
    }

    pub fn completion(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.logprobs.len()..]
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
    most_running: usize,
    pass_tokens: usize,
}

impl Scheduler {
    pub fn new(pages: usize, most_running: usize, pass_tokens: usize) -> Self {
        Self {
            waiting: BTreeMap::new(),
            running: Vec::new(),
            stats: SamplerStats::default(),
            pages: Pages::new(pages),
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
        self.pages.release(&std::mem::take(&mut sequence.pages));
        sequence.cached = 0;
        Some(sequence)
    }

    pub fn next_pass(&mut self) -> ScheduledPass {
        self.pages.begin_pass();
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
        self.stats.computed_tokens += pass.tokens.len();
        self.stats.peak_pages = self.stats.peak_pages.max(self.pages.len() - self.pages.available());
        pass
    }

    fn admit(&mut self, pass: &mut ScheduledPass) {
        let candidates: Vec<RequestId> =
            self.waiting.keys().take(self.most_running - self.running.len()).copied().collect();
        for id in candidates {
            // The last token is always computed, because the draw needs its logits.
            let tokens = &self.waiting[&id].tokens;
            let prefix = self.pages.find(&tokens[..tokens.len() - 1]);
            if prefix.partial.is_some_and(|(page, len)| self.pages.is_pending(page, len)) {
                continue;
            }
            let shared = prefix.whole.iter().filter(|&&page| self.pages.is_held(page)).count();
            // A spare page for each running sequence, or the newcomer would be sent back at once.
            let needed = tokens.len().div_ceil(PAGE_TOKENS) - shared + self.running.len();
            if pass.tokens.len() == self.pass_tokens || needed > self.pages.available() {
                return;
            }
            let mut sequence = self.waiting.remove(&id).expect("a candidate is waiting");
            prefix.whole.iter().for_each(|&page| self.pages.hold(page));
            sequence.cached = prefix.whole.len() * PAGE_TOKENS;
            sequence.pages = prefix.whole;
            if let Some((from, len)) = prefix.partial
                && let Some(to) = self.pages.extend(&mut sequence.pages)
            {
                pass.copies.extend((from != to).then_some(PageCopy { from, to }));
                self.pages.append(
                    &sequence.pages,
                    sequence.cached,
                    &sequence.tokens[sequence.cached..][..len],
                );
                sequence.cached += len;
            }
            self.running.push(sequence);
            assert!(self.schedule(self.running.len() - 1, pass), "its pages were counted");
        }
    }

    /// Adds as much of a running sequence to the pass as fits. False when it lacks pages.
    fn schedule(&mut self, index: usize, pass: &mut ScheduledPass) -> bool {
        let sequence = &mut self.running[index];
        while sequence.pages.len() * PAGE_TOKENS < sequence.tokens.len() {
            if self.pages.extend(&mut sequence.pages).is_none() {
                return false;
            }
        }
        // Only the youngest can have more than one token left, so there is always room for at least one.
        let start = pass.tokens.len();
        let position = sequence.cached;
        sequence.cached = sequence.tokens.len().min(position + self.pass_tokens - start);
        let tokens = &sequence.tokens[position..sequence.cached];
        self.pages.append(&sequence.pages, position, tokens);

        pass.tokens.extend(tokens);
        pass.positions.extend(position as u32..sequence.cached as u32);
        let end = pass.tokens.len() as u32;
        let table = pass.tables.len() as u32;
        pass.spans.push(Span { start: start as u32, end, position: position as u32, table });
        pass.tables.extend(&sequence.pages);
        if sequence.cached == sequence.tokens.len() {
            pass.drawing.push(index);
            pass.last_rows.push(end - 1);
        }
        true
    }
}
