//! Stage 4: which rows are dropped. Each function returns their indices; among ties the earlier row goes first.

use crate::baseline::centre;
use crate::math::{all_equal, ascending, gather, median_position};
use crate::{Baseline, PruneMetric, Row, Settings};

/// Keeps a product such as 100 x 0.29 from falling just short of a whole number.
const ROUNDING_SLACK: f64 = 1e-9;

/// The median row among a group's scored ones.
pub fn pivot(scored: &[usize], rewards: &[f64]) -> Option<usize> {
    (!scored.is_empty()).then(|| scored[median_position(&gather(rewards, scored))])
}

/// The `prune_rate` share of `scope` that `prune_metric` names.
pub fn pruned(settings: &Settings, rows: &[Row], scope: Vec<usize>, advantages: &[f64]) -> Vec<usize> {
    let count = (scope.len() as f64 * settings.prune_rate + ROUNDING_SLACK) as usize;
    let mut order = ascending(scope, |i| match settings.prune_metric {
        PruneMetric::Smallest => advantages[i].abs(),
        PruneMetric::Largest => -advantages[i].abs(),
        PruneMetric::Random => rows[i].draw,
    });
    order.truncate(count);
    order
}

/// Whether a group has two distinct rewards before shaping, and two distinct verdicts where answer checks judged it.
/// So neither a length penalty nor a format reward can rescue a group that is all right or all wrong.
pub fn is_mixed<'a>(settings: &Settings, group: impl IntoIterator<Item = &'a Row>) -> bool {
    let mut rewards = Vec::new();
    let mut verdicts = Vec::new();
    for row in group {
        if let Some(reward) = settings.total_reward(&row.rewards) {
            rewards.push(reward);
            verdicts.push(row.passed_checks);
        }
    }
    let is_unanimous = verdicts.iter().all(|verdict| verdict.is_some() && *verdict == verdicts[0]);
    !all_equal(&rewards) && !is_unanimous
}

/// The below-average rows by which they outnumber the others, among a group's scored ones.
pub fn excess_negatives(rows: &[Row], scored: &[usize], rewards: &[f64]) -> Vec<usize> {
    let centred = centre(Baseline::Mean, &gather(rewards, scored));
    let negatives = scored.iter().zip(centred).filter(|&(_, c)| c < 0.0).map(|(&i, _)| i).collect();
    let mut negatives = ascending(negatives, |i| rows[i].draw);
    let positives = scored.len() - negatives.len();
    negatives.truncate(negatives.len().saturating_sub(positives));
    negatives
}
