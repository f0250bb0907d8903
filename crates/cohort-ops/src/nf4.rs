//! NF4, the 4-bit format of QLoRA (Dettmers et al., 2023), as bitsandbytes defines it.
//!
//! A tensor's weights are taken in blocks. A block has one f32 scale, which is its largest magnitude, and each weight
//! is the nearest of sixteen levels times that scale. Quantising such a block again changes nothing.

/// Weights that share a scale.
pub const BLOCK: usize = 64;
/// Codes in a word, the first in its lowest bits.
pub const WORD_CODES: usize = 8;
/// A block's scale and its codes.
pub const BLOCK_WORDS: usize = 1 + BLOCK / WORD_CODES;

/// Quantiles of the normal distribution, scaled to end at 1, with an exact 0.
pub const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// NaN if a weight is, so that a broken model stays visibly broken.
#[inline(always)]
pub fn scale_of(block: &[f32]) -> f32 {
    f32::from_bits(block.iter().map(|weight| weight.abs().to_bits()).max().unwrap_or(0))
}

/// The number of the nearest level. It has no branch, so that loops over it vectorise.
#[inline(always)]
pub fn code_of(weight: f32, scale: f32) -> u32 {
    let share = weight * scale.recip();
    (1..LEVELS.len()).map(|code| u32::from(share > 0.5 * (LEVELS[code - 1] + LEVELS[code]))).sum()
}

/// Replaces each weight by what NF4 keeps of it. They begin with a block, and the last block may be short.
pub fn round(weights: &mut [f32]) {
    for block in weights.chunks_mut(BLOCK) {
        let scale = scale_of(block);
        block.iter_mut().for_each(|weight| *weight = LEVELS[code_of(*weight, scale) as usize] * scale);
    }
}

#[test]
fn quantising_twice_changes_nothing_and_hides_no_nan() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut once = Vec::from_iter((0..100 * BLOCK + 5).map(|_| random.f32() - 0.4));
    once[..BLOCK].fill(0.0);
    round(&mut once);
    let mut twice = once.clone();
    round(&mut twice);
    assert_eq!(once, twice);
    twice[BLOCK + 3] = f32::NAN;
    round(&mut twice);
    assert!(twice[BLOCK + 3].is_nan());
}
