//! Between attention's products: from scores to weights, and back, in the format that the next product reads.
//!
//! A row of scores has whole lines, and is not yet scaled. The compiler makes slow code of plain loops this short.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::vector::{Step, Vector};
use super::{Format, kernel};
use crate::grid::{Grid, GridMut};
use crate::memory::LINE;

/// Some queries, by the keys that any of them sees.
pub struct Scores<'a> {
    pub values: GridMut<'a>,
    pub scale: f32,
    /// The columns that each token sees. Its queries are consecutive rows.
    pub visible: &'a [Range<usize>],
    /// What will be needed soon. A row of each is fetched for every token.
    pub upcoming: &'a [Grid<'a>],
}

/// What one query's weights are to be divided by.
#[derive(Clone, Copy, Default)]
pub struct Softmax {
    /// The highest score, scaled. It has a weight of 1.
    peak: f32,
    pub total: f32,
}

pub struct Forward<'a> {
    pub scores: Scores<'a>,
    /// For the weights as a left factor of pairs, in whole lines. Single values take the place of their scores.
    pub pairs: GridMut<'a>,
    pub softmaxes: &'a mut [Softmax],
}

/// What the backward pass knows of one query.
pub struct Recalled {
    pub log_sum: f32,
    /// The weighted mean of the gradients by its weights, which is `out · d_out`.
    pub mean: f32,
}

/// With single values, the weights take the place of the scores, and the gradients by the scores that of `d_weights`.
pub struct Backward<'a> {
    pub scores: Scores<'a>,
    pub d_weights: GridMut<'a>,
    pub recalled: &'a [Recalled],
    /// With pairs: the weights and the scores' gradients with two queries in a word, and the latter with two keys.
    pub weight_steps: GridMut<'a>,
    pub d_score_steps: GridMut<'a>,
    pub d_score_rows: GridMut<'a>,
}

impl Softmax {
    pub fn log_sum(&self) -> f32 {
        self.peak + self.total.ln()
    }
}

/// `2^x` to about two units in the last place, for an `x` below 100. From -92 down it is 0, which keeps slow subnormals
/// out of what follows.
#[inline(always)]
unsafe fn exp2<V: Vector>(x: V) -> V {
    const LOWEST: f32 = -92.0;
    // Adding this leaves the nearest integer in the low bits, counted from the lowest.
    const ROUNDER: f32 = 12_582_912.0 - LOWEST;
    // As an exponent, that count is too low by 127 - 92.
    const CORRECTION: f32 = (1_u64 << 35) as f32;
    // The polynomial with the least relative error within ±1/2, from its highest power down.
    const SERIES: [f32; 6] = [1.326_472_7e-3, 9.671_513e-3, 5.550_733_7e-2, 0.240_222_42, 0.693_146_97, 1.0];
    // SAFETY: the caller has the instruction set.
    unsafe {
        let x = V::splat(LOWEST).max(x);
        let rounded = x.add(V::splat(ROUNDER));
        let rest = x.sub(rounded.sub(V::splat(ROUNDER)));
        let mut series = V::splat(SERIES[0] * CORRECTION);
        for term in &SERIES[1..] {
            series = V::splat(term * CORRECTION).add_product(series, rest);
        }
        series.mul(rounded.low_bits_as_exponent())
    }
}

impl Scores<'_> {
    #[inline(always)]
    unsafe fn fetch<V: Vector>(&self, token: usize) {
        for grid in self.upcoming.iter().filter(|grid| token < grid.rows()) {
            // SAFETY: the caller has the instruction set.
            unsafe { kernel::fetch::<V>(grid.row_range(token..token + 1)) };
        }
    }

    /// Sets the scores of the keys that a query does not see to -∞.
    #[inline(always)]
    unsafe fn hide_unseen<V: Vector>(&mut self) {
        let group = self.values.rows() / self.visible.len();
        for (token, visible) in self.visible.iter().enumerate() {
            for query in token * group..(token + 1) * group {
                let row = self.values.row(query);
                row[..visible.start].fill(f32::NEG_INFINITY);
                for unseen in row[visible.end..].chunks_mut(V::LANES) {
                    // SAFETY: the caller has the instruction set, and the slice has that many values.
                    unsafe { V::splat(f32::NEG_INFINITY).store_first(unseen.as_mut_ptr(), unseen.len()) }
                }
            }
        }
    }
}

