//! Where a run's time has gone.

use std::fmt;

use serde::{Deserialize, Serialize};

/// In seconds, or as shares of their sum. Stored runs and `metrics.jsonl` depend on these names.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TimeSpent {
    /// In the sampler's passes for training.
    pub sampling: f64,
    /// With the sampler idle, for rewards, environments or other ranks.
    pub waiting: f64,
    pub updating: f64,
    pub evaluating: f64,
    /// Checkpoints, models, logs and the report.
    pub saving: f64,
}

impl TimeSpent {
    pub fn shares(self) -> Self {
        let total = self.total().max(f64::MIN_POSITIVE);
        Self {
            sampling: self.sampling / total,
            waiting: self.waiting / total,
            updating: self.updating / total,
            evaluating: self.evaluating / total,
            saving: self.saving / total,
        }
    }

    fn total(self) -> f64 {
        self.sampling + self.waiting + self.updating + self.evaluating + self.saving
    }
}

impl fmt::Display for TimeSpent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { sampling, waiting, updating, evaluating, saving } = self.shares();
        let parts = [
            ("sampling", sampling),
            ("waiting for rewards and environments", waiting),
            ("updating", updating),
            ("evaluating", evaluating),
            ("saving", saving),
        ];
        let spent = parts.iter().filter(|(_, share)| *share > 0.0);
        f.write_str(
            &Vec::from_iter(spent.map(|(name, share)| format!("{:.0}% {name}", 100.0 * share))).join(", "),
        )
    }
}
