//! The training loop is [`Run::take_steps`]. It takes a batch from a source (`rollouts`), gives its token rows to
//! the `learner`, and hands the result to the `recorder`. `start` leads up to it, and `ending` saves what came of it.
//!
//! Every rank makes the same calls. On followers the recorder's folder is null, and the console silent.

mod batch;
mod ending;
mod health;
mod learner;
mod metrics;
mod order;
mod probe;
mod queue;
mod recorder;
mod resume;
mod reward_health;
mod rollout_log;
mod rollouts;
mod schedule;
mod snapshot;
mod start;
mod state;
mod summary;
mod testing;
#[cfg(test)]
mod tests;

use self::batch::Batch;
use self::ending::Ending;
use self::learner::{Learner, StepResult};
use self::metrics::Step;
use self::recorder::Recorder;
pub use self::resume::resolve_resuming;
use self::rollouts::Rollouts;
use self::schedule::learning_rate;
use self::snapshot::Snapshot;
pub use self::start::train;
pub use self::state::State;
use self::testing::Testing;
use crate::error::Result;
use crate::interrupt;
use crate::session::Session;
use crate::settings::Settings;

struct Run<'a> {
    settings: &'a Settings,
    session: Session,
    source: Rollouts<'a>,
    learner: Learner<'a>,
    testing: Testing<'a>,
    /// As of the latest step or evaluation that was committed.
    state: State,
    /// Last, so that its folder is dropped after the source's queue, which lies inside it.
    recorder: Recorder<'a>,
}

impl Run<'_> {
    /// Once a run has a result, it is saved however it ends.
    fn complete(&mut self) -> Result<()> {
        let stopped = self.take_steps();
        let stopped = self.session.team.settle(stopped);
        let is_in_vain = self.source.is_exhausted() && self.state.health.check_has_scored().is_err();
        let snapshot = Snapshot::new(&self.state, &mut self.session.engine, &self.source.queue);
        self.recorder.close(snapshot, Ending { stopped, is_in_vain })
    }

    fn take_steps(&mut self) -> Result<()> {
        let length = self.source.length();
        self.session.progress.begin(length, self.source.trained());
        loop {
            self.do_what_is_due()?;
            // Tasks -> episodes -> rewards.
            let Some(batch) = self.source.next(&mut self.session, self.state.steps + 1)? else { break };

            // Advantages and selection -> forward -> d loss / d logp -> backward -> AdamW.
            self.session.progress.activity("updating".to_owned());
            let lr = learning_rate(&self.settings.optimizer, batch.done_before, length);
            let result = self.learner.learn(&mut self.session.engine, batch.token_rows(self.settings), lr)?;

            // Whatever goes wrong in reporting the step, the run can be saved with it.
            self.commit(&batch);
            self.report(&batch, &result)?;
        }
        self.state.health.check_has_scored()?;
        self.evaluate()
    }

    fn commit(&mut self, batch: &Batch) {
        self.source.mark_trained(batch);
        self.state.steps = batch.step;
        self.state.updates = self.session.engine.updates();
        self.state.position = self.source.position();
    }

    fn report(&mut self, batch: &Batch, result: &StepResult) -> Result<()> {
        let step = Step::new(batch, result, &self.session.judge, self.source.length());
        self.recorder.record_step(&step, &mut self.state.health)
    }

    fn do_what_is_due(&mut self) -> Result<()> {
        let steps = self.state.steps;
        if steps == 0 || self.settings.eval.every.is_some_and(|every| steps.is_multiple_of(every)) {
            self.evaluate()?;
        }
        let snapshot = Snapshot::new(&self.state, &mut self.session.engine, &self.source.queue);
        self.recorder.save_what_is_due(snapshot)?;
        interrupt::check()
    }

    /// An evaluation that could not be recorded is not committed, so a resumed run repeats it.
    fn evaluate(&mut self) -> Result<()> {
        let steps = self.state.steps;
        self.session.judge.set_progress(self.source.trained(), self.source.length());
        if let Some(line) = self.testing.evaluate(&mut self.session, &mut self.recorder.folder, steps)? {
            self.recorder.record_evaluation(steps, &line)?;
            self.state.evaluations = self.testing.history.clone();
        }
        Ok(())
    }
}
