//! Where a model stands in the run whose folder it lies in, so that `cohort eval` can test it as that run did.

use std::path::Path;

use serde_json::Value;

use crate::rollout::tasks::Reading;
use crate::run_folder::{BEST, CONFIG, METRICS, MODEL, checkpoint};
use crate::settings::run_layout::{Saved, current, run_that_saved};
use crate::settings::{self, Settings};
use crate::support::jsonl::log_lines;
use crate::train::State;

pub enum SavedByRun<'a> {
    Model { run: &'a Path, is_best: bool },
    Checkpoint(Box<State>),
}

impl<'a> SavedByRun<'a> {
    /// `None` for a model that no run has saved.
    pub fn of(settings: &'a Settings) -> Option<Self> {
        let weights = Path::new(settings.lora.adapter.as_ref().unwrap_or(&settings.model));
        let checkpoint = match Saved::at(weights) {
            Some(Saved::Checkpoint(path)) => path.to_owned(),
            Some(Saved::Run(run)) if current(run, MODEL).is_none() => checkpoint::latest(run).ok()?.0?,
            Some(Saved::Run(run)) => return Some(Self::Model { run, is_best: false }),
            None => {
                let run = run_that_saved(weights)?;
                return Some(Self::Model { run, is_best: weights.starts_with(run.join(BEST)) });
            }
        };
        State::read(&checkpoint).ok().map(|state| Self::Checkpoint(Box::new(state)))
    }

    /// The steps that the model has been trained for.
    pub fn steps(&self) -> usize {
        match self {
            Self::Model { run, is_best } => steps_in_log(run, *is_best),
            Self::Checkpoint(state) => state.steps,
        }
    }

    /// How the run read its data.
    pub fn reading(&self) -> Reading {
        match self {
            Self::Model { run, .. } => reading_of(run),
            Self::Checkpoint(state) => state.fingerprint.reading,
        }
    }
}

fn steps_in_log(run: &Path, is_best: bool) -> usize {
    let merit = |line: &Value| {
        let [accuracy, reward, loss, teacher_kl] =
            ["eval_accuracy", "eval_reward", "eval_loss", "eval_teacher_kl"].map(|name| line[name].as_f64());
        (accuracy.or(reward), loss.or(teacher_kl).map(|distance| -distance))
    };
    let later = |kept: Value, line: Value| if is_best && merit(&line) <= merit(&kept) { kept } else { line };
    let line = log_lines(&run.join(METRICS)).reduce(later);
    line.and_then(|line| line["step"].as_u64()).unwrap_or(0) as usize
}

fn reading_of(run: &Path) -> Reading {
    let state = checkpoint::latest(run).ok().and_then(|(latest, _)| State::read(&latest?).ok());
    // Without a checkpoint it was never resumed, so its settings are as the version that trained it wrote them.
    let from_settings = || match settings::as_written(&run.join(CONFIG)) {
        Ok(written) if !written.contains_key("data.choice_answer") => Reading::First,
        _ => Reading::LATEST,
    };
    state.map_or_else(from_settings, |state| state.fingerprint.reading)
}
