//! How far the data and the sampling have come.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// Stored runs depend on these names.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    /// Draws of tasks.
    pub drawn: usize,
    /// The steps of RL that have their batch.
    pub sampled: usize,
    /// The supervised steps that have been taken.
    #[serde(default)]
    pub supervised: usize,
    /// Draws of examples. Only in a branch do they differ from its steps.
    #[serde(default)]
    pub examples_drawn: usize,
    /// Whether the latest step learnt from the last rows of an epoch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_epoch: bool,
}

impl Position {
    /// The last step of the run that has its batch.
    pub fn last_sampled(&self) -> usize {
        self.supervised + self.sampled
    }

    /// The steps after the first `steps` whose batches were sampled ahead.
    pub fn queued_after(&self, steps: usize) -> RangeInclusive<usize> {
        steps + 1..=self.last_sampled()
    }

    /// As if nothing had been sampled ahead of the first `steps`.
    pub fn without_queue(self, steps: usize) -> Self {
        let queued = self.queued_after(steps).count();
        Self { drawn: self.drawn - queued, sampled: self.sampled - queued, ..self }
    }
}
