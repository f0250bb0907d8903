//! How a weight becomes bf16.
//!
//! Rounding to the nearest value would hide an update until it had grown to half a step of bf16, which at a usual
//! learning rate takes hundreds of them. Instead each weight has its own fixed offset, which is added to its low
//! 16 bits before they are cut off. Some weights are then always about to tip, so a tensor moves by the right
//! amount on average from the first update on. A weight that is a bf16 value already stays as it is.

use std::ops::Range;

/// The offsets of one tensor's weights, from some weight on. Saved models depend on them: never change the hashes.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Dither(u32);

/// The rows of a matrix that are one tensor of the model's files.
#[derive(Clone, Debug)]
pub struct StackedTensor {
    pub rows: Range<usize>,
    pub dither: Dither,
}

impl Dither {
    pub fn of_tensor(name: &str) -> Self {
        // FNV-1a.
        Self(name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)))
    }

    /// The offsets from `count` weights further on.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count as u32))
    }

    /// The first weight as a bf16 value, in the high half. It has no branch, so that loops over it vectorise.
    #[inline(always)]
    pub fn round(self, weight: f32) -> f32 {
        // The multipliers are those of MurmurHash3's finaliser. Its last step would change only the low half.
        let hash = (self.0 ^ self.0 >> 16).wrapping_mul(0x85eb_ca6b);
        let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        let bits = weight.to_bits().wrapping_add(hash >> 16) & 0xffff_0000;
        if weight.is_nan() { f32::NAN } else { f32::from_bits(bits) }
    }
}

impl StackedTensor {
    /// The part of this tensor that lies in `rows` of a matrix with `cols` columns.
    pub fn within(&self, rows: Range<usize>, cols: usize) -> Option<Self> {
        let rows = self.rows.start.max(rows.start)..self.rows.end.min(rows.end);
        let dither = self.dither.skip((rows.start - self.rows.start) * cols);
        (!rows.is_empty()).then_some(Self { rows, dither })
    }

    /// The offsets of one row of the matrix that `stack` makes up.
    pub fn dither_of_row(stack: &[Self], row: usize, cols: usize) -> Dither {
        let part = stack.iter().find_map(|tensor| tensor.within(row..row + 1, cols));
        part.expect("the tensors cover the matrix").dither
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bf16_value_stays_as_it_is() {
        let dither = Dither::of_tensor("model.norm.weight");
        for high in 0..=u32::from(u16::MAX) {
            let value = f32::from_bits(high << 16);
            let rounded = dither.skip(high as usize).round(value);
            assert!(rounded.to_bits() == value.to_bits() || rounded.is_nan() && value.is_nan(), "{value}");
        }
        assert!(dither.round(f32::from_bits(u32::MAX)).is_nan());
    }

    #[test]
    fn a_change_far_below_one_step_of_bf16_is_kept_on_average() {
        let count = 1 << 20;
        for change in [1e-6, -1e-6, 3e-5] {
            let start = 0.099_609_375_f32;
            let moved =
                |i| f64::from(Dither::of_tensor("lm_head.weight").skip(i).round(start + change) - start);
            let mean = (0..count).map(moved).sum::<f64>() / count as f64;
            assert!((mean / f64::from(change) - 1.0).abs() < 0.1, "{mean} for {change}");
        }
    }
}
