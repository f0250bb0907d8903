//! One group of each stretch of a run: the one whose rewards lie furthest apart, since that teaches most.

use std::sync::Arc;

use serde::Serialize;

use super::extremes::keep_ends;
use super::samples::Sample;
use super::stretches::{Stretch, Stretches};

const MOST_GROUPS: usize = 64;
/// A group whose samples take more keeps only its highest and lowest.
const GROUP_BYTES: usize = 64 << 10;

#[derive(Serialize)]
#[serde(transparent)]
pub struct ChosenGroups {
    pub stretches: Stretches,
    #[serde(skip)]
    budget: usize,
}

impl ChosenGroups {
    pub fn new(budget: usize) -> Self {
        Self { stretches: Stretches::default(), budget }
    }

    pub fn add(&mut self, mut group: Vec<Arc<Sample>>) {
        let Some(step) = group.first().map(|sample| sample.group.step) else { return };
        let count = group.len();
        let bytes: usize = group.iter().map(|sample| sample.bytes()).sum();
        let depth = if bytes <= GROUP_BYTES { count } else { (count * GROUP_BYTES / bytes / 2).max(1) };
        keep_ends(&mut group, depth);
        self.stretches.push(Stretch::new(step, count, group), keep_wider);
        while self.stretches.all.len() > MOST_GROUPS || self.stretches.exceed(self.budget) {
            self.stretches.widen(keep_wider);
        }
    }
}

fn keep_wider(kept: &mut Vec<Arc<Sample>>, other: Vec<Arc<Sample>>) {
    if spread(&other) > spread(kept) {
        *kept = other;
    }
}

fn spread(sorted: &[Arc<Sample>]) -> f64 {
    let mut rewards = sorted.iter().filter_map(|sample| sample.reward);
    rewards.next().zip(rewards.next_back()).map_or(0.0, |(highest, lowest)| highest - lowest)
}
