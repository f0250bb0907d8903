//! Rows as a token tree, in which a shared prefix is computed once.
//!
//! Sorted rows are the tree's leaves in depth-first order, and each shares the most with the one before it.

use std::ops::Range;

use cohort_ops::Branch;

use super::TokenRow;
use crate::Split;
use crate::token_index::{Slot, TokenIndex};

/// What one more micro-batch costs besides its repeated tokens, in tokens: the weights are read again.
const BATCH_COST: usize = 64;

/// A row with at least one target.
pub struct Leaf<'a> {
    /// Its place among the caller's rows.
    pub index: usize,
    pub targets: &'a [u32],
    /// All its tokens but the last, which predicts nothing.
    inputs: Vec<u32>,
    /// How many of them the leaf before also has.
    shared: usize,
}

pub fn leaves<'a>(rows: &[TokenRow<'a>]) -> Vec<Leaf<'a>> {
    let leaf = |(index, row): (usize, &TokenRow<'a>)| {
        let (_, completion_inputs) = row.completion.split_last()?;
        Some(Leaf {
            index,
            targets: row.completion,
            inputs: [row.prompt, completion_inputs].concat(),
            shared: 0,
        })
    };
    let mut leaves: Vec<Leaf> = rows.iter().enumerate().filter_map(leaf).collect();
    leaves.sort_by(|a, b| a.inputs.cmp(&b.inputs));
    for i in 1..leaves.len() {
        leaves[i].shared =
            leaves[i].inputs.iter().zip(&leaves[i - 1].inputs).take_while(|(a, b)| a == b).count();
    }
    leaves
}

/// Cuts the leaves into trees of the sizes that `split` allows, where the least has to be repeated.
pub fn micro_batches(leaves: &[Leaf], split: Split) -> Vec<Range<usize>> {
    /// The best way to cut some first leaves.
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    struct Cut {
        cost: usize,
        last_start: usize,
    }
    let usual = split.micro_batch_tokens.max(1);
    let limit = usual.max(split.stretched_tokens);
    // A stretched tree touches more memory. It is priced above the usual ones that could hold its tokens, and two
    // are a little cheaper than their union, so it wins only by the tokens that it does not repeat.
    let overhead =
        |tokens: usize| if tokens > usual { 2 * BATCH_COST * tokens / usual - 1 } else { BATCH_COST };
    // For each number of first leaves.
    let mut best = vec![Cut { cost: 0, last_start: 0 }];
    for end in 1..=leaves.len() {
        let mut new_tokens = 0;
        let mut choice = Cut { cost: usize::MAX, last_start: 0 };
        for (start, leaf) in leaves[..end].iter().enumerate().rev() {
            new_tokens += leaf.inputs.len() - leaf.shared;
            let tokens = new_tokens + leaf.shared;
            if tokens > limit && start + 1 < end {
                break;
            }
            choice = choice
                .min(Cut { cost: best[start].cost + leaf.shared + overhead(tokens), last_start: start });
        }
        best.push(choice);
    }
    let mut batches = Vec::new();
    let mut end = leaves.len();
    while end > 0 {
        batches.push(best[end].last_start..end);
        end = best[end].last_start;
    }
    batches.reverse();
    batches
}

/// One micro-batch. A node is one token, and one row of the activations.
#[derive(Default)]
pub struct TokenTree {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    pub branches: Vec<Branch>,
    pub subtree_ends: Vec<u32>,
    /// For each leaf, the nodes that predict its targets.
    pub predictors: Vec<Vec<u32>>,
}

impl TokenTree {
    pub fn new(leaves: &[Leaf]) -> Self {
        let mut tree = Self::default();
        let mut path = Vec::<u32>::new();
        for leaf in leaves {
            // The first leaf's predecessor is in another micro-batch.
            let shared = leaf.shared.min(path.len());
            tree.close(path.drain(shared..));
            let start = tree.tokens.len() as u32;
            let end = start + (leaf.inputs.len() - shared) as u32;
            if start < end {
                let fork = path.last().map_or(0, |parent| parent + 1);
                let parent = tree.branches.partition_point(|branch| branch.end < fork) as u32;
                tree.branches.push(Branch { start, end, parent, fork });
            }
            tree.tokens.extend(&leaf.inputs[shared..]);
            tree.positions.extend(shared as u32..leaf.inputs.len() as u32);
            path.extend(start..end);
            tree.predictors.push(path[path.len() - leaf.targets.len()..].to_vec());
        }
        tree.close(path.into_iter());
        tree
    }

    /// Each node's slot, if the sampler left one.
    pub fn slots(&self, index: &TokenIndex) -> Vec<Option<Slot>> {
        let mut slots = Vec::<Option<Slot>>::with_capacity(self.tokens.len());
        for branch in &self.branches {
            let parent = branch.fork.checked_sub(1).map(|parent| slots[parent as usize]);
            if parent != Some(None) {
                let tokens = &self.tokens[branch.start as usize..branch.end as usize];
                slots.extend(index.follow(parent.flatten(), tokens.iter().copied()).map(Some));
            }
            slots.resize(branch.end as usize, None);
        }
        slots
    }

    /// Notes that these nodes get no more descendants.
    fn close(&mut self, nodes: impl Iterator<Item = u32>) {
        self.subtree_ends.resize(self.tokens.len(), 0);
        nodes.for_each(|node| self.subtree_ends[node as usize] = self.tokens.len() as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_tokens_are_one_node() {
        let rows = [&[5, 6, 9][..], &[7], &[5, 8, 9], &[5, 6, 4]]
            .map(|completion| TokenRow { prompt: &[1, 2], completion });
        let tree = TokenTree::new(&leaves(&rows));
        assert_eq!(tree.tokens, [1, 2, 5, 6, 8]);
        assert_eq!(tree.positions, [0, 1, 2, 3, 3]);
        assert_eq!(tree.subtree_ends, [5, 5, 5, 4, 5]);
        assert_eq!(tree.predictors, [&[1][..], &[1, 2, 3], &[1, 2, 3], &[1, 2, 4]]);
    }

    #[test]
    fn cuts_fall_between_groups_even_when_another_row_would_fit() {
        let prompts = [[1; 30], [2; 30]];
        let completions = [[3; 6], [4; 6], [5; 6]];
        let rows: Vec<TokenRow> = prompts
            .iter()
            .flat_map(|prompt| completions.iter().map(|completion| TokenRow { prompt, completion }))
            .collect();
        let of = |micro_batch_tokens| Split { micro_batch_tokens, ..Split::default() };
        assert_eq!(micro_batches(&leaves(&rows), of(85)), [0..3, 3..6]);
        assert_eq!(micro_batches(&leaves(&rows), of(1)).len(), 6);
    }

    #[test]
    fn a_tree_is_stretched_over_a_long_prompt_but_not_over_two_groups() {
        let prompts = [[1; 3000], [2; 3000]];
        let completions = Vec::from_iter((0..16).map(|sample| [sample; 20]));
        let of_prompt = |prompt| completions.iter().map(move |completion| TokenRow { prompt, completion });
        let rows = Vec::from_iter(prompts.iter().flat_map(|prompt| of_prompt(prompt)));
        let split = Split { micro_batch_tokens: 3020, recompute: false, stretched_tokens: 9000 };
        assert_eq!(micro_batches(&leaves(&rows), split), [0..16, 16..32]);
        assert_eq!(micro_batches(&leaves(&rows), Split { stretched_tokens: 0, ..split }).len(), 32);
    }
}
