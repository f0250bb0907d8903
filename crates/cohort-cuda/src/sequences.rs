//! Token trees and caches of states, as kernels take them.

use cohort_ops::{Branch, Span, StateCache, StateSlots, Tree, Words};

use crate::Cuda;
use crate::memory::{Region, int};

/// These two are laid out as their namesakes in sequences.cuh.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelTree {
    branches: u64,
    ends: u64,
    positions: u64,
    branch_count: i32,
    rows: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelStateCache {
    states: Region,
    spans: u64,
    slots: u64,
    span_count: i32,
}

pub fn count_of<Record>(records: Words) -> usize {
    records.len() * size_of::<u32>() / size_of::<Record>()
}

impl Cuda {
    pub(crate) fn tree(&self, tree: Tree, rows: usize) -> KernelTree {
        KernelTree {
            branches: self.memory.address(tree.branches),
            ends: self.memory.array(tree.subtree_ends, rows),
            positions: self.memory.array(tree.positions, rows),
            branch_count: int(count_of::<Branch>(tree.branches)),
            rows: int(rows),
        }
    }

    /// For states of that many f32 values.
    pub(crate) fn state_cache(&self, cache: StateCache, floats: usize) -> KernelStateCache {
        let StateCache { states, spans, slots } = cache;
        let per_float = size_of::<f32>() / self.precision.bytes();
        assert!(states.cols >= floats * per_float, "a slot holds a state");
        assert!(
            states.offset.is_multiple_of(per_float) && states.stride.is_multiple_of(per_float),
            "a state begins at a multiple of four bytes"
        );
        assert_eq!(count_of::<Span>(spans), count_of::<StateSlots>(slots), "each span has its slots");
        let stride = (states.stride / per_float) as i64;
        KernelStateCache {
            states: Region { stride, cols: int(floats), ..self.memory.region(states) },
            spans: self.memory.address(spans),
            slots: self.memory.address(slots),
            span_count: int(count_of::<Span>(spans)),
        }
    }
}
