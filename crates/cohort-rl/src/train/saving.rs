//! What a run puts away, along the way and however it ends, and how it picks that up again.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Run;
use super::state::Resumed;
use crate::console::tell;
use crate::error::Result;
use crate::{checkpoint, report, run_folder};

const USUAL_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);
/// Rewriting the report reads all metrics, so its share of the run's time is bounded by a rest.
const REPORT_REST: Duration = Duration::from_secs(20);

impl Run<'_> {
    /// Once a run has a result, it is saved however it ends.
    pub(super) fn complete(&mut self) -> Result<()> {
        let team = self.session.team.clone();
        let stopped = team.settle(self.take_steps());
        if !team.follow(|| Ok(self.folder.has_started()))? {
            return stopped;
        }
        let logged = self.log_warnings();
        self.write_report();
        self.trackers.finish(&self.session.progress);
        if team.follow(|| Ok(self.state.steps == 0 && !self.is_mid_step))? {
            return stopped;
        }
        let kept = team.settle(self.write_checkpoint(true));
        let saved =
            team.settle(self.folder.save_model(run_folder::MODEL, run_folder::ADAPTER, &mut self.session));
        if stopped.is_ok() {
            return logged.and(kept).and(saved.map(drop));
        }
        let (progress, folder) = (&self.session.progress, self.folder.path().display());
        progress.say(match saved {
            Ok(path) => {
                format!("stopped after step {}; the model is saved in {}", self.state.steps, path.display())
            }
            Err(error) => format!("the model could not be saved: {error}"),
        });
        kept.unwrap_or_else(|error| progress.say(format!("no new checkpoint could be written: {error}")));
        progress.say(format!("to go on: cohort train --resume {folder}"));
        stopped
    }

    pub(super) fn save_what_is_due(&mut self) -> Result<()> {
        if self.folder.has_started() && self.last_report.is_none_or(|last| last.elapsed() >= REPORT_REST) {
            self.write_report();
        }
        let is_late = self.last_checkpoint.elapsed() >= USUAL_CHECKPOINT_INTERVAL;
        let is_due = self.settings.save.every.map_or(is_late, |every| self.state.steps.is_multiple_of(every));
        // `best/` must never be ahead of the latest checkpoint for long.
        let is_best = self.state.evaluations.best.is_some_and(|best| best.step == self.state.steps);
        self.write_checkpoint(is_due || is_best)
    }

    pub(super) fn log_metrics(&mut self, line: Value) -> Result<()> {
        self.folder.append(run_folder::METRICS, [&line])?;
        self.trackers.log(&line, &self.session.progress);
        Ok(())
    }

    fn log_warnings(&mut self) -> Result<()> {
        let (step, warnings) = (self.state.steps, self.session.progress.take_warnings());
        let lines = warnings.iter().map(|warning| json!({"step": step, "warning": warning}));
        if warnings.is_empty() { Ok(()) } else { self.folder.append(run_folder::WARNINGS, lines) }
    }

    fn write_report(&mut self) {
        if !self.session.team.is_leader() {
            return;
        }
        let written =
            report::page(&[self.folder.path()]).and_then(|page| self.folder.write(run_folder::REPORT, &page));
        written.unwrap_or_else(|error| {
            self.session.progress.say(format!("warning: the report is not up to date: {error}"))
        });
        self.last_report = Some(Instant::now());
    }

    pub(super) fn note_progress(&mut self) -> Result<()> {
        self.log_warnings()?;
        self.state.updates = self.session.engine.updates();
        (self.state.evaluations, self.state.logs) = (self.testing.history.clone(), self.folder.log_lengths());
        (self.is_mid_step, self.is_saved) = (false, self.state.steps == 0);
        Ok(())
    }

    fn write_checkpoint(&mut self, is_wanted: bool) -> Result<()> {
        let Self { settings, session, rollouts, state, folder, .. } = self;
        let is_due = is_wanted && !self.is_saved && !self.is_mid_step && settings.save.every != Some(0);
        if !session.team.follow(|| Ok(is_due))? {
            return Ok(());
        }
        if !session.team.is_leader() {
            // The leader needs this rank's shards.
            return Ok(session.engine.save_state(folder.path())?);
        }
        session.progress.activity("saving a checkpoint".to_owned());
        folder.flush_logs()?;
        checkpoint::write(folder.path(), state.steps, settings.save.keep, |new| {
            session.engine.save_state(new)?;
            rollouts.queue.copy_to(new, state.steps + 1..=state.position.sampled)?;
            state.write(new)
        })?;
        (self.is_saved, self.last_checkpoint) = (true, Instant::now());
        Ok(())
    }

    pub(super) fn go_on_from(&mut self, Resumed { folder, state, damaged }: Resumed) -> Result<()> {
        tell(format!("resuming after step {}", state.steps));
        // The leader's own path to it may be relative.
        let folder =
            self.folder.path().join(run_folder::CHECKPOINTS).join(folder.file_name().unwrap_or_default());
        self.session.engine.restore(&folder, state.updates)?;
        self.rollouts.skip_to(state.position);
        self.rollouts.queue.copy_from(&folder, state.steps + 1..=state.position.sampled)?;
        (self.testing.history, self.state) = (state.evaluations.clone(), state);
        self.session.team.follow(|| damaged.iter().try_for_each(|path| checkpoint::remove(path)))
    }
}
