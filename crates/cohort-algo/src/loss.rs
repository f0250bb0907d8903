//! Stages 5 to 7 in order: a row's share of the loss, and its gradient.

use serde::Serialize;

use crate::aggregation::Denominators;
use crate::{RatioLevel, Row, Settings, TokenStats, objective, penalty};

/// The loss of one update. Its rows' shares can be taken in any order, and add up to it.
#[derive(Clone, Copy, Debug)]
pub struct MinibatchLoss<'a> {
    settings: &'a Settings,
    denominators: Denominators,
}

/// A row's share of its minibatch's loss, with the derivatives for each of its tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct RowLoss {
    pub loss: f64,
    pub d_logp: Vec<f64>,
    /// Empty without an entropy bonus.
    pub d_entropy: Vec<f64>,
    pub stats: TokenStats,
}

impl<'a> MinibatchLoss<'a> {
    /// `rows` are all the kept rows of the minibatch, those that carry no gradient included. `completion_limit`
    /// stands in for `max_len` where that is unset.
    pub fn new<'r>(
        settings: &'a Settings,
        rows: impl IntoIterator<Item = &'r Row>,
        completion_limit: usize,
    ) -> Self {
        let max_len = settings.max_len.unwrap_or(completion_limit);
        let mut denominators = Denominators { rows: 0, tokens: 0, max_len };
        for row in rows {
            denominators.rows += 1;
            denominators.tokens += row.trained(settings).count();
        }
        Self { settings, denominators }
    }

    /// The tokens in the loss. With none, skip the update.
    pub fn tokens(&self) -> usize {
        self.denominators.tokens
    }

    /// `logp` and `entropy` are per token, under the weights being trained. `entropy` may be empty.
    pub fn row_loss(&self, row: &Row, advantage: f64, logp: &[f64], entropy: &[f64]) -> RowLoss {
        let settings = self.settings;
        let trained: Vec<usize> = row.trained(settings).collect();
        let weight = self.denominators.token_weight(settings.aggregate, trained.len());
        let old = row.old();
        let sampler = &row.sampler_logp;
        let reference = (settings.kl_coef != 0.0 || row.ref_logp.is_some()).then(|| row.reference());

        // A sequence's log-ratio is `share` times the sum of its tokens' log-ratios.
        let share = match settings.ratio_level {
            RatioLevel::Token => None,
            RatioLevel::SeqMean => Some(1.0 / trained.len() as f64),
            RatioLevel::SeqSum => Some(1.0),
        };
        let row_log_ratio: f64 = trained.iter().map(|&t| logp[t] - old[t]).sum();
        let row_gap: f64 = trained.iter().map(|&t| old[t] - sampler[t]).sum();

        let mut stats = TokenStats { tokens: trained.len(), ..TokenStats::default() };
        let mut loss = 0.0;
        let mut d_logp = vec![0.0; logp.len()];
        let mut d_shared = 0.0;
        for &t in &trained {
            let advantage = objective::token_advantage(settings, row, advantage, t);
            let own_log_ratio = logp[t] - old[t];
            let log_ratio = share.map_or(own_log_ratio, |share| share * row_log_ratio);
            let policy = objective::token_loss(settings, advantage, logp[t], log_ratio);
            let correction = objective::correction(settings, old[t] - sampler[t], row_gap);
            loss += correction * policy.value;
            d_logp[t] += correction * policy.d_logp;
            match share {
                None => d_logp[t] += correction * policy.d_log_ratio,
                Some(share) => d_shared += correction * policy.d_log_ratio * share,
            }
            stats.clipped += usize::from(policy.clipped && advantage != 0.0);

            let regularizer = penalty::regularizer(settings, logp[t], old[t]);
            loss += regularizer.value;
            d_logp[t] += regularizer.slope;
            if let Some(reference) = reference {
                let estimate = penalty::kl_estimate(settings.kl, logp[t] - reference[t]);
                let term = penalty::kl_term(settings, estimate, own_log_ratio);
                loss += term.value;
                d_logp[t] += term.slope;
                stats.kl += estimate.value;
            }
        }
        trained.iter().for_each(|&t| d_logp[t] = weight * (d_logp[t] + d_shared));

        if let Some(teacher) = &row.teacher_logp {
            stats.teacher_kl = trained.iter().map(|&t| old[t] - teacher[t]).sum();
        }
        stats.entropy = trained.iter().filter_map(|&t| entropy.get(t)).fold(0.0, |sum, h| sum + h);
        let mut d_entropy = Vec::new();
        if settings.entropy_coef != 0.0 {
            loss -= settings.entropy_coef * stats.entropy;
            d_entropy.resize(logp.len(), 0.0);
            trained.iter().for_each(|&t| d_entropy[t] = -settings.entropy_coef * weight);
        }
        RowLoss { loss: weight * loss, d_logp, d_entropy, stats }
    }
}

/// What the whole pipeline makes of a batch that is one minibatch.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BatchLoss {
    pub advantages: Vec<f64>,
    /// The ascending indices of the rows in the loss.
    pub kept: Vec<usize>,
    pub loss: f64,
    /// d loss / d logp, shaped like the input.
    pub grad: Vec<Vec<f64>>,
}

impl Settings {
    /// Runs every stage on `rows`, whose current log-probabilities are `logp`. There is no entropy term, and
    /// without `max_len` the longest row stands in for the completion limit.
    pub fn batch_loss(&self, rows: &[Row], logp: &[Vec<f64>]) -> BatchLoss {
        let completion_limit = logp.iter().map(Vec::len).max().unwrap_or(0);
        let assessment = self.assess(rows);
        let kept = assessment.kept();
        let advantages: Vec<f64> = assessment.rows.iter().map(|row| row.advantage).collect();
        let minibatch = MinibatchLoss::new(self, kept.iter().map(|&i| &rows[i]), completion_limit);
        let mut grad: Vec<Vec<f64>> = logp.iter().map(|row| vec![0.0; row.len()]).collect();
        let mut loss = 0.0;
        for &i in &kept {
            let row = minibatch.row_loss(&rows[i], advantages[i], &logp[i], &[]);
            loss += row.loss;
            grad[i] = row.d_logp;
        }
        BatchLoss { advantages, kept, loss, grad }
    }
}
