//! Every random draw of a run is keyed by what it is for, never by when it happens.

use cohort_engine::random_key;

/// Keeps draws that share their other coordinates independent.
#[derive(Clone, Copy)]
pub enum Stream {
    Rollout,
    Evaluation,
    Selection,
    Shuffle,
    Generation,
    Start,
    Adapter,
    Weights,
}

impl Stream {
    pub fn key(self, seed: u64, coordinates: &[usize]) -> u64 {
        let coordinates = coordinates.iter().map(|&coordinate| coordinate as u64);
        random_key(&[seed, self as u64].into_iter().chain(coordinates).collect::<Vec<_>>())
    }
}
