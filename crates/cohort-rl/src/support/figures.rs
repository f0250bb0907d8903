//! Averages that may have nothing to average, and how figures are shown to a person.

use std::fmt;

use serde::{Deserialize, Serialize};

/// `None` for no values: a figure that was not measured is never reported as 0.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    per(sum, count)
}

pub fn per(sum: f64, count: usize) -> Option<f64> {
    (count > 0).then(|| sum / count as f64)
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// `1 row`, `2 rows`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The figures that say how a model does. It displays as those that were measured. Stored runs depend on these names.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Headline {
    pub accuracy: Option<f64>,
    pub reward: Option<f64>,
    /// Per token of examples. RL's loss is never shown: on-policy it is near 0 and means nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    /// Per token of the model's own replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub teacher_kl: Option<f64>,
}

impl fmt::Display for Headline {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let needs_reward = self.loss.or(self.teacher_kl).is_none();
        let parts = [
            self.loss.map(|loss| format!("loss {loss:.3}")),
            self.teacher_kl.map(|kl| format!("KL to the teacher {kl:.3}")),
            self.reward
                .map(|reward| format!("reward {reward:.3}"))
                .or(needs_reward.then(|| "no reward".to_owned())),
            self.accuracy.map(|accuracy| format!("accuracy {}", percent(accuracy))),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}

/// What follows a headline that leaves samples out.
pub fn unscored_note(samples: usize) -> String {
    if samples == 0 { String::new() } else { format!(", {samples} unscored") }
}
