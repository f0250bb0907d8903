//! Lays out the factors of a product in the order that the tile loop reads them.
//!
//! A right factor is cut into panels, each as wide as a tile. A panel is `[steps, width]` words, and a word holds
//! one value or a pair. What lies past the edge of the matrix is 0 along the steps, and ignored along the width.

use std::ops::Range;

use cohort_ops::{Dither, Matrix};

use crate::bf16;
use crate::grid::{Grid, GridMut, piece};
use crate::memory::LINE;
use crate::tile::Multiplier;

/// How a weight matrix `[outputs, inputs]` is stored: as the right factor of the forward product. In a stack, each
/// expert's matrix has panels of its own.
#[derive(Clone, Copy)]
pub struct Panels {
    pub outputs: usize,
    pub inputs: usize,
    pub width: usize,
    /// Values in a word.
    pub values: usize,
}

impl Panels {
    pub fn new(multiplier: &Multiplier, matrix: Matrix) -> Self {
        Self {
            outputs: matrix.rows_per_expert(),
            inputs: matrix.cols,
            width: multiplier.width(),
            values: multiplier.format().right_values(),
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
        self.inputs.div_ceil(self.values) * self.width
    }

    /// Fills a panel from its rows of the master weights, each with its `dither`. `space` is as long as the panel.
    #[inline(always)]
    pub fn pack(&self, master: Grid, dither: impl Fn(usize) -> Dither, panel: &mut [f32], space: &mut [f32]) {
        let steps = panel.len() / self.width;
        for (output, words) in space.chunks_exact_mut(steps).take(master.rows()).enumerate() {
            match self.values {
                2 => bf16::pair_weights(master.row(output), dither(output), words),
                _ => words.copy_from_slice(master.row(output)),
            }
        }
        // A line of each row at a time, so that the scattered writes stay in the first cache.
        for (index, block) in panel.chunks_mut(LINE * self.width).enumerate() {
            for (output, words) in space.chunks_exact(steps).take(master.rows()).enumerate() {
                for (step, &word) in words[piece(index, LINE, steps)].iter().enumerate() {
                    block[step * self.width + output] = word;
                }
            }
        }
    }

    /// One row of the matrix, whose panels are the rows of `stored`.
    pub fn unpack_row(&self, stored: Grid, output: usize, row: &mut [f32]) {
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

    /// Turns one stored panel into its steps of the backward product's right factor, which run over the outputs. `to`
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

/// Copies a row into words of `values` values, and fills the rest of them with 0.
#[inline(always)]
pub fn pack_row(row: &[f32], values: usize, words: &mut [f32]) {
    if values == 2 {
        return bf16::pair_neighbours(row, words);
    }
    words[..row.len()].copy_from_slice(row);
    words[row.len()..].fill(0.0);
}

/// Copies `from` so that each row of `to` holds `values` of its rows. Rows past its end are 0.
#[inline(always)]
fn pack_columns(from: Grid, values: usize, mut to: GridMut) {
    for step in 0..to.rows() {
        let words = &mut to.row(step)[..from.cols()];
        let row = |i: usize| (step * values + i < from.rows()).then(|| from.row(step * values + i));
        match (row(0), row(1)) {
            (None, _) => words.fill(0.0),
            (Some(row), _) if values == 1 => words.copy_from_slice(row),
            (Some(row), None) => {
                words.iter_mut().zip(row).for_each(|(word, &value)| *word = bf16::pair(value, 0.0))
            }
            (Some(first), Some(second)) => {
                for ((word, &first), &second) in words.iter_mut().zip(first).zip(second) {
                    *word = bf16::pair(first, second);
                }
            }
        }
    }
}

/// The same, with each strip of `width` columns in a row of `to` of its own, as `[steps, width]` words.
#[inline(always)]
pub fn pack_strips(from: Grid, values: usize, width: usize, to: GridMut) {
    // A constant width turns each copy into a few moves.
    #[inline(always)]
    fn of_width<const WIDTH: usize>(from: Grid, values: usize, mut to: GridMut) {
        let whole = from.cols() / WIDTH;
        let rest = from.cols() / WIDTH * WIDTH..from.cols();
        let full_steps = from.rows() / values;
        for step in 0..full_steps {
            let [first, second] = [0, values - 1].map(|i| from.row(step * values + i).as_chunks::<WIDTH>().0);
            for (strip, (first, second)) in first.iter().zip(second).enumerate() {
                let words = &mut to.row(strip).as_chunks_mut::<WIDTH>().0[step];
                let mut packed = *first;
                if values == 2 {
                    packed
                        .iter_mut()
                        .zip(second)
                        .for_each(|(word, &second)| *word = bf16::pair(*word, second));
                }
                *words = packed;
            }
        }
        for strip in 0..whole {
            let from = from.part(full_steps * values..from.rows(), piece(strip, WIDTH, from.cols()));
            pack_columns(from, values, GridMut::new(&mut to.row(strip)[full_steps * WIDTH..], WIDTH));
        }
        if !rest.is_empty() {
            pack_columns(from.columns(rest), values, GridMut::new(to.row(whole), WIDTH));
        }
    }
    match width {
        32 => of_width::<32>(from, values, to),
        16 => of_width::<16>(from, values, to),
        12 => of_width::<12>(from, values, to),
        8 => of_width::<8>(from, values, to),
        6 => of_width::<6>(from, values, to),
        4 => of_width::<4>(from, values, to),
        _ => unreachable!("no tile has a side of {width}"),
    }
}
