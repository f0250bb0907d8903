//! The weights that passes read: the master weights in the compute precision, packed by the backend.

use std::ops::Range;

use cohort_ops::{Backend, Encoding, Floats, Matrix, PACK_ROWS};

use super::{CHUNK_VALUES, Layout, MatrixParam, VectorParam};
use crate::Result;

pub struct ComputeWeights {
    matrices: Vec<Matrix>,
    vectors: Floats,
}

/// The range of the flat layout whose master weights this rank keeps, and where it keeps them.
pub struct MasterShard {
    pub range: Range<usize>,
    pub weights: Floats,
}

impl ComputeWeights {
    pub fn alloc(backend: &mut dyn Backend, layout: &Layout) -> Result<Self> {
        let matrices = layout.matrices.iter().map(|&matrix| {
            backend.alloc_matrix(matrix.rows, matrix.cols, matrix.experts, layout.encoding(matrix))
        });
        Ok(Self {
            matrices: matrices.collect::<cohort_ops::Result<_>>()?,
            vectors: backend.alloc_floats(layout.vectors.len())?,
        })
    }

    pub fn matrix(&self, matrix: MatrixParam) -> Matrix {
        self.matrices[matrix.index]
    }

    pub fn vector(&self, vector: VectorParam) -> Floats {
        vector.of(self.vectors)
    }

    /// Sets all weights from a whole flat array.
    pub fn set_all(&self, backend: &mut dyn Backend, layout: &Layout, master: Floats) {
        for &matrix in &layout.matrices {
            self.set_matrix(backend, layout, matrix, master);
        }
        self.set_vectors(backend, layout, master.flat(layout.vectors.clone()));
    }

    /// Sets one matrix from a whole flat array.
    pub fn set_matrix(
        &self,
        backend: &mut dyn Backend,
        layout: &Layout,
        matrix: MatrixParam,
        master: Floats,
    ) {
        backend.pack(matrix.of(master), self.matrix(matrix), 0, &layout.stack(matrix));
    }

    /// Sets the vectors from their part of a flat array.
    pub fn set_vectors(&self, backend: &mut dyn Backend, layout: &Layout, vectors: Floats) {
        let first = layout.vectors.start;
        for tensor in layout.tensors_in(layout.vectors.clone()) {
            let range = tensor.range.start - first..tensor.range.end - first;
            let dither = (!tensor.form.stays_f32).then_some(tensor.dither);
            backend.round(vectors.flat(range.clone()), self.vectors.flat(range), dither, tensor.form.plus);
        }
    }

    /// Fills each of `copies` by `read`, and the `master` weights too if there are any. Only a chunk is in transit
    /// at a time.
    pub fn load(
        backend: &mut dyn Backend,
        layout: &Layout,
        read: &dyn Fn(Range<usize>) -> Result<Vec<f32>>,
        master: Option<MasterShard>,
        copies: &[&Self],
    ) -> Result<()> {
        let chunk_rows =
            |matrix: &MatrixParam| (CHUNK_VALUES / matrix.cols).max(1).next_multiple_of(PACK_ROWS);
        let chunk_lens = layout.matrices.iter().map(|matrix| chunk_rows(matrix) * matrix.cols);
        let staging = backend.alloc_floats(chunk_lens.fold(layout.vectors.len(), usize::max))?;
        let upload = |backend: &mut dyn Backend, range: Range<usize>, encoding: Encoding| -> Result<Floats> {
            let values = match encoding {
                Encoding::Plain => layout.read_quantized(range.clone(), read)?,
                // Packing quantises them, and is quicker.
                Encoding::Nf4 => read(range.clone())?,
            };
            if let Some(whole) = master.as_ref().and_then(|master| master.keep(backend, range, &values)) {
                return Ok(whole);
            }
            let staged = staging.flat(0..values.len());
            backend.write_floats(staged, &values);
            Ok(staged)
        };
        for &matrix in &layout.matrices {
            let stack = layout.stack(matrix);
            let encoding = layout.encoding(matrix);
            let expert_rows = matrix.rows / matrix.experts;
            let chunks_of = |first| (first..first + expert_rows).step_by(chunk_rows(&matrix));
            for first_row in (0..matrix.rows).step_by(expert_rows).flat_map(chunks_of) {
                let rows = chunk_rows(&matrix).min(expert_rows - first_row % expert_rows);
                let start = matrix.offset + first_row * matrix.cols;
                let chunk = upload(backend, start..start + rows * matrix.cols, encoding)?.shaped(
                    0,
                    rows,
                    matrix.cols,
                );
                copies.iter().for_each(|copy| backend.pack(chunk, copy.matrix(matrix), first_row, &stack));
            }
        }
        let vectors = upload(backend, layout.vectors.clone(), Encoding::Plain)?;
        copies.iter().for_each(|copy| copy.set_vectors(backend, layout, vectors));
        Ok(())
    }
}

impl MasterShard {
    /// Stores this rank's part of the `values` of `range`. If that is all of them, says where they now lie.
    fn keep(&self, backend: &mut dyn Backend, range: Range<usize>, values: &[f32]) -> Option<Floats> {
        let own = range.start.max(self.range.start)..range.end.min(self.range.end);
        if own.is_empty() {
            return None;
        }
        let place = self.weights.flat(own.start - self.range.start..own.end - self.range.start);
        backend.write_floats(place, &values[own.start - range.start..own.end - range.start]);
        (own == range).then_some(place)
    }
}
