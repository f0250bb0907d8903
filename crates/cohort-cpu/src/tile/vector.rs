//! What the kernels need of an instruction set.

use cohort_ops::nf4::LEVELS;

use super::Format;
use crate::bf16;
use crate::memory::LINE;

/// A register of f32 lanes.
///
/// # Safety
/// Every method needs the instruction set, and pointers to as many values as it moves.
pub trait Vector: Copy {
    const LANES: usize;
    /// Two vectors for each row, and the operands, must fit in the registers.
    const TILE_ROWS: usize;
    /// Whether widening pairs takes more registers than a whole tile leaves.
    const SPILLS_TO_WIDEN: bool = false;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// NaN where `other` is.
    unsafe fn max(self, other: Self) -> Self;
    /// The power of two whose exponent's field is a lane's lowest bits.
    unsafe fn low_bits_as_exponent(self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    /// The first or the second value of each bf16 pair.
    unsafe fn widen(self, second: bool) -> Self;

    /// Level number `index` of each word of NF4 codes, times its scale.
    #[inline(always)]
    unsafe fn weight(self, index: usize, scales: Self) -> Self {
        // SAFETY: the caller has the instruction set.
        unsafe {
            self.zip(scales, |codes, scale| LEVELS[(codes.to_bits() >> (4 * index)) as usize % 16] * scale)
        }
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        // SAFETY: the caller has the instruction set.
        unsafe { self.lanes()[..Self::LANES].iter().sum() }
    }

    #[inline(always)]
    unsafe fn largest(self) -> f32 {
        // SAFETY: the caller has the instruction set.
        unsafe { self.lanes()[..Self::LANES].iter().copied().fold(f32::NEG_INFINITY, f32::max) }
    }

    /// At the start of a line.
    #[inline(always)]
    unsafe fn lanes(self) -> [f32; LINE] {
        let mut lanes = [0.0; LINE];
        // SAFETY: no vector is longer than a line.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    unsafe fn zip(self, other: Self, join: impl Fn(f32, f32) -> f32) -> Self {
        // SAFETY: no vector is longer than a line.
        unsafe {
            let mut lanes = self.lanes();
            lanes
                .iter_mut()
                .zip(other.lanes())
                .take(Self::LANES)
                .for_each(|(own, other)| *own = join(*own, other));
            Self::load(lanes.as_ptr())
        }
    }

    /// Asks for a cache line that will be needed soon, where the instruction set can.
    #[inline(always)]
    unsafe fn fetch(_address: *const f32) {}

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; LINE];
        // SAFETY: `count` values are readable, and no vector is longer than a line.
        unsafe {
            from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: `count` values are writable, and no vector is longer than a line.
        unsafe { to.copy_from_nonoverlapping(self.lanes().as_ptr(), count) }
    }
}

/// How the words of one step are multiplied: a [`Format`] as a type.
pub trait Step<V: Vector> {
    const FORMAT: Format;
    /// Words of the left factor that one word of the right meets.
    const LEFT_WORDS: usize = Self::FORMAT.right_values() / Self::FORMAT.left_values();

    /// Rounds two vectors of values to one of bf16 pairs.
    #[inline(always)]
    unsafe fn pair(first: V, second: V) -> V {
        // SAFETY: the caller has the instruction set.
        unsafe { first.zip(second, bf16::pair) }
    }

    /// The same, but each pair is two neighbouring lanes, first of one vector and then of the other.
    #[inline(always)]
    unsafe fn neighbours(first: V, second: V) -> V {
        let mut words = [0.0; LINE];
        // SAFETY: no vector is longer than a line.
        unsafe {
            for (vector, words) in [first, second].into_iter().zip(words.chunks_mut(V::LANES / 2)) {
                bf16::pair_neighbours(&vector.lanes()[..V::LANES], words);
            }
            V::load(words.as_ptr())
        }
    }

    /// What the left's word number `part` is multiplied by.
    #[inline(always)]
    unsafe fn operand(right: V, _part: usize) -> V {
        right
    }

    #[inline(always)]
    unsafe fn accumulate(sum: V, left: V, right: V) -> V {
        // SAFETY: the caller has the instruction set.
        unsafe { sum.add_product(left, right) }
    }
}

pub struct Singles;

impl<V: Vector> Step<V> for Singles {
    const FORMAT: Format = Format::Singles;
}

pub struct RightPairs;

impl<V: Vector> Step<V> for RightPairs {
    const FORMAT: Format = Format::RightPairs;

    #[inline(always)]
    unsafe fn operand(right: V, part: usize) -> V {
        // SAFETY: the caller has the instruction set.
        unsafe { right.widen(part == 1) }
    }
}

/// Implements methods of [`Vector`] that are one intrinsic each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arguments:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($($arguments)*) $(-> $result)? {
            // SAFETY: what `Vector` asks of its callers is what the intrinsics need.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;
