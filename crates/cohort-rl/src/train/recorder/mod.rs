//! What a run puts away as it goes: its logs, its report and its checkpoints.

mod checkpoints;
mod ending;
mod evaluations;
mod health;
mod metrics;
mod reference;
mod reporting;
mod reward_health;
mod rollout_log;
mod snapshot;
mod state;
mod time_spent;

use std::sync::Arc;

use cohort_tasks::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

use self::checkpoints::Checkpoints;
pub use self::checkpoints::Occasion;
pub use self::ending::Stop;
pub use self::evaluations::{Change, Tested};
use self::health::Health;
use self::metrics::ExampleMetrics;
pub use self::metrics::{Standing, Step};
use self::reference::StoredReference;
use self::reporting::Reporting;
use self::rollout_log::rollout_lines;
pub use self::snapshot::Snapshot;
pub use self::state::{Fingerprint, State};
pub use self::time_spent::TimeSpent;
use crate::ranks::Team;
use crate::run_folder::trackers::Trackers;
use crate::run_folder::{LogLengths, METRICS, ROLLOUTS, RunFolder, WARNINGS};
use crate::settings::Settings;
use crate::support::caller;
use crate::support::error::{Error, Result};
use crate::support::figures::Headline;
use crate::support::interrupt::Watch;
use crate::support::progress::Progress;
use crate::train::learner::StepResult;
use crate::train::source::ExampleBatch;

pub struct Recorder<'a> {
    settings: &'a Settings,
    team: Team,
    progress: Progress,
    tokenizer: Arc<Tokenizer>,
    trackers: Trackers,
    /// Up to the end of the last record that was written whole.
    logged: LogLengths,
    checkpoints: Checkpoints,
    reporting: Reporting,
    /// Such weights get no checkpoint, which would push out an earlier one.
    has_diverged: bool,
    /// If that is not the starting model.
    reference: Option<StoredReference>,
    _watch: Option<Watch>,
    folder: RunFolder,
}

impl<'a> Recorder<'a> {
    /// `folder` has been rewound to `state`. A checkpoint may take `spare_bytes` of the host's memory.
    pub fn new(
        settings: &'a Settings,
        folder: RunFolder,
        state: &State,
        team: Team,
        progress: Progress,
        tokenizer: Arc<Tokenizer>,
        spare_bytes: u64,
    ) -> Self {
        let trackers = team.is_leader().then(|| Trackers::start(settings, folder.path(), &progress));
        Self {
            settings,
            team,
            progress,
            tokenizer,
            trackers: trackers.unwrap_or_default(),
            logged: folder.log_lengths(),
            checkpoints: Checkpoints::new(state, spare_bytes),
            reporting: Reporting::new(state.steps),
            has_diverged: false,
            reference: None,
            _watch: folder.watch(),
            folder,
        }
    }

    pub fn folder(&self) -> &RunFolder {
        &self.folder
    }

    /// Logs and shows a step, and has `health` examine it.
    pub fn record_step(&mut self, step: &Step, health: &mut Health) -> Result<()> {
        let number = step.batch.step;
        self.reporting.advance(step.standing);
        self.log_metrics(&serde_json::to_value(&step.metrics).map_err(Error::failure)?)?;
        // No step is a multiple of 0.
        if number.is_multiple_of(self.settings.save.rollouts) {
            let tokenizer = Arc::clone(&self.tokenizer);
            self.log(ROLLOUTS, rollout_lines(step, &tokenizer))?;
        }
        self.update_report();
        self.progress.advance(step.standing.done, step.metrics.seconds, &step.status());
        caller::notify(|| json!({"event": "step", "metrics": step.metrics, "samples": step.samples()}));
        let examined = health.examine(step, self.settings, &self.progress);
        self.log_warnings(number).and(examined)
    }

    /// The same for a supervised step.
    pub fn record_examples(
        &mut self,
        batch: &ExampleBatch,
        result: &StepResult,
        standing: Standing,
        health: &mut Health,
    ) -> Result<()> {
        self.reporting.advance(standing);
        let metrics = ExampleMetrics::new(batch, result, standing);
        self.log_metrics(&serde_json::to_value(&metrics).map_err(Error::failure)?)?;
        self.update_report();
        let headline = Headline { loss: metrics.loss, ..Headline::default() };
        self.progress.advance(standing.done, metrics.seconds, &format!("{standing}: {headline}"));
        caller::notify(|| json!({"event": "step", "metrics": metrics, "samples": []}));
        let examined = health.count_skipped_updates(&self.progress, batch.step, result);
        self.log_warnings(batch.step).and(examined)
    }

    fn log_metrics(&mut self, line: &Value) -> Result<()> {
        self.log(METRICS, [line])?;
        self.trackers.log(line, &self.progress);
        Ok(())
    }

    fn log_warnings(&mut self, steps: usize) -> Result<()> {
        self.warning_lines(steps).map_or(Ok(()), |lines| self.log(WARNINGS, lines))
    }

    /// For the warnings since the last call, if there are any.
    fn warning_lines(&self, steps: usize) -> Option<Vec<Value>> {
        let warnings = self.progress.take_warnings();
        let lines = warnings.iter().map(|warning| json!({"step": steps, "warning": warning}));
        (!warnings.is_empty()).then(|| lines.collect())
    }

    fn log(&mut self, name: &str, lines: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        self.folder.append(name, lines)?;
        self.logged = self.folder.log_lengths();
        Ok(())
    }

    pub fn save_what_is_due(&mut self, mut snapshot: Snapshot, occasion: Occasion) -> Result<()> {
        self.update_report();
        self.checkpoint_if_due(&mut snapshot, occasion)
    }
}
