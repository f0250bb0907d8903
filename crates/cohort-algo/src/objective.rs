//! Stage 5: the policy loss of one token, and the correction for a sampler that is not the old policy.

use crate::math::bounded_exp;
use crate::{Correction, Gate, Objective, Row, Settings, Weight};

/// A token's loss and its two partial derivatives, which differ in where they flow: a row may share one ratio.
#[derive(Default)]
pub struct TokenLoss {
    pub value: f64,
    pub d_logp: f64,
    pub d_log_ratio: f64,
    /// A clip, cap or gate acted.
    pub clipped: bool,
}

/// The advantage of the token at `t`. On-policy, the teacher's term gives the gradient of that token's reverse KL.
pub fn token_advantage(settings: &Settings, row: &Row, row_advantage: f64, t: usize) -> f64 {
    let from_teacher = if settings.needs_teacher() { row.teacher()[t] - row.old()[t] } else { 0.0 };
    row_advantage + settings.teacher_coef * from_teacher
}

pub fn token_loss(settings: &Settings, advantage: f64, logp: f64, log_ratio: f64) -> TokenLoss {
    let exp = bounded_exp(log_ratio);
    let ratio = exp.value;
    let low = 1.0 - settings.clip_low;
    let high = 1.0 + settings.clip_high;
    let cap = settings.ratio_cap.unwrap_or(f64::INFINITY);

    match settings.objective {
        Objective::Ppo => {
            let bounded = if advantage >= 0.0 { ratio.clamp(0.0, high) } else { ratio.clamp(low, cap) };
            // False for NaN, which must reach the gradient so that the update is skipped.
            let clipped = (ratio - bounded).abs() > 0.0;
            let d_log_ratio = if clipped { 0.0 } else { -advantage * exp.slope };
            TokenLoss { value: -advantage * bounded, d_log_ratio, clipped, ..TokenLoss::default() }
        }
        Objective::Sapo => {
            let tau = if advantage > 0.0 { settings.sapo_pos } else { settings.sapo_neg };
            let sigmoid = 1.0 / (1.0 + (-tau * (ratio - 1.0)).exp());
            TokenLoss {
                value: -advantage * 4.0 / tau * sigmoid,
                d_log_ratio: -4.0 * advantage * sigmoid * (1.0 - sigmoid) * exp.slope,
                ..TokenLoss::default()
            }
        }
        Objective::Nll => TokenLoss { value: -logp, d_logp: -1.0, ..TokenLoss::default() },
        Objective::Reinforce => {
            let inside = (low..=high).contains(&ratio);
            let open = match settings.gate {
                Gate::None => true,
                Gate::OneSide => (advantage >= 0.0 && ratio <= high) || (advantage <= 0.0 && ratio >= low),
                Gate::TwoSide => inside,
                Gate::Ring => {
                    inside
                        || (advantage >= 0.0 && ratio <= 1.0 - settings.ring_low)
                        || (advantage <= 0.0 && ratio >= 1.0 + settings.ring_high)
                }
            };
            let weight = match settings.weight {
                Weight::None => 1.0,
                Weight::Ratio => ratio.clamp(0.0, cap),
                Weight::ExpAdv => bounded_exp(advantage / settings.temp).value,
            };
            let d_logp = if open { -advantage * weight } else { 0.0 };
            let clipped = !open || (settings.weight == Weight::Ratio && ratio > cap);
            TokenLoss { value: d_logp * logp, d_logp, clipped, ..TokenLoss::default() }
        }
    }
}

/// The constant that multiplies a token's loss, given old - sampler for that token and summed over its row.
pub fn correction(settings: &Settings, token_gap: f64, row_gap: f64) -> f64 {
    let cap = settings.correction_cap;
    let (gap, above_cap) = match settings.correction {
        Correction::None => return 1.0,
        Correction::TokenTruncate => (token_gap, cap),
        Correction::TokenMask => (token_gap, 0.0),
        Correction::SeqTruncate => (row_gap, cap),
        Correction::SeqMask => (row_gap, 0.0),
    };
    let factor = gap.exp();
    if factor > cap { above_cap } else { factor }
}
