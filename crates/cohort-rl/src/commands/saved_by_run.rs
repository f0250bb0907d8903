//! Where a model stands in the run whose folder it lies in, so that `cohort eval` can test it as that run did.

use std::path::Path;

use serde_json::Value;

use crate::rollout::tasks::Reading;
use crate::run_folder::report::log_lines;
use crate::run_folder::{ADAPTER, BEST, CONFIG, METRICS, MODEL, checkpoint};
use crate::settings::{self, Settings};
use crate::train::State;

pub struct SavedByRun<'a> {
    run: &'a Path,
    is_best: bool,
}

impl<'a> SavedByRun<'a> {
    /// `None` for a model that is in no run's folder.
    pub fn of(settings: &'a Settings) -> Option<Self> {
        let weights = Path::new(settings.lora.adapter.as_ref().unwrap_or(&settings.model));
        let weights = weights.parent().filter(|folder| folder.ends_with(BEST)).unwrap_or(weights);
        let run = weights.parent().filter(|run| run.join(CONFIG).is_file())?;
        let is_saved_by_run = [MODEL, ADAPTER, BEST].iter().any(|name| weights.ends_with(name));
        is_saved_by_run.then(|| Self { run, is_best: weights.ends_with(BEST) })
    }

    /// The steps that the model has been trained for.
    pub fn steps(&self) -> usize {
        let merit = |line: &Value| line["eval_accuracy"].as_f64().or(line["eval_reward"].as_f64());
        let later =
            |kept: Value, line: Value| if self.is_best && merit(&line) <= merit(&kept) { kept } else { line };
        let line = log_lines(&self.run.join(METRICS)).reduce(later);
        line.and_then(|line| line["step"].as_u64()).unwrap_or(0) as usize
    }

    /// How the run read its data.
    pub fn reading(&self) -> Reading {
        let state = checkpoint::latest(self.run).ok().and_then(|(latest, _)| State::read(&latest?).ok());
        // Without a checkpoint it was never resumed, so its settings are as the version that trained it wrote them.
        let from_settings = || match settings::as_written(&self.run.join(CONFIG)) {
            Ok(written) if !written.contains_key("data.choice_answer") => Reading::First,
            _ => Reading::LATEST,
        };
        state.map_or_else(from_settings, |state| state.fingerprint.reading)
    }
}
