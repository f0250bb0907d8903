//! Averages that may have nothing to average, and how figures are shown to a person.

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

/// Whichever of the two were measured. The loss is never shown: on-policy it is near 0 and means nothing.
pub fn headline(reward: Option<f64>, accuracy: Option<f64>) -> String {
    let reward = reward.map_or("no reward".to_owned(), |reward| format!("reward {reward:.3}"));
    accuracy.map_or(reward.clone(), |accuracy| format!("{reward}, accuracy {}", percent(accuracy)))
}

/// What follows a headline that leaves samples out.
pub fn unscored_note(samples: usize) -> String {
    if samples == 0 { String::new() } else { format!(", {samples} unscored") }
}
