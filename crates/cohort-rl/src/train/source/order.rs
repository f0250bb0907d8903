//! The order of the training data: epoch after epoch, each cut into draws of one batch's worth.

use crate::settings::Settings;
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
    pub fn new(rows: usize, settings: &Settings) -> Self {
        Self {
            epoch: (0..rows).collect(),
            per_draw: settings.rows_per_draw(),
            shuffle_seed: shuffle_seed(settings),
            drawn: 0,
        }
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

    /// In all draws so far.
    pub fn rows_drawn(&self) -> usize {
        self.drawn / self.draws_per_epoch() * self.epoch.len()
            + self.drawn % self.draws_per_epoch() * self.per_draw
    }

    /// How many of the first draws that many rows would fill.
    pub fn whole_draws_in(&self, rows: usize) -> usize {
        rows / self.epoch.len() * self.draws_per_epoch() + rows % self.epoch.len() / self.per_draw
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

/// A place in the data, after `drawn` draws from that many `rows` under `settings`.
pub struct Place<'a> {
    pub settings: &'a Settings,
    pub rows: usize,
    pub drawn: usize,
}

impl Place<'_> {
    /// The draws that come as far under other settings, or as near as they can without skipping a row.
    pub fn draws_under(&self, other: &Settings) -> usize {
        let [own_epoch, other_epoch] =
            [self.settings, other].map(|settings| settings.draws_per_epoch(self.rows));
        let rows_in_epoch = self.drawn % own_epoch * self.settings.rows_per_draw();
        self.drawn / own_epoch * other_epoch + rows_in_epoch / other.rows_per_draw()
    }

    pub fn has_order_of(&self, other: &Settings) -> bool {
        shuffle_seed(self.settings) == shuffle_seed(other)
    }
}

fn shuffle_seed(settings: &Settings) -> Option<u64> {
    settings.data.shuffle.then_some(settings.seed)
}
