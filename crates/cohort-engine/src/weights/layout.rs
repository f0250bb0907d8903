//! Where each parameter lies in the flat arrays of master weights, gradients and Adam's moments.
//!
//! The matrices come first, in the order that they were declared in, and the vectors last. Tensors that read the same
//! input, such as the projections to queries, keys and values, are stacked into one matrix.

use std::ops::Range;

use cohort_ops::{Dither, Floats, StackedTensor};

/// A matrix, as a block refers to it.
#[derive(Clone, Copy)]
pub struct MatrixParam {
    /// Its number among the matrices.
    pub index: usize,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
}

/// A vector, as a block refers to it.
#[derive(Clone, Copy)]
pub struct VectorParam {
    /// From the first vector.
    offset: usize,
    pub len: usize,
}

/// One parameter, as the model's files have it.
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub range: Range<usize>,
    pub dither: Dither,
}

/// A tensor to be stacked with others: its name in the model's files, and its length along the stack.
pub struct Part {
    pub name: String,
    pub len: usize,
}

/// The contents of one flat array.
pub struct Layout {
    pub matrices: Vec<MatrixParam>,
    pub vectors: Range<usize>,
    /// In the order of the array.
    pub tensors: Vec<Tensor>,
    pub len: usize,
}

#[derive(Default)]
pub struct LayoutBuilder {
    matrices: Vec<MatrixParam>,
    matrix_tensors: Vec<Tensor>,
    /// Their ranges count from the first vector, whose place is known only at the end.
    vector_tensors: Vec<Tensor>,
}

impl MatrixParam {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.cols
    }

    /// Its part of a flat array.
    pub fn of(&self, flat: Floats) -> Floats {
        flat.shaped(self.offset, self.rows, self.cols)
    }
}

impl VectorParam {
    /// Its part of the `vectors` of a flat array.
    pub fn of(&self, vectors: Floats) -> Floats {
        vectors.shaped(self.offset, 1, self.len)
    }
}

impl Layout {
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    /// The tensors that begin in a range of the array.
    pub fn tensors_in(&self, range: Range<usize>) -> &[Tensor] {
        let count_before = |at: usize| self.tensors.partition_point(|tensor| tensor.range.start < at);
        &self.tensors[count_before(range.start)..count_before(range.end)]
    }

    /// Each tensor that a range of the array reaches into, with the part of the range that is its.
    pub fn parts_of(&self, range: Range<usize>) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        let part =
            move |tensor: &Tensor| range.start.max(tensor.range.start)..range.end.min(tensor.range.end);
        self.tensors.iter().map(move |tensor| (tensor, part(tensor))).filter(|(_, part)| !part.is_empty())
    }

    /// The tensors that a matrix is made of.
    pub fn stack(&self, matrix: MatrixParam) -> Vec<StackedTensor> {
        let row_of = |at: usize| (at - matrix.offset) / matrix.cols;
        let stacked = |tensor: &Tensor| StackedTensor {
            rows: row_of(tensor.range.start)..row_of(tensor.range.end),
            dither: tensor.dither,
        };
        self.tensors_in(matrix.range()).iter().map(stacked).collect()
    }
}

impl LayoutBuilder {
    pub fn matrix(&mut self, parts: impl IntoIterator<Item = Part>, cols: usize) -> MatrixParam {
        let offset = end_of(&self.matrix_tensors);
        for part in parts {
            append(&mut self.matrix_tensors, part.name, vec![part.len, cols]);
        }
        let rows = (end_of(&self.matrix_tensors) - offset) / cols;
        let matrix = MatrixParam { index: self.matrices.len(), offset, rows, cols };
        self.matrices.push(matrix);
        matrix
    }

    pub fn vector(&mut self, parts: impl IntoIterator<Item = Part>) -> VectorParam {
        let offset = end_of(&self.vector_tensors);
        for part in parts {
            append(&mut self.vector_tensors, part.name, vec![part.len]);
        }
        VectorParam { offset, len: end_of(&self.vector_tensors) - offset }
    }

    pub fn finish(self) -> Layout {
        let mut tensors = self.matrix_tensors;
        let first_vector = end_of(&tensors);
        for vector in self.vector_tensors {
            append(&mut tensors, vector.name, vector.shape);
        }
        let len = end_of(&tensors);
        Layout { matrices: self.matrices, vectors: first_vector..len, tensors, len }
    }
}

fn end_of(tensors: &[Tensor]) -> usize {
    tensors.last().map_or(0, |tensor| tensor.range.end)
}

fn append(tensors: &mut Vec<Tensor>, name: String, shape: Vec<usize>) {
    let start = end_of(tensors);
    let range = start..start + shape.iter().product::<usize>();
    tensors.push(Tensor { dither: Dither::of_tensor(&name), name, shape, range });
}
