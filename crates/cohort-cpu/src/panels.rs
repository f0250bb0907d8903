//! How weights are stored: as the right factor of the forward product, in the order that the tile loop reads it.

use std::ops::Range;

use cohort_ops::nf4::{self, BLOCK, BLOCK_WORDS, WORD_CODES};
use cohort_ops::{Dither, Encoding, Matrix};

use crate::bf16;
use crate::grid::{Grid, GridMut, piece};
use crate::tile::Multiplier;

/// The layout of a matrix `[outputs, inputs]`. In a stack, each expert's matrix has panels of its own.
#[derive(Clone, Copy)]
pub struct Panels {
    pub outputs: usize,
    pub inputs: usize,
    pub width: usize,
    /// Values in a word of a plain panel.
    pub values: usize,
    pub encoding: Encoding,
}

impl Panels {
    pub fn new(multiplier: &Multiplier, matrix: Matrix) -> Self {
        Self {
            outputs: matrix.rows_per_expert(),
            inputs: matrix.cols,
            width: multiplier.width(),
            values: multiplier.format().right_values(),
            encoding: matrix.encoding,
        }
    }

    pub fn count(&self) -> usize {
        self.outputs.div_ceil(self.width)
    }

    /// The panels of one expert, among those of its stack.
    pub fn of_expert(&self, expert: usize) -> Range<usize> {
        expert * self.count()..(expert + 1) * self.count()
    }

    /// The panel that holds a row of a stack.
    pub fn holding(&self, row: usize) -> usize {
        row / self.outputs * self.count() + row % self.outputs / self.width
    }

    /// The rows of a stack that a panel holds.
    pub fn rows_in(&self, panel: usize) -> Range<usize> {
        let first = panel / self.count() * self.outputs;
        let own = piece(panel % self.count(), self.width, self.outputs);
        first + own.start..first + own.end
    }

    /// Words in one panel.
    pub fn words(&self) -> usize {
        self.words_before(self.inputs)
    }

    /// Where an input begins in a panel. In 4 bits, it must begin a block.
    pub fn words_before(&self, input: usize) -> usize {
        match self.encoding {
            Encoding::Plain => input.div_ceil(self.values) * self.width,
            Encoding::Nf4 => input / BLOCK * BLOCK_WORDS * self.width,
        }
    }

    /// Fills a panel from its rows of the master weights, each with its `dither`. `space` is as long as the panel.
    #[inline(always)]
    pub fn pack(
        &self,
        multiplier: &Multiplier,
        master: Grid,
        dither: impl Fn(usize) -> Dither,
        panel: &mut [f32],
        space: &mut [f32],
    ) {
        let steps = panel.len() / self.width;
        for (output, words) in space.chunks_exact_mut(steps).take(master.rows()).enumerate() {
            match (self.encoding, self.values) {
                (Encoding::Nf4, _) => quantize(master.row(output), words),
                (Encoding::Plain, 2) => bf16::pair_weights(master.row(output), dither(output), words),
                (Encoding::Plain, _) => words.copy_from_slice(master.row(output)),
            }
        }
        multiplier
            .transpose(Grid::new(space, steps).row_range(0..master.rows()), GridMut::new(panel, self.width));
    }

    /// One row of the matrix, whose panels are the rows of `stored`.
    pub fn unpack_row(&self, stored: Grid, output: usize, row: &mut [f32]) {
        assert_eq!(self.encoding, Encoding::Plain);
        let words = stored.row(output / self.width)[output % self.width..].iter().step_by(self.width);
        for (values, &word) in row.chunks_mut(self.values).zip(words) {
            let unpacked = if self.values == 2 { bf16::unpair(word) } else { [word; 2] };
            values.iter_mut().zip(unpacked).for_each(|(value, unpacked)| *value = unpacked);
        }
    }

    /// Words in a part of a panel that is as deep as it is wide.
    pub fn square(&self) -> usize {
        self.width * self.width / self.values
    }

    /// Turns one plain panel into its steps of the backward product's right factor, which run over the outputs. `to`
    /// has a row for each panel of that factor. The panel is read in order, since it comes from main memory.
    #[inline(always)]
    pub fn transpose(&self, multiplier: &Multiplier, panel: &[f32], mut to: GridMut) {
        let width = self.width;
        for (index, from) in panel.chunks(self.square()).enumerate() {
            let to = to.row(index);
            if multiplier.transposed_square(from, to) {
                continue;
            }
            for (step, from) in from.chunks_exact(width).enumerate() {
                let rows = to.chunks_exact_mut(width);
                if self.values == 2 {
                    rows.zip(from.as_chunks().0)
                        .for_each(|(to, &words)| to.as_chunks_mut().0[step] = bf16::transpose(words));
                } else {
                    rows.zip(from).for_each(|(to, &word)| to[step] = word);
                }
            }
        }
    }
}

/// A row of weights as blocks, each its scale and then its codes.
#[inline(always)]
fn quantize(weights: &[f32], words: &mut [f32]) {
    for (block, words) in weights.as_chunks::<BLOCK>().0.iter().zip(words.as_chunks_mut::<BLOCK_WORDS>().0) {
        let scale = nf4::scale_of(block);
        let mut codes = [0; BLOCK];
        for (i, (code, &weight)) in codes.iter_mut().zip(block).enumerate() {
            *code = nf4::code_of(weight, scale) << (4 * (i % WORD_CODES));
        }
        words[0] = scale;
        for (word, codes) in words[1..].iter_mut().zip(codes.as_chunks::<WORD_CODES>().0) {
            *word = f32::from_bits(codes.iter().fold(0, |word, code| word | code));
        }
    }
}
