//! Lays out the factors of a product in the order that the tile loop reads them.
//!
//! A right factor is cut into panels, each as wide as a tile. A panel is `[steps, width]` words, and a word holds
//! one value or a pair. What lies past the edge of the matrix is 0 along the steps, and ignored along the width.

use crate::bf16;
use crate::grid::{Grid, GridMut, piece, pieces};
use crate::isa::vectorised;
use crate::memory::LINE;
use crate::tile::Multiplier;

impl Multiplier {
    /// Copies each row into words of the left factor, and fills the rest of them with 0.
    pub fn pack_rows(&self, from: Grid, mut to: GridMut) {
        if let Some(pack_rows) = self.shuffles().pack_rows {
            // SAFETY: the multiplier came from an `Isa`.
            return unsafe { pack_rows(from, to) };
        }
        let values = self.format().left_values();
        vectorised!(self.isa(), {
            for row in 0..from.rows() {
                pack_row(from.row(row), values, to.row(row));
            }
        });
    }

    /// Copies each strip of `width` columns into a row of `to`, as `[steps, width]` words. A step holds `values` rows.
    pub fn pack_strips(&self, from: Grid, values: usize, width: usize, to: GridMut) {
        match self.shuffles().pack_strips {
            // SAFETY: the multiplier came from an `Isa`.
            Some(pack_strips) if values == 2 => unsafe { pack_strips(from, width, to) },
            _ => vectorised!(self.isa(), pack_strips(from, values, width, to)),
        }
    }

    /// Copies words as they are. `to` may have more columns than `from` has rows.
    pub fn transpose(&self, from: Grid, mut to: GridMut) {
        if let Some(transpose) = self.shuffles().transpose {
            // SAFETY: the multiplier came from an `Isa`.
            return unsafe { transpose(from, to) };
        }
        // A line of each row at a time, so that the scattered reads stay in the first cache.
        for rows in pieces(0..from.rows(), LINE) {
            let from: [_; LINE] = std::array::from_fn(|i| from.row((rows.start + i).min(rows.end - 1)));
            for col in 0..from[0].len() {
                to.row(col)[rows.clone()].iter_mut().zip(from).for_each(|(to, row)| *to = row[col]);
            }
        }
    }

    /// Transposes a whole square of a panel of pairs, if this multiplier has a quick way to, and says so.
    #[inline]
    pub fn transposed_square(&self, from: &[f32], to: &mut [f32]) -> bool {
        let operands = self.shuffles().transpose_pairs.zip(from.try_into().ok().zip(to.try_into().ok()));
        let Some((transpose, (from, to))) = operands else { return false };
        // SAFETY: the multiplier came from an `Isa`.
        unsafe { transpose(from, to) };
        true
    }
}

#[inline(always)]
fn pack_row(row: &[f32], values: usize, words: &mut [f32]) {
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

#[inline(always)]
fn pack_strips(from: Grid, values: usize, width: usize, mut to: GridMut) {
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
        _ => {
            for (strip, cols) in pieces(0..from.cols(), width).enumerate() {
                pack_columns(from.columns(cols), values, GridMut::new(to.row(strip), width));
            }
        }
    }
}
