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
        sums.truncate(decodable / BLOCK);
        if (1..decodable).contains(&(draw.top_k as usize)) {
            let last = kth_likeliest(allowed, draw.top_k as usize);
            let least = allowed[last];
            sums =
                keep(allowed, weights, |id, logit| (logit > least) | (logit == least) & (id <= last as u32));
        }
        sums.extend(weights.chunks(BLOCK).skip(sums.len()).map(math::sum));
        let nucleus = f64::from(draw.top_p) * total(&sums);
        if draw.min_p > 0.0 {
            let least = draw.min_p.ln();
            sums = keep(allowed, weights, |_, logit| (logit - max) * scale >= least);
        }
        draw_within(nucleus, allowed, draw, weights, sums)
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

/// A token whose likelier ones weigh less than `nucleus`, as [`Draw`] describes. `sums` are those of the weights' blocks.
#[inline(always)]
fn draw_within(
    nucleus: f64,
    logits: &[f32],
    mut draw: Draw,
    weights: &mut [f32],
    mut sums: Vec<f32>,
) -> usize {
    loop {
        let (block, rest) = locate(&sums, draw.quantile() * total(&sums));
        let token = block * BLOCK + locate(&weights[piece(block, BLOCK, logits.len())], rest).0;
        if draw.top_p >= 1.0 {
            return token;
        }
        let own = logits[token];
        sums = keep(logits, weights, |id, logit| (logit > own) | (logit == own) & (id < token as u32));
        let likelier = total(&sums);
        // So written that NaN ends it too.
        if !(likelier > 0.0 && likelier >= nucleus) {
            return token;
        }
        draw = draw.again();
    }
}

/// Sets the weights of all other tokens to 0, and gives the sums of the blocks.
#[inline(always)]
fn keep(logits: &[f32], weights: &mut [f32], is_kept: impl Fn(u32, f32) -> bool) -> Vec<f32> {
    let mut sums = Vec::with_capacity(logits.len().div_ceil(BLOCK));
    for (weights, logits) in weights.chunks_mut(BLOCK).zip(logits.chunks(BLOCK)) {
        let first = (sums.len() * BLOCK) as u32;
        for (i, (weight, &logit)) in weights.iter_mut().zip(logits).enumerate() {
            *weight = if is_kept(first + i as u32, logit) { *weight } else { 0.0 };
        }
        sums.push(math::sum(weights));
    }
    sums
}

/// The last id that top-k keeps.
#[inline(always)]
fn kth_likeliest(logits: &[f32], k: usize) -> usize {
    // Among `k` or more stretches, the `k`-th highest peak is no higher than the logit that is wanted.
    let stretch = (logits.len() / k / 4).max(1);
    let mut peaks = Vec::with_capacity(logits.len().div_ceil(stretch));
    for logits in logits.chunks(stretch) {
        peaks.push(math::max(logits));
    }
    let floor = *peaks.clone().select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
    let high = peaks.iter().enumerate().filter(|&(_, &peak)| peak >= floor);
    let ids = high.flat_map(|(index, _)| piece(index, stretch, logits.len()));
    let mut ids = Vec::from_iter(ids.filter(|&id| logits[id] >= floor || logits[id].is_nan()));
    // Adding 0 makes the two zeros equal.
    *ids.select_nth_unstable_by(k - 1, |&a, &b| {
        (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)).then(a.cmp(&b))
    })
    .1
}