/// The weights do not yet add up to 1. Each stage goes over all rows, so that no row waits for the join of its lanes.
#[inline(always)]
pub unsafe fn forward<V: Vector, S: Step<V>>(forward: Forward) {
    let Forward { mut scores, mut pairs, softmaxes } = forward;
    let width = scores.values.cols();
    assert!(width.is_multiple_of(LINE) && softmaxes.len() == scores.values.rows());
    assert!(S::FORMAT != Format::Pairs || pairs.cols() >= (width / 2).next_multiple_of(LINE));
    let group = softmaxes.len() / scores.visible.len();
    // SAFETY: the caller has the instruction set, and the rows have whole vectors, as checked above.
    unsafe {
        scores.hide_unseen::<V>();
        for (row, softmax) in softmaxes.iter_mut().enumerate() {
            let mut peaks = V::splat(f32::NEG_INFINITY);
            for vector in scores.values.row(row).chunks_exact(V::LANES) {
                peaks = V::load(vector.as_ptr()).max(peaks);
            }
            softmax.peak = peaks.largest();
        }
        let rate = V::splat(scores.scale * LOG2_E);
        for (token, softmaxes) in softmaxes.chunks_exact_mut(group).enumerate() {
            scores.fetch::<V>(token);
            for (row, softmax) in (token * group..).zip(softmaxes) {
                let values = scores.values.row(row).as_mut_ptr();
                let words = if S::FORMAT == Format::Pairs { pairs.row(row).as_mut_ptr() } else { values };
                let peak = V::splat(softmax.peak);
                let mut totals = V::splat(0.0);
                let mut at = 0;
                while at < width {
                    let first = exp2(V::load(values.add(at)).sub(peak).mul(rate));
                    totals = totals.add(first);
                    if S::FORMAT != Format::Pairs {
                        first.store(words.add(at));
                        at += V::LANES;
                        continue;
                    }
                    let mut second = V::splat(0.0);
                    if at + V::LANES < width {
                        second = exp2(V::load(values.add(at + V::LANES)).sub(peak).mul(rate));
                        totals = totals.add(second);
                    }
                    S::neighbours(first, second).store(words.add(at / 2));
                    at += 2 * V::LANES;
                }
                *softmax = Softmax { peak: softmax.peak * scores.scale, total: totals.sum() };
            }
        }
    }
}

/// One query in the backward pass.
struct Query<V> {
    scores: *mut f32,
    d_weights: *mut f32,
    rate: V,
    shift: V,
    scale: V,
    scaled_mean: V,
}

impl<V: Vector> Query<V> {
    #[inline(always)]
    unsafe fn new(backward: &mut Backward, row: usize) -> Self {
        let Recalled { log_sum, mean } = backward.recalled[row];
        let scale = backward.scores.scale;
        // SAFETY: the caller has the instruction set.
        unsafe {
            Self {
                scores: backward.scores.values.row(row).as_mut_ptr(),
                d_weights: backward.d_weights.row(row).as_mut_ptr(),
                rate: V::splat(scale * LOG2_E),
                shift: V::splat(-log_sum * LOG2_E),
                scale: V::splat(scale),
                scaled_mean: V::splat(-mean * scale),
            }
        }
    }

    /// The weights from a column on, and the gradients by their scores.
    #[inline(always)]
    unsafe fn at(&self, col: usize) -> [V; 2] {
        // SAFETY: the caller has the instruction set, and the rows have a vector there.
        unsafe {
            let weights = exp2(self.shift.add_product(V::load(self.scores.add(col)), self.rate));
            [weights, weights.mul(self.scaled_mean.add_product(V::load(self.d_weights.add(col)), self.scale))]
        }
    }
}

