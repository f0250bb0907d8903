//! The mathematics of each operation, for one row at a time.

use std::f64::consts::FRAC_2_PI;

use crate::{Draw, Nonlinearity, Score, Slope};

pub type Rows = Vec<Vec<f64>>;

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn add_scaled(sum: &mut [f64], factor: f64, x: &[f64]) {
    assert_eq!(sum.len(), x.len());
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}

pub fn weighted_sum(weights: &[f64], rows: &Rows) -> Vec<f64> {
    let mut sum = vec![0.0; rows[0].len()];
    weights.iter().zip(rows).for_each(|(&weight, row)| add_scaled(&mut sum, weight, row));
    sum
}

pub fn scaled(factor: f64, x: &[f64]) -> Vec<f64> {
    x.iter().map(|x| factor * x).collect()
}

pub fn product(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a * b).collect()
}

fn inverse_rms(x: &[f64], eps: f64) -> f64 {
    (dot(x, x) / x.len() as f64 + eps).sqrt().recip()
}

pub fn rms_norm(x: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    product(&scaled(inverse_rms(x, eps), x), weight)
}

/// The gradients by `x` and by `weight`.
pub fn rms_norm_backward(x: &[f64], weight: &[f64], eps: f64, d_out: &[f64]) -> (Vec<f64>, Vec<f64>) {
    let inverse = inverse_rms(x, eps);
    let unit = scaled(inverse, x);
    let mut d_unit = product(d_out, weight);
    let along = dot(&d_unit, &unit) / x.len() as f64;
    add_scaled(&mut d_unit, -along, &unit);
    (scaled(inverse, &d_unit), product(d_out, &unit))
}

/// A rotation's backward is the rotation the other way: `direction` is 1 or -1.
pub fn rope(x: &[f64], head_dim: usize, rotation: &[f64], direction: f64) -> Vec<f64> {
    let half = rotation.len() / 2;
    let mut out = x.to_vec();
    for head in out.chunks_mut(head_dim) {
        for i in 0..half {
            let cos = rotation[i];
            let sin = direction * rotation[half + i];
            (head[i], head[half + i]) =
                (head[i] * cos - head[half + i] * sin, head[half + i] * cos + head[i] * sin);
        }
    }
    out
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

const GELU_CUBIC: f64 = 0.044_715;

fn gelu_tanh(x: f64) -> f64 {
    (FRAC_2_PI.sqrt() * (x + GELU_CUBIC * x.powi(3))).tanh()
}

pub fn activate(f: Nonlinearity, x: f64) -> f64 {
    match f {
        Nonlinearity::Identity => x,
        Nonlinearity::Sigmoid => sigmoid(x),
        Nonlinearity::Silu => x * sigmoid(x),
        Nonlinearity::Gelu => x * (1.0 + gelu_tanh(x)) / 2.0,
    }
}

pub fn slope(f: Nonlinearity, x: f64) -> f64 {
    match f {
        Nonlinearity::Identity => 1.0,
        Nonlinearity::Sigmoid => sigmoid(x) * (1.0 - sigmoid(x)),
        Nonlinearity::Silu => sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x))),
        Nonlinearity::Gelu => {
            let inner_slope = FRAC_2_PI.sqrt() * (1.0 + 3.0 * GELU_CUBIC * x * x);
            (1.0 + gelu_tanh(x) + x * (1.0 - gelu_tanh(x).powi(2)) * inner_slope) / 2.0
        }
    }
}

/// A single gate serves all of `x`.
pub fn gate(f: Nonlinearity, gates: &[f64], x: &[f64]) -> Vec<f64> {
    gates.iter().cycle().zip(x).map(|(&gate, x)| activate(f, gate) * x).collect()
}

pub fn gate_backward_gates(f: Nonlinearity, gates: &[f64], x: &[f64], d_out: &[f64]) -> Vec<f64> {
    let mut d_gates = vec![0.0; gates.len()];
    for i in 0..x.len() {
        d_gates[i % gates.len()] += d_out[i] * x[i] * slope(f, gates[i % gates.len()]);
    }
    d_gates
}

