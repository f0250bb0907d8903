//! When a checkpoint is written, and whether the run waits for it.

use std::time::{Duration, Instant};

use cohort_engine::STATE_FILES;
use serde_json::json;

use super::state::Milestone;
use super::{Recorder, Snapshot, State};
use crate::model::available_bytes;
use crate::run_folder::checkpoint::{Order, Writing};
use crate::support::caller;
use crate::support::error::Result;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(300);
/// The run goes on for this many times the cost of a checkpoint before it writes the next.
const REST_PER_COST: u32 = 50;
/// A smaller checkpoint is not worth the doubt whether it is there yet.
const WORTH_OVERLAPPING_BYTES: u64 = 64_000_000;

pub struct Checkpoints {
    /// What the latest that was finished holds.
    written: Milestone,
    pending: Option<Pending>,
    /// By the clock.
    due: Instant,
    /// The most of the host's memory that the run's budget leaves for a copy of the state.
    spare_bytes: u64,
}

struct Pending {
    writing: Writing,
    milestone: Milestone,
    step: usize,
    began: Instant,
    /// How long the run has stood still for it.
    delay: Duration,
}

/// What calls for a checkpoint between two steps, beside the clock.
#[derive(Clone, Copy)]
pub struct Occasion {
    /// By `save.every`. With that setting, the clock has no say.
    pub is_scheduled: bool,
    /// Whether a caller counts on finding each checkpoint before the run goes on.
    pub is_awaited: bool,
}

impl Checkpoints {
    pub fn new(state: &State, spare_bytes: u64) -> Self {
        Self {
            written: state.milestone(),
            pending: None,
            due: Instant::now() + SHORTEST_INTERVAL,
            spare_bytes,
        }
    }
}

impl Recorder<'_> {
    pub(super) fn checkpoint_if_due(&mut self, snapshot: &mut Snapshot, occasion: Occasion) -> Result<()> {
        if self.checkpoints.pending.as_ref().map_or(Ok(false), |pending| pending.writing.is_written())? {
            self.finish_checkpoint()?;
        }
        let is_late = self.checkpoints.pending.is_none() && Instant::now() >= self.checkpoints.due;
        let is_due = occasion.is_scheduled || is_late && self.settings.save.every.is_none();
        // `best/` must never be ahead of the latest checkpoint for long.
        let is_best = snapshot.state.evaluations.best.is_some_and(|best| best.step == snapshot.state.steps);
        let is_wanted = (is_due || is_best) && self.lacks_checkpoint(snapshot);
        if !self.team.follow("whether a checkpoint is due", || Ok(is_wanted))? {
            return Ok(());
        }
        let bytes = STATE_FILES.len() as u64 * snapshot.engine.state_layout()?.file_bytes();
        if occasion.is_awaited || is_best || bytes < WORTH_OVERLAPPING_BYTES {
            return self.write_checkpoint(snapshot);
        }
        // The system takes as much again for what it has yet to write.
        self.begin_checkpoint(snapshot, self.checkpoints.spare_bytes.min(available_bytes(&self.team) / 2))
    }

    pub fn save_now(&mut self, mut snapshot: Snapshot) -> Result<()> {
        self.finish_checkpoint()?;
        if self.lacks_checkpoint(&snapshot) { self.write_checkpoint(&mut snapshot) } else { Ok(()) }
    }

    pub(super) fn allows_checkpoint(&self, snapshot: &Snapshot) -> bool {
        let can_go_on = !snapshot.is_mid_step() && !self.has_diverged;
        self.settings.save.writes_checkpoints() && snapshot.state.steps > 0 && can_go_on
    }

    pub(super) fn lacks_checkpoint(&self, snapshot: &Snapshot) -> bool {
        self.allows_checkpoint(snapshot) && snapshot.state.milestone() != self.checkpoints.written
    }

    pub(super) fn write_checkpoint(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.begin_checkpoint(snapshot, 0)?;
        self.finish_checkpoint()
    }

    /// Waits for the checkpoint that is being written, if there is one.
    pub(super) fn finish_checkpoint(&mut self) -> Result<()> {
        let Some(Pending { writing, milestone, step, began, delay }) = self.checkpoints.pending.take() else {
            return Ok(());
        };
        self.progress.activity("saving a checkpoint".to_owned());
        let waiting = Instant::now();
        let processor_time = writing.finish()?;
        // Its thread takes a core from the run, unless the run stands still in any case.
        let cost = (delay + waiting.elapsed() + processor_time).min(began.elapsed());
        self.checkpoints.due = began + SHORTEST_INTERVAL.max(REST_PER_COST * cost);
        self.checkpoints.written = milestone;
        caller::notify(|| json!({"event": "checkpoint", "step": step}));
        Ok(())
    }

    fn begin_checkpoint(&mut self, snapshot: &mut Snapshot, buffer_bytes: u64) -> Result<()> {
        self.finish_checkpoint()?;
        self.progress.activity("saving a checkpoint".to_owned());
        let began = Instant::now();
        let step = snapshot.state.steps;
        let order = Order { run: &self.folder, step, keep: self.settings.save.keep, buffer_bytes };
        let writing = snapshot.begin_checkpoint(self, &order, &self.logged)?;
        let milestone = snapshot.state.milestone();
        self.checkpoints.pending = Some(Pending { writing, milestone, step, began, delay: began.elapsed() });
        Ok(())
    }
}
