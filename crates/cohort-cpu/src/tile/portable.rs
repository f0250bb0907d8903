//! Plain arrays, for a CPU that has none of the other instruction sets.

use std::array;

use super::kernel::{Kernel, kernel};
use super::vector::{RightPairs, Singles, Vector};
use crate::bf16;

pub const SINGLES: Kernel = kernel!([f32; 4], Singles);
pub const RIGHT_PAIRS: Kernel = kernel!([f32; 4], RightPairs);

impl<const LANES: usize> Vector for [f32; LANES] {
    const LANES: usize = LANES;
    const TILE_ROWS: usize = 4;

    unsafe fn splat(value: f32) -> Self {
        [value; LANES]
    }

    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller has that many values there.
        unsafe { from.cast::<Self>().read() }
    }

    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller has room for them there.
        unsafe { to.cast::<Self>().write(self) }
    }

    unsafe fn add(self, other: Self) -> Self {
        array::from_fn(|i| self[i] + other[i])
    }

    unsafe fn sub(self, other: Self) -> Self {
        array::from_fn(|i| self[i] - other[i])
    }

    unsafe fn mul(self, other: Self) -> Self {
        array::from_fn(|i| self[i] * other[i])
    }

    unsafe fn max(self, other: Self) -> Self {
        array::from_fn(|i| if self[i] > other[i] { self[i] } else { other[i] })
    }

    unsafe fn low_bits_as_exponent(self) -> Self {
        self.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }

    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        array::from_fn(|i| self[i] + a[i] * b[i])
    }

    unsafe fn widen(self, second: bool) -> Self {
        self.map(|word| bf16::unpair(word)[usize::from(second)])
    }
}
