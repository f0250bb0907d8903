//! Stage 2: centring a group's values.

use crate::Baseline;
use crate::math::{all_equal, mean, median};

pub fn centre(baseline: Baseline, values: &[f64]) -> Vec<f64> {
    let minus = |centre: f64| values.iter().map(|x| x - centre).collect();
    match baseline {
        Baseline::None => values.to_vec(),
        // The mean of equal numbers can be off by an ulp, which a small `eps` would magnify.
        _ if all_equal(values) => vec![0.0; values.len()],
        Baseline::Mean => minus(mean(values)),
        Baseline::Median => minus(median(values)),
        Baseline::LeaveOneOut => {
            let sum = values.iter().sum::<f64>();
            let others = (values.len() - 1) as f64;
            values.iter().map(|x| x - (sum - x) / others).collect()
        }
    }
}
