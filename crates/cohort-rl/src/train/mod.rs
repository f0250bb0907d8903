//! The training loop is [`Run::take_steps`]. `start` leads up to it, and `saving` ends it.

mod batch;
mod health;
mod learn;
mod metrics;
mod order;
mod probe;
mod queue;
mod rollout_log;
mod rollouts;
mod saving;
mod schedule;
mod start;
mod state;
mod summary;
mod testing;

use std::time::Instant;

use self::batch::Batch;
use self::learn::{Lesson, learn};
use self::metrics::Metrics;
use self::rollout_log::rollout_lines;
use self::rollouts::Rollouts;
use self::schedule::learning_rate;
pub use self::start::train;
pub use self::state::State;
use self::testing::Testing;
use crate::error::{Error, Result};
use crate::figures::{headline, unscored_note};
use crate::interrupt;
use crate::run_folder::{self, RunFolder};
use crate::session::Session;
use crate::settings::Settings;
use crate::trackers::Trackers;

struct Run<'a> {
    settings: &'a Settings,
    session: Session,
    rollouts: Rollouts<'a>,
    testing: Testing<'a>,
    /// As of the end of the latest step or evaluation.
    state: State,
    /// Whether the weights may have moved on from `state`.
    is_mid_step: bool,
    /// Whether a checkpoint holds `state`, or there is nothing to hold.
    is_saved: bool,
    last_checkpoint: Instant,
    last_report: Option<Instant>,
    trackers: Trackers,
    /// Last, so that it is dropped after the queue inside it.
    folder: RunFolder,
}

impl Run<'_> {
    fn take_steps(&mut self) -> Result<()> {
        let length = self.rollouts.length();
        self.session.progress.begin(length, self.state.steps);
        loop {
            self.do_what_is_due()?;
            // Tasks -> episodes -> rewards.
            let Some(batch) = self.rollouts.next(&mut self.session, self.state.steps + 1)? else { break };

            // Advantages and selection -> forward -> d loss / d logp -> backward -> AdamW.
            self.session.progress.activity("updating".to_owned());
            // If another rank has stopped, this is the last moment at which the run can be saved.
            self.session.team.gather(())?;
            self.is_mid_step = true;
            let lr = learning_rate(&self.settings.optimizer, batch.done_before, length);
            let lesson = learn(&mut self.session, self.settings, &batch, lr)?;

            if self.session.team.is_leader() {
                self.report(&batch, &lesson)?;
            }
            self.rollouts.queue.remove(batch.step);
            (self.state.steps, self.state.position) = (batch.step, self.rollouts.position());
            self.note_progress()?;
        }
        self.evaluate()
    }

    fn do_what_is_due(&mut self) -> Result<()> {
        let steps = self.state.steps;
        if steps == 0 || self.settings.eval.every.is_some_and(|every| steps.is_multiple_of(every)) {
            self.evaluate()?;
        }
        self.save_what_is_due()?;
        interrupt::check()
    }

    fn evaluate(&mut self) -> Result<()> {
        let line = self.testing.evaluate(&mut self.session, &mut self.folder, self.state.steps)?;
        line.map_or(Ok(()), |line| self.log_metrics(line).and_then(|()| self.note_progress()))
    }

    fn report(&mut self, batch: &Batch, lesson: &Lesson) -> Result<()> {
        let Session { judge, tokenizer, .. } = &self.session;
        let (metrics, length) = (Metrics::new(batch, lesson, judge), self.rollouts.length());
        // No step is a multiple of 0.
        if batch.step.is_multiple_of(self.settings.save.rollouts) {
            self.folder.append(run_folder::ROLLOUTS, rollout_lines(batch, lesson, judge, tokenizer))?;
        }
        self.log_metrics(serde_json::to_value(&metrics).map_err(Error::failure)?)?;

        let step = batch.step;
        let headline = headline(metrics.reward, metrics.accuracy) + &unscored_note(metrics.unscored_rows);
        let status = format!("step {step}/{}: {headline}", length.saturating_sub(batch.done_after) + step);
        let progress = &mut self.session.progress;
        progress.advance(batch.done_after, metrics.seconds, &status);
        self.state.health.examine(
            self.settings,
            progress,
            (batch, lesson, &metrics),
            batch.done_after == length,
        )
    }
}
