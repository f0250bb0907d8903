//! Weights that are drawn as transformers draws a new model's. Each follows from the seed and its place alone, by
//! IEEE arithmetic alone, so they are the same on any machine and however they are shared out. A run draws them again
//! when it resumes: never change them.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, PI};
use std::ops::Range;

use super::{EMBEDDING, Initial, Layout, Tensor};
use crate::{random_key, uniform};

/// How many values are drawn at a time.
const BLOCK: usize = 256;
/// The bits that an f32 holds exactly.
const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS;
const FRACTION_UNIT: f32 = 1.0 / (1 << FRACTION_BITS) as f32;

#[derive(Clone, Copy, Debug)]
pub struct RandomWeights {
    pub seed: u64,
    /// The standard deviation of every matrix.
    pub deviation: f32,
    /// The row of the embedding that is zero.
    pub padding_row: Option<usize>,
}

impl RandomWeights {
    /// A range of the flat `layout`.
    pub fn read(&self, layout: &Layout, range: Range<usize>) -> Vec<f32> {
        let mut values = Vec::with_capacity(range.len());
        for (tensor, part) in layout.parts_of(range) {
            match tensor.form.initial {
                Initial::Constant(value) => values.extend(part.map(|_| value)),
                Initial::LogOfUniform { low, high } => {
                    let fraction = |at: usize| uniform(random_key(&[!self.seed, at as u64])) as f32;
                    values.extend(part.map(|at| ln(low + (high - low) * fraction(at))));
                }
                Initial::Normal => {
                    let first = values.len();
                    self.draw(part.clone(), &mut values);
                    self.clear_padding(tensor, part, &mut values[first..]);
                }
            }
        }
        values
    }

    /// Appends to `values`.
    fn draw(&self, part: Range<usize>, values: &mut Vec<f32>) {
        let mut keys = [0; BLOCK / 2];
        let mut pairs = [[0.0; 2]; BLOCK / 2];
        for first in (part.start - part.start % 2..part.end).step_by(BLOCK) {
            // In a loop of their own, since 64-bit products would keep the next from being vectorised.
            for (key, pair) in keys.iter_mut().zip(first / 2..) {
                *key = random_key(&[self.seed, pair as u64]);
            }
            for (pair, &key) in pairs.iter_mut().zip(&keys) {
                *pair = normal_pair(key, self.deviation);
            }
            values
                .extend(&pairs.as_flattened()[part.start.saturating_sub(first)..BLOCK.min(part.end - first)]);
        }
    }

    /// `values` are those of this `part` of the `matrix`.
    fn clear_padding(&self, matrix: &Tensor, part: Range<usize>, values: &mut [f32]) {
        let Some(row) = self.padding_row.filter(|_| matrix.name == EMBEDDING) else { return };
        let width = matrix.shape[1];
        let first = matrix.range.start + row * width;
        for at in first.max(part.start)..(first + width).min(part.end) {
            values[at - part.start] = 0.0;
        }
    }
}

/// Two independent normal values, by Box and Muller's method.
#[inline(always)]
fn normal_pair(key: u64, deviation: f32) -> [f32; 2] {
    let fraction = |bits: u32| (bits >> (u32::BITS - FRACTION_BITS)) as i32 as f32 * FRACTION_UNIT;
    let radius = deviation * (-2.0 * ln(1.0 - fraction((key >> u32::BITS) as u32))).sqrt();
    // The angle covers half a circle, where the series converge fast. One more bit chooses the half.
    let radius = f32::from_bits(radius.to_bits() ^ (key as u32) << 31);
    let angle = PI * (fraction(key as u32) - 0.5);
    let sine = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0, -1.0 / 39_916_800.0];
    let cosine = [1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0];
    [radius * even_series(angle, cosine), radius * angle * even_series(angle, sine)]
}

/// For a positive, normal `x`.
#[inline(always)]
fn ln(x: f32) -> f32 {
    const EXPONENT_SHIFT: u32 = FRACTION_BITS - 1;
    let exponent = (x.to_bits() as i32 - FRAC_1_SQRT_2.to_bits() as i32) >> EXPONENT_SHIFT;
    let near_one = f32::from_bits((x.to_bits() as i32 - (exponent << EXPONENT_SHIFT)) as u32);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    exponent as f32 * LN_2 + 2.0 * ratio * even_series(ratio, [1.0, 1.0 / 3.0, 1.0 / 5.0, 1.0 / 7.0])
}

/// The sum of `coefficients[n] * x^(2n)`.
#[inline(always)]
fn even_series<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients.iter().rev().fold(0.0, |sum, coefficient| sum * (x * x) + coefficient)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::{Form, LayoutBuilder, Part};

    #[test]
    fn the_series_give_box_and_mullers_values() {
        let extremes = [0, u64::MAX, u64::from(u32::MAX), u64::MAX << 32];
        for key in (0..10_000).map(|number| random_key(&[number])).chain(extremes) {
            let fraction = |bits: u32| f64::from(bits >> 8) / f64::from(1 << 24);
            let radius = (-2.0 * (1.0 - fraction((key >> 32) as u32)).ln()).sqrt();
            let angle = std::f64::consts::PI * (fraction(key as u32) - 0.5 + (key % 2) as f64);
            for (found, exact) in normal_pair(key, 1.0).into_iter().zip([angle.cos(), angle.sin()]) {
                assert!((f64::from(found) - radius * exact).abs() < 1e-5, "{key}");
            }
        }
    }

    #[test]
    fn any_range_is_a_part_of_the_same_whole() {
        let mut builder = LayoutBuilder::default();
        builder.matrix([Part { name: EMBEDDING.to_owned(), len: 5 }], 3);
        builder.matrix([Part { name: "up.weight".to_owned(), len: BLOCK }], 3);
        builder.vector([Part { name: "norm.weight".to_owned(), len: 3 }.into_vector(Form::GAIN)]);
        let layout = builder.finish();
        let weights = RandomWeights { seed: 7, deviation: 0.5, padding_row: Some(1) };
        let whole = weights.read(&layout, 0..layout.len);
        assert_eq!(Vec::from_iter((0..layout.len).filter(|&at| whole[at] == 0.0)), [3, 4, 5]);
        for start in 0..20 {
            for end in (start..=layout.len).step_by(13).chain([layout.len]) {
                assert_eq!(weights.read(&layout, start..end), whole[start..end]);
            }
        }
    }
}
