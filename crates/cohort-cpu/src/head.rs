//! What becomes of one row of logits: a log-probability, its gradient, or a drawn token.

use cohort_ops::{Draw, Score, Slope};

use crate::grid::piece;
use crate::math::{self, exp};

/// Values that are summed in f32 before they join a total in f64.
const BLOCK: usize = 1024;

#[inline(always)]
pub fn score(logits: &[f32], token: usize, scale: f32) -> Score {
    let max = math::max(logits);
    let mut total = 0.0;
    let mut moment = 0.0;
    let mut shifted = [0.0; BLOCK];
    let mut weights = [0.0; BLOCK];
    for block in logits.chunks(BLOCK) {
        let shifted = &mut shifted[..block.len()];
        let weights = &mut weights[..block.len()];
        for i in 0..block.len() {
            shifted[i] = (block[i] - max) * scale;
            weights[i] = exp(shifted[i]);
        }
        total += f64::from(math::sum(weights));
        moment += f64::from(math::dot(weights, shifted));
    }
    let log_total = total.ln();
    Score {
        logp: log_prob((logits[token] - max) * scale, log_total),
        entropy: (log_total - moment / total) as f32,
        log_sum: (f64::from(max) * f64::from(scale) + log_total) as f32,
    }
}

#[inline(always)]
pub fn score_backward(logits: &mut [f32], token: usize, scale: f32, score: Score, slope: Slope) {
    // Measured from the target, whose log-probability is known exactly: `log_sum` is large and so has fewer digits.
    let target = logits[token];
    for logit in logits.iter_mut() {
        let logp = (*logit - target) * scale + score.logp;
        *logit = -scale * exp(logp) * (slope.logp + slope.entropy * (logp + score.entropy));
    }
    logits[token] += scale * slope.logp;
}

/// Draws an index below `decodable`, and gives the log-probability that [`score`] would. `weights` is working space
/// as long as `logits`.
#[inline(always)]
pub fn sample(logits: &[f32], decodable: usize, draw: Draw, weights: &mut [f32]) -> (usize, f32) {
    let allowed = &logits[..decodable];
    let scale = Draw::logit_scale(draw.temperature);
    let max = math::max(allowed);
    let mut sums = Vec::with_capacity(logits.len().div_ceil(BLOCK));
    for (weights, logits) in weights.chunks_mut(BLOCK).zip(logits.chunks(BLOCK)) {
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = exp((logit - max) * scale);
        }
        sums.push(math::sum(weights));
    }
    let log_total = total(&sums).ln();

    let token = if draw.temperature == 0.0 {
        allowed.iter().position(|&logit| logit == max).unwrap_or(0)
    } else {
        let weights = &mut weights[..decodable];
        let is_ranked = draw.top_k > 0 || draw.top_p < 1.0;
        if is_ranked {
            narrow(allowed, draw, weights);
        }
        if draw.min_p > 0.0 {
            let least = draw.min_p.ln();
            for (weight, logit) in weights.iter_mut().zip(allowed) {
                *weight = if (logit - max) * scale >= least { *weight } else { 0.0 };
            }
        }
        let is_narrowed = is_ranked || draw.min_p > 0.0;
        sums.truncate(if is_narrowed { 0 } else { decodable / BLOCK });
        for block in weights.chunks(BLOCK).skip(sums.len()) {
            sums.push(math::sum(block));
        }
        let (block, rest) = locate(&sums, draw.quantile() * total(&sums));
        block * BLOCK + locate(&weights[piece(block, BLOCK, decodable)], rest).0
    };
    // The weights are those of `score`, unless the largest logit is one that cannot be drawn.
    if math::max(&logits[decodable..]) > max {
        return (token, score(logits, token, scale).logp);
    }
    (token, log_prob((logits[token] - max) * scale, log_total))
}

fn log_prob(shifted_logit: f32, log_total: f64) -> f32 {
    (f64::from(shifted_logit) - log_total) as f32
}

fn total(weights: &[f32]) -> f64 {
    weights.iter().copied().map(f64::from).sum()
}

/// The weight at which the running sum reaches `mass`, and how much of it is then needed. Never a weight of 0.
fn locate(weights: &[f32], mut mass: f64) -> (usize, f64) {
    let mut found = (0, 0.0);
    for (index, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
        found = (index, mass);
        mass -= f64::from(weight);
        if mass <= 0.0 {
            break;
        }
    }
    found
}

/// Sets the weights that top-k and top-p exclude to 0.
fn narrow(logits: &[f32], draw: Draw, weights: &mut [f32]) {
    let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    if (1..ids.len()).contains(&(draw.top_k as usize)) {
        ids.select_nth_unstable_by(draw.top_k as usize, likelier);
        ids.truncate(draw.top_k as usize);
    }
    if draw.top_p < 1.0 {
        let mass: f64 = ids.iter().map(|&id| f64::from(weights[id])).sum();
        // All the weights below this cannot add up to what top-p leaves out, so they need no sorting.
        let floor = (1.0 - f64::from(draw.top_p)) * mass / ids.len() as f64;
        ids.retain(|&id| f64::from(weights[id]) >= floor);
        ids.sort_unstable_by(likelier);
        let sorted: Vec<f32> = ids.iter().map(|&id| weights[id]).collect();
        ids.truncate(locate(&sorted, f64::from(draw.top_p) * mass).0 + 1);
    }
    let kept: Vec<f32> = ids.iter().map(|&id| weights[id]).collect();
    weights.fill(0.0);
    ids.iter().zip(kept).for_each(|(&id, weight)| weights[id] = weight);
}
