//! Stages 0 to 4 in order: one constant advantage per row of a rollout batch.

use crate::grouping::{self, Samples, partition};
use crate::math::{gather, std};
use crate::{BatchStats, Dropped, PruneScope, Row, Select, Settings, reward, scale, selection};

/// What a rollout batch has to teach.
#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    /// One per input row.
    pub rows: Vec<Credit>,
    pub stats: BatchStats,
}

/// The outcome for one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Credit {
    /// After shaping; `None` if the row is unscored.
    pub reward: Option<f64>,
    /// 0 for a row that is unscored or dropped.
    pub advantage: f64,
    /// Whether the row is in the loss, and so in its denominators.
    pub kept: bool,
}

impl Assessment {
    /// The ascending indices of the rows in the loss.
    pub fn kept(&self) -> Vec<usize> {
        (0..self.rows.len()).filter(|&i| self.rows[i].kept).collect()
    }
}

impl Settings {
    /// Turns a rollout batch's rewards into advantages, and selects the rows to train on.
    pub fn assess(&self, rows: &[Row]) -> Assessment {
        if self.is_supervised() {
            let credits = vec![Credit { reward: None, advantage: 1.0, kept: true }; rows.len()];
            return Assessment { stats: BatchStats::new(std::iter::empty(), &credits), rows: credits };
        }
        let shaped: Vec<Option<f64>> = rows.iter().map(|row| reward::shaped(self, row)).collect();
        // Read only at scored rows.
        let rewards: Vec<f64> = shaped.iter().map(|reward| reward.unwrap_or(f64::NAN)).collect();
        let groups = grouping::groups(self, rows);
        let scored = retain(&groups, |i| shaped[i].is_some());

        // Balancing alone comes first: the statistics are taken over its survivors.
        let mut dropped = vec![false; rows.len()];
        if self.select == Select::Balance {
            let excess = scored.iter().flat_map(|group| selection::excess_negatives(rows, group, &rewards));
            excess.for_each(|i| dropped[i] = true);
        }
        let advantages = self.advantages(rows, &retain(&scored, |i| !dropped[i]), &rewards);

        let prune = |scope: Vec<usize>| selection::pruned(self, rows, scope, &advantages);
        let is_mixed = |group: &[usize]| selection::is_mixed(self, group.iter().map(|&i| &rows[i]));
        let unselected: Vec<usize> = match (self.select, self.prune_scope) {
            (Select::All | Select::Balance, _) => Vec::new(),
            (Select::DropPivot, _) => scored.iter().filter_map(|g| selection::pivot(g, &rewards)).collect(),
            (Select::Prune, PruneScope::Batch) => prune((0..rows.len()).collect()),
            (Select::Prune, PruneScope::Group) => groups.into_iter().flat_map(prune).collect(),
            (Select::MixedGroups, _) => groups.into_iter().filter(|g| !is_mixed(g)).flatten().collect(),
        };
        unselected.into_iter().for_each(|i| dropped[i] = true);

        let credit = |i: usize| Credit {
            reward: shaped[i],
            advantage: if dropped[i] { 0.0 } else { self.reward_coef * advantages[i] },
            kept: !dropped[i] || self.dropped == Dropped::Zero,
        };
        let credits: Vec<Credit> = (0..rows.len()).map(credit).collect();
        let values = scored.iter().map(|group| Samples::of(self, rows, group, &rewards).values);
        Assessment { stats: BatchStats::new(values, &credits), rows: credits }
    }

    /// Stages 2 and 3, over the rows of `groups`. Other rows get 0.
    fn advantages(&self, rows: &[Row], groups: &[Vec<usize>], rewards: &[f64]) -> Vec<f64> {
        let batch = groups.concat();
        let batch_std = std(&gather(rewards, &batch), self.ddof);
        let mut advantages = vec![0.0; rows.len()];

        for group in groups {
            let samples = Samples::of(self, rows, group, rewards);
            let mut scaled = scale::standardise(self, &samples.values, batch_std);
            if self.nonzero_boost {
                scale::boost_nonzero(&mut scaled);
            }
            for (members, advantage) in samples.members.iter().zip(scaled) {
                members.iter().for_each(|&i| advantages[i] = advantage);
            }
        }

        if self.step_weight != 0.0 {
            let returns = reward::step_returns(self, rows);
            let usable = retain(groups, |i| returns[i].is_finite());
            for same_state in usable.into_iter().flat_map(|group| partition(group, |i| rows[i].state)) {
                let scaled = scale::standardise(self, &gather(&returns, &same_state), batch_std);
                same_state.iter().zip(scaled).for_each(|(&i, term)| advantages[i] += self.step_weight * term);
            }
        }

        let mut pooled = gather(&advantages, &batch);
        scale::renormalise(self, &mut pooled, batch.iter().map(|&i| rows[i].trained(self).count()));
        batch.iter().zip(pooled).for_each(|(&i, advantage)| advantages[i] = scale::clamp(self, advantage));
        advantages
    }
}

/// Each group with only the rows that pass `keep`.
fn retain(groups: &[Vec<usize>], keep: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
    groups.iter().map(|group| group.iter().copied().filter(|&i| keep(i)).collect()).collect()
}
