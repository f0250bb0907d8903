//! How often a run does something, such as evaluating.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Interval {
    Epoch,
    #[serde(untagged)]
    Steps(usize),
    /// Of the run's length.
    #[serde(untagged)]
    Fraction(f64),
}

impl Interval {
    /// Whether it has passed once more, after that many `steps` of a run of this `length`.
    pub fn is_over(self, steps: usize, length: usize, ends_epoch: bool) -> bool {
        match self {
            Self::Epoch => ends_epoch,
            Self::Steps(every) => steps.is_multiple_of(every),
            Self::Fraction(fraction) => steps.is_multiple_of(part_of(length, fraction).max(1)),
        }
    }
}

/// `length` times `factor`, rounded up.
pub(super) fn part_of(length: usize, factor: f64) -> usize {
    // 0.1 * 30 is a hair above 3.
    (factor * length as f64 - 1e-9).ceil() as usize
}
