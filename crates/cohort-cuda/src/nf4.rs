//! Weights in 4 bits. A product expands them into the scratch, a piece at a time, and then goes on as with any others.

use std::ops::Range;

use cohort_ops::nf4::{BLOCK, BLOCK_WORDS, LEVELS, WORD_CODES};
use cohort_ops::{Encoding, Floats, Matrix, Words};

use crate::Cuda;
use crate::backend::rows_of;
use crate::compile::Module;
use crate::launch::Grid;
use crate::memory::int;

/// Rows in which one thread expands a word.
const BAND: usize = 8;
pub const CONSTANTS: [(&str, usize); 3] = [("BAND", BAND), ("BLOCK", BLOCK), ("WORD_CODES", WORD_CODES)];

/// `Quantized` in nf4.cu.
#[derive(Clone, Copy)]
#[repr(C)]
struct Quantized {
    codes: u64,
    scales: u64,
    rows_per_expert: i32,
    cols: i32,
}

/// Which side of a matrix the columns of a product's result are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Outputs,
    Inputs,
}

pub fn words_in(weights: usize) -> usize {
    weights / BLOCK * BLOCK_WORDS
}

impl Cuda {
    fn quantized(&self, matrix: Matrix) -> Quantized {
        assert!(matrix.cols.is_multiple_of(BLOCK), "rows in 4 bits are whole blocks");
        let weights = matrix.rows * matrix.cols;
        let words = Words::whole(matrix.buffer, words_in(weights));
        let first_scale = weights / WORD_CODES;
        Quantized {
            codes: self.memory.address(words),
            scales: self.memory.address(words.flat(first_scale..words.len())),
            rows_per_expert: int(matrix.rows_per_expert()),
            cols: int(matrix.cols),
        }
    }

    pub(crate) fn quantize(&mut self, from: Floats, matrix: Matrix, first_row: usize) {
        assert!(first_row + from.rows <= matrix.rows, "the rows lie in the matrix");
        let grid = Grid::of_packs(from.rows, from.cols);
        let from = self.memory.sized(from, from.rows, matrix.cols);
        self.launch(
            Module::Nf4,
            "quantize",
            grid,
            &[&from, &LEVELS, &int(first_row), &self.quantized(matrix)],
        );
    }

    /// Gives `multiply` plain matrices, each with the columns of the result that it serves. `starts` are those of the
    /// experts' rows.
    pub(crate) fn in_plain_pieces(
        &mut self,
        weight: Matrix,
        side: Side,
        starts: Option<Words>,
        mut multiply: impl FnMut(&mut Self, Matrix, Range<usize>),
    ) {
        let len = if side == Side::Outputs { weight.rows_per_expert() } else { weight.cols };
        if weight.encoding == Encoding::Plain {
            return multiply(self, weight, 0..len);
        }
        let fitting = self.expanded.len() / (weight.rows * weight.cols / len);
        // Whole blocks keep the result's columns aligned for cuBLAS.
        let unit = if fitting >= BLOCK { BLOCK } else { WORD_CODES };
        let size = (fitting / unit * unit).min(self.piece_len);
        let starts = starts.map_or(0, |starts| self.memory.array(starts, weight.experts + 1));
        for first in (0..len).step_by(size) {
            let columns = first..len.min(first + size);
            let (rows, cols) = match side {
                Side::Outputs => (columns.clone(), 0..weight.cols),
                Side::Inputs => (0..weight.rows_per_expert(), columns.clone()),
            };
            let piece = Matrix {
                buffer: self.expanded.buffer,
                rows: weight.experts * rows.len(),
                cols: cols.len(),
                encoding: Encoding::Plain,
                ..weight
            };
            let from = self.quantized(weight);
            let to = self.memory.region(rows_of(piece));
            let mut grid = Grid::of_packs(rows.len().div_ceil(BAND), piece.cols);
            grid.blocks[1] = weight.experts;
            self.launch(
                Module::Nf4,
                "expand",
                grid,
                &[&from, &LEVELS, &int(rows.start), &int(rows.len()), &int(cols.start), &starts, &to],
            );
            multiply(self, piece, columns);
        }
    }
}
