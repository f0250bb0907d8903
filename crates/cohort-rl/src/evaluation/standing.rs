//! How far into its run a model is, for rewards that go by `trainer_state`.

use std::path::Path;

use crate::report::log_lines;
use crate::run_folder::{ADAPTER, BEST, METRICS, MODEL};
use crate::settings::Settings;

/// The steps that the model has been trained for, if it lies in the folder of its run, and otherwise 0.
pub fn steps_taken(settings: &Settings) -> usize {
    let weights = Path::new(settings.lora.adapter.as_ref().unwrap_or(&settings.model));
    let weights = weights
        .parent()
        .filter(|folder| folder.ends_with(BEST) && weights.ends_with(ADAPTER))
        .unwrap_or(weights);
    let lines = log_lines(&weights.with_file_name(METRICS));
    let line = if weights.ends_with(BEST) {
        let merit =
            |line: &serde_json::Value| line["eval_accuracy"].as_f64().or(line["eval_reward"].as_f64());
        lines.reduce(|best, line| if merit(&line) > merit(&best) { line } else { best })
    } else {
        lines.last().filter(|_| weights.ends_with(MODEL) || weights.ends_with(ADAPTER))
    };
    line.and_then(|line| line["step"].as_u64()).unwrap_or(0) as usize
}
