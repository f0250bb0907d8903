//! The weights that passes read: the master weights rounded to the compute precision and packed by the backend.

use std::ops::Range;

use cohort_ops::{Backend, Floats, Matrix, PACK_ROWS};

use super::files::CHUNK_VALUES;
use super::{Block, Flat};
use crate::Result;
use crate::optimizer::Optimizer;

pub struct ComputeWeights {
    matrices: Vec<Matrix>,
    vectors: Floats,
    /// Where the vectors begin in the flat layout.
    first_vector: usize,
}

impl ComputeWeights {
    pub fn alloc(backend: &mut dyn Backend, flat: &Flat) -> Result<Self> {
        let matrices = flat.matrices.iter().map(|block| backend.alloc_matrix(block.rows, block.cols));
        Ok(Self {
            matrices: matrices.collect::<cohort_ops::Result<_>>()?,
            vectors: backend.alloc_floats(flat.vectors.len())?,
            first_vector: flat.vectors.start,
        })
    }

    pub fn matrix(&self, block: Block) -> Matrix {
        self.matrices[block.index]
    }

    pub fn vector(&self, block: Block) -> Floats {
        self.vectors.shaped(block.offset - self.first_vector, 1, block.cols)
    }

    /// From a whole flat array.
    pub fn pack(&self, backend: &mut dyn Backend, flat: &Flat, values: Floats) {
        for &block in &flat.matrices {
            backend.pack(block.of(values), self.matrix(block), 0, &flat.stack(block));
        }
        self.round_vectors(backend, flat, values.flat(flat.vectors.clone()));
    }

    /// From the part of a flat array that holds the vectors.
    pub fn round_vectors(&self, backend: &mut dyn Backend, flat: &Flat, values: Floats) {
        for tensor in flat.tensors_in(flat.vectors.clone()) {
            let range = tensor.range.start - self.first_vector..tensor.range.end - self.first_vector;
            backend.round(values.flat(range.clone()), self.vectors.flat(range), tensor.dither);
        }
    }

    /// Fills each of `sets` by `read`, and the optimiser's master weights if there is one. Only a chunk is in transit
    /// at a time.
    pub fn load(
        backend: &mut dyn Backend,
        flat: &Flat,
        read: &dyn Fn(Range<usize>) -> Result<Vec<f32>>,
        optimizer: Option<&Optimizer>,
        sets: &[&Self],
    ) -> Result<()> {
        let chunk_rows = |block: &Block| (CHUNK_VALUES / block.cols).max(1).next_multiple_of(PACK_ROWS);
        let largest = flat.matrices.iter().map(|block| chunk_rows(block) * block.cols).max().unwrap_or(0);
        let staging = backend.alloc_floats(largest.max(flat.vectors.len()))?;
        let upload = |backend: &mut dyn Backend, start: usize, rows: usize, cols: usize| -> Result<Floats> {
            let (end, staged) = (start + rows * cols, staging.shaped(0, rows, cols));
            let values = read(start..end)?;
            if let Some(Optimizer { shard, state, .. }) = optimizer
                && let own = (start.max(shard.start)..end.min(shard.end))
                && !own.is_empty()
            {
                let master = state.weights.flat(own.start - shard.start..own.end - shard.start);
                backend.write_floats(master, &values[own.start - start..own.end - start]);
                if own == (start..end) {
                    return Ok(master.shaped(0, rows, cols));
                }
            }
            backend.write_floats(staged, &values);
            Ok(staged)
        };
        for block in &flat.matrices {
            let stack = flat.stack(*block);
            for first in (0..block.rows).step_by(chunk_rows(block)) {
                let rows = chunk_rows(block).min(block.rows - first);
                let chunk = upload(backend, block.offset + first * block.cols, rows, block.cols)?;
                sets.iter().for_each(|set| backend.pack(chunk, set.matrix(*block), first, &stack));
            }
        }
        let vectors = upload(backend, flat.vectors.start, 1, flat.vectors.len())?;
        sets.iter().for_each(|set| set.round_vectors(backend, flat, vectors));
        Ok(())
    }
}
