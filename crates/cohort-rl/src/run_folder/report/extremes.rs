//! The highest and the lowest samples of each stretch of a run.
//!
//! The `depth` highest of several stretches together are among the `depth` highest of each. So the lists stay exact
//! when stretches are merged, here or by the reader of the page.

use std::sync::Arc;

use serde::Serialize;

use super::samples::Sample;
use super::stretches::{Stretch, Stretches};

const MOST_STRETCHES: usize = 200;
const DEEPEST: usize = 640;
const SHALLOWEST: usize = 5;

#[derive(Serialize)]
pub struct Extremes {
    /// How many samples a stretch keeps of each end.
    depth: usize,
    pub stretches: Stretches,
    #[serde(skip)]
    budget: usize,
}

impl Extremes {
    pub fn new(budget: usize) -> Self {
        Self { depth: DEEPEST, stretches: Stretches::default(), budget }
    }

    pub fn add(&mut self, group: &[Arc<Sample>]) {
        let mut scored = Vec::from_iter(group.iter().filter(|sample| sample.reward.is_some()).cloned());
        let Some(step) = scored.first().map(|sample| sample.group.step) else { return };
        let count = scored.len();
        keep_ends(&mut scored, self.depth);
        self.stretches.push(Stretch::new(step, count, scored), merge_to(self.depth));
        while self.stretches.all.len() > MOST_STRETCHES {
            self.stretches.widen(merge_to(self.depth));
        }
        while self.stretches.exceed(self.budget) {
            self.shrink();
        }
    }

    fn shrink(&mut self) {
        if self.depth == SHALLOWEST {
            return self.stretches.widen(merge_to(self.depth));
        }
        self.depth = SHALLOWEST.max(self.depth / 2);
        self.stretches.all.iter_mut().for_each(|stretch| stretch.change(|kept| keep_ends(kept, self.depth)));
    }
}

fn merge_to(depth: usize) -> impl Fn(&mut Vec<Arc<Sample>>, Vec<Arc<Sample>>) {
    move |kept, more| {
        kept.extend(more);
        keep_ends(kept, depth);
    }
}

/// Sorts `samples`, and leaves `depth` of each end.
pub fn keep_ends(samples: &mut Vec<Arc<Sample>>, depth: usize) {
    samples.sort_by(|a, b| a.rank(b));
    if samples.len() > 2 * depth {
        samples.drain(depth..samples.len() - depth);
    }
}
