//! Handles to memory that a backend owns. They carry a shape and no data.

use std::marker::PhantomData;
use std::ops::Range;

use crate::{Precision, nf4};

/// A rectangle of one buffer: `rows` runs of `cols` elements, `stride` apart.
#[derive(Clone, Copy, Debug)]
pub struct View<T> {
    pub buffer: usize,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
    element: PhantomData<T>,
}

/// Always f32: master weights, gradients, Adam state, log-probabilities.
pub type Floats = View<f32>;
/// Token ids, positions and the records that describe trees and pages.
pub type Words = View<u32>;
/// Values that flow between operations, in whatever type the backend prefers.
pub type Activations = View<Activation>;

#[derive(Clone, Copy, Debug)]
pub enum Activation {}

/// A `[rows, cols]` weight matrix in the backend's own layout.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub buffer: usize,
    pub rows: usize,
    pub cols: usize,
    /// Above 1, it is a stack of that many experts' matrices, each with an equal part of the rows.
    pub experts: usize,
    pub encoding: Encoding,
}

/// How a matrix holds its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// In the compute precision.
    Plain,
    /// In [4 bits](crate::nf4), for a matrix whose rows are whole blocks. Products read each weight as the nearest
    /// value of the compute precision. It cannot be an embedding's table.
    Nf4,
}

impl Encoding {
    pub fn bytes(self, weights: usize, precision: Precision) -> usize {
        match self {
            Self::Plain => weights * precision.bytes(),
            Self::Nf4 => weights / nf4::BLOCK * nf4::BLOCK_WORDS * size_of::<u32>(),
        }
    }
}

impl Matrix {
    pub fn rows_per_expert(self) -> usize {
        self.rows / self.experts
    }
}

impl<T: Copy> View<T> {
    /// The whole of a buffer, as one row.
    pub fn whole(buffer: usize, len: usize) -> Self {
        Self { buffer, offset: 0, rows: 1, cols: len, stride: len, element: PhantomData }
    }

    pub fn len(self) -> usize {
        self.rows * self.cols
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn is_contiguous(self) -> bool {
        self.rows <= 1 || self.stride == self.cols
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows, "rows {range:?} of {}", self.rows);
        Self { offset: self.offset + range.start * self.stride, rows: range.len(), ..self }
    }

    /// Row `first`, and every `step`th after it.
    pub fn every(self, first: usize, step: usize) -> Self {
        let rest = self.rows(first..self.rows);
        Self { rows: rest.rows.div_ceil(step), stride: step * self.stride, ..rest }
    }

    /// The first `rows` rows.
    pub fn top(self, rows: usize) -> Self {
        self.rows(0..rows)
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.cols, "columns {range:?} of {}", self.cols);
        Self { offset: self.offset + range.start, cols: range.len(), ..self }
    }

    /// A dense `[rows, cols]` rectangle that begins `start` elements into a contiguous view.
    pub fn shaped(self, start: usize, rows: usize, cols: usize) -> Self {
        assert!(self.is_contiguous() && start + rows * cols <= self.len(), "shape exceeds the view");
        Self { offset: self.offset + start, rows, cols, stride: cols, ..self }
    }

    /// Every `count` rows as one, with the gaps between them.
    pub fn folded(self, count: usize) -> Self {
        Self { rows: self.rows / count, cols: count * self.stride, stride: count * self.stride, ..self }
    }

    /// Undoes [`Self::folded`], for rows that had `cols` columns.
    pub fn unfolded(self, count: usize, cols: usize) -> Self {
        self.shaped(0, self.rows * count, self.cols / count).columns(0..cols)
    }

    /// A range of a contiguous view, as one row.
    pub fn flat(self, range: Range<usize>) -> Self {
        self.shaped(range.start, 1, range.len())
    }

    /// Where row `row` lies in the buffer.
    pub fn row_range(self, row: usize) -> Range<usize> {
        let start = self.offset + row * self.stride;
        start..start + self.cols
    }
}
