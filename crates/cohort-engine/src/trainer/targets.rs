//! The targets that go through the head together.
//!
//! A loss may need a whole row before it has any gradient. So a set holds whole rows, as many as fit in one chunk of
//! logits, and the backward pass finds those still in place. Only a row longer than a chunk has logits recomputed.

use std::collections::HashMap;
use std::ops::Range;

use cohort_ops::{Score, Slope};

use super::tree::{Leaf, TokenTree};
use super::{Scores, Slopes};

/// Distinct pairs of a node and the token that follows it.
#[derive(Default)]
pub struct Targets {
    pub nodes: Vec<u32>,
    pub tokens: Vec<u32>,
    pub rows: Vec<RowTargets>,
    known: HashMap<(u32, u32), usize>,
}

pub struct RowTargets {
    /// Its place among the caller's rows.
    pub index: usize,
    /// Which pair each of its targets is.
    pub pairs: Vec<usize>,
}

impl RowTargets {
    /// Its own among the `scores` of all pairs.
    pub fn scores(&self, scores: &[Score]) -> Scores {
        let (logp, entropy) =
            self.pairs.iter().map(|&pair| (scores[pair].logp, scores[pair].entropy)).unzip();
        Scores { logp, entropy }
    }

    /// Adds its own to the `slopes` of all pairs, since rows that agree so far share a pair.
    pub fn add_slopes(&self, own: &Slopes, slopes: &mut [Slope]) {
        assert!([&own.logp, &own.entropy].iter().all(|x| x.is_empty() || x.len() == self.pairs.len()));
        self.pairs.iter().zip(&own.logp).for_each(|(&pair, slope)| slopes[pair].logp += slope);
        self.pairs.iter().zip(&own.entropy).for_each(|(&pair, slope)| slopes[pair].entropy += slope);
    }
}

impl Targets {
    pub fn sets(tree: &TokenTree, leaves: &[Leaf], chunk: usize) -> Vec<Self> {
        let mut sets = Vec::new();
        let mut set = Self::default();
        for (leaf, nodes) in leaves.iter().zip(&tree.predictors) {
            let pairs = || nodes.iter().copied().zip(leaf.targets.iter().copied());
            let new = pairs().filter(|pair| !set.known.contains_key(pair)).count();
            if !set.rows.is_empty() && set.nodes.len() + new > chunk {
                sets.push(std::mem::take(&mut set));
            }
            let pairs = pairs().map(|(node, token)| set.insert(node, token)).collect();
            set.rows.push(RowTargets { index: leaf.index, pairs });
        }
        sets.push(set);
        sets
    }

    fn insert(&mut self, node: u32, token: u32) -> usize {
        *self.known.entry((node, token)).or_insert_with(|| {
            self.nodes.push(node);
            self.tokens.push(token);
            self.nodes.len() - 1
        })
    }

    pub fn chunks(&self, chunk: usize) -> Vec<Range<usize>> {
        (0..self.nodes.len()).step_by(chunk).map(|start| start..self.nodes.len().min(start + chunk)).collect()
    }
}
