//! The batches of supervised steps: examples from the data, as rows that the algorithm learns whole.

use cohort_tasks::Example;

use super::Position;
use super::order::Order;
use crate::rollout::tasks::{ExampleSet, token_rows};
use crate::settings::Settings;
use crate::train::learner::{SampledBy, Sequence, TokenRows};

pub struct ExampleSource<'a> {
    /// Those of its steps, which for a warm start are not the run's.
    settings: &'a Settings,
    examples: ExampleSet,
    order: Order,
}

pub struct ExampleBatch<'a> {
    pub settings: &'a Settings,
    pub step: usize,
    /// How much of the source's `length` lies behind it.
    pub done_before: usize,
    pub length: usize,
    pub examples: Vec<Example>,
}

impl<'a> ExampleSource<'a> {
    pub fn new(settings: &'a Settings, examples: ExampleSet) -> Self {
        Self { settings, order: Order::new(examples.all.len(), settings), examples }
    }

    pub fn length(&self) -> usize {
        self.settings.run_length(self.examples.all.len())
    }

    pub fn draws_per_epoch(&self) -> usize {
        self.order.draws_per_epoch()
    }

    /// How much of its length lies before `position`.
    pub fn done(&self, position: &Position) -> usize {
        // A branch that begins after RL has takes no warm start.
        let is_too_late = self.settings.warm_start.is_wanted() && position.sampled > 0;
        if is_too_late {
            self.length()
        } else {
            self.settings.length_done(position.supervised, position.examples_drawn)
        }
    }

    pub fn is_between_epochs(&self) -> bool {
        self.order.is_between_epochs()
    }

    pub fn restore(&mut self, position: Position) {
        self.order.skip_to(position.examples_drawn);
    }

    /// `None` past its end.
    pub fn next(&mut self, position: &Position, step: usize) -> Option<ExampleBatch<'a>> {
        let length = self.length();
        let done_before = Some(self.done(position)).filter(|&done| done < length)?;
        let examples = self.order.draw().iter().map(|&i| self.examples.all[i].clone()).collect();
        Some(ExampleBatch { settings: self.settings, step, done_before, length, examples })
    }
}

impl ExampleBatch<'_> {
    /// One row for each turn.
    pub fn token_rows(&self) -> TokenRows<'_> {
        let of_example = |(group, example)| {
            token_rows(example).map(move |tokens| Sequence { tokens, sampler_logp: &[], group })
        };
        let sequences = Vec::from_iter(self.examples.iter().enumerate().flat_map(of_example));
        let row = |sequence: &Sequence| cohort_algo::Row::example(sequence.tokens.completion.len());
        TokenRows {
            step: self.step,
            rows: sequences.iter().map(row).collect(),
            sequences,
            sampled_by: SampledBy::Nobody,
        }
    }
}
