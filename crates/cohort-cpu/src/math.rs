//! Arithmetic on one row, in plain loops that the compiler vectorises. Call it through `vectorised!`.
//!
//! Sums run in sixteen lanes on every CPU, so appending zeros to a row never changes its sum.

use cohort_ops::AdamStep;

use crate::memory::LINE;

/// `e^x` to about one unit in the last place. Below -64 it is 0, which keeps slow subnormals out of what follows.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts; the first has few bits, so its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let clamped = if x > 88.0 { 88.0 } else { x };
    let rounded = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let twos = rounded - ROUNDER;
    let r = clamped - twos * LN_2[0] - twos * LN_2[1];
    let series = 1.0
        + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < -64.0 { 0.0 } else { series * power }
}

/// Folds the rows' values, position by position, into sixteen lanes.
#[inline(always)]
fn fold<const N: usize>(rows: [&[f32]; N], start: f32, step: impl Fn(f32, [f32; N]) -> f32) -> [f32; LINE] {
    let len = rows[0].len();
    let rows = rows.map(|row| row[..len].as_chunks::<LINE>());
    let mut lanes = [start; LINE];
    for chunk in 0..len / LINE {
        let chunks = rows.map(|(chunks, _)| chunks[chunk]);
        for lane in 0..LINE {
            lanes[lane] = step(lanes[lane], chunks.map(|chunk| chunk[lane]));
        }
    }
    if len.is_multiple_of(LINE) {
        return lanes;
    }
    // Lanes that are reached by a count must lie in memory, so only a copy is.
    let mut last = std::hint::black_box(lanes);
    for (lane, value) in last.iter_mut().enumerate().take(len % LINE) {
        *value = step(*value, rows.map(|(_, rest)| rest[lane]));
    }
    last
}

#[inline(always)]
fn join(mut lanes: [f32; LINE], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

#[inline(always)]
fn total<const N: usize>(rows: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    sum_of_lanes(fold(rows, 0.0, |sum, values| sum + term(values)))
}

#[inline(always)]
pub fn sum_of_lanes(lanes: [f32; LINE]) -> f32 {
    join(lanes, |a, b| a + b)
}

#[inline(always)]
pub fn sum(x: &[f32]) -> f32 {
    total([x], |[x]| x)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    total([a, b], |[a, b]| a * b)
}

#[inline(always)]
pub fn max(x: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    join(fold([x], f32::NEG_INFINITY, |max, [x]| larger(max, x)), larger)
}

#[inline(always)]
pub fn add(sum: &mut [f32], x: &[f32]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += x);
}

#[inline(always)]
pub fn add_products(sum: &mut [f32], a: &[f32], b: &[f32]) {
    sum.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
}

#[inline(always)]
pub fn scale(x: &[f32], factor: f32, out: &mut [f32]) {
    out.iter_mut().zip(x).for_each(|(out, x)| *out = x * factor);
}

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + eps).sqrt().recip()
}

#[inline(always)]
pub fn rms_norm(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(weight.len()).zip(out.chunks_mut(weight.len())) {
        let inverse = inverse_rms(x, eps);
        out.iter_mut().zip(x).zip(weight).for_each(|((out, x), weight)| *out = x * inverse * weight);
    }
}

#[inline(always)]
pub fn rms_norm_backward(
    x: &[f32],
    weight: &[f32],
    eps: f32,
    d_out: &[f32],
    d_x: &mut [f32],
    d_weight: &mut [f32],
) {
    let len = weight.len();
    for ((x, d_out), d_x) in x.chunks(len).zip(d_out.chunks(len)).zip(d_x.chunks_mut(len)) {
        let x = &x[..len];
        let d_out = &d_out[..len];
        let d_x = &mut d_x[..len];
        let d_weight = &mut d_weight[..len];
        let inverse = inverse_rms(x, eps);
        let along = total([x, weight, d_out], |[x, weight, d_out]| x * weight * d_out) * inverse / len as f32;
        for i in 0..len {
            let unit = x[i] * inverse;
            d_x[i] += (d_out[i] * weight[i] - along * unit) * inverse;
            d_weight[i] += d_out[i] * unit;
        }
    }
}

/// `direction` is 1, or -1 for the backward pass.
#[inline(always)]
pub fn rope(x: &mut [f32], head_dim: usize, rotation: &[f32], direction: f32) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    for head in x.chunks_exact_mut(head_dim) {
        let (first, second) = head.split_at_mut(cosines.len());
        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cos - *b * (direction * sin), *b * cos + *a * (direction * sin));
        }
    }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn adamw(
    step: AdamStep,
    weights: &mut [f32],
    gradients: &mut [f32],
    mean: &mut [f32],
    variance: &mut [f32],
) {
    for ((weight, gradient), (mean, variance)) in
        weights.iter_mut().zip(gradients).zip(mean.iter_mut().zip(variance))
    {
        step.apply(weight, gradient, mean, variance);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_special_values() {
        for x in (-64_000..88_000).map(|x| x as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!([exp(0.0), exp(f32::NEG_INFINITY)], [1.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