pub fn softmax(x: &[f64]) -> Vec<f64> {
    exp(&log_softmax(x).0)
}

/// The log-softmax of `x`, and the logarithm of its denominator.
fn log_softmax(x: &[f64]) -> (Vec<f64>, f64) {
    let max = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_sum = max + x.iter().map(|x| (x - max).exp()).sum::<f64>().ln();
    (x.iter().map(|x| x - log_sum).collect(), log_sum)
}

fn exp(x: &[f64]) -> Vec<f64> {
    x.iter().map(|x| x.exp()).collect()
}

pub fn attention_weights(q: &[f64], keys: &Rows, scale: f32) -> (Vec<f64>, f64) {
    let scores: Vec<f64> = keys.iter().map(|key| dot(q, key) * f64::from(scale)).collect();
    let (log_weights, log_sum) = log_softmax(&scores);
    (exp(&log_weights), log_sum)
}

/// The gradients by the query, by each key and by each value.
pub fn attention_backward(
    q: &[f64],
    keys: &Rows,
    values: &Rows,
    scale: f32,
    d_out: &[f64],
) -> (Vec<f64>, Rows, Rows) {
    let (weights, _) = attention_weights(q, keys, scale);
    let d_weights: Vec<f64> = values.iter().map(|value| dot(d_out, value)).collect();
    let mean = dot(&weights, &d_weights);
    let d_dots: Vec<f64> =
        weights.iter().zip(d_weights).map(|(p, d)| p * (d - mean) * f64::from(scale)).collect();
    (
        weighted_sum(&d_dots, keys),
        d_dots.iter().map(|&d| scaled(d, q)).collect(),
        weights.iter().map(|&p| scaled(p, d_out)).collect(),
    )
}

pub fn score(logits: &[f64], token: usize, scale: f32) -> Score {
    let (logp, log_sum) = log_softmax(&scaled(scale.into(), logits));
    Score { logp: logp[token] as f32, entropy: -dot(&exp(&logp), &logp) as f32, log_sum: log_sum as f32 }
}

pub fn score_backward(logits: &[f64], token: usize, scale: f32, slope: Slope) -> Vec<f64> {
    let (logp, _) = log_softmax(&scaled(scale.into(), logits));
    let p = exp(&logp);
    let entropy = -dot(&p, &logp);
    let by_logit = |j: usize| {
        let of_logp = f64::from(j == token) - p[j];
        let of_entropy = -p[j] * (logp[j] + entropy);
        f64::from(scale) * (f64::from(slope.logp) * of_logp + f64::from(slope.entropy) * of_entropy)
    };
    (0..logits.len()).map(by_logit).collect()
}

pub fn sample(logits: &[f64], mut draw: Draw) -> usize {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if draw.temperature == 0.0 {
        return ids[0];
    }
    if draw.top_k > 0 {
        ids.truncate(draw.top_k as usize);
    }
    let p = exp(&log_softmax(&scaled(f64::from(draw.temperature).recip(), logits)).0);
    // The fewest leading ids that hold `share` of the probability of all of `ids`.
    let reaching = |ids: &[usize], share: f64| {
        let mut missing = share * ids.iter().map(|&id| p[id]).sum::<f64>();
        let last = ids.iter().position(|&id| {
            missing -= p[id];
            missing <= 0.0
        });
        last.map_or(ids.len(), |last| last + 1)
    };
    let nucleus = reaching(&ids, draw.top_p.into());
    let least = f64::from(draw.min_p) * p[ids[0]];
    ids.retain(|&id| p[id] >= least);
    loop {
        let mut in_order = ids.clone();
        in_order.sort_unstable();
        let token = in_order[reaching(&in_order, draw.quantile()) - 1];
        let likelier = ids.iter().take_while(|&&id| id != token).count();
        if likelier < nucleus {
            return token;
        }
        ids.truncate(likelier);
        draw = draw.again();
    }
}
