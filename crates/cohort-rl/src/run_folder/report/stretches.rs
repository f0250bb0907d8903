//! Divides a run into stretches of equally many steps, which grow wider as the run grows longer.

use std::sync::Arc;

use serde::Serialize;

use super::samples::{Sample, bytes_of, serialize_all};

#[derive(Serialize)]
pub struct Stretch {
    /// The first and the last of its steps that have samples in the log.
    first: usize,
    last: usize,
    /// The samples that it had, kept or not.
    count: usize,
    #[serde(serialize_with = "serialize_all")]
    pub kept: Vec<Arc<Sample>>,
    #[serde(skip)]
    bytes: usize,
}

#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Stretches {
    pub all: Vec<Stretch>,
    /// A stretch has 2 to the power of this many steps.
    #[serde(skip)]
    doublings: u32,
}

impl Stretch {
    pub fn new(step: usize, count: usize, kept: Vec<Arc<Sample>>) -> Self {
        Self { first: step, last: step, count, bytes: bytes_of(&kept), kept }
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Vec<Arc<Sample>>)) {
        change(&mut self.kept);
        self.bytes = bytes_of(&self.kept);
    }
}

impl Stretches {
    /// Where `new` falls into the last stretch, `merge` makes what that keeps out of what both kept.
    pub fn push(&mut self, new: Stretch, merge: impl Fn(&mut Vec<Arc<Sample>>, Vec<Arc<Sample>>)) {
        let place = |step: usize| step.saturating_sub(1).unbounded_shr(self.doublings);
        match self.all.last_mut().filter(|last| place(last.first) == place(new.first)) {
            Some(last) => {
                last.last = new.last;
                last.count += new.count;
                last.change(|kept| merge(kept, new.kept));
            }
            None => self.all.push(new),
        }
    }

    pub fn widen(&mut self, merge: impl Fn(&mut Vec<Arc<Sample>>, Vec<Arc<Sample>>)) {
        self.doublings += 1;
        std::mem::take(&mut self.all).into_iter().for_each(|stretch| self.push(stretch, &merge));
    }

    /// A single stretch always fits.
    pub fn exceed(&self, bytes: usize) -> bool {
        self.all.len() > 1 && self.all.iter().map(|stretch| stretch.bytes).sum::<usize>() > bytes
    }

    pub fn samples(&self) -> impl Iterator<Item = &Arc<Sample>> {
        self.all.iter().flat_map(|stretch| &stretch.kept)
    }
}
