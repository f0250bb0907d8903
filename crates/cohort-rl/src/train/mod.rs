//! The training loop is [`Run::take_steps`]. It takes a batch from the `source`, gives its token rows to the
//! `learner`, and hands the result to the `recorder`. None of the three gets the others. `start` leads up to it.
//!
//! Every rank makes the same calls. On followers the recorder's folder is null, and the console silent.

mod learner;
mod recorder;
mod resume;
mod source;
mod start;
mod summary;
#[cfg(test)]
mod tests;

use cohort_engine::Engine;

use self::learner::{Learner, StepResult, learning_rate};
pub use self::recorder::State;
use self::recorder::{Recorder, Snapshot, Step, Stop};
pub use self::resume::resolve_resuming;
use self::source::{Batch, Source};
pub use self::start::train;
pub use self::summary::Outcome;
use crate::ranks::Team;
use crate::settings::Settings;
use crate::support::error::Result;
use crate::support::interrupt;
use crate::support::progress::Progress;

struct Run<'a> {
    settings: &'a Settings,
    team: &'a Team,
    progress: Progress,
    engine: Engine,
    /// As of the latest step or evaluation that was committed.
    state: State,
    source: Source<'a>,
    learner: Learner<'a>,
    /// Last, so that its folder is dropped after the source's queue, which lies inside it.
    recorder: Recorder<'a>,
}

impl Run<'_> {
    /// Once a run has a result, it is saved however it ends.
    fn complete(&mut self) -> Result<()> {
        let result = self.team.settle(self.take_steps());
        let is_in_vain = self.source.is_exhausted() && self.state.health.check_has_scored().is_err();
        let snapshot = Snapshot::new(&self.state, &mut self.engine, &self.source.queue);
        self.recorder.close(snapshot, Stop { result, is_in_vain })
    }

    fn take_steps(&mut self) -> Result<()> {
        let length = self.source.length();
        self.progress.begin(length, self.source.trained());
        loop {
            self.do_what_is_due()?;
            // Tasks -> episodes -> rewards.
            let Some(batch) = self.source.next(&mut self.engine, self.state.steps + 1)? else { break };

            // Advantages and selection -> forward -> d loss / d logp -> backward -> AdamW.
            self.progress.activity("updating".to_owned());
            let lr = learning_rate(&self.settings.optimizer, batch.done_before, length);
            let result = self.learner.learn(&mut self.engine, batch.token_rows(self.settings), lr)?;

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
        self.state.updates = self.engine.updates();
        self.state.position = self.source.position();
    }

    fn report(&mut self, batch: &Batch, result: &StepResult) -> Result<()> {
        let step = Step::new(batch, result, self.source.judge(), self.source.length());
        self.recorder.record_step(&step, &mut self.state.health)
    }

    fn do_what_is_due(&mut self) -> Result<()> {
        let steps = self.state.steps;
        if steps == 0 || self.settings.eval.every.is_some_and(|every| steps.is_multiple_of(every)) {
            self.evaluate()?;
        }
        self.recorder.save_what_is_due(Snapshot::new(&self.state, &mut self.engine, &self.source.queue))?;
        interrupt::check()
    }

    /// An evaluation that could not be recorded is not committed, so a resumed run repeats it.
    fn evaluate(&mut self) -> Result<()> {
        if self.state.is_evaluated() {
            return Ok(());
        }
        if let Some(evaluation) = self.source.evaluate(&mut self.engine)? {
            let judge = self.source.judge();
            self.state.evaluations =
                self.recorder.record_evaluation(&evaluation, judge, &self.state, &mut self.engine)?;
        }
        Ok(())
    }
}
