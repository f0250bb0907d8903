//! Pairs of bf16 values in one word, the first in its low half. No branches, so that loops vectorise.

use cohort_ops::Dither;

const HIGH: u32 = 0xffff_0000;

/// The nearest bf16, ties to even, in the high half.
#[inline(always)]
fn round(value: f32) -> u32 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { f32::NAN.to_bits() } else { nearest }) & HIGH
}

#[inline(always)]
pub fn pair(first: f32, second: f32) -> f32 {
    f32::from_bits(round(first) >> 16 | round(second))
}

#[inline(always)]
pub fn unpair(word: f32) -> [f32; 2] {
    [word.to_bits() << 16, word.to_bits() & HIGH].map(f32::from_bits)
}

/// Pairs the neighbours in `values`. An odd one out is paired with 0.
#[inline(always)]
pub fn pair_neighbours(values: &[f32], words: &mut [f32]) {
    let halves: &mut [u16] = bytemuck::cast_slice_mut(words);
    for (half, &value) in halves.iter_mut().zip(values) {
        *half = (round(value) >> 16) as u16;
    }
    halves[values.len()..].fill(0);
}

/// The same for weights, which are dithered.
#[inline(always)]
pub fn pair_weights(weights: &[f32], dither: Dither, words: &mut [f32]) {
    let halves: &mut [u16] = bytemuck::cast_slice_mut(words);
    for (i, (half, &weight)) in halves.iter_mut().zip(weights).enumerate() {
        *half = (dither.skip(i).round(weight).to_bits() >> 16) as u16;
    }
    halves[weights.len()..].fill(0);
}

/// Transposes a square of two pairs.
#[inline(always)]
pub fn transpose([a, b]: [f32; 2]) -> [f32; 2] {
    let a = a.to_bits();
    let b = b.to_bits();
    [a & !HIGH | b << 16, a >> 16 | b & HIGH].map(f32::from_bits)
}

#[cfg(test)]
mod tests {
    use cohort_ops::Precision;

    use super::*;

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                let got = unpair(pair(value, 1.0))[0];
                let want = Precision::Bf16.round(value);
                assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{value}");
            }
        }
    }
}
