//! The estimators behind an evaluation's figures.

/// The chance that at least one of `k` samples is correct, estimated without bias from `samples` >= `k` of
/// which `correct` were: 1 - C(samples - correct, k) / C(samples, k).
pub fn pass_at(k: usize, samples: usize, correct: usize) -> f64 {
    let wrong = samples - correct;
    1.0 - (0..k).map(|i| wrong.saturating_sub(i) as f64 / (samples - i) as f64).product::<f64>()
}

/// Wilson's 95% interval for a mean of `tasks` values between 0 and 1. Samples of one task are not
/// independent, so more of them do not narrow it.
pub fn interval(mean: f64, tasks: usize) -> [f64; 2] {
    const Z: f64 = 1.959964;
    let n = tasks as f64;
    let z2 = Z * Z;
    let centre = (mean + z2 / (2.0 * n)) / (1.0 + z2 / n);
    let radius = Z * (mean * (1.0 - mean) / n + z2 / (4.0 * n * n)).sqrt() / (1.0 + z2 / n);
    // Rounding must not leave a mean of 0 or 1 outside.
    [(centre - radius).clamp(0.0, mean), (centre + radius).clamp(mean, 1.0)]
}

/// The credit of the most frequent among (answer, is it correct) votes. Tied answers share it, so that the
/// order of the samples does not matter.
pub fn majority(votes: &[(&str, bool)], same: impl Fn(&str, &str) -> bool) -> f64 {
    let mut tallies: Vec<(&str, bool, usize)> = Vec::new();
    for &(answer, correct) in votes {
        match tallies.iter_mut().find(|(other, is_correct, _)| *is_correct == correct && same(other, answer))
        {
            Some((.., count)) => *count += 1,
            None => tallies.push((answer, correct, 1)),
        }
    }
    let most = tallies.iter().map(|&(.., count)| count).max();
    let winners = tallies.iter().filter(|&&(.., count)| Some(count) == most);
    crate::support::figures::mean(winners.map(|&(_, correct, _)| f64::from(correct))).unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pass_at_k_is_the_share_of_subsets_with_a_correct_sample() {
        let samples = 7;
        for (k, correct) in (1..=samples).flat_map(|k| (0..=samples).map(move |correct| (k, correct))) {
            let subsets: Vec<u32> =
                (0..1 << samples).filter(|s: &u32| s.count_ones() as usize == k).collect();
            let hits = subsets.iter().filter(|&subset| subset & ((1 << correct) - 1) != 0).count();
            assert!((pass_at(k, samples, correct) - hits as f64 / subsets.len() as f64).abs() < 1e-12);
        }
    }

    #[test]
    fn the_interval_ends_where_the_score_test_rejects() {
        for (mean, tasks) in [(0.5, 10), (0.1, 200), (0.99, 100)] {
            for end in interval(mean, tasks) {
                let z = (mean - end).abs() / (end * (1.0 - end) / tasks as f64).sqrt();
                assert!((z - 1.96).abs() < 1e-3, "{z}");
            }
        }
        assert_eq!(interval(0.0, 20)[0], 0.0);
        assert!(interval(0.0, 20)[1] > 0.15);
    }

    #[test]
    fn equal_answers_vote_together_and_ties_share_the_credit() {
        let same = |a: &str, b: &str| a.parse::<f64>() == b.parse::<f64>();
        assert_eq!(majority(&[("3", false), ("2", true), ("2.0", true)], same), 1.0);
        assert_eq!(majority(&[("2", true), ("3", false), ("3", false)], same), 0.0);
        assert_eq!(majority(&[("3", false), ("2", true)], same), 0.5);
        assert_eq!(majority(&[], same), 0.0);
    }
}
