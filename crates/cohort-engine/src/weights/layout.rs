//! Where each parameter lies in the flat arrays of master weights, gradients and Adam's moments.
//!
//! The matrices come first, in the order that they were declared in, and the vectors last. Tensors that read the same
//! input, such as the projections to queries, keys and values, are stacked into one matrix.

use std::ops::Range;

use cohort_ops::{Dither, Floats, Precision, StackedTensor};

/// A matrix, as a block refers to it.
#[derive(Clone, Copy)]
pub struct MatrixParam {
    /// Its number among the matrices.
    pub index: usize,
    pub offset: usize,
    /// Of all experts together.
    pub rows: usize,
    pub cols: usize,
    /// 1, unless it is a stack of experts' matrices.
    pub experts: usize,
}

/// A vector, as a block refers to it.
#[derive(Clone, Copy)]
pub struct VectorParam {
    /// From the first vector.
    offset: usize,
    pub len: usize,
}

/// One parameter, with the name and the shape that transformers gives it in a model of text alone.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub range: Range<usize>,
    pub dither: Dither,
    pub form: Form,
}

/// How a tensor's values start, and how passes read them.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub initial: Initial,
    /// Passes read each value with this added.
    pub plus: f32,
    /// Whether it is computed with and saved as f32, whatever the precision.
    pub stays_f32: bool,
    /// Whether passes read what NF4 keeps of it.
    pub is_quantized: bool,
}

/// A new model's values.
#[derive(Clone, Copy, Debug)]
pub enum Initial {
    Normal,
    Constant(f32),
    LogOfUniform { low: f32, high: f32 },
}

/// A small tensor, which is not packed and does not decay.
pub struct Vector {
    pub name: String,
    pub shape: Vec<usize>,
    pub form: Form,
}

/// A tensor to be stacked with others: its name, and its length along the stack.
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

impl Form {
    pub const WEIGHTS: Self =
        Self { initial: Initial::Normal, plus: 0.0, stays_f32: false, is_quantized: false };
    pub const BIAS: Self = Self { initial: Initial::Constant(0.0), ..Self::WEIGHTS };
    /// A norm that multiplies by `w`, and one that multiplies by `1 + w`.
    pub const GAIN: Self = Self { initial: Initial::Constant(1.0), ..Self::WEIGHTS };
    pub const CENTRED_GAIN: Self = Self { plus: 1.0, ..Self::BIAS };
}

impl Tensor {
    pub fn cols(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Its own, in a model of that `precision`.
    pub fn precision(&self, precision: Precision) -> Precision {
        if self.form.stays_f32 { Precision::F32 } else { precision }
    }

    /// The offsets from a place in the flat array on.
    pub fn dither_at(&self, at: usize) -> Dither {
        self.dither.skip(at - self.range.start)
    }
}

impl Part {
    pub fn into_vector(self, form: Form) -> Vector {
        Vector { name: self.name, shape: vec![self.len], form }
    }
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
        let first = self.tensors.partition_point(|tensor| tensor.range.end <= range.start);
        let part =
            move |tensor: &Tensor| range.start.max(tensor.range.start)..range.end.min(tensor.range.end);
        let onwards = self.tensors[first..].iter();
        onwards.map(move |tensor| (tensor, part(tensor))).take_while(|(_, part)| !part.is_empty())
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
        for part in parts {
            append(&mut self.matrix_tensors, part.name, vec![part.len, cols], Form::WEIGHTS);
        }
        self.end_matrix(cols, 1)
    }

    /// One tensor that has a matrix of `part.len` rows for each expert.
    pub fn expert_matrices(&mut self, part: Part, cols: usize, experts: usize) -> MatrixParam {
        append(&mut self.matrix_tensors, part.name, vec![experts, part.len, cols], Form::WEIGHTS);
        self.end_matrix(cols, experts)
    }

    /// Joins the tensors since the last matrix.
    fn end_matrix(&mut self, cols: usize, experts: usize) -> MatrixParam {
        let offset = self.matrices.last().map_or(0, |matrix| matrix.range().end);
        let rows = (end_of(&self.matrix_tensors) - offset) / cols;
        let matrix = MatrixParam { index: self.matrices.len(), offset, rows, cols, experts };
        self.matrices.push(matrix);
        matrix
    }

    /// The `parts` lie one after another.
    pub fn vector(&mut self, parts: impl IntoIterator<Item = Vector>) -> VectorParam {
        let offset = end_of(&self.vector_tensors);
        for part in parts {
            append(&mut self.vector_tensors, part.name, part.shape, part.form);
        }
        VectorParam { offset, len: end_of(&self.vector_tensors) - offset }
    }

    pub fn finish(self) -> Layout {
        let mut tensors = self.matrix_tensors;
        let first_vector = end_of(&tensors);
        for vector in self.vector_tensors {
            append(&mut tensors, vector.name, vector.shape, vector.form);
        }
        let len = end_of(&tensors);
        Layout { matrices: self.matrices, vectors: first_vector..len, tensors, len }
    }
}

fn end_of(tensors: &[Tensor]) -> usize {
    tensors.last().map_or(0, |tensor| tensor.range.end)
}

fn append(tensors: &mut Vec<Tensor>, name: String, shape: Vec<usize>, form: Form) {
    let start = end_of(tensors);
    let range = start..start + shape.iter().product::<usize>();
    tensors.push(Tensor { dither: Dither::of_tensor(&name), name, shape, range, form });
}