#[inline(always)]
pub unsafe fn backward<V: Vector, S: Step<V>>(mut backward: Backward) {
    let rows = backward.recalled.len();
    let width = backward.scores.values.cols();
    assert!(width.is_multiple_of(LINE) && backward.d_weights.cols() == width);
    // SAFETY: the caller has the instruction set, and the rows have whole vectors, as checked here.
    unsafe {
        backward.scores.hide_unseen::<V>();
        if S::FORMAT != Format::Pairs {
            for row in 0..rows {
                let query = Query::<V>::new(&mut backward, row);
                for col in (0..width).step_by(V::LANES) {
                    let [weights, d_scores] = query.at(col);
                    weights.store(query.scores.add(col));
                    d_scores.store(query.d_weights.add(col));
                }
            }
            return;
        }
        assert!(backward.weight_steps.cols() >= width && backward.d_score_steps.cols() >= width);
        assert!(backward.d_score_rows.cols() >= (width / 2).next_multiple_of(LINE));
        let tokens = backward.scores.visible.len();
        let mut fetched = 0;
        for step in 0..rows.div_ceil(2) {
            while fetched * rows < 2 * (step + 1) * tokens {
                backward.scores.fetch::<V>(fetched);
                fetched += 1;
            }
            // A query that has no partner is taken twice, and then meets zeros.
            let partner = (2 * step + 1).min(rows - 1);
            let queries = [Query::<V>::new(&mut backward, 2 * step), Query::new(&mut backward, partner)];
            let weight_steps = backward.weight_steps.row(step).as_mut_ptr();
            let d_score_steps = backward.d_score_steps.row(step).as_mut_ptr();
            let d_score_rows = [2 * step, partner].map(|row| backward.d_score_rows.row(row).as_mut_ptr());
            for first in (0..width).step_by(2 * V::LANES) {
                let mut by_vector = [[V::splat(0.0); 2]; 2];
                for (vector, by_query) in by_vector.iter_mut().enumerate() {
                    let col = first + vector * V::LANES;
                    if col < width {
                        let [weights, d_scores] = queries[0].at(col);
                        let [partners_weights, partners_d_scores] = queries[1].at(col);
                        S::pair(weights, partners_weights).store(weight_steps.add(col));
                        S::pair(d_scores, partners_d_scores).store(d_score_steps.add(col));
                        *by_query = [d_scores, partners_d_scores];
                    }
                }
                for (query, row) in d_score_rows.into_iter().enumerate() {
                    S::neighbours(by_vector[0][query], by_vector[1][query]).store(row.add(first / 2));
                }
            }
        }
    }
}

/// `out · d_out` for one query. It rounds `d_out` as the products do, since their results and this nearly cancel.
#[inline(always)]
pub unsafe fn mean<V: Vector, S: Step<V>>(out: &[f32], d_out: &[f32]) -> f32 {
    // SAFETY: the caller has the instruction set, and each load keeps within its slice.
    unsafe {
        let mut sums = V::splat(0.0);
        for (out, d_out) in out.chunks(V::LANES).zip(d_out.chunks(V::LANES)) {
            let mut d_out = V::load_first(d_out.as_ptr(), d_out.len());
            if S::FORMAT == Format::Pairs {
                d_out = S::pair(d_out, d_out).widen(true);
            }
            sums = sums.add_product(V::load_first(out.as_ptr(), out.len()), d_out);
        }
        sums.sum()
    }
}

#[test]
fn exp2_is_accurate_and_keeps_special_values() {
    // SAFETY: arrays need no instruction set.
    let exp2 = |x: f32| unsafe { exp2([x; 4])[0] };
    for x in (-91_000..100_000).map(|x| x as f32 / 1000.0) {
        assert!((f64::from(exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "{x}");
    }
    assert_eq!([exp2(0.0), exp2(-92.0), exp2(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    assert!(exp2(f32::NAN).is_nan());
}
