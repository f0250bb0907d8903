//! What the pipeline can tell about a batch, beyond its gradient.

use std::ops::AddAssign;

use crate::baseline::centre;
use crate::math::{all_equal, mean, std};
use crate::{Baseline, Credit};

/// Figures of one rollout batch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BatchStats {
    pub groups: usize,
    /// Groups with no signal: no two of their samples differ in reward.
    pub flat_groups: usize,
    pub unscored_rows: usize,
    /// Rows in the loss.
    pub kept_rows: usize,
    /// Rows whose advantage is not 0.
    pub signal_rows: usize,
    /// Over the rows in the loss. Under `raft_weighted*` these advantages are the imitation weights.
    pub advantage_mean: f64,
    pub advantage_std: f64,
    /// The share of samples that lie strictly between their group's mean and its median, so that the two
    /// baselines give their advantages opposite signs.
    pub sign_disagreement: f64,
}

impl BatchStats {
    /// `groups` yields each group's sample values.
    pub(crate) fn new(groups: impl Iterator<Item = Vec<f64>>, credits: &[Credit]) -> Self {
        let groups: Vec<Vec<f64>> = groups.collect();
        let disagreements = groups.iter().flat_map(|values| {
            let pairs = centre(Baseline::Mean, values).into_iter().zip(centre(Baseline::Median, values));
            pairs.map(|(by_mean, by_median)| f64::from(by_mean * by_median < 0.0))
        });
        let kept: Vec<f64> = credits.iter().filter(|row| row.kept).map(|row| row.advantage).collect();
        Self {
            groups: groups.len(),
            flat_groups: groups.iter().filter(|values| all_equal(values)).count(),
            unscored_rows: credits.iter().filter(|row| row.reward.is_none()).count(),
            kept_rows: kept.len(),
            signal_rows: kept.iter().filter(|&&advantage| advantage != 0.0).count(),
            advantage_mean: mean(&kept),
            advantage_std: std(&kept, 0),
            sign_disagreement: mean(&disagreements.collect::<Vec<_>>()),
        }
    }
}

/// Sums over the trained tokens of some rows. Add them up over a step, then divide.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TokenStats {
    pub tokens: usize,
    /// Tokens with an advantage whose gradient a clip, cap or gate cut.
    pub clipped: usize,
    /// The sum of the `kl` estimator, without its coefficient; 0 for rows with no reference.
    pub kl: f64,
    /// The sum of the old policy's log-probabilities less the teacher's; 0 for rows with no teacher.
    pub teacher_kl: f64,
    /// The sum of the entropies that were given.
    pub entropy: f64,
}

impl AddAssign for TokenStats {
    fn add_assign(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.clipped += other.clipped;
        self.kl += other.kl;
        self.teacher_kl += other.teacher_kl;
        self.entropy += other.entropy;
    }
}
