//! Takes a strip of a state through the tokens of a segment.
//!
//! A strip is 32 columns of the state, or of its transpose. No strip depends on another, and one fits in the first
//! cache. Each token costs one pass over it, which also reads what the next token will need.

use std::ops::Range;

use crate::grid::Grid;
use crate::isa::{Isa, vectorised};
use crate::math;

/// Two vectors of the widest kind, so that a reader has two sums to work on while each waits for its last term.
pub const LANES: usize = 32;

/// One row of a strip.
pub type Lanes = [f32; LANES];

#[derive(Clone, Copy)]
pub struct Sweep<'a> {
    /// What each token multiplies the state by.
    pub decays: &'a [f32],
    pub isa: Isa,
}

/// Each has a row for every token, with a value for every row of the strip.
#[derive(Clone, Copy)]
pub struct Factors<'a, const PROBES: usize, const COLUMNS: usize> {
    /// They read the strip before the token changes it.
    pub probes: [Grid<'a>; PROBES],
    /// The strip gains their outer products with some lanes.
    pub columns: [Grid<'a>; COLUMNS],
}

impl Sweep<'_> {
    /// For each token, the strip decays, `write` turns what the probes read into lanes for the column, and the strip
    /// gains that outer product.
    #[inline(always)]
    pub fn forward(
        self,
        strip: &mut [Lanes],
        tokens: Range<usize>,
        Factors { probes, columns: [column] }: Factors<2, 1>,
        mut write: impl FnMut(usize, [Lanes; 2]) -> Lanes,
    ) {
        let probes_of = |token: usize| probes.map(|probe| probe.row(token.min(tokens.end - 1)));
        let mut probed = self.pass(strip, 1.0, [], probes_of(tokens.start));
        for token in tokens.clone() {
            let decay = self.decays[token];
            let written = write(token, [times(decay, probed[0]), times(decay, probed[1])]);
            probed = self.pass(strip, decay, [(column.row(token), written)], probes_of(token + 1));
        }
    }

    /// For each token from the last, `write` turns what the probe reads into lanes for the two columns, and the strip
    /// gains both outer products and then decays.
    #[inline(always)]
    pub fn backward(
        self,
        strip: &mut [Lanes],
        tokens: Range<usize>,
        Factors { probes: [probes], columns }: Factors<1, 2>,
        mut write: impl FnMut(usize, Lanes) -> [Lanes; 2],
    ) {
        let [mut probed] = self.pass(strip, 1.0, [], [probes.row(tokens.end - 1)]);
        for token in tokens.clone().rev() {
            let decay = self.decays[token];
            let written = write(token, probed);
            let products = [
                (columns[0].row(token), times(decay, written[0])),
                (columns[1].row(token), times(decay, written[1])),
            ];
            let next = probes.row(token.saturating_sub(1).max(tokens.start));
            [probed] = self.pass(strip, decay, products, [next]);
        }
    }

    #[inline(never)]
    fn pass<const WRITES: usize, const READS: usize>(
        self,
        strip: &mut [Lanes],
        decay: f32,
        products: [(&[f32], Lanes); WRITES],
        readers: [&[f32]; READS],
    ) -> [Lanes; READS] {
        match self.isa.fuses() {
            true => vectorised!(self.isa, pass::<true, WRITES, READS>(strip, decay, products, readers)),
            false => pass::<false, WRITES, READS>(strip, decay, products, readers),
        }
    }
}

/// If there are outer `products`, the strip decays and gains them. Then each reader weighs its rows, in their order.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll, which keeps the sums in registers")]
fn pass<const FUSED: bool, const WRITES: usize, const READS: usize>(
    strip: &mut [Lanes],
    decay: f32,
    products: [(&[f32], Lanes); WRITES],
    readers: [&[f32]; READS],
) -> [Lanes; READS] {
    assert!(products.iter().all(|(column, _)| column.len() >= strip.len()));
    assert!(readers.iter().all(|reader| reader.len() >= strip.len()));
    let mut sums = [[0.0; LANES]; READS];
    for i in 0..strip.len() {
        let mut row = strip[i];
        if WRITES > 0 {
            for lane in 0..LANES {
                row[lane] *= decay;
            }
            for write in 0..WRITES {
                add_scaled::<FUSED>(&mut row, products[write].0[i], &products[write].1);
            }
            strip[i] = row;
        }
        for read in 0..READS {
            add_scaled::<FUSED>(&mut sums[read], readers[read][i], &row);
        }
    }
    sums
}

#[inline(always)]
fn add_scaled<const FUSED: bool>(sum: &mut Lanes, factor: f32, x: &Lanes) {
    for lane in 0..LANES {
        sum[lane] = if FUSED { factor.mul_add(x[lane], sum[lane]) } else { factor * x[lane] + sum[lane] };
    }
}

/// Strip number `strip` of a row. Past the row's end it is 0.
#[inline(always)]
pub fn lanes(row: &[f32], strip: usize) -> Lanes {
    let rest = &row[strip * LANES..];
    rest.first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0.0)))
}

#[inline(always)]
pub fn set_lanes(row: &mut [f32], strip: usize, lanes: Lanes) {
    let rest = &mut row[strip * LANES..];
    match rest.first_chunk_mut() {
        Some(whole) => *whole = lanes,
        None => rest.copy_from_slice(&lanes[..rest.len()]),
    }
}

#[inline(always)]
pub fn times(factor: f32, x: Lanes) -> Lanes {
    std::array::from_fn(|i| factor * x[i])
}

/// `a + factor * b`.
#[inline(always)]
pub fn plus(a: Lanes, factor: f32, b: Lanes) -> Lanes {
    std::array::from_fn(|i| a[i] + factor * b[i])
}

#[inline(always)]
pub fn dot(a: &Lanes, b: &Lanes) -> f32 {
    let half = LANES / 2;
    math::sum_of_lanes(std::array::from_fn(|i| a[i] * b[i] + a[half + i] * b[half + i]))
}
