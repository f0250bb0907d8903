//! Stage 0: from the reward functions' values to one shaped reward per row.

use std::collections::HashMap;

use crate::{Row, Settings};

impl Settings {
    /// The weight of the reward function at `position`.
    pub fn reward_weight(&self, position: usize) -> f64 {
        self.reward_weights.as_ref().map_or(1.0, |weights| weights[position])
    }

    /// The weighted sum of a row's rewards, before shaping. `None` if the row is unscored: no function had an
    /// opinion, or one gave NaN or an infinity.
    pub fn total_reward(&self, rewards: &[Option<f64>]) -> Option<f64> {
        let terms =
            rewards.iter().enumerate().filter_map(|(k, reward)| Some(self.reward_weight(k) * (*reward)?));
        terms.reduce(|sum, term| sum + term).filter(|sum| sum.is_finite())
    }
}

/// The reward that the statistics see; `None` if the row is unscored.
pub fn shaped(settings: &Settings, row: &Row) -> Option<f64> {
    let mut reward = settings.total_reward(&row.rewards)?;
    if let (Some(max), Some(window)) = (settings.overlong_max, settings.overlong_window) {
        reward -= (row.mask.len().saturating_sub(max - window) as f64 / window as f64).min(1.0);
    }
    reward -= invalid_penalty(settings, row);
    reward = (reward + settings.reward_bias) * settings.reward_scale;
    if let Some(limit) = settings.reward_clip {
        reward = reward.clamp(-limit, limit);
    }
    if settings.reward_needs_logp() {
        let old = row.old();
        let reference = row.reference();
        reward -= settings.kl_reward_coef * row.written().map(|t| old[t] - reference[t]).sum::<f64>();
    }
    Some(reward).filter(|reward| reward.is_finite())
}

/// Each row's discounted return to the end of its episode. A step's penalty does not flow back to earlier steps.
pub fn step_returns(settings: &Settings, rows: &[Row]) -> Vec<f64> {
    let mut later: HashMap<u64, f64> = HashMap::new();
    let mut returns = vec![0.0; rows.len()];
    for (i, row) in rows.iter().enumerate().rev() {
        let future = later.entry(row.episode).or_default();
        *future = row.step_reward + settings.gamma * *future;
        returns[i] = *future - invalid_penalty(settings, row);
    }
    returns
}

fn invalid_penalty(settings: &Settings, row: &Row) -> f64 {
    if row.invalid { settings.invalid_penalty } else { 0.0 }
}
