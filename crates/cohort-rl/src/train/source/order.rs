//! The order of the training prompts: epoch after epoch, each cut into draws of one batch's worth.

use crate::support::random::Stream;

/// An epoch's last draw may be short, so that no draw holds a task twice.
pub struct Order {
    /// The current epoch's positions in the training data.
    epoch: Vec<usize>,
    per_draw: usize,
    /// `None` keeps the order of the data.
    shuffle_seed: Option<u64>,
    drawn: usize,
}

impl Order {
    pub fn new(tasks: usize, per_draw: usize, shuffle_seed: Option<u64>) -> Self {
        Self { epoch: (0..tasks).collect(), per_draw, shuffle_seed, drawn: 0 }
    }

    pub fn draws_per_epoch(&self) -> usize {
        self.epoch.len().div_ceil(self.per_draw)
    }

    pub fn per_draw(&self) -> usize {
        self.per_draw
    }

    pub fn drawn(&self) -> usize {
        self.drawn
    }

    pub fn is_between_epochs(&self) -> bool {
        self.drawn.is_multiple_of(self.draws_per_epoch())
    }

    /// Stands as it would after `drawn` draws.
    pub fn skip_to(&mut self, drawn: usize) {
        self.drawn = drawn;
        self.shuffle(drawn / self.draws_per_epoch());
    }

    fn shuffle(&mut self, epoch: usize) {
        if let Some(seed) = self.shuffle_seed {
            self.epoch.sort_by_cached_key(|&task| Stream::Shuffle.key(seed, &[epoch, task]));
        }
    }

    pub fn draw(&mut self) -> &[usize] {
        let epoch = self.drawn / self.draws_per_epoch();
        let draw = self.drawn % self.draws_per_epoch();
        if draw == 0 {
            self.shuffle(epoch);
        }
        self.drawn += 1;
        let rest = &self.epoch[draw * self.per_draw..];
        &rest[..self.per_draw.min(rest.len())]
    }
}
