//! The training loop is [`Run::take_steps`]. It takes a batch from the `source`, gives its token rows to the
//! `learner`, and hands the result to the `recorder`. None of the three gets the others. `start` leads up to it.
//!
//! Every rank makes the same calls. On followers the recorder's folder is null, and the console silent.

mod branch;
mod data;
mod learner;
mod recorder;
mod resume;
mod source;
mod start;
mod steering;
mod summary;
#[cfg(test)]
mod tests;

use std::time::Instant;

use cohort_engine::{Engine, Routes};

pub use self::data::ReadData;
use self::learner::{Learner, StepResult, TokenRows, learning_rate};
pub use self::recorder::State;
use self::recorder::{Occasion, Recorder, Snapshot, Standing, Step, Stop};
pub use self::resume::resolve_resuming;
use self::source::{Batch, ExampleBatch, Source};
pub use self::start::train;
use self::steering::Terms;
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
    teacher: Option<Engine>,
    /// As of the latest step or evaluation that was committed.
    state: State,
    /// Those of the Python program that started the run, if one did.
    terms: Option<Terms>,
    source: Source<'a>,
    /// Last, so that its folder is dropped after the source's queue, which lies inside it.
    recorder: Recorder<'a>,
}

impl Run<'_> {
    /// Once a run has a result, it is saved however it ends.
    fn complete(&mut self) -> Result<()> {
        let result = self.team.settle(self.take_steps());
        let is_in_vain = self.source.is_exhausted() && self.state.health.check_has_scored().is_err();
        let how_to_resume = self.terms.take().map(|terms| terms.how_to_resume);
        self.save(|recorder, snapshot| recorder.close(snapshot, Stop { result, is_in_vain, how_to_resume }))
    }

    fn take_steps(&mut self) -> Result<()> {
        self.progress.begin(self.source.length(), self.source.trained());
        self.recorder.expect_steps(self.source.length().saturating_sub(self.source.trained()));
        self.greet_caller()?;
        loop {
            self.do_what_is_due()?;
            if !self.obey_caller()? {
                break;
            }
            let step = self.state.steps + 1;
            if let Some(batch) = self.source.next_examples(step) {
                self.learn_examples(&batch)?;
            // Tasks -> episodes -> rewards.
            } else if let Some(batch) = self.source.next_rollouts(&mut self.engine, step)? {
                self.learn_rollouts(&batch)?;
            } else {
                break;
            }
        }
        self.state.health.check_has_scored()?;
        if self.evaluates_at_both_ends() { self.evaluate() } else { Ok(()) }
    }

    fn learn_examples(&mut self, batch: &ExampleBatch) -> Result<()> {
        let lr = learning_rate(&batch.settings.optimizer, batch.done_before, batch.length);
        let result = self.learn(batch.settings, batch.token_rows(), lr)?;
        self.source.mark_examples_trained();
        self.state.ends_supervised = true;
        let standing = self.commit(batch.step);
        self.as_saving(|run| run.recorder.record_examples(batch, &result, standing, &mut run.state.health))
    }

    fn learn_rollouts(&mut self, batch: &Batch) -> Result<()> {
        let lr = learning_rate(&self.settings.optimizer, batch.done_before, self.source.length_of_rl());
        let result = self.learn(self.settings, batch.token_rows(self.settings), lr)?;
        self.engine.replace_routes(Routes::default());
        self.source.mark_trained(batch);
        self.state.seconds.sampling += batch.effort.seconds;
        self.state.seconds.waiting += batch.waiting_seconds();
        let standing = self.commit(batch.step);
        self.as_saving(|run| {
            let step = Step::new(batch, &result, run.source.judge(), standing);
            run.recorder.record_step(&step, &mut run.state.health)
        })
    }

    /// Advantages and selection -> forward -> d loss / d logp -> backward -> AdamW.
    fn learn(&mut self, settings: &Settings, rows: TokenRows, lr: f64) -> Result<StepResult> {
        self.progress.activity("updating".to_owned());
        let teacher = self.teacher.as_mut().filter(|_| settings.algorithm.needs_teacher());
        let result = Learner { settings, team: self.team, teacher }.learn(&mut self.engine, rows, lr)?;
        self.state.seconds.updating += result.seconds;
        Ok(result)
    }

    /// Whatever then goes wrong in reporting the step, the run can be saved with it.
    fn commit(&mut self, step: usize) -> Standing {
        self.state.steps = step;
        self.state.updates = self.engine.updates();
        self.state.position = self.source.position;
        self.state.outstanding = self.source.outstanding();
        Standing {
            step,
            steps_of_rl: step - self.state.position.supervised,
            done: self.source.trained(),
            length: self.source.length(),
            has_single_turns: self.settings.workflow.is_single(),
            seconds: self.state.seconds,
        }
    }

    /// RL begins from the model that the examples made, as it would in a run of its own.
    fn turn_to_rollouts(&mut self) -> Result<()> {
        self.evaluate()?;
        self.recorder.adopt_reference(&mut self.engine)?;
        // The moments of the examples' gradients would set the size of RL's first hundreds of steps.
        if self.settings.warm_start.is_wanted() {
            self.engine.reset_optimizer()?;
            self.state.updates = self.engine.updates();
            self.state.evaluations.warmed = self.state.evaluations.latest;
        }
        self.state.ends_supervised = false;
        Ok(())
    }

    fn do_what_is_due(&mut self) -> Result<()> {
        let steps = self.state.steps;
        let is_first = self.state.evaluations.first.is_none() && self.evaluates_at_both_ends();
        if is_first
            || self.settings.eval.every.is_some_and(|every| steps > 0 && self.source.has_passed(every, steps))
        {
            self.evaluate()?;
        }
        if self.state.ends_supervised && self.source.turns_to_rollouts() {
            self.turn_to_rollouts()?;
        }
        let is_scheduled =
            self.settings.save.every.is_some_and(|every| steps > 0 && self.source.has_passed(every, steps));
        let occasion = Occasion { is_scheduled, is_awaited: self.terms.is_some() };
        self.save(|recorder, snapshot| recorder.save_what_is_due(snapshot, occasion))?;
        interrupt::check()
    }

    /// Has the recorder `write` something of the run as it stands.
    fn save(&mut self, write: impl FnOnce(&mut Recorder, Snapshot) -> Result<()>) -> Result<()> {
        self.as_saving(|run| {
            write(&mut run.recorder, Snapshot::new(&run.state, &mut run.engine, &run.source.queue))
        })
    }

    fn as_saving(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let began = Instant::now();
        let result = work(self);
        self.state.seconds.saving += began.elapsed().as_secs_f64();
        result
    }

    /// An evaluation that could not be recorded is not committed, so a resumed run repeats it.
    fn evaluate(&mut self) -> Result<()> {
        if self.state.is_evaluated() {
            return Ok(());
        }
        self.source.make_way_for_evaluation(&mut self.engine)?;
        let began = Instant::now();
        let Some(evaluation) = self.source.evaluate(&mut self.engine, self.teacher.as_mut())? else {
            return Ok(());
        };
        self.state.seconds.evaluating += began.elapsed().as_secs_f64();
        self.as_saving(|run| {
            let judge = run.source.judge();
            run.state.evaluations =
                run.recorder.record_evaluation(&evaluation, judge, &run.state, &mut run.engine)?;
            Ok(())
        })
    }
}
